//! Sends another node the files that it has found to be further here. Reads the disk, and talks on the network.

use std::sync::Arc;

use anyhow::Result;

use super::inventory::Stock;
use super::requests::Order;
use crate::copy::Sending;
use crate::engine::source::Submission;
use crate::files::{Coverage, FileOrigin};
use crate::link::{GREETING_PATIENCE, Link};
use crate::store::attributes::{has_default_acl, read_dir_xattrs};
use crate::store::{self, Doing, Tree, outlast_lease};
use crate::wire::control::{Action, Arrival, FileOffer, Op, Tracked};
use crate::wire::{Attributes, Kind, MAX_MESSAGE_BYTES, RelPath};

fn describe(tree: &Tree, op: Op, is_torn: bool) -> store::Result<Submission> {
    let path = &op.path;
    let xattrs_of = |dir: &RelPath| read_dir_xattrs(&tree.dir(dir)?).doing("read the attributes of", dir);
    let under_default_acl = !path.parent().is_root() && has_default_acl(&xattrs_of(&path.parent())?);
    let stat = tree.stat(path)?.ok_or(rustix::io::Errno::NOENT).doing("look at", path)?;
    let action = match stat.kind {
        Kind::Dir => Action::Dir(Attributes { meta: stat.meta, xattrs: xattrs_of(path)?, under_default_acl }),
        Kind::Symlink => Action::Symlink { meta: stat.meta, target: tree.read_link(path)? },
        Kind::File | Kind::Special => {
            let (file, stat) = outlast_lease(|| tree.open_file(path))?;
            let (origin, offer) =
                FileOrigin::whole(Arc::new(file), stat, Coverage::Everything, true, under_default_acl)
                    .doing("read", path)?;
            let tracked = is_torn.then_some(Tracked { label: 0, changes_since: None, is_in_place: false, is_torn });
            // Only a master's versions mean anything in a ledger.
            let action = Action::File(FileOffer { version: 0, is_memorable: false, tracked, ..offer });
            return Ok(Submission { holds_lane: false, ..Submission::with_bytes(Op { action, ..op }, origin) });
        }
    };
    Ok(Submission::plain(Op { action, ..op }))
}

fn fill(Stock { tree, ledger, own_term }: &Stock, order: Order) -> Submission {
    match order {
        Order::Echo(op) => Submission::plain(*op),
        Order::Fetch { path, lineage, as_of, is_torn } => {
            // A file that arrives this way must run the hook too.
            let record = ledger.get(&path).ok().flatten().filter(|record| own_term.is_none() && record.arrival != 0);
            let arrival = record.map(|record| Arrival { token: record.arrival, is_presumed: true });
            let op = Op { as_of, arrival, ..Op::new(path, lineage, Action::Nothing) };
            let described = if op.path.is_reserved() {
                Err("it is one of pts's own names".into())
            } else {
                describe(tree, op.clone(), is_torn).map_err(|error| error.to_string())
            };
            described.unwrap_or_else(|cause| Submission::plain(op).with_fault(Some(cause)))
        }
    }
}

/// Serves a connection that began with a `Supply`.
pub async fn supply(stock: Stock, sending: Sending, link: Link, window: u32) -> Result<()> {
    let link = link.with_patience(GREETING_PATIENCE);
    let mut orders = Vec::new();
    while let page = link.recv_message::<Vec<Order>>(MAX_MESSAGE_BYTES).await?
        && !page.is_empty()
    {
        orders.extend(page);
    }
    sending.offer_all(link, window, orders.into_iter().map(move |order| fill(&stock, order))).await
}
