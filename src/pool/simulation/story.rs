//! Tells what happens in a schedule, for whoever has to find out why it failed.

use crate::pool::catalogue::{Write, keys};
use crate::pool::format::decode;
use crate::pool::records::{CopyName, Freeze, Head, Id, Intent, Phase, Retirement, Roster, Segment};

fn list<T>(items: impl IntoIterator<Item = T>, spell: impl Fn(T) -> String) -> String {
    format!("[{}]", items.into_iter().map(spell).collect::<Vec<_>>().join(" "))
}

pub fn ids<'a>(ids: impl IntoIterator<Item = &'a Id>) -> String {
    list(ids, |id| format!("{id:.4}"))
}

pub fn copies<'a>(copies: impl IntoIterator<Item = &'a CopyName>) -> String {
    list(copies, |copy| format!("{:.4}/{}@{:.4}", copy.segment.part, copy.segment.index, copy.intent))
}

pub fn heads<'a>(heads: impl IntoIterator<Item = &'a Head>) -> String {
    list(heads, |Head { name, table, version, copies, parts, .. }| {
        format!("{name} {table:.4} v{version} copies={copies} {}", ids(parts.iter().map(|part| &part.id)))
    })
}

fn value(key: &str, bytes: &[u8]) -> Option<String> {
    Some(if key.starts_with(keys::HEADS) {
        heads([&decode::<Head>(bytes).ok()?])
    } else if key.starts_with(keys::SEGMENTS) {
        list(decode::<Segment>(bytes).ok()?.holders, |holder| {
            format!("{:.4}@{:.4}{}", holder.worker, holder.intent, "!".repeat(holder.is_damaged.into()))
        })
    } else if key.starts_with(keys::INTENTS) {
        match decode::<Intent>(bytes).ok()?.phase {
            Phase::Committed(receipt) => {
                format!(
                    "Committed witnesses={} missed={:?} obsolete={}",
                    ids(&receipt.witnesses),
                    receipt.missed.as_ref().map(ids),
                    ids(&receipt.obsolete_parts)
                )
            }
            phase => format!("{phase:?}"),
        }
    } else if key.starts_with(keys::RETIRED) {
        let retirement: Retirement = decode(bytes).ok()?;
        format!(
            "{} aborted={} gone={}",
            copies(&retirement.copies),
            ids(&retirement.aborted),
            ids(&retirement.tombstones)
        )
    } else if key == keys::roster().0 {
        list(decode::<Roster>(bytes).ok()?.members, |(id, member)| {
            format!("{}={id:.4}:{:?}", member.name, member.service)
        })
    } else if key == keys::freeze().0 {
        decode::<Freeze>(bytes).ok()?.cause
    } else {
        return None;
    })
}

/// `None` for mere bookkeeping.
pub fn change(Write { key, value: bytes, .. }: &Write) -> Option<String> {
    let short: Vec<_> = key
        .trim_start_matches(keys::RECORDS)
        .split('/')
        .map(|word| if word.parse::<Id>().is_ok() { &word[..4] } else { word })
        .collect();
    Some(format!("{} = {}", short.join("/"), bytes.as_ref().map_or(Some("-".into()), |bytes| value(key, bytes))?))
}
