//! Reads files on the master and on subordinates at the same time, and compares hashes.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::index::Node;
use crate::engine::source::Source;
use crate::replication::requests::{PAGE_ENTRIES, ReadDigests};
use crate::store::{Tree, attributes, content, digest};
use crate::wire::Digest;
use crate::wire::{Attributes, RelPath, Stat};

/// About the most that one question makes either end read.
const RANGE_BYTES: u64 = 128 << 20;

pub struct Subject<'a> {
    pub node: &'a Node,
    /// Its path on the subordinates, which may be behind a rename.
    pub replica_path: &'a RelPath,
    /// How many bytes to compare.
    pub length: u64,
}

impl<'a> Subject<'a> {
    pub fn whole(node: &'a Node) -> Self {
        Self { node, replica_path: &node.path, length: node.data_bytes() }
    }
}

/// One subject on one subordinate.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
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
    /// Rest this many times as long as each question took.
    pub rest: u32,
    /// Has the subordinates sync each file too.
    pub sync: bool,
    pub cancelled: &'a dyn Fn() -> bool,
}

impl Pace<'_> {
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let until = Instant::now() + time;
        loop {
            if (self.cancelled)() {
                bail!("stopped");
            }
            match until.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(Duration::from_millis(250))),
                None => return Ok(()),
            }
        }
    }
}

/// The ranges of a subject, each with roughly the bytes that reading it costs.
fn ranges(tree: &Tree, subject: &Subject<'_>) -> impl Iterator<Item = (Range<u64>, u64)> + use<> {
    let length = subject.length;
    let large = (length > RANGE_BYTES).then(|| tree.open_file(&subject.node.path).ok()).flatten();
    (0..length.div_ceil(RANGE_BYTES).max(1)).map(move |index| {
        let range = index * RANGE_BYTES..length.min((index + 1) * RANGE_BYTES);
        let is_hole = large
            .as_ref()
            .is_some_and(|(file, _)| content::next_data(file, range.start).is_ok_and(|data| data >= range.end));
        (range.clone(), if is_hole { 0 } else { range.end - range.start })
    })
}

fn judge(ours: &Result<Option<(Digest, Attributes)>, String>, theirs: Result<Option<Digest>, String>) -> Verdict {
    match (ours, theirs) {
        (Err(cause), _) => Verdict::Unreadable(format!("on the master: {cause}")),
        (_, Err(cause)) => Verdict::Unreadable(crate::wire::one_line(&cause)),
        (_, Ok(None)) => Verdict::Missing,
        (Ok(Some((ours, attributes))), Ok(Some(theirs)))
            if ours.hash.is_some() && (ours.hash, ours.stat.kind) == (theirs.hash, theirs.stat.kind) =>
        {
            Verdict::Equal {
                ours: ours.stat,
                theirs: theirs.stat,
                difference: attributes::difference(attributes, &theirs.outline),
            }
        }
        _ => Verdict::Differs,
    }
}

/// Returns, for each subject, a verdict for each source. The master's side is read once.
pub fn compare(
    tree: &Tree,
    sources: &[&Source],
    subjects: &[Subject<'_>],
    pace: &Pace<'_>,
) -> Result<Vec<Vec<Verdict>>> {
    let mut verdicts = vec![Vec::new(); subjects.len()];
    let numbered = |(index, subject)| ranges(tree, subject).map(move |(range, cost)| (index, range, cost));
    let mut work = subjects.iter().enumerate().flat_map(numbered).peekable();
    while work.peek().is_some() {
        let (started, mut cost) = (Instant::now(), 0);
        let next = || {
            let (index, range, more) = work.next_if(|_| cost < RANGE_BYTES)?;
            cost += more;
            Some((index, range))
        };
        let page: Vec<_> = std::iter::from_fn(next).take(PAGE_ENTRIES).collect();
        let ranges: Vec<_> =
            page.iter().map(|(index, range)| (subjects[*index].replica_path.clone(), range.clone())).collect();
        let asked: Vec<_> =
            sources.iter().map(|source| source.ask(&ReadDigests { ranges: ranges.clone(), sync: pace.sync })).collect();
        let read = |(index, range): &(usize, Range<u64>)| {
            let path = &subjects[*index].node.path;
            let mut found = digest(tree, path, range.clone(), false).map_err(|error| error.to_string())?;
            // The default ACL of `DATA_DIR` itself does not travel.
            found.iter_mut().for_each(|(_, attributes)| attributes.under_default_acl &= !path.parent().is_root());
            Ok(found)
        };
        let ours: Vec<_> = page.iter().map(read).collect();
        for (source, asked) in asked.into_iter().enumerate() {
            let theirs = asked.wait()?;
            anyhow::ensure!(
                theirs.len() == page.len(),
                "the subordinate sent another number of digests than it was asked for"
            );
            for (((index, _), ours), theirs) in page.iter().zip(&ours).zip(theirs) {
                let (verdict, so_far) = (judge(ours, theirs), &mut verdicts[*index]);
                match so_far.get_mut(source) {
                    None => so_far.push(verdict),
                    // The first range's looks are kept, so that any later change shows against them.
                    Some(earlier @ Verdict::Equal { .. }) if !matches!(verdict, Verdict::Equal { .. }) => {
                        *earlier = verdict
                    }
                    Some(_) => {}
                }
            }
        }
        pace.sleep(started.elapsed() * pace.rest)?;
    }
    Ok(verdicts)
}
