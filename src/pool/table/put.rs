//! `pts table put` and `pts table append`.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::blocks::{SegmentSpan, TableSection};
use super::client::TableClient;
use super::edits::existing;
use super::holders::Holders;
use super::listing;
use super::local::Local;
use super::snapshot::TableSnapshot;
use super::upload::{SourceFault, Uploader};
use crate::io::blocking;
use crate::pool::catalogue::{Lease, keys};
use crate::pool::commit::{Draft, Upload};
use crate::pool::plan::{Placer, segment_bytes};
use crate::pool::records::{Head, Id, Part, StoredMeta};
use crate::pool::settings::{Scope, TableName};
use crate::pool::view::TableOpening;
use crate::pool::world::World;
use crate::wire::{encode, fingerprint, hash, printable};

/// 64 TiB of data.
const MOST_SEGMENTS: u64 = 1 << 18;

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
struct UploadedPart {
    part: Part,
    upload: Upload,
    size: PutSize,
}

/// Even an empty section gets a segment.
fn cut_into_spans(section: &TableSection, section_bytes: u64, step_bytes: u64) -> impl Iterator<Item = SegmentSpan> {
    let span =
        move |start| SegmentSpan { section: section.clone(), range: start..section_bytes.min(start + step_bytes) };
    (0..section_bytes.max(1)).step_by(step_bytes as usize).map(span)
}

impl Put<'_> {
    async fn list(&self) -> Result<Arc<Local>> {
        let path = self.path.to_owned();
        blocking(move || Local::list(&path))
            .await
            .map(Arc::new)
            .with_context(|| format!("cannot store {}", printable(self.path.as_os_str().as_encoded_bytes())))
    }

    /// The same for each run of this command on this host. It only finds frames to compare, and vouches for none.
    fn resume_key(&self) -> Result<u64> {
        let host = rustix::system::uname();
        let path = std::path::absolute(self.path)?;
        Ok(fingerprint(&(self.name, host.nodename().to_bytes(), path.as_os_str().as_encoded_bytes())))
    }

    /// `table_bytes` is what the table has already.
    async fn upload(
        &self,
        draft: &Draft,
        local: &Arc<Local>,
        listing: Option<Vec<u8>>,
        copies: u8,
        table_bytes: u64,
    ) -> Result<UploadedPart> {
        draft.overview.check_room_for(copies)?;
        let data_bytes = local.listing.data_bytes();
        let step_bytes = segment_bytes(table_bytes.saturating_add(data_bytes));
        ensure!(
            data_bytes / step_bytes < MOST_SEGMENTS,
            "at most 64 TiB can be stored at once; put some, and append the rest"
        );
        let mut spans = Vec::new();
        if let Some(listing) = listing {
            let listing_bytes = listing.len() as u64;
            spans.extend(cut_into_spans(&TableSection::Listing(listing.into()), listing_bytes, step_bytes));
        }
        let listing_segments = spans.len() as u32;
        spans.extend(cut_into_spans(&TableSection::Data(local.clone()), data_bytes, step_bytes));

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
        let upload = match store(draft.id, &spans, local, &holders).await {
            Ok(upload) => upload,
            Err(error) => return Err(self.explain(error).await),
        };
        let stored_bytes = upload.segments.iter().map(|segment| segment.contents.stored_bytes).sum();
        let part = Part { id: draft.id, listing_segments, segments: spans.len() as u32, data_bytes };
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

async fn store(intent: Id, spans: &[SegmentSpan], local: &Arc<Local>, holders: &Holders<'_>) -> Result<Upload> {
    let upload = match Uploader::new(intent, spans, holders).upload().await {
        Ok(upload) => upload,
        Err(error) => {
            if error.is::<SourceFault>() || holders.has_any_halted() {
                holders.discard_segments().await;
            }
            return Err(error);
        }
    };
    let local = local.clone();
    blocking(move || local.confirm_readings()).await?;
    for fault in holders.fault_messages() {
        tracing::warn!("other workers stood in for {fault}");
    }
    Ok(upload)
}

pub async fn put(put: &Put<'_>, scope: Scope, replace: bool) -> Result<PutSize> {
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
    let local = put.list().await?;
    let draft = Draft::open_from(net, lease, put.opening.overview.clone()).await?;
    let copies = scope.copies.unwrap_or(draft.overview.settings.copies(name));
    let top = Some(&local.top).filter(|top| !top.xattrs.is_empty());
    let files = if local.is_dir() { &local.listing.entries[..] } else { &[] };
    let listing = (local.is_dir() || top.is_some()).then(|| listing::encode(top.into_iter().chain(files)));
    let UploadedPart { part, upload, size } = put.upload(&draft, &local, listing, copies, 0).await?;
    let head = Head {
        name: name.clone(),
        table: net.fresh_id(),
        version: 0,
        is_dir: local.is_dir(),
        meta: local.meta_without_acl(),
        copies,
        policy: scope.policy,
        parts: vec![part],
    };
    draft.commit(net, name, upload, async |old| check(old).map(|()| Some(head.clone()))).await.map(|()| size)
}

pub async fn append(put: &Put<'_>) -> Result<PutSize> {
    let Put { client, lease, name, .. } = *put;
    let net = client.net;
    let local = put.list().await?;
    let first = existing(name, put.opening.head.as_ref())?;
    ensure!(first.is_dir || !local.is_dir(), "{name} is a file, so only a file can be appended to it");
    let mut checked = BTreeSet::new();
    let mut check = async |head: &Head| {
        ensure!(head.table == first.table, "{name} was replaced meanwhile, and nothing was appended");
        if head.is_dir && head.parts.iter().any(|part| !checked.contains(&part.id)) {
            let snapshot = TableSnapshot::take(net, Some(lease), name, TableOpening::read(net, name).await?).await?;
            snapshot.vouch(net).await?;
            if let Some(path) = local.listing.clash(&snapshot.listing(client, &checked).await?) {
                bail!("{name} has a {path} already; an append adds files to a directory, so give it a new name");
            }
            checked.extend(snapshot.head.parts.iter().map(|part| part.id));
        }
        Ok(())
    };
    check(first).await?;
    let draft = Draft::open_from(net, lease, put.opening.overview.clone()).await?;
    let listing = first.is_dir.then(|| listing::encode(local.listing.entries.iter()));
    let UploadedPart { part, upload, size } =
        put.upload(&draft, &local, listing, first.copies, first.data_bytes()).await?;
    draft
        .commit(net, name, upload, async |old| {
            let mut head = existing(name, old)?.clone();
            check(&head).await?;
            ensure!(
                head.copies <= first.copies,
                "COPIES of {name} was raised meanwhile, and nothing was appended; run this again"
            );
            head.parts.push(part);
            head.meta.mtime = head.meta.mtime.max(StoredMeta::from(local.top.meta).mtime);
            Ok(Some(head))
        })
        .await
        .map(|()| size)
}
