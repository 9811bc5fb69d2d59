//! Holds `pts copy` to the real rsync: both run with the same flags on the same generated trees.
//! `PTS_SEED` tries other trees.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags, lgetxattr, setxattr, utimensat};

use crate::rig::{Node, data, host, trees};

/// Every generated mtime is within a few days of this.
const LONG_AGO: i64 = 1_600_000_000;
const DIRS: [&str; 7] = ["", "a", "a/b", "a/b/cache", "cache", "d e", "d e/a"];
const FILES: [&str; 7] = ["one.log", "two.txt", "keep.log", ".dot", "x[1]", "é", "core"];
const RULES: &str = "# a comment\n+ keep.log\n*.log\n\n- /cache/\n";

/// `DST/new` is a destination that does not exist.
const LINES: [&str; 24] = [
    "SRC/ DST",
    "SRC DST/",
    "--delete SRC/ DST",
    "--delete SRC/a SRC/cache DST",
    "--delete --exclude '*.log' --exclude cache/ SRC/ DST",
    "--delete --exclude /a/b --exclude '/src/d e' --exclude 'a/*.txt' SRC/ DST",
    "--exclude /src/cache --exclude 'a/**/core' --exclude '[.x]*' --exclude '?ne.*' SRC DST",
    "--include '*/' --include '*.txt' --exclude '*' --delete SRC/ DST",
    "--include '/a/***' --exclude '*' SRC/ DST/new",
    "--delete --exclude-from rules SRC/ DST",
    "--files-from list SRC DST",
    "-r --from0 --files-from list0 --exclude core SRC/ DST/new",
    "-R SRC/./a/b 'SRC/./d e/a/' DST",
    "-R --delete SRC/./a/b DST",
    "--remove-source-files --exclude '*.txt' SRC/ DST",
    "--link-dest ../../old SRC/ DST/new",
    "--delete -b --backup-dir ../backup SRC/ DST",
    "--backup-dir ../backup SRC/ DST",
    "-u SRC/ DST",
    "--ignore-existing --delete SRC/ DST",
    "-L --exclude dangling SRC/ DST/new",
    "--chmod D750,Fgo-w,Fu+x SRC/ DST",
    "--chmod a+rX,g=w SRC/ DST/new",
    "--chown 12:34 SRC/ DST",
];

