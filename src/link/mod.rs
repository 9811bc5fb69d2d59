//! Connections between nodes: TCP, mutual TLS under the set key, pacing, and the greeting.

mod calls;
mod connection;
mod conversation;
mod dial;
mod greeting;
mod meter;
mod tls;
mod tunnel;

pub use calls::{CallError, ask, forward, next_call, respond, send_outcome};
pub use connection::{Link, Parked};
pub use conversation::{HEARTBEAT, Outgoing, converse};
pub use greeting::{
    Caller, Dialer, GREETING_PATIENCE, Route, answer, answer_tunnelled, defer_reply, hear_reply, listen, tuned,
};
pub use meter::Meter;
pub use tls::{Keys, PublicKey};
pub use tunnel::{Tunnel, TunnelCalls, carry};
