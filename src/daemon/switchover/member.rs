//! Answers the other nodes of the set. Reads the replica, and may change whom this node follows.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::config::{Address, ConfigFile, Param};
use crate::daemon::commands::on_master;
use crate::daemon::state::Daemon;
use crate::io::blocking;
use crate::replication::master::FailureCollector;
use crate::replication::set::{MasterParams, SetRecord};
use crate::replication::subordinate::Following;
use crate::switchover::requests::{Equalize, HandOver, ListBuckets, Promise, ReadReport, ReadSums, Report};
use crate::switchover::{Equalized, Equalizer, Stock};
use crate::wire::printable;
use crate::wire::request::{Answer, Call, route};

pub async fn answer(daemon: &Daemon, call: &Call) -> Result<Answer> {
    route!(call, {
        ReadReport => report(daemon)?,
        HandOver { heir } => hand_over(daemon, heir).await?,
        request @ Promise { .. } => promise(daemon, &request).await?,
        Equalize { with, params } => equalize(daemon, &with, &params).await?.failures,
        ReadSums(params) => {
            let stock = stock(daemon).await?;
            blocking(move || stock.sums(&params.config()?.exclude)).await?
        },
        ListBuckets { params, is_wanted } => {
            let stock = stock(daemon).await?;
            blocking(move || stock.list(&params.config()?.exclude, &is_wanted)).await?
        },
    })
}

pub(super) fn report(daemon: &Daemon) -> Result<Report> {
    let set = if daemon.is_master() { Some(daemon.sets.borrow().clone()) } else { SetRecord::load(&daemon.home)? };
    Ok(Report::new(daemon.node.borrow().clone(), daemon.is_master(), &Following::load(&daemon.home)?, set))
}

pub async fn stock(daemon: &Daemon) -> Result<Stock> {
    ensure!(!daemon.is_master(), "it is a master");
    let (tree, ledger) = daemon.subordinate.recovered(&daemon.data_dir()).await?;
    Ok(Stock { tree, ledger, own_term: report(daemon)?.own_term() })
}

pub(super) async fn equalize(daemon: &Daemon, others: &[Address], params: &MasterParams) -> Result<Equalized> {
    let _alone = daemon.equalizing.lock().await;
    // The session with a master that has died may not have timed out yet.
    daemon.subordinate.dismiss().await;
    let keys = daemon.keys.borrow().clone();
    let stock = stock(daemon).await?;
    Equalizer { subordinate: &daemon.subordinate, stock, keys, receivers: daemon.receivers(), others, params }
        .run()
        .await
}

pub(super) fn set_addresses(file: &mut ConfigFile, name: &str, addresses: &[impl ToString]) -> Result<()> {
    Ok(file.set(Param::named(name)?, &addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))?)
}

async fn hand_over(daemon: &Daemon, heir: Address) -> Result<()> {
    let caller = Arc::new(());
    let client = FailureCollector::new(&caller);
    let handing_over = on_master(daemon, move |master| {
        let remark = master.hand_over(heir.to_string(), &client)?;
        client.into_result().map(|()| remark)
    });
    handing_over.await.map(drop)
}

async fn promise(daemon: &Daemon, request: &Promise) -> Result<()> {
    let _alone = daemon.changing_role.lock().await;
    let own = report(daemon)?;
    let before = Following::load(&daemon.home)?;
    let mut following = before.clone();
    request.judge(&own, &mut following)?;
    let name = printable(&request.candidate.name);
    // The role goes first. A master that had promised would come back from a crash with a later term than its heir's.
    if own.is_master {
        tracing::warn!("{name} has taken over as master, so this node steps down");
        daemon
            .reconfigure(|file| {
                ["SUBORDINATES", "AWAITED"].iter().try_for_each(|name| set_addresses(file, name, &[""; 0]))
            })
            .await?;
    }
    if following != before {
        following.save(&daemon.home)?;
        daemon.subordinate.dismiss().await;
        tracing::info!("this node now follows {name}, in term {}", request.candidate.term);
    }
    Ok(())
}
