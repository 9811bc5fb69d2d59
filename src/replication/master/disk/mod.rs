//! The master's real tree: inotify, and the watcher's looks at files.

mod inotify;
mod watched;

pub use watched::WatchedTree;
