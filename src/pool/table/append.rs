//! `pts table append`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::edits::existing;
use super::input::Input;
use super::listing;
use super::pieces::TableReader;
use super::put::{Put, PutSize, UploadedPart};
use super::seam::{Joining, Seam};
use super::snapshot::TableSnapshot;
use crate::pool::commit::Draft;
use crate::pool::format::catalogue::Batch;
use crate::pool::format::{Checksum, checksum};
use crate::pool::records::{Head, Id};
use crate::pool::rows::SAMPLE_BYTES;
use crate::pool::view::TableOpening;
use crate::wire::printable;

/// A table remembers the ids of so many appends.
const MOST_BATCHES: usize = 1000;

pub struct AppendTerms<'a> {
    pub joining: Joining,
    pub id: Option<&'a str>,
}

/// The table has the batch already.
#[derive(Debug, thiserror::Error)]
#[error("that batch was appended before")]
struct Repeated(Checksum);

/// Another append has come first, so these bytes must begin otherwise.
#[derive(Debug, thiserror::Error)]
#[error("another append came first, which changes how this one must begin; nothing was appended, so run this again")]
struct SeamMoved;

/// What an appender stores.
///
/// A long pipe cannot be stored again when the seam moves. So the line end that it needs goes in ahead of it.
#[derive(Clone, Copy, PartialEq)]
enum Share {
    Whole,
    WithoutLead,
    OnlyLead,
}

struct Appender<'a> {
    put: &'a Put<'a>,
    input: Input,
    share: Share,
    joining: Joining,
    id: Option<Checksum>,
    /// The input's beginning. `None` if it is surely appended as it is.
    sample: Option<Vec<u8>>,
    is_named_as_table: bool,
    /// The parts whose files do not clash with the input's.
    checked_parts: BTreeSet<Id>,
}

impl Share {
    fn of(self, seam: Seam) -> Seam {
        match self {
            Self::Whole => seam,
            Self::WithoutLead => Seam { lead: b"", ..seam },
            Self::OnlyLead => Seam { skipped_bytes: 0, ..seam },
        }
    }
}

