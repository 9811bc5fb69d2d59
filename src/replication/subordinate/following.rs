//! Which master this node takes replication from.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::config::{Home, load_json, write_atomically};
use crate::wire::hello::Node;
use crate::wire::printable;

const FILE: &str = "following.json";
const MOST_REMEMBERED_RUNS: usize = 64;

/// These types are the stored format. A field that is added needs a default.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownMaster {
    id: String,
    pub name: String,
    #[serde(default = "first_term")]
    term: u64,
}

fn first_term() -> u64 {
    1
}

/// The runs of the master that is followed. A clone of it has its identity, but runs of its own.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Runs {
    accepted: u64,
    /// Runs that a later one replaced. One that calls again was never stopped, so the two are clones.
    replaced: Vec<u64>,
    clones: Vec<u64>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Following {
    pub master: Option<KnownMaster>,
    /// The name given to `pts follow`, until a master of that name calls.
    pub awaited: Option<String>,
    barred: Vec<KnownMaster>,
    #[serde(default)]
    runs: Runs,
    /// The term for which this node is taking over, or has. 0 if it follows another.
    #[serde(default)]
    claimed_term: u64,
    /// The ids of the nodes through which files come here, from the top down.
    #[serde(default)]
    pub above: Vec<String>,
}

fn remember(runs: &mut Vec<u64>, run: u64) {
    if !runs.contains(&run) {
        runs.insert(0, run);
        runs.truncate(MOST_REMEMBERED_RUNS);
    }
}

/// What a master is told when another has its identity.
pub fn clone_refusal(caller: &Node) -> anyhow::Error {
    anyhow::anyhow!(
        "another master with this one's identity replicates to it, so one is a clone of the other; stop one for good, \
         and if this is the one that stays, run `pts follow {}` on the subordinate",
        printable(&caller.name)
    )
}

impl Following {
    pub fn load(home: &Home) -> Result<Self> {
        Ok(load_json(&home.state(FILE), "; name the master with `pts follow`")?.unwrap_or_default())
    }

    pub fn save(&self, home: &Home) -> Result<()> {
        write_atomically(&home.state(FILE), &serde_json::to_vec_pretty(self)?, 0o644)
    }

    /// `pts follow`. It also mends a file that cannot be read.
    pub fn choose(home: &Home, name: &str) -> Result<()> {
        let mut following = Self::load(home).unwrap_or_default();
        following.follow(name);
        following.save(home)
    }

    /// Waits for the master of this name, and bars the previous one.
    fn follow(&mut self, name: &str) {
        self.barred.extend(self.master.take());
        self.barred.retain(|barred| barred.name != name);
        self.awaited = Some(name.into());
        self.runs = Runs::default();
        self.claimed_term = 0;
    }

    pub fn master_id(&self) -> Option<&str> {
        self.master.as_ref().map(|master| &*master.id)
    }

    /// The latest term that this node has followed, promised or claimed.
    pub fn highest_term(&self) -> u64 {
        self.known_masters().map(|master| master.term).fold(self.claimed_term, u64::max)
    }

    /// Takes nothing more from any master, because this node, which is `own`, is taking over.
    pub fn claim(&mut self, own: &Node) -> Result<()> {
        ensure!(own.term > self.highest_term(), "another node is taking over");
        self.follow(&own.name);
        self.claimed_term = own.term;
        Ok(())
    }

    pub fn has_claimed(&self, term: u64) -> bool {
        self.claimed_term == term
    }

    /// Follows `candidate` from now on, unless its term is too old. `own_term` is the last in which this node was the master.
    pub fn promise(&mut self, candidate: &Node, own_term: u64) -> Result<()> {
        let highest = self.highest_term().max(own_term);
        let is_followed =
            self.master.as_ref().is_some_and(|master| master.id == candidate.id && master.term == candidate.term);
        if is_followed && own_term < candidate.term {
            return Ok(());
        }
        let was_named = self.claimed_term == 0 && self.awaited.as_ref() == Some(&candidate.name);
        let name = printable(&candidate.name);
        ensure!(
            candidate.term > highest || was_named,
            "it knows of term {highest}, and {name} has only term {}; if {name} is to be the master, run `pts follow {name}` there",
            candidate.term
        );
        self.follow(&candidate.name);
        self.barred.retain(|barred| barred.id != candidate.id);
        self.admit(candidate)
    }

    fn known_masters(&self) -> impl Iterator<Item = &KnownMaster> {
        self.master.iter().chain(&self.barred)
    }

    /// The term that this node has as a master: the one that it claimed, or one more than that of any that it has followed.
    pub fn term_as_master(&self) -> u64 {
        self.known_masters().map(|master| master.term).max().unwrap_or(0).saturating_add(1).max(self.claimed_term)
    }

