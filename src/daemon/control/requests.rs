//! What the commands ask of the daemon. `answers.rs` answers. Touches nothing.
//!
//! Both ends are of one release, so these types may change freely. They travel as postcard, which cannot carry serde's
//! `flatten`, `untagged` or `skip_serializing_if`: wrap a type that uses those in [`AsJson`].

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::config::CollectedDir;
use crate::daemon::status::DaemonStatus;
use crate::daemon::switchover::Recovery;
use crate::replication::master::{Finding, Quorum};
use crate::replication::unlink::PruneTerms;
use crate::store::ArrivalEvent;
use crate::telemetry::latency::Latencies;
use crate::wire::RelPath;
use crate::wire::request::{AsJson, request};

/// The service behind the control socket.
pub enum DaemonService {}

#[derive(Serialize, Deserialize)]
pub struct ReadStatus;
request!(DaemonService: ReadStatus => AsJson<DaemonStatus>);

#[derive(Serialize, Deserialize)]
pub struct ReadLatencies;
request!(DaemonService: ReadLatencies => Latencies);

/// Asks for the `DATA_DIR` in force, which the paths of other requests are relative to.
#[derive(Serialize, Deserialize)]
pub struct ReadDataDir;
request!(DaemonService: ReadDataDir => OsString);

/// `pts wait`. The reply is a closing line for the user, or empty.
#[derive(Serialize, Deserialize)]
pub struct AwaitPaths {
    pub paths: Vec<RelPath>,
    pub quorum: Quorum,
}
request!(DaemonService: AwaitPaths => String, updates Finding);

/// `pts verify`. The reply is a closing line for the user.
#[derive(Serialize, Deserialize)]
pub struct VerifyPaths {
    pub paths: Vec<RelPath>,
    pub repair: bool,
    pub quorum: Quorum,
}
request!(DaemonService: VerifyPaths => String, updates Finding);

/// `pts prune`. The reply is a closing line for the user.
#[derive(Serialize, Deserialize)]
pub struct PrunePaths {
    pub paths: Vec<RelPath>,
    pub terms: PruneTerms,
    pub quorum: Quorum,
}
request!(DaemonService: PrunePaths => String, updates Finding);

/// Ends the session with the present master, and takes only the master of this name from now on.
#[derive(Serialize, Deserialize)]
pub struct FollowMaster {
    pub name: String,
    pub dir: Option<CollectedDir>,
}
request!(DaemonService: FollowMaster => ());

/// `pts pause` and `pts resume`. The reply is a closing line for the user.
#[derive(Serialize, Deserialize)]
pub struct SetPaused {
    pub node: Option<String>,
    pub is_paused: bool,
}
request!(DaemonService: SetPaused => String);

/// `pts events`.
#[derive(Serialize, Deserialize)]
pub struct ListEvents {
    pub since: u64,
    pub follows: bool,
}
request!(DaemonService: ListEvents => (), updates ArrivalEvent);

/// Reads the key files again, and nothing else. Sessions whose keys are gone end.
#[derive(Serialize, Deserialize)]
pub struct ReloadKeys;
request!(DaemonService: ReloadKeys => ());

/// `ptsrecover -equalize`.
#[derive(Serialize, Deserialize)]
pub struct EqualizeReplica;
request!(DaemonService: EqualizeReplica => Recovery);

/// `pts promote`. The updates and the reply are lines for the user.
#[derive(Serialize, Deserialize)]
pub struct Promote {
    pub is_forced: bool,
}
request!(DaemonService: Promote => String, updates String);

/// The service behind the archive socket, which has this one request.
pub enum ArchiveService {}

/// `pts archive`. The file itself was passed over the socket. The reply is a closing line for the user, or empty.
#[derive(Serialize, Deserialize)]
pub struct ArchiveFile {
    pub path: RelPath,
    pub quorum: Quorum,
}
request!(ArchiveService: ArchiveFile => String, updates Finding);

/// Waits for the next reload, and fails if the reload does. The reply says what the daemon then runs as.
#[derive(Serialize, Deserialize)]
pub struct AwaitReload;
request!(DaemonService: AwaitReload => String, updates ReadyForSignal);

/// Tells the caller that a SIGHUP sent from now on will not be missed.
#[derive(Serialize, Deserialize)]
pub struct ReadyForSignal;
