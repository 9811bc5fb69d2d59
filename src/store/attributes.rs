//! Reads and sets owners, modes, ACLs, extended attributes and mtimes. Touches the disk.
//!
//! A copy never grants access that its source does not, unless the destination's directory asks for
//! that with its setgid bit or a default ACL. What a destination refuses costs access, not the file.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::acl::Acl;
use super::dir::{Dir, stat_of};
use crate::wire::{Attributes, Kind, Meta, Outline, Stat, Xattrs, fingerprint};

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// Only this namespace is copied. The others hold capabilities, security labels and the like, which grant privileges.
const USER_PREFIX: &[u8] = b"user.";
/// Linux's limit on one value, and on the list of names.
const MOST_VALUE_BYTES: usize = 64 << 10;
/// The `user.` attributes of one file beyond this many bytes stay behind.
const MOST_USER_BYTES: usize = 128 << 10;
const SETGID: u32 = 0o2000;
const STICKY: u32 = 0o1000;

/// Something that a destination would not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    Owner,
    Group,
    Acl,
    Xattrs,
    Mode,
    Mtime,
}

impl std::fmt::Display for Shortfall {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Owner => "its owner cannot be set, so it belongs to the user that pts writes as",
            Self::Group => "its group cannot be set, so its mode is narrowed to give nobody more access",
            Self::Acl => "its ACL cannot be set, so its mode is narrowed to give nobody more access",
            Self::Xattrs => "its extended attributes cannot be set",
            Self::Mode => "its mode cannot be set, so it has the one that the destination gives it",
            Self::Mtime => "its mtime cannot be set",
        })
    }
}

pub type Shortfalls = BTreeSet<Shortfall>;

