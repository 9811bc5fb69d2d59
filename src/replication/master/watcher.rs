//! The one thread that writes the index: events for speed, scans for truth.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::OFlags;

use super::events::{Event, Events};
use super::hold::LOOK_EVERY;
use super::index::{Node, Nodes};
use super::recorder::{Farewell, Looked, Reason, Recorder, Seen, probe};
use super::scan::Scan;
use super::{Master, Rules, prune};
use crate::wire::{RelPath, Stat};

const EVENTS_PER_STEP: usize = 512;
const SCANNED_PER_STEP: usize = 512;
/// A scan up to about this size keeps its place in the order, ahead of later events. A larger one
/// goes on in the background, so that live changes do not wait for it.
const SCANNED_AT_ONCE: usize = 30_000;
const TRIMMED_PER_STEP: usize = 512;
const FLUSH_EVERY: Duration = Duration::from_secs(2);
/// After this many steps without a pause, writes are left to pile up a little between looks.
const BUSY_STREAK: u32 = 200;
const BUSY_PAUSE: Duration = Duration::from_millis(1);

/// The least time between two scans, and that time as a multiple of a scan's own length.
const RESCAN: (Duration, u32) = (Duration::from_secs(60), 300);
const RESCAN_WITHOUT_EVENTS: (Duration, u32) = (Duration::from_secs(2), 10);

/// The journal before and after a scan.
pub struct Scanned {
    pub last_before: u64,
    pub heads_after: [u64; 2],
    /// Part of the tree is where a write through a mapping may leave no stamp.
    pub has_unstamped_writes: bool,
}

pub enum Opened {
    File(File, Stat),
    Gone {
        vanished: bool,
    },
    /// It is not where the index has it, and no event says why.
    Lost {
        look_at: RelPath,
    },
    Unreadable(crate::store::Error),
}

enum Command {
    Scan(Vec<RelPath>, Sender<Scanned>),
    Open(u64, Sender<Opened>),
    Prune(Vec<Node>, prune::Terms, Sender<Vec<Result<(), prune::Spared>>>),
    /// Only wakes it. It reads the rules before every step.
    RulesChanged,
    Stop,
}

/// The way to the watcher's thread. Calls block until it has answered.
pub struct Handle {
    commands: Sender<Command>,
    doorbell: Arc<OwnedFd>,
    /// Why the watcher ended, once it has.
    ending: OnceLock<String>,
}

pub struct Mailbox {
    commands: Receiver<Command>,
    doorbell: Arc<OwnedFd>,
}

