//! Both ends of `pts copy --dry-run`: they compare, and neither writes anything.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::sync::mpsc;

use super::directory::Directory;
use super::listing::{Listed, ListingRules, list};
use super::messages::{Conclude, Concluded, Failure, Landing, Note, Propose, Tally, Verdict};
use super::options::{Existing, Options};
use super::places::{Space, Spot};
use super::settle::Conclusion;
use super::sources::Selection;
use super::walk::WalkRules;
use crate::engine::source::Submission;
use crate::files::target::Guard;
use crate::io::blocking;
use crate::link::{self, Link};
use crate::store::{self, Doing, Spelling, Tree, content};
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::request::{Answer, Call, route};
use crate::wire::{Kind, Stat};

/// With the longest paths and link targets, this many still fit a message beside as many notes.
const OPS_AT_ONCE: usize = 100;

/// Extended attributes are not compared, and could overfill a message.
fn without_xattrs(mut op: Op) -> Op {
    if let Action::File(FileOffer { attributes, .. }) | Action::Dir(attributes) = &mut op.action {
        attributes.xattrs.clear();
    }
    op
}

/// What the source has to tell the user about one operation.
fn conclude(Submission { op, origin, fault, .. }: Submission, verdict: Verdict, tally: &mut Tally) -> Option<Note> {
    let failed = |cause| Some(Note::Failure(Failure { path: op.path.to_string(), cause }));
    let is_new = matches!(verdict, Verdict::New);
    let is_same = match (fault, verdict, origin.as_ref().and_then(|origin| origin.file()), &op.action) {
        (Some(cause), ..) | (_, Verdict::Refused(cause), ..) => return failed(cause),
        (_, Verdict::Compare(theirs), Some((file, _)), Action::File(offer)) => {
            match content::hash_range(&file.cached, 0..offer.size).doing("read", &op.path) {
                Ok(ours) => ours == theirs,
                Err(error) => return failed(error.to_string()),
            }
        }
        (_, verdict, ..) => matches!(verdict, Verdict::Same),
    };
    match op.action {
        Action::File(_) if is_same => tally.files_unchanged += 1,
        Action::File(offer) => {
            tally.files_sent += 1;
            tally.raw_bytes = tally.raw_bytes.saturating_add(offer.size);
        }
        _ => {}
    }
    (!is_same).then_some(Note::WouldSend { path: op.path, is_new })
}

/// The source's end. Notes go to `user` if the user is at this end, and to the sink if not.
pub(super) async fn propose(
    link: Link,
    Selection { items, failures, .. }: Selection,
    options: &Options,
    landing: Landing,
    user: Option<&dyn Fn(Note)>,
) -> Result<()> {
    let is_clean = Cell::new(true);
    let exchange = async |notes: Vec<Note>, ops: Vec<Op>| {
        is_clean.update(|is_clean| is_clean && !notes.iter().any(|note| matches!(note, Note::Failure(_))));
        if let Some(user) = user {
            notes.iter().cloned().for_each(user);
        }
        let op_count = ops.len();
        let verdicts = link::ask(&link, &Propose { notes, ops }, drop).await?;
        ensure!(verdicts.len() == op_count, "the other host compared another number of files than it was asked to");
        Ok(verdicts)
    };
    for some in failures.chunks(OPS_AT_ONCE) {
        exchange(some.iter().cloned().map(Note::Failure).collect(), Vec::new()).await?;
    }
    let rules = ListingRules { walk: WalkRules::new(options)?, mirrors: options.deletes, ..ListingRules::default() };
    let (take, mut listed) = mpsc::channel(OPS_AT_ONCE);
    drop(blocking(move || list(&items, &rules, &landing, || None, |found| take.blocking_send(found).is_ok())));
    let mut tally = Tally::default();
    let mut notes = Vec::new();
    while let mut found = Vec::new()
        && listed.recv_many(&mut found, OPS_AT_ONCE).await > 0
    {
        let mut batch = Vec::new();
        for found in found {
            match found {
                Listed::Op(submission) => batch.push(*submission),
                Listed::Note(note @ Note::Mirror(_)) => notes.push(note),
                Listed::Note(_) | Listed::Matched => {}
            }
        }
        let ops = batch.iter().map(|submission| without_xattrs(submission.op.clone())).collect();
        let compared = batch.into_iter().zip(exchange(notes, ops).await?);
        (notes, tally) = blocking(move || {
            let notes = compared.filter_map(|(submission, verdict)| conclude(submission, verdict, &mut tally));
            (notes.collect(), tally)
        })
        .await;
    }
    let mut is_over = !options.needs_conclusion();
    while !is_over {
        exchange(notes, Vec::new()).await?;
        let concluded: Concluded = link::ask(&link, &Conclude { is_clean: is_clean.get() }, drop).await?;
        notes = concluded.notes;
        tally.files_deleted = concluded.files_deleted;
        is_over = concluded.is_last;
    }
    notes.push(Note::Done(tally));
    exchange(notes, Vec::new()).await.map(drop)
}

