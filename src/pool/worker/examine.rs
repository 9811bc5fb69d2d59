//! Rereads a copy as a `get` would: every frame is decoded and matched against its checksum.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;

use crate::io::{Buffer, blocking};
use crate::link::HEARTBEAT;
use crate::pool::frames::{Fault, Unpacker};
use crate::pool::records::Contents;
use crate::pool::requests::Condition;

use crate::store::content;

fn unpack(file: &File, contents: Contents, read_bytes: &AtomicU64) -> Result<(), Fault> {
    let mut unpacker = Unpacker::new(contents);
    let mut offset = 0;
    while let Some(length) = unpacker.wanted_bytes()? {
        let mut block = Buffer::take();
        content::read_into(file, offset, &mut block[..length]).map_err(|_| Fault::Damaged)?;
        unpacker.feed(block)?;
        offset += length as u64;
        read_bytes.fetch_add(length as u64, Relaxed);
    }
    Ok(())
}

pub(super) async fn examine(file: File, contents: Contents, on_progress: &dyn Fn(u64)) -> Result<Condition> {
    let read_bytes = Arc::new(AtomicU64::new(0));
    let counter = read_bytes.clone();
    let mut unpacking = std::pin::pin!(blocking(move || unpack(&file, contents, &counter)));
    loop {
        let outcome = tokio::time::timeout(HEARTBEAT, &mut unpacking).await;
        on_progress(read_bytes.swap(0, Relaxed));
        match outcome {
            Ok(Ok(())) => return Ok(Condition::Sound),
            Ok(Err(Fault::Damaged)) => return Ok(Condition::Damaged),
            Ok(Err(Fault::Miscoded)) => return Ok(Condition::Miscoded),
            Ok(Err(newer @ Fault::Newer(_))) => return Err(newer.into()),
            Err(_) => {}
        }
    }
}