impl Handle {
    pub fn new() -> Result<(Self, Mailbox)> {
        let doorbell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, commands) = unbounded();
        Ok((
            Self { commands: sender, doorbell: doorbell.clone(), ending: OnceLock::new() },
            Mailbox { commands, doorbell },
        ))
    }

    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    fn call<T>(&self, command: impl FnOnce(Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = bounded(1);
        self.send(command(reply));
        answer.recv().map_err(|_| self.why_stopped())
    }

    pub fn ending(&self) -> Option<&String> {
        self.ending.get()
    }

    /// Call only once the watcher is ending.
    pub fn why_stopped(&self) -> anyhow::Error {
        anyhow!(self.ending.wait().clone())
    }

    /// Returns once the journal has every change made under these paths before the call.
    /// A fault can hold that up, so `may_go_on` is asked from time to time.
    pub fn scan(&self, tops: &[RelPath], may_go_on: &dyn Fn() -> Result<()>) -> Result<Scanned> {
        let (reply, answer) = bounded(1);
        self.send(Command::Scan(tops.to_vec(), reply));
        loop {
            match answer.recv_timeout(Duration::from_secs(1)) {
                Err(RecvTimeoutError::Timeout) => may_go_on()?,
                answered => return answered.map_err(|_| self.why_stopped()),
            }
        }
    }

    /// Opens a node's file wherever it is by now.
    pub fn open(&self, node: u64) -> Result<Opened> {
        self.call(|reply| Command::Open(node, reply))
    }

    pub fn prune(&self, nodes: Vec<Node>, terms: prune::Terms) -> Result<Vec<Result<(), prune::Spared>>> {
        self.call(|reply| Command::Prune(nodes, terms, reply))
    }

    pub fn rules_changed(&self) {
        self.send(Command::RulesChanged);
    }

    pub fn stop(&self) {
        self.send(Command::Stop);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Startup,
    Routine,
    /// Events brought a directory that was too large to scan at once, or were lost. This many
    /// had been taken by then.
    Event(u64),
    Request(u64),
}

struct Request {
    id: u64,
    tops: Vec<RelPath>,
    /// Known once the events that came before the request are applied.
    last_before: Option<u64>,
    /// The events that must be applied before the next stage.
    heard: u64,
    reply: Sender<Scanned>,
}

struct Watcher<'a> {
    master: &'a Master,
    rules: Arc<Rules>,
    events: Events,
    scans: VecDeque<(Purpose, Scan)>,
    requests: Vec<Request>,
    last_request: u64,
    /// The first scan has ended. It is complete once this many events have taken effect.
    warm_after: Option<u64>,
    next_rescan: Instant,
    /// When the index is next written to disk, if it has changed.
    next_flush: Option<Instant>,
    trimming: bool,
    /// A path that could not be looked at for a reason that may pass, and when to try again. Nothing
    /// that happened later is journalled meanwhile.
    held_at: Option<(RelPath, Instant)>,
    flushed_positions: Vec<(String, [u64; 2])>,
}

pub fn run(master: &Master, mailbox: Mailbox) -> Result<()> {
    let ended = new_watcher(master).work(&mailbox).map_err(|error| master.explain_index_failure(&error));
    let cause = ended.as_ref().err().map(ToString::to_string);
    let _ = master.watcher.ending.set(cause.unwrap_or("this node stopped being the master of that DATA_DIR".into()));
    ended
}

fn new_watcher(master: &Master) -> Watcher<'_> {
    let rules = master.rules();
    Watcher {
        master,
        events: Events::new(rules.exclude.clone()),
        rules,
        scans: [(Purpose::Startup, Scan::new(RelPath::ROOT))].into(),
        requests: Vec::new(),
        last_request: 0,
        warm_after: None,
        next_rescan: Instant::now() + RESCAN.0,
        next_flush: None,
        trimming: false,
        held_at: None,
        flushed_positions: Vec::new(),
    }
}

fn overlap(one: &RelPath, other: &RelPath) -> bool {
    one.is_within(other) || other.is_within(one)
}

