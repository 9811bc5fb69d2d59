//! The decoder stage: threads that decode and check large frames for any stream, so that one stream can use every core.

use std::time::Instant;

use crossbeam::channel::{SendError, Sender, unbounded};
use tokio::sync::oneshot;

use crate::codec::{Decoder, Undecodable};
use crate::io::{Buffer, start_pinned};
use crate::telemetry::latency::{Stage, record};
use crate::wire::Violation;
use crate::wire::frame::Header;

/// A frame's header, and its checked bytes.
pub(super) struct UnpackedFrame {
    pub header: Header,
    pub bytes: Result<Buffer, Violation>,
}

/// Decodes a compressed payload, and checks the result against the header's hashes.
pub(super) fn decode_frame(decoder: &mut Decoder, header: Header, payload: Buffer) -> UnpackedFrame {
    let codec = header.codec;
    decode_with(header, payload, |packed, raw| decoder.decode(codec, packed, raw))
}

pub(super) fn decode_with(
    header: Header,
    payload: Buffer,
    decode: impl FnOnce(&[u8], &mut [u8]) -> Result<(), Undecodable>,
) -> UnpackedFrame {
    let started = Instant::now();
    let mut raw = Buffer::take();
    let packed = &payload[..header.payload_bytes as usize];
    let bytes = match decode(packed, &mut raw[..header.raw_bytes()]) {
        Ok(()) => {
            record(Stage::Decompress, started.elapsed());
            header.verify(&raw).map(|()| raw)
        }
        Err(_) => Err(Violation("a chunk does not decompress to its stated size")),
    };
    UnpackedFrame { header, bytes }
}

type DecodeJob = Box<dyn FnOnce(&mut Decoder) + Send>;

/// Dropping this ends the threads.
pub(super) struct Decoders {
    /// Unbounded in type only: each session bounds its own frames.
    jobs: Sender<DecodeJob>,
}

impl Decoders {
    /// Starts a thread for each item, pinned if the item names a core.
    pub fn start(cores: impl Iterator<Item = Option<usize>>) -> Self {
        let (jobs, waiting) = unbounded::<DecodeJob>();
        for (index, core) in cores.enumerate() {
            let waiting = waiting.clone();
            let name = format!("pts-decode-{}", index + 1);
            let serve = move || {
                let mut decoder = Decoder::default();
                waiting.iter().for_each(|job| job(&mut decoder));
            };
            if let Err(error) = start_pinned(name.clone(), core, serve) {
                tracing::warn!("{name} cannot be started: {error}");
            }
        }
        Self { jobs }
    }

    /// Queues the frame at once. If no thread could be started, the caller's thread decodes it.
    pub fn decode(&self, header: Header, payload: Buffer) -> oneshot::Receiver<UnpackedFrame> {
        let (done, unpacked) = oneshot::channel();
        let job = move |decoder: &mut Decoder| drop(done.send(decode_frame(decoder, header, payload)));
        if let Err(SendError(job)) = self.jobs.send(Box::new(job)) {
            job(&mut Decoder::default());
        }
        unpacked
    }
}
