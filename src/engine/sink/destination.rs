//! Where a session's files go, and what it may do to those that are there.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::store::attributes::Inheritance;
use crate::store::{
    Doing, Error, KnownVolumes, Ledger, Record, Result, Spelling, StagingAreas, Tree, Trust, outlast_lease,
};
use crate::telemetry::TransferLog;
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::{RelPath, Stat};

pub enum Policy {
    /// Overwrites only what the ledger says is the master's, and keeps anything else.
    Replica { ledger: Arc<Ledger>, volumes: KnownVolumes },
    /// Replaces files, always by a rename. `protected` is the ledger, if this tree is a replica.
    Copy {
        protected: Option<Arc<Ledger>>,
        trust_mtime: bool,
        /// In a pull, the paths that were asked for. The other host may write nothing beside them.
        asked_for: Option<HashSet<RelPath>>,
    },
}

pub struct Destination {
    pub tree: Tree,
    pub staging: StagingAreas,
    pub spelling: Spelling,
    pub policy: Policy,
    pub log: Arc<TransferLog>,
    /// The source's name, for the log.
    pub peer: String,
    /// The command was given on this host, so what its user should know is not sent to the source.
    pub has_the_user: bool,
}

/// What each file's directory hands down, remembered for one batch.
pub(super) struct Heritage<'a> {
    destination: &'a Destination,
    known: HashMap<RelPath, Inheritance>,
}

impl<'a> Heritage<'a> {
    pub fn new(destination: &'a Destination) -> Self {
        Self { destination, known: HashMap::new() }
    }

    pub fn of(&mut self, path: &RelPath) -> Result<&Inheritance> {
        Ok(match self.known.entry(path.parent()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(handed_down_to(self.destination, path)?),
        })
    }

    /// Call when a directory may have changed.
    pub fn forget(&mut self) {
        self.known.clear();
    }
}

/// A directory that is still to be made hands down what the nearest one above it does.
fn handed_down_to(destination: &Destination, path: &RelPath) -> Result<Inheritance> {
    let (nearest, dir) = destination.tree.nearest_dir_above(path)?;
    let mut inherited = Inheritance::of(&dir).doing("look at", &nearest)?;
    if destination.ledger().is_some() {
        // A replica that may mirror every group does so.
        inherited.group.take_if(|_| rustix::process::geteuid().is_root());
        // Only the default ACL of `DATA_DIR` is the replica's own. Any other is the master's, which
        // may have been revoked by an operation that is still to come.
        if inherited.has_acl() {
            let top = Inheritance::of(destination.tree.root()).doing("look at", &RelPath::ROOT)?;
            inherited.keep_acl_only_from(&top);
        }
    }
    Ok(inherited)
}

fn look_up(ledger: Option<&Ledger>, path: &RelPath) -> Result<Option<Record>> {
    let record = ledger.map_or(Ok(None), |ledger| ledger.get(path));
    record.map_err(io::Error::other).doing("read the ledger for", path).map_err(Error::generalised)
}

impl Policy {
    /// Whether a file in the way is kept. On a replica it may be the last copy of one that was pruned.
    pub fn keeps(&self) -> bool {
        !matches!(self, Self::Copy { protected: None, .. })
    }

    pub fn check_unprotected(&self, path: &RelPath) -> Result<()> {
        match self {
            Self::Copy { protected, .. } if look_up(protected.as_deref(), path)?.is_some() => Err(Error::new(
                "replace",
                path,
                io::Error::other("this node's master owns it; copy it to the master instead"),
            )),
            Self::Copy { asked_for: Some(tops), .. } if !path.ancestry().any(|level| tops.contains(&level)) => {
                Err(Error::new("write", path, io::Error::other("the other host sends it, and it was not asked for")))
            }
            _ => Ok(()),
        }
    }
}

impl Destination {
    /// The ledger that this session writes.
    pub(super) fn ledger(&self) -> Option<&Ledger> {
        match &self.policy {
            Policy::Replica { ledger, .. } => Some(ledger),
            Policy::Copy { .. } => None,
        }
    }

    pub(super) fn allows(&self, action: &Action) -> bool {
        let only_creates = matches!(
            action,
            Action::File(_) | Action::Dir(_) | Action::Symlink { .. } | Action::Missed | Action::Nothing
        );
        only_creates || self.ledger().is_some()
    }

    /// A replica holds its order for any fault that may pass. A copy promises none, and goes on if it can.
    pub(super) fn halts_on(&self, error: &Error) -> bool {
        if self.ledger().is_some() { error.may_pass() } else { error.is_general() }
    }

    /// The file that is at `path`, to compare with. `None` if we may not read it.
    pub(super) fn open_old(&self, path: &RelPath) -> Result<Option<(File, Stat)>> {
        let open = || self.tree.open_file(path);
        match if self.ledger().is_some() { open() } else { outlast_lease(open) } {
            Err(error) if error.is_denial() => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub(super) fn record(&self, path: &RelPath) -> Result<Option<Record>> {
        look_up(self.ledger(), path)
    }

    /// The record of what was `found`, if we wrote it for this lineage and nobody has touched it.
    pub(super) fn owned(&self, path: &RelPath, lineage: u64, found: &Stat) -> Result<Option<Record>> {
        Ok(self.record(path)?.filter(|record| record.lineage == lineage && record.describes(found)))
    }

    /// Whether a file of the right size is known to be the offered one without reading it.
    pub(super) fn holds_already(&self, op: &Op, offer: &FileOffer, found: &Stat) -> Result<bool> {
        Ok(match self.policy {
            Policy::Copy { trust_mtime, .. } => trust_mtime && found.meta.mtime == offer.attributes.meta.mtime,
            // An offer without the right to replace is a repair, which takes nothing on trust.
            Policy::Replica { .. } if offer.version == 0 || !op.may_replace => false,
            Policy::Replica { .. } => self
                .owned(&op.path, op.lineage, found)?
                .is_some_and(|record| (record.version, record.trust) == (offer.version, Trust::Sound)),
        })
    }

    pub fn check_in_place(&self) -> Result<()> {
        if let Policy::Replica { volumes, .. } = &self.policy {
            volumes.check()?;
        }
        if self.tree.is_in_place() && self.staging.is_in_place() {
            return Ok(());
        }
        Err(Error::new("write in", &RelPath::ROOT, io::Error::other("the directory was wiped or replaced"))
            .generalised())
    }
}