impl Appender<'_> {
    async fn snapshot(&self, opening: TableOpening) -> Result<TableSnapshot> {
        TableSnapshot::take(self.put.client.net, Some(self.put.lease), self.put.name, opening).await
    }

    /// Returns the seam, and the size of the table that it is for.
    async fn find_seam(&self, head: &Head, opening: TableOpening) -> Result<(Seam, u64)> {
        let Some(input) = self.sample.as_ref().filter(|_| head.data_bytes() > 0) else {
            return Ok((Seam::default(), head.data_bytes()));
        };
        let snapshot = self.snapshot(opening).await?;
        let size = snapshot.head.data_bytes();
        let reader = TableReader::new(self.put.client, &snapshot)?;
        let mut edges = reader.read_small(&[0..size.min(SAMPLE_BYTES), size.saturating_sub(1)..size]).await?;
        let last_byte = edges.pop().context("the table has no end")?;
        let seam = Seam::between(&edges, last_byte, input, self.joining, self.is_named_as_table);
        Ok((seam.with_context(|| format!("nothing was appended to {}", self.put.name))?, size))
    }

    async fn check(&mut self, head: &Head, table: Id) -> Result<()> {
        let Put { client, name, .. } = self.put;
        ensure!(head.table == table, "{name} was replaced meanwhile, and nothing was appended");
        if let Some(batch) = head.batches.iter().find(|batch| Some(batch.id) == self.id) {
            bail!(Repeated(batch.input));
        }
        if let Some(local) = self.input.files().filter(|_| head.is_dir)
            && head.parts.iter().any(|part| !self.checked_parts.contains(&part.id))
        {
            let snapshot = self.snapshot(TableOpening::read(client.net, name).await?).await?;
            snapshot.vouch(client.net).await?;
            if let Some(path) = local.listing.clash(&snapshot.listing(client, &self.checked_parts).await?) {
                bail!("{name} has a {path} already; an append adds files to a directory, so give it a new name");
            }
            self.checked_parts.extend(snapshot.head.part_ids());
        }
        Ok(())
    }

    async fn attempt(&mut self, opening: &TableOpening, table: Id) -> Result<PutSize> {
        let Put { client, lease, name, .. } = *self.put;
        let first = existing(name, opening.head.as_ref())?;
        self.check(first, table).await?;
        let (mut found, mut seam_bytes) = self.find_seam(first, opening.clone()).await?;
        let seam = self.share.of(found);
        if self.share == Share::OnlyLead && seam.lead.is_empty() {
            return Ok(PutSize { data_bytes: 0, stored_bytes: 0 });
        }
        let draft = Draft::open_from(client.net, lease, opening.overview.clone()).await?;
        let listing =
            self.input.files().filter(|_| first.is_dir).map(|local| listing::encode(local.listing.entries.iter()));
        let uploading = self.put.upload(&draft, &self.input, seam, listing, first.copies, first.data_bytes());
        let UploadedPart { part, upload, size } = uploading.await?;
        let batch = match self.id {
            Some(id) => Some(Batch { id, input: self.input.checksum().await? }),
            None => None,
        };
        let edit = async |old: Option<&Head>| {
            let mut head = existing(name, old)?.clone();
            self.check(&head, table).await?;
            ensure!(
                head.copies <= first.copies,
                "COPIES of {name} was raised meanwhile, and nothing was appended; run this again"
            );
            if head.data_bytes() != seam_bytes && self.sample.is_some() {
                // If the table is longer still by now, this try at the commit fails anyway.
                (found, seam_bytes) = self.find_seam(&head, TableOpening::read(client.net, name).await?).await?;
                ensure!(self.share.of(found) == seam, SeamMoved);
            }
            if self.share == Share::WithoutLead && !found.lead.is_empty() {
                // The table is longer after this, so this try at the commit fails, and the next finds no lead.
                Box::pin(self.end_last_row(table)).await?;
            }
            head.parts.push(part);
            head.meta.mtime = head.meta.mtime.max(self.input.meta().mtime);
            head.batches.extend(batch);
            head.batches.drain(..head.batches.len().saturating_sub(MOST_BATCHES));
            Ok(Some(head))
        };
        draft.commit(client.net, name, upload, edit).await.map(|()| size)
    }

    /// Tries again for as long as other appends move the seam.
    async fn persist(&mut self, mut opening: TableOpening, table: Id) -> Result<PutSize> {
        loop {
            match self.attempt(&opening, table).await {
                Err(error) if error.is::<SeamMoved>() && self.input.can_be_read_again() => {}
                outcome => return outcome,
            }
            opening = TableOpening::read(self.put.client.net, self.put.name).await?;
        }
    }

    async fn end_last_row(&self, table: Id) -> Result<PutSize> {
        let mut appender = Self {
            input: Input::Short(Vec::new()),
            share: Share::OnlyLead,
            id: None,
            sample: self.sample.clone(),
            checked_parts: BTreeSet::new(),
            ..*self
        };
        appender.persist(TableOpening::read(self.put.client.net, self.put.name).await?, table).await
    }
}

/// `None` if the table has the batch already.
pub async fn append(put: &Put<'_>, AppendTerms { joining, id }: AppendTerms<'_>) -> Result<Option<PutSize>> {
    let name = put.name;
    let first = existing(name, put.opening.head.as_ref())?;
    let input = Input::open(put.path).await?;
    ensure!(first.is_dir || !input.is_dir(), "{name} is a file, so only a file can be appended to it");
    ensure!(!first.is_dir || input.files().is_some(), "{name} is a directory, and a pipe has no name; append a file");
    let extension = put.path.extension().unwrap_or_default();
    let is_named_as_table = ["csv", "tsv"].iter().any(|known| extension.eq_ignore_ascii_case(known));
    let may_be_rows = |sample: &Vec<u8>| joining != Joining::Judged || is_named_as_table || !sample.contains(&0);
    let sample = if first.is_dir || joining == Joining::Raw { None } else { Some(input.sample().await?) };
    let mut appender = Appender {
        put,
        share: if input.can_be_read_again() { Share::Whole } else { Share::WithoutLead },
        input,
        joining,
        id: id.map(|id| checksum(id.as_bytes())),
        sample: sample.filter(may_be_rows),
        is_named_as_table,
        checked_parts: BTreeSet::new(),
    };
    let error = match appender.persist(put.opening.clone(), first.table).await {
        Ok(size) => return Ok(Some(size)),
        Err(error) => error,
    };
    let Repeated(earlier) = error.downcast()?;
    ensure!(
        earlier == appender.input.checksum().await?,
        "the batch {} was appended to {name} with other bytes, so nothing was appended; give these another --id",
        printable(id.unwrap_or_default())
    );
    Ok(None)
}
