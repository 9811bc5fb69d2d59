//! Tests of the whole codec, on generated rows and on the samples that it reads from `tests/formats/columnar`.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::decode::ColumnarDecoder;
use super::encode::ColumnarEncoder;
use super::format::PayloadKind;
use super::phrases::Phrases;
use super::streams::{PayloadReader, PayloadWriter, ReaderBuffers};

/// Checks that `raw` comes back exactly, and returns its payload.
#[track_caller]
pub(super) fn round_trip(encoder: &mut ColumnarEncoder, raw: &[u8]) -> Vec<u8> {
    let mut payload = vec![0; 2 * raw.len() + 100];
    let length = encoder.encode(raw, 1, &mut payload).unwrap();
    payload.truncate(length);
    let mut back = vec![0; raw.len()];
    assert_eq!(ColumnarDecoder::default().decode(&payload, &mut back), Some(raw.len()));
    assert!(back == raw);
    payload
}

fn encoded_bytes(raw: &[u8]) -> f32 {
    round_trip(&mut ColumnarEncoder::default(), raw).len() as f32
}

const ODDITIES: [&[u8]; 30] = [
    b"",
    b"NULL",
    b"\\N",
    b"+1",
    b"-0",
    b"-0.00",
    b"007",
    b"1.50",
    b"1.",
    b".5",
    b"-",
    b"1e9",
    b" 1",
    b"999999999999999999",
    b"9223372036854775808",
    b"-123456789012345678901234567890",
    b"2023-02-30",
    b"2023-13-01",
    b"0000-00-00",
    b"2023-1-1",
    b"24:00:60",
    b"1.2.3",
    b"\"",
    b"\"a,b|c\"",
    b"\"two\nlines\"",
    b"\"say \"\"hi\"\"\"",
    b"a\\,b\\|c",
    b"\xff\xfe\x00",
    "größe".as_bytes(),
    b"\r",
];

/// A field of one of fifteen kinds of column. Kind 10 is prose.
fn value(kind: u8, row: usize, random: &mut fastrand::Rng) -> String {
    match kind {
        0 => (1000 + row * 3).to_string(),
        1 => random.i64(..).to_string(),
        2 => format!("{:.2}", random.f64() * 2000.0 - 1000.0),
        3 => (f64::from(random.i32(-9999..9999)) / 1000.0).to_string(),
        4 => format!("{}-{:02}-{:02}", random.u32(1990..2000), random.u8(1..13), random.u8(1..29)),
        5 => format!("{}/{}/2024 {}:{:02}", 1 + row / 700, 1 + row / 24 % 28, row % 24, random.u8(..60)),
        6 => format!("Clerk#{:012}", random.u32(..900)),
        7 => ["AIR", "RAIL", "a value of more than sixteen bytes", ""][random.usize(..4)].into(),
        8 => format!("10.{}.0.{}", random.u8(..3), random.u8(..)),
        9 => format!("2024-03-01T10:{:02}:{:02}.{:06}Z", row / 60 % 60, row % 60, random.u32(..1_000_000)),
        11 => format!(
            "2024-03-01 10:{:02}:{:02}{}+00",
            row / 60 % 60,
            row % 60,
            format!(".{:06}", random.u32(1..1_000_000)).trim_end_matches('0')
        ),
        12 => format!("2024-03-01T10:{:02}:{:02}.{:09} -0800", row / 60 % 60, row % 60, random.u32(..1_000_000_000)),
        13 => (1_709_287_200_000_000_000 + row as u64 * 1_000_000 + random.u64(..999)).to_string(),
        14 => format!("C:\\Users\\{}\\", ["a", "b"][random.usize(..2)]),
        _ => (0..random.usize(..9)).map(|_| ["quick ", "final ", "deposits ", "sleep "][random.usize(..4)]).collect(),
    }
}

struct Dialect<'a> {
    delimiter: &'a str,
    quote: &'a str,
    line_end: &'a str,
}

const PLAIN: Dialect<'_> = Dialect { delimiter: "|", quote: "", line_end: "\n" };

