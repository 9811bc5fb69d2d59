//! Tests of the real programs, as separate processes on real sockets and file systems.

mod addresses;
mod backends;
mod commands;
mod configuration;
mod copy;
mod disks;
mod files;
mod hostile;
mod keeping;
mod links;
mod live;
mod old_kernels;
mod operating;
mod packages;
mod pipeline;
mod pool;
mod random;
mod restarts;
mod rig;
mod ssh;
mod watching;
