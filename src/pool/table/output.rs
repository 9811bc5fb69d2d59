//! Where a get puts bytes that come in order: a pipe, or a file that appears when it is whole. Everything here blocks.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::paths::refuse_streams;
use crate::io::sys;
use crate::store::pipes::{Flow, Pipe, cannot_write_output, names_a_pipe};
use crate::store::{Tree, make_dirs, parent_and_name, real_path};
use crate::wire::OWN_NAME_PREFIX;

pub enum Output {
    Pipe(Pipe),
    File { unfinished: NamedTempFile, place: PathBuf, written_bytes: u64 },
}

impl Output {
    /// A file has the table's owner and group only by chance, so it gets no more than the umask and `mode` both allow.
    pub fn open(destination: &Path, mode: u32) -> Result<Self> {
        if names_a_pipe(destination, Flow::Out) {
            return Ok(Self::Pipe(Pipe::open(destination, Flow::Out)?));
        }
        refuse_streams(destination)?;
        let is_dir = destination.is_dir() || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!is_dir, "it is a directory; name the file to write");
        let place = real_path(destination)?;
        let (parent, _) = parent_and_name(&place)?;
        make_dirs(parent)?;
        let for_others = mode & mode >> 3 & 0o006;
        let permissions = PermissionsExt::from_mode(0o600 | for_others << 3 | for_others);
        let unfinished =
            tempfile::Builder::new().prefix(OWN_NAME_PREFIX).permissions(permissions).tempfile_in(parent)?;
        Ok(Self::File { unfinished, place, written_bytes: 0 })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Pipe(pipe) => (&*pipe).write_all(bytes).map_err(cannot_write_output),
            Self::File { unfinished, written_bytes, .. } => {
                unfinished.write_all(bytes).map_err(cannot_write_output)?;
                sys::start_write_back(unfinished.as_file(), *written_bytes, bytes.len() as u64);
                *written_bytes += bytes.len() as u64;
                Ok(())
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        let Self::File { unfinished, place, .. } = self else { return Ok(()) };
        unfinished.as_file().sync_all()?;
        unfinished.persist(&place)?;
        Ok(sys::sync_dir(Tree::open_for_writing(parent_and_name(&place)?.0)?.root())?)
    }
}