/// One field in `odd_one_in` is an oddity, and one row in that many is ragged.
fn table(seed: u64, kinds: &[u8], rows: usize, dialect: &Dialect<'_>, odd_one_in: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut mischief = fastrand::Rng::with_seed(!seed);
    let mut text = b"A title\n\n".to_vec();
    for row in 0..rows {
        let mut fields: Vec<Vec<u8>> = kinds
            .iter()
            .map(|&kind| format!("{0}{1}{0}", dialect.quote, value(kind, row, &mut random)).into())
            .collect();
        for field in &mut fields {
            if mischief.usize(..odd_one_in) == 0 {
                *field = ODDITIES[mischief.usize(..ODDITIES.len())].into();
            }
        }
        if mischief.usize(..odd_one_in) == 0 {
            fields.resize(mischief.usize(..2 * kinds.len()), b"extra".into());
        }
        text.extend(fields.join(dialect.delimiter.as_bytes()));
        text.extend(dialect.line_end.as_bytes());
    }
    text
}

fn tables() -> impl Strategy<Value = Vec<u8>> {
    let dialects = (
        prop::sample::select(&["|", ",", "\t", ";", "\x01"][..]),
        prop::sample::select(&["", "\""][..]),
        prop::sample::select(&["\n", "\r\n"][..]),
    );
    let parts = (
        any::<u64>(),
        prop::collection::vec(0..15u8, 1..9),
        1..900usize,
        dialects,
        prop::sample::select(&[3, 20, 300, usize::MAX][..]),
        0..200usize,
    );
    parts.prop_map(|(seed, kinds, rows, (delimiter, quote, line_end), odd_one_in, cut)| {
        let text = table(seed, &kinds, rows, &Dialect { delimiter, quote, line_end }, odd_one_in);
        text[cut.min(text.len() / 2)..text.len() - (cut / 3).min(text.len() / 2)].to_vec()
    })
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// One encoder takes all chunks, so that recipes meet data that they were not made for.
    #[test]
    fn any_table_comes_back_exactly(chunks in prop::collection::vec(tables(), 1..4), noise in prop::collection::vec(any::<(usize, u8)>(), 0..40)) {
        let mut encoder = ColumnarEncoder::default();
        for mut chunk in chunks {
            round_trip(&mut encoder, &chunk);
            for &(at, byte) in &noise {
                let at = at % chunk.len().max(1);
                if let Some(old) = chunk.get_mut(at) {
                    *old = byte;
                }
            }
            round_trip(&mut encoder, &chunk);
        }
    }

    #[test]
    fn a_damaged_payload_never_overruns(raw in tables(), damage in prop::collection::vec(any::<(usize, u8)>(), 20)) {
        let payload = round_trip(&mut ColumnarEncoder::default(), &raw);
        let mut decoder = ColumnarDecoder::default();
        let mut back = vec![0; raw.len()];
        for (at, byte) in damage {
            let mut damaged = payload.clone();
            damaged[at % payload.len()] = byte;
            prop_assert!(decoder.decode(&damaged, &mut back).is_none_or(|length| length <= raw.len()));
            prop_assert!(PayloadKind::of(&payload) == Some(PayloadKind::PlainZstd) || decoder.decode(&payload[..at % payload.len()], &mut back).is_none());
        }
        prop_assert_eq!(decoder.decode(&payload, &mut back), Some(raw.len()));
        prop_assert!(back == raw);
    }
}

#[test]
fn every_kind_of_column_beats_zstd_in_any_dialect_and_despite_odd_values() {
    for kind in [0, 2, 3, 4, 5, 6, 8, 9, 11, 12, 13, 14] {
        let clean = table(1, &[kind, 7, 2], 8000, &PLAIN, usize::MAX);
        assert!(zstd::bulk::compress(&clean, 3).unwrap().len() as f32 > 1.3 * encoded_bytes(&clean), "kind {kind}");
        let fancy = Dialect { delimiter: ";", quote: "\"", line_end: "\r\n" };
        assert!(
            encoded_bytes(&table(1, &[kind, 7, 2], 8000, &fancy, usize::MAX)) < 1.03 * encoded_bytes(&clean),
            "kind {kind}"
        );
        assert!(
            encoded_bytes(&table(1, &[kind, 7, 2], 8000, &PLAIN, 1000)) < 1.25 * encoded_bytes(&clean),
            "kind {kind}"
        );
    }
}