    /// What to tell a master that calls this node, which is the master `own`.
    pub fn advice_between_masters(&self, own: &Node, caller: &Node) -> String {
        let own_name = &own.name;
        let caller_name = printable(&caller.name);
        if caller.term < own.term && self.known_masters().any(|master| master.id == caller.id) {
            format!("it has taken over from {caller_name}, so run `pts follow {own_name}` on {caller_name}")
        } else if caller.term > own.term {
            format!("to make it step down, run `pts follow {caller_name}` on it")
        } else {
            "on the one that should step down, run `pts follow` with the other's name".into()
        }
    }

    /// Takes `caller` as the master, or says why not.
    pub fn admit(&mut self, caller: &Node) -> Result<()> {
        let caller_name = printable(&caller.name);
        let cure = format!("to change that, run `pts follow {caller_name}` on it");
        let is_barred = self.barred.iter().any(|barred| barred.id == caller.id);
        match (&self.master, &self.awaited) {
            (Some(master), _) if master.id == caller.id => {}
            (Some(master), _) if master.name == caller.name => {
                bail!("it follows another master of the same name; {cure}")
            }
            (Some(master), _) if is_barred => {
                let name = printable(&master.name);
                bail!("it follows the master {name}, which has taken over; run `pts follow {name}` on {caller_name}")
            }
            (Some(master), _) => bail!("it follows the master {}; {cure}", printable(&master.name)),
            (None, Some(name)) if *name != caller.name => {
                let name = printable(name);
                bail!(
                    "it follows the master {name}, which has not called yet; if {name} is taking over, run \
                     `pts follow {name}` on {caller_name}, and if not, `pts follow {caller_name}` on the subordinate"
                )
            }
            _ if is_barred => bail!("it has barred this master, under an earlier name"),
            _ => {}
        }
        self.master = Some(KnownMaster { id: caller.id.clone(), name: caller.name.clone(), term: caller.term });
        self.awaited = None;
        Ok(())
    }

    /// Whether a master with these runs, newest first, is known to be a clone of the one that is followed.
    pub fn is_clone(&self, history: &[u64]) -> bool {
        let Runs { accepted, replaced, clones } = &self.runs;
        let latest_known = history.iter().find(|run| *run == accepted || clones.contains(run));
        history.first().is_some_and(|run| replaced.contains(run)) || latest_known.is_some_and(|run| run != accepted)
    }

    /// Refuses this run from now on, and the runs that follow from it.
    pub fn bar_run(&mut self, run: u64) {
        // A clone of a running machine shares even its run.
        if run != self.runs.accepted {
            remember(&mut self.runs.clones, run);
        }
    }

    pub fn accept_runs(&mut self, history: &[u64]) {
        let Some(&run) = history.first().filter(|run| **run != self.runs.accepted) else { return };
        let earlier = std::mem::replace(&mut self.runs.accepted, run);
        // A master that does not know the last run was restored or cloned, and that run's line must not return.
        let runs = if history.contains(&earlier) { &mut self.runs.replaced } else { &mut self.runs.clones };
        remember(runs, earlier);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_master_is_followed_until_another_is_named() {
        let node = |id: &str, name: &str| Node { id: id.into(), name: name.into(), term: 1 };
        let mut following = Following::default();
        following.admit(&node("1", "east")).unwrap();
        assert!(following.admit(&node("2", "west")).is_err() && following.admit(&node("3", "east")).is_err());
        following.follow("west");
        assert!(following.admit(&node("1", "east")).is_err() && following.admit(&node("1", "west")).is_err());
        following.admit(&node("2", "west")).unwrap();
        following.follow("east");
        following.admit(&node("1", "east")).unwrap();
    }

    #[test]
    fn of_two_clones_the_one_that_lost_stays_out() {
        // Run 1 was cloned while it ran. The clone's first run, 2, got in while 1 was cut off.
        let mut following = Following::default();
        following.accept_runs(&[1]);
        assert!(!following.is_clone(&[2, 1]));
        following.accept_runs(&[2, 1]);
        assert!(following.is_clone(&[1]));
        following.bar_run(1);
        assert!(following.is_clone(&[3, 1]));
        assert!(!following.is_clone(&[4, 2, 1]));
        assert!(!following.is_clone(&[5]), "a lost index has no history");
        following.follow("east");
        assert!(!following.is_clone(&[3, 1]));
    }

    #[test]
    fn clones_cannot_take_turns() {
        let mut following = Following::default();
        following.accept_runs(&[2, 1]);
        assert!(!following.is_clone(&[3, 1]), "a home may be restored from a backup");
        following.accept_runs(&[3, 1]);
        assert!(following.is_clone(&[4, 2, 1]));
    }
}
