//! The encoding of everything that the pool keeps on a disk or in the catalogue. Nothing here does I/O.
//!
//! Messages may carry these types, but nothing here uses a type of the wire's, so a change of protocol cannot change
//! what is stored.
//!
//! The order of fields and variants is the format, and a type that was released never changes. To
//! change one, keep it under another name, make it the [`Stored::Previous`] of the new one, and
//! write the `From` between them.

pub mod catalogue;
pub mod listing;
pub mod segment;
pub mod settings;
pub mod table_name;
pub mod worker;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// A value of format 2 or later starts with this prefix, and then its format. A value of format 1 has neither.
const FORMAT_PREFIX: &[u8] = b"\xffpts\0fmt";

/// A checksum is XXH3-128, with the least significant byte first.
pub type Checksum = [u8; 16];

pub fn checksum(bytes: &[u8]) -> Checksum {
    twox_hash::XxHash3_128::oneshot(bytes).to_le_bytes()
}

/// One format of one kind of value, in postcard's encoding.
pub trait Stored: Serialize + DeserializeOwned {
    const FORMAT: u8;
    /// The format before this one. Format 1 names itself.
    type Previous: Stored + Into<Self>;

    /// Returns false for a value that no release writes. Such a value counts as damaged, so its readers never see it.
    fn is_possible(&self) -> bool {
        true
    }

    /// The value in the previous format, if it is to be written in that.
    fn as_previous(&self) -> Option<Self::Previous> {
        None
    }
}

/// Implements [`Stored`] for types that are still in format 1.
macro_rules! first_format {
    ($($kind:ty),*) => {$(
        impl $crate::pool::format::Stored for $kind {
            const FORMAT: u8 = 1;
            type Previous = Self;
        }
    )*};
}
use first_format;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged")]
    Damaged,
    #[error("it has format {found} and this release reads format {known}; run the release that wrote it")]
    Newer { found: u32, known: u32 },
}

pub fn encode<T: Stored>(value: &T) -> Vec<u8> {
    if let Some(previous) = value.as_previous() {
        return encode(&previous);
    }
    let prefix = if T::FORMAT == 1 { Vec::new() } else { [FORMAT_PREFIX, &[T::FORMAT]].concat() };
    postcard::to_extend(value, prefix).expect("plain data always encodes")
}

/// Takes one value off the start of `bytes`, and brings it to the present format.
pub fn take<T: Stored>(bytes: &mut &[u8]) -> Result<T, Unreadable> {
    let mut format = 1;
    if let Some([stated @ 2..=u8::MAX, rest @ ..]) = bytes.strip_prefix(FORMAT_PREFIX) {
        format = *stated;
        *bytes = rest;
    }
    if format > T::FORMAT {
        return Err(Unreadable::Newer { found: format.into(), known: T::FORMAT.into() });
    }
    migrate(format, bytes)
}

fn migrate<T: Stored>(format: u8, bytes: &mut &[u8]) -> Result<T, Unreadable> {
    if format < T::FORMAT {
        return migrate::<T::Previous>(format, bytes).map(Into::into);
    }
    let (value, rest) = postcard::take_from_bytes::<T>(bytes).map_err(|_| Unreadable::Damaged)?;
    *bytes = rest;
    if value.is_possible() { Ok(value) } else { Err(Unreadable::Damaged) }
}

/// Decodes bytes that hold one value and nothing else, as [`take`] does.
pub fn decode<T: Stored>(mut bytes: &[u8]) -> Result<T, Unreadable> {
    let value = take(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(Unreadable::Damaged) }
}

/// Encodes a value with a checksum behind it, for a place that has no checksum of its own.
pub fn seal(value: &impl Stored) -> Vec<u8> {
    let mut bytes = encode(value);
    bytes.extend(checksum(&bytes));
    bytes
}

pub fn unseal<T: Stored>(bytes: &[u8]) -> Result<T, Unreadable> {
    match bytes.split_last_chunk() {
        Some((body, stated)) if checksum(body) == *stated => decode(body),
        _ => Err(Unreadable::Damaged),
    }
}

/// A moment, counted from the start of 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

/// What a table keeps of a file's inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredMeta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
}

#[cfg(test)]
mod tests {
    use super::catalogue::{Contents, CopyName, Head, Holder, Id, Part, Segment, SegmentId, WorkerCopy};
    use super::settings::Policy;
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wide {
        number: u64,
        flag: bool,
    }

    impl From<u32> for Wide {
        fn from(number: u32) -> Self {
            Self { number: number.into(), flag: false }
        }
    }

    impl Stored for Wide {
        const FORMAT: u8 = 2;
        type Previous = u32;
    }

    #[test]
    fn an_older_format_is_migrated_and_a_newer_one_is_named() {
        let newer = Wide { number: 8, flag: true };
        let mixed = [encode(&7u32), encode(&newer), encode(&9u32)].concat();
        assert_eq!(decode::<u32>(&encode(&newer)), Err(Unreadable::Newer { found: 2, known: 1 }));
        let mut rest = &mixed[..];
        for expected in [Wide { number: 7, flag: false }, newer, Wide { number: 9, flag: false }] {
            assert_eq!(take(&mut rest), Ok(expected));
        }
    }

    fn head(part: Part) -> Head {
        Head {
            name: "a.b".parse().unwrap(),
            table: Id([1; 16]),
            version: 4,
            is_dir: true,
            meta: StoredMeta { mode: 6, uid: 7, gid: 8, mtime: Time { seconds: 5, nanos: 9 } },
            copies: 2,
            policy: Policy::NoRedist,
            parts: vec![part],
            batches: Vec::new(),
        }
    }

    #[test]
    fn format_1_is_spelled_as_it_was() {
        let one = Id([1; 16]);
        let two = Id([2; 16]);
        let segment = Segment {
            contents: Contents { raw_bytes: 7, stored_bytes: 5, hash: [3; 16] },
            holders: vec![Holder::new(one, two)],
        };
        assert_eq!(encode(&segment), [&[7, 5][..], &[3; 16], &[1], &one.0, &two.0, &[0]].concat());
        let name = format!("{}-9-{}-7-5-{}", "01".repeat(16), "02".repeat(16), "03".repeat(16));
        assert_eq!(CopyName::parse(&name), Some(segment.copy(SegmentId { part: one, index: 9 }, &segment.holders[0])));
        assert_eq!(
            encode(&head(Part { id: two, listing_segments: 1, segments: 2, data_bytes: 3 })),
            [&b"\x03a.b"[..], &one.0, &[4, 1, 6, 7, 8, 10, 9, 2, 1, 1], &two.0, &[1, 2, 3]].concat()
        );
    }

    #[test]
    fn a_workers_copy_is_spelled_as_its_worker_and_then_its_name() {
        let copy = WorkerCopy { worker: Id([1; 16]), name: CopyName { intent: Id([2; 16]), ..CopyName::default() } };
        let expected = [&[1; 16][..], &[0; 16], &[0], &[2; 16], &[0, 0], &[0; 16]].concat();
        assert_eq!(postcard::to_extend(&copy, Vec::new()), Ok(expected));
    }

    #[test]
    fn a_head_with_impossible_counts_is_damaged() {
        for (listing_segments, segments) in [(0, 0), (u32::MAX, 1), (0, u32::MAX)] {
            let part = Part { id: Id::default(), listing_segments, segments, data_bytes: 0 };
            assert_eq!(decode::<Head>(&encode(&head(part))), Err(Unreadable::Damaged));
        }
    }
}
