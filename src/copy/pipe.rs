//! Copies a pipe to a file, and a file to a pipe, as one sequence of blocks. Both ends of each are here.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};

use super::account::PROGRESS_EVERY;
use super::directory::{Directory, look_at};
use super::messages::{EndPipe, Failure, Note, Tally};
use super::send::Sending;
use super::sources::SourceItem;
use crate::engine::Receivers;
use crate::engine::blocks::{BlockData, BlockWriter, Blocks, Feed, MOST_OUTSTANDING_BLOCKS};
use crate::engine::sink::{Sink, SinkDriver};
use crate::engine::source::Totals;
use crate::files::target::{Applied, Destination, Guard, Obstacle, Publisher, require_moved};
use crate::io::blocking;
use crate::link::Link;
use crate::store::attributes::{self, read_xattrs};
use crate::store::pipes::{Pipe, cannot_write_output};
use crate::store::{Doing, Staged, cache, companions, content, outlast_lease, stat_of};
use crate::wire::control::{Action, Block, Op};
use crate::wire::request::{Call, route};
use crate::wire::{Attributes, Kind, Meta, RelPath, Timestamp, Violation, one_line};

/// Gives the next chunk, or an empty one at the end. It blocks.
pub(super) type ChunkReader = Box<dyn FnMut() -> Result<Vec<u8>> + Send>;

fn sequence() -> RelPath {
    RelPath::new("pipe").expect("that is a legal name")
}

fn tally_of(totals: &Totals) -> Tally {
    Tally {
        files_sent: 1,
        raw_bytes: totals.raw_bytes.load(Relaxed),
        wire_bytes: totals.wire.bytes(),
        ..Tally::default()
    }
}

/// Returns the number of bytes, once the sink has written them all.
async fn offer_all(feed: &Feed, mut read: ChunkReader) -> Result<u64> {
    let (take, mut chunks) = mpsc::channel(2);
    drop(blocking(move || while take.blocking_send(read()).is_ok() {}));
    let mut offset = 0;
    let mut last = None;
    while let Some(chunk) = chunks.recv().await.transpose()?.filter(|chunk| !chunk.is_empty()) {
        let block = Block { offset, bytes: chunk.len() as u64, compare: false };
        offset = block.range().end;
        last = Some(feed.offer(&sequence(), block, Arc::new(chunk)).await);
    }
    if let Some(last) = last {
        last.written().await?;
    }
    Ok(offset)
}

/// Runs a source's session until `work` is done.
async fn drive(sending: Sending, control: Link, work: impl AsyncFnOnce(&Feed, &Totals) -> Result<()>) -> Result<()> {
    let (source, driver, totals) = sending.into_parts();
    let feed = Feed::new(source, MOST_OUTSTANDING_BLOCKS);
    let log = Arc::default();
    tokio::select! {
        biased;
        done = work(&feed, &totals) => done,
        ended = driver.run(control, "", &log, |_, finished| feed.note_finished(finished)) => bail!(ended.cause),
    }
}

/// Sends a pipe, and has the sink give the file its name.
pub(super) async fn push(sending: Sending, control: Link, mut pipe: Pipe, user: &dyn Fn(Note)) -> Result<()> {
    let read = move || pipe.read_chunk().context("cannot read the input");
    drive(sending, control, async |feed, totals| {
        let telling = async {
            loop {
                tokio::time::sleep(PROGRESS_EVERY).await;
                let tally = Tally { files_sent: 0, ..tally_of(totals) };
                user(Note::Progress { done: tally.raw_bytes, total: 0, tally });
            }
        };
        let bytes = tokio::select! {
            bytes = offer_all(feed, Box::new(read)) => bytes?,
            never = telling => never,
        };
        feed.source.ask(&EndPipe(bytes)).reply().await?;
        user(Note::Done(tally_of(totals)));
        Ok(())
    })
    .await
}

