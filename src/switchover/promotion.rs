//! The steps by which a node becomes the master. Touches only the [`Candidate`] that it is given.
//!
//! A master is acknowledged only by its subordinates. So once all nodes but one have promised to follow the candidate,
//! no other master can be, and all that ever was acknowledged is on some node that has promised. A master that is
//! still up has all of that itself, and steps down for only one candidate, so then any number may be away.

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;

use super::requests::{Promise, Report};
use super::survey::{Member, Members, Survey, survey};
use crate::config::Address;
use crate::replication::set::MasterParams;
use crate::wire::hello::Node;

const CURE: &str = "run `pts promote` again, or add --force to go on all the same";

/// The node that is taking over, and its ways to the others.
pub trait Candidate: Members {
    /// Tells the user what is happening.
    fn tell(&self, line: String);

    fn ask_for_hand_over(&self, master: &Address, heir: &Address) -> impl Future<Output = Result<()>>;

    /// See `Following::claim`. Returns once this node's session has ended.
    fn claim(&self, own: &Node) -> impl Future<Output = Result<()>>;

    fn ask_for_promise(&self, address: &Address, promise: Promise) -> impl Future<Output = Result<()>>;

    /// Has the node at `address`, or this one, fetch what is further on the nodes `with`.
    fn equalize(
        &self,
        address: Option<&Address>,
        with: Vec<Address>,
        params: &MasterParams,
    ) -> impl Future<Output = Result<()>>;

    /// Makes this node the master, unless it has promised another since its claim.
    fn take_over(
        &self,
        term: u64,
        params: &MasterParams,
        subordinates: Vec<Address>,
        awaited: Vec<Address>,
    ) -> impl Future<Output = Result<()>>;
}

fn reports(survey: &Survey) -> impl Iterator<Item = &Report> {
    survey.reached.iter().map(|member| &member.report).chain([&survey.own])
}

/// The master, if it is up and every node that answers still follows it.
fn reigning_master(survey: &Survey) -> Option<&Member> {
    let master = survey.reached.iter().find(|member| member.report.is_master)?;
    let id = &master.report.node.id;
    reports(survey).all(|report| report.node.id == *id || report.follows.as_ref() == Some(id)).then_some(master)
}

/// Fails if, with no master to hand over, an absent node may have something that no other has.
fn check_absences(survey: &Survey) -> Result<()> {
    let has_last_master = reports(survey).any(|report| report.own_term() == Some(survey.set.term));
    let mut doubtful: Vec<_> = survey.unreached.iter().filter(|(address, _)| *address != survey.set.master).collect();
    if has_last_master && survey.unreached.len() == 1 {
        doubtful.clear();
    }
    let named: Vec<_> = doubtful.iter().map(|(address, cause)| format!("{address} ({cause})")).collect();
    ensure!(
        named.is_empty(),
        "cannot reach {}, which may be ahead of this node; bring it back, or add --force to go on without what only it has",
        named.join(" or ")
    );
    Ok(())
}

/// With `is_forced`, a node that does not answer or promise is left out.
pub async fn promote(candidate: &impl Candidate, is_forced: bool) -> Result<()> {
    ensure!(!candidate.own_report()?.is_master, "this node is the master already");
    let tolerate = |outcome: Result<()>| match outcome {
        Err(error) if is_forced => {
            candidate.tell(format!("going on, although {error:#}"));
            Ok(())
        }
        Err(error) => bail!("{error:#}; {CURE}"),
        Ok(()) => Ok(()),
    };
    candidate.tell("asking the other nodes".into());
    let survey = survey(candidate).await?;
    let master = reigning_master(&survey);
    if let Some(master) = master {
        candidate.tell(format!("taking over from {master}, which first sends all that it has"));
        let handed_over = candidate.ask_for_hand_over(&master.address, &survey.own_address).await;
        tolerate(handed_over.with_context(|| format!("{master} cannot hand over")))?;
    } else if !is_forced {
        check_absences(&survey)?;
    }

    let term = reports(&survey).map(|report| report.node.term).max().unwrap_or(0).saturating_add(1);
    let own = Node { term, ..survey.own.node.clone() };
    candidate.claim(&own).await?;
    let mut followers = Vec::new();
    let mut awaited: Vec<_> = survey.unreached.iter().map(|(address, _)| address.clone()).collect();
    // The master comes first, so that a candidate whom it refuses takes no subordinate from the one that it has chosen.
    let is_master = |member: &Member| master.is_some_and(|master| master.address == member.address);
    for member in master.into_iter().chain(survey.reached.iter().filter(|member| !is_master(member))) {
        let promise = Promise { candidate: own.clone(), is_for_master: is_master(member) };
        let promised = candidate.ask_for_promise(&member.address, promise).await;
        if promised.is_ok() {
            candidate.tell(format!("{member} follows this node"));
            followers.push(member);
        } else {
            awaited.push(member.address.clone());
        }
        tolerate(promised.with_context(|| format!("{member} does not follow this node")))?;
    }

    let params = &survey.set.params;
    let subordinates: Vec<_> = followers.iter().map(|member| member.address.clone()).collect();
    let equalized = candidate.equalize(None, subordinates.clone(), params).await;
    equalized
        .map_err(|error| anyhow!("this node is not equalized: {error:#}; mend that, and run `pts promote` again"))?;
    // A new master may overwrite nothing, so a node that stayed behind would keep each outdated file aside.
    let replicas = followers.iter().filter(|member| member.report.own_term().is_none());
    let equalize = async |member: &&Member| {
        if let Err(error) = candidate.equalize(Some(&member.address), vec![survey.own_address.clone()], params).await {
            candidate.tell(format!("{member} is not equalized, and will catch up as a subordinate: {error:#}"));
        }
    };
    join_all(replicas.map(equalize)).await;

    ensure!(!(subordinates.is_empty() && awaited.is_empty()), "the set has no other node");
    candidate.take_over(term, params, subordinates, awaited.clone()).await?;
    for address in awaited {
        candidate.tell(format!("{address} is in AWAITED: it will be fenced, and made a subordinate, when it answers"));
    }
    Ok(())
}