impl Watcher<'_> {
    fn work(&mut self, mailbox: &Mailbox) -> Result<()> {
        let mut streak = 0;
        loop {
            let idle_since = Instant::now();
            self.sleep(&mailbox.doorbell);
            streak = if idle_since.elapsed() < BUSY_PAUSE { streak + 1 } else { 0 };
            let commands: Vec<_> = mailbox.commands.try_iter().collect();
            self.adopt_rules();
            self.events.pump()?;
            let stopping = commands.iter().any(|command| matches!(command, Command::Stop));
            self.step()?;
            commands.into_iter().try_for_each(|command| self.obey(command))?;
            self.serve_requests()?;
            if stopping {
                return self.flush();
            }
            self.keep_house()?;
            if streak > BUSY_STREAK && self.scans.is_empty() && self.events.due_in().is_none() {
                std::thread::sleep(BUSY_PAUSE);
            }
        }
    }

    fn sleep(&self, doorbell: &OwnedFd) {
        let busy = self.trimming || !self.scans.is_empty();
        let chores =
            self.next_flush.unwrap_or(self.next_rescan).min(self.next_rescan).saturating_duration_since(Instant::now());
        let timeout = if busy { Duration::ZERO } else { self.events.due_in().unwrap_or(chores).min(FLUSH_EVERY) };
        let is_held = self.held_at.is_some();
        let timeout = if is_held { LOOK_EVERY } else { timeout };
        let descriptors = [Some(doorbell.as_fd()), self.events.watches.descriptor().filter(|_| !is_held)];
        let mut waiting: Vec<_> =
            descriptors.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut waiting, timeout.try_into().ok().as_ref());
        let _ = rustix::io::read(doorbell, &mut [0; 8]);
    }

    fn adopt_rules(&mut self) {
        let rules = self.master.rules();
        if rules.exclude != self.rules.exclude {
            self.events.exclude = rules.exclude.clone();
            self.scans.push_back((Purpose::Routine, Scan::new(RelPath::ROOT)));
        }
        self.rules = rules;
    }

    fn record<T>(
        &mut self,
        work: impl FnOnce(&mut Recorder<'_, '_>, &mut VecDeque<(Purpose, Scan)>) -> Result<T>,
    ) -> Result<T> {
        self.adopt_rules();
        let (result, changed) = self.master.index.write(|index| {
            let before = index.counters;
            let result = work(
                &mut Recorder { master: self.master, rules: &self.rules, index, events: &mut self.events },
                &mut self.scans,
            )?;
            Ok((result, index.counters != before))
        })?;
        if changed {
            self.master.wake_feeders();
            self.next_flush.get_or_insert(Instant::now() + FLUSH_EVERY);
        }
        Ok(result)
    }

    fn hold_at(&mut self, path: Option<RelPath>) {
        self.held_at = path.map(|path| (path, Instant::now() + LOOK_EVERY));
        self.master.note_held_at(self.held_at.as_ref().map(|(path, _)| path));
    }

    /// Whether a scan of everything is still finding changes that came before the queued events.
    fn must_scan_first(&self) -> bool {
        let root_scans = || self.scans.iter().filter(|(_, scan)| scan.top.is_root());
        let is_any_running = root_scans().any(|(_, scan)| scan.has_begun());
        root_scans().any(|(purpose, scan)| {
            let is_catching_up = matches!(purpose, Purpose::Startup | Purpose::Event(_));
            is_catching_up && scan.spent < SCANNED_AT_ONCE && (scan.has_begun() || !is_any_running)
        })
    }

    fn step(&mut self) -> Result<()> {
        if let Some((path, _)) = self.held_at.take_if(|(_, next_try)| Instant::now() >= *next_try) {
            self.record(|recorder, _| Scan::new(path.clone()).advance(recorder, usize::MAX))?;
            self.hold_at(Some(path).filter(|path| self.master.has_passing_fault(path)));
        }
        if self.held_at.is_none() && !self.must_scan_first() && self.events.due_in().is_some_and(|due| due.is_zero()) {
            let unavailable = self.record(apply_events)?;
            self.hold_at(unavailable);
        }
        if self.held_at.is_some() {
            return Ok(());
        }
        let Some((purpose, mut scan)) = self.scans.pop_front() else { return Ok(()) };
        // A second scan of everything would only halve the speed of the first.
        let waits = scan.top.is_root()
            && !scan.has_begun()
            && purpose != Purpose::Startup
            && self.scans.iter().any(|(_, other)| other.top.is_root() && other.has_begun());
        if waits || !self.record(|recorder, _| scan.advance(recorder, SCANNED_PER_STEP))? {
            self.scans.push_back((purpose, scan));
            return Ok(());
        }
        if purpose == Purpose::Startup {
            self.warm_after = Some(self.events.heard());
        }
        if matches!(purpose, Purpose::Startup | Purpose::Routine) {
            let (least, multiple) =
                if self.events.watches.has_gaps || self.master.is_remote { RESCAN_WITHOUT_EVENTS } else { RESCAN };
            self.next_rescan = Instant::now() + least.max(scan.started.elapsed() * multiple).min(RESCAN.0 * 60);
        }
        let heard = self.events.heard();
        self.requests
            .iter_mut()
            .filter(|request| purpose == Purpose::Request(request.id))
            .for_each(|request| request.heard = heard);
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Scan(tops, reply) => {
                self.last_request += 1;
                self.requests.push(Request {
                    id: self.last_request,
                    tops,
                    last_before: None,
                    heard: self.events.heard(),
                    reply,
                });
            }
            Command::Open(node, reply) => drop(reply.send(self.open(node)?)),
            Command::Prune(nodes, terms, reply) => {
                let outcomes =
                    self.record(|recorder, _| nodes.iter().map(|node| prune::delete(recorder, node, terms)).collect())?;
                let _ = reply.send(outcomes);
            }
            Command::RulesChanged | Command::Stop => {}
        }
        Ok(())
    }

    fn open(&mut self, id: u64) -> Result<Opened> {
        let node = match self.master.index.read()?.node(id)? {
            Some(node) if node.gone.is_none() => node,
            gone => {
                return Ok(Opened::Gone {
                    vanished: gone.and_then(|node| node.gone).is_some_and(|gone| gone.vanished),
                });
            }
        };
        let open =
            |dir: &crate::store::Dir, path: &RelPath| Ok(Some((dir.open(path, OFlags::RDONLY)?, dir.identity(path))));
        Ok(match probe(self.master, &mut self.events, &node.path, open)? {
            Seen::There { what: ((file, stat), identity), replaced }
                if replaced || (stat.inode, identity) == (node.stat.inode, node.identity) =>
            {
                Opened::File(file, stat)
            }
            Seen::There { .. } | Seen::Missing => {
                // After a start or an overflow, only a scan of everything can tell where it went.
                let widely = self.scans.iter().any(|(purpose, scan)| {
                    scan.top.is_root() && matches!(purpose, Purpose::Startup | Purpose::Event(_))
                });
                Opened::Lost { look_at: if widely { RelPath::ROOT } else { node.path } }
            }
            Seen::Deleted => Opened::Gone { vanished: true },
            Seen::Superseded => Opened::Gone { vanished: false },
            Seen::Unreadable(error) => Opened::Unreadable(error),
        })
    }

    /// Whether the first `heard` events, and the scans that they led to under `tops`, have taken effect.
    fn has_applied(&self, heard: u64, tops: &[RelPath]) -> bool {
        let is_pending = |(purpose, scan): &(Purpose, Scan)| {
            matches!(purpose, Purpose::Event(at) if *at <= heard) && tops.iter().any(|top| overlap(top, &scan.top))
        };
        self.events.has_applied(heard) && !self.scans.iter().any(is_pending)
    }

    fn serve_requests(&mut self) -> Result<()> {
        if self.warm_after.is_some_and(|heard| self.has_applied(heard, &[RelPath::ROOT])) {
            self.warm_after = None;
            self.master.cold.store(false, Relaxed);
        }
        for mut request in std::mem::take(&mut self.requests) {
            let is_scanning = self.scans.iter().any(|(purpose, _)| *purpose == Purpose::Request(request.id));
            if self.events.has_applied(request.heard) {
                let counters = self.master.index.read()?.counters;
                match request.last_before {
                    None => {
                        request.last_before = Some(counters.last);
                        self.scans.extend(
                            request.tops.iter().map(|top| (Purpose::Request(request.id), Scan::new(top.clone()))),
                        );
                    }
                    Some(last_before) if !is_scanning && self.has_applied(request.heard, &request.tops) => {
                        // A crash after this must not make the master forget what it was told is safe.
                        self.flush()?;
                        let _ = request.reply.send(Scanned {
                            last_before,
                            heads_after: counters.heads,
                            has_unstamped_writes: self.events.watches.has_unstamped_writes,
                        });
                        continue;
                    }
                    Some(_) => {}
                }
            }
            self.requests.push(request);
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let positions = self.master.positions();
        if self.next_flush.take().is_some() || positions != self.flushed_positions {
            self.master.index.flush(&positions)?;
            self.flushed_positions = positions;
            self.trimming = true;
        }
        self.master.has_saved_first_scan.fetch_or(!self.master.is_cold(), Relaxed);
        Ok(())
    }

    fn keep_house(&mut self) -> Result<()> {
        let now = Instant::now();
        if now >= self.next_rescan {
            self.next_rescan = now + RESCAN.0;
            if !self.scans.iter().any(|(_, scan)| scan.top.is_root()) {
                self.scans.push_back((Purpose::Routine, Scan::new(RelPath::ROOT)));
            }
        }
        if self.next_flush.is_none() && self.master.positions() != self.flushed_positions {
            self.next_flush = Some(now + FLUSH_EVERY);
        }
        if self.next_flush.is_none_or(|due| now >= due) {
            self.flush()?;
        }
        if self.trimming {
            let passed =
                self.master.positions().iter().fold([u64::MAX; 2], |least, (_, positions)| {
                    [least[0].min(positions[0]), least[1].min(positions[1])]
                });
            self.trimming = passed[0] != u64::MAX
                && self.master.index.write(|index| index.trim(passed, TRIMMED_PER_STEP))? >= TRIMMED_PER_STEP;
        }
        Ok(())
    }
}

