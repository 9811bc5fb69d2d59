//! Tries new values as `ptsd` would when it starts, so that one that would stop it is never saved.
//!
//! Only the parameters being set are tried. A disk that is away must not keep an unrelated one from being changed.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::config::{Config, Home, Invalid, Param};
use crate::daemon::{open_data_dir, running_pid};
use crate::engine::Placement;
use crate::link::Keys;
use crate::pool::Access;

pub struct Rehearsal<'a> {
    pub home: &'a Home,
    /// With the new values in it.
    pub config: &'a Config,
    pub assigned: Vec<&'static Param>,
}

impl Rehearsal<'_> {
    pub fn run(&self) -> Result<()> {
        let invalid = |error| Invalid(format!("{error:#}"));
        self.try_workers().map_err(invalid)?;
        self.try_listeners().map_err(invalid)?;
        as_daemons_user(self.home, || {
            self.try_privileged_ports()?;
            self.try_data_dir()?;
            self.try_pool()
        })
        .map_err(invalid)?;
        // The value itself is sound here, so this is a failure and not bad usage.
        self.try_ports_are_free()
    }

    fn assigns(&self, names: &[&str]) -> bool {
        self.assigned.iter().any(|param| names.contains(&param.name))
    }

    fn try_workers(&self) -> Result<()> {
        if self.assigns(&["CPU_AFFINITY", "IO_BACKEND"]) {
            Placement::new(self.config)?;
        }
        Ok(())
    }

    fn try_data_dir(&self) -> Result<()> {
        if !self.assigns(&["DATA_DIR"]) {
            return Ok(());
        }
        let path = self.home.data_dir(self.config);
        ensure!(
            path.exists() || !self.config.data_dir.to_string_lossy().contains(','),
            "DATA_DIR is one directory, and {} is none; to replicate several, mount them under one",
            path.display()
        );
        open_data_dir(self.home, &path).map(drop)
    }

    fn try_pool(&self) -> Result<()> {
        if self.config.pool.catalogue.is_none() {
            return Ok(());
        }
        if self.assigns(&["POOL", "ETCD_CA", "ETCD_CERT", "ETCD_KEY", "ETCD_AUTH_FILE"]) {
            let keys = Arc::new(Keys::new(&self.home.keys()?)?);
            Access::new(self.home, self.config, tokio::sync::watch::channel(keys).1, None)?;
        }
        if self.assigns(&["POOL", "POOL_DIR", "DATA_DIR"]) {
            self.home.check_pool_dir(self.config)?;
            try_pool_dir(&self.home.pool_dir(self.config))?;
        }
        Ok(())
    }

    /// The listeners whose ports are being set.
    fn new_listeners(&self) -> Vec<Listener> {
        let param = if self.assigns(&["LISTEN"]) && !self.assigns(&["PORT"]) { "LISTEN" } else { "PORT" };
        let main = Listener { param, address: self.config.listen, port: self.config.port };
        let metrics =
            self.config.metrics_listen.map(|(address, port)| Listener { param: "METRICS_LISTEN", address, port });
        [main].into_iter().chain(metrics).filter(|listener| self.assigns(&[listener.param])).collect()
    }

    fn try_listeners(&self) -> Result<()> {
        if self.assigns(&["LISTEN"]) {
            try_address("LISTEN", self.config.listen)?;
        }
        let Some((metrics_address, metrics_port)) = self.config.metrics_listen else { return Ok(()) };
        if self.assigns(&["METRICS_LISTEN"]) {
            try_address("METRICS_LISTEN", metrics_address)?;
        }
        let is_everywhere = |address: Option<IpAddr>| address.is_none_or(|address| address.is_unspecified());
        let addresses_overlap = metrics_address == self.config.listen
            || is_everywhere(metrics_address)
            || is_everywhere(self.config.listen);
        if self.assigns(&["METRICS_LISTEN", "LISTEN", "PORT"]) && addresses_overlap {
            ensure!(metrics_port != self.config.port, "METRICS_LISTEN and PORT are both {metrics_port}; change one");
        }
        Ok(())
    }

    fn try_privileged_ports(&self) -> Result<()> {
        for listener in self.new_listeners() {
            if listener.refusal() == Some(ErrorKind::PermissionDenied) {
                bail!(
                    "{} names port {}, which takes privileges; choose one from 1024 up",
                    listener.param,
                    listener.port
                );
            }
        }
        Ok(())
    }

    fn try_ports_are_free(&self) -> Result<()> {
        for listener in self.new_listeners() {
            let Listener { param, port, .. } = listener;
            if listener.refusal() == Some(ErrorKind::AddrInUse) && !only_daemon_holds(self.home, &listener) {
                bail!(
                    "port {port} is already in use; stop what uses it, or choose another with `ptsconfigure -param {param}=...`"
                );
            }
        }
        Ok(())
    }
}

