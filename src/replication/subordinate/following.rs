//! Which master this node takes replication from.

use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::config::{Home, write_atomically};
use crate::wire::hello::Node;
use crate::wire::printable;

const FILE: &str = "following.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Following {
    pub master: Option<Node>,
    /// The name given to `pts follow`, until a master of that name calls.
    pub awaited: Option<String>,
    barred: Vec<Node>,
}

impl Following {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.state(FILE);
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => bytes
                .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
                .with_context(|| format!("cannot read {}; name the master with `pts follow`", path.display())),
        }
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
    }

    /// Takes `caller` as the master, or says why not.
    pub fn admit(&mut self, caller: &Node) -> Result<()> {
        let cure = format!("to change that, run `pts follow {}` on it", printable(&caller.name));
        match (&self.master, &self.awaited) {
            (Some(master), _) if master.id == caller.id => {}
            (Some(master), _) if master.name == caller.name => {
                bail!("it follows another master of the same name; {cure}")
            }
            (Some(Node { name, .. }), _) => bail!("it follows the master {}; {cure}", printable(name)),
            (None, Some(name)) if *name != caller.name => bail!("it follows the master {}; {cure}", printable(name)),
            _ if self.barred.iter().any(|barred| barred.id == caller.id) => {
                bail!("it has barred this master, under an earlier name")
            }
            _ => {}
        }
        (self.master, self.awaited) = (Some(caller.clone()), None);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_master_is_followed_until_another_is_named() {
        let node = |id: &str, name: &str| Node { id: id.into(), name: name.into() };
        let mut following = Following::default();
        following.admit(&node("1", "east")).unwrap();
        assert!(following.admit(&node("2", "west")).is_err() && following.admit(&node("3", "east")).is_err());
        following.follow("west");
        assert!(following.admit(&node("1", "east")).is_err() && following.admit(&node("1", "west")).is_err());
        following.admit(&node("2", "west")).unwrap();
        following.follow("east");
        following.admit(&node("1", "east")).unwrap();
    }
}
