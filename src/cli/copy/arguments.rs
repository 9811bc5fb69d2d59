//! The arguments of `pts copy`, and the job that they describe. Asks only whether stderr is a terminal.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;

use crate::config::Invalid;
use crate::copy::messages::Purpose;
use crate::copy::{self, Endpoint, Job, Remote, Ssh};

#[derive(clap::Args)]
pub struct CopyArguments {
    /// The sources, then the destination. One side is [USER@]HOST:PATH (over ssh) or pts://HOST[:PORT]/PATH (a daemon). `dir/` means what is in dir
    #[arg(value_name = "PATH", num_args = 2.., required = true)]
    paths: Vec<OsString>,
    /// The set key of a pts:// daemon [default: the home's]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Set parameters. Compression defaults to AUTO, and thread counts fit the machine
    #[arg(long, value_name = "KEY=VALUE,...")]
    param: Vec<String>,
    /// Skip a file whose size and mtime match, without comparing its bytes
    #[arg(long)]
    trust_mtime: bool,
    /// Compare and list what would be sent, but write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Have a daemon write and sync the files, and then throw them away: for measuring a link
    #[arg(long, conflicts_with = "dry_run")]
    discard: bool,
    /// The ssh program and its options
    #[arg(short = 'e', long = "rsh", value_name = "COMMAND", default_value = "ssh")]
    ssh: String,
    /// The port of sshd
    #[arg(short = 'P', value_name = "PORT")]
    ssh_port: Option<u16>,
    /// The private key for ssh
    #[arg(short = 'i', value_name = "FILE")]
    identity: Option<String>,
    /// The pts program on the other host
    #[arg(long, value_name = "PATH", default_value = "pts")]
    remote_pts: String,
    /// Over ssh, the other host's port for direct connections [default: any free one]
    #[arg(long, value_name = "PORT")]
    direct_port: Option<u16>,
    /// Accepted from habit: directories are always copied whole
    #[arg(short = 'r', hide = true)]
    _recursive: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl CopyArguments {
    /// Checks the arguments, and returns the other host and what to do with it.
    pub fn plan(&self) -> Result<(Remote, Job), Invalid> {
        let mut sources = self.paths.iter().map(|path| Endpoint::parse(path)).collect::<Result<Vec<_>, _>>()?;
        let destination = sources.pop().ok_or_else(too_few_paths)?;
        let remote = only_remote(&sources, &destination)?;
        if self.paths.iter().any(|path| path.is_empty()) {
            return Err(Invalid("a path is empty".into()));
        }
        let purpose = self.purpose(&destination)?;
        // The job carries the parameters as text, because each end applies them to defaults that fit its own machine.
        let params = self.param.join(",");
        copy::config(&params)?;
        let job = Job {
            sources: sources.into_iter().map(|source| source.path).collect(),
            push: destination.remote.is_some(),
            destination: destination.path,
            params,
            trust_mtime: self.trust_mtime,
            shows_progress: std::io::stderr().is_terminal(),
            purpose,
            restore: None,
            overwrites: true,
        };
        Ok((remote, job))
    }

    fn purpose(&self, destination: &Endpoint) -> Result<Purpose, Invalid> {
        if self.dry_run {
            Ok(Purpose::DryRun)
        } else if !self.discard {
            Ok(Purpose::Copy)
        } else if matches!(destination.remote, Some(Remote::Daemon(_))) {
            Ok(Purpose::Discard)
        } else {
            Err(Invalid("--discard needs a pts:// destination".into()))
        }
    }

    pub fn ssh(&self) -> Result<Ssh, Invalid> {
        let mut command = shlex::split(&self.ssh).unwrap_or_default();
        if command.is_empty() {
            return Err(Invalid("-e needs a command, with its quotes closed".into()));
        }
        if let Some(port) = self.ssh_port {
            command.push(format!("-p{port}"));
        }
        if let Some(file) = &self.identity {
            command.extend(["-i".into(), file.clone()]);
        }
        Ok(Ssh { command, remote_pts: self.remote_pts.clone(), direct_port: self.direct_port.unwrap_or(0) })
    }
}

fn too_few_paths() -> Invalid {
    Invalid("give a source and a destination".into())
}

/// The other host, which must have either all the sources or the destination.
fn only_remote(sources: &[Endpoint], destination: &Endpoint) -> Result<Remote, Invalid> {
    let first = sources.first().ok_or_else(too_few_paths)?;
    if sources.iter().any(|source| source.remote != first.remote) {
        return Err(Invalid("all sources must be on one host".into()));
    }
    first.remote.clone().xor(destination.remote.clone()).ok_or_else(|| {
        let cure = "put ./ before a local name with a colon";
        Invalid(format!("exactly one side must be on another host, as HOST:PATH or pts://HOST/PATH; {cure}"))
    })
}
