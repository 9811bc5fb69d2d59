//! Runs `ptsrecover -equalize` and `pts promote` on this node. Talks to the other nodes, and changes the home.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::member::{equalize, report, set_addresses};
use crate::config::{Address, Recipient};
use crate::daemon::state::Daemon;
use crate::replication::set::{MasterParams, SetRecord};
use crate::replication::subordinate::Following;
use crate::switchover::requests::{self, Equalize, HandOver, MemberService, Promise, ReadReport, Report};
use crate::switchover::{self, Candidate, Members, survey};
use crate::wire::hello::Node;
use crate::wire::request::Request;

/// This node, and whoever gave it the command.
struct OwnNode<'a> {
    daemon: &'a Daemon,
    user: &'a dyn Fn(String),
}

pub(super) async fn ask<R: Request<Service = MemberService>>(
    daemon: &Daemon,
    address: &Address,
    request: &R,
) -> Result<R::Reply> {
    let keys = daemon.keys.borrow().clone();
    requests::ask(&keys, address, request).await
}

impl Members for OwnNode<'_> {
    fn own_report(&self) -> Result<Report> {
        report(self.daemon)
    }

    async fn report_of(&self, address: &Address) -> Result<Report> {
        ask(self.daemon, address, &ReadReport).await
    }
}

impl Candidate for OwnNode<'_> {
    fn tell(&self, line: String) {
        tracing::info!("{line}");
        (self.user)(line);
    }

    async fn ask_for_hand_over(&self, master: &Address, heir: &Address) -> Result<()> {
        ask(self.daemon, master, &HandOver { heir: heir.clone() }).await
    }

    async fn claim(&self, own: &Node) -> Result<()> {
        let _alone = self.daemon.changing_role.lock().await;
        ensure!(!self.daemon.is_master(), "this node is the master already");
        let mut following = Following::load(&self.daemon.home)?;
        following.claim(own)?;
        following.save(&self.daemon.home)?;
        self.daemon.subordinate.dismiss().await;
        Ok(())
    }

    async fn ask_for_promise(&self, address: &Address, promise: Promise) -> Result<()> {
        ask(self.daemon, address, &promise).await
    }

    async fn equalize(&self, address: Option<&Address>, with: Vec<Address>, params: &MasterParams) -> Result<()> {
        let failures = match address {
            Some(address) => ask(self.daemon, address, &Equalize { with, params: params.clone() }).await?,
            None => {
                let equalized = equalize(self.daemon, &with, params).await?;
                self.tell(format!("equalized: {} path(s) changed here", equalized.changes));
                equalized.failures
            }
        };
        failures.first().map_or(Ok(()), |first| bail!("{} path(s) failed, such as {first}", failures.len()))
    }

    async fn take_over(
        &self,
        term: u64,
        params: &MasterParams,
        subordinates: Vec<Address>,
        awaited: Vec<Address>,
    ) -> Result<()> {
        let _alone = self.daemon.changing_role.lock().await;
        ensure!(Following::load(&self.daemon.home)?.has_claimed(term), "another node has taken over meanwhile");
        let params = params.clone();
        let collectors = SetRecord::load(&self.daemon.home)?.map(|set| set.collectors).unwrap_or_default();
        for collector in &collectors {
            self.tell(format!("{collector} takes this node's files once `pts follow --dir` has been run there"));
        }
        let subordinates: Vec<_> = subordinates.into_iter().map(Recipient::from).chain(collectors).collect();
        let taking_over = self.daemon.reconfigure(move |file| {
            params.write_to(file)?;
            set_addresses(file, "SUBORDINATES", &subordinates)?;
            set_addresses(file, "AWAITED", &awaited)
        });
        taking_over.await
    }
}

/// Returns the closing line.
pub async fn promote(daemon: &Daemon, is_forced: bool, user: &dyn Fn(String)) -> Result<String> {
    switchover::promote(&OwnNode { daemon, user }, is_forced).await?;
    Ok(format!("this node is now {}, in term {}", daemon.summary(), daemon.node.borrow().term))
}

/// What `ptsrecover -equalize` has done.
#[derive(Serialize, Deserialize)]
pub struct Recovery {
    pub closing_line: String,
    /// The files that failed, and the subordinates that did not answer.
    pub shortfalls: Vec<String>,
}

pub async fn equalize_with_survivors(daemon: &Daemon) -> Result<Recovery> {
    ensure!(!daemon.is_master(), "this node is the master; `pts wait` brings its subordinates level");
    let survey = survey(&OwnNode { daemon, user: &drop }).await?;
    if let Some(master) = survey.reached.iter().find(|member| member.report.is_master) {
        bail!("the master {master} is up; run `pts wait` there to bring its subordinates level, or `pts promote` here");
    }
    let equalized = equalize(daemon, &survey.addresses(), &survey.set.params).await?;
    let absent = survey.unreached.iter().filter(|(address, _)| *address != survey.set.master);
    let absent = absent.map(|(address, cause)| format!("{address} was left out, and may be further: {cause}"));
    let names: Vec<_> = survey.reached.iter().map(ToString::to_string).collect();
    let others = if names.is_empty() { "no other node".into() } else { names.join(", ") };
    Ok(Recovery {
        closing_line: format!("equalized with {others}: {} path(s) changed here", equalized.changes),
        shortfalls: absent.chain(equalized.failures).collect(),
    })
}
