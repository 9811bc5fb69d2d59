//! The arguments of `pts copy`, and the job that they describe. Looks at the paths, and reads the lists.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::lists::{FilterArguments, read_entries};
use super::report::ReportStyle;
use super::rsync_flags::{HabitFlags, parse_bwlimit};
use crate::cli::output::warn;
use crate::config::Invalid;
use crate::copy::messages::Purpose;
use crate::copy::{Alteration, Direction, Endpoint, Existing, Job, ModeChange, Naming, Options, Remote, Ssh};
use crate::io::sys::umask;
use crate::store::pipes::{Flow, names_a_pipe};
use crate::wire::printable;

/// As in rsync.
const MOST_LINK_DESTS: usize = 20;
const MOST_KEY_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
#[command(args_override_self = true, disable_help_flag = true)]
pub struct CopyArguments {
    /// The sources, then the destination. One side may be [USER@]HOST:PATH (over ssh) or pts://HOST[:PORT]/PATH (a daemon). `dir/` means what is in dir, and `-` a pipe
    #[arg(value_name = "PATH")]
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
    /// Compare and list what would be sent or deleted, but write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Have a daemon write and sync the files, and then throw them away: for measuring a link
    #[arg(long, conflicts_with_all = ["dry_run", "remove_source_files"])]
    discard: bool,
    /// The ssh program and its options
    #[arg(short = 'e', long = "rsh", value_name = "COMMAND", default_value = "ssh")]
    ssh: String,
    /// The port of sshd
    #[arg(short = 'P', value_name = "PORT", num_args = 0..=1, default_missing_value = "")]
    ssh_port: Option<OsString>,
    /// The private key for ssh
    #[arg(short = 'i', value_name = "FILE", num_args = 0..=1, default_missing_value = "")]
    identity: Option<String>,
    /// The pts program on the other host
    #[arg(long, value_name = "PATH", default_value = "pts")]
    remote_pts: String,
    /// Over ssh, the other host's port for direct connections [default: any free one]
    #[arg(long, value_name = "PORT")]
    direct_port: Option<u16>,
    /// The most bytes a second on the wire: KiB, or with a suffix such as 1.5m
    #[arg(long, value_name = "RATE", value_parser = parse_bwlimit)]
    bwlimit: Option<u64>,
    /// Name each file that is sent or deleted
    #[arg(short = 'v', long, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Print only errors and warnings
    #[arg(short = 'q', long)]
    quiet: bool,
    /// Print the counts, a line for each
    #[arg(long)]
    stats: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    filter: FilterArguments,
    /// Copy only the paths in this file, which start in the one source. - is stdin
    #[arg(long, value_name = "FILE")]
    files_from: Option<OsString>,
    /// The entries of --files-from and --exclude-from end in NUL bytes
    #[arg(short = '0', long)]
    from0: bool,
    /// Keep each source's whole path at the destination, or the part after a /./ in it
    #[arg(short = 'R', long)]
    relative: bool,
    /// Copy what links lead to
    #[arg(short = 'L', long, conflicts_with = "remove_source_files")]
    copy_links: bool,
    /// Enter no other file system
    #[arg(short = 'x', long)]
    one_file_system: bool,
    /// Skip a file that is newer at the destination
    #[arg(short = 'u', long)]
    update: bool,
    /// Skip a file that the destination has
    #[arg(long)]
    ignore_existing: bool,
    #[command(flatten)]
    changes: ChangeArguments,
    #[command(flatten)]
    habits: HabitFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Deleting, keeping and changing")]
struct ChangeArguments {
    /// At the end, and only if nothing failed, delete what the source does not have
    #[arg(long, aliases = ["delete-after", "delete-delay"])]
    delete: bool,
    /// Delete no more than this many entries, and exit 3 if there were more
    #[arg(long, value_name = "COUNT")]
    max_delete: Option<u64>,
    /// Go on although the source is empty or not mounted, or a pipe gave nothing
    #[arg(long)]
    allow_empty_source: bool,
    /// Remove each source file once it is verified and durable, unless it has changed
    #[arg(long, conflicts_with = "trust_mtime")]
    remove_source_files: bool,
    /// Hard-link to the files in this earlier copy that are unchanged. A relative DIR starts in the destination
    #[arg(long, value_name = "DIR")]
    link_dest: Vec<OsString>,
    /// Keep each file that is replaced or deleted under DIR. A relative DIR starts in the destination
    #[arg(long, value_name = "DIR")]
    backup_dir: Option<OsString>,
    /// Goes with --backup-dir
    #[arg(short = 'b', long)]
    backup: bool,
    /// Give the files this owner or group, by the names of the destination's host
    #[arg(long, value_name = "[USER][:GROUP]")]
    chown: Option<String>,
    /// Change the modes, as in D755,F644 or g+w
    #[arg(long, value_name = "CHANGES", value_delimiter = ',', allow_hyphen_values = true)]
    chmod: Vec<String>,
}

impl ChangeArguments {
    fn alteration(&self) -> Result<Alteration, Invalid> {
        let owner = self.chown.as_deref().unwrap_or_default();
        let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
        if self.chown.is_some() && user.is_empty() && group.is_empty() {
            return Err(Invalid("--chown needs a USER, a :GROUP or both".into()));
        }
        let mode_changes =
            self.chmod.iter().map(|item| ModeChange::parse(item, umask())).collect::<Result<Vec<_>, _>>()?;
        if mode_changes.iter().any(ModeChange::asks_for_privilege) {
            warn("pts", "--chmod sets setgid only on directories, and never setuid");
        }
        let given = |name: &str| (!name.is_empty()).then(|| name.into());
        Ok(Alteration { user: given(user), group: given(group), mode_changes })
    }

