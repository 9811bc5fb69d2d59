//! The programs that change the master's tree, and their record of what a replica may and must show.

use std::collections::BTreeSet;
use std::time::Instant;

use fastrand::Rng;

use super::tree::{ModelTree, Words};
use crate::wire::{Kind, RelPath};

pub const PRIORITY: &str = "beat-*";
pub const EXCLUDE: &str = "*.tmp";
/// Each word of this file vouches for one append to a load file.
pub const COMMITS: &str = "~commits";
/// The load files that are written again and again. Each other one is written once or twice.
pub const BUSY_LOADS: [&str; 2] = ["load-0", "load-1"];

pub fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

/// The size that a load file had before a word of the commit file was written.
pub struct CommitRecord {
    pub load: RelPath,
    pub size: usize,
}

/// How well the master can know of the changes that are made now.
#[derive(Clone, Copy, PartialEq)]
pub enum Vigilance {
    Down,
    /// The master runs, and may not have found yet what happened while it was down.
    Starting,
    Watching,
}

pub struct Application {
    pub tree: ModelTree,
    pub random: Rng,
    pub propagates_deletes: bool,
    pub vigilance: Vigilance,
    /// How many more changes to make, whenever the scheduler or a look at the disk gives the chance.
    pub changes_left: u32,
    pub commits: Vec<CommitRecord>,
    /// The first word of each version that was overwritten or deleted in the master's sight, and so may be lost.
    pub given_up: BTreeSet<u32>,
    /// The same for versions that were lost while the master was down, which a replica must keep.
    lost_unwatched: Vec<u32>,
    pub tells_story: bool,
    last_number: u32,
}

impl Application {
    pub fn new(seed: u64, origin: Instant, tells_story: bool) -> Self {
        Self {
            tree: ModelTree::new(origin),
            random: Rng::with_seed(seed),
            propagates_deletes: seed % 2 == 1,
            vigilance: Vigilance::Down,
            changes_left: 0,
            commits: Vec::new(),
            given_up: BTreeSet::new(),
            lost_unwatched: Vec::new(),
            tells_story,
            last_number: 0,
        }
    }

    pub fn tell(&self, line: std::fmt::Arguments<'_>) {
        if self.tells_story {
            println!("{:>10.3?} {line}", self.tree.now().age_of(Default::default()));
        }
    }

    fn fresh_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn fresh_words(&mut self) -> Words {
        (0..self.random.u8(1..4)).map(|_| self.fresh_number()).collect()
    }

    /// Picks among the files or directories that come and go, which leaves out the loads and the commit file.
    fn pick(&mut self, kind: Kind) -> Option<RelPath> {
        let is_fixed =
            |path: &RelPath| path.is_root() || path.name().starts_with(b"load-") || path.name() == COMMITS.as_bytes();
        let of_kind = self.tree.names.iter().filter(|(_, inode)| self.tree.inodes[**inode].kind == kind);
        let candidates: Vec<_> = of_kind.map(|(path, _)| path).filter(|path| !is_fixed(path)).collect();
        self.random.choice(candidates).cloned()
    }

    /// Picks a path whose directory exists. Names are few, so that they are often used again.
    fn pick_place(&mut self, prefix: &str) -> RelPath {
        let dir = if self.random.bool() { self.pick(Kind::Dir) } else { None };
        dir.unwrap_or_default().join(format!("{prefix}-{}", self.random.u8(..4)).as_bytes()).unwrap()
    }

    fn pick_file_place(&mut self) -> RelPath {
        let prefix = if self.random.u8(..4) == 0 { "beat" } else { "file" };
        self.pick_place(prefix)
    }

    fn first_word(&self, file: &RelPath) -> Option<u32> {
        self.tree.inodes[*self.tree.names.get(file)?].words.first().copied()
    }

    fn give_up(&mut self, file: &RelPath) {
        let first_word = self.first_word(file);
        match self.vigilance {
            Vigilance::Down => self.lost_unwatched.extend(first_word),
            // The master cannot tell that the file which it sees go had replaced another while it was down.
            Vigilance::Starting => self.given_up.extend(self.lost_unwatched.drain(..).chain(first_word)),
            Vigilance::Watching => self.given_up.extend(first_word),
        }
    }