/// Whether a call made its change. The result is false if the file system or our rights rule it out.
fn was_allowed(result: rustix::io::Result<()>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(Errno::PERM | Errno::ACCESS | Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(false),
        Err(Errno::TOOBIG | Errno::RANGE) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Runs a call that fills a buffer with a list or a value. `None` if there is no such thing.
fn fetch(call: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<Option<Vec<u8>>> {
    let mut small = [0; 512];
    let fetched = match call(&mut small) {
        Err(Errno::RANGE) => {
            let mut large = vec![0; MOST_VALUE_BYTES];
            call(&mut large).map(|length| large[..length].to_vec())
        }
        length => length.map(|length| small[..length].to_vec()),
    };
    match fetched {
        Err(Errno::NODATA | Errno::OPNOTSUPP | Errno::NOSYS) => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn warn_of_excess() {
    static WARNING: std::sync::Once = std::sync::Once::new();
    WARNING.call_once(|| tracing::warn!("a file has too many extended attributes, and some stay behind"));
}

fn collect_xattrs(
    list: impl Fn(&mut [u8]) -> rustix::io::Result<usize>,
    get: impl Fn(&[u8], &mut [u8]) -> rustix::io::Result<usize>,
) -> io::Result<Xattrs> {
    let names = match fetch(list) {
        // Linux cannot list so many, but the ACLs can be asked for by name.
        Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
            warn_of_excess();
            [ACCESS_ACL, DEFAULT_ACL].join(&0)
        }
        names => names?.unwrap_or_default(),
    };
    let mut xattrs = Xattrs::new();
    let mut user_bytes = 0;
    for name in names.split(|&byte| byte == 0) {
        let is_user_xattr = name.starts_with(USER_PREFIX);
        if !is_user_xattr && name != ACCESS_ACL && name != DEFAULT_ACL {
            continue;
        }
        let value = match fetch(|buffer| get(name, buffer)) {
            // Reading a `user.` attribute takes permission to read the file. Reading an ACL does not.
            Err(error) if is_user_xattr && error.kind() == io::ErrorKind::PermissionDenied => None,
            value => value?,
        };
        let Some(value) = value else { continue };
        if is_user_xattr {
            user_bytes += name.len() + value.len();
            if user_bytes > MOST_USER_BYTES {
                warn_of_excess();
                continue;
            }
        }
        xattrs.insert(name.into(), value);
    }
    Ok(xattrs)
}

/// The ACLs and `user.` attributes of an open file.
pub fn read_xattrs(fd: impl AsFd) -> io::Result<Xattrs> {
    collect_xattrs(|buffer| fs::flistxattr(&fd, buffer), |name, buffer| fs::fgetxattr(&fd, name, buffer))
}

/// The ACLs and `user.` attributes of a directory, which need not be readable.
pub fn read_dir_xattrs(dir: &Dir) -> io::Result<Xattrs> {
    let path = dir.proc_path();
    collect_xattrs(|buffer| fs::listxattr(&path, buffer), |name, buffer| fs::getxattr(&path, name, buffer))
}

pub fn has_default_acl(xattrs: &Xattrs) -> bool {
    xattrs.contains_key(DEFAULT_ACL)
}

/// What a directory of the destination hands down to the entries that land in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inheritance {
    /// The group of a setgid directory.
    pub group: Option<u32>,
    access_acl: Option<Acl>,
    default_acl: Option<Vec<u8>>,
}

impl Inheritance {
    pub fn of(dir: &Dir) -> io::Result<Self> {
        let meta = stat_of(dir)?.meta;
        let default_acl = fetch(|buffer| fs::getxattr(dir.proc_path(), DEFAULT_ACL, buffer))?;
        Ok(Self {
            group: (meta.mode & SETGID != 0).then_some(meta.gid),
            access_acl: default_acl.as_deref().and_then(Acl::parse),
            default_acl,
        })
    }

    /// The inheritance for `dir` itself, a child of this directory, under which its own set-up for sharing stays.
    ///
    /// The ACLs of `dir` may instead be an earlier copy's, and revoked at the source since. So they stay only if
    /// `dir` `is_empty`, or has a setgid bit of its own, which no copy gives.
    pub fn keeping_setup_of(self, dir: &Dir, is_empty: impl FnOnce() -> bool) -> io::Result<Self> {
        let own = Self::of(dir)?;
        let group = own.group.or(self.group);
        let has_own_acl = own.default_acl.is_some() && own.default_acl != self.default_acl;
        let keeps_own_acl = has_own_acl && (group != self.group || is_empty());
        if !keeps_own_acl {
            return Ok(Self { group, ..self });
        }
        let access_acl = read_dir_xattrs(dir)?.get(ACCESS_ACL).and_then(|bytes| Acl::parse(bytes));
        Ok(Self { group, access_acl, default_acl: own.default_acl })
    }

    /// Drops the inherited ACL, unless `other` hands down the same one.
    pub fn keep_acl_only_from(&mut self, other: &Self) {
        if self.default_acl != other.default_acl {
            *self = Self { group: self.group, ..Self::default() };
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn has_acl(&self) -> bool {
        self.default_acl.is_some()
    }
}

/// Who may do what with the source.
fn access_of(attributes: &Attributes) -> Acl {
    let mode = attributes.meta.mode;
    match attributes.xattrs.get(ACCESS_ACL).map(|bytes| Acl::parse(bytes)) {
        None => Acl::from_mode(mode),
        Some(Some(acl)) => acl.with_mode(mode),
        // Without a readable ACL, nothing is known but the owner's rights.
        Some(None) => Acl::from_mode(mode & 0o700),
    }
}

/// A mode for creating the file that is safe whatever its group, even if it cannot be changed later.
pub fn creation_mode(attributes: &Attributes) -> u32 {
    access_of(attributes).for_another_group().flattened().mode() | 0o600
}

fn to_timestamps(meta: &Meta) -> Timestamps {
    let last_modification = Timespec { tv_sec: meta.mtime.seconds, tv_nsec: meta.mtime.nanos.min(999_999_999).into() };
    // Many FUSE file systems ignore an mtime that comes without an atime.
    Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }, last_modification }
}

/// Returns whether the change was allowed.
pub(super) fn set_mtime(fd: impl AsFd, meta: &Meta) -> io::Result<bool> {
    was_allowed(fs::futimens(fd, &to_timestamps(meta)))
}

/// Tries for the source's owner, as root only, and for its group. Returns whether either was changed.
fn set_ids(
    chown: impl Fn(Option<Uid>, Option<Gid>) -> rustix::io::Result<()>,
    now: &Meta,
    wanted: &Meta,
    inherited: &Inheritance,
) -> io::Result<bool> {
    let mut has_changed = false;
    if now.uid != wanted.uid && wanted.uid != u32::MAX && geteuid().is_root() {
        has_changed |= was_allowed(chown(Some(Uid::from_raw(wanted.uid)), None))?;
    }
    // A file that merely has its writer's group yields to a setgid directory, as it would under cp.
    let yields = inherited.group.is_some() && wanted.gid == getegid().as_raw();
    let own_group = if yields { None } else { Some(wanted.gid) };
    for gid in own_group.into_iter().chain(inherited.group).filter(|&gid| gid != u32::MAX) {
        if gid == now.gid {
            break;
        }
        if was_allowed(chown(None, Some(Gid::from_raw(gid))))? {
            return Ok(true);
        }
    }
    Ok(has_changed)
}

/// One file or directory whose attributes are being set.
struct Setter<'a> {
    fd: BorrowedFd<'a>,
    /// The stat, as of the last change of owner or group.
    stat: Stat,
    /// The extended attributes that the entry had at first.
    present: Xattrs,
    wanted: &'a Attributes,
    inherited: &'a Inheritance,
    shortfalls: Shortfalls,
}

impl Setter<'_> {
    /// Sets or removes one attribute. Returns whether it is now as wanted.
    fn set_xattr(&self, name: &[u8], value: Option<&Vec<u8>>) -> io::Result<bool> {
        match value {
            _ if self.present.get(name) == value => Ok(true),
            None => was_allowed(fs::fremovexattr(self.fd, name)),
            Some(value) => match fs::fsetxattr(self.fd, name, value, XattrFlags::empty()) {
                // ext4 has one block for a file's attributes, however empty the disk is.
                Err(Errno::NOSPC) if fs::fstatvfs(self.fd)?.f_bavail > 64 => Ok(false),
                result => was_allowed(result),
            },
        }
    }

    fn is_dir(&self) -> bool {
        self.stat.kind == Kind::Dir
    }

    /// A file loses the attributes that its source lacks. A directory keeps them.
    fn set_user_xattrs(&mut self) -> io::Result<()> {
        let wanted = &self.wanted.xattrs;
        let differs = |name: &&Vec<u8>| name.starts_with(USER_PREFIX) && wanted.get(*name) != self.present.get(*name);
        let mut names: BTreeSet<_> = wanted.keys().filter(differs).cloned().collect();
        if !self.is_dir() {
            names.extend(self.present.keys().filter(differs).cloned());
        }
        // Changing these attributes takes write permission.
        let mode = self.stat.meta.mode;
        if !names.is_empty() && mode & 0o200 == 0 {
            was_allowed(fs::fchmod(self.fd, Mode::from_raw_mode(mode | 0o200)))?;
        }
        for name in names {
            if !self.set_xattr(&name, wanted.get(&name))? {
                self.shortfalls.insert(Shortfall::Xattrs);
            }
        }
        Ok(())
    }

    fn set_owner_and_group(&mut self) -> io::Result<()> {
        let fd = self.fd;
        // Some file systems report success and change nothing, so the result is read back.
        if set_ids(|uid, gid| fs::fchown(fd, uid, gid), &self.stat.meta, &self.wanted.meta, self.inherited)? {
            self.stat = stat_of(fd)?;
        }
        if self.stat.meta.uid != self.wanted.meta.uid && geteuid().is_root() {
            self.shortfalls.insert(Shortfall::Owner);
        }
        Ok(())
    }

    /// A source that lies under a default ACL has inherited already, so the destination's is not added.
    fn may_inherit(&self) -> bool {
        !self.wanted.under_default_acl
    }

    /// The source's ACL, or the inherited one if the source has none. Either is narrowed if the group is not right.
    fn choose_access(&mut self) -> Acl {
        let mut access = access_of(self.wanted);
        if let Some(inherited_acl) = &self.inherited.access_acl
            && self.may_inherit()
            && access.encode().is_none()
        {
            access = inherited_acl.clone().inherited_with_mode(self.wanted.meta.mode);
        }
        let gid = self.stat.meta.gid;
        if gid == self.wanted.meta.gid || self.inherited.group == Some(gid) {
            return access;
        }
        let narrowed = access.clone().for_another_group();
        if narrowed != access {
            self.shortfalls.insert(Shortfall::Group);
        }
        narrowed
    }

    /// Returns the permission bits that go with what could be set.
    fn set_access_acl(&mut self) -> io::Result<u32> {
        let acl = self.choose_access();
        if self.set_xattr(ACCESS_ACL, acl.encode().as_ref())? {
            return Ok(acl.mode());
        }
        self.shortfalls.insert(Shortfall::Acl);
        Ok(acl.flattened().mode())
    }

    fn set_default_acl(&mut self) -> io::Result<()> {
        let inherited = if self.may_inherit() { self.inherited.default_acl.as_ref() } else { None };
        if !self.set_xattr(DEFAULT_ACL, self.wanted.xattrs.get(DEFAULT_ACL).or(inherited))? {
            self.shortfalls.insert(Shortfall::Acl);
        }
        Ok(())
    }

    /// The sticky bit is the source's, and a directory keeps its own setgid bit.
    fn set_mode(&mut self, permissions: u32) -> io::Result<()> {
        let setgid = if self.is_dir() { self.stat.meta.mode & SETGID } else { 0 };
        let mode = permissions | self.wanted.meta.mode & STICKY | setgid;
        // Setting extended attributes can change the mode. Without any, the earlier stat is good and saves a call.
        let may_have_changed = !self.present.is_empty() || !self.wanted.xattrs.is_empty() || self.inherited.has_acl();
        if (mode != self.stat.meta.mode || may_have_changed) && stat_of(self.fd)?.meta.mode != mode {
            was_allowed(fs::fchmod(self.fd, Mode::from_raw_mode(mode)))?;
            if stat_of(self.fd)?.meta.permissions() != mode & !SETGID {
                self.shortfalls.insert(Shortfall::Mode);
            }
        }
        Ok(())
    }
}

/// Gives an open file or directory these attributes, as far as the destination allows.
pub fn apply(fd: impl AsFd, attributes: &Attributes, inherited: &Inheritance) -> io::Result<Shortfalls> {
    let fd = fd.as_fd();
    let stat = stat_of(fd)?;
    let present = read_xattrs(fd)?;
    let mut setter = Setter { fd, stat, present, wanted: attributes, inherited, shortfalls: Shortfalls::new() };
    setter.set_user_xattrs()?;
    setter.set_owner_and_group()?;
    let permissions = setter.set_access_acl()?;
    if setter.is_dir() {
        setter.set_default_acl()?;
    }
    setter.set_mode(permissions)?;
    // Setting the same mtime again would move the ctime.
    if stat.meta.mtime != attributes.meta.mtime && !set_mtime(fd, &attributes.meta)? {
        setter.shortfalls.insert(Shortfall::Mtime);
    }
    Ok(setter.shortfalls)
}

/// Works like `apply`, for the link `name` in `dir`. A link has no mode, so a refusal costs no access.
pub(super) fn apply_to_link(dir: &Dir, name: &[u8], now: &Meta, wanted: &Meta) -> io::Result<()> {
    let chown = |uid, gid| fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW);
    set_ids(chown, now, wanted, &Inheritance::default())?;
    was_allowed(fs::utimensat(dir, name, &to_timestamps(wanted), AtFlags::SYMLINK_NOFOLLOW))?;
    Ok(())
}

