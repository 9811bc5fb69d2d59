//! An I/O error that says what was being done, and to which path.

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
    general: bool,
}

impl Error {
    pub fn new(doing: &'static str, path: &RelPath, cause: impl Into<io::Error>) -> Self {
        Self { doing, path: path.clone(), cause: Arc::new(cause.into()), general: false }
    }

    /// Makes it [general](Self::is_general) whatever its cause.
    pub fn generalised(self) -> Self {
        Self { general: true, ..self }
    }

    fn is(&self, candidates: &[Errno]) -> bool {
        Errno::from_io_error(&self.cause).is_some_and(|errno| candidates.contains(&errno))
    }

    /// Nothing is at the path, or something on the way to it is not a directory.
    pub fn is_absence(&self) -> bool {
        self.is(&[Errno::NOENT, Errno::NOTDIR, Errno::LOOP])
    }

    pub fn is_io_error(&self) -> bool {
        self.is(&[Errno::IO])
    }

    pub fn is_out_of_space(&self) -> bool {
        self.is(&[Errno::NOSPC, Errno::DQUOT])
    }

    /// The fault is the disk's or the process's, so the next file would fare no better.
    pub fn is_general(&self) -> bool {
        self.general
            || self.is_out_of_space()
            || self.is(&[Errno::IO, Errno::ROFS, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::STALE])
    }
}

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
