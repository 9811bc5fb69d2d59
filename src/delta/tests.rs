//! Plays both ends of a comparison in memory, over seeded edits.

use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::*;
use crate::codec::{Decoder, Encoder};
use crate::wire::CHUNK_BYTES;

const CHUNK: usize = CHUNK_BYTES as usize;
const SALT: u64 = 7;

#[derive(Debug, Default)]
struct Cost {
    /// Marks, wishes and patches together.
    bytes: usize,
    most_rounds: usize,
    searched_pieces: usize,
}

fn reader(old: &[u8]) -> impl FnMut(u64, &mut [u8]) -> std::io::Result<()> {
    |offset, out| std::io::Read::read_exact(&mut old.get(offset as usize..).unwrap_or_default(), out)
}

/// Sends `new` against `old`, and asserts that it arrives.
fn send(old: &[u8], new: &[u8], is_link_fast: bool) -> Cost {
    let mut cost = Cost::default();
    let base = Arc::new(Base::new(SALT, old.len() as u64, Instant::now()));
    let marks = if old.len() > CHUNK { landmarks(old, 0, old.len() as u64, SALT) } else { Vec::new() };
    cost.bytes += crate::wire::encode(&marks).len();
    base.learn(&marks, true);
    let mut encoder = Encoder::default();
    for (index, piece) in new.chunks(CHUNK).enumerate() {
        let offset = (index * CHUNK) as u64;
        let Some(mut narrowing) = Narrowing::begin(&base, offset, piece, is_link_fast) else {
            cost.bytes += piece.len();
            continue;
        };
        cost.searched_pieces += 1;
        let mut rounds = 0;
        while narrowing.wishes().len() > 0 {
            rounds += 1;
            let answer = |wish: &crate::wire::delta::Wish| {
                assert!(wish.is_sound(), "{wish:?}");
                let mut marks = Vec::new();
                let bytes = &old[wish.range.start as usize..wish.range.end as usize];
                outline(bytes, wish.block_bytes as usize, SALT, &mut marks);
                assert_eq!(marks.len() as u64, outline_bytes(wish));
                cost.bytes += marks.len() + crate::wire::encode(wish).len();
                marks
            };
            let outlines: Vec<_> = narrowing.wishes().map(answer).collect();
            narrowing.hear(&mut outlines.into_iter());
        }
        cost.most_rounds = cost.most_rounds.max(rounds);
        match narrowing.finish(Some(&mut encoder)) {
            Narrowed::Whole(bytes) => {
                assert!(bytes == piece);
                cost.bytes += bytes.len();
            }
            Narrowed::Patch(patch) => {
                let mut rebuilt = vec![0; piece.len()];
                let found = apply(&patch, offset, &mut rebuilt, reader(old), &mut Decoder::default()).unwrap();
                assert!(rebuilt == piece && patch.len() < piece.len());
                for (range, shift) in found {
                    let taken = &new[range.start as usize..range.end as usize];
                    assert!(old[range.start.wrapping_add_signed(shift) as usize..].starts_with(taken));
                }
                cost.bytes += patch.len();
            }
        }
    }
    cost
}

