//! Finds the other nodes of this node's set. Touches only the [`Members`] that it is given.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;

use super::requests::Report;
use crate::config::Address;
use crate::replication::set::SetRecord;
use crate::wire::printable;

pub trait Members {
    fn own_report(&self) -> Result<Report>;

    fn report_of(&self, address: &Address) -> impl Future<Output = Result<Report>>;
}

pub struct Member {
    pub address: Address,
    pub report: Report,
}

impl std::fmt::Display for Member {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} at {}", printable(&self.report.node.name), self.address)
    }
}

pub struct Survey {
    pub own: Report,
    /// How the others reach this node.
    pub own_address: Address,
    /// The latest record that any node has.
    pub set: SetRecord,
    pub reached: Vec<Member>,
    /// Each with the cause.
    pub unreached: Vec<(Address, String)>,
}

impl Survey {
    pub fn addresses(&self) -> Vec<Address> {
        self.reached.iter().map(|member| member.address.clone()).collect()
    }
}

/// The record of the node at `address`, if it is a later one of the same set.
fn later_record(known: &SetRecord, own_address: &Address, address: &Address, report: &Report) -> Option<SetRecord> {
    let mut theirs = report
        .set
        .clone()
        .filter(|theirs| !theirs.is_outside && (theirs.term, theirs.revised) > (known.term, known.revised))?;
    if theirs.own.is_none() {
        theirs.master = address.clone();
    }
    let is_same_set =
        theirs.members().any(|member| member == own_address) || known.members().any(|member| *member == theirs.master);
    is_same_set.then_some(theirs)
}

pub async fn survey(members: &impl Members) -> Result<Survey> {
    let own = members.own_report()?;
    let mut set =
        own.set.clone().context("no master has connected to this node yet, so it does not know the others")?;
    ensure!(
        !set.is_outside,
        "this node is behind a relay, and takes no part in a change of master; use one of the master's own subordinates"
    );
    let mut own_address = set.own_address().clone();
    let mut answers = HashMap::new();
    loop {
        let unasked: Vec<_> = set
            .members()
            .filter(|address| **address != own_address && !answers.contains_key(*address))
            .cloned()
            .collect();
        if unasked.is_empty() {
            break;
        }
        let reports = join_all(unasked.iter().map(|address| members.report_of(address))).await;
        for (address, report) in unasked.into_iter().zip(reports) {
            if let Some(later) =
                report.as_ref().ok().and_then(|report| later_record(&set, &own_address, &address, report))
            {
                set = later;
            }
            answers.insert(address, report);
        }
    }
    let mut reached = Vec::new();
    let mut unreached = Vec::new();
    let mut ids = HashSet::new();
    for (address, answer) in set.members().filter_map(|address| answers.remove_entry(address)) {
        match answer {
            Ok(report) if report.node.id == own.node.id => own_address = address,
            Ok(report) if ids.insert(report.node.id.clone()) => reached.push(Member { address, report }),
            Ok(_) => {}
            Err(error) => unreached.push((address, format!("{error:#}"))),
        }
    }
    Ok(Survey { own, own_address, set, reached, unreached })
}
