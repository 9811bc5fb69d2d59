//! The catalogue's keys, each with the type of its value. Touches nothing.
//!
//! The keys' text is stored, so it keeps its spelling where the names in the code have changed.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use crate::pool::records::{
    Alive, Downtime, Freeze, Head, Id, Intent, Progress, Reader, Retirement, Roster, Segment, SegmentId,
};
use crate::pool::settings::{Settings, TableName};

/// The text of a key whose value is a `T`.
pub struct Key<T>(pub String, PhantomData<fn() -> T>);

fn key<T>(text: impl Into<String>) -> Key<T> {
    Key(text.into(), PhantomData)
}

/// The keys under this prefix are few enough to be read whole by every command.
pub const STATE: &str = "state/";
pub const ALIVE: &str = "state/alive/";
pub const OWNERS: &str = "state/owners/";
pub const READERS: &str = "state/readers/";
/// The keys under this prefix grow with the data. Each change to one also changes [`clock`].
pub const RECORDS: &str = "records/";
pub const HEADS: &str = "records/tables/";
pub const SEGMENTS: &str = "records/segments/";
pub const INTENTS: &str = "records/intents/";
pub const RETIRED: &str = "records/retired/";

/// The first key after all those under `prefix`, which ends with a slash. In ASCII, `0` follows `/`.
pub(super) fn end_of(prefix: &str) -> String {
    format!("{}0", prefix.strip_suffix('/').unwrap_or(prefix))
}

pub fn format() -> Key<u32> {
    key("state/format")
}

pub fn roster() -> Key<Roster> {
    key("state/roster")
}

pub fn settings() -> Key<Settings> {
    key("state/settings")
}

/// The generation changes whenever the roster or the settings do.
pub fn generation() -> Key<Id> {
    key("state/stamp")
}

/// The demand changes whenever a table comes to need more workers than it did.
pub fn demand() -> Key<Id> {
    key("state/demand")
}

pub fn freeze() -> Key<Freeze> {
    key("state/freeze")
}

/// The value is the id of the worker that plans.
pub fn planner() -> Key<Id> {
    key("state/planner")
}

pub fn progress() -> Key<Progress> {
    key("state/progress")
}

/// The key is present while etcd refuses the planner's compactions, and holds etcd's answer.
pub fn compaction_refusal() -> Key<String> {
    key("state/uncompacted")
}

/// The key is never present. A write to it, under a guard that fails, shows whether etcd has space.
pub fn probe() -> Key<bool> {
    key("state/probe")
}

pub fn bytes_moved() -> Key<u64> {
    key("state/moved")
}

pub fn downtimes() -> Key<BTreeMap<Id, Downtime>> {
    key("state/downtimes")
}

pub fn alive(worker: Id) -> Key<Alive> {
    key(format!("{ALIVE}{worker}"))
}

/// The key is present while the command that opened the intent lives.
pub fn owner(intent: Id) -> Key<bool> {
    key(format!("{OWNERS}{intent}"))
}

pub fn reader(id: Id) -> Key<Reader> {
    key(format!("{READERS}{id}"))
}

/// The epoch counts how often the worker has acted on this catalogue. The worker keeps the same count on its shelf.
pub fn epoch(worker: Id) -> Key<u64> {
    key(format!("marks/{worker}"))
}

/// The clock gets a new random value with each change under [`RECORDS`], so one read shows whether there was any.
pub fn clock() -> Key<Id> {
    key("records/clock")
}

pub fn head(name: &TableName) -> Key<Head> {
    key(format!("{HEADS}{name}"))
}

/// Gives the keys that cut the segments' records into even slices.
pub fn segment_slices() -> impl Iterator<Item = String> {
    (1..=u8::MAX).map(|first_byte| format!("{SEGMENTS}{first_byte:02x}"))
}

pub fn segment(id: SegmentId) -> Key<Segment> {
    key(format!("{SEGMENTS}{}/{}", id.part, id.index))
}

pub fn segment_id(key: &str) -> Option<SegmentId> {
    let (part, index) = key.strip_prefix(SEGMENTS)?.split_once('/')?;
    Some(SegmentId { part: part.parse().ok()?, index: index.parse().ok()? })
}

pub fn intent(id: Id) -> Key<Intent> {
    key(format!("{INTENTS}{id}"))
}

/// Gives the prefix of one worker's retirements.
pub fn retirements_of(worker: Id) -> String {
    format!("{RETIRED}{worker}/")
}

pub fn retirement(worker: Id, id: Id) -> Key<Retirement> {
    key(format!("{}{id}", retirements_of(worker)))
}
