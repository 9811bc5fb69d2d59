//! The groups of a local caller. Reads the system's list of groups, and a Unix socket's credentials.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The kernel's limit on a process's groups.
const MOST_GROUPS: usize = 65536;
/// Room for a group's entry, which lists all its members.
const ENTRY_BYTES: usize = 1 << 20;

/// The supplementary groups that the other end had when it connected.
pub fn groups_of_peer(socket: BorrowedFd<'_>) -> io::Result<Vec<libc::gid_t>> {
    let mut groups: Vec<libc::gid_t> = vec![0; MOST_GROUPS];
    let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes to `groups`, and both outlive the call.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            groups.as_mut_ptr().cast(),
            &raw mut bytes,
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    groups.truncate(bytes as usize / size_of::<libc::gid_t>());
    Ok(groups)
}

/// Takes a name or a number. The lookup may wait for a directory server.
pub fn group_id(group: &str) -> Option<libc::gid_t> {
    if let Ok(number) = group.parse() {
        return Some(number);
    }
    let name = CString::new(group).ok()?;
    let mut entry = MaybeUninit::<libc::group>::uninit();
    let mut strings = vec![0; ENTRY_BYTES];
    let mut found = std::ptr::null_mut();
    // SAFETY: all pointers outlive the call, and `strings` has the stated length. `found` is then null, or points
    // to `entry`, which the call has filled.
    unsafe {
        libc::getgrnam_r(name.as_ptr(), entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &raw mut found);
        found.as_ref().map(|entry| entry.gr_gid)
    }
}
