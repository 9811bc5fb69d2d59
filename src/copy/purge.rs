//! The sink's half of `--delete`: once all else is done, removes what the source does not have. Reads the tree, and unlinks.
//!
//! All that would go is found first, so that a refusal deletes nothing.

use std::io;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::backups::Backups;
use super::messages::{Failure, MirrorNote, Note};
use super::mirror::path_hash;
use super::options::{Exclusions, Options};
use crate::files::target::Publisher;
use crate::store::{self, Doing, Editor, Error, Mount, Tree, Walk, WalkEntry};
use crate::wire::{Kind, MOST_NAME_BYTES, OWN_NAME_PREFIX, RelPath, Timestamp, fingerprint, one_line};

/// A displaced entry's name has so many digits, and then the name that it had.
const UNIQUE_DIGITS: usize = 16;

/// What the source has said.
#[derive(Default)]
struct Mirrored {
    path_hashes: HashSet<[u8; 8]>,
    tops: Vec<RelPath>,
    suspects: Vec<(RelPath, String)>,
}

/// An entry to delete.
struct Victim {
    path: RelPath,
    kind: Kind,
    /// The path that the user knows it by.
    shown: RelPath,
}

pub(super) struct Purge {
    exclusions: Exclusions,
    options: Options,
    /// Where the top of the copy lands.
    top: RelPath,
    /// The directories of `--backup-dir` and `--link-dest`.
    spared: Vec<RelPath>,
    mirrored: Mutex<Mirrored>,
    /// What was in the way of something of another kind, and waits under a name of pts's own.
    displaced: Mutex<Vec<Victim>>,
}

fn displaced_prefix() -> String {
    format!("{OWN_NAME_PREFIX}deleted-")
}

fn entries_of(tree: &Tree, dir: &RelPath) -> store::Result<Vec<WalkEntry>> {
    let mut walk = Walk::new(tree);
    walk.shows_reserved = true;
    walk.descend(dir.clone());
    walk.collect()
}

fn is_mount_point(tree: &Tree, dir: &RelPath) -> store::Result<bool> {
    let mount = |path: &RelPath| Mount::of(tree.dir(path)?).doing("look at", path);
    Ok(mount(dir)? != mount(&dir.parent())?)
}

fn failure(path: &RelPath, cause: impl ToString) -> Note {
    Note::Failure(Failure { path: path.to_string(), cause: cause.to_string() })
}

impl Purge {
    pub fn new(options: &Options, top: RelPath, spared: Vec<RelPath>) -> anyhow::Result<Self> {
        let exclusions = options.exclusions()?;
        Ok(Self {
            exclusions,
            options: options.clone(),
            top,
            spared,
            mirrored: Mutex::default(),
            displaced: Mutex::default(),
        })
    }

    pub fn hear(&self, note: MirrorNote) {
        let mut mirrored = self.mirrored.lock();
        match note {
            MirrorNote::PathHashes(path_hashes) => mirrored.path_hashes.extend(path_hashes),
            MirrorNote::Top(top) => mirrored.tops.push(top),
            MirrorNote::Suspect { dir, why } => mirrored.suspects.push((dir, why)),
        }
    }

    fn is_protected(&self, path: &RelPath, kind: Kind) -> bool {
        let is_excluded = |name: RelPath| self.exclusions.contain(&name, kind == Kind::Dir);
        path.is_reserved()
            // The directory around a dated backup holds the earlier ones.
            || self.spared.iter().any(|spared| spared == path || (kind == Kind::Dir && spared.is_within(path)))
            || path.rebased(&self.top, &RelPath::ROOT).is_none_or(is_excluded)
    }

    /// Adds an entry and all in it to `victims`, each before its directory. Returns false if any of it has to stay.
    fn condemn(&self, tree: &Tree, victim: Victim, victims: &mut Vec<Victim>) -> store::Result<bool> {
        let is_dir = victim.kind == Kind::Dir;
        if self.is_protected(&victim.shown, victim.kind) || (is_dir && is_mount_point(tree, &victim.path)?) {
            return Ok(false);
        }
        let mut goes = true;
        for WalkEntry { path, kind } in if is_dir { entries_of(tree, &victim.path)? } else { Vec::new() } {
            let shown = victim.shown.join(path.name()).doing("name", &path)?;
            goes &= self.condemn(tree, Victim { path, kind, shown }, victims)?;
        }
        victims.extend(goes.then_some(victim));
        Ok(goes)
    }

    /// Fails if the entry at `path` may not make way for one of another kind. A dry run is done with this.
    pub fn check_displaceable(&self, tree: &Tree, path: &RelPath, kind: Kind) -> store::Result<()> {
        if self.condemn(tree, Victim { path: path.clone(), kind, shown: path.clone() }, &mut Vec::new())? {
            return Ok(());
        }
        Err(Error::new(
            "create",
            path,
            io::Error::other("what is in the way is excluded or mounted, or holds such a thing"),
        ))
    }

    /// Moves an entry out of the way. It is deleted with the others, or not at all.
    pub fn displace(&self, publisher: &mut Publisher<'_>, path: &RelPath, kind: Kind) -> store::Result<()> {
        self.check_displaceable(&publisher.destination.tree, path, kind)?;
        let unique = format!("{}{:0UNIQUE_DIGITS$x}", displaced_prefix(), fingerprint(&(path, Timestamp::now())));
        let name: Vec<_> = unique.bytes().chain(path.name().iter().copied()).take(MOST_NAME_BYTES).collect();
        let aside = path.parent().join(&name).doing("make way at", path)?;
        publisher.editor.rename(path, &aside, kind, false)?;
        publisher.destination.spelling.forget(path);
        self.displaced.lock().push(Victim { path: aside, kind, shown: path.clone() });
        Ok(())
    }

