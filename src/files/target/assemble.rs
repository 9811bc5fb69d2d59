//! Decides how each complete file meets what is at its path, and gets it ready for that. Nothing becomes visible here.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

use rangemap::RangeSet;

use super::base::BaseFile;
use super::destination::{Destination, InheritanceCache};
use super::in_place::{InPlacePatch, plan_in_place};
use super::prepare::{OldSighting, sight_old};
use super::state::{Basis, FileAttempt, OPERATIONS_PER_RUN};
use crate::io::parallel;
use crate::store::attributes::{self, Inheritance, Shortfalls};
use crate::store::{Doing, Error, Result, StagedEntry, Unsynced, content, patch, stat_of};
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, FileOffer};
use crate::wire::{Kind, Stat};

/// Up to this size a new tail is copied onto the old file, so that its readers keep following it.
const MOST_COPIED_TAIL_BYTES: u64 = 64 << 20;

pub enum Assembly {
    /// What is at the path changed while the bytes travelled.
    Redo,
    /// The file is not wanted.
    Declined,
    /// The old file has the right bytes already.
    Adopt(Arc<File>),
    /// The old file is a prefix, and the staged one has the rest.
    Extend,
    /// The old file gets a few ranges of the staged one.
    Patch(InPlacePatch),
    /// The staged file is whole and synced, and can take the old one's place.
    Replace(Replacement),
    /// A link-dest's file is equal, and has this second name in the staging area.
    Share(StagedEntry),
}

pub struct Replacement {
    pub old_is_prefix: bool,
    /// How the staged file looks with its attributes set.
    pub stat: Stat,
    /// What its directory handed down when they were set.
    pub(super) inherited: Inheritance,
    pub(super) shortfalls: Shortfalls,
}

type Assemblies = Vec<Result<Option<Assembly>>>;

/// Returns, for each operation of a batch, how its file is ready if it is a whole file.
pub(super) fn assemble_and_sync(destination: &Destination, batch: &[Arc<FileAttempt>]) -> Result<Assemblies> {
    let mut unsynced = Unsynced::default();
    let mut assemblies = Vec::with_capacity(batch.len());
    let assemble_one_run = |run| assemble_run(destination, run);
    parallel::map(batch.chunks(OPERATIONS_PER_RUN), assemble_one_run, |runs| {
        for (assembled, files) in runs {
            assemblies.extend(assembled);
            unsynced.merge(files);
        }
    });
    if !unsynced.is_empty() {
        let started = Instant::now();
        if let Err(error) = unsynced.sync() {
            // After a failed sync the page cache shows bytes that the disk lacks, so none may be resumed.
            batch.iter().for_each(|incoming| incoming.discard());
            return Err(error);
        }
        record(Stage::Sync, started.elapsed());
    }
    Ok(assemblies)
}

/// One thread's share of a batch. Also returns the files that must be synced before they are renamed.
fn assemble_run(destination: &Destination, run: &[Arc<FileAttempt>]) -> (Assemblies, Unsynced) {
    let mut unsynced = Unsynced::default();
    let mut inheritance = InheritanceCache::new(destination);
    let assemble_one = |incoming: &Arc<FileAttempt>| {
        if let Some(fault) = incoming.fault() {
            return Err(fault.clone());
        }
        let Action::File(offer) = &incoming.offer.op.action else { return Ok(None) };
        let basis = match incoming.basis() {
            _ if offer.link.is_some() => return Ok(None),
            Some(basis) => basis,
            // An eager file came unasked, so nobody has looked at its path yet.
            None if offer.is_eager => {
                let OldSighting { basis, file, .. } =
                    sight_old(destination, &mut destination.tree.lookups(), incoming, offer)?;
                file.into_iter().for_each(|old| drop(incoming.state.base.set(old)));
                basis
            }
            None => return Ok(None),
        };
        let assembly = assemble(destination, &mut inheritance, incoming, offer, basis)?;
        if let (Assembly::Replace(_), Some(staged)) = (&assembly, incoming.staged()) {
            unsynced.add_file(&incoming.offer.op.path, staged.file.clone());
        }
        Ok(Some(assembly))
    };
    let assemblies = run.iter().map(assemble_one).collect();
    (assemblies, unsynced)
}

