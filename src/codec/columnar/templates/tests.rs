//! Tests of format 2, on made-up examples and on the samples that it reads from `tests/formats/columnar`.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::examples::{EXAMPLES, Example, order};
use super::{TemplateDecoder, TemplateEncoder};
use crate::codec::columnar::encode::ColumnarEncoder;
use crate::codec::columnar::format::{Form, Hex, Lineup, PayloadKind, Predictor, Recipe, TemplatesHeader};
use crate::codec::columnar::front::FrontEnd;
use crate::codec::columnar::streams::PayloadWriter;
use crate::codec::columnar::tests::{round_trip, sample};
use crate::codec::columnar::{column::ColumnEncoder, decimal::PRINT_BYTES};

const FRONT_ENDS: [FrontEnd; 4] = [FrontEnd::Lines, FrontEnd::Json, FrontEnd::Sql, FrontEnd::Wal];

fn decode(payload: &[u8], raw_bytes: usize) -> Option<Vec<u8>> {
    let mut back = vec![0; raw_bytes];
    let filled = TemplateDecoder::default().decode(payload, &mut back)?;
    Some(back[..filled].into())
}

/// Returns the payload, if the front end takes the chunk, and checks that it comes back.
#[track_caller]
fn forced(encoder: &mut TemplateEncoder, raw: &[u8], front_end: FrontEnd) -> Option<Vec<u8>> {
    let mut writer = PayloadWriter::default();
    encoder.write(raw, front_end, 1, &mut writer)?;
    let payload = writer.finish().unwrap().to_vec();
    assert!(decode(&payload, raw.len()).is_some_and(|back| back == raw), "{front_end:?}");
    Some(payload)
}

fn encoded_bytes(raw: &[u8]) -> f32 {
    round_trip(&mut ColumnarEncoder::default(), raw).len() as f32
}

/// An example that is cut anywhere at both ends, and has some bytes replaced.
fn chunks() -> impl Strategy<Value = Vec<u8>> {
    let bytes = prop_oneof![any::<u8>(), prop::sample::select(&b"\"'\\\n\t,(){}[]:-.0 "[..])];
    let parts = (
        prop::sample::select(&EXAMPLES[..]),
        any::<u64>(),
        1..700usize,
        any::<[u8; 2]>(),
        prop::collection::vec((any::<usize>(), bytes), 0..60),
    );
    parts.prop_map(|(example, seed, records, [front, back], damage)| {
        let mut raw = example.make(seed, records);
        let length = raw.len();
        damage.into_iter().for_each(|(at, byte)| raw[at % length] = byte);
        raw[usize::from(front).min(length / 2)..length - usize::from(back).min(length / 2)].to_vec()
    })
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// One encoder takes all chunks, so that plans meet columns that they were not made for.
    #[test]
    fn any_chunk_comes_back_exactly_through_any_front_end(chunks in prop::collection::vec(chunks(), 1..4)) {
        let mut encoder = TemplateEncoder::default();
        let mut chooser = ColumnarEncoder::default();
        for raw in chunks {
            round_trip(&mut chooser, &raw);
            for front_end in FRONT_ENDS {
                forced(&mut encoder, &raw, front_end);
            }
        }
    }

    #[test]
    fn a_damaged_payload_never_overruns(example in prop::sample::select(&EXAMPLES[..]), damage in prop::collection::vec(any::<(usize, u8)>(), 100)) {
        let raw = example.make(1, 500);
        let front_end = if example == Example::Wal { FrontEnd::Wal } else { FrontEnd::Lines };
        let payload = forced(&mut TemplateEncoder::default(), &raw, front_end).unwrap();
        let mut decoder = TemplateDecoder::default();
        let mut back = vec![0; raw.len()];
        for (at, byte) in damage {
            let mut damaged = payload.clone();
            damaged[at % payload.len()] = byte;
            prop_assert!(decoder.decode(&damaged, &mut back).is_none_or(|length| length <= raw.len()));
            prop_assert_eq!(decoder.decode(&payload[..at % payload.len()], &mut back), None);
        }
        prop_assert_eq!(decoder.decode(&payload, &mut back), Some(raw.len()));
        prop_assert!(back == raw);
    }

    #[test]
    fn a_hexadecimal_field_prints_as_it_was_read(number: u64, shift in 0..64u32, padded in 1..18usize, width in 1..=16u8, is_upper_case: bool) {
        let field = format!("{:0padded$x}", number >> shift);
        let hex = Hex { width, is_upper_case };
        let mut out = [0; PRINT_BYTES];
        let length = hex.print((number >> shift) as i64, &mut out);
        let parsed = hex.parse(field.as_bytes(), 0..field.len());
        prop_assert_eq!(parsed, (out[..length] == *field.as_bytes()).then_some((number >> shift) as i64));
    }
}

