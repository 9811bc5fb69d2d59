//! What `pts pause` has stopped. Owns `state/paused.json`.

use std::collections::BTreeSet;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::{Home, load_json, write_atomically};

const FILE: &str = "paused.json";

/// This type is the stored format. A field that is added needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Paused {
    all: bool,
    /// Subordinates by their addresses, and a collector's directories.
    nodes: BTreeSet<String>,
}

impl Paused {
    /// `None` stands for this node itself.
    fn covers(&self, node: Option<&str>) -> bool {
        self.all || node.is_some_and(|node| self.nodes.contains(node))
    }
}

pub struct Pauses {
    home: Home,
    paused: watch::Sender<Paused>,
    editing: Mutex<()>,
}

impl Pauses {
    pub fn load(home: &Home) -> Result<Self> {
        let paused = load_json(&home.state(FILE), "; remove it, which resumes everything")?.unwrap_or_default();
        Ok(Self { home: home.clone(), paused: watch::Sender::new(paused), editing: Mutex::default() })
    }

    pub fn is_paused(&self, node: Option<&str>) -> bool {
        self.paused.borrow().covers(node)
    }

    /// Returns once `is_paused` says so.
    pub async fn until(&self, node: Option<&str>, is_paused: bool) {
        // The wait fails only if the sender is dropped, and `self` keeps the sender alive.
        let _ = self.paused.subscribe().wait_for(|paused| paused.covers(node) == is_paused).await;
    }

    /// The change is on disk before it is in force.
    fn edit(&self, edit: impl FnOnce(&mut Paused)) -> Result<()> {
        let _alone = self.editing.lock();
        let mut paused = self.paused.borrow().clone();
        edit(&mut paused);
        write_atomically(&self.home.state(FILE), &serde_json::to_vec_pretty(&paused)?, 0o644)?;
        self.paused.send_replace(paused);
        Ok(())
    }

    pub fn set_all(&self, is_paused: bool) -> Result<()> {
        self.edit(|paused| *paused = Paused { all: is_paused, nodes: BTreeSet::new() })
    }

    /// `known` lists all nodes, because the others stay paused if everything was.
    pub fn set_one(&self, node: &str, is_paused: bool, known: impl IntoIterator<Item = String>) -> Result<()> {
        self.edit(|paused| {
            if is_paused {
                paused.nodes.insert(node.into());
                return;
            }
            if std::mem::take(&mut paused.all) {
                paused.nodes.extend(known);
            }
            paused.nodes.remove(node);
        })
    }
}
