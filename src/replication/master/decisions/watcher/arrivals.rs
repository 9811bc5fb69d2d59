//! Says when a file has arrived: when it was renamed into place, or is one of `WHOLE_FILES` and was closed.
//! This module touches nothing.

use super::disk::Sight;
use crate::replication::master::decisions::Rules;
use crate::replication::master::decisions::index::IndexNode;
use crate::store::stored;
use crate::wire::control::Arrival;
use crate::wire::{Kind, RelPath, Stat};

/// How the master learnt that a file is at its path.
#[derive(Clone, Copy, PartialEq)]
pub enum Entrance {
    /// It was created or written there.
    Written,
    Renamed,
    /// A scan found it, so it may have been either.
    Unheard,
}

/// The token leaves out the ctime, so that a scan after a crash gives a renamed file the token that it had.
fn arrival_of(path: &RelPath, stat: &Stat, identity: Option<u64>, is_presumed: bool) -> Arrival {
    let mtime = stat.meta.mtime;
    let token = stored::token(&(path.as_bytes(), identity, stat.inode, stat.size, mtime.seconds, mtime.nanos));
    Arrival { token, is_presumed }
}

/// A relay passes on its master's word.
fn relayed(sight: &Sight, entrance: Entrance) -> Option<Arrival> {
    (sight.arrival != 0).then_some(Arrival { token: sight.arrival, is_presumed: entrance == Entrance::Unheard })
}

/// For a file that begins a lineage. `earlier` is the node that had its path.
pub fn of_new(
    rules: &Rules,
    path: &RelPath,
    sight: &Sight,
    entrance: Entrance,
    earlier: Option<&IndexNode>,
) -> Option<Arrival> {
    if rules.is_relay || sight.stat.kind != Kind::File {
        return relayed(sight, entrance);
    }
    let is_whole = rules.is_whole_file(path);
    match earlier.filter(|earlier| sight.is_of(earlier)) {
        // The file only changed while the master was down.
        Some(earlier) if !is_whole || sight.stat.has_contents_of(&earlier.stat) => earlier.arrival,
        _ if is_whole || entrance != Entrance::Written => {
            Some(arrival_of(path, &sight.stat, sight.identity, entrance == Entrance::Unheard))
        }
        _ => None,
    }
}

/// For a node that is about to take on `sight`. `was_written` says that an event reported a write.
pub fn of_changed(rules: &Rules, node: &IndexNode, sight: &Sight, was_written: bool) -> Option<Arrival> {
    if rules.is_relay || sight.stat.kind != Kind::File {
        let is_news = node.arrival.is_none_or(|known| known.token != sight.arrival);
        return relayed(sight, Entrance::Renamed).filter(|_| is_news).or(node.arrival);
    }
    let looks_unwritten = sight.is_of(node) && sight.stat.has_contents_of(&node.stat);
    let new = arrival_of(&node.path, &sight.stat, sight.identity, false);
    match (looks_unwritten, rules.is_whole_file(&node.path)) {
        // The writer has put the mtime back.
        (true, true) if was_written && sight.stat != node.stat => {
            Some(Arrival { token: stored::version_of(&sight.stat), ..new })
        }
        (true, _) => node.arrival,
        // The file may only have been touched. The replica tells by the bytes.
        (false, true) if !was_written && sight.is_of(node) && sight.stat.size == node.stat.size => {
            Some(Arrival { is_presumed: sight.stat.size > 0, ..new })
        }
        (false, is_whole) if is_whole || !sight.is_of(node) => Some(new),
        // A file that is still being written was not finished when the scan found it.
        (false, _) => node.arrival.filter(|arrival| !arrival.is_presumed),
    }
}

/// For a node that has just been given a new path. A relay hears its master's word a moment later.
pub fn of_moved(rules: &Rules, node: &IndexNode) -> Option<Arrival> {
    (!rules.is_relay && node.stat.kind == Kind::File).then(|| arrival_of(&node.path, &node.stat, node.identity, false))
}