#[test]
fn where_columns_do_not_help_the_result_is_zstds() {
    let mut random = fastrand::Rng::with_seed(1);
    let lines: Vec<_> =
        (0..40).map(|_| (0..30).map(|_| random.u32(..).to_string()).collect::<Vec<_>>().join(",") + "\n").collect();
    let repeated_rows: String = (0..900).map(|_| &*lines[random.usize(..40)]).collect();
    let prose: String = (0..9000).map(|row| value(10, row, &mut random)).collect();
    for raw in
        [repeated_rows.as_bytes(), prose.as_bytes(), &[0; 50_000], &[b'\n'; 50_000], &b"\",\n".repeat(20_000), b""]
    {
        assert!(encoded_bytes(raw) <= zstd::bulk::compress(raw, 3).unwrap().len() as f32 + 1.0);
    }
}

#[test]
fn text_from_a_vocabulary_goes_word_by_word() {
    let mut random = fastrand::Rng::with_seed(1);
    for vocabulary in [3, 254, 255, 5000] {
        let word =
            |random: &mut fastrand::Rng| format!("w{:b}", random.usize(..vocabulary).min(random.usize(..vocabulary)));
        let mut text: Vec<u8> = (0..9000)
            .flat_map(|_| [word(&mut random).into_bytes(), vec![[b' ', b' ', 0][random.usize(..3)]]].concat())
            .chain([0])
            .collect();
        let mut writer = PayloadWriter::default();
        writer.begin(PayloadKind::Columns, 1);
        Phrases::default().write(&mut text, 0, &mut writer);
        let payload = writer.finish().unwrap();
        assert!(payload.len() < zstd::bulk::compress(&text, 3).unwrap().len(), "{vocabulary}");
        for (budget, expected) in [(text.len(), Some(&text)), (text.len() - 1, None)] {
            let mut buffers = ReaderBuffers::default();
            let mut reader = PayloadReader::new(&mut buffers, payload, text.len(), budget).unwrap();
            let mut back = Vec::new();
            assert!(Phrases::default().read(&mut reader, 0, &mut back).map(|()| &back) == expected);
        }
    }
}

#[test]
fn another_table_of_the_same_shape_soon_gets_recipes_of_its_own() {
    let first = table(1, &[0, 4, 2], 4000, &PLAIN, usize::MAX);
    let second = table(2, &[8, 6, 9], 4000, &PLAIN, usize::MAX);
    let mut encoder = ColumnarEncoder::default();
    round_trip(&mut encoder, &first);
    let sizes: Vec<_> = (0..6).map(|_| round_trip(&mut encoder, &second).len() as f32).collect();
    assert!(
        sizes[0] <= zstd::bulk::compress(&second, 3).unwrap().len() as f32 + 1.0 && sizes[5] == encoded_bytes(&second),
        "{sizes:?}"
    );
}

/// A chunk, and the payload that was once made of it.
pub(super) fn sample(name: &str) -> [Vec<u8>; 2] {
    let dir = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats/columnar");
    ["txt", "payload"].map(|extension| std::fs::read(format!("{dir}/{name}.{extension}")).unwrap())
}

const MISCODED: [&str; 4] = ["miscoded-short-days", "miscoded-calendar", "miscoded-few-days", "miscoded-beyond-repair"];

#[test]
fn a_day_after_a_colon_and_a_point_is_no_fraction() {
    for name in MISCODED {
        let payload = round_trip(&mut ColumnarEncoder::default(), &sample(name)[0]);
        assert_eq!(PayloadKind::of(&payload), Some(PayloadKind::Columns));
    }
}

#[test]
fn miscoded_payloads_are_salvaged_where_few_readings_are_likely() {
    for name in MISCODED {
        let [text, payload] = sample(name);
        let mut back = vec![0; text.len()];
        let mut decoder = ColumnarDecoder::default();
        assert_ne!(decoder.decode(&payload, &mut back), Some(text.len()), "{name}");
        let is_salvaged = decoder.salvage(&payload, &mut back, &|reading| reading == text);
        assert_eq!(is_salvaged, name != "miscoded-beyond-repair", "{name}");
        assert_eq!(back == text, is_salvaged);
    }
}

#[test]
fn salvage_gives_only_the_stated_size_of_a_damaged_payload() {
    let [text, payload] = sample("miscoded-few-days");
    let mut decoder = ColumnarDecoder::default();
    let mut back = vec![0; text.len()];
    let mut salvaged = 0;
    for bit in 0..8 * payload.len() {
        let mut damaged = payload.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        salvaged += usize::from(decoder.salvage(&damaged, &mut back, &|reading| reading.len() == text.len()));
    }
    assert!((1..8 * payload.len()).contains(&salvaged));
}
