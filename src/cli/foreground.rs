//! What a command that moves data needs: a runtime, and word of Ctrl-C.

use std::rc::Rc;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::SetOnce;

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    super::log_to_stderr(tracing::Level::WARN);
    crate::io::run_main(work)?
}

/// SIGINT or SIGTERM.
pub struct Interruption(Rc<SetOnce<()>>);

impl Interruption {
    pub fn watch() -> Result<Self> {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let came = Rc::<SetOnce<()>>::default();
        let watched = Self(came.clone());
        tokio::task::spawn_local(async move {
            tokio::select! {
             _ = interrupt.recv() => {}
             _ = terminate.recv() => {}
            }
            came.set(())
        });
        Ok(watched)
    }

    pub async fn wait(&self) {
        self.0.wait().await;
    }

    pub fn has_come(&self) -> bool {
        self.0.initialized()
    }

    /// Runs `work`, and drops it if the signal comes first.
    pub async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
         biased;
         () = self.wait() => bail!("interrupted"),
         outcome = work => outcome,
        }
    }
}
