//! Answers the offer of a whole file: what is here already, and where the rest will go.

use std::fs::File;
use std::sync::Arc;

use super::base::BaseFile;
use super::destination::{Destination, LinkDestFile};
use super::state::{Basis, FileAttempt, FileState, OPERATIONS_PER_RUN};
use super::survey::Survey;
use crate::engine::target::Wants;
use crate::io::{parallel, sys};
use crate::store::{Doing, FileSystem, Lookups, Result, Stager, content, stat_of, writers};
use crate::wire::control::{Action, FileOffer, Want};
use crate::wire::{CHUNK_BYTES, Kind, Stat};

/// Small files are answered many at once, and a large one alone with its chunks spread over the cores.
pub(super) fn prepare(destination: &Destination, batch: &[Arc<FileAttempt>], wants: &mut dyn Wants<FileState>) {
    let files: Vec<_> = batch.iter().filter_map(OfferedFile::of).collect();
    // Nothing is staged on a volume that has taken the replica's place.
    if let Err(error) = destination.check_in_place() {
        return files.iter().for_each(|file| wants.fail(file.incoming, error.clone()));
    }
    for alike in files.chunk_by(|one, next| !one.is_large() && !next.is_large()) {
        match alike {
            [file] if file.is_large() => {
                wants.flush();
                let answered = Preparer::new(destination, 1).answer(file, &mut |want| wants.push(file.incoming, want));
                answered.unwrap_or_else(|error| wants.fail(file.incoming, error));
            }
            small => prepare_small(destination, small, wants),
        }
    }
}

fn prepare_small(destination: &Destination, files: &[OfferedFile<'_>], wants: &mut dyn Wants<FileState>) {
    let answer_run = |run: &[OfferedFile<'_>]| {
        let mut preparer = Preparer::new(destination, run.len());
        let answer_one = |file| {
            // A small file has too few spans for a second message.
            let mut only = None;
            preparer.answer(file, &mut |want| only = Some(want)).map(|()| only)
        };
        run.iter().map(answer_one).collect::<Vec<_>>()
    };
    parallel::map(files.chunks(OPERATIONS_PER_RUN), answer_run, |runs| {
        for (file, answer) in files.iter().zip(runs.flatten()) {
            match answer {
                Ok(Some(want)) => wants.push(file.incoming, want),
                Ok(None) => {}
                Err(error) => wants.fail(file.incoming, error),
            }
        }
    });
}

struct OfferedFile<'a> {
    incoming: &'a Arc<FileAttempt>,
    offer: &'a FileOffer,
}

impl<'a> OfferedFile<'a> {
    fn of(incoming: &'a Arc<FileAttempt>) -> Option<Self> {
        let Action::File(offer) = &incoming.offer.op.action else { return None };
        Some(Self { incoming, offer })
    }

    fn is_large(&self) -> bool {
        self.offer.size_now > CHUNK_BYTES
    }
}

/// What is at the path of an offered file.
pub(super) struct OldSighting {
    pub basis: Basis,
    /// `None` unless a readable file is there, or in a link-dest.
    pub file: Option<BaseFile>,
    /// The file is known to be the offered one, without being read.
    is_current: bool,
}

/// Finds the attempt's basis.
pub(super) fn sight_old(
    destination: &Destination,
    lookups: &mut Lookups<'_>,
    incoming: &FileAttempt,
    offer: &FileOffer,
) -> Result<OldSighting> {
    let op = &incoming.offer.op;
    destination.guard.check_path(&op.path)?;
    let mut old = lookups.stat(&op.path)?;
    let as_base = |file: File, stat: Stat, is_link_dest: bool| {
        let is_quiet =
            offer.is_memorable && FileSystem::of(&file).has_faithful_ctime() && writers::is_quiet(&file, &stat);
        BaseFile { file: Arc::new(file), stat, is_twin: is_link_dest, is_link_dest, is_quiet }
    };
    let is_declined = destination.guard.declines(op, offer, old.as_ref())?;
    let mut old_file = None;
    let mut old_size = 0;
    if !is_declined
        && old.is_some_and(|old| old.kind == Kind::File)
        && let Some((file, stat)) = destination.open_old(&op.path)?
    {
        old = Some(stat);
        old_file = Some(as_base(file, stat, false));
        old_size = stat.size;
    }
    // An offer that is replayed must not cut off what later appends had added.
    let size = old_size.clamp(offer.size, offer.size_now);
    let basis = *incoming.state.basis.get_or_init(|| Basis { old, size, is_declined });
    let is_current = match old {
        _ if basis.is_declined => true,
        None => destination.guard.in_link_dest(op, offer).is_some_and(|LinkDestFile { file, stat, is_current }| {
            old_file = Some(as_base(file, stat, true));
            is_current
        }),
        Some(old) if old_file.is_some() && old_size == size => destination.guard.holds_already(op, offer, &old)?,
        _ => false,
    };
    if is_current {
        incoming.state.progress.lock().reused.extend((size > 0).then_some(0..size));
    }
    Ok(OldSighting { basis, file: old_file, is_current })
}