fn assemble(
    destination: &Destination,
    inheritance: &mut InheritanceCache<'_>,
    incoming: &FileAttempt,
    offer: &FileOffer,
    Basis { old, size, is_declined }: Basis,
) -> Result<Assembly> {
    if is_declined {
        return Ok(Assembly::Declined);
    }
    let path = &incoming.offer.op.path;
    // A batch that stops short is assembled again, so nothing here may be used up.
    let mut reused = incoming.state.progress.lock().reused.clone();
    let base = incoming.state.base.get();
    if incoming.state.progress.lock().has_misfit || (!reused.is_empty() && !base.is_some_and(BaseFile::is_unchanged)) {
        return Ok(Assembly::Redo);
    }
    if let Some(label) = offer.changes_since() {
        let is_long_enough = |old: &Stat| reused.last().is_none_or(|last| last.end <= old.size);
        match old.filter(is_long_enough) {
            Some(old) if destination.guard.may_change(&incoming.offer.op, &old, Some(label))? => {}
            _ => return Ok(Assembly::Redo),
        }
    }
    let mut has_attributes = |file: &File, stat: &Stat| {
        attributes::has_already(file, stat, &offer.attributes, inheritance.of(path)?).doing("look at", path)
    };
    if let Some(earlier) = base.filter(|base| base.is_link_dest && base.stat.size == size)
        && has_attributes(&earlier.file, &earlier.stat)?
        && has_the_rest(destination, incoming, earlier, &reused)?
        && let Ok(entry) = destination.staging.stage(path, |area| area.temporary_link(&earlier.file, path))
    {
        return Ok(Assembly::Share(entry));
    }
    if let Some(twin) = base.filter(|base| base.is_twin) {
        take_over(destination, incoming, &twin.file, std::mem::take(&mut reused), size)?;
    }
    let mut old_is_prefix = false;
    if let Some(old) = old.filter(|old| old.kind == Kind::File) {
        let opened = match base.filter(|base| !base.is_twin) {
            Some(base) => Ok(Some((base.file.clone(), stat_of(&base.file).doing("look at", path)?))),
            None => destination.open_old(path).map(|opened| opened.map(|(file, stat)| (Arc::new(file), stat))),
        };
        match opened {
            Ok(Some((file, now))) if now == old => {
                let is_shared = file.metadata().doing("look at", path)?.nlink() > 1
                    && destination.guard.spares_other_names(path)?;
                let must_go = is_shared && (old.size != size || !has_attributes(&file, &old)?);
                match use_old_file(destination, incoming, file, &old, reused, size, must_go)? {
                    OldFile::Stays(assembly) => return Ok(assembly),
                    OldFile::Goes { is_prefix } => old_is_prefix = is_prefix,
                }
            }
            // A file that we may not read can still be replaced, because none of it is needed.
            Ok(None) => {}
            Err(error) if !error.is_absence() => return Err(error),
            _ => return Ok(Assembly::Redo),
        }
    }
    // Bytes that were copied while the base changed may be of two versions.
    if base.is_some_and(|base| base.is_twin && !base.is_unchanged()) {
        return Ok(Assembly::Redo);
    }
    let staged = incoming.stage(destination)?;
    if offer.sparse {
        staged.file.set_len(size).doing("stage", path)?;
    }
    let inherited = inheritance.of(path)?.clone();
    let shortfalls =
        attributes::apply(&staged.file, &offer.attributes, &inherited).doing("set the attributes of", path)?;
    let stat = stat_of(&staged.file).doing("look at", path)?;
    if stat.size != size {
        incoming.discard();
        let cause = format!("it was put together with {} bytes instead of {size}", stat.size);
        return Err(Error::new("publish", path, io::Error::other(cause)).generalised());
    }
    Ok(Assembly::Replace(Replacement { old_is_prefix, stat, inherited, shortfalls }))
}

/// Whether a base of the new file's size also has the ranges that were not left to it. Holes are never left to it.
fn has_the_rest(
    destination: &Destination,
    incoming: &FileAttempt,
    base: &BaseFile,
    reused: &RangeSet<u64>,
) -> Result<bool> {
    let whole = 0..base.stat.size;
    if reused.gaps(&whole).next().is_none() {
        return Ok(true);
    }
    let staged = incoming.stage(destination)?;
    staged.file.set_len(whole.end).doing("stage", &incoming.offer.op.path)?;
    Ok(content::equal(&base.file, &staged.file, reused.gaps(&whole)).unwrap_or(false) && base.is_unchanged())
}

enum OldFile {
    Stays(Assembly),
    /// All that the new file shares with the old one is now in the staged file.
    Goes {
        is_prefix: bool,
    },
}

/// Whether we may change the file itself, and not only replace it.
fn is_ours_to_change(file: &Stat) -> bool {
    let user = rustix::process::geteuid();
    user.is_root() || user.as_raw() == file.meta.uid
}

fn use_old_file(
    destination: &Destination,
    incoming: &FileAttempt,
    old_file: Arc<File>,
    old: &Stat,
    reused: RangeSet<u64>,
    size: u64,
    must_go: bool,
) -> Result<OldFile> {
    let path = &incoming.offer.op.path;
    if !must_go && old.size == size && reused.gaps(&(0..size)).next().is_none() {
        return Ok(OldFile::Stays(Assembly::Adopt(old_file)));
    }
    let staged = incoming.stage(destination)?;
    staged.file.set_len(size).doing("stage", path)?;
    let is_prefix =
        old.size <= size && content::equal(&old_file, &staged.file, reused.gaps(&(0..old.size))).unwrap_or(false);
    if must_go {
        return take_over(destination, incoming, &old_file, reused, size).map(|()| OldFile::Goes { is_prefix });
    }
    if is_prefix && old.size == size {
        return Ok(OldFile::Stays(Assembly::Adopt(old_file)));
    }
    let is_whole = matches!(&incoming.offer.op.action, Action::File(offer) if offer.is_whole);
    let may_extend = is_prefix && !is_whole && destination.guard.extends_in_place() && is_ours_to_change(old);
    if may_extend && size - old.size <= old.size.max(MOST_COPIED_TAIL_BYTES) {
        return Ok(OldFile::Stays(Assembly::Extend));
    }
    if let Some(patch) = plan_in_place(destination, incoming, &staged.file, old, &reused, size)? {
        return Ok(OldFile::Stays(Assembly::Patch(patch)));
    }
    take_over(destination, incoming, &old_file, reused, size)?;
    Ok(OldFile::Goes { is_prefix })
}

/// Puts the ranges that were left to the base into the staged file.
fn take_over(
    destination: &Destination,
    incoming: &FileAttempt,
    base: &File,
    reused: RangeSet<u64>,
    size: u64,
) -> Result<()> {
    let path = &incoming.offer.op.path;
    let staged = incoming.stage(destination)?;
    staged.file.set_len(size).doing("stage", path)?;
    if staged.resumed {
        for range in reused.iter() {
            staged.clear(range.clone()).inspect_err(|_| incoming.discard()).doing("patch", path)?;
        }
    }
    patch(base, staged, reused.into_iter()).doing("patch", path)
}