    pub fn append(&mut self, file: &RelPath) {
        if !self.tree.names.contains_key(file) {
            self.tree.create(file, Kind::File);
        }
        let more = self.fresh_words();
        self.tell(format_args!("append {more:?} to {file}"));
        self.tree.write(file, |words| words.extend(more));
    }

    fn rewrite(&mut self, file: &RelPath) {
        self.give_up(file);
        let new = self.fresh_words();
        self.tell(format_args!("rewrite {file} as {new:?}"));
        self.tree.write(file, |words| *words = new);
    }

    fn rename(&mut self, from: &RelPath, to: &RelPath) {
        if to.is_within(from) {
            return;
        }
        self.tell(format_args!("rename {from} to {to}"));
        self.give_up(to);
        self.tree.rename(from, to);
    }

    pub fn delete(&mut self, top: &RelPath) {
        self.tell(format_args!("delete {top}"));
        for path in self.tree.paths_within(top).iter().rev() {
            if self.propagates_deletes {
                self.give_up(path);
            }
            self.tree.remove(path);
        }
    }

    /// Appends to a load file, and then vouches for it in the commit file.
    pub fn commit(&mut self, load: RelPath) {
        self.append(&load);
        self.commits.push(CommitRecord { size: self.tree.words_at(&load).len(), load });
        let commits = path(COMMITS);
        if !self.tree.names.contains_key(&commits) {
            self.tree.create(&commits, Kind::File);
        }
        let word = self.fresh_number();
        self.tell(format_args!("commit {word}"));
        self.tree.write(&commits, |words| words.push(word));
    }

    pub fn fresh_path(&mut self, prefix: &str) -> RelPath {
        path(&format!("{prefix}-{}", self.fresh_number() + 10))
    }

    /// Shifts `log` to `log.1` and that to `log.2`. The caller starts the next log.
    fn rotate(&mut self) {
        for [from, to] in [["log.1", "log.2"], ["log", "log.1"]] {
            if self.tree.names.contains_key(&path(from)) {
                self.rename(&path(from), &path(to));
            }
        }
    }

    /// Writes under an excluded name, and renames the file into place.
    fn publish(&mut self) {
        let place = self.pick_file_place();
        let draft = place.parent().join(b"draft.tmp").unwrap();
        self.append(&draft);
        self.rename(&draft, &place);
    }

    fn make_dir(&mut self) {
        let dir = self.pick_place("dir");
        if !self.tree.names.contains_key(&dir) {
            self.tell(format_args!("make {dir}"));
            self.tree.create(&dir, Kind::Dir);
            self.append(&dir.join(b"file-0").unwrap());
        }
    }

    fn move_dir(&mut self) {
        let to = self.pick_place("dir");
        if let Some(dir) = self.pick(Kind::Dir)
            && !self.tree.names.contains_key(&to)
        {
            self.rename(&dir, &to);
        }
    }

    /// Makes a change that a replica can follow without being sent any bytes.
    pub fn rename_something(&mut self) {
        let to = self.pick_place("file");
        match self.random.u8(..3) {
            0 => self.rotate(),
            1 => self.move_dir(),
            _ => {
                if let Some(file) = self.pick(Kind::File) {
                    self.rename(&file, &to);
                }
            }
        }
    }

    /// Makes one of the changes that are left, if any is.
    pub fn change(&mut self) {
        if self.changes_left == 0 {
            return;
        }
        self.changes_left -= 1;
        let place = self.pick_file_place();
        let Some(file) = self.pick(Kind::File) else { return self.append(&place) };
        match self.random.u8(..24) {
            0..=2 => self.append(&place),
            3..=5 => self.append(&file),
            6..=8 => self.rewrite(&file),
            9..=11 => self.rename(&file, &place),
            12 | 13 => self.delete(&file),
            14 => self.publish(),
            15 => self.make_dir(),
            16 => self.move_dir(),
            17 => match self.pick(Kind::Dir) {
                Some(dir) if self.random.bool() => self.delete(&dir),
                _ => self.make_dir(),
            },
            18 => {
                self.rotate();
                self.append(&path("log"));
            }
            19 => {
                let load = self.fresh_path("load");
                self.commit(load);
            }
            _ => {
                let load = path(BUSY_LOADS[self.random.usize(..2)]);
                self.commit(load);
            }
        }
    }

    /// Sometimes makes a change, so that changes also fall between the system calls of the master.
    pub fn race(&mut self) {
        if self.random.u8(..12) == 0 {
            self.change();
        }
    }
}
