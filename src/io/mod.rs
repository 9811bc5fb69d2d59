//! The system layer: io_uring and epoll behind one set of calls, with the buffers, queues and
//! I/O threads that they run on. It touches disks, sockets and the scheduler, and knows nothing of transfers.
//! All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

mod buffer;
pub mod cores;
pub mod file;
pub mod groups;
pub mod parallel;
mod paths;
mod queue;
mod ring;
mod socket;
pub mod sys;
pub mod tcp;
mod thread;
mod zero_copy;

pub use buffer::{BUFFER_BYTES, Buffer, PAGE_BYTES};
pub use paths::{PATHS, Paths};
pub use queue::Queue;
pub use ring::submit_queued;
pub use socket::{Socket, Stable};
pub use thread::{Backend, IoThread, blocking, on_own_thread, optional_opcodes, probe_ring, run_main, start_pinned};
