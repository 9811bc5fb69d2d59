//! The part of etcd's v3 API that the catalogue uses, with the field numbers of etcd's `rpc.proto` and `kv.proto`.
//! Touches nothing.
//!
//! The messages are declared here because generating them would make every build need `protoc`. A field that is left
//! out has its default in a request, and is skipped in a response.

use std::time::Duration;

use prost::{Enumeration, Message, Oneof};

/// A request of etcd's API, tied to its response.
pub trait Rpc: Message + Clone + 'static {
    type Response: Message + Default + 'static;

    const PATH: &'static str;

    /// How long one member may take, even while bytes move.
    const TIME_LIMIT: Option<Duration> = None;

    /// Whether the request may be sent again when nobody knows if it was carried out.
    fn is_repeatable(&self) -> bool;
}

#[derive(Clone, Message)]
pub struct ResponseHeader {
    #[prost(int64, tag = "3")]
    pub revision: i64,
}

/// Stands for any response of which no field is needed.
#[derive(Clone, Message)]
pub struct EmptyResponse {}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
}

#[derive(Clone, Message)]
pub struct RangeRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub limit: i64,
    /// The revision at which to read, or 0 for the latest.
    #[prost(int64, tag = "4")]
    pub revision: i64,
}

#[derive(Clone, Message)]
pub struct RangeResponse {
    #[prost(message, required, tag = "1")]
    pub header: ResponseHeader,
    #[prost(message, repeated, tag = "2")]
    pub kvs: Vec<KeyValue>,
}

impl Rpc for RangeRequest {
    type Response = RangeResponse;
    const PATH: &'static str = "/etcdserverpb.KV/Range";

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Message)]
pub struct PutRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
    /// The lease with which the key ends, or 0 for none.
    #[prost(int64, tag = "3")]
    pub lease: i64,
}

#[derive(Clone, Message)]
pub struct DeleteRangeRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
}

impl Rpc for DeleteRangeRequest {
    type Response = EmptyResponse;
    const PATH: &'static str = "/etcdserverpb.KV/DeleteRange";

    fn is_repeatable(&self) -> bool {
        false
    }
}

/// A test for equality, which is etcd's default comparison.
#[derive(Clone, Message)]
pub struct Compare {
    #[prost(enumeration = "CompareTarget", tag = "2")]
    pub target: i32,
    #[prost(bytes = "vec", tag = "3")]
    pub key: Vec<u8>,
    #[prost(oneof = "CompareOperand", tags = "5, 7")]
    pub operand: Option<CompareOperand>,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum CompareTarget {
    /// Unused, but a field that equals the first variant is not sent, and etcd then assumes this one.
    Version = 0,
    Create = 1,
    Value = 3,
}

#[derive(Clone, Oneof)]
pub enum CompareOperand {
    #[prost(int64, tag = "5")]
    CreateRevision(i64),
    #[prost(bytes, tag = "7")]
    Value(Vec<u8>),
}

#[derive(Clone, Message)]
pub struct RequestOp {
    #[prost(oneof = "TxnStep", tags = "1, 2, 3")]
    pub step: Option<TxnStep>,
}

#[derive(Clone, Oneof)]
pub enum TxnStep {
    #[prost(message, tag = "1")]
    Range(RangeRequest),
    #[prost(message, tag = "2")]
    Put(PutRequest),
    #[prost(message, tag = "3")]
    DeleteRange(DeleteRangeRequest),
}

#[derive(Clone, Message)]
pub struct ResponseOp {
    /// Absent in the response to a put or a delete.
    #[prost(message, optional, tag = "1")]
    pub range: Option<RangeResponse>,
}

#[derive(Clone, Message)]
pub struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    pub success: Vec<RequestOp>,
    #[prost(message, repeated, tag = "3")]
    pub failure: Vec<RequestOp>,
}

#[derive(Clone, Message)]
pub struct TxnResponse {
    #[prost(bool, tag = "2")]
    pub succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    pub responses: Vec<ResponseOp>,
}

impl Rpc for TxnRequest {
    type Response = TxnResponse;
    const PATH: &'static str = "/etcdserverpb.KV/Txn";

    fn is_repeatable(&self) -> bool {
        self.success.iter().chain(&self.failure).all(|op| matches!(op.step, Some(TxnStep::Range(_))))
    }
}

#[derive(Clone, Message)]
pub struct CompactionRequest {
    #[prost(int64, tag = "1")]
    pub revision: i64,
}

impl Rpc for CompactionRequest {
    type Response = EmptyResponse;
    const PATH: &'static str = "/etcdserverpb.KV/Compact";

    fn is_repeatable(&self) -> bool {
        false
    }
}

#[derive(Clone, Message)]
pub struct WatchRequest {
    #[prost(message, required, tag = "1")]
    pub create: WatchCreateRequest,
}

#[derive(Clone, Message)]
pub struct WatchCreateRequest {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub range_end: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub start_revision: i64,
}

#[derive(Clone, Message)]
pub struct WatchResponse {
    /// Set when etcd ends the watch, as it does if the history has been compacted.
    #[prost(bool, tag = "4")]
    pub canceled: bool,
    #[prost(message, repeated, tag = "11")]
    pub events: Vec<KeyEvent>,
}

#[derive(Clone, Message)]
pub struct KeyEvent {
    #[prost(enumeration = "KeyEventKind", tag = "1")]
    pub kind: i32,
    #[prost(message, required, tag = "2")]
    pub kv: KeyValue,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum KeyEventKind {
    Put = 0,
    Delete = 1,
}

impl Rpc for WatchRequest {
    type Response = WatchResponse;
    const PATH: &'static str = "/etcdserverpb.Watch/Watch";

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Message)]
pub struct LeaseGrantRequest {
    #[prost(int64, tag = "1")]
    pub ttl_seconds: i64,
    #[prost(int64, tag = "2")]
    pub id: i64,
}

impl Rpc for LeaseGrantRequest {
    type Response = EmptyResponse;
    const PATH: &'static str = "/etcdserverpb.Lease/LeaseGrant";

    fn is_repeatable(&self) -> bool {
        false
    }
}

#[derive(Clone, Message)]
pub struct LeaseKeepAliveRequest {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

#[derive(Clone, Message)]
pub struct LeaseKeepAliveResponse {
    /// The lease's new length, or 0 if it has run out.
    #[prost(int64, tag = "3")]
    pub ttl_seconds: i64,
}

impl Rpc for LeaseKeepAliveRequest {
    type Response = LeaseKeepAliveResponse;
    const PATH: &'static str = "/etcdserverpb.Lease/LeaseKeepAlive";
    /// A member that hangs must leave time to renew the lease at the next.
    const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(3));

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Message)]
pub struct LeaseRevokeRequest {
    #[prost(int64, tag = "1")]
    pub id: i64,
}

impl Rpc for LeaseRevokeRequest {
    type Response = EmptyResponse;
    const PATH: &'static str = "/etcdserverpb.Lease/LeaseRevoke";

    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct AuthenticateRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct AuthenticateResponse {
    #[prost(string, tag = "2")]
    pub token: String,
}

impl Rpc for AuthenticateRequest {
    type Response = AuthenticateResponse;
    const PATH: &'static str = "/etcdserverpb.Auth/Authenticate";

    fn is_repeatable(&self) -> bool {
        true
    }
}
