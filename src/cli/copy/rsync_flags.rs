//! rsync's flags that `pts copy` takes from habit, and those that it refuses. Touches nothing.

use clap::error::{ContextKind, ErrorKind};

use crate::config::Invalid;
use crate::wire::printable;

/// Each asks for what pts does anyway.
#[derive(clap::Args)]
#[command(next_help_heading = "Accepted from rsync, because pts does this anyway")]
pub struct HabitFlags {
    #[arg(short = 'a', long)]
    archive: bool,
    /// With --files-from: also copy all that is in the listed directories
    #[arg(short = 'r', long)]
    pub recursive: bool,
    #[arg(short = 'z', long)]
    compress: bool,
    #[arg(short = 'H', long)]
    hard_links: bool,
    #[arg(short = 'A', long)]
    acls: bool,
    #[arg(short = 'X', long)]
    xattrs: bool,
    #[arg(short = 'S', long)]
    sparse: bool,
    #[arg(short = 'c', long, conflicts_with = "trust_mtime")]
    checksum: bool,
    #[arg(long)]
    partial: bool,
    #[arg(long)]
    progress: bool,
    #[arg(long)]
    numeric_ids: bool,
    #[arg(short = 'l', long)]
    links: bool,
    #[arg(short = 'p', long)]
    perms: bool,
    #[arg(short = 't', long)]
    times: bool,
    #[arg(short = 'g', long)]
    group: bool,
    #[arg(short = 'o', long)]
    owner: bool,
    /// Without paths: print help
    #[arg(short = 'h', long)]
    pub human_readable: bool,
}

/// rsync's other flags, with what comes nearest.
const REFUSED: [(&str, &str); 22] = [
    ("--del --delete-before --delete-during --force", "use --delete, which deletes last"),
    ("--delete-excluded", "use --delete, which keeps excluded files, and remove those yourself"),
    ("--ignore-errors", "mend or --exclude what fails, because --delete does nothing after a failure"),
    (
        "--inplace --append --append-verify -W --whole-file -B --block-size -y --fuzzy --preallocate",
        "leave it out: pts sends only what has changed, and replaces each file by a rename",
    ),
    ("--partial-dir -T --temp-dir --delay-updates", "leave it out: partial files wait in .nzptstmp, and are resumed"),
    ("-f --filter -F -C --cvs-exclude", "use --exclude, --include or --exclude-from"),
    (
        "-d --dirs -m --prune-empty-dirs --max-size --min-size --existing --ignore-non-existing --no-implied-dirs \
         --ignore-missing-args --delete-missing-args",
        "list the files with find, and give that to --files-from",
    ),
    ("--size-only -@ --modify-window", "use --trust-mtime, which goes by size and mtime"),
    ("-I --ignore-times --checksum-choice --cc --checksum-seed", "leave it out: pts compares the bytes by default"),
    ("--compare-dest --copy-dest", "use --link-dest"),
    ("--suffix", "use --backup-dir"),
    (
        "--copy-unsafe-links -k --copy-dirlinks -K --keep-dirlinks --safe-links --munge-links",
        "use -L, which follows every link",
    ),
    ("--usermap --groupmap --super --fake-super --copy-as -E --executability", "use --chown or --chmod"),
    ("-D --devices --specials --copy-devices --write-devices", "leave it out: pts skips devices, FIFOs and sockets"),
    (
        "-O --omit-dir-times -J --omit-link-times -U --atimes -N --crtimes --open-noatime",
        "leave it out: pts keeps every mtime, and no other time",
    ),
    (
        "--compress-level --zl --compress-choice --zc --skip-compress --old-compress --new-compress --compress-threads",
        "use --param COMPRESSION_LEVEL=N or COMPRESSION_CODEC=NAME, or leave it out and pts chooses",
    ),
    ("--rsync-path -M --remote-option", "use --remote-pts PATH"),
    (
        "--itemize-changes --info --debug --out-format --log-file --log-file-format --list-only --stderr --outbuf -8 --8-bit-output",
        "use -v, -n or --json",
    ),
    (
        "--port --address --password-file --sockopts --daemon --config --blocking-io -4 --ipv4 -6 --ipv6 --early-input",
        "use -e for ssh's options, or pts://HOST:PORT/PATH and --key for a daemon",
    ),
    (
        "--timeout --contimeout --stop-after --stop-at --time-limit",
        "run pts under timeout; it ends a silent connection by itself",
    ),
    (
        "--mkpath --fsync -s --secluded-args --protect-args --old-args --trust-sender --max-alloc",
        "leave it out: pts needs no such flag",
    ),
    (
        "--write-batch --only-write-batch --read-batch --protocol --iconv --remove-sent-files",
        "see `pts copy --help` for what there is",
    ),
];

/// Replaces clap's tip, which is to pass the flag as a path.
pub fn explain_unknown_flag(error: &clap::Error) -> Option<Invalid> {
    let typed = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?.to_string();
    let flag = printable(typed.split('=').next()?);
    let nearest = REFUSED.iter().find(|(flags, _)| flags.split_whitespace().any(|known| known == flag));
    Some(Invalid(match (nearest, error.get(ContextKind::SuggestedArg)) {
        (Some((_, cure)), _) => format!("pts copy does not take rsync's {flag}; {cure}"),
        _ if flag.starts_with("--no-") => {
            format!(
                "pts copy does not take rsync's {flag}; leave it out, and use --chown or --chmod to change attributes"
            )
        }
        (_, Some(similar)) => format!("pts copy has no {flag}; did you mean {similar}?"),
        _ => format!("pts copy has no {flag}; see `pts copy --help`, or put ./ before a path that begins with a dash"),
    }))
}

/// `--bwlimit` in bytes a second, or 0 for no limit. A bare number counts KiB.
pub fn parse_bwlimit(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|letter: char| letter.is_alphabetic()).unwrap_or(text.len()));
    let factor = match unit.to_ascii_lowercase().as_str() {
        "b" => Some(1),
        "" | "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        "kb" => Some(1000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    let rate = number.parse::<f64>().ok().filter(|number| *number >= 0.0).zip(factor);
    rate.map(|(number, factor)| (number * f64::from(factor)).ceil() as u64)
        .ok_or("write KiB a second, or a rate such as 1.5m".into())
}
