//! The sender stage: one task for each stream, taking whichever frame is next.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;

use super::events::{EventSender, SourceEvent};
use super::job::FrameJob;
use crate::codec::{Codec, ContextEncoder};
use crate::engine::origin::Packed;
use crate::io::Queue;
use crate::link::{Link, hear_reply};
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::StreamId;
use crate::wire::frame::{Extent, Header};
use crate::wire::hello::AttachStream;

/// One stream's task. Dropping it reports the stream's end, after all else that the task reported.
pub(super) struct StreamSender {
    pub stream: StreamId,
    pub frames: Arc<Queue<FrameJob>>,
    pub events: EventSender,
    /// There are no compressors, so the sender packs its own frames.
    pub packs_too: bool,
    /// False while the coordinator has no use for this stream.
    pub may_send: watch::Receiver<bool>,
    /// The peer has yet to accept the stream.
    pub awaits_reply: bool,
    pub context: RefCell<ContextEncoder>,
}

impl Drop for StreamSender {
    fn drop(&mut self) {
        self.events.send(SourceEvent::StreamDown(self.stream));
    }
}

impl StreamSender {
    /// Returns why the stream ended.
    pub async fn run(&self, link: Link) -> io::Error {
        let sending =
            async { if self.packs_too { self.pack_while_sending(&link).await } else { self.send_packed(&link).await } };
        tokio::select! {
            Err(error) = sending => error,
            error = self.closed(&link) => error,
        }
    }

    async fn closed(&self, link: &Link) -> io::Error {
        if self.awaits_reply
            && let Err(refusal) = hear_reply::<AttachStream>(link).await
        {
            return refusal;
        }
        link.closed().await
    }

    async fn next_job(&self) -> FrameJob {
        let mut may_send = self.may_send.clone();
        // The gate is dropped only when the stream is being closed.
        while may_send.wait_for(|is_open| *is_open).await.is_ok() {
            tokio::select! {
                biased;
                job = self.frames.pop() => return job,
                _ = may_send.changed() => {}
            }
        }
        std::future::pending().await
    }

    async fn next_frame(&self) -> (FrameJob, Arc<Packed>) {
        loop {
            let mut job = self.next_job().await;
            record(Stage::Queue, job.queued_at.elapsed());
            if let Some(packed) = job.packed.take() {
                return (job, packed);
            }
            if let Some(frame) = job.pack().await {
                return frame;
            }
        }
    }

    async fn send_packed(&self, link: &Link) -> io::Result<Infallible> {
        loop {
            let (job, packed) = self.next_frame().await;
            self.send(link, job, &packed).await?;
        }
    }

    /// Reads the next frame while the present one is sent.
    async fn pack_while_sending(&self, link: &Link) -> io::Result<Infallible> {
        let (packed_frames, mut ready) = tokio::sync::mpsc::channel(1);
        let packing = async {
            while let Ok(room) = packed_frames.reserve().await {
                room.send(self.next_frame().await);
            }
            std::future::pending().await
        };
        let sending = async {
            while let Some((job, packed)) = ready.recv().await {
                self.send(link, job, &packed).await?;
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = sending => failed,
            never = packing => never,
        }
    }

    async fn send(&self, link: &Link, job: FrameJob, packed: &Packed) -> io::Result<()> {
        let id = job.claim.use_on(self.stream);
        let mut extents = Vec::with_capacity(job.pieces.len());
        for (piece, content) in job.pieces.into_iter().zip(&packed.contents) {
            match content {
                Ok(content) => extents.push(Extent { transfer: piece.transfer, range: piece.range, content: *content }),
                Err(spoil) => self.events.send(SourceEvent::Spoiled(piece.transfer, spoil.clone())),
            }
        }
        let payload = &packed.payload;
        let in_context =
            payload.awaits_context.then(|| self.context.borrow_mut().encode(payload.bytes())).transpose()?;
        let (codec, length) =
            in_context.as_ref().map_or((payload.codec, payload.length), |bytes| (Codec::Zstd, bytes.len()));
        let header = Header {
            id,
            codec,
            is_in_context: in_context.is_some(),
            payload_bytes: length as u32,
            proof: payload.proof,
            extents,
        };
        let started = Instant::now();
        match &in_context {
            Some(bytes) => link.send(&[&header.to_bytes(), bytes]).await?,
            None => link.send_frame(&header.to_bytes(), &payload.buffer, payload.length).await?,
        }
        record(Stage::Send, started.elapsed());
        self.events.send(SourceEvent::Sent(self.stream, header));
        Ok(())
    }
}
