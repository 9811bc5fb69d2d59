//! Tries new values as `ptsd` would when it starts, so that one that would stop it is never saved.
//! Opens directories and key files, and listens on ports for a moment.
//!
//! Only the parameters being set are tried. A disk that is away must not keep an unrelated one from being changed.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::daemon_user::as_daemons_user;
use super::port_holder::is_held_only_by_daemon;
use crate::config::{Config, Home, Invalid, ListenAddress, Param};
use crate::daemon::{open_data_dir, pool_access};
use crate::engine::Placement;

pub struct Rehearsal<'a> {
    pub home: &'a Home,
    /// The parameters, with the new values among them.
    pub config: &'a Config,
    pub assigned: Vec<&'static Param>,
}

impl Rehearsal<'_> {
    pub fn run(&self) -> Result<()> {
        let invalid = |error| Invalid(format!("{error:#}"));
        self.try_placement().map_err(invalid)?;
        self.try_listeners().map_err(invalid)?;
        self.try_layout().map_err(invalid)?;
        as_daemons_user(self.home, || {
            self.try_privileged_ports()?;
            self.try_data_dir()?;
            self.try_hook()?;
            self.try_pool()
        })
        .map_err(invalid)?;
        // A port that is in use is a sound value, so it is a failure and not bad usage.
        self.try_ports_are_free()
    }

    fn is_any_assigned(&self, names: &[&str]) -> bool {
        self.assigned.iter().any(|param| names.contains(&param.name))
    }

    fn try_layout(&self) -> Result<()> {
        let sends = self.is_any_assigned(&["RELAY_TO", "SUBORDINATES"]) && self.config.sends();
        ensure!(!sends || self.home.collected_dirs().is_empty(), "this node is a collector, which cannot send as well");
        if let Some(other) = self.home.sharing_data_dir(self.config).filter(|_| self.is_any_assigned(&["DATA_DIR"])) {
            anyhow::bail!("that DATA_DIR belongs to the ptsd of {}", other.path().display());
        }
        Ok(())
    }

    fn try_placement(&self) -> Result<()> {
        if self.is_any_assigned(&["CPU_AFFINITY", "IO_BACKEND"]) {
            Placement::new(self.config)?;
        }
        Ok(())
    }

    fn try_data_dir(&self) -> Result<()> {
        if !self.is_any_assigned(&["DATA_DIR"]) {
            return Ok(());
        }
        let path = self.home.data_dir(self.config);
        ensure!(
            path.exists() || !self.config.data_dir.to_string_lossy().contains(','),
            "DATA_DIR is one directory, and {} is none; to replicate several, mount them under one, or give each a daemon with `ptsconfigure -instance NAME -init`",
            path.display()
        );
        open_data_dir(self.home, self.config)?;
        Ok(())
    }

    /// Looks for the program as the daemon would. The daemon's PATH may differ, and status then tells.
    fn try_hook(&self) -> Result<()> {
        let Some([program, ..]) = self.config.on_arrival.as_deref().filter(|_| self.is_any_assigned(&["ON_ARRIVAL"]))
        else {
            return Ok(());
        };
        let is_program =
            |path: PathBuf| path.is_file() && rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).is_ok();
        let is_found = if program.contains('/') {
            is_program(self.home.path().join(program))
        } else {
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
                .any(|dir| is_program(dir.join(program)))
        };
        ensure!(
            is_found,
            "ON_ARRIVAL names {program:?}, which is no program that can be run; give its full path, and make it executable"
        );
        Ok(())
    }

    fn try_pool(&self) -> Result<()> {
        if self.config.pool.catalogue.is_none() {
            return Ok(());
        }
        if self.is_any_assigned(&["POOL", "ETCD_CA", "ETCD_CERT", "ETCD_KEY", "ETCD_AUTH_FILE"]) {
            pool_access(self.home, self.config)?;
        }
        if self.is_any_assigned(&["POOL", "POOL_DIR", "DATA_DIR"]) {
            self.home.check_pool_dir(self.config)?;
            try_pool_dir(&self.home.pool_dir(self.config))?;
        }
        Ok(())
    }

    /// The listeners whose addresses or ports are being set.
    fn new_listeners(&self) -> Vec<NewListener> {
        let mut listeners = Vec::new();
        if let Some(param) = ["PORT", "LISTEN"].into_iter().find(|param| self.is_any_assigned(&[param])) {
            listeners.push(NewListener { param, address: self.config.listen_address() });
        }
        if self.is_any_assigned(&["METRICS_LISTEN"])
            && let Some(address) = self.config.metrics_listen
        {
            listeners.push(NewListener { param: "METRICS_LISTEN", address });
        }
        listeners
    }

    fn try_listeners(&self) -> Result<()> {
        if self.is_any_assigned(&["METRICS_LISTEN", "LISTEN", "PORT"]) {
            self.home.check_ports(self.config)?;
        }
        if self.is_any_assigned(&["LISTEN"]) {
            try_address("LISTEN", self.config.listen)?;
        }
        let Some(metrics) = self.config.metrics_listen else { return Ok(()) };
        if self.is_any_assigned(&["METRICS_LISTEN"]) {
            try_address("METRICS_LISTEN", metrics.ip)?;
        }
        if self.is_any_assigned(&["METRICS_LISTEN", "LISTEN", "PORT"])
            && metrics.collides_with(self.config.listen_address())
        {
            bail!("METRICS_LISTEN and PORT are both {}; change one", metrics.port);
        }
        Ok(())
    }

    fn try_privileged_ports(&self) -> Result<()> {
        for NewListener { param, address } in self.new_listeners() {
            if refusal_to_listen(address) == Some(ErrorKind::PermissionDenied) {
                bail!("{param} names port {}, which takes privileges; choose one from 1024 up", address.port);
            }
        }
        Ok(())
    }

    fn try_ports_are_free(&self) -> Result<()> {
        for NewListener { param, address } in self.new_listeners() {
            if refusal_to_listen(address) == Some(ErrorKind::AddrInUse) && !is_held_only_by_daemon(self.home, address) {
                let cure = format!("stop what uses it, or choose another with `ptsconfigure -param {param}=...`");
                bail!("port {} is already in use; {cure}", address.port);
            }
        }
        Ok(())
    }
}

struct NewListener {
    /// The parameter that a refusal names.
    param: &'static str,
    address: ListenAddress,
}

/// Tries to listen, and returns why the kernel refuses, if it does.
fn refusal_to_listen(address: ListenAddress) -> Option<ErrorKind> {
    let ip = address.ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    TcpListener::bind((ip, address.port)).err().map(|error| error.kind())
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
    if let Err(error) = tempfile::tempfile_in(&existing) {
        bail!("POOL_DIR {shown} cannot be used: writing in {} fails: {error}", existing.display());
    }
    Ok(())
}