/// Gives a directory the setgid bit, which `apply` then leaves it.
pub fn make_setgid(dir: &Dir) -> io::Result<()> {
    was_allowed(fs::chmod(dir.proc_path(), Mode::from_raw_mode(stat_of(dir)?.meta.mode | SETGID))).map(drop)
}

/// Whether a directory keeps anyone from listing or entering it.
pub fn is_private(attributes: &Attributes) -> bool {
    access_of(attributes).flattened().mode() & 0o055 != 0o055
}

/// Tries to give `dir` this group, and returns whether it now has it.
fn take_group(dir: &Dir, gid: u32) -> io::Result<bool> {
    was_allowed(fs::fchown(dir, None, Some(Gid::from_raw_unchecked(gid))))?;
    Ok(stat_of(dir)?.meta.gid == gid)
}

/// Closes `dir`, which is someone's own, to all whom the source directory keeps out. Nothing is
/// opened up. Returns whether that was allowed.
pub fn restrict(dir: &Dir, source: &Attributes) -> io::Result<bool> {
    let now = stat_of(dir)?.meta;
    let access = access_of(source).flattened();
    let for_strangers = access.clone().for_another_group().mode();
    // Who may write is the destination's affair, for all who may enter.
    let with_writing = |mode: u32| mode | (mode & 0o011) << 1;
    // The members of another group are among the others here, and keep no more than they had as such.
    let as_others = (now.mode & 0o007) << 3;
    let allowed = if now.gid == source.meta.gid || now.mode & SETGID != 0 {
        with_writing(access.mode())
    } else if access.mode() & !for_strangers & as_others != 0 && take_group(dir, source.meta.gid)? {
        with_writing(access.mode()) & (as_others | 0o007)
    } else {
        with_writing(for_strangers)
    };
    let mode = now.mode & (0o7700 | allowed);
    Ok(mode == now.mode || was_allowed(fs::fchmod(dir, Mode::from_raw_mode(mode)))?)
}

