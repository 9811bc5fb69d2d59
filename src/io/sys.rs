//! System calls that no safe crate offers. They touch the files that they are given, `/proc/sys`, and the process's
//! limit on descriptors.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The file system's handle for `name` in `dir`, or for `dir` itself if `name` is empty. Unlike an
/// inode number, it is not reused for a later file.
pub fn file_handle(dir: BorrowedFd<'_>, name: &[u8]) -> io::Result<Vec<u8>> {
    const MAX_HANDLE_BYTES: usize = 128;
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; MAX_HANDLE_BYTES],
    }
    let name = CString::new(name)?;
    let mut handle = Handle { length: MAX_HANDLE_BYTES as u32, kind: 0, bytes: [0; MAX_HANDLE_BYTES] };
    let mut mount: libc::c_int = 0;
    // SAFETY: `Handle` has the layout of `struct file_handle` with the room that `length` states,
    // and all three pointers outlive the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            dir.as_raw_fd(),
            name.as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    check(result as libc::c_int)?;
    Ok(handle.bytes.iter().copied().take(handle.length as usize).collect())
}

/// Starts writing a range to disk without waiting for it. A failure shows in the later sync.
pub fn start_write_back(file: &File, offset: u64, length: u64) {
    // SAFETY: the call takes only numbers and an open descriptor.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Waits for the file's writes that are under way, and reports any that failed.
pub fn finish_write_back(file: &File) -> io::Result<()> {
    // SAFETY: the call takes only numbers and an open descriptor.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WAIT_BEFORE) })?;
    Ok(())
}

/// Writes back every dirty page of the file, without flushing the drive's cache.
pub fn write_back(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes only numbers and an open descriptor.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) })?;
    Ok(())
}

/// Makes a range of `to` share its blocks with the same range of `from`. Only some file systems can.
pub fn clone_range(from: &File, to: &File, range: &Range<u64>) -> io::Result<()> {
    let request = libc::file_clone_range {
        src_fd: from.as_raw_fd().into(),
        src_offset: range.start,
        src_length: range.end - range.start,
        dest_offset: range.start,
    };
    // SAFETY: the structure is the request's, and the kernel only reads it.
    check(unsafe { libc::ioctl(to.as_raw_fd(), libc::FICLONERANGE, &raw const request) })?;
    Ok(())
}

/// Whether the file's file system can clone. The file must be open for writing, and is not changed.
pub fn can_clone(file: &File) -> bool {
    // No file reaches this far. A file system that can clone finds fault with the range, and any other with the request.
    const BEYOND: u64 = 1 << 62;
    clone_range(file, file, &(BEYOND..BEYOND + (1 << 20)))
        .is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
}

/// Duplicates a descriptor that the process was started with. Those that it opened itself are closed on exec.
pub fn duplicate_inherited(number: i32) -> io::Result<File> {
    // SAFETY: `fcntl` takes any number, and these commands touch no memory.
    let copy = unsafe {
        if libc::fcntl(number, libc::F_GETFD) == 0 { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) } else { -1 }
    };
    if copy < 0 {
        return Err(io::Error::other("that descriptor is not open"));
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(copy) })
}

/// The process's umask. Call it before any thread creates files.
pub fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.as_raw_mode()
}

/// Syncs a directory. File systems that have no such call, such as SMB before Linux 4.17 and some
/// on FUSE, make changes to names durable by themselves or not at all.
pub fn sync_dir(dir: impl AsFd) -> io::Result<()> {
    match rustix::fs::fsync(dir) {
        Err(Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        // A directory that we may write in but not read cannot be opened for syncing by itself.
        Err(Errno::BADF) => {
            rustix::fs::sync();
            Ok(())
        }
        other => Ok(other?),
    }
}

/// How many pages of a range are in the page cache. The call needs Linux 6.5, and may need write permission.
pub fn cached_pages(file: &File, offset: u64, length: u64) -> io::Result<u64> {
    const SYS_CACHESTAT: libc::c_long = 451;
    let range = [offset, length];
    let mut counts = [0u64; 5];
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
    let result = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    check(result as libc::c_int)?;
    let [cached, ..] = counts;
    Ok(cached)
}

fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the commands used here take an integer and touch no memory.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })
}

/// Takes a file lease for reading, which lasts until the file is closed. The call fails with `WouldBlock` if anyone
/// has the file open for writing.
pub fn take_read_lease(file: &File) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    // A broken file lease raises SIGIO, which would end the process. SIGURG is ignored by default.
    fcntl(file, F_SETSIG, libc::SIGURG)?;
    fcntl(file, libc::F_SETLEASE, libc::F_RDLCK)?;
    Ok(())
}

pub fn release_lease(file: &File) {
    let _ = fcntl(file, libc::F_SETLEASE, libc::F_UNLCK);
}

/// Whether the file lease still stands. It is broken once someone begins to open the file for writing.
pub fn holds_read_lease(file: &File) -> bool {
    fcntl(file, libc::F_GETLEASE, 0).is_ok_and(|lease| lease == libc::F_RDLCK)
}

/// Grows the table of descriptors while the process has one thread. With more, each doubling waits
/// for every core to pass through the scheduler, which can take tens of milliseconds.
pub fn reserve_descriptors() {
    let highest = raise_open_file_limit().min(1 << 15) - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest as i32);
}

/// Reads one of the numbers in a file under `/proc/sys`.
pub fn sysctl(name: &str, index: usize) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{name}")).ok()?.split_whitespace().nth(index)?.parse().ok()
}

/// Raises the limit on open files as far as allowed, and returns it.
pub fn raise_open_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The minutes since Sunday's midnight, in local time.
pub fn minute_of_week() -> u32 {
    // SAFETY: `time` takes a null pointer, all zeros are a valid `tm`, and `localtime_r` writes only to that `tm`.
    let local = unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut local);
        local
    };
    ((local.tm_wday * 24 + local.tm_hour) * 60 + local.tm_min) as u32
}
