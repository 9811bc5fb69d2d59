//! `pts table put`, and the storing of one part, which an append shares.

use std::path::Path;

use anyhow::{Result, ensure};
use futures_util::{Stream, StreamExt, stream};

use super::blocks::{SegmentSpan, TableSection};
use super::client::TableClient;
use super::holders::Holders;
use super::input::{Input, cut_into_spans};
use super::listing;
use super::seam::Seam;
use super::upload::{SourceFault, Uploader};
use crate::io::blocking;
use crate::pool::catalogue::{Lease, keys};
use crate::pool::commit::{Draft, Upload};
use crate::pool::plan::{Placer, segment_bytes};
use crate::pool::records::{Head, Id, Part};
use crate::pool::settings::{Scope, TableName};
use crate::pool::view::TableOpening;
use crate::pool::world::World;
use crate::wire::{encode, fingerprint, hash};

pub struct Put<'a> {
    pub client: &'a TableClient<'a>,
    pub lease: Lease,
    pub name: &'a TableName,
    pub path: &'a Path,
    pub opening: TableOpening,
}

pub struct PutSize {
    pub data_bytes: u64,
    /// What one copy of the data takes.
    pub stored_bytes: u64,
}

/// A part that is durable on its holders, and not committed yet.
pub(super) struct UploadedPart {
    pub part: Part,
    pub upload: Upload,
    pub size: PutSize,
}

impl Put<'_> {
    /// The same for each run of this command on this host. It only finds frames to compare, and vouches for none.
    fn resume_key(&self) -> Result<u64> {
        let host = rustix::system::uname();
        let path = std::path::absolute(self.path)?;
        Ok(fingerprint(&(self.name, host.nodename().to_bytes(), path.as_os_str().as_encoded_bytes())))
    }

    /// `table_bytes` is what the table has already.
    pub(super) async fn upload(
        &self,
        draft: &Draft,
        input: &Input,
        seam: Seam,
        listing: Option<Vec<u8>>,
        copies: u8,
        table_bytes: u64,
    ) -> Result<UploadedPart> {
        draft.overview.check_room_for(copies)?;
        let cut = |listing: Vec<u8>| {
            let bytes = listing.len() as u64;
            cut_into_spans(TableSection::holding(listing), Seam::default(), bytes, segment_bytes(bytes))
        };
        let listing_spans: Vec<_> = listing.into_iter().flat_map(cut).map(Ok).collect();
        let listing_segments = listing_spans.len();
        let spans = stream::iter(listing_spans).chain(input.spans(seam, table_bytes)?);
        let holders = Holders {
            net: self.client.net,
            pipeline: &self.client.start_pipeline()?,
            lease: self.lease,
            resume_key: self.resume_key()?,
            placement_seed: Id(hash(&encode(&(self.name, table_bytes)))),
            wanted_count: usize::from(copies) + 1,
            roster: &draft.overview.roster,
            placer: Placer::new(draft.overview.active()).into(),
            sessions: Default::default(),
            faults: Default::default(),
            written_blocks: Default::default(),
        };
        let upload = match store(draft.id, spans, input, &holders).await {
            Ok(upload) => upload,
            Err(error) => return Err(self.explain(error).await),
        };
        let stored_bytes = upload.segments.iter().map(|segment| segment.contents.stored_bytes).sum();
        let data_bytes = upload.segments[listing_segments..].iter().map(|segment| segment.contents.raw_bytes).sum();
        let segments = upload.segments.len() as u32;
        let part = Part { id: draft.id, listing_segments: listing_segments as u32, segments, data_bytes };
        Ok(UploadedPart { part, upload, size: PutSize { data_bytes, stored_bytes } })
    }

    /// A frozen pool makes every worker fail, and is then the cause to name.
    async fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let cause = match self.client.net.get(&keys::freeze()).await {
            Ok(Some(freeze)) => freeze.into(),
            _ => error,
        };
        cause.context(format!("{} was not changed", self.name))
    }
}

async fn store(
    intent: Id,
    spans: impl Stream<Item = Result<SegmentSpan>>,
    input: &Input,
    holders: &Holders<'_>,
) -> Result<Upload> {
    let upload = match Uploader::new(intent, holders).upload(spans).await {
        Ok(upload) => upload,
        Err(error) => {
            if error.is::<SourceFault>() || holders.has_any_halted() {
                holders.discard_segments().await;
            }
            return Err(error);
        }
    };
    if let Some(local) = input.files().cloned() {
        blocking(move || local.confirm_readings()).await?;
    }
    for fault in holders.fault_messages() {
        tracing::warn!("other workers stood in for {fault}");
    }
    Ok(upload)
}

pub async fn put(put: &Put<'_>, scope: Scope, replace: bool, allows_empty_pipe: bool) -> Result<PutSize> {
    let Put { client, lease, name, .. } = *put;
    let net = client.net;
    let check = |old: Option<&Head>| {
        ensure!(
            old.is_none() || replace,
            "the table {name} exists; add --replace to replace it, or use `pts table append`"
        );
        Ok(())
    };
    // The commit checks again. This early look only spares a useless upload.
    if !replace {
        check(put.opening.head.as_ref())?;
    }
    let input = Input::open(put.path).await?;
    let would_lose_data = put.opening.head.as_ref().is_some_and(|old| old.data_bytes() > 0);
    ensure!(
        input.files().is_some() || allows_empty_pipe || !would_lose_data || !input.sample().await?.is_empty(),
        "the input was empty, as when its writer fails, so {name} stays; add --allow-empty-source if that is meant"
    );
    let draft = Draft::open_from(net, lease, put.opening.overview.clone()).await?;
    let copies = scope.copies.unwrap_or(draft.overview.settings.copies(name));
    let listing = input.files().and_then(|local| {
        let top = Some(&local.top).filter(|top| !top.xattrs.is_empty());
        let files = if local.is_dir() { &local.listing.entries[..] } else { &[] };
        (local.is_dir() || top.is_some()).then(|| listing::encode(top.into_iter().chain(files)))
    });
    let UploadedPart { part, upload, size } = put.upload(&draft, &input, Seam::default(), listing, copies, 0).await?;
    let head = Head {
        name: name.clone(),
        table: net.fresh_id(),
        version: 0,
        is_dir: input.is_dir(),
        meta: input.meta(),
        copies,
        policy: scope.policy,
        parts: vec![part],
        batches: Vec::new(),
    };
    draft.commit(net, name, upload, async |old| check(old).map(|()| Some(head.clone()))).await.map(|()| size)
}
