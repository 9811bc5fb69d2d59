//! Arguments, output and exit codes of the three programs. `pts.rs` lists the commands, and each has a file.

mod accept_disk;
mod copy;
mod doctor;
mod exit;
mod follow;
mod foreground;
mod histograms;
mod home_option;
mod logging;
mod manuals;
mod output;
mod paths;
mod pool;
pub mod pts;
pub mod ptsconfigure;
pub mod ptsd;
mod replicas;
mod status;
mod top;
