//! The runtime in which a command runs, and word of Ctrl-C. Installs signal handlers.

use std::rc::Rc;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::SetOnce;

use super::logging::{abort_on_panic, log_to_stderr};

/// Runs a command to its end. Call this only once in a process.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    log_to_stderr(tracing::Level::WARN);
    abort_on_panic();
    crate::io::run_main(work)?
}

/// SIGINT or SIGTERM. Once a command watches for these signals, they no longer end the process by themselves.
pub struct Interruption(Rc<SetOnce<()>>);

impl Interruption {
    pub fn watch() -> Result<Self> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let signalled = Rc::<SetOnce<()>>::default();
        let interruption = Self(signalled.clone());
        tokio::task::spawn_local(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            signalled.set(())
        });
        Ok(interruption)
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
