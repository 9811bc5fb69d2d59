//! Lists what `pts restore` sends: a path as it is, or as the history says that it was. Reads the disk.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::listing::{Listed, ListingRules, list, refusal};
use super::messages::{Landing, Moment, Note};
use super::places::confined;
use super::send::{Sources, Take};
use super::sources::{Depth, SourceItem};
use crate::engine::origin::{Origin, Spoil};
use crate::engine::source::Submission;
use crate::history::{History, Past, PastEntry, PastFile};
use crate::store::attributes::has_default_acl;
use crate::store::{Ledger, Lookups, Record, Tree, Trust};
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::{Attributes, Kind, RelPath, Timestamp, fingerprint};

/// What a node that is or was a subordinate knows about its files.
#[derive(Clone)]
pub struct ReplicaRecords {
    pub history: Arc<History>,
    pub ledger: Arc<Ledger>,
    /// The node is a master now, so the ledger describes the past.
    pub is_master: bool,
}

fn warning(path: &RelPath, what: &str) -> Listed {
    Listed::Note(Note::Warning(format!("{path} {what}")))
}

fn failure(path: &RelPath, error: anyhow::Error) -> Listed {
    refusal(path.clone(), format!("cannot restore {path}: {error:#}"))
}

const TORN: &str = "was being written when it was sent, and may not be consistent";
const LOST: &str = "should be on that node, and is missing; ask another node";

/// What the user must know about a file that is not simply as the master sent it.
fn remark_on(lookups: &mut Lookups<'_>, path: &RelPath, record: &Record) -> Option<Listed> {
    match (lookups.stat(path).ok()?, record.trust) {
        (_, trust) if !trust.is_wanted() => None,
        (None, _) => Some(refusal(path.clone(), format!("{path} {LOST}"))),
        (Some(_), Trust::Torn) => Some(warning(path, TORN)),
        (Some(_), Trust::Stale) => Some(warning(path, "may lack changes, or was changed on that node")),
        (Some(found), _) => record.is_altered(&found).then(|| warning(path, "was changed on that node")),
    }
}

/// Like `remark_on`, but is not misled by a change that is being published.
fn sure_remark_on(tree: &Tree, ledger: &Ledger, path: &RelPath) -> Result<Option<Listed>> {
    let _at_rest = ledger.publishing.write();
    Ok(ledger.get(path)?.and_then(|record| remark_on(&mut tree.lookups(), path, &record)))
}

fn list_remarks(tree: &Tree, ledger: &Ledger, top: &RelPath, take: Take<'_>) {
    let mut lookups = tree.lookups();
    let listed = ledger.each_record(top, |path, record| {
        remark_on(&mut lookups, &path, &record).is_none()
            || sure_remark_on(tree, ledger, &path)
                .unwrap_or_else(|error| Some(failure(&path, error)))
                .is_none_or(&mut *take)
    });
    if let Err(error) = listed {
        take(failure(top, error));
    }
}

fn present(tree: Tree, top: RelPath, ledger: Option<Arc<Ledger>>) -> Result<Option<Sources>> {
    let Some(kind) = tree.stat(&top)?.map(|found| found.kind) else {
        let remark = ledger.map(|ledger| sure_remark_on(&tree, &ledger, &top)).transpose()?.flatten();
        ensure!(remark.is_none(), "{top} {LOST}");
        return Ok(None);
    };
    ensure!(kind != Kind::Special, "{top} is a FIFO, a socket or a device");
    let name = RelPath::new(if kind == Kind::Dir { b"" } else { top.name() })?;
    let item = SourceItem { tree, top, kind, name, depth: Depth::Everything, in_data_dir: true, avoided: None };
    let list_all = move |landing: &Landing, take: Take<'_>| {
        list(std::slice::from_ref(&item), &ListingRules::default(), landing, || None, &mut *take);
        if let Some(ledger) = ledger {
            list_remarks(&item.tree, &ledger, &item.top, take);
        }
    };
    Ok(Some(Sources::List { single_file: kind != Kind::Dir, list: Box::new(list_all) }))
}

struct PastOrigin(PastFile);

