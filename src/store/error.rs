//! An I/O error that says what was being done, and to which path. Touches nothing.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

use crate::wire::RelPath;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {doing} {path}: {cause}")]
pub struct Error {
    doing: &'static str,
    pub path: RelPath,
    cause: Arc<io::Error>,
    /// Whether the error counts as general whatever its cause.
    general: bool,
}

impl Error {
    pub fn new(doing: &'static str, path: &RelPath, cause: impl Into<io::Error>) -> Self {
        Self { doing, path: path.clone(), cause: Arc::new(cause.into()), general: false }
    }

    /// Makes the error [general](Self::is_general) whatever its cause.
    pub fn generalised(self) -> Self {
        Self { general: true, ..self }
    }

    fn is_one_of(&self, candidates: &[Errno]) -> bool {
        Errno::from_io_error(&self.cause).is_some_and(|errno| candidates.contains(&errno))
    }

    /// Whether nothing is at the path, or something on the way to it is not a directory.
    pub fn is_absence(&self) -> bool {
        self.is_one_of(&[Errno::NOENT, Errno::NOTDIR, Errno::LOOP])
    }

    /// Whether the path's own name, or a directory above it, does not exist. Narrower than [`Self::is_absence`].
    pub fn is_missing(&self) -> bool {
        self.is_one_of(&[Errno::NOENT])
    }

    pub fn is_io_error(&self) -> bool {
        self.is_one_of(&[Errno::IO])
    }

    pub fn is_out_of_space(&self) -> bool {
        self.is_one_of(&[Errno::NOSPC, Errno::DQUOT])
    }

    pub fn is_denial(&self) -> bool {
        self.is_one_of(&[Errno::ACCESS, Errno::PERM])
    }

    /// Whether someone holds a file lease. The kernel has asked for it back, and takes it within 45 s by default.
    pub fn is_leased(&self) -> bool {
        self.is_one_of(&[Errno::AGAIN])
    }

    /// Whether trying again may work without anyone changing the file, its name or its permissions.
    pub fn may_pass(&self) -> bool {
        const LASTING: [Errno; 13] = [
            Errno::INVAL,
            Errno::NAMETOOLONG,
            Errno::ILSEQ,
            Errno::FBIG,
            Errno::OPNOTSUPP,
            Errno::NOSYS,
            Errno::MLINK,
            Errno::ISDIR,
            Errno::XDEV,
            Errno::TOOBIG,
            Errno::RANGE,
            Errno::OVERFLOW,
            Errno::NOKEY,
        ];
        if self.general {
            return true;
        }
        match self.cause.raw_os_error() {
            Some(_) => !self.is_one_of(&LASTING) && !self.is_denial() && !self.is_absence(),
            None => self.cause.kind() == io::ErrorKind::ResourceBusy,
        }
    }

    /// Whether the fault is the disk's or the process's, so that the next file would fare no better.
    pub fn is_general(&self) -> bool {
        self.general
            || self.is_out_of_space()
            || self.is_one_of(&[Errno::IO, Errno::ROFS, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::STALE])
    }
}

/// Adds the action and the path to an I/O error.
pub trait Doing<T> {
    fn doing(self, what: &'static str, path: &RelPath) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: &'static str, path: &RelPath) -> Result<T> {
        self.map_err(|cause| Error::new(what, path, cause))
    }
}

/// Turns absence into `None`.
pub(super) fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_absence() => Ok(None),
        other => other.map(Some),
    }
}
