//! What TCP has found of the network path to a peer, and which setting of the host would help. Touches nothing.

use serde::{Deserialize, Serialize};

/// Below this, any congestion control recovers from a loss before the link runs dry.
const LONG_ROUND_TRIP_MS: f64 = 5.0;

pub const BBR_CURE: &str =
    "as root, `modprobe tcp_bbr` and add bbr to the sysctl net.ipv4.tcp_allowed_congestion_control";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PathFigures {
    /// Without the wait in queues.
    pub round_trip_ms: f64,
    /// The share of recent packets that were sent again.
    pub loss: f64,
    pub congestion_control: String,
    /// The socket buffers hold the transfer back, and no more streams will be added.
    pub is_buffer_limited: bool,
}

impl PathFigures {
    pub fn is_long(&self) -> bool {
        self.round_trip_ms >= LONG_ROUND_TRIP_MS
    }

    pub fn lacks_bbr(&self) -> bool {
        self.is_long() && !self.congestion_control.starts_with("bbr")
    }

    pub fn advice(&self) -> Option<String> {
        if self.is_buffer_limited {
            let cure = "set SENDER_THREADS=AUTO, or raise the sysctl net.ipv4.tcp_wmem here and tcp_rmem there";
            Some(format!("the socket buffers are the limit; {cure}"))
        } else if self.lacks_bbr() {
            Some(format!("the kernel refuses BBR, which keeps its rate under loss; {BBR_CURE}"))
        } else {
            None
        }
    }
}

impl std::fmt::Display for PathFigures {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { round_trip_ms, loss, congestion_control, .. } = self;
        write!(out, "round trip {round_trip_ms:.2} ms, loss {:.2}%, {congestion_control}", 100.0 * loss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_names_the_setting_only_where_it_would_help() {
        let path = |round_trip_ms, name: &str| PathFigures {
            round_trip_ms,
            congestion_control: name.into(),
            ..Default::default()
        };
        assert_eq!(path(0.2, "cubic").advice(), None);
        assert_eq!(path(100.0, "bbr").advice(), None);
        assert!(path(100.0, "cubic").advice().unwrap().contains("tcp_allowed_congestion_control"));
        assert!(PathFigures { is_buffer_limited: true, ..path(100.0, "bbr") }.advice().unwrap().contains("tcp_wmem"));
    }
}
