//! The sender stage: one task for each stream, taking whichever frame is next.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::pack::Packed;
use super::{Event, Job};
use crate::io::Queue;
use crate::link::Link;
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::StreamId;
use crate::wire::frame::{Extent, Header};

/// Returns why the stream ended.
pub(super) async fn send_frames(link: Link, stream: StreamId, frames: Arc<Queue<Job>>, reads_too: bool) -> io::Error {
    let next = async || {
        let mut job = frames.pop().await;
        record(Stage::Queue, job.queued_at.elapsed());
        let packed = match job.packed.take() {
            Some(packed) => packed,
            None => job.pack().await,
        };
        (job, packed)
    };
    // A sender that does its own reading does the next read while it sends.
    let (read, mut ready) = tokio::sync::mpsc::channel(1);
    let reading = async {
        while reads_too && let Ok(room) = read.reserve().await {
            room.send(next().await);
        }
        std::future::pending().await
    };
    let sending = async {
        loop {
            let Some((job, packed)) = (if reads_too { ready.recv().await } else { Some(next().await) }) else {
                continue;
            };
            send(&link, stream, job, &packed).await?;
        }
    };
    tokio::select! {
            Err::<Infallible, _>(error) = sending => error,
            error = link.closed() => error,
    never = reading => never,
        }
}

async fn send(link: &Link, stream: StreamId, job: Job, packed: &Packed) -> io::Result<()> {
    let (id, events) = job.ticket.take(stream);
    let mut extents = Vec::with_capacity(job.pieces.len());
    for (piece, content) in job.pieces.into_iter().zip(&packed.contents) {
        match content {
            Ok(content) => extents.push(Extent { transfer: piece.transfer, range: piece.range, content: *content }),
            Err(spoil) => drop(events.send(Event::Spoiled(piece.transfer, spoil.clone()))),
        }
    }
    let header = Header { id, codec: packed.codec, payload_bytes: packed.payload_bytes as u32, extents };
    let started = Instant::now();
    link.send_frame(&header.to_bytes(), &packed.payload, packed.payload_bytes).await?;
    record(Stage::Send, started.elapsed());
    let _ = events.send(Event::Sent(stream, header));
    Ok(())
}
