//! A sink's work around its operations: finding the places that the options name, and what is left at the end.
//! Touches the disk.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::alteration::Alterer;
use super::backups::Backups;
use super::directory::Directory;
use super::endpoint::below_home;
use super::link_dests::LinkDest;
use super::matches::Matches;
use super::messages::{Concluded, Note};
use super::places::{Space, Spot};
use super::purge::{Purge, PurgeTerms};
use crate::store::Tree;
use crate::wire::{encode, printable};

/// With one more note, a reply still fits a message.
const MOST_NOTE_BYTES: usize = 512 << 10;

impl Directory {
    /// Refuses options that cannot work here. Call it before anything is written.
    pub fn check_options(&mut self) -> Result<()> {
        let options = &self.options;
        ensure!(
            self.protected.is_none() || !(options.needs_conclusion() || options.backup_dir.is_some()),
            "it is a subordinate, which takes no --delete, --link-dest or --backup-dir; copy to its master instead"
        );
        for typed in options.link_dests.iter().chain(&options.backup_dir) {
            below_home(typed).with_context(|| format!("cannot use {}", printable(typed)))?;
        }
        self.alterer = Alterer::new(&options.alteration)?;
        Ok(())
    }

    /// Readies the rules for where the files land.
    pub fn settle(&mut self, space: &Space, spot: &Spot) -> Result<()> {
        self.top = spot.dir();
        let cache = self.cache.as_deref();
        self.matches = spot.tree.as_ref().and_then(|tree| Matches::open(cache, tree, &self.top, &self.alterer));
        let mut spared = Vec::new();
        let mut find = |option: &str, typed: &[u8]| {
            let place = space.beside(spot, typed).with_context(|| format!("{option} {}", printable(typed)))?;
            spared.extend(place.inside.clone().filter(|inside| *inside != self.top));
            anyhow::Ok(place)
        };
        for typed in &self.options.link_dests {
            let place = find("--link-dest", typed)?;
            if place.tree.dir(&place.top).is_err() {
                let text = format!("--link-dest {} is no directory, seen from the destination", printable(typed));
                self.warnings.push(Note::Warning(text));
            }
            let matches = Matches::open(cache, &place.tree, &place.top, &self.alterer);
            self.link_dests.list.push(LinkDest { place, matches });
        }
        if let Some(typed) = &self.options.backup_dir {
            let place = find("--backup-dir", typed)?;
            ensure!(place.inside.as_ref() != Some(&self.top), "--backup-dir is the destination itself; name another");
            self.backups = Some(Backups::new(place, self.top.clone()));
        }
        self.purge = self.options.deletes.then(|| Purge::new(&self.options, self.top.clone(), spared)).transpose()?;
        Ok(())
    }

    pub fn has_matches(&self) -> bool {
        self.matches.as_ref().is_some_and(Matches::has_any) || self.link_dests.has_matches()
    }
}

/// What is left to tell of a copy's end, and how many entries it deleted. `None` before that end.
#[derive(Default)]
pub(super) struct Conclusion(Mutex<Option<(VecDeque<Note>, u64)>>);

impl Conclusion {
    /// Does the work at the first call, and gives its notes a message at a time. It blocks.
    pub fn answer(
        &self,
        directory: &Directory,
        tree: Option<&Tree>,
        is_clean: bool,
        is_dry_run: bool,
    ) -> Result<Concluded> {
        let mut concluded = self.0.lock();
        let (untold, files_deleted) = match &mut *concluded {
            Some(concluded) => concluded,
            first => {
                let matched = directory.link_dests.sync()?;
                if let Some(matches) = &directory.matches {
                    matches.add(matched);
                }
                let mut notes = directory.warnings.clone();
                let files_deleted = directory.purge.as_ref().zip(tree).map_or(0, |(purge, tree)| {
                    let may_enter = &|dir: &_| directory.was_asked_for(dir);
                    let backups = directory.backups.as_ref();
                    purge.run(&PurgeTerms { tree, backups, is_clean, is_dry_run, may_enter }, &mut notes)
                });
                first.insert((notes.into(), files_deleted))
            }
        };
        let mut notes = Vec::new();
        let mut bytes = 0;
        while bytes < MOST_NOTE_BYTES
            && let Some(note) = untold.pop_front()
        {
            bytes += encode(&note).len();
            notes.push(note);
        }
        Ok(Concluded { notes, files_deleted: *files_deleted, is_last: untold.is_empty() })
    }
}
