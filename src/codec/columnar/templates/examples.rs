//! Makes up logs, dumps and WAL for the tests, from a seed. Touches only memory.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Example {
    ServerLog,
    AccessLog,
    JsonLines,
    CopyBlocks,
    InsertStatements,
    InsertLists,
    Wal,
}

use Example::*;

pub const EXAMPLES: [Example; 7] = [ServerLog, AccessLog, JsonLines, CopyBlocks, InsertStatements, InsertLists, Wal];

fn clock(micros: u64) -> String {
    let seconds = micros / 1_000_000;
    format!("{:02}:{:02}:{:02}.{:06}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60, micros % 1_000_000)
}

fn pick(random: &mut Rng, words: &[&'static str]) -> &'static str {
    words[random.usize(..words.len())]
}

/// The fields of a row, which need no quotes in any dialect but for their kind.
pub fn order(number: usize, random: &mut Rng) -> [String; 5] {
    [
        (1000 + 3 * number).to_string(),
        format!("{}.{:02}", random.u32(..90_000), random.u8(..100)),
        format!("{}-{:02}-{:02}", random.u32(1992..1999), random.u8(1..13), random.u8(1..29)),
        format!("Clerk#{:09}", random.u32(..900)),
        (0..random.usize(1..5)).map(|_| pick(random, &["final ", "deposits ", "sleep ", "(quickly) "])).collect(),
    ]
}

impl Example {
    fn line(self, number: usize, micros: u64, random: &mut Rng) -> String {
        let time = clock(micros);
        let session = random.u32(..12);
        let address = format!("10.{}.0.{}", session % 3, session * 17);
        let row = |separator: &str, random: &mut Rng| {
            let [key, price, texts @ ..] = order(number, random);
            [key, price].into_iter().chain(texts.map(|text| format!("'{text}'"))).collect::<Vec<_>>().join(separator)
        };
        match self {
            ServerLog => {
                let message = match random.u8(..9) {
                    0..4 => format!(
                        "duration: {}.{:03} ms  statement: SELECT 'it''s' WHERE id = {}",
                        random.u8(..3),
                        random.u16(..1000),
                        number * 7
                    ),
                    4..7 => format!(
                        "C-0x{:012x} can't reach {address}:{}",
                        0x55d3_0000_0000 + u64::from(session) * 0x2d0,
                        40_000 + number
                    ),
                    7 => format!("failed\n\tat worker-{session}.run(Job.java:{})\n\tat main", 100 + session),
                    _ => format!("checkpoint at 0/{:X}", 0x1a2_b000 + number * 72),
                };
                format!("2027-01-02 {time} UTC [{}] LOG:  {message}\n", 4000 + session)
            }
            AccessLog => format!(
                "{address} - - [02/Jan/2027:{} +0000] \"GET /{}?id={} HTTP/1.1\" {} {} \"Mozilla/5.0 (rv:{}.0)\"\r\n",
                &time[..8],
                pick(random, &["cart", "shop/item", "a\\\"b"]),
                number + random.usize(..50),
                pick(random, &["200", "200", "404"]),
                random.u16(..),
                100 + session
            ),
            JsonLines => format!(
                "{{\"ts\":\"2027-01-02T{time}Z\", \"id\":{number},\"user\":{{\"id\":{},\"ip\":\"{address}\"}}{},\"msg\":\"took {} ms \\u00e9\\\\\",\"ok\":{}}}\n",
                session * 1001,
                pick(random, &["", ",\"tags\":[1, 2.50,null]", ",\"note\" : \"\""]),
                random.u16(..900),
                random.bool()
            ),
            CopyBlocks => match (number % 700, number / 700 % 2) {
                (0, table) => format!("\\.\n\n--\n-- Data\n--\n\nCOPY public.t{table} (a, b) FROM stdin;\n"),
                (_, 0) => order(number, random).join("\t") + "\n",
                _ => format!("{number}\t2027-01-02 {time}\t\\N\n"),
            },
            InsertStatements => format!("INSERT INTO public.orders VALUES ({});\n", row(", ", random)),
            InsertLists if number.is_multiple_of(900) => {
                format!("({});\nINSERT INTO `orders` VALUES ", row(",", random))
            }
            InsertLists => format!("({}),", row(",", random)),
            Wal => unreachable!("WAL has no lines"),
        }
    }

    pub fn make(self, seed: u64, records: usize) -> Vec<u8> {
        let mut random = Rng::with_seed(seed);
        if self == Wal {
            return wal(records, &mut random);
        }
        let mut micros = 49_000_000_000;
        let line = |number| {
            micros += random.u64(..900);
            self.line(number, micros, &mut random).into_bytes()
        };
        (0..records).flat_map(line).collect()
    }
}

/// Updates, commits and page images, laid out as PostgreSQL does.
fn wal(records: usize, random: &mut Rng) -> Vec<u8> {
    const START: u64 = 0x1_0300_0000;
    let mut wal = Vec::new();
    let mut previous = START - 40;
    let mut micros = 852_000_000_000_000;
    for number in 0..records as u32 {
        micros += random.u64(..900);
        let relation = [1663, 5, 16_400 + number % 2, random.u32(..900)].map(u32::to_le_bytes).concat();
        let (kind, body) = match number % 3 {
            _ if number % 400 == 7 => {
                ([0, 0], [&[0, 0x10, 0, 0, 0, 0x20, 0, 0, 2], &relation[..], &[number as u8; 8192]].concat())
            }
            0 => ([0, 1], [&[255, 8][..], &micros.to_le_bytes()].concat()),
            _ => (
                [0x40, 10],
                [
                    &[0, 0x20, 6, 0],
                    &relation[..],
                    &[255, 4, 9, 0],
                    &random.u32(..5000).to_le_bytes(),
                    &(700 + number / 3).to_le_bytes(),
                ]
                .concat(),
            ),
        };
        let mut record = [
            &(24 + body.len() as u32).to_le_bytes()[..],
            &(700 + number / 3).to_le_bytes(),
            &previous.to_le_bytes(),
            &kind,
            &[0, 0],
        ]
        .concat();
        record.extend(crc32c::crc32c(&[&body[..], &record].concat()).to_le_bytes());
        record.extend(body);
        record.resize(record.len().next_multiple_of(8), 0);
        for (index, word) in record.chunks(8).enumerate() {
            let address = START + wal.len() as u64;
            if address.is_multiple_of(8192) {
                wal.extend([0x1_0004_d110, address, 0].map(u64::to_le_bytes).concat());
            }
            if index == 0 {
                previous = START + wal.len() as u64;
            }
            wal.extend(word);
        }
    }
    wal
}