/// How a copy differs from its source, beyond what `apply` does on purpose.
pub fn difference(source: &Attributes, copy: &Outline) -> Option<&'static str> {
    let exact = access_of(source);
    let mut faithful = vec![exact.clone()];
    if copy.meta.gid != source.meta.gid {
        faithful.push(exact.clone().for_another_group());
    }
    let is_copy_of = |acl: &Acl| acl.mode() == copy.meta.mode & 0o777 && fingerprint(&acl.encode()) == copy.access_acl;
    let is_faithful = faithful.iter().any(|acl| is_copy_of(acl) || is_copy_of(&acl.clone().flattened()));
    let may_inherit = copy.under_default_acl && !source.under_default_acl && exact.encode().is_none();
    let is_inherited = may_inherit && copy.meta.mode & !source.meta.mode & 0o777 == 0;
    let expected = outline(source);
    if !(is_faithful || is_inherited) || (source.meta.mode ^ copy.meta.mode) & STICKY != 0 {
        Some("the permissions differ")
    } else if has_default_acl(&source.xattrs) && expected.default_acl != copy.default_acl {
        Some("the default ACL differs")
    } else if expected.user_xattrs != copy.user_xattrs && source.xattrs.keys().any(|name| name.starts_with(USER_PREFIX))
    {
        Some("the extended attributes differ")
    } else {
        (source.meta.mtime != copy.meta.mtime).then_some("the mtime differs")
    }
}

