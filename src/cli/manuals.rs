//! Man pages and shell completions, made from the programs' own arguments and parameters. Writes them to the disk.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap_complete::Shell;
use clap_mangen::roff::{Roff, bold, roman};

use crate::config::PARAMS;

fn parameters_section() -> String {
    let mut page = Roff::new();
    page.control("SH", ["PARAMETERS"]);
    for param in PARAMS {
        page.control("TP", [])
            .text([bold(param.name)])
            .text([roman(format!("Takes {}. Default: {}.", param.range, param.default))]);
    }
    page.control("SH", ["SEE ALSO"])
        .text([roman("pts(1), ptsd(1), and /usr/share/doc/pts/docs/reference.md for what each means.")]);
    page.to_roff()
}

pub(super) fn write(dir: &Path, programs: [clap::Command; 4]) -> Result<()> {
    write_files(dir, programs).with_context(|| format!("cannot write in {}", dir.display()))
}

fn write_files(dir: &Path, programs: [clap::Command; 4]) -> io::Result<()> {
    let man_dir = dir.join("man");
    let completions_dir = dir.join("completions");
    fs::create_dir_all(&man_dir)?;
    fs::create_dir_all(&completions_dir)?;
    for mut program in programs {
        let name = program.get_name().to_owned();
        clap_mangen::generate_to(program.clone(), &man_dir)?;
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            clap_complete::generate_to(shell, &mut program, &name, &completions_dir)?;
        }
    }
    OpenOptions::new().append(true).open(man_dir.join("ptsconfigure.1"))?.write_all(parameters_section().as_bytes())
}
