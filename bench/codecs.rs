//! Reads the files named, and prints each codec's ratio and speed on them, in 1 MiB chunks on one core.
//! Every round trip is checked. Usage: `codecs CODEC:LEVEL,... FILE...`

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pts::codec::{Codec, Decoder, Encoder, Method};
use pts::wire::CHUNK_BYTES;

const ROUNDS: usize = 3;

/// One method's contexts and totals, for one round.
#[derive(Default)]
struct Pass {
    encoder: Encoder,
    decoder: Decoder,
    packed_bytes: usize,
    encoding: Duration,
    decoding: Duration,
}

struct EncodedChunk<'a> {
    method_index: usize,
    chunk: &'a [u8],
    packed: Vec<u8>,
}

/// Each round has new encoders, so that the search for recipes is counted. The methods take turns chunk by
/// chunk, so that a drift in the machine's speed touches all alike. Decoding comes afterwards, as
/// it is another host's work.
fn measure_round(methods: &[Method], raw: &[u8]) -> Result<Vec<Pass>> {
    let mut passes: Vec<_> = methods.iter().map(|_| Pass::default()).collect();
    let mut input = vec![1; CHUNK_BYTES as usize];
    let mut output = vec![1; CHUNK_BYTES as usize];
    let mut encoded = Vec::new();
    for chunk in raw.chunks(CHUNK_BYTES as usize) {
        for (index, pass) in passes.iter_mut().enumerate() {
            // In the engine a chunk has just been read, and is in the cache.
            input[..chunk.len()].copy_from_slice(chunk);
            let started = Instant::now();
            let length = pass.encoder.encode(methods[index], &input[..chunk.len()], &mut output);
            pass.encoding += started.elapsed();
            pass.packed_bytes += length.unwrap_or(chunk.len());
            if let Some(length) = length {
                encoded.push(EncodedChunk { method_index: index, chunk, packed: output[..length].to_vec() });
            }
        }
    }
    for EncodedChunk { method_index, chunk, packed } in encoded {
        let method = methods[method_index];
        let pass = &mut passes[method_index];
        let back = &mut output[..chunk.len()];
        back.fill(1);
        input[..packed.len()].copy_from_slice(&packed);
        let started = Instant::now();
        pass.decoder.decode(method.codec, &input[..packed.len()], back)?;
        pass.decoding += started.elapsed();
        ensure!(back == chunk, "{method} changed the bytes");
    }
    Ok(passes)
}

fn parse_method(text: &str) -> Result<Method> {
    let (name, level) = text.split_once(':').context("write CODEC:LEVEL")?;
    let codec = match name {
        "deflate" => Codec::Deflate,
        "zstd" => Codec::Zstd,
        "lz4" => Codec::Lz4,
        "columnar" => Codec::Columnar,
        _ => bail!("unknown codec {name}"),
    };
    Ok(Method { codec, level: level.parse()? })
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let methods = arguments.next().context("usage: codecs CODEC:LEVEL,... FILE...")?;
    let methods = methods.split(',').map(parse_method).collect::<Result<Vec<_>>>()?;
    println!("| File | MB | Codec | Ratio | Encode, MB/s | Decode, MB/s |\n|---|---|---|---|---|---|");
    for path in arguments {
        let raw = std::fs::read(&path).with_context(|| path.clone())?;
        let rounds = (0..ROUNDS).map(|_| measure_round(&methods, &raw)).collect::<Result<Vec<_>>>()?;
        let name = path.rsplit('/').next().unwrap_or_default();
        let megabytes = raw.len() as f64 / 1e6;
        for (index, method) in methods.iter().enumerate() {
            let median_rate = |time: fn(&Pass) -> Duration| {
                let mut times: Vec<_> = rounds.iter().map(|round| time(&round[index])).collect();
                times.sort();
                megabytes / times[ROUNDS / 2].as_secs_f64()
            };
            let ratio = raw.len() as f64 / rounds[0][index].packed_bytes as f64;
            println!(
                "| {name} | {megabytes:.1} | {method} | {ratio:.2} | {:.0} | {:.0} |",
                median_rate(|pass| pass.encoding),
                median_rate(|pass| pass.decoding)
            );
        }
    }
    Ok(())
}
