//! Asks the kernel how a connection is doing. Touches only the socket's state.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Whether the socket is one end of a socket pair.
pub fn is_local(socket: &OwnedFd) -> bool {
    rustix::net::sockopt::socket_domain(socket) == Ok(rustix::net::AddressFamily::UNIX)
}

/// Whether a send would be taken now.
pub fn has_room(socket: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
}

/// Such as `bbr` or `cubic`. `None` if the socket is not TCP's.
pub fn congestion_control(socket: &OwnedFd) -> Option<String> {
    rustix::net::sockopt::tcp_congestion(socket).ok()
}

/// What holds back the bytes that a socket has been given.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    #[default]
    None,
    Link,
    /// The peer is not reading fast enough.
    Receiver,
}

/// Counts since the connection began. They wrap around, so only differences mean anything.
#[derive(Clone, Copy, Default)]
pub struct TcpCounts {
    pub acknowledged_bytes: u32,
    pub sent_packets: u32,
    pub resent_packets: u32,
    /// How long the send buffer or the peer's receive buffer was all that held the stream back.
    pub buffer_limited_us: u32,
}

impl TcpCounts {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            acknowledged_bytes: self.acknowledged_bytes.wrapping_sub(earlier.acknowledged_bytes),
            sent_packets: self.sent_packets.wrapping_sub(earlier.sent_packets),
            resent_packets: self.resent_packets.wrapping_sub(earlier.resent_packets),
            buffer_limited_us: self.buffer_limited_us.wrapping_sub(earlier.buffer_limited_us),
        }
    }
}

/// The fields of the kernel's `struct tcp_info` that pts uses. libc lacks the newer ones.
pub struct TcpState {
    pub backlog: Backlog,
    /// The smoothed round trip, which includes the wait in any queue on the way.
    pub round_trip: Duration,
    /// The least round trip of the last few minutes.
    pub least_round_trip: Duration,
    pub counts: TcpCounts,
}

impl TcpState {
    /// `None` if the socket is not TCP's.
    pub fn of(socket: &OwnedFd) -> Option<Self> {
        /// Where the low half of a 64-bit field lies.
        const LOW: usize = if cfg!(target_endian = "little") { 0 } else { 1 };
        const PACKET_BYTES: usize = 4;
        const ROUND_TRIP_US: usize = 17;
        const RESENT_PACKETS: usize = 25;
        const ACKNOWLEDGED_BYTES: usize = 30 + LOW;
        const UNSENT_BYTES: usize = 36;
        const LEAST_ROUND_TRIP_US: usize = 37;
        const SENT_PACKETS: usize = 39;
        const RECEIVE_LIMITED_US: usize = 44 + LOW;
        const SEND_LIMITED_US: usize = 46 + LOW;
        const PEER_WINDOW_BYTES: usize = 57;
        let mut words = [0u32; PEER_WINDOW_BYTES + 1];
        // A kernel before 5.4 does not report the window, which then counts as wide open.
        words[PEER_WINDOW_BYTES] = u32::MAX;
        let mut length = size_of_val(&words) as libc::socklen_t;
        let address = words.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes.
        if unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, address, &mut length) } < 0
        {
            return None;
        }
        let backlog = if words[UNSENT_BYTES] == 0 {
            Backlog::None
        } else if words[PEER_WINDOW_BYTES] / 2 < words[PACKET_BYTES] {
            Backlog::Receiver
        } else {
            Backlog::Link
        };
        let round_trip_us = words[ROUND_TRIP_US];
        Some(Self {
            backlog,
            round_trip: Duration::from_micros(round_trip_us.into()),
            least_round_trip: Duration::from_micros(words[LEAST_ROUND_TRIP_US].min(round_trip_us).into()),
            counts: TcpCounts {
                acknowledged_bytes: words[ACKNOWLEDGED_BYTES],
                sent_packets: words[SENT_PACKETS],
                resent_packets: words[RESENT_PACKETS],
                buffer_limited_us: words[RECEIVE_LIMITED_US].wrapping_add(words[SEND_LIMITED_US]),
            },
        })
    }
}
