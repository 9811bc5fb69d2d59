//! What the two ends of a one-shot copy say besides operations. Touches nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::options::Options;
use crate::wire::control::{Action, Op};
use crate::wire::hello::{Greeter, Token};
use crate::wire::request::request;
use crate::wire::{Attributes, Hash, RelPath, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Copy,
    /// Only compare. The source then sends [`Propose`] requests, and no streams are opened.
    DryRun,
    /// Write and sync as usual, in a directory that is then removed.
    Discard,
}

/// Opens a copy in which the caller sends. Paths are as the user typed them, trailing slash included.
///
/// The caller may offer operations before the reply. The sink puts each where its [`Landing`] says.
#[derive(Serialize, Deserialize)]
pub struct Push {
    /// The caller chooses the token, so that it can dial its streams at the same time.
    pub session: Token,
    pub destination: Vec<u8>,
    pub single_file: bool,
    pub options: Options,
    pub purpose: Purpose,
}
request!(Greeter: Push => Landing);

/// Opens a copy in which the caller receives. The source begins right after its reply.
///
/// The reply is `None` only to a restore of a path that does not exist.
#[derive(Serialize, Deserialize)]
pub struct Pull {
    pub session: Token,
    pub sources: Vec<Vec<u8>>,
    /// So many messages with paths of `--files-from` follow this hello.
    pub list_pages: u32,
    pub options: Options,
    pub shows_progress: bool,
    pub dry_run: bool,
    /// Where a single file would land. Anything else lands in the top of the sink's tree.
    pub file_landing: Landing,
    /// Set for `pts restore`, which has one source.
    pub restore: Option<Moment>,
}
request!(Greeter: Pull => Option<Pulled>);

/// Opens a copy in which the caller sends a pipe's bytes as blocks, and then asks [`EndPipe`].
#[derive(Serialize, Deserialize)]
pub struct PushPipe {
    pub session: Token,
    pub destination: Vec<u8>,
    /// For a file that replaces none.
    pub mode: u32,
    pub options: Options,
}
request!(Greeter: PushPipe => ());

/// The pipe has ended after so many bytes. The reply comes when the file has its name for good.
#[derive(Serialize, Deserialize)]
pub struct EndPipe(pub u64);
request!(CopyService: EndPipe => ());

/// Opens a copy in which the caller receives one file as blocks. The reply is the file's size.
#[derive(Serialize, Deserialize)]
pub struct PullPipe {
    pub session: Token,
    pub source: Vec<u8>,
    pub options: Options,
}
request!(Greeter: PullPipe => u64);

/// The time as of which something is restored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Moment {
    Now,
    /// On the clock of the node that is asked.
    Ago(Duration),
    At(Timestamp),
}

#[derive(Serialize, Deserialize)]
pub struct Pulled {
    pub single_file: bool,
}

/// Where the sink wants the files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Landing {
    pub path: RelPath,
    /// Whether the sources go into `path`, or the single file becomes it.
    pub is_dir: bool,
    /// Whether `path`, as a directory, is free to take the attributes of a source.
    pub takes_attributes: bool,
    pub window: u32,
    /// An earlier copy has left matches there, so [`AreMatched`] is worth asking.
    pub has_matches: bool,
}

impl Landing {
    /// Into the directory at `path`.
    pub fn within(path: RelPath, window: u32) -> Self {
        Self { path, is_dir: true, takes_attributes: true, window, has_matches: false }
    }

    /// Corrects an operation that was listed before the source knew this landing. Any other stays as it is.
    pub fn place(&self, op: &mut Op, single_file: bool) {
        if single_file {
            let name = if self.is_dir { op.path.name() } else { b"" };
            if let Ok(path) = self.path.join(name) {
                op.path = path;
            }
        } else if matches!(op.action, Action::Dir(_)) && op.path == self.path && !self.takes_attributes {
            *op = Op::new(RelPath::ROOT, 0, Action::Nothing);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub path: String,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub files_sent: u64,
    pub files_unchanged: u64,
    pub files_deleted: u64,
    pub raw_bytes: u64,
    pub wire_bytes: u64,
}

/// What a whole walk offered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Walked {
    pub operations: u64,
    pub files: u64,
    /// Files that were not offered, because the sink remembers them as equal.
    pub matched_files: u64,
}

/// The source's account of the copy, for whichever end has the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// Bytes that the sink has acknowledged, of all that have been counted.
    Progress {
        done: u64,
        total: u64,
        tally: Tally,
    },
    Failure(Failure),
    Warning(String),
    /// The attributes for the top of the sink's tree, which no operation may name. It comes before any
    /// file. `source` tells the directory that they are from apart from others.
    Top {
        attributes: Attributes,
        source: u64,
    },
    /// The walk is over and met no fault. If none of its operations fails, the sink need not wait for `Done`.
    Walked(Walked),
    Done(Tally),
    /// In a dry run.
    WouldSend {
        path: RelPath,
        is_new: bool,
    },
    Sent(RelPath),
    /// In a dry run, the entry only would be.
    Deleted(RelPath),
    Mirror(MirrorNote),
}

/// What a sink needs for `--delete`. Paths are those of its tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MirrorNote {
    /// One for each path that the source has.
    PathHashes(Vec<[u8; 8]>),
    /// A directory that is to have nothing but what the source has.
    Top(RelPath),
    /// A directory that may be empty at the source by mistake.
    Suspect { dir: RelPath, why: String },
}

/// The service of the sink's end of a copy.
pub enum CopyService {}

/// Files of one directory at the sink: each one's name, and the version of its source.
#[derive(Serialize, Deserialize)]
pub struct DirVersions {
    pub dir: RelPath,
    pub files: Vec<(ByteBuf, [u8; 8])>,
}

/// Whether each of these files is remembered as equal to that version, and has not changed since.
#[derive(Serialize, Deserialize)]
pub struct AreMatched(pub Vec<DirVersions>);
request!(CopyService: AreMatched => Vec<bool>);

/// All operations are done, so do what is left. It is asked again until the reply is the last. A dry run asks it too.
#[derive(Serialize, Deserialize)]
pub struct Conclude {
    /// Nothing has failed at either end.
    pub is_clean: bool,
}
request!(CopyService: Conclude => Concluded);

#[derive(Serialize, Deserialize)]
pub struct Concluded {
    pub notes: Vec<Note>,
    pub files_deleted: u64,
    pub is_last: bool,
}

/// In a dry run: compare these operations with what is there. The reply has an entry for each.
#[derive(Serialize, Deserialize)]
pub struct Propose {
    /// What the source has concluded since its last request.
    pub notes: Vec<Note>,
    pub ops: Vec<Op>,
}
request!(CopyService: Propose => Vec<Verdict>);

#[derive(Debug, Serialize, Deserialize)]
pub enum Verdict {
    New,
    Differs,
    Same,
    /// The sizes agree, and the sink's bytes have this digest.
    Compare(Hash),
    Refused(String),
}
