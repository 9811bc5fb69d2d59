//! What a subordinate keeps of the states that its replica has left behind. Touches the disk and the clock.
//!
//! Before each change the replica writes a *step*, which says how to undo it. A step holds only the bytes that the
//! change displaces, and names where the file's next version has the rest. So a past file is put together from the
//! steps since then, and from the live file.
//!
//! | File | Job |
//! |---|---|
//! | `step` | A step, as it is stored |
//! | `period` | The directories that hold the steps, each for a stretch of time |
//! | `keeper`, `saving` | Write steps, and remove old periods |
//! | `names`, `chain` | Follow the renames and the rewrites since a moment |
//! | `past`, `past_file` | A tree and a file as they stood at that moment |
//! | `versions` | What `pts history` lists |

mod chain;
mod keeper;
mod names;
mod past;
mod past_file;
mod period;
mod saving;
mod step;
mod versions;

pub use keeper::History;
pub use past::{Past, PastEntry};
pub use past_file::PastFile;
pub use saving::{Displaced, LEAST_LINKED_BYTES, SharedRanges, Successor};
pub use step::Mover;
pub use versions::{ListedVersion, history_start, kept_files, list_versions};
