//! Finds out whether a port that is in use is held by this home's own daemon. Reads `/proc`.

use std::fs;
use std::net::IpAddr;

use crate::config::{Home, ListenAddress};
use crate::daemon::running_pid;

// These are columns of `/proc/net/tcp`.
const LOCAL_ADDRESS_COLUMN: usize = 1;
const STATE_COLUMN: usize = 3;
const INODE_COLUMN: usize = 9;
const LISTENING_STATE: &str = "0A";

/// Whether this home's own daemon is all that is in the way. `pts.conf` cannot tell, for it may have changed since
/// the daemon read it.
pub fn is_held_only_by_daemon(home: &Home, address: ListenAddress) -> bool {
    let Some(pid) = running_pid(home) else { return false };
    // A daemon that cannot be looked into is assumed to be the holder.
    let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else { return true };
    let held: Vec<_> = descriptors.flatten().filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let inodes = inodes_in_the_way(&pid, address);
    !inodes.is_empty() && inodes.iter().all(|inode| held.contains(&format!("socket:[{inode}]").into()))
}

/// The inodes of the listening sockets that a listener on this address would collide with.
fn inodes_in_the_way(pid: &str, address: ListenAddress) -> Vec<String> {
    let port_suffix = format!(":{:04X}", address.port);
    let mut inodes = Vec::new();
    for table in ["tcp", "tcp6"] {
        let sockets = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        for socket in sockets.lines() {
            let columns: Vec<_> = socket.split_whitespace().collect();
            if columns[STATE_COLUMN] == LISTENING_STATE
                && let Some(bound) = columns[LOCAL_ADDRESS_COLUMN].strip_suffix(&port_suffix)
                && overlaps(address.ip, bound)
            {
                inodes.push(columns[INODE_COLUMN].to_owned());
            }
        }
    }
    inodes
}

/// `bound` is in the kernel's spelling.
fn overlaps(wanted: Option<IpAddr>, bound: &str) -> bool {
    let is_bound_everywhere = bound.trim_start_matches('0').is_empty();
    is_bound_everywhere || wanted.is_none_or(|wanted| wanted.is_unspecified() || kernel_spelling(wanted) == bound)
}

/// Spells an address as `/proc/net/tcp` does: in words of the host's byte order.
fn kernel_spelling(address: IpAddr) -> String {
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect()
}
