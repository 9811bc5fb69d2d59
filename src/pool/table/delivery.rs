//! Sends one segment to one worker.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use futures_util::future::try_join;
use tokio::sync::mpsc;

use crate::link::HEARTBEAT;
use crate::pool::channel::Channel;
use crate::pool::frames::Frame;
use crate::pool::net::{Piece, hear};
use crate::pool::records::Contents;
use crate::wire::{delimit, encode};

#[derive(Clone)]
pub enum Parcel {
    Frame(Rc<Frame>),
    End(Contents),
}

/// Returns once the worker has the segment durably. It listens while it sends, because only the worker can
/// tell that bytes are still arriving.
pub async fn deliver(channel: &Channel, mut parcels: mpsc::Receiver<Parcel>, on_progress: &dyn Fn(u64)) -> Result<()> {
    let advanced_at = Cell::new(Instant::now());
    let sending = async {
        loop {
            match tokio::time::timeout(HEARTBEAT, parcels.recv()).await {
                Ok(Some(Parcel::Frame(frame))) => {
                    let mut lead = Vec::new();
                    delimit(&encode(&Piece::Bytes((frame.header.len() + frame.payload_bytes) as u32)), &mut lead);
                    lead.extend(&frame.header);
                    channel.send_block(&lead, &frame.payload, frame.payload_bytes).await?;
                }
                Ok(Some(Parcel::End(contents))) => return Ok(channel.send(&Piece::End(contents)).await?),
                Ok(None) => anyhow::bail!("the segment was given up"),
                // The source or another holder is slow, and this worker is not to blame.
                Err(_) => {
                    advanced_at.set(Instant::now());
                    channel.send(&Piece::Pause).await?;
                }
            }
        }
    };
    try_join(hear::<()>(channel, &advanced_at, on_progress), sending).await.map(drop)
}