fn noise(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

/// Replaces `count` stretches of `cut` bytes with `added` random ones.
fn edit(random: &mut Rng, old: &[u8], count: usize, cut: usize, added: usize) -> Vec<u8> {
    let mut new = old.to_vec();
    for _ in 0..count {
        let start = random.usize(..=new.len());
        new.splice(start..(start + cut).min(new.len()), noise(random, added));
    }
    new
}

#[test]
fn an_edit_costs_little_more_than_its_bytes_wherever_the_rest_moves() {
    let random = &mut Rng::with_seed(1);
    let old = noise(random, 8 * CHUNK + 1234);
    for (cut, added) in [(100, 100), (0, 100), (100, 0), (8192, 8192)] {
        let cost = send(&old, &edit(random, &old, 10, cut, added), false);
        assert!(cost.bytes < 10 * (added + 1500) + 3000 && cost.most_rounds <= 2, "{cut} {added} {cost:?}");
    }
    // What follows a long edit is lost up to the piece's end, if no whole landmark lies before that.
    for (cut, added) in [(300_000, 0), (0, 300_000)] {
        assert!(send(&old, &edit(random, &old, 10, cut, added), false).bytes < 10 * added + 4 * (64 << 10));
    }
    let (front, back) = old.split_at(3 * CHUNK + 77);
    assert!(send(&old, &[back, front].concat(), false).bytes < 6000);
}

#[test]
fn edits_in_every_landmark_are_still_narrowed() {
    let random = &mut Rng::with_seed(2);
    let old = noise(random, 6 * CHUNK);
    let cost = send(&old, &edit(random, &old[700_000..], 600, 10, 40), false);
    assert!(cost.bytes < old.len() / 15, "{cost:?}");

    let mut stamped = old.clone();
    stamped.chunks_mut(4096).for_each(|page| page[3000] ^= 1);
    let cost = send(&old, &stamped, false);
    assert!(cost.bytes < old.len() / 8, "{cost:?}");
}

#[test]
fn a_small_file_is_narrowed_without_landmarks() {
    let random = &mut Rng::with_seed(3);
    let old = noise(random, 50_000);
    let cost = send(&old, &edit(random, &old, 3, 10, 30), false);
    assert!(cost.bytes < 2500, "{cost:?}");
}

#[test]
fn an_unrelated_file_is_soon_only_sampled() {
    let random = &mut Rng::with_seed(4);
    let new = noise(random, 20 * CHUNK);
    let cost = send(&noise(random, 20 * CHUNK), &new, false);
    assert!(cost.searched_pieces == 4 && cost.bytes < new.len() + 20_000, "{cost:?}");
}

#[test]
fn a_fast_link_gets_no_rounds() {
    let random = &mut Rng::with_seed(5);
    let old = noise(random, 8 * CHUNK);
    let cost = send(&old, &edit(random, &old, 3, 0, 100), true);
    assert!(cost.most_rounds == 0 && cost.bytes < CHUNK, "{cost:?}");
}

#[test]
fn any_edit_of_any_bytes_arrives() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let most_bytes = [100, 5000, 200_000, 3 * CHUNK][random.usize(..4)];
        let length = random.usize(1..most_bytes);
        let period = [1, 2, 100, 4096, length][random.usize(..5)];
        let old: Vec<_> = noise(random, period).into_iter().cycle().take(length).collect();
        let [count, cut, added] = [20, 1 + length / 10, 3000].map(|most| random.usize(..most));
        assert!(send(&old, &edit(random, &old, count, cut, added), random.bool()).most_rounds <= 2);
    }
}

#[test]
fn a_damaged_patch_never_panics_and_a_cut_one_is_refused() {
    let random = &mut Rng::with_seed(6);
    let old = noise(random, 2 * CHUNK);
    let base = Arc::new(Base::new(SALT, old.len() as u64, Instant::now()));
    base.learn(&landmarks(&old, 0, old.len() as u64, SALT), true);
    let piece = [&[1; 50], &old[..1 << 16], &[2; 500]].concat();
    let narrowed = Narrowing::begin(&base, 0, &piece, true).unwrap().finish(Some(&mut Encoder::default()));
    let Narrowed::Patch(patch) = narrowed else { panic!() };
    let mut rebuilt = vec![0; piece.len()];
    let mut decoder = Decoder::default();
    for index in 0..patch.len() {
        assert_eq!(apply(&patch[..index], 0, &mut rebuilt, reader(&old), &mut decoder), Err(Misfit));
        for bit in 0..8 {
            let mut damaged = patch.clone();
            damaged[index] ^= 1 << bit;
            let _ = apply(&damaged, 0, &mut rebuilt, reader(&old), &mut decoder);
        }
    }
}

#[test]
fn sketches_tell_an_edited_file_from_another() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let old = noise(random, SKETCHED_BYTES);
        assert!(resemble(&sketch(&old), &sketch(&edit(random, &old, 10, 5, 50)[..SKETCHED_BYTES])));
        assert!(!resemble(&sketch(&old), &sketch(&noise(random, SKETCHED_BYTES))));
    }
}