#[test]
fn each_kind_is_recognised_from_its_content_and_beats_zstd() {
    for example in EXAMPLES {
        let raw = &example.make(2, 5000)[77..];
        let payload = round_trip(&mut ColumnarEncoder::default(), raw);
        assert_eq!(PayloadKind::of(&payload), Some(PayloadKind::Templates), "{example:?}");
        let gain = zstd::bulk::compress(raw, 3).unwrap().len() as f32 / payload.len() as f32;
        assert!(gain > 1.7, "{example:?} gains {gain}");
    }
}

#[test]
fn rows_in_a_dump_cost_what_they_do_as_csv() {
    let mut random = fastrand::Rng::with_seed(1);
    let csv: String = (0..5000).map(|number| order(number, &mut random).join(",") + "\n").collect();
    for dump in [Example::InsertStatements, Example::InsertLists] {
        assert!(encoded_bytes(&dump.make(1, 5000)) < 1.05 * encoded_bytes(csv.as_bytes()), "{dump:?}");
    }
}

#[test]
fn a_wrong_checksum_in_wal_is_kept_and_costs_little() {
    let sound = Example::Wal.make(1, 5000);
    let mut damaged = sound.clone();
    damaged.iter_mut().step_by(30_001).for_each(|byte| *byte ^= 1);
    assert!(encoded_bytes(&damaged) < 1.1 * encoded_bytes(&sound));
}

#[test]
fn extreme_lines_come_back() {
    let units: [&[u8]; 8] = [b"\n", b"1 ", b"\t", b"\"", b"\\\"1", b"{\"a\":", b"(1),", b"'"];
    let mut encoder = TemplateEncoder::default();
    for unit in units {
        for per_line in [1, 1500] {
            let line = [unit.repeat(per_line), b"\n".into()].concat();
            for front_end in FRONT_ENDS {
                forced(&mut encoder, &line.repeat(40_000 / line.len()), front_end);
            }
        }
    }
}

/// A payload in which each of `depth` columns has one template, with `slots` variables in the next column.
fn forged(records: usize, slots: usize, depth: usize) -> Vec<u8> {
    let mut writer = PayloadWriter::default();
    writer.begin(PayloadKind::Templates, 1);
    writer.description(&TemplatesHeader { terminator: 0, records: records as u32, wal: None });
    writer.text(b"");
    let mut column = ColumnEncoder::default();
    for level in 1..=depth {
        // Equal numbers take no room, however many there are.
        column.begin(1);
        column.read_template_numbers(&[0]);
        writer.description(&Lineup { reference: None, first_guess: 0 });
        column.write(
            &Recipe { form: Form::Templates, predictor: Predictor::Zero, flags_hits: false },
            false,
            &mut writer,
        );
        writer.description(&usize::from(level < depth));
        writer.text(&if level < depth { [[0, 1].repeat(slots), vec![0, 0]].concat() } else { vec![1, b'x', 0] });
    }
    writer.finish().unwrap().into()
}

#[test]
fn a_payload_that_multiplies_itself_is_refused() {
    assert_eq!(decode(&forged(5, 2, 3), 1000).unwrap(), [b'x'; 20]);
    for (records, slots, depth) in [(u32::MAX as usize, 0, 1), (50_000, 10_000, 3), (1, 1, 1000)] {
        assert_eq!(decode(&forged(records, slots, depth), 1 << 20), None);
    }
}

#[test]
fn stored_payloads_keep_decoding() {
    for name in ["server-log", "json-lines", "insert-lists", "wal"] {
        let [raw, payload] = sample(name);
        assert!(decode(&payload, raw.len()) == Some(raw), "{name}");
    }
}
