//! Reads files on the master and on subordinates at the same time, and compares hashes.
//! This module reads the tree, asks the subordinates, and sleeps to keep its pace.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::decisions::index::IndexNode;
use super::member::Line;
use crate::replication::requests::{Digested, PAGE_ENTRIES, ReadDigests};
use crate::store::{Tree, attributes, content, digest};
use crate::wire::{Attributes, Digest, RelPath, Stat, one_line};

/// About the most that one request makes either end read.
const RANGE_BYTES: u64 = 128 << 20;
/// How often a sleeper looks whether it is cancelled.
const CANCEL_PATIENCE: Duration = Duration::from_millis(250);

/// A file to compare.
pub struct Subject<'a> {
    pub node: &'a IndexNode,
    /// The file's path on the subordinates, which may be behind a rename.
    pub replica_path: &'a RelPath,
    /// How much of the file's start to compare.
    pub length_bytes: u64,
}

impl<'a> Subject<'a> {
    pub fn whole(node: &'a IndexNode) -> Self {
        Self { node, replica_path: &node.path, length_bytes: node.data_bytes() }
    }
}

/// How one subject is on one subordinate.
#[derive(Clone, Debug, PartialEq)]
pub enum Comparison {
    /// The bytes agree, and each side's file looked like this.
    Equal {
        ours: Stat,
        theirs: Stat,
        /// How the attributes differ, if they do.
        difference: Option<&'static str>,
    },
    Differs,
    Missing,
    Unreadable(String),
}

/// How hard to work.
pub struct Pace<'a> {
    /// The rest after each request is this many times as long as the request took.
    pub rest_multiple: u32,
    /// The subordinates sync each file too.
    pub syncs: bool,
    pub cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Pace<'a> {
    pub fn full_speed(cancelled: &'a dyn Fn() -> bool) -> Self {
        Self { rest_multiple: 0, syncs: false, cancelled }
    }

    /// Fails as soon as the work is cancelled.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let until = Instant::now() + time;
        loop {
            if (self.cancelled)() {
                bail!("stopped");
            }
            match until.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(CANCEL_PATIENCE)),
                None => return Ok(()),
            }
        }
    }
}

/// A range of one subject, which gets one hash.
struct SubjectRange {
    /// The subject's place in the list.
    subject: usize,
    range: Range<u64>,
    /// Roughly what reading the range costs, which for a hole is nothing.
    cost_bytes: u64,
}

fn ranges_of(tree: &Tree, number: usize, subject: &Subject<'_>) -> impl Iterator<Item = SubjectRange> + use<> {
    let length = subject.length_bytes;
    let large_file = if length > RANGE_BYTES { tree.open_file(&subject.node.path).ok() } else { None };
    (0..length.div_ceil(RANGE_BYTES).max(1)).map(move |step| {
        let range = step * RANGE_BYTES..length.min((step + 1) * RANGE_BYTES);
        let is_hole = large_file
            .as_ref()
            .is_some_and(|(file, _)| content::next_data(file, range.start).is_ok_and(|data| data >= range.end));
        SubjectRange { subject: number, cost_bytes: if is_hole { 0 } else { range.end - range.start }, range }
    })
}

/// Takes as many ranges as one request should hold.
fn next_page(ranges: &mut impl Iterator<Item = SubjectRange>) -> Vec<SubjectRange> {
    let mut page = Vec::new();
    let mut cost_bytes = 0;
    while cost_bytes < RANGE_BYTES
        && page.len() < PAGE_ENTRIES
        && let Some(range) = ranges.next()
    {
        cost_bytes += range.cost_bytes;
        page.push(range);
    }
    page
}

type OwnDigest = Result<Option<(Digest, Attributes)>, String>;

fn read_own(tree: &Tree, path: &RelPath, range: Range<u64>) -> OwnDigest {
    let mut found = digest(tree, path, range, false).map_err(|error| error.to_string())?;
    if let Some((_, attributes)) = &mut found {
        // The default ACL of `DATA_DIR` itself does not travel.
        attributes.under_default_acl &= !path.parent().is_root();
    }
    Ok(found)
}

fn judge(ours: &OwnDigest, theirs: Digested) -> Comparison {
    match (ours, theirs) {
        (Err(cause), _) => Comparison::Unreadable(format!("on the master: {cause}")),
        (_, Digested::Unreadable(cause)) => Comparison::Unreadable(one_line(&cause)),
        (_, Digested::Missing) => Comparison::Missing,
        (Ok(Some((Digest { stat: ours, .. }, _))), Digested::Consumed(theirs))
            if (ours.size, ours.meta.mtime) == (theirs.size, theirs.meta.mtime) =>
        {
            Comparison::Equal { ours: *ours, theirs, difference: None }
        }
        (Ok(Some((ours, attributes))), Digested::Found(theirs))
            if ours.hash.is_some() && ours.hash == theirs.hash && ours.stat.kind == theirs.stat.kind =>
        {
            let difference = attributes::difference(attributes, &theirs.outline);
            Comparison::Equal { ours: ours.stat, theirs: theirs.stat, difference }
        }
        _ => Comparison::Differs,
    }
}

/// Adds one range's result to what is known of a subject on each source.
fn fold_in(so_far: &mut Vec<Comparison>, source: usize, next: Comparison) {
    match so_far.get_mut(source) {
        None => so_far.push(next),
        Some(earlier @ Comparison::Equal { .. }) if !matches!(next, Comparison::Equal { .. }) => *earlier = next,
        // The first range's stats are kept, so that any later change shows against them.
        Some(_) => {}
    }
}

/// Returns, for each subject, a comparison for each source. The master's side is read once.
pub fn compare(
    tree: &Tree,
    sources: &[Line<'_>],
    subjects: &[Subject<'_>],
    pace: &Pace<'_>,
) -> Result<Vec<Vec<Comparison>>> {
    let mut comparisons = vec![Vec::new(); subjects.len()];
    let mut work = subjects.iter().enumerate().flat_map(|(number, subject)| ranges_of(tree, number, subject));
    loop {
        let started = Instant::now();
        let page = next_page(&mut work);
        if page.is_empty() {
            return Ok(comparisons);
        }
        let ranges =
            page.iter().map(|item| (subjects[item.subject].replica_path.clone(), item.range.clone())).collect();
        let request = ReadDigests { ranges, sync: pace.syncs };
        let asked: Vec<_> = sources.iter().map(|source| source.ask(&request)).collect();
        let ours: Vec<_> =
            page.iter().map(|item| read_own(tree, &subjects[item.subject].node.path, item.range.clone())).collect();
        for (source, asked) in asked.into_iter().enumerate() {
            let theirs = asked()?;
            ensure!(theirs.len() == page.len(), "the subordinate sent another number of digests than it was asked for");
            for ((item, ours), theirs) in page.iter().zip(&ours).zip(theirs) {
                fold_in(&mut comparisons[item.subject], source, judge(ours, theirs));
            }
        }
        pace.sleep(started.elapsed() * pace.rest_multiple)?;
    }
}
