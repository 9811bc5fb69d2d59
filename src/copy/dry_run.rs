//! Both ends of `pts copy --dry-run`: they compare, and neither writes anything.

use std::cell::Cell;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::sync::mpsc;

use super::directory::Directory;
use super::listing::{Listed, list};
use super::messages::{Failure, Landing, Note, Propose, Tally, Verdict};
use super::places::{Selection, Spot};
use crate::config::Patterns;
use crate::engine::source::Submission;
use crate::files::target::Guard;
use crate::io::blocking;
use crate::link::{self, Link};
use crate::store::{self, Doing, Spelling, Tree, content};
use crate::wire::Kind;
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::request::{Answer, Call, route};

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
    Selection { items, failures }: Selection,
    exclude: Patterns,
    landing: Landing,
    user: Option<&dyn Fn(Note)>,
) -> Result<()> {
    let exchange = async |notes: Vec<Note>, ops: Vec<Op>| {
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
    let (listed, mut submissions) = mpsc::channel(OPS_AT_ONCE);
    let take = move |found| match found {
        Listed::Op(submission) => listed.blocking_send(*submission).is_ok(),
        Listed::Note(_) | Listed::Matched => true,
    };
    drop(blocking(move || list(&items, &exclude, &landing, || None, take)));
    let mut tally = Tally::default();
    let mut notes = Vec::new();
    while let mut batch = Vec::new()
        && submissions.recv_many(&mut batch, OPS_AT_ONCE).await > 0
    {
        let ops = batch.iter().map(|submission| without_xattrs(submission.op.clone())).collect();
        let compared = batch.into_iter().zip(exchange(notes, ops).await?);
        (notes, tally) = blocking(move || {
            let notes = compared.filter_map(|(submission, verdict)| conclude(submission, verdict, &mut tally));
            (notes.collect(), tally)
        })
        .await;
    }
    notes.push(Note::Done(tally));
    exchange(notes, Vec::new()).await.map(drop)
}

fn examine(
    tree: &Tree,
    directory: &Directory,
    spelling: &Spelling,
    Op { path, action, .. }: &Op,
) -> store::Result<Verdict> {
    let Some(found) = tree.stat(path)? else { return directory.check_path(path).map(|()| Verdict::New) };
    if !matches!((action, found.kind), (Action::Dir(_), Kind::Dir)) {
        directory.check_path(path)?;
    }
    spelling.check(tree, path)?;
    Ok(match (action, found.kind) {
        (Action::Dir(_), Kind::Dir) => Verdict::Same,
        (Action::Dir(_), _) | (_, Kind::Dir)
            if !directory.keeps_obstacles() && !is_empty_dir(tree, path, found.kind) =>
        {
            Verdict::Refused(format!("something of another kind is in the way of {path}; remove it first"))
        }
        (Action::Symlink { target, .. }, Kind::Symlink) if tree.read_link(path)? == *target => Verdict::Same,
        (Action::File(offer), Kind::File) if offer.size == found.size => match directory {
            Directory { trust_mtime: true, .. } if offer.attributes.meta.mtime == found.meta.mtime => Verdict::Same,
            _ => Verdict::Compare(content::hash_range(&tree.open_file(path)?.0, 0..found.size).doing("read", path)?),
        },
        _ => Verdict::Differs,
    })
}

fn is_empty_dir(tree: &Tree, path: &crate::wire::RelPath, kind: Kind) -> bool {
    kind == Kind::Dir && store::Walk::everything(tree, path.clone()).next().is_none()
}

/// The sink's end of a dry run.
struct Judge {
    /// `None` if the destination would have to be made.
    tree: Option<Tree>,
    directory: Directory,
    spelling: Spelling,
}

impl Judge {
    fn compare(&self, op: &Op) -> Verdict {
        match &self.tree {
            Some(tree) if op.action != Action::Nothing => examine(tree, &self.directory, &self.spelling, op)
                .unwrap_or_else(|error| Verdict::Refused(error.to_string())),
            _ => Verdict::New,
        }
    }

    async fn answer(self: Arc<Self>, call: &Call, on_note: impl Fn(Note)) -> Result<Answer> {
        route!(call, {
            Propose { notes, ops } => {
                let is_reserved = |op: &Op| op.path.is_reserved() && op.action != Action::Nothing;
                if ops.len() > OPS_AT_ONCE || ops.iter().any(is_reserved) {
                    bail!("the source proposes too much at once, or a name that is pts's own");
                }
                notes.into_iter().for_each(on_note);
                blocking(move || ops.iter().map(|op| self.compare(op)).collect::<Vec<_>>()).await
            },
        })
    }
}

/// Answers the source until it says that it is done.
pub(super) async fn judge(link: Link, spot: Spot, directory: Directory, user: &dyn Fn(Note)) -> Result<()> {
    let judge = Arc::new(Judge { tree: spot.tree, directory, spelling: Spelling::default() });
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
