//! Starts a named thread that shares the master.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::replication::master::shared::Master;

pub fn spawn<T: Send + 'static>(
    name: &str,
    master: &Arc<Master>,
    work: impl FnOnce(&Master) -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let master = master.clone();
    std::thread::Builder::new().name(name.into()).spawn(move || work(&master))
}