fn stamp(path: &Path, age: i64) {
    let time = Timespec { tv_sec: LONG_AGO + age, tv_nsec: age * 1001 };
    let times = Timestamps { last_access: time, last_modification: time };
    utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

/// Trees of one seed are alike. Each `variant` but 0 lacks, adds and alters some entries.
fn generate(top: &Path, seed: u64, variant: u64, has_conflicts: bool) {
    let mut common = Rng::with_seed(seed);
    let mut own = Rng::with_seed(seed * 3 + variant);
    let mut differs = |one_in: u32| variant > 0 && own.u32(..one_in) == 0;
    for dir in DIRS.map(|dir| top.join(dir)) {
        fs::create_dir_all(&dir).unwrap();
        for path in FILES.map(|name| dir.join(name)) {
            let [is_absent, is_extra] = [common.u8(..3) == 0, differs(2)];
            let [bytes, age] = [common.u64(..), common.u64(10..99_999)];
            let length = [0, 9, 700, 5000, 150_000][common.usize(..5)];
            let mode = [0o644, 0o600, 0o755, 0o664][(common.usize(..4) + usize::from(differs(6))) % 4];
            let owner = common.u32(..3) + u32::from(differs(6));
            if (is_absent && !is_extra) || differs(5) {
                continue;
            }
            if has_conflicts && differs(9) {
                fs::create_dir(&path).and_then(|()| fs::write(path.join("inner"), "in the way")).unwrap();
                stamp(&path.join("inner"), 1);
                stamp(&path, 1);
                continue;
            }
            fs::write(&path, data::noise(bytes ^ u64::from(differs(4)), length + usize::from(differs(6)))).unwrap();
            if (age % 4 == 0) != differs(8) {
                setxattr(&path, "user.note", b"noted", XattrFlags::empty()).unwrap();
            }
            if host::is_root() {
                lchown(&path, Some(owner), Some(owner * 2)).unwrap();
            }
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            stamp(&path, age as i64 + 5 * i64::from(differs(3)) - 3 * i64::from(differs(3)));
        }
    }
    let file = top.join("a/first");
    let is_another = differs(2);
    fs::write(&file, data::noise(seed + u64::from(is_another), 3000)).unwrap();
    stamp(&file, 7);
    for name in ["a/b/second", "third"].into_iter().filter(|_| !is_another) {
        fs::hard_link(&file, top.join(name)).unwrap();
    }
    for (name, target) in [("to-file", "a/b/../first"), ("a/to-dir", "../d e"), ("cache/dangling", "nowhere")] {
        symlink(if differs(2) { "elsewhere" } else { target }, top.join(name)).unwrap();
        stamp(&top.join(name), 8);
    }
    if variant > 0 {
        fs::create_dir_all(top.join("a/b/gone/deeper")).unwrap();
        for name in ["a/b/gone/deeper/two.txt", "a/b/gone/one.log"] {
            fs::write(top.join(name), name).unwrap();
            stamp(&top.join(name), 9);
        }
    }
    for dir in DIRS.map(|dir| top.join(dir)) {
        fs::set_permissions(&dir, fs::Permissions::from_mode(if differs(3) { 0o700 } else { 0o755 })).unwrap();
        stamp(&dir, common.i64(0..9999) + variant as i64);
    }
}

fn paths_under(top: &Path, paths: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(top).unwrap().flatten() {
        paths.push(entry.path());
        if entry.file_type().unwrap().is_dir() {
            paths_under(&entry.path(), paths);
        }
    }
}

fn describe(top: &Path) -> BTreeMap<String, String> {
    let mut paths = Vec::new();
    paths_under(top, &mut paths);
    paths.sort();
    let mut first_names = HashMap::new();
    let describe_entry = |path: &PathBuf| {
        let name = path.strip_prefix(top).unwrap().to_str().unwrap().to_owned();
        let found = path.symlink_metadata().unwrap();
        // pts leaves a destination that is in use as it is, and nothing says what the others are to look like.
        if found.is_dir() && (name == "dst" || name.starts_with("src") || name.starts_with("backup")) {
            return (name, "directory".into());
        }
        let content = match fs::read_link(path) {
            Ok(target) => format!("link to {target:?}"),
            _ if found.is_dir() => "directory".into(),
            _ => format!("{:x}", trees::hash_of(path)),
        };
        let mtime = (found.mtime() < LONG_AGO + 1_000_000).then(|| (found.mtime(), found.mtime_nsec()));
        let has_xattr = lgetxattr(path, "user.note", &mut [0; 9]).is_ok();
        // rsync shares symbolic links with an earlier snapshot, and pts makes them anew.
        let first = if found.is_symlink() { &name } else { &*first_names.entry(found.ino()).or_insert(name.clone()) };
        let owner = (found.uid(), found.gid());
        let text = format!("{content} {:o} {owner:?} {mtime:?} xattr {has_xattr}, one with {first}", found.mode());
        (name, text)
    };
    paths.iter().map(describe_entry).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Local,
    Push,
    Pull,
}

fn compare(way: Way) {
    let node = Node::serving("auto");
    let base = std::env::var("PTS_SEED").map_or(1, |seed| seed.parse::<u64>().unwrap());
    let mut differences = Vec::new();
    for (number, line) in LINES.into_iter().enumerate() {
        let [pushes, pulls] = [way == Way::Push, way == Way::Pull];
        if (line.contains("--chown") && !host::is_root()) || (line.contains("-L") && pulls) {
            continue;
        }
        let seed = base * 1000 + (number * 3 + way as usize) as u64;
        let case = node.path(number.to_string());
        let model = case.join("rsync");
        generate(&model.join("src"), seed, 0, false);
        generate(&model.join("dst"), seed, 1, line.starts_with("--delete") && !line.contains("--exclude"));
        if line.contains("--link-dest") {
            generate(&model.join("old"), seed, 2, false);
        }
        let list = "a/first\nthird\n./a/b\nd e/\nto-file\n/cache/dangling\n";
        for (name, text) in [("rules", RULES), ("list", list), ("list0", &list.replace('\n', "\0"))] {
            fs::write(model.join(name), text).unwrap();
            stamp(&model.join(name), 0);
        }
        let with_places = |is_source_remote: bool, is_destination_remote: bool| {
            let place = |is_remote, name| if is_remote { node.url(&format!("{number}/pts/{name}")) } else { name };
            line.replace("SRC", &place(is_source_remote, "src".into()))
                .replace("DST", &place(is_destination_remote, "dst".into()))
        };
        let script = format!(
            "cd '{}' && cp -a rsync pts && cd rsync && rsync -aHXc --numeric-ids {} && cd ../pts && pts copy -aHXc --numeric-ids {}",
            case.display(),
            with_places(false, false),
            with_places(pulls, pushes)
        );
        let outcome = node.shell(&format!("export XDG_CACHE_HOME=$PWD/cache; {script}"));
        let [wanted, found] = [model, case.join("pts")].map(|top| describe(&top));
        let mut names: Vec<_> = wanted.keys().chain(found.keys().filter(|name| !wanted.contains_key(*name))).collect();
        names.retain(|name| wanted.get(*name) != found.get(*name));
        if outcome.code != 0 || !names.is_empty() {
            differences.push(format!("{line} (seed {base}): exit {} {}", outcome.code, outcome.stderr));
            let show = |name: &&String| {
                format!("  {name}\n    rsync {:?}\n    pts   {:?}", wanted.get(*name), found.get(*name))
            };
            differences.extend(names.iter().take(4).map(show));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_local_copy_does_what_rsync_does() {
    compare(Way::Local);
}

#[test]
fn a_push_does_what_rsync_does() {
    compare(Way::Push);
}

#[test]
fn a_pull_does_what_rsync_does() {
    compare(Way::Pull);
}
