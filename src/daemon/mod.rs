//! `ptsd`: start-up, signals, reload, and the roles that the parameters call for. All its tasks run on the main thread.
//!
//! `main_loop` has `preflight` check the home, and `supervisor` put the result in force: in `state`, and through
//! `master`, `worker` and `listener`. `server` answers other nodes, `control` the commands, and `metrics` Prometheus.
//! `switchover` changes the role when another node takes over, or this one does.
//! `arrivals` runs the hook and lists events, and `replicas` has the commands and the upkeep of what this node receives.

pub mod arrivals;
mod commands;
pub mod control;
mod listener;
mod lock;
mod main_loop;
mod master;
mod metrics;
mod preflight;
mod replica_status;
mod replicas;
mod server;
mod state;
mod status;
mod supervisor;
mod switchover;
mod worker;

pub use lock::running_pid;
pub use main_loop::run;
pub use preflight::{open_data_dir, pool_access};
pub use replica_status::{DirectoryStatus, HookStatus, MasterStatus};
pub use status::{DaemonStatus, PositionStatus};