    fn check(&self) -> Result<(), Invalid> {
        let complaint = if self.backup && self.backup_dir.is_none() {
            "pts copy does not take rsync's -b or --backup alone; add --backup-dir DIR"
        } else if self.link_dest.len() > MOST_LINK_DESTS {
            "give --link-dest at most 20 times"
        } else if self.link_dest.iter().chain(&self.backup_dir).any(|dir| dir.is_empty()) {
            "--link-dest or --backup-dir is empty"
        } else {
            return Ok(());
        };
        Err(Invalid(complaint.into()))
    }
}

/// Whether ssh could mean this by `-i`. ssh expands `~`, `%` and `$` itself, and also takes a public key.
fn may_be_key(typed: &str) -> bool {
    let is_small_file = Path::new(typed).metadata().is_ok_and(|found| !found.is_dir() && found.len() <= MOST_KEY_BYTES);
    let is_key = |text: String| {
        text.contains("PRIVATE KEY") || ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| text.starts_with(kind))
    };
    typed.starts_with('~')
        || typed.contains(['%', '$'])
        || names_a_pipe(typed.as_ref(), Flow::In)
        || (is_small_file && std::fs::read_to_string(typed).is_ok_and(is_key))
}

fn is_pipe(endpoint: &Endpoint, flow: Flow) -> bool {
    endpoint.remote.is_none() && names_a_pipe(std::ffi::OsStr::from_bytes(&endpoint.path).as_ref(), flow)
}

impl CopyArguments {
    pub fn asks_for_help(&self) -> bool {
        self.habits.human_readable && self.paths.is_empty()
    }

    pub fn report_style(&self) -> ReportStyle {
        let writes_to_pipe = self.paths.last().is_some_and(|path| names_a_pipe(path.as_ref(), Flow::Out));
        if self.json {
            ReportStyle::Json
        } else if self.stats && !self.quiet {
            ReportStyle::Stats
        } else if self.quiet || (writes_to_pipe && self.verbose == 0) {
            ReportStyle::OnlyTroubles
        } else {
            ReportStyle::Lines
        }
    }

    fn ssh_port(&self) -> Result<Option<u16>, Invalid> {
        let cure = "-P takes the port of sshd here, as in scp; leave rsync's -P out, because pts resumes and shows progress anyway";
        let parse =
            |typed: &OsString| typed.to_str().and_then(|port| port.parse().ok()).ok_or_else(|| Invalid(cure.into()));
        self.ssh_port.as_ref().map(parse).transpose()
    }

    /// Checks the arguments, and returns the other host, if there is one, and what to do.
    pub fn plan(&self) -> Result<(Option<Remote>, Job), Invalid> {
        // rsync's use of either flag swallows the next word, which would explain any later complaint.
        self.ssh_port()?;
        if let Some(typed) = self.identity.as_ref().filter(|typed| !may_be_key(typed)) {
            return Err(Invalid(format!(
                "-i takes a private key here, as in scp, and \"{}\" is none that can be read; for rsync's -i, use -v or -n",
                printable(typed)
            )));
        }
        self.changes.check()?;
        let mut sources = self.paths.iter().map(|path| Endpoint::parse(path)).collect::<Result<Vec<_>, _>>()?;
        let destination = sources.pop().ok_or_else(too_few_paths)?;
        let remote = only_remote(&sources, &destination)?;
        if self.paths.iter().any(|path| path.is_empty()) {
            return Err(Invalid("a path is empty".into()));
        }
        if self.files_from.is_some() && sources.len() > 1 {
            return Err(Invalid("--files-from takes one source: the directory in which the listed paths start".into()));
        }
        if self.filter.stdin_count() + usize::from(self.files_from.as_ref().is_some_and(|file| file == "-")) > 1 {
            return Err(Invalid("stdin can give only one list; put the other in a file".into()));
        }
        let direction = self.direction(&sources, &destination)?;
        let options = self.options(remote.is_none())?;
        let list = self.files_from.as_ref().map(|file| read_entries("--files-from", file, self.from0));
        let job = Job {
            purpose: self.purpose(&destination)?,
            sources: sources.into_iter().map(|source| source.path).collect(),
            destination: destination.path,
            list: list.transpose()?.unwrap_or_default(),
            direction,
            options,
            shows_progress: std::io::stderr().is_terminal() && !self.quiet,
            restore: None,
            overwrites: true,
        };
        Ok((remote, job))
    }

