//! What can be asked of a catalogue, with the type of each reply. A [`Txn`] is a request too.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Entry, Lease, Txn, TxnReply};
use crate::wire::request::request;

/// The service of etcd, and of the embedded catalogue.
pub enum CatalogueService {}

request!(CatalogueService: Txn => TxnReply);

/// Every change under `keys::RECORDS` in these revisions. The reply is `None` if they are no longer known.
#[derive(Serialize, Deserialize)]
pub struct ListChanges {
    pub from: i64,
    pub through: i64,
}
request!(CatalogueService: ListChanges => Option<Vec<Entry>>);

#[derive(Serialize, Deserialize)]
pub struct GrantLease {
    pub lease: Lease,
    pub length: Duration,
}
request!(CatalogueService: GrantLease => ());

/// The reply is false if the lease has run out.
#[derive(Serialize, Deserialize)]
pub struct RenewLease(pub Lease);
request!(CatalogueService: RenewLease => bool);

#[derive(Serialize, Deserialize)]
pub struct RevokeLease(pub Lease);
request!(CatalogueService: RevokeLease => ());

/// Forgets the history before a revision.
#[derive(Serialize, Deserialize)]
pub struct Compact(pub i64);
request!(CatalogueService: Compact => ());