struct Listener {
    param: &'static str,
    /// `None` for all of them.
    address: Option<IpAddr>,
    port: u16,
}

impl Listener {
    /// Why the kernel will not let it listen.
    fn refusal(&self) -> Option<ErrorKind> {
        let address = self.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        TcpListener::bind((address, self.port)).err().map(|error| error.kind())
    }
}

fn try_address(param: &str, address: Option<IpAddr>) -> Result<()> {
    match address {
        Some(address) if TcpListener::bind((address, 0)).is_err() => {
            bail!("{param} names {address}, which is not an address of this host; `ip address` lists them")
        }
        _ => Ok(()),
    }
}

/// The daemon makes whatever is missing of `POOL_DIR`.
fn try_pool_dir(pool_dir: &Path) -> Result<()> {
    let shown = pool_dir.display();
    let existing = pool_dir.ancestors().find_map(|level| level.canonicalize().ok()).context("POOL_DIR has no root")?;
    tempfile::tempfile_in(&existing)
        .map(drop)
        .map_err(|error| anyhow!("POOL_DIR {shown} cannot be used: writing in {} fails: {error}", existing.display()))
}

/// As `/proc/net/tcp` shows it: in words of the host's byte order.
fn kernel_spelling(address: IpAddr) -> String {
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect()
}

/// Whether this home's own daemon is all that is in the way. `pts.conf` cannot tell, for it may have changed since.
fn only_daemon_holds(home: &Home, listener: &Listener) -> bool {
    const LOCAL_ADDRESS_FIELD: usize = 1;
    const STATE_FIELD: usize = 3;
    const LISTENING: &str = "0A";
    const INODE_FIELD: usize = 9;
    let Some(pid) = running_pid(home) else { return false };
    // A daemon that cannot be looked into has the benefit of the doubt.
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return true };
    let held: Vec<_> = descriptors.flatten().filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let sockets =
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    let wanted = listener.address.filter(|address| !address.is_unspecified()).map(kernel_spelling);
    let overlaps = |address: &str| {
        wanted.as_ref().is_none_or(|wanted| wanted == address) || address.trim_start_matches('0').is_empty()
    };
    let port = format!(":{:04X}", listener.port);
    let inodes_in_the_way: Vec<_> = sockets
        .iter()
        .flat_map(|table| table.lines())
        .map(|socket| Vec::from_iter(socket.split_whitespace()))
        .filter(|fields| fields[STATE_FIELD] == LISTENING)
        .filter(|fields| fields[LOCAL_ADDRESS_FIELD].strip_suffix(&port).is_some_and(overlaps))
        .map(|fields| fields[INODE_FIELD])
        .collect();
    !inodes_in_the_way.is_empty()
        && inodes_in_the_way.iter().all(|inode| held.contains(&format!("socket:[{inode}]").into()))
}

/// Root configures a service that runs as someone else, and may do much that the service may not. So for root,
/// `work` runs on a thread with the rights of the running daemon's user, or else of the home's owner.
fn as_daemons_user(home: &Home, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let daemon = running_pid(home).and_then(|pid| fs::metadata(format!("/proc/{pid}")).ok());
    let owner = daemon.map_or_else(|| fs::metadata(home.path()), Ok)?;
    if !rustix::process::geteuid().is_root() || owner.uid() == 0 {
        return work();
    }
    let user = Uid::from_raw(owner.uid());
    let group = Gid::from_raw(owner.gid());
    let groups = groups_of(user);
    let as_user = || {
        set_thread_groups(&groups)?;
        set_thread_res_gid(group, group, group)?;
        set_thread_res_uid(user, user, user)?;
        work().with_context(|| format!("as user {}, who runs ptsd", user.as_raw()))
    };
    std::thread::scope(|scope| scope.spawn(as_user).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

/// None for a user that the system has no record of.
fn groups_of(user: Uid) -> Vec<Gid> {
    let listed = Command::new("id").args(["-G", &user.as_raw().to_string()]).output();
    let numbers = listed.map(|listed| String::from_utf8_lossy(&listed.stdout).into_owned()).unwrap_or_default();
    numbers.split_whitespace().filter_map(|number| number.parse().ok()).map(Gid::from_raw).collect()
}