/// Opens a file that is to be read once. What is read cannot be taken back, so any change but growth is an error.
pub(super) fn open_for_pipe(item: &SourceItem) -> Result<(u64, ChunkReader)> {
    let path = item.top.clone();
    let (file, stat) = outlast_lease(|| item.tree.open_file(&path))?;
    ensure!(stat.size > 0 || file.read_at(&mut [0], 0)? == 0, "{path} has contents but no size, as in /proc");
    let guard = content::guard(&file, stat.size)?;
    let mut ranges = content::on_chunk_grid(0..stat.size);
    let read = move || {
        let Some(range) = ranges.next() else { return Ok(Vec::new()) };
        let mut chunk = vec![0; (range.end - range.start) as usize];
        let read = content::read_into(&file, range.start, &mut chunk);
        let now = stat_of(&file)?;
        let is_unchanged =
            now.has_contents_of(&stat) || (now.size > stat.size && content::guard(&file, stat.size)? == guard);
        ensure!(is_unchanged, "{path} changed while it was being read, so the output is incomplete");
        Ok(read.doing("read", &path).map(|()| chunk)?)
    };
    Ok((stat.size, Box::new(read)))
}

/// Sends a file to a caller that writes it to a pipe, and hangs up.
pub(super) async fn supply(sending: Sending, control: Link, read: ChunkReader) -> Result<()> {
    let supplying = drive(sending, control, async |feed, totals| {
        feed.source.tell(&match offer_all(feed, read).await {
            Ok(_) => Note::Done(tally_of(totals)),
            Err(error) => Note::Failure(Failure { path: String::new(), cause: format!("{error:#}") }),
        });
        std::future::pending().await
    });
    // The caller knows how it went.
    let _ = supplying.await;
    Ok(())
}

fn bytes_of(data: BlockData<'_>) -> Result<&[u8]> {
    let BlockData::Bytes { bytes, .. } = data else { bail!(Violation("a pipe has only bytes")) };
    Ok(bytes)
}

/// One sequence of blocks, on its way into a writer.
pub(super) struct PipeSink<W: BlockWriter> {
    pub sink: Sink,
    driver: SinkDriver<Blocks<W>>,
    blocks: Arc<Blocks<W>>,
    writer: Arc<W>,
}

impl<W: BlockWriter> PipeSink<W> {
    pub fn new(writer: W, receivers: Arc<Receivers>) -> Self {
        let writer = Arc::new(writer);
        let blocks = Arc::new(Blocks::new(writer.clone()));
        let (sink, driver) = Sink::new(blocks.clone(), MOST_OUTSTANDING_BLOCKS, receivers);
        Self { sink, driver, blocks, writer }
    }
}

pub(super) struct Output {
    pipe: Pipe,
    fault: Mutex<Option<anyhow::Error>>,
}

impl Output {
    pub fn new(pipe: Pipe) -> Self {
        Self { pipe, fault: Mutex::default() }
    }
}

impl BlockWriter for Output {
    fn write(&self, name: &RelPath, _: &Block, data: BlockData<'_>) -> Result<()> {
        ensure!(*name == sequence(), Violation("a pipe is one sequence"));
        (&self.pipe)
            .write_all(bytes_of(data)?)
            .map_err(|error| anyhow!(self.fault.lock().insert(cannot_write_output(error)).to_string()))
    }
}

impl PipeSink<Output> {
    pub async fn run(self, control: Link, size: u64, user: &dyn Fn(Note)) -> Result<()> {
        let Self { driver, blocks, writer, .. } = self;
        let last_note = SetOnce::new();
        let stop = async { _ = last_note.wait().await };
        let ended =
            driver.run(control, stop, async |call| Err(call.unknown().into()), |note| _ = last_note.set(note)).await;
        match (writer.fault.lock().take(), last_note.into_inner()) {
            (Some(fault), _) => Err(fault),
            (_, Some(done @ Note::Done(_))) if blocks.written_bytes(&sequence()) == Some(size) => {
                user(done);
                Ok(())
            }
            (_, Some(Note::Failure(Failure { cause, .. }))) => bail!(one_line(&cause)),
            _ => bail!("the output is incomplete: {}", ended.cause),
        }
    }
}

