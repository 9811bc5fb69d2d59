//! Further daemons on one host. Each has a home inside the first one, and ports of its own. Reads their `pts.conf`.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};

use super::effective::Config;
use super::home::Home;
use super::invalid::Invalid;
use super::params::Param;
use super::values::{DEFAULT_PORT, ListenAddress};

const INSTANCES: &str = "instances";
const MOST_NAME_BYTES: usize = 64;
/// A master may have this many streams, each to a port of its own above `PORT`.
const SENDER_PORTS: u16 = 64;
const PORT_STEP: usize = 100;

/// Some ports that a daemon may listen on.
struct PortRange {
    first: ListenAddress,
    ports: RangeInclusive<u16>,
}

fn port_ranges(config: &Config) -> impl Iterator<Item = PortRange> + use<> {
    let range = |first: ListenAddress, more| PortRange { first, ports: first.port..=first.port.saturating_add(more) };
    [range(config.listen_address(), SENDER_PORTS)]
        .into_iter()
        .chain(config.metrics_listen.map(|metrics| range(metrics, 0)))
}

/// The first of `theirs`'s ranges that `ours` has a port of.
fn collision(ours: &Config, theirs: &Config) -> Option<RangeInclusive<u16>> {
    let overlap = |one: &PortRange, other: &PortRange| {
        one.first.collides_with(ListenAddress { port: one.first.port, ..other.first })
            && one.ports.start().max(other.ports.start()) <= one.ports.end().min(other.ports.end())
    };
    port_ranges(theirs).find(|other| port_ranges(ours).any(|own| overlap(&own, other))).map(|other| other.ports)
}

impl Home {
    /// The home of the instance with this name.
    pub fn instance(&self, name: &str) -> Result<Self> {
        // systemd would escape any other character in `ptsd@NAME`.
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        if !is_plain || name.len() > MOST_NAME_BYTES {
            let cure = format!(
                "use a letter or a digit, and then up to {} of those, dots, dashes and underscores",
                MOST_NAME_BYTES - 1
            );
            bail!(Invalid(format!("{name:?} cannot name an instance; {cure}")));
        }
        Self::new(&self.first_home().unwrap_or(self.clone()).path().join(INSTANCES).join(name))
    }

    /// The home in which this one is an instance, if it is one.
    pub fn first_home(&self) -> Option<Self> {
        Self::new(self.path().parent().filter(|above| above.ends_with(INSTANCES))?.parent()?).ok()
    }

    pub fn instance_name(&self) -> Option<&str> {
        self.first_home().and(self.path().file_name()?.to_str())
    }

    /// The host's other homes, with their parameters. A first home that is not set up yet keeps the default port.
    fn relatives(&self) -> Vec<(Self, Config)> {
        let first = self.first_home().unwrap_or(self.clone());
        let instances = first.path().join(INSTANCES).read_dir().into_iter().flatten().flatten();
        let configured = instances.filter_map(|entry| {
            let home = Self::new(&entry.path()).ok()?;
            Some((home.clone(), home.config().ok()?))
        });
        let first_config = first.config().unwrap_or_default();
        configured.chain([(first, first_config)]).filter(|(home, _)| home.path() != self.path()).collect()
    }

    /// Fails if these parameters could take a port that another home of the host needs.
    pub fn check_ports(&self, config: &Config) -> Result<()> {
        for (other, theirs) in self.relatives() {
            if let Some(ports) = collision(config, &theirs) {
                bail!(
                    "the ptsd of {} needs ports {} to {}, and this one PORT and the {SENDER_PORTS} above it; change PORT \
                     or METRICS_LISTEN",
                    other.path().display(),
                    ports.start(),
                    ports.end()
                );
            }
        }
        Ok(())
    }

    /// Another home of the host that has the same `DATA_DIR`. Two daemons would remove each other's partial files.
    pub fn sharing_data_dir(&self, config: &Config) -> Option<Self> {
        let own = self.data_dir(config).canonicalize().ok()?;
        let shares =
            |(other, theirs): &(Self, Config)| other.data_dir(theirs).canonicalize().is_ok_and(|dir| dir == own);
        self.relatives().into_iter().find(shares).map(|(other, _)| other)
    }

    /// Gives a new instance a port and a name of its own. The caller holds the first home's lock.
    pub(super) fn assign_port(&self, name: &str) -> Result<()> {
        let relatives = self.relatives();
        let is_free = |port: &u16| {
            let config = Config { port: *port, ..Config::default() };
            relatives.iter().all(|(_, theirs)| collision(&config, theirs).is_none())
                && TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).is_ok()
        };
        let mut ports = (DEFAULT_PORT..u16::MAX - SENDER_PORTS).step_by(PORT_STEP).skip(1);
        let port = ports.find(is_free).context("no ports are left for another instance")?;
        let first_name = self.first_home().and_then(|first| first.config().ok()).unwrap_or_default().node_name;
        self.edit_config(|file| {
            file.set(Param::named("PORT")?, &port.to_string())?;
            Ok(file.set(Param::named("NODE_NAME")?, &format!("{first_name}-{name}"))?)
        })
    }
}
