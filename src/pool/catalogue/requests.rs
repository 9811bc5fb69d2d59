//! What can be asked of a catalogue, with the type of each reply. A [`Txn`] is a request too. Touches nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::txn::{Lease, Txn, TxnReply};
use crate::wire::request::request;

/// The service of etcd, and of the embedded catalogue.
pub enum CatalogueService {}

/// The error of a catalogue that takes only reads and deletes. As after any error, the write may have happened.
#[derive(Debug, thiserror::Error)]
#[error(
    "etcd is out of space, so tables can only be read and dropped; run etcdctl's `compact`, `defrag` and \
     `alarm disarm`, and raise --quota-backend-bytes if that frees too little"
)]
pub struct OutOfSpace;

request!(CatalogueService: Txn => TxnReply);

/// Lists every change under `keys::RECORDS` in these revisions. The reply is `None` if they are no longer known.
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

/// Ends a lease now, and deletes the keys that were written under it.
#[derive(Serialize, Deserialize)]
pub struct RevokeLease(pub Lease);
request!(CatalogueService: RevokeLease => ());

/// Forgets the history before a revision.
#[derive(Serialize, Deserialize)]
pub struct Compact(pub i64);
request!(CatalogueService: Compact => ());
