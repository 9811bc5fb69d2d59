//! Man pages and shell completions, made from the programs' own arguments and parameters.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::roff::{Roff, bold, roman};

use super::{pts, ptsconfigure, ptsd};
use crate::config::PARAMS;

fn parameters() -> String {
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

pub(super) fn write(dir: &Path) -> Result<()> {
    let (man, completions) = (dir.join("man"), dir.join("completions"));
    let write = || {
        [&man, &completions].into_iter().try_for_each(fs::create_dir_all)?;
        for mut command in [pts::Arguments::command(), ptsd::Arguments::command(), ptsconfigure::Arguments::command()] {
            let name = command.get_name().to_owned();
            clap_mangen::generate_to(command.clone(), &man)?;
            for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
                clap_complete::generate_to(shell, &mut command, &name, &completions)?;
            }
        }
        OpenOptions::new().append(true).open(man.join("ptsconfigure.1"))?.write_all(parameters().as_bytes())
    };
    write().with_context(|| format!("cannot write in {}", dir.display()))
}
