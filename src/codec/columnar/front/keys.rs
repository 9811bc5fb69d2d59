//! Says which variables of different templates belong in one column. Touches only memory.
//!
//! A column's *key* follows from its templates, so that the next chunk is likely to find its recipe under the same key.

use std::hash::{BuildHasher, Hash};

use super::cuts::{Role, Slot};
use super::json::KeyPath;

/// Zeros at the end may not change the result.
pub fn mix(parts: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(parts)
}

/// The last word of a piece, with the punctuation after it.
fn last_word(piece: &[u8]) -> Option<&[u8]> {
    let last_letter = piece.iter().rposition(u8::is_ascii_alphabetic)?;
    let before = piece[..last_letter].iter().rposition(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_');
    Some(&piece[before.map_or(0, |before| before + 1)..])
}

/// A key for each of a template's slots.
pub fn column_keys<'a>(slots: &'a [Slot<'a>]) -> impl Iterator<Item = u64> {
    let mut previous = 0;
    let mut times = 0;
    let mut path = KeyPath::default();
    slots.iter().enumerate().map(move |(index, &Slot { piece, role })| {
        previous = match role {
            Role::WORD | Role::QUOTED => match last_word(piece) {
                Some(word) => mix((role.0, word)),
                None => mix((role.0, piece, previous)),
            },
            Role::TIME => {
                times += 1;
                mix((role.0, times))
            }
            Role::MEMBER => path.after(piece),
            Role(name) if name & Role::NAMED_BIT != 0 => mix(name),
            Role(table) => mix((table, slots.len(), index)),
        };
        previous
    })
}