    /// For a dry run.
    pub fn would_displace(&self, path: &RelPath, kind: Kind) {
        self.displaced.lock().push(Victim { path: path.clone(), kind, shown: path.clone() });
    }

    fn find_victims(&self, tree: &Tree, may_enter: &dyn Fn(&RelPath) -> bool) -> store::Result<Vec<Victim>> {
        let Mirrored { path_hashes, tops, .. } = &*self.mirrored.lock();
        let mut victims = Vec::new();
        let mut seen = HashSet::default();
        for Victim { path, kind, shown } in self.displaced.lock().iter() {
            seen.insert(path.clone());
            self.condemn(tree, Victim { path: path.clone(), kind: *kind, shown: shown.clone() }, &mut victims)?;
        }
        let may_enter = |top: &&RelPath| top.is_within(&self.top) && !top.is_reserved() && may_enter(top);
        let mut dirs: Vec<_> = tops.iter().filter(may_enter).cloned().collect();
        while let Some(dir) = dirs.pop() {
            if self.spared.contains(&dir) || !seen.insert(dir.clone()) {
                continue;
            }
            for WalkEntry { path, kind } in entries_of(tree, &dir)? {
                if kind == Kind::Dir && path_hashes.contains(&path_hash(&path, true)) {
                    let is_beyond = self.options.stays_on_file_system && is_mount_point(tree, &path)?;
                    dirs.extend((!is_beyond).then_some(path));
                } else if [false, true].iter().all(|is_entered| !path_hashes.contains(&path_hash(&path, *is_entered)))
                    && !seen.contains(&path)
                {
                    // What an earlier copy displaced and left goes by the end of its name.
                    let former = path
                        .name()
                        .strip_prefix(displaced_prefix().as_bytes())
                        .and_then(|rest| rest.get(UNIQUE_DIGITS..));
                    let name = former.filter(|name| !name.is_empty()).unwrap_or(path.name());
                    let shown = dir.join(name).doing("name", &path)?;
                    self.condemn(tree, Victim { path, kind, shown }, &mut victims)?;
                }
            }
        }
        Ok(victims)
    }

    /// The victims, unless nothing may be deleted.
    fn plan(&self, tree: &Tree, is_clean: bool, may_enter: &dyn Fn(&RelPath) -> bool) -> Result<Vec<Victim>, Note> {
        if !is_clean {
            return Err(Note::Warning("nothing is deleted, because not everything was copied".into()));
        }
        let refusal = |why: String| failure(&self.top, format!("nothing is deleted in {}, because {why}", self.top));
        let victims = self.find_victims(tree, may_enter).map_err(|error| refusal(format!("pts {error}")))?;
        let mirrored = self.mirrored.lock();
        let suspects: foldhash::HashMap<_, _> = mirrored.suspects.iter().map(|(dir, why)| (dir, why)).collect();
        let suspicion = |victim: &Victim| {
            victim.shown.parent().ancestry().chain([RelPath::ROOT]).find_map(|dir| suspects.get(&dir))
        };
        match victims.iter().find_map(suspicion).filter(|_| !self.options.allows_empty_source) {
            Some(why) => Err(refusal(format!("{}; add --allow-empty-source if that is meant", one_line(why)))),
            None => Ok(victims),
        }
    }

    /// Returns how many entries went, and adds what the user is to hear. `may_enter` vets the source's tops.
    pub fn run(&self, terms: &PurgeTerms<'_>, notes: &mut Vec<Note>) -> u64 {
        let PurgeTerms { tree, backups, is_clean, is_dry_run, may_enter } = *terms;
        let victims = self.plan(tree, is_clean, may_enter).map_err(|refusal| notes.push(refusal)).unwrap_or_default();
        let most = self.options.most_deletions.map_or(victims.len(), |most| victims.len().min(most as usize));
        let mut editor = Editor::new(tree, 0o700);
        let mut count = 0;
        for Victim { path, kind, shown } in &victims[..most] {
            let mut delete = || {
                let is_there = match backups.filter(|_| *kind != Kind::Dir && *kind != Kind::Special) {
                    Some(backups) => backups.save(&mut editor, tree, path, shown)?,
                    None => true,
                };
                if is_there { editor.remove(path, *kind) } else { Ok(true) }
            };
            match if is_dry_run { Ok(true) } else { delete() } {
                Ok(true) => {
                    count += 1;
                    notes.extend((is_dry_run || self.options.names_files).then(|| Note::Deleted(shown.clone())));
                }
                Ok(false) => notes.push(failure(shown, format!("cannot delete {shown}: it is not empty"))),
                Err(error) if error.is_missing() => {}
                Err(error) => notes.push(failure(shown, error)),
            }
        }
        if let Err(error) = backups.map_or(Ok(()), Backups::sync).and_then(|()| editor.finish().sync()) {
            notes.push(failure(&self.top, error));
        }
        if most < victims.len() {
            let cause = format!(
                "--max-delete={most} has kept {} more in {} from being deleted",
                victims.len() - most,
                self.top
            );
            notes.push(failure(&self.top, cause));
        }
        for Victim { path, shown, .. } in self.displaced.lock().iter().filter(|_| !is_dry_run) {
            if matches!(tree.stat(path), Ok(Some(_))) {
                notes.push(Note::Warning(format!("the old {shown} was in the way, and waits as {path}")));
            }
        }
        count
    }
}

#[derive(Clone, Copy)]
pub(super) struct PurgeTerms<'a> {
    pub tree: &'a Tree,
    pub backups: Option<&'a Backups>,
    /// Nothing has failed at either end.
    pub is_clean: bool,
    pub is_dry_run: bool,
    pub may_enter: &'a dyn Fn(&RelPath) -> bool,
}