fn compare_file(directory: &Directory, offer: &FileOffer, file: &File, found: &Stat) -> io::Result<Verdict> {
    Ok(match offer.size == found.size {
        false => Verdict::Differs,
        true if directory.options.trust_mtime && offer.attributes.meta.mtime == found.meta.mtime => Verdict::Same,
        true => Verdict::Compare(content::hash_range(file, 0..found.size)?),
    })
}

/// For a path at which the destination has nothing.
fn examine_free(directory: &Directory, op: &Op) -> store::Result<Verdict> {
    directory.check_op(op)?;
    let Action::File(offer) = &op.action else { return Ok(Verdict::New) };
    directory.in_link_dest(op, offer).map_or(Ok(Verdict::New), |earlier| {
        compare_file(directory, offer, &earlier.file, &earlier.stat).doing("read", &op.path)
    })
}

fn examine(tree: &Tree, directory: &Directory, spelling: &Spelling, op: &Op) -> store::Result<Verdict> {
    let Op { path, action, .. } = op;
    let Some(found) = tree.stat(path)? else { return examine_free(directory, op) };
    if !matches!((action, found.kind), (Action::Dir(_), Kind::Dir)) {
        directory.check_op(op)?;
    }
    spelling.check(tree, path)?;
    let purge = directory.purge.as_ref().filter(|_| directory.options.existing != Existing::Stays);
    Ok(match (action, found.kind) {
        _ if directory.leaves(action, Some(&found)) => Verdict::Same,
        (Action::Dir(_), Kind::Dir) => Verdict::Same,
        (Action::Dir(_), _) | (_, Kind::Dir) if let Some(purge) = purge => {
            purge.check_displaceable(tree, path, found.kind)?;
            purge.would_displace(path, found.kind);
            Verdict::Differs
        }
        (Action::Dir(_), _) | (_, Kind::Dir)
            if !directory.keeps_obstacles() && !is_empty_dir(tree, path, found.kind) =>
        {
            Verdict::Refused(format!("something of another kind is in the way of {path}; remove it first"))
        }
        (Action::Symlink { target, .. }, Kind::Symlink) if tree.read_link(path)? == *target => Verdict::Same,
        (Action::File(offer), Kind::File) if offer.size == found.size => {
            compare_file(directory, offer, &tree.open_file(path)?.0, &found).doing("read", path)?
        }
        _ => Verdict::Differs,
    })
}

fn is_empty_dir(tree: &Tree, path: &crate::wire::RelPath, kind: Kind) -> bool {
    kind == Kind::Dir && store::Walk::everything(tree, path.clone()).next().is_none()
}

/// The sink's end of a dry run.
pub(super) struct Judge {
    /// `None` if the destination would have to be made.
    tree: Option<Tree>,
    directory: Directory,
    spelling: Spelling,
    conclusion: Conclusion,
}

impl Judge {
    /// It blocks.
    pub fn new(space: &Space, spot: &Spot, mut directory: Directory) -> Result<Self> {
        directory.check_options()?;
        directory.settle(space, spot)?;
        Ok(Self {
            tree: spot.tree.clone(),
            directory,
            spelling: Spelling::default(),
            conclusion: Conclusion::default(),
        })
    }

    fn compare(&self, op: &Op) -> Verdict {
        let verdict = match &self.tree {
            _ if op.action == Action::Nothing => Ok(Verdict::New),
            Some(tree) => examine(tree, &self.directory, &self.spelling, op),
            None => examine_free(&self.directory, op),
        };
        verdict.unwrap_or_else(|error| Verdict::Refused(error.to_string()))
    }

    async fn answer(self: Arc<Self>, call: &Call, on_note: impl Fn(Note)) -> Result<Answer> {
        route!(call, {
            Propose { notes, ops } => {
                let is_reserved = |op: &Op| op.path.is_reserved() && op.action != Action::Nothing;
                if ops.len() > OPS_AT_ONCE || ops.iter().any(is_reserved) {
                    bail!("the source proposes too much at once, or a name that is pts's own");
                }
                for note in notes {
                    match (note, &self.directory.purge) {
                        (Note::Mirror(note), Some(purge)) => purge.hear(note),
                        (note, _) => on_note(note),
                    }
                }
                blocking(move || ops.iter().map(|op| self.compare(op)).collect::<Vec<_>>()).await
            },
            Conclude { is_clean } => {
                blocking(move || self.conclusion.answer(&self.directory, self.tree.as_ref(), is_clean, true)).await?
            },
        })
    }
}

/// Answers the source until it says that it is done.
pub(super) async fn judge(link: Link, judge: Judge, user: &dyn Fn(Note)) -> Result<()> {
    let judge = Arc::new(judge);
    let is_done = Cell::new(false);
    let on_note = |note: Note| {
        is_done.set(matches!(note, Note::Done(_)));
        user(note);
    };
    while !is_done.get() {
        let call = link::next_call(&link).await?;
        link::send_outcome(&link, Ok(judge.clone().answer(&call, on_note).await?)).await?;
    }
    Ok(())
}
