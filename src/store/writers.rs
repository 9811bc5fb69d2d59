//! Tells when a file's stat can be trusted to show every change to its bytes. Reads the clock, takes file leases, and
//! may write a file's dirty pages back.
//!
//! The kernel sets a file's times when a write starts, not when it ends. For a write through a mapping it sets them
//! only if the page was clean, and a second write in one tick of its clock changes nothing.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{SeekFrom, seek};

use super::dir::stat_of;
use super::volume::FileSystem;
use crate::io::sys;
use crate::wire::{Stat, Timestamp};

/// Many kernels take file times from a clock that moves once a tick, at most 10 ms.
pub const CLOCK_TICK: Duration = Duration::from_millis(20);
/// The tick of file systems that keep whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);
/// By this age the kernel has usually written a file's pages back, so that doing so costs nothing.
pub const WRITTEN_BACK_AFTER: Duration = Duration::from_secs(60);

/// For how long the clock that gave this time may stand still.
pub fn tick_of(time: Timestamp) -> Duration {
    if time.nanos == 0 { COARSE_TICK } else { CLOCK_TICK }
}

/// Whether anyone has the file open for writing, or mapped for it. `None` if the kernel will not say,
/// as for another user's file.
pub fn has_writer(file: &File) -> Option<bool> {
    match sys::take_read_lease(file) {
        Ok(()) => {
            sys::release_lease(file);
            Some(false)
        }
        Err(error) => (error.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}

/// Whether every change to the bytes from now on will change `stat`. In a file system in memory,
/// that leaves out a mapping that is made later: see [`times_show_every_mapping`].
pub fn is_quiet(file: &File, stat: &Stat) -> bool {
    let age = stat.ctime.age();
    if age < tick_of(stat.ctime) {
        return false;
    }
    let is_old = age >= WRITTEN_BACK_AFTER;
    // Writing a page back protects it, so the next write through any mapping sets the file's times.
    match FileSystem::of(file) {
        // File leases and `sync_file_range` do not reach the file beneath.
        FileSystem::Overlay => is_old && file.sync_data().is_ok(),
        FileSystem::Memory => has_writer(file) == Some(false),
        _ if is_old => sys::write_back(file).is_ok(),
        _ => has_writer(file) == Some(false),
    }
}

/// Whether the first write through a new mapping always sets the file's times. On tmpfs it does not if the page was
/// read first.
pub fn times_show_every_mapping(file_system: FileSystem) -> bool {
    file_system != FileSystem::Memory
}

/// The stat once the write that is under way, if any, has ended. An append has its new mtime
/// before its new size, and between the two it looks like a change in place.
pub fn stat_after_write(file: &File) -> io::Result<Stat> {
    // A write holds the inode's lock. ext4, Btrfs and tmpfs take it for this seek, and XFS for a read.
    let _ = seek(file, SeekFrom::Data(0));
    let _ = file.read_at(&mut [0], 0);
    stat_of(file)
}