    fn direction(&self, sources: &[Endpoint], destination: &Endpoint) -> Result<Direction, Invalid> {
        let from_pipe = matches!(sources, [only] if is_pipe(only, Flow::In));
        let direction = match (from_pipe, is_pipe(destination, Flow::Out)) {
            (true, true) => return Err(Invalid("the source and the destination are both pipes; use cat".into())),
            (false, true) if sources.len() > 1 => return Err(Invalid("only one file can go to a pipe".into())),
            (true, false) => Direction::PushPipe { mode: 0o666 & !umask() },
            (false, true) => Direction::PullPipe,
            _ if sources.iter().any(|source| source.remote.is_none() && source.path == b"-") => {
                return Err(Invalid("- must be the only source; write ./- for a file of that name".into()));
            }
            _ if sources.iter().any(|source| source.remote.is_some()) => return Ok(Direction::Pull),
            _ => return Ok(Direction::Push),
        };
        let changes = &self.changes;
        let for_files = [
            ("-n", self.dry_run),
            ("--discard", self.discard),
            ("--exclude or --include", !self.filter.is_empty()),
            ("--files-from", self.files_from.is_some()),
            ("-R", self.relative),
            ("-u", self.update),
            ("--ignore-existing", self.ignore_existing),
            ("--delete", changes.delete),
            ("--remove-source-files", changes.remove_source_files),
            ("--link-dest", !changes.link_dest.is_empty()),
            ("--backup-dir", changes.backup_dir.is_some()),
        ];
        match for_files.iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) => Err(Invalid(format!("{flag} does not apply to a pipe; leave it out"))),
            None => Ok(direction),
        }
    }

    fn options(&self, is_local: bool) -> Result<Options, Invalid> {
        let changes = &self.changes;
        let limit = self.bwlimit.filter(|rate| *rate > 0).map(|rate| format!("BANDWIDTH_LIMIT={rate}B/s"));
        let options = Options {
            params: Vec::from_iter(self.param.iter().cloned().chain(limit)).join(","),
            is_local,
            trust_mtime: self.trust_mtime,
            rules: self.filter.rules(self.from0)?,
            naming: match self.files_from {
                Some(_) => Naming::Listed { recurses: self.habits.recursive },
                None if self.relative => Naming::Relative,
                None => Naming::Plain,
            },
            follows_links: self.copy_links,
            stays_on_file_system: self.one_file_system,
            removes_sources: changes.remove_source_files,
            deletes: changes.delete,
            most_deletions: changes.max_delete,
            allows_empty_source: changes.allow_empty_source,
            existing: match self.update {
                _ if self.ignore_existing => Existing::Stays,
                true => Existing::StaysIfNewer,
                false => Existing::IsReplaced,
            },
            link_dests: changes.link_dest.iter().map(|dir| dir.as_bytes().into()).collect(),
            backup_dir: changes.backup_dir.as_ref().map(|dir| dir.as_bytes().into()),
            alteration: changes.alteration()?,
            names_files: self.verbose > 0,
        };
        options.config().map(|_| options)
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
        if let Some(port) = self.ssh_port()? {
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

/// The other host, which has either all the sources or the destination.
fn only_remote(sources: &[Endpoint], destination: &Endpoint) -> Result<Option<Remote>, Invalid> {
    let first = sources.first().ok_or_else(too_few_paths)?;
    if sources.iter().any(|source| source.remote != first.remote) {
        return Err(Invalid("all sources must be on one host".into()));
    }
    if first.remote.is_some() && destination.remote.is_some() {
        return Err(Invalid("only one side can be on another host; put ./ before a local name with a colon".into()));
    }
    Ok(first.remote.clone().or(destination.remote.clone()))
}
