//! The bytes so far of a file that is not finished, as an origin. Reads the file.

use std::fs::File;
use std::sync::Arc;

use crate::engine::origin::{Origin, ReadableFile, Renewal, Sharing, Spoil};
use crate::wire::control::{Action, Ahead};

/// The bytes of an [`Action::Ahead`]. Nothing checks them here, because the file's offer does.
pub struct AheadOrigin {
    file: ReadableFile,
    version: u64,
}

impl AheadOrigin {
    pub fn new(file: Arc<File>, version: u64) -> Self {
        Self { file: ReadableFile::new(file), version }
    }
}

impl Origin for AheadOrigin {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        self.file.read(offset, bytes)
    }

    fn file(&self) -> Option<(&ReadableFile, u64)> {
        Some((&self.file, 0))
    }

    fn sharing(&self) -> Sharing<'_> {
        // The finished file has the version itself as its key. Its pieces are checked, and these are not.
        if self.version == 0 { Sharing::Never } else { Sharing::Recent(!self.version) }
    }

    /// The file was cut short, so nothing goes ahead.
    fn renew(&self, _: &Action) -> Result<Renewal, Spoil> {
        Ok(Renewal { action: Action::Ahead(Ahead { range: 0..0, size: 0, version: 0 }), origin: None })
    }
}