/// Whether an open file, which looks like `stat`, has these attributes already as far as `apply` would give them.
pub fn has_already(fd: impl AsFd, stat: &Stat, wanted: &Attributes, inherited: &Inheritance) -> io::Result<bool> {
    let present = Attributes { meta: stat.meta, xattrs: read_xattrs(fd)?, under_default_acl: inherited.has_acl() };
    let has_owner = stat.meta.uid == wanted.meta.uid;
    let has_group = stat.meta.gid == wanted.meta.gid || inherited.group == Some(stat.meta.gid);
    let has_stray = |name: &Vec<u8>| name.starts_with(USER_PREFIX) && !wanted.xattrs.contains_key(name);
    Ok(((has_owner && has_group) || !geteuid().is_root())
        && !present.xattrs.keys().any(has_stray)
        && difference(wanted, &outline(&present)).is_none())
}

/// What [`difference`] needs to know of a copy, with hashes in place of its extended attributes.
pub fn outline(attributes: &Attributes) -> Outline {
    let user_xattrs: Vec<_> = attributes.xattrs.iter().filter(|(name, _)| name.starts_with(USER_PREFIX)).collect();
    Outline {
        meta: attributes.meta,
        under_default_acl: attributes.under_default_acl,
        access_acl: fingerprint(&attributes.xattrs.get(ACCESS_ACL)),
        default_acl: fingerprint(&attributes.xattrs.get(DEFAULT_ACL)),
        user_xattrs: fingerprint(&user_xattrs),
    }
}