/// A pipe's bytes in a staged file.
pub(super) struct Spooled {
    staged: Staged,
    destination: Destination,
    directory: Arc<Directory>,
    path: RelPath,
    /// For a file that replaces none.
    mode: u32,
}

impl BlockWriter for Spooled {
    fn write(&self, name: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        ensure!(*name == sequence(), Violation("a pipe is one sequence"));
        let bytes = bytes_of(data)?;
        if !cache::write_direct(&self.staged.file, bytes, block.offset) {
            self.staged.file.write_all_at(bytes, block.offset).doing("write", &self.path)?;
        }
        Ok(())
    }
}

impl Spooled {
    pub fn new(destination: Destination, directory: Arc<Directory>, path: RelPath, mode: u32) -> Result<Self> {
        ensure!(!path.is_reserved(), "{path} is one of pts's own names");
        directory.check_path(&path)?;
        let staged = destination.staging.stage(&path, |area| area.temporary(&path))?;
        Ok(Self { staged, destination, directory, path, mode })
    }

    /// As with a shell's `>`, a file that is replaced keeps who may use it.
    fn attributes(&self) -> Result<Attributes> {
        let mut attributes = match self.destination.tree.open_file(&self.path) {
            Ok((old, stat)) => Attributes { meta: stat.meta, xattrs: read_xattrs(old)?, under_default_acl: true },
            Err(error) if error.is_denial() => Meta { mode: 0o600, ..stat_of(&self.staged.file)?.meta }.into(),
            Err(_) => Meta { mode: self.mode & 0o666, ..stat_of(&self.staged.file)?.meta }.into(),
        };
        attributes.meta.mtime = Timestamp::now();
        self.directory.alterer.alter(&mut attributes.meta, Kind::File);
        Ok(attributes)
    }

    fn publish(&self, size: u64) -> Result<()> {
        let Self { staged, destination, directory, path, .. } = self;
        destination.check_in_place()?;
        directory.check_path(path)?;
        let mut publisher = Publisher::new(destination, 0o777);
        let found = look_at(&mut publisher, path)?;
        ensure!(
            size > 0 || directory.options.allows_empty_source || found.is_none_or(|found| found.size == 0),
            "the input was empty, as when its writer fails, so {path} stays; add --allow-empty-source if that is meant"
        );
        let inherited = destination.handed_down_to(path)?;
        attributes::apply(&staged.file, &self.attributes()?, &inherited).doing("set the attributes of", path)?;
        staged.file.sync_all().doing("sync", path)?;
        let overwrite = publisher.make_way(path, found, directory.unless_kept(Obstacle::Overwrite))?;
        require_moved(publisher.editor.publish(&staged.entry, path, overwrite)?, path)?;
        // A pipe brings no journal, so any that lies beside a database is the old one's.
        let mut op = Op::new(path.clone(), 0, Action::Nothing);
        op.absent_companions =
            companions::absent_journals(&destination.tree, path, &staged.file, &stat_of(&staged.file)?, |_| false);
        op.absent_companions.iter_mut().for_each(|journal| journal.unsent = None);
        directory.drop_stale_journals(&mut publisher, &op, &Applied::Done)?;
        Ok(publisher.editor.finish().sync()?)
    }

    /// Only a guest removes its staging directory.
    fn tidy(&self, is_guest: bool) {
        self.staged.entry.discard();
        self.destination.staging.tidy();
        if is_guest {
            self.destination.staging.remove_if_empty();
        }
    }
}

impl PipeSink<Spooled> {
    /// Runs until the source hangs up.
    pub async fn run(self, control: Link, is_guest: bool) {
        let Self { driver, blocks, writer, .. } = self;
        let answer = async |call: Call| {
            route!(&call, {
                EndPipe(size) => {
                    ensure!(blocks.written_bytes(&sequence()) == Some(size), "some of the pipe's bytes have not arrived");
                    let spooled = writer.clone();
                    blocking(move || {
                        let published = spooled.publish(size);
                        spooled.tidy(is_guest);
                        published
                    })
                    .await?
                },
            })
        };
        driver.run(control, std::future::pending(), answer, |()| {}).await;
        blocking(move || writer.tidy(is_guest)).await;
    }
}
