//! The ledger's list of arrivals, and how far the hook has come in it. Reads the clock.
//!
//! An event is committed with its file's record, so a crash leaves both or neither.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use redb::{ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::tables::read_record;
use super::{Ledger, Record, Trust};
use crate::store::database::{NUMBERS, number};
use crate::store::stored::{self, TimeV1};
use crate::wire::{RelPath, Timestamp};

const EVENTS: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("events");
/// The hook has dealt with the events up to this position. 0 if there has never been a hook.
const HOOKED: &str = "hooked";
/// The position of the last event that was dropped for its age.
const TRIMMED: &str = "events_trimmed";

/// The last position given out. It is held while events are committed, so that the ledgers of a collector share one order.
pub(super) static LAST_POSITION: Mutex<u64> = Mutex::new(0);
/// Changes when any ledger of the process has a new event.
pub static ANY_EVENT: LazyLock<watch::Sender<()>> = LazyLock::new(Default::default);

/// A position is a time in microseconds, so that none is given out twice even if a ledger is lost.
fn advance(last: &mut u64) -> u64 {
    *last = Timestamp::now().micros().max(*last + 1);
    *last
}

/// Every event up to the result is committed, and every later one has a higher position. It may block.
pub fn present_event_position() -> u64 {
    advance(&mut LAST_POSITION.lock())
}

#[derive(Serialize, Deserialize)]
struct EventV1 {
    path: Vec<u8>,
    size: u64,
    mtime: TimeV1,
    token: u64,
}

/// A finished file has become durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArrivalEvent {
    pub position: u64,
    pub path: RelPath,
    pub size: u64,
    pub mtime: Timestamp,
    pub token: u64,
}

/// A file that the hook has succeeded for, and that is gone.
pub struct ConsumedFile {
    pub size: u64,
    pub mtime: Timestamp,
    /// 0 if the bytes could not be read.
    pub fingerprint: u64,
}

/// Adds an event for each file, and returns the last one's position.
pub(super) fn add(transaction: &WriteTransaction, arrived: &[(&RelPath, &Record)], last: &mut u64) -> Result<u64> {
    let mut events = transaction.open_table(EVENTS)?;
    for (path, record) in arrived {
        let Some(stat) = record.stat else { continue };
        let event = EventV1 {
            path: path.as_bytes().into(),
            size: stat.size,
            mtime: stat.meta.mtime.into(),
            token: record.arrival,
        };
        events.insert(advance(last), &*stored::encode(&event))?;
    }
    Ok(*last)
}

impl Ledger {
    pub(super) fn load_events(&self) -> Result<()> {
        let transaction = self.database.begin_write()?;
        let last_event = transaction.open_table(EVENTS)?.last()?.map_or(0, |(position, _)| position.value());
        let hooked = number(&transaction.open_table(NUMBERS)?, HOOKED)?;
        transaction.commit()?;
        self.last_event.send_replace(last_event);
        self.hooked.store(hooked, Relaxed);
        // The clock may have been set back since.
        let mut last = LAST_POSITION.lock();
        *last = last_event.max(hooked).max(*last);
        Ok(())
    }

    pub fn events_after(&self, position: u64, most: usize) -> Result<Vec<ArrivalEvent>> {
        let mut listed = Vec::new();
        if *self.last_event.borrow() > position {
            for row in self.database.begin_read()?.open_table(EVENTS)?.range(position + 1..)?.take(most) {
                let (position, bytes) = row?;
                let EventV1 { path, size, mtime, token } = stored::decode(bytes.value())?;
                let position = position.value();
                listed.push(ArrivalEvent { position, path: path.try_into()?, size, mtime: mtime.into(), token });
            }
        }
        Ok(listed)
    }

    /// Events up to this position may have been dropped.
    pub fn trimmed_position(&self) -> Result<u64> {
        number(&self.database.begin_read()?.open_table(NUMBERS)?, TRIMMED)
    }

    /// Drops the events that are older than `age`. With a hook, it leaves those that the hook has yet to deal with.
    pub fn trim_events(&self, age: Duration, has_hook: bool) -> Result<()> {
        let through = Timestamp::ago(age).micros().min(if has_hook { self.hook_position() } else { u64::MAX });
        if self.events_after(0, 1)?.first().is_none_or(|first| first.position > through) {
            return Ok(());
        }
        let transaction = self.database.begin_write()?;
        let mut trimmed = 0;
        transaction.open_table(EVENTS)?.retain_in(..=through, |position, _| {
            trimmed = position;
            false
        })?;
        transaction.open_table(NUMBERS)?.insert(TRIMMED, trimmed)?;
        Ok(transaction.commit()?)
    }

    /// 0 if there has never been a hook.
    pub fn hook_position(&self) -> u64 {
        self.hooked.load(Relaxed)
    }

    /// Has the ledger's first hook begin with the event after `position`.
    pub fn begin_hook(&self, position: u64) -> Result<()> {
        if self.hook_position() == 0 {
            self.write(|_, numbers| Ok(numbers.insert(HOOKED, position).map(drop)?))?;
            self.hooked.fetch_max(position, Relaxed);
        }
        Ok(())
    }

    /// Until the loan ends, the file may be missing because the hook has moved it.
    pub fn lend(&self, path: &RelPath) {
        *self.lent.lock() = Some(path.clone());
    }

    pub fn end_loan(&self) {
        self.lent.lock().take();
    }

    pub fn is_lent(&self, path: &RelPath) -> bool {
        self.lent.lock().as_ref() == Some(path)
    }

    pub fn has_lent_within(&self, top: &RelPath) -> bool {
        self.lent.lock().as_ref().is_some_and(|lent| lent.is_within(top))
    }

    /// Moves the hook past an event.
    pub fn finish_hook(&self, event: &ArrivalEvent, consumed: Option<ConsumedFile>) -> Result<()> {
        let path = &event.path;
        // The hook may not have seen what was appended while it ran.
        let as_consumed = |record: Record| {
            let ConsumedFile { size, mtime, fingerprint } = *consumed.as_ref()?;
            let is_of_event = record.arrival == event.token
                && record.stat.is_some_and(|stat| (stat.size, stat.meta.mtime) == (size, mtime));
            is_of_event.then_some(Record { trust: Trust::Consumed, version: fingerprint, ..record })
        };
        self.write(|tables, numbers| {
            let current = read_record(&tables.records, path)?;
            if let Some(record) = current.and_then(as_consumed) {
                if current.is_some_and(|current| current.trust == Trust::Stale) {
                    // A later version has waited for the hook, so the doubt must stay.
                    tables.set(path, Some(&Record::missing(record.lineage)))?;
                    tables.keep_as_former(path, &record)?;
                } else {
                    tables.set(path, Some(&record))?;
                }
            } else if let Some(former) = read_record(&tables.former, path)?.and_then(as_consumed) {
                tables.keep_as_former(path, &former)?;
            }
            Ok(numbers.insert(HOOKED, event.position).map(drop)?)
        })?;
        self.hooked.store(event.position, Relaxed);
        Ok(())
    }

    /// The record of the file at `path`, if the hook has consumed it or may be doing so.
    pub fn consumed(&self, path: &RelPath) -> Result<Option<Record>> {
        if self.hook_position() == 0 {
            return Ok(None);
        }
        // A loan ends only once its outcome is committed.
        let is_lent = self.is_lent(path);
        Ok(self.last_known(path)?.filter(|record| is_lent || record.trust == Trust::Consumed))
    }
}