/// Stops at a path that cannot be looked at for now, and returns it.
fn apply_events(recorder: &mut Recorder<'_, '_>, scans: &mut VecDeque<(Purpose, Scan)>) -> Result<Option<RelPath>> {
    let mut changed_dirs = BTreeSet::new();
    let mut unavailable = None;
    for _ in 0..EVENTS_PER_STEP {
        let Some((position, event)) = recorder.events.take() else { break };
        changed_dirs.extend(event.names().map(RelPath::parent).filter(|dir| !dir.is_root()));
        let deferrable = Reason { may_defer: true, ..Reason::default() };
        let replaced = Reason { replaced: true, ..Reason::default() };
        let (looked, path, unknown_below) = match event {
            Event::Changed { path, wrote } => {
                let looked = recorder.look(&path, Reason { wrote: wrote.then_some(position), ..deferrable })?;
                // A directory that could not be listed may have been given a better mode.
                let retry = recorder.master.has_fault(&path);
                (looked, path, retry)
            }
            Event::Created(path) => {
                let looked = recorder.look(&path, deferrable)?;
                if looked == Looked::Deleted {
                    recorder.master.note_vanished(&path, None);
                }
                (looked, path, false)
            }
            Event::Arrived(path) => (recorder.look(&path, replaced)?, path, false),
            Event::Removed(path) => {
                recorder.remove(&path, Farewell::Deleted)?;
                continue;
            }
            Event::Moved { from, to } => {
                let node = recorder.index.node_at(&from)?;
                let is_dir = node.as_ref().is_some_and(|node| node.stat.kind == crate::wire::Kind::Dir);
                node.map(|node| recorder.rename(node, &to, true)).transpose()?;
                (recorder.look(&to, replaced)?, to, is_dir)
            }
            Event::Incomplete => {
                tracing::info!("the kernel dropped events; scanning for what was missed");
                if !scans.iter().any(|(_, scan)| scan.top.is_root() && !scan.has_begun()) {
                    scans.push_back((Purpose::Event(recorder.events.taken()), Scan::new(RelPath::ROOT)));
                }
                break;
            }
        };
        if looked == Looked::NewDir || unknown_below {
            let mut scan = Scan::new(path.clone());
            if !scan.advance(recorder, SCANNED_AT_ONCE)? {
                scans.push_back((Purpose::Event(recorder.events.taken()), scan));
            }
        }
        if matches!(looked, Looked::NewDir | Looked::Unreadable) && recorder.master.has_passing_fault(&path) {
            unavailable = Some(path);
            break;
        }
    }
    for dir in changed_dirs {
        if recorder.look(&dir, Reason::default())? == Looked::NewDir {
            scans.push_back((Purpose::Event(recorder.events.taken()), Scan::new(dir)));
        }
    }
    Ok(unavailable)
}
