//! Both ends of `pts copy --dry-run`: they compare, and neither writes anything.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::sync::mpsc;

use super::directory::Directory;
use super::listing::{Listed, list};
use super::places::{Selection, Spot};
use crate::config::Patterns;
use crate::engine::source::Submission;
use crate::files::target::Guard;
use crate::io::blocking;
use crate::link::Link;
use crate::store::{self, Doing, Spelling, Tree, content};
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::copy::{Failure, Landing, Note, Proposal, Tally, Verdict};
use crate::wire::{Kind, MAX_MESSAGE_BYTES};

/// With the longest paths and link targets, this many still fit a message.
const OPS_AT_ONCE: usize = 200;

/// They are not compared, and could overfill a message.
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
            match content::digest(&file.cached, 0..offer.size).doing("read", &op.path) {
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
    let tell = async |note: Note| {
        user.inspect(|user| user(note.clone()));
        link.send_message(&Proposal::Note(note)).await
    };
    for failure in failures {
        tell(Note::Failure(failure)).await?;
    }
    let (listed, mut submissions) = mpsc::channel(OPS_AT_ONCE);
    let take = move |found| match found {
        Listed::Op(submission) => listed.blocking_send(*submission).is_ok(),
        Listed::Top(_) => true,
    };
    drop(blocking(move || list(&items, &exclude, &landing, take)));
    let mut tally = Tally::default();
    while let mut batch = Vec::new()
        && submissions.recv_many(&mut batch, OPS_AT_ONCE).await > 0
    {
        link.send_message(&Proposal::Ops(
            batch.iter().map(|submission| without_xattrs(submission.op.clone())).collect(),
        ))
        .await?;
        let verdicts: Vec<Verdict> = link.recv_message(MAX_MESSAGE_BYTES).await?;
        ensure!(verdicts.len() == batch.len(), "the reply does not fit the question");
        let notes: Vec<_>;
        (notes, tally) = blocking(move || {
            (
                batch
                    .into_iter()
                    .zip(verdicts)
                    .filter_map(|(submission, verdict)| conclude(submission, verdict, &mut tally))
                    .collect(),
                tally,
            )
        })
        .await;
        for note in notes {
            tell(note).await?;
        }
    }
    tell(Note::Done(tally)).await?;
    link.closed().await;
    Ok(())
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
            _ => Verdict::Compare(content::digest(&tree.open_file(path)?.0, 0..found.size).doing("read", path)?),
        },
        _ => Verdict::Differs,
    })
}

fn is_empty_dir(tree: &Tree, path: &crate::wire::RelPath, kind: Kind) -> bool {
    kind == Kind::Dir && store::Walk::everything(tree, path.clone()).next().is_none()
}

/// The sink's end.
pub(super) async fn judge(link: Link, spot: Spot, directory: Directory, user: &dyn Fn(Note)) -> Result<()> {
    let shared = Arc::new((spot.tree, directory, Spelling::default()));
    loop {
        match link.recv_message(MAX_MESSAGE_BYTES).await? {
            Proposal::Note(note @ Note::Done(_)) => break user(note),
            Proposal::Note(note) => user(note),
            Proposal::Ops(ops)
                if ops.len() > OPS_AT_ONCE
                    || ops.iter().any(|op| op.path.is_reserved() && op.action != Action::Nothing) =>
            {
                bail!("the source proposes too much at once, or a name that is pts's own")
            }
            Proposal::Ops(ops) => {
                let shared = shared.clone();
                let verdicts = blocking(move || {
                    let verdict = |op: &Op| match &shared.0 {
                        Some(tree) if op.action != Action::Nothing => examine(tree, &shared.1, &shared.2, op)
                            .unwrap_or_else(|error| Verdict::Refused(error.to_string())),
                        _ => Verdict::New,
                    };
                    ops.iter().map(verdict).collect::<Vec<_>>()
                });
                link.send_message(&verdicts.await).await?;
            }
        }
    }
    Ok(())
}
