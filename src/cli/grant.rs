//! `pts grant` and `pts revoke`. Changes the keys that a collector has granted, and tells its daemon.

use anyhow::{Result, ensure};

use super::output::say;
use crate::config::{CollectedDir, DirKey, Home};
use crate::daemon::control::ask;
use crate::daemon::control::requests::ReloadKeys;
use crate::daemon::running_pid;
use crate::replication::subordinate::Collector;

async fn tell_daemon(home: &Home) -> Result<()> {
    if running_pid(home).is_some() { ask(home, &ReloadKeys, None).await } else { Ok(()) }
}

/// A directory that has a key keeps it, so that running this twice cuts nobody off.
pub(super) async fn grant(home: &Home, dir: CollectedDir) -> Result<()> {
    ensure!(!home.config()?.sends(), "this node is a master or a relay; run this on the collector");
    let mut granted = DirKey::generate(dir)?;
    home.edit_granted_keys(|keys| {
        for other in keys.iter().map(|key| key.dir.clone()).chain(home.collected_dirs()) {
            ensure!(!other.overlaps(&granted.dir), "{} overlaps {other}; choose a directory beside that", granted.dir);
        }
        match keys.iter().find(|key| key.dir == granted.dir) {
            Some(key) => granted = key.clone(),
            None => keys.push(granted.clone()),
        }
        Ok(())
    })?;
    tell_daemon(home).await?;
    say(granted.to_line().trim_end())
}

pub(super) async fn revoke(home: &Home, dir: CollectedDir) -> Result<()> {
    home.edit_granted_keys(|keys| {
        ensure!(keys.extract_if(.., |key| key.dir == dir).count() > 0, "no key was granted for {dir}");
        Ok(())
    })?;
    tell_daemon(home).await?;
    Collector::note_revoked(home, &dir);
    say(format_args!("the key for {dir} is revoked; the files stay"))
}
