//! `pts table put` and `pts table append`.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::edits::existing;
use super::listing;
use super::local::Local;
use super::snapshot::Snapshot;
use super::upload::{Span, Uploader};
use super::{in_parallel, segment_bytes};
use crate::codec::Method;
use crate::engine::Placement;
use crate::io::blocking;
use crate::pool::catalogue::{Lease, keys};
use crate::pool::commit::{Draft, Upload};
use crate::pool::plan::Placer;
use crate::pool::records::{Head, Part, StoredMeta};
use crate::pool::settings::{Scope, TableName};
use crate::pool::{Net, World};
use crate::wire::printable;

/// 64 TiB of data.
const MOST_SEGMENTS: u64 = 1 << 18;

pub struct Put<'a> {
    pub net: &'a Net,
    pub lease: Lease,
    pub placement: &'a Placement,
    pub name: &'a TableName,
    pub path: &'a Path,
    pub method: Method,
}

/// The file bytes, and what one copy of them takes.
type Stored = (u64, u64);

impl Put<'_> {
    async fn list(&self) -> Result<Arc<Local>> {
        let path = self.path.to_owned();
        blocking(move || Local::list(&path))
            .await
            .map(Arc::new)
            .with_context(|| format!("cannot store {}", printable(self.path.as_os_str().as_encoded_bytes())))
    }

    /// `table_bytes` is what the table has already.
    async fn upload(
        &self,
        draft: &Draft,
        local: &Arc<Local>,
        listing: Option<Vec<u8>>,
        copies: u8,
        table_bytes: u64,
    ) -> Result<(Part, Upload, Stored)> {
        draft.overview.check_room_for(copies)?;
        let data_bytes = local.listing.data_bytes();
        let step = segment_bytes(table_bytes.saturating_add(data_bytes));
        ensure!(
            data_bytes / step < MOST_SEGMENTS,
            "at most 64 TiB can be stored at once; put some, and append the rest"
        );
        let cuts =
            |bytes: u64| (0..bytes.max(1)).step_by(step as usize).map(move |start| start..bytes.min(start + step));
        let listing_cuts = listing.iter().flat_map(|listing| cuts(listing.len() as u64));
        let mut spans: Vec<_> = listing_cuts.map(|cut| Span::Listing(cut.start as usize..cut.end as usize)).collect();
        let listing_segments = spans.len() as u32;
        spans.extend(cuts(data_bytes).map(Span::Data));
        let part = Part { id: draft.id, listing_segments, segments: spans.len() as u32, data_bytes };
        let uploader = Arc::new(Uploader {
            intent: draft.id,
            lease: self.lease,
            delivered_bytes: Default::default(),
            local: local.clone(),
            listing: listing.unwrap_or_default(),
            spans,
            method: self.method,
            holders_wanted: usize::from(copies) + 1,
            roster: draft.overview.roster.clone(),
            placer: Placer::new(draft.overview.active()).into(),
            faults: Default::default(),
            strays: Default::default(),
        });
        let stored = in_parallel(
            &self.net.access,
            self.placement,
            part.segments as usize,
            uploader.clone(),
            async |net: &Net, uploader: &Uploader, index| uploader.store(net, index).await,
        );
        let confirmed = async {
            let mut segments = stored.await?;
            if segments.len() > 1 {
                uploader.confirm(self.net, &mut segments).await?;
            }
            let local = local.clone();
            blocking(move || local.confirm_readings()).await.map(|()| segments)
        };
        let segments = match confirmed.await {
            Ok(segments) => segments,
            Err(error) => bail!(
                self.net
                    .get(&keys::freeze())
                    .await
                    .ok()
                    .flatten()
                    .map_or(error, Into::into)
                    .context(format!("{} was not changed", self.name))
            ),
        };
        uploader.faults.lock().iter().for_each(|fault| tracing::warn!("other workers stood in for {fault}"));
        let (stored_bytes, strays) =
            (segments.iter().map(|segment| segment.contents.stored_bytes).sum(), uploader.strays.lock().clone());
        Ok((part, Upload { segments, strays }, (data_bytes, stored_bytes)))
    }
}

pub async fn put(put: &Put<'_>, scope: Scope, replace: bool) -> Result<Stored> {
    let Put { net, lease, name, .. } = *put;
    let check = |old: Option<&Head>| {
        ensure!(
            old.is_none() || replace,
            "the table {name} exists; add --replace to replace it, or use `pts table append`"
        );
        Ok(())
    };
    check(net.get(&keys::head(name)).await?.as_ref())?;
    let local = put.list().await?;
    let draft = Draft::open(net, lease).await?;
    let copies = scope.copies.unwrap_or(draft.overview.settings.copies(name));
    let top = Some(&local.top).filter(|top| !top.xattrs.is_empty());
    let files = if local.is_dir() { &local.listing.entries[..] } else { &[] };
    let listing = (local.is_dir() || top.is_some()).then(|| listing::encode(top.into_iter().chain(files)));
    let (part, upload, stored) = put.upload(&draft, &local, listing, copies, 0).await?;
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
    draft.commit(net, name, upload, async |old| check(old).map(|()| Some(head.clone()))).await.map(|()| stored)
}

pub async fn append(put: &Put<'_>) -> Result<Stored> {
    let Put { net, lease, name, .. } = *put;
    let (local, found) = (put.list().await?, net.get(&keys::head(name)).await?);
    let first = existing(name, found.as_ref())?;
    ensure!(first.is_dir || !local.is_dir(), "{name} is a file, so only a file can be appended to it");
    let mut checked = BTreeSet::new();
    let mut check = async |head: &Head| {
        ensure!(head.table == first.table, "{name} was replaced meanwhile, and nothing was appended");
        if head.is_dir && head.parts.iter().any(|part| !checked.contains(&part.id)) {
            let snapshot = Snapshot::take(net, Some(lease), name).await?;
            if let Some(path) = local.listing.clash(&snapshot.listing(net, put.placement, &checked).await?) {
                bail!("{name} has a {path} already; an append adds files to a directory, so give it a new name");
            }
            checked.extend(snapshot.head.parts.iter().map(|part| part.id));
        }
        Ok(())
    };
    check(first).await?;
    let draft = Draft::open(net, lease).await?;
    let listing = first.is_dir.then(|| listing::encode(local.listing.entries.iter()));
    let (part, upload, stored) = put.upload(&draft, &local, listing, first.copies, first.data_bytes()).await?;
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
        .map(|()| stored)
}
