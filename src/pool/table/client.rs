//! What a table command needs in order to move bytes: the pool, and the engine's settings.

use std::sync::Arc;

use anyhow::Result;

use crate::config::Config;
use crate::engine::{Pipeline, Placement, Receivers};
use crate::pool::net::Net;
use crate::pool::transfer::Puller;

pub struct TableClient<'a> {
    pub(super) net: &'a Net,
    config: Config,
    placement: Placement,
    receivers: Arc<Receivers>,
}

impl<'a> TableClient<'a> {
    pub fn new(net: &'a Net, config: Config) -> Result<Self> {
        let placement = Placement::new(&config)?;
        Ok(Self { net, receivers: Arc::new(Receivers::new(&placement)), config, placement })
    }

    /// Starts the threads that compress and send.
    pub(super) fn start_pipeline(&self) -> Result<Pipeline> {
        Pipeline::new(&self.config, &self.placement, None)
    }

    pub(super) fn puller(&self) -> Puller<'_> {
        Puller {
            net: self.net,
            receivers: &self.receivers,
            stream_count: self.config.sender_threads,
            bytes_per_second: self.config.bandwidth_limit.now(),
            mover: None,
            on_progress: &drop,
        }
    }
}
