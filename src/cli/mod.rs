//! Arguments, output and exit codes of the programs. `pts.rs` lists the commands, and each has a file.

mod accept_disk;
mod copy;
mod dashes;
mod doctor;
mod events;
mod exit;
mod follow;
mod foreground;
mod grant;
mod health;
mod histograms;
mod history;
mod home_option;
mod logging;
mod manuals;
mod output;
mod paths;
mod pause;
mod pool;
pub mod pts;
pub mod ptsconfigure;
pub mod ptsd;
pub mod ptsrecover;
mod replicas;
mod restore;
mod status;
mod top;