/// Answers one thread's run of offers.
struct Preparer<'a> {
    destination: &'a Destination,
    lookups: Lookups<'a>,
    stager: Stager<'a>,
}

impl<'a> Preparer<'a> {
    fn new(destination: &'a Destination, count: usize) -> Self {
        Self { destination, lookups: destination.tree.lookups(), stager: destination.staging.stager(count) }
    }

    /// Has the kernel copy a small file, or clone a large one, which no stream could do faster. Returns whether it did.
    fn copy_directly(&mut self, incoming: &FileAttempt, original: &File, stat: &Stat) -> Result<bool> {
        let path = &incoming.offer.op.path;
        if stat.size <= CHUNK_BYTES {
            let staged = incoming.stage_with(self.destination, &mut self.stager)?;
            if content::copy(original, &staged.file, 0..stat.size).is_ok() && stat_of(original).ok() == Some(*stat) {
                return Ok(true);
            }
            return staged.file.set_len(0).map(|()| false).doing("stage", path);
        }
        let staged = self.stager.temporary(path, 0o600)?;
        let is_cloned =
            rustix::fs::ioctl_ficlone(&staged.file, original).is_ok() && stat_of(original).ok() == Some(*stat);
        Ok(is_cloned && incoming.state.staged.set(Ok(Arc::new(staged))).is_ok())
    }

    fn answer(&mut self, &OfferedFile { incoming, offer }: &OfferedFile<'_>, tell: &mut dyn FnMut(Want)) -> Result<()> {
        if incoming.is_abandoned() {
            return Ok(());
        }
        let path = &incoming.offer.op.path;
        let OldSighting { basis, file: old_file, is_current } =
            sight_old(self.destination, &mut self.lookups, incoming, offer)?;
        let Basis { old, size, .. } = basis;
        let original = self.destination.guard.take_original(&incoming.offer.op, offer);
        let may_be_equal = old_file.as_ref().is_some_and(|old| old.stat.size == size);
        let is_copied = match &original {
            Some((file, stat)) if !is_current && !may_be_equal => self.copy_directly(incoming, file, stat)?,
            _ => false,
        };
        if let Some((file, _)) = original.filter(|_| is_copied) {
            self.destination.guard.count_copied(if offer.sparse { content::data_bytes(&file, size) } else { size });
        }
        if is_current || is_copied {
            old_file.into_iter().for_each(|old| drop(incoming.state.base.set(old)));
            tell(Want { transfer: incoming.offer.transfer, from: size, size, last: true, ..Want::default() });
            return Ok(());
        }

        let old_size = old_file.as_ref().filter(|old| !old.is_twin).map_or(0, |old| old.stat.size);
        let base = BaseFile::choose(self.destination, path, offer, old_file);
        let base = base.map(|base| incoming.state.base.get_or_init(|| base));
        let mut from = 0;
        if size > CHUNK_BYTES {
            from = stage_partial(self.destination, incoming, offer, basis, old_size)?;
            let can_clone = base.and(incoming.staged()).is_some_and(|staged| sys::can_clone(&staged.file));
            incoming.state.progress.lock().spares_pages =
                can_clone || offer.tracked.is_some_and(|tracked| tracked.is_in_place);
        } else if old.is_none() && !may_be_equal {
            incoming.stage_with(self.destination, &mut self.stager)?;
        }
        let partial = incoming.staged().filter(|staged| staged.resumed).map(|staged| &*staged.file);
        Survey { base, partial, size, offset: from }.report(incoming, tell).doing("read", path)
    }
}

/// Gives a large file a staged one that outlives the session. Returns how much of it needs no comparing.
fn stage_partial(
    destination: &Destination,
    incoming: &FileAttempt,
    offer: &FileOffer,
    Basis { old, size, .. }: Basis,
    old_size: u64,
) -> Result<u64> {
    let path = &incoming.offer.op.path;
    if !offer.sparse {
        // A patch stages little, and the history gives way to the rest as it is written.
        destination.guard.will_stage(&destination.tree, path, size.saturating_sub(old_size));
    }
    let partial = destination.staging.stage(path, |area| area.partial(path, size))?;
    let mut from = 0;
    if partial.resumed {
        from = partial.resume_point(if old.is_none() { offer.version } else { 0 }).doing("resume", path)?.min(size);
    }
    let partial = incoming.state.staged.get_or_init(|| Ok(Arc::new(partial))).as_ref().map_err(Clone::clone)?;
    if !offer.sparse && old_size < size {
        let reserved = partial.reserve(old_size..size);
        // A reservation that failed halfway would hold the rest of the disk.
        if reserved.is_err() && !partial.resumed {
            partial.entry.discard();
        }
        reserved.doing("reserve space for", path)?;
    }
    if !offer.sparse {
        destination.guard.note_partial(path, partial, size, offer.version);
    }
    Ok(from)
}