impl Origin for PastOrigin {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        self.0.read(offset, bytes).map_err(|error| Spoil::lasting(format!("{error:#}")))
    }

    fn data_after(&self, offset: u64) -> Option<Range<u64>> {
        self.0.data.overlapping(&(offset..u64::MAX)).next().cloned()
    }
}

struct PastLister {
    past: Arc<Past>,
    /// Where the top lands.
    top_lands: RelPath,
    with_default_acl: HashSet<RelPath>,
}

impl PastLister {
    fn describe(&mut self, path: &RelPath, to: RelPath, mut entry: PastEntry) -> Result<Listed> {
        let under_default_acl = self.with_default_acl.contains(&path.parent());
        let attributes = Attributes { under_default_acl, ..std::mem::take(&mut entry.attributes) };
        if has_default_acl(&attributes.xattrs) {
            self.with_default_acl.insert(path.clone());
        }
        let submission = match entry.kind {
            Kind::Dir if to.is_root() => return Ok(Listed::Note(Note::Top { attributes, source: fingerprint(path) })),
            Kind::Dir => Submission::plain(Op::new(to, 0, Action::Dir(attributes))),
            Kind::File => {
                let size = entry.size;
                let file = PastFile::open(self.past.clone(), path.clone(), entry)?;
                let sparse = size > 0 && file.data.gaps(&(0..size)).next().is_some();
                let offer = FileOffer { attributes, size, size_now: size, sparse, ..FileOffer::default() };
                Submission {
                    holds_lane: false,
                    ..Submission::with_bytes(Op::new(to, 0, Action::File(offer)), PastOrigin(file))
                }
            }
            _ => {
                Submission::plain(Op::new(to, 0, Action::Symlink { meta: attributes.meta, target: entry.link_target }))
            }
        };
        Ok(Listed::Op(submission.into()))
    }

    /// Returns false if `take` has ended the list.
    fn list_one(&mut self, path: &RelPath, take: Take<'_>) -> Result<bool> {
        let Some(entry) = self.past.entry(path)? else { return Ok(true) };
        let to = path.rebased(&self.past.top, &self.top_lands).context("its path would be too long")?;
        Ok((!entry.is_torn || take(warning(path, TORN))) && take(self.describe(path, to, entry)?))
    }

    fn list(mut self, take: Take<'_>) {
        match self.past.paths() {
            Ok(paths) => {
                let mut paths = paths.iter().filter(|path| !path.is_reserved());
                paths.all(|path| self.list_one(path, take).unwrap_or_else(|error| take(failure(path, error))));
            }
            Err(error) => _ = take(failure(&self.past.top, error)),
        }
    }
}

fn past(tree: Tree, top: RelPath, records: Option<ReplicaRecords>, moment: Timestamp) -> Result<Option<Sources>> {
    ensure!(moment <= Timestamp::now(), "{moment} is in the future on that node's clock");
    let ReplicaRecords { history, ledger, .. } = records.context("it has no history; only a subordinate keeps one")?;
    let past = Arc::new(Past::open(tree, history, ledger, top.clone(), moment)?);
    let Some(entry) = past.entry(&top).with_context(|| format!("cannot restore {top}"))? else { return Ok(None) };
    let single_file = entry.kind != Kind::Dir;
    let list_all = move |landing: &Landing, take: Take<'_>| {
        let name = if single_file && landing.is_dir { top.name() } else { b"" };
        match landing.path.join(name) {
            Ok(top_lands) => PastLister { past, top_lands, with_default_acl: HashSet::new() }.list(take),
            Err(error) => _ = take(refusal(top, error.to_string())),
        }
    };
    Ok(Some(Sources::List { single_file, list: Box::new(list_all) }))
}

/// `None` if the path did not exist at that moment. It blocks.
pub(super) fn select(
    tree: Tree,
    records: Option<ReplicaRecords>,
    typed: &[u8],
    moment: Moment,
) -> Result<Option<Sources>> {
    let top = confined(typed)?;
    match moment {
        Moment::Now => present(tree, top, records.filter(|records| !records.is_master).map(|records| records.ledger)),
        Moment::Ago(age) => past(tree, top, records, Timestamp::ago(age)),
        Moment::At(moment) => past(tree, top, records, moment),
    }
}
