//! The master's real tree: inotify, the watcher's looks at files, and the deletes of `pts prune`.

mod inotify;
pub mod unlink;
mod watched;

pub use watched::WatchedTree;
