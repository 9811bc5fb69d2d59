//! Finds the files of a walk that the sink remembers as equal, so that they are not even opened. Both halves are here.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use serde_bytes::ByteBuf;

use super::directory::Directory;
use super::messages::{AreMatched, DirVersions};
use crate::engine::source::{Asked, Source};
use crate::files::target::Guard;
use crate::store::{Lookups, Tree, stored};
use crate::wire::{Kind, RelPath};

const ENTRIES_PER_QUESTION: usize = 2048;
/// With the longest paths, a question still fits a message.
const MOST_QUESTION_BYTES: usize = 512 << 10;
/// So many questions cover a round trip of a quarter of a second at the speed of the walk.
const QUESTIONS_AHEAD: usize = 48;

pub(super) trait WalkedEntry<'a> {
    /// If the entry is a file: its tree, its path there, and the path at which it lands.
    fn candidate(&self) -> Option<(&'a Tree, &RelPath, RelPath)>;
}

/// Entries of the walk, each with whether the question is about it.
struct Batch<E> {
    entries: Vec<(E, bool)>,
    asked: Asked<AreMatched>,
}

/// Gives each entry of a walk, in order, with whether it is known to be unchanged.
pub(super) struct Sieve<'a, I: Iterator> {
    walk: I,
    source: &'a Source,
    lookups: Option<Lookups<'a>>,
    asked: VecDeque<Batch<I::Item>>,
    answered: std::vec::IntoIter<(I::Item, bool)>,
}

impl<'a, I: Iterator<Item: WalkedEntry<'a>>> Sieve<'a, I> {
    pub fn new(walk: I, source: &'a Source) -> Self {
        Self { walk, source, lookups: None, asked: VecDeque::new(), answered: Vec::new().into_iter() }
    }

    /// Where the entry lands and its version, if it is a file.
    fn version_of(&mut self, entry: &I::Item) -> Option<(RelPath, u64)> {
        let (tree, from, to) = entry.candidate()?;
        self.lookups.take_if(|lookups| !lookups.is_in(tree));
        let stat = self.lookups.get_or_insert_with(|| tree.lookups()).stat(from).ok()??;
        (stat.kind == Kind::File).then(|| (to, stored::version_of(&stat)))
    }

    fn ask(&mut self) -> Option<Batch<I::Item>> {
        let mut entries = Vec::new();
        let mut dirs = Vec::<DirVersions>::new();
        let mut question_bytes = 0;
        while entries.len() < ENTRIES_PER_QUESTION
            && question_bytes < MOST_QUESTION_BYTES
            && let Some(entry) = self.walk.next()
        {
            let version = self.version_of(&entry);
            entries.push((entry, version.is_some()));
            let Some((to, version)) = version else { continue };
            let dir = to.parent();
            question_bytes += to.name().len();
            let file = (ByteBuf::from(to.name()), version.to_le_bytes());
            match dirs.last_mut().filter(|last| last.dir == dir) {
                Some(last) => last.files.push(file),
                None => {
                    question_bytes += dir.as_bytes().len();
                    dirs.push(DirVersions { dir, files: vec![file] });
                }
            }
        }
        (!entries.is_empty()).then(|| Batch { entries, asked: self.source.ask(&AreMatched(dirs)) })
    }
}

impl<'a, I: Iterator<Item: WalkedEntry<'a>>> Iterator for Sieve<'a, I> {
    type Item = (I::Item, bool);

    fn next(&mut self) -> Option<Self::Item> {
        if self.answered.len() == 0 {
            while self.asked.len() < QUESTIONS_AHEAD
                && !self.asked.front().is_some_and(|batch| batch.asked.is_answered())
                && let Some(batch) = self.ask()
            {
                self.asked.push_back(batch);
            }
            let Batch { entries, asked } = self.asked.pop_front()?;
            // Without an answer, each file is offered.
            let mut answers = asked.wait().unwrap_or_default().into_iter();
            let answer = |(entry, was_asked)| (entry, was_asked && answers.next() == Some(true));
            self.answered = entries.into_iter().map(answer).collect::<Vec<_>>().into_iter();
        }
        self.answered.next()
    }
}

/// The sink's half. A file that a link-dest has is linked on the way.
pub(super) fn answer(tree: &Tree, directory: &Directory, dirs: Vec<DirVersions>) -> Result<Vec<bool>> {
    ensure!(
        dirs.iter().map(|dir| dir.files.len()).sum::<usize>() <= ENTRIES_PER_QUESTION,
        "that is too much to ask at once"
    );
    let mut lookups = tree.lookups();
    let mut linker = directory.link_dests.linker(tree);
    let mut answers = Vec::new();
    for DirVersions { dir, files } in dirs {
        for (name, version) in files {
            let path = dir.join(&name)?;
            let name = directory.name_of(&path);
            let version = u64::from_le_bytes(version);
            answers.push(match lookups.stat(&path) {
                Ok(Some(found)) => directory.is_matched(&name, version, &found),
                Ok(None) if !directory.link_dests.list.is_empty() => {
                    !path.is_reserved() && directory.check_path(&path).is_ok() && linker.link(&name, &path, version)
                }
                _ => false,
            });
        }
    }
    linker.finish();
    Ok(answers)
}
