//! The bytes that are to be added to the end of a file, wherever they wait. Reads and writes the disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::destination::Destination;
use super::state::FileAttempt;
use crate::store::{Result, content};

pub enum Tail<'a> {
    /// The bytes lie at their final offsets.
    Staged(&'a File),
    Brief {
        from: u64,
        bytes: Vec<u8>,
    },
}

impl<'a> Tail<'a> {
    /// `size` is where the tail ends.
    pub fn of(incoming: &'a FileAttempt, destination: &Destination, size: u64) -> Result<Self> {
        Ok(match incoming.brief_bytes() {
            Some(bytes) => Self::Brief { from: size - bytes.len() as u64, bytes: bytes.clone() },
            None => Self::Staged(&incoming.stage(destination)?.file),
        })
    }

    /// `range` must lie in the tail.
    pub fn copy_to(&self, file: &File, range: Range<u64>) -> io::Result<()> {
        match self {
            Self::Staged(staged) => content::copy(staged, file, range),
            Self::Brief { from, bytes } => file.write_all_at(part_of(bytes, *from, &range), range.start),
        }
    }

    /// Whether `file` has this part of a tail that ends at `size`.
    pub fn is_in(&self, file: &File, range: Range<u64>, size: u64) -> io::Result<bool> {
        match self {
            Self::Staged(staged) => staged.set_len(size).and_then(|()| content::equal(file, staged, Some(range))),
            Self::Brief { from, bytes } => {
                let ours = part_of(bytes, *from, &range);
                let mut theirs = vec![0; ours.len()];
                content::read_into(file, range.start, &mut theirs).map(|()| theirs == ours)
            }
        }
    }
}

fn part_of<'b>(bytes: &'b [u8], from: u64, range: &Range<u64>) -> &'b [u8] {
    &bytes[(range.start - from) as usize..(range.end - from) as usize]
}
