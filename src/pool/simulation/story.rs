//! Prints what happens in a schedule, for whoever has to find out why it failed. Ids are cut to four digits.

use tokio::time::Instant;

use crate::pool::catalogue::{Write, keys};
use crate::pool::format::decode;
use crate::pool::records::{CopyName, Freeze, Head, Id, Intent, Phase, Retirement, Roster, Segment};
use crate::pool::worker::Memo;

/// The default story is silent, and so never formats an event.
#[derive(Clone, Copy, Default)]
pub struct Story {
    printed_since: Option<Instant>,
}

impl Story {
    pub fn printed() -> Self {
        Self { printed_since: Some(Instant::now()) }
    }

    pub fn tell(self, event: impl FnOnce() -> String) {
        self.tell_all(|| [event()]);
    }

    pub fn tell_all<Events: IntoIterator<Item = String>>(self, events: impl FnOnce() -> Events) {
        let Some(began) = self.printed_since else { return };
        for event in events() {
            println!("{:7.3} {event}", began.elapsed().as_secs_f64());
        }
    }
}

fn list<T>(items: impl IntoIterator<Item = T>, describe: impl Fn(T) -> String) -> String {
    format!("[{}]", items.into_iter().map(describe).collect::<Vec<_>>().join(" "))
}

fn ids<'a>(ids: impl IntoIterator<Item = &'a Id>) -> String {
    list(ids, |id| format!("{id:.4}"))
}

pub fn copies<'a>(copies: impl IntoIterator<Item = &'a CopyName>) -> String {
    list(copies, |copy| format!("{:.4}/{}@{:.4}", copy.segment.part, copy.segment.index, copy.intent))
}

fn heads<'a>(heads: impl IntoIterator<Item = &'a Head>) -> String {
    list(heads, |Head { name, table, version, copies, parts, .. }| {
        format!("{name} {table:.4} v{version} copies={copies} {}", ids(parts.iter().map(|part| &part.id)))
    })
}

/// A damaged copy ends in `!`.
fn holders(segment: &Segment) -> String {
    list(&segment.holders, |holder| {
        format!("{:.4}@{:.4}{}", holder.worker, holder.intent, if holder.is_damaged { "!" } else { "" })
    })
}

fn phase(phase: &Phase) -> String {
    let Phase::Committed(receipt) = phase else { return format!("{phase:?}") };
    format!(
        "Committed witnesses={} missed={:?} obsolete={}",
        ids(&receipt.witnesses),
        receipt.missed.as_ref().map(ids),
        ids(&receipt.obsolete_parts)
    )
}

fn retirement(retirement: &Retirement) -> String {
    let Retirement { copies: retired, aborted, tombstones } = retirement;
    format!("{} aborted={} tombstones={}", copies(retired), ids(aborted), ids(tombstones))
}

fn value(key: &str, bytes: &[u8]) -> Option<String> {
    if key.starts_with(keys::HEADS) {
        Some(heads([&decode::<Head>(bytes).ok()?]))
    } else if key.starts_with(keys::SEGMENTS) {
        Some(holders(&decode(bytes).ok()?))
    } else if key.starts_with(keys::INTENTS) {
        Some(phase(&decode::<Intent>(bytes).ok()?.phase))
    } else if key.starts_with(keys::RETIRED) {
        Some(retirement(&decode(bytes).ok()?))
    } else if key == keys::roster().0 {
        let members = decode::<Roster>(bytes).ok()?.members;
        Some(list(members, |(id, member)| format!("{}={id:.4}:{:?}", member.name, member.service)))
    } else if key == keys::freeze().0 {
        Some(decode::<Freeze>(bytes).ok()?.cause)
    } else {
        None
    }
}

/// Describes a write to the catalogue, unless it is mere bookkeeping.
pub fn change(write: &Write) -> Option<String> {
    let described = match &write.value {
        Some(bytes) => value(&write.key, bytes)?,
        None => "-".into(),
    };
    let words = write.key.trim_start_matches(keys::RECORDS).split('/');
    let short_key: Vec<_> = words.map(|word| if word.parse::<Id>().is_ok() { &word[..4] } else { word }).collect();
    Some(format!("{} = {described}", short_key.join("/")))
}

/// Describes what a worker saves, unless it concerns no table or part.
pub fn memo(worker: Id, memo: &Memo) -> Option<String> {
    let Memo { forgotten_tables, tombstones, unconfirmed_parts, settled_parts, .. } = memo;
    if memo.heads.is_empty()
        && [forgotten_tables, tombstones, unconfirmed_parts, settled_parts].iter().all(|ids| ids.is_empty())
    {
        return None;
    }
    Some(format!(
        "{worker:.4} notes {} forget={} tombstones={} begun={} settled={}",
        heads(&memo.heads),
        ids(forgotten_tables),
        ids(tombstones),
        ids(unconfirmed_parts),
        ids(settled_parts)
    ))
}
