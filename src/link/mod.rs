//! Connections between nodes: TCP, mutual TLS under the set key, pacing, and the greeting.

mod connection;
mod conversation;
mod dial;
mod greeting;
mod meter;
mod tls;
mod tunnel;

pub use connection::{Link, Parked};
pub use conversation::{HEARTBEAT, Outgoing, converse};
pub use greeting::{Dialer, GREETING_PATIENCE, answer, listen, tuned};
pub use meter::Meter;
pub use tls::{Keys, PublicKey};
pub use tunnel::{Calls, Tunnel, carry};
