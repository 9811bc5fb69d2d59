//! The handle through which streams join a session, and its owner watches it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::LocalBoxFuture;
use tokio::sync::watch;

use super::receive::receive_frames;
use super::shared::SinkState;
use crate::engine::placement::Receivers;
use crate::engine::target::Target;
use crate::io::IoThread;
use crate::link::Parked;
use crate::wire::control::StreamId;
use crate::wire::hello::StreamName;

/// A sink's state, whatever its target.
pub(super) trait AnySink {
    fn receive(
        self: Arc<Self>,
        thread: Arc<IoThread>,
        id: StreamId,
        link: Parked,
    ) -> LocalBoxFuture<'static, io::Error>;
    fn messages_heard(&self) -> u64;
    fn received_bytes(&self) -> u64;
    fn is_idle(&self) -> bool;
    fn wanted_streams(&self) -> watch::Receiver<Option<u8>>;
}

impl<T: Target> AnySink for SinkState<T> {
    fn receive(
        self: Arc<Self>,
        thread: Arc<IoThread>,
        id: StreamId,
        link: Parked,
    ) -> LocalBoxFuture<'static, io::Error> {
        Box::pin(async move {
            let state = self.clone();
            let own_thread = thread.clone();
            let receiving =
                thread.run(async move || receive_frames(link.resume(Arc::default())?, id, state, own_thread).await);
            tokio::select! {
                Err(error) = receiving => error,
                () = self.events.closed() => io::Error::other("the session ended"),
            }
        })
    }

    fn messages_heard(&self) -> u64 {
        self.messages_heard.load(Relaxed)
    }

    fn received_bytes(&self) -> u64 {
        let streams = self.streams.lock();
        let open: u64 = streams.values().map(|stream| stream.received_bytes.load(Relaxed)).sum();
        open + self.closed_stream_bytes.load(Relaxed)
    }

    fn is_idle(&self) -> bool {
        self.transfers.lock().is_empty()
    }

    fn wanted_streams(&self) -> watch::Receiver<Option<u8>> {
        self.wanted_streams.subscribe()
    }
}

/// The receiving end of a session. `Sink::new` gives it with the driver that does its work.
#[derive(Clone)]
pub struct Sink {
    pub(super) state: Arc<dyn AnySink + Send + Sync>,
    pub(super) receivers: Arc<Receivers>,
}

impl Sink {
    /// Rises for as long as the source is alive.
    pub fn messages_heard(&self) -> u64 {
        self.state.messages_heard()
    }

    /// All that has come in on the data streams, counted as it arrives.
    pub fn received_bytes(&self) -> u64 {
        self.state.received_bytes()
    }

    /// Whether every operation that was offered is published.
    pub fn is_idle(&self) -> bool {
        self.state.is_idle()
    }

    pub(in crate::engine) fn wanted_streams(&self) -> watch::Receiver<Option<u8>> {
        self.state.wanted_streams()
    }

    /// Takes frames from `link` until it fails or the session ends, and returns why.
    pub(in crate::engine) async fn serve_stream(&self, name: StreamName, link: Parked) -> io::Error {
        match self.receivers.thread_for(name) {
            Ok(thread) => self.state.clone().receive(thread, name.id, link).await,
            Err(error) => error,
        }
    }
}
