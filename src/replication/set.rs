//! What every node keeps of its replication set, so that it can find the others and take over. Owns `state/set.json`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::{Address, Config, ConfigFile, Home, Param, Patterns, Recipient, load_json, write_atomically};
use crate::wire::Timestamp;

const FILE: &str = "set.json";

/// The parameters that belong to the role of master, and not to a host.
const MASTER_PARAMS: [&str; 11] = [
    "COMPRESSION_LEVEL",
    "COMPRESSION_THREADS",
    "COMPRESSION_CODEC",
    "SENDER_THREADS",
    "BANDWIDTH_LIMIT",
    "PRIORITY",
    "EXCLUDE",
    "APPEND_ONLY",
    "WHOLE_FILES",
    "PROPAGATE_DELETES",
    "SCRUB_EVERY",
];

/// The values of [`MASTER_PARAMS`] as they are written. One that is absent has its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MasterParams(BTreeMap<String, String>);

impl MasterParams {
    pub fn of(file: &ConfigFile) -> Self {
        let value = |name: &str| Some((name.to_owned(), file.value(Param::named(name).ok()?)?.to_owned()));
        Self(MASTER_PARAMS.into_iter().filter_map(value).collect())
    }

    /// Goes by this node's own list, so that a master can set nothing else.
    fn assignments(&self) -> impl Iterator<Item = Result<(&'static Param, &str)>> {
        MASTER_PARAMS.into_iter().map(|name| Ok((Param::named(name)?, self.0.get(name).map_or("", String::as_str))))
    }

    /// The defaults, with these values.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        for assignment in self.assignments() {
            let (param, value) = assignment?;
            param.apply(&mut config, value)?;
        }
        Ok(config)
    }

    /// The parameters with which a relay sends. It has its own way to send, and its master's rules for the files.
    pub fn for_relay(&self, own: &Config) -> Result<Config> {
        let Config { priority, append_only, whole_files, .. } = self.config()?;
        // The master has left out what it excludes, and its scrub covers the nodes behind a relay.
        let exclude = Patterns::default();
        Ok(Config {
            priority,
            append_only,
            whole_files,
            exclude,
            propagate_deletes: false,
            scrub_every: None,
            ..own.clone()
        })
    }

    pub fn write_to(&self, file: &mut ConfigFile) -> Result<()> {
        self.assignments().try_for_each(|assignment| assignment.and_then(|(param, value)| Ok(file.set(param, value)?)))
    }
}

/// This type is the stored format. A field that is added needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetRecord {
    pub term: u64,
    /// When the master made the record, in microseconds on its own clock.
    pub revised: u64,
    pub master: Address,
    /// The master does not know by which address the others reach it.
    pub is_master_guessed: bool,
    /// The subordinates, and the nodes that are awaited.
    pub others: Vec<Address>,
    /// The address of the node that keeps this copy of the record. `None` on the master.
    pub own: Option<Address>,
    pub params: MasterParams,
    /// The directories of collectors. They are fed, and are no members.
    #[serde(default)]
    pub collectors: Vec<Recipient>,
    /// The node that keeps this copy is a collector or is behind a relay, and takes no part in a promotion.
    #[serde(default)]
    pub is_outside: bool,
}

impl SetRecord {
    pub fn of_master(config: &Config, term: u64, params: MasterParams) -> Self {
        let advertised = config.pool.advertise.as_ref().map(|given| given.or_port(config.port));
        let (collectors, members): (Vec<_>, Vec<_>) =
            config.subordinates.iter().cloned().partition(|subordinate| subordinate.dir.is_some());
        Self {
            term,
            revised: Timestamp::now().micros(),
            is_master_guessed: advertised.is_none() && config.listen_address().is_everywhere(),
            master: advertised.unwrap_or_else(|| config.advertised()),
            others: members.into_iter().map(|member| member.address).chain(config.awaited.clone()).collect(),
            own: None,
            params,
            collectors,
            is_outside: false,
        }
    }

    /// The copy for one recipient.
    pub fn told_to(&self, Recipient { address, dir }: &Recipient) -> Self {
        let told = Self { own: Some(address.clone()), ..self.clone() };
        if dir.is_none() && self.others.contains(address) {
            return told;
        }
        Self { others: Vec::new(), collectors: Vec::new(), is_outside: true, ..told }
    }

    pub fn members(&self) -> impl Iterator<Item = &Address> {
        [&self.master].into_iter().chain(&self.others)
    }

    pub fn own_address(&self) -> &Address {
        self.own.as_ref().unwrap_or(&self.master)
    }

    /// `None` if no master has told this node of its set.
    pub fn load(home: &Home) -> Result<Option<Self>> {
        load_json(&home.state(FILE), "")
    }

    /// Replication goes on without the record, so a failure is only logged.
    pub fn save(&self, home: &Home) {
        let is_saved = Self::load(home).is_ok_and(|saved| saved.as_ref() == Some(self));
        let save = || write_atomically(&home.state(FILE), &serde_json::to_vec_pretty(self)?, 0o644);
        if !is_saved && let Err(error) = save() {
            tracing::warn!("{error:#}; `pts promote` may not know the other nodes");
        }
    }
}
