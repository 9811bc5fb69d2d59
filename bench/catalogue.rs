//! Fills the catalogue of `HOME`'s pool with records for `SEGMENTS` segments, which exist nowhere.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use pts::config::Home;
use pts::link::Keys;
use pts::pool::catalogue::{MOST_OPS, Txn, keys};
use pts::pool::records::{Contents, Head, Holder, Part, Segment, StoredMeta};
use pts::pool::settings::Policy;
use pts::pool::{Access, Net, World};

/// A table's segments and its head fill one transaction.
const SEGMENTS_PER_TABLE: usize = MOST_OPS - 1;
const SEGMENT_BYTES: u64 = 256 << 20;

fn table_txn(net: &Net, number: usize) -> Result<Txn> {
    let segments = SEGMENTS_PER_TABLE as u32;
    let part =
        Part { id: net.fresh_id(), listing_segments: 0, segments, data_bytes: u64::from(segments) * SEGMENT_BYTES };
    let name = format!("bench.t{number}").parse().map_err(anyhow::Error::msg)?;
    let head = Head {
        batches: Vec::new(),
        name,
        table: net.fresh_id(),
        version: 1,
        is_dir: false,
        meta: StoredMeta::default(),
        copies: 1,
        policy: Policy::Defer,
        parts: vec![part],
    };
    let mut txn = Txn::default().put(&keys::head(&head.name), &head);
    for id in part.segment_ids() {
        let contents = Contents { raw_bytes: SEGMENT_BYTES, stored_bytes: SEGMENT_BYTES / 4, hash: net.fresh_id().0 };
        let holders = vec![Holder::new(net.fresh_id(), part.id), Holder::new(net.fresh_id(), part.id)];
        txn = txn.put(&keys::segment(id), &Segment { contents, holders });
    }
    Ok(txn)
}

fn main() -> Result<()> {
    let [home, segments] =
        std::env::args().skip(1).collect::<Vec<_>>().try_into().ok().context("give HOME SEGMENTS")?;
    let home = Home::new(Path::new(&home))?;
    let tables = segments.parse::<usize>()?.div_ceil(SEGMENTS_PER_TABLE);
    let (_, keys) = tokio::sync::watch::channel(Arc::new(Keys::of_home(&home)?));
    let net = Access::new(&home, &home.config_file()?.config()?, keys, None)?.net();
    let writes = futures_util::stream::iter(0..tables).map(async |number| {
        net.attempt(table_txn(&net, number)?).await?;
        Ok(())
    });
    pts::io::run_main(writes.buffer_unordered(4).try_collect())?
}
