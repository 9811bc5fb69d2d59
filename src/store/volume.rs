//! Tells which mount a file is on, and what its kind of file system can be relied on for. Only asks the kernel.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::io::Errno;

/// A mounted file system. A rename works only within one mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mount {
    pub device: u64,
    /// The id tells two bind mounts of one device apart. It is 0 before Linux 5.8.
    id: u64,
}

impl Mount {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        match fs::statx(&fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID) {
            Ok(found) => {
                Ok(Self { device: fs::makedev(found.stx_dev_major, found.stx_dev_minor), id: found.stx_mnt_id })
            }
            Err(Errno::NOSYS) => Ok(Self { device: fs::fstat(fd)?.st_dev, id: 0 }),
            Err(error) => Err(error.into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// ext4, XFS, Btrfs, F2FS, ZFS or bcachefs.
    Disk,
    /// tmpfs or ramfs.
    Memory,
    Overlay,
    /// Other hosts or programs may change the files without this kernel's knowledge.
    Remote,
    Other,
}

impl FileSystem {
    pub fn of(fd: impl AsFd) -> Self {
        match fs::fstatfs(fd).map_or(0, |found| found.f_type as u32) {
            0xef53 | 0x5846_5342 | 0x9123_683e | 0xf2f5_2010 | 0x2fc1_2fc1 | 0xca45_1a4e => Self::Disk,
            0x0102_1994 | 0x8584_58f6 => Self::Memory,
            0x794c_7630 => Self::Overlay,
            // NFS, SMB (three numbers) and FUSE.
            0x6969 | 0x517b | 0xff53_4d42 | 0xfe53_4d42 | 0x6573_5546 => Self::Remote,
            // Ceph, GPFS, Lustre, GFS2, OCFS2 and 9p.
            0x00c3_6400 | 0x4750_4653 | 0x0bd0_0bd0 | 0x0116_1970 | 0x7461_636f | 0x0102_1997 => Self::Remote,
            _ => Self::Other,
        }
    }

    /// Whether every change to a file moves its ctime, which nothing can set, and inode numbers last.
    pub fn has_faithful_ctime(self) -> bool {
        matches!(self, Self::Disk | Self::Overlay)
    }

    /// Whether `syncfs` does as much as an `fsync` of every file. FUSE and SMB only hand the data to
    /// their server, and do not ask it to sync.
    pub fn honours_syncfs(self) -> bool {
        matches!(self, Self::Disk | Self::Memory | Self::Overlay)
    }
}
