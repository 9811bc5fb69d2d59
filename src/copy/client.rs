//! The dialling end of a copy, where the user is.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::SetOnce;

use super::asked::AskedFor;
use super::directory::Directory;
use super::dry_run::{self, Judge};
use super::matches::users_cache;
use super::messages::{Landing, Moment, Note, Pull, PullPipe, Pulled, Purpose, Push, PushPipe};
use super::options::{Naming, Options};
use super::originals::Originals;
use super::pipe::{self, Output, PipeSink};
use super::places::{Space, as_path};
use super::receive::{Receiving, sole_window};
use super::send::{Parting, Sending, Sources};
use crate::config::Config;
use crate::engine::{End, Placement, Receivers, StreamPlan, hold_streams, hold_streams_beside_tunnel};
use crate::io::blocking;
use crate::link::{Dialer, GREETING_PATIENCE, Link, defer_reply, hear_reply};
use crate::store::pipes::{Flow, Pipe};
use crate::wire::hello::{Greeter, Token};
use crate::wire::request::Request;
use crate::wire::{RelPath, printable};

/// So many of the longest paths fit a message.
const PATHS_PER_PAGE: usize = 256;

/// What this host has of a copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The sources, and perhaps the destination too.
    Push,
    Pull,
    /// A pipe as the source. A new file gets this mode.
    PushPipe {
        mode: u32,
    },
    /// A pipe as the destination.
    PullPipe,
}

pub struct Job {
    pub sources: Vec<Vec<u8>>,
    pub destination: Vec<u8>,
    /// The paths of `--files-from`.
    pub list: Vec<Vec<u8>>,
    pub direction: Direction,
    pub options: Options,
    pub shows_progress: bool,
    pub purpose: Purpose,
    /// Set for `pts restore`.
    pub restore: Option<Moment>,
    /// A file that is in the way and differs is replaced. Otherwise that is a failure.
    pub overwrites: bool,
}

/// The answer to a restore of a path that does not exist.
#[derive(Debug, thiserror::Error)]
#[error("it does not exist on {0}")]
pub struct Absent(String);

/// The other end of a copy.
pub struct Peer {
    /// For the control connection.
    pub dialer: Dialer,
    /// How messages name the peer.
    pub name: String,
    /// Set if the peer was started for this copy, and `dialer` leads through a tunnel.
    pub direct: Option<Rc<SetOnce<DirectRoute>>>,
    /// Set if the peer is in this process.
    pub originals: Option<Arc<Originals>>,
}

/// The way round a tunnel.
pub struct DirectRoute {
    /// An error says why there is no such way.
    pub dialer: Result<Dialer, String>,
    /// For how long the data may go through the tunnel before the user is told.
    pub patience: Duration,
}

struct CopyClient<'a> {
    job: &'a Job,
    config: Config,
    peer: &'a Peer,
    session: Token,
    end: Rc<SetOnce<End>>,
    user: &'a dyn Fn(Note),
}

/// Runs the copy, telling `user` how it goes. `stop` ends it early and tidily.
pub async fn run(
    job: &Job,
    peer: &Peer,
    user: &dyn Fn(Note),
    warn: &dyn Fn(&str),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let config = job.options.config()?;
    let done = SetOnce::new();
    let user = &|note: Note| {
        if matches!(note, Note::Done(_)) {
            let _ = done.set(());
        }
        user(note);
    };
    let client = CopyClient { job, config, peer, session: crate::config::random()?, end: Rc::default(), user };
    let copying = async {
        let work = async {
            match job.direction {
                Direction::PushPipe { mode } => client.push_pipe(mode).await,
                Direction::PullPipe => client.pull_pipe().await,
                _ => client.push().await,
            }
        };
        if job.direction == Direction::Pull {
            return client.pull(stop).await;
        }
        tokio::select! {
            biased;
            () = stop => bail!("interrupted"),
            done = work => done,
        }
    };
    // The streams are dialled at the same time as the control connection, which saves three round trips.
    let streams = async {
        tokio::select! {
            never = client.hold_streams(warn), if job.purpose != Purpose::DryRun => never,
            _ = done.wait() => std::future::pending().await,
        }
    };
    tokio::select! {
     biased;
     done = copying => done,
     never = streams => match never {},
    }
}

/// Has the session read the reply to a `Push`, and put it in one of the two cells.
fn defer_landing(link: &mut Link, landing: Rc<SetOnce<Landing>>, refusal: Rc<OnceCell<io::Error>>) {
    defer_reply::<Push>(link, move |reply| match reply {
        Ok(reply) => landing.set(reply).map_err(io::Error::other),
        Err(error) => Err(refusal.get_or_init(|| error).kind().into()),
    });
}

impl CopyClient<'_> {
    async fn hold_streams(&self, warn: &dyn Fn(&str)) -> Infallible {
        let Peer { dialer, name, direct, .. } = self.peer;
        let clear = !self.config.encryption && !self.job.options.is_local;
        let plan = StreamPlan { clear, ..StreamPlan::on_one_port(self.config.sender_threads) };
        let Some(direct) = direct else {
            return hold_streams(dialer.clone(), self.session, plan, self.end.clone()).await;
        };
        let fall_back = |why: &str| {
            let cure = "for full speed, have --direct-port name a port there that is free and not blocked";
            warn(&format!("falling back to the ssh channel to {name}, because {why}; {cure}"));
        };
        let route = async {
            match direct.wait().await {
                DirectRoute { dialer: Ok(dialer), patience } => (dialer.clone(), *patience),
                DirectRoute { dialer: Err(why), patience } => {
                    tokio::time::sleep(*patience).await;
                    fall_back(why);
                    std::future::pending().await
                }
            }
        };
        let on_blocked =
            |direct: &Dialer, kind| fall_back(&format!("its port {} cannot be reached ({kind})", direct.address.port));
        hold_streams_beside_tunnel(dialer.clone(), route, self.session, plan, self.end.clone(), on_blocked).await
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        let name = &self.peer.name;
        match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("{name} and this copy have different set keys; pass that daemon's set.key with --key")
            }
            _ if self.job.options.is_local => anyhow!("{}", error.to_string().trim_start_matches("refused: ")),
            _ => anyhow!("{name}: {error}"),
        }
    }

    async fn say_hello(&self, hello: &impl Request<Service = Greeter>) -> Result<Link> {
        let dialer = &self.peer.dialer;
        dialer
            .say_hello(dialer.address.port, hello, GREETING_PATIENCE, |_| {})
            .await
            .map_err(|error| self.explain(&error))
    }

    async fn call<R: Request<Service = Greeter>>(&self, hello: &R) -> Result<(Link, R::Reply)> {
        let link = self.say_hello(hello).await?;
        let reply = hear_reply::<R>(&link).await.map_err(|error| self.explain(&error))?;
        Ok((link, reply))
    }

    fn broke_off(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("the copy with {} broke off: {error:#}; the same command resumes it", self.peer.name)
    }

    /// Opening a FIFO waits for its other end.
    async fn open_pipe(&self, typed: &[u8], flow: Flow) -> Result<Pipe> {
        let path = as_path(typed).to_owned();
        blocking(move || Pipe::open(&path, flow)).await.with_context(|| format!("cannot open {}", printable(typed)))
    }

    async fn push_pipe(&self, mode: u32) -> Result<()> {
        let Job { sources, destination, options, .. } = self.job;
        let sending = Sending::new(&self.config, options, false, None)?;
        let _ = self.end.set(End::Source(sending.source.clone()));
        let input = self.open_pipe(&sources.concat(), Flow::In).await?;
        let request =
            PushPipe { session: self.session, destination: destination.clone(), mode, options: options.clone() };
        let (link, ()) = self.call(&request).await?;
        let copying = pipe::push(sending, link, input, self.user);
        copying.await.with_context(|| format!("{} was not written", printable(destination)))
    }

    async fn pull_pipe(&self) -> Result<()> {
        let Job { sources, destination, options, .. } = self.job;
        let request = PullPipe { session: self.session, source: sources.concat(), options: options.clone() };
        let output = Output::new(self.open_pipe(destination, Flow::Out).await?);
        let receiving = PipeSink::new(output, Arc::new(Receivers::new(&Placement::new(&self.config)?)));
        let _ = self.end.set(End::Sink(receiving.sink.clone()));
        let (link, size) = self.call(&request).await?;
        receiving.run(link, size, self.user).await
    }

    async fn push(&self) -> Result<()> {
        let Job { sources, list, destination, options, purpose, shows_progress, .. } = self.job;
        let mut items = Space::Anywhere.select(sources, list, options, false)?;
        if options.is_local {
            items.keep_apart_from(destination, options.deletes)?;
        }
        let request = Push {
            session: self.session,
            destination: destination.clone(),
            single_file: items.is_single_file(),
            options: options.clone(),
            purpose: *purpose,
        };
        if *purpose == Purpose::DryRun {
            let (link, landing) = self.call(&request).await?;
            return dry_run::propose(link, items, options, landing, Some(self.user)).await;
        }
        let presumed = items.presumed_landing(destination, self.peer.direct.is_none()).filter(|_| !options.is_local);
        // The kernel's own copy would not keep to a limit.
        let originals = self.peer.originals.clone().filter(|_| self.config.bandwidth_limit.now().is_none());
        let sending = Sending::new(&self.config, options, *shows_progress, originals)?;
        let _ = self.end.set(End::Source(sending.source.clone()));
        let parting =
            if self.peer.direct.is_some() || options.is_local { Parting::AfterTheSink } else { Parting::AtOnce };
        let landing = Rc::new(SetOnce::new());
        let refusal = Rc::new(OnceCell::new());
        let (link, presumed) = match presumed {
            Some(presumed) => {
                let mut link = self.say_hello(&request).await?;
                defer_landing(&mut link, landing.clone(), refusal.clone());
                (link, presumed)
            }
            None => self.call(&request).await.inspect(|(_, known)| drop(landing.set(known.clone())))?,
        };
        sending.run(link, Sources::Walk(items), presumed, &landing, Some(self.user), parting).await.map_err(|error| {
            match refusal.get() {
                Some(refusal) => self.explain(refusal),
                None => self.broke_off(&error),
            }
        })
    }

    async fn pull(&self, stop: impl Future<Output = ()>) -> Result<()> {
        let Job { sources, list, destination, options, shows_progress, purpose, restore, overwrites, .. } = self.job;
        let receivers = Arc::new(Receivers::new(&Placement::new(&self.config)?));
        let mut stop = std::pin::pin!(stop);
        let dry_run = *purpose == Purpose::DryRun;
        let cache = users_cache().filter(|_| restore.is_none());
        let new_directory = || Directory { options: options.clone(), cache: cache.clone(), ..Directory::default() };
        let mut trial = new_directory();
        trial.check_options()?;
        // If a single file cannot land there, that is reported once the source is known to be one.
        let file_landing = match Space::Anywhere.land(destination, true, false) {
            Ok(spot) => {
                let has_matches = trial.settle(&Space::Anywhere, &spot).is_ok() && trial.has_matches();
                Landing { has_matches: has_matches || !options.link_dests.is_empty(), ..spot.landing(sole_window()) }
            }
            Err(_) => Landing::within(RelPath::ROOT, sole_window() as u32),
        };
        let request = Pull {
            session: self.session,
            sources: sources.clone(),
            list_pages: list.len().div_ceil(PATHS_PER_PAGE).try_into()?,
            options: options.clone(),
            shows_progress: *shows_progress,
            dry_run,
            file_landing,
            restore: *restore,
        };
        let calling = async {
            let link = self.say_hello(&request).await?;
            for page in list.chunks(PATHS_PER_PAGE) {
                // A refusal ends the connection, and says why.
                if link.send_message(&page).await.is_err() {
                    break;
                }
            }
            let reply = hear_reply::<Pull>(&link).await.map_err(|error| self.explain(&error))?;
            anyhow::Ok((link, reply))
        };
        let called = tokio::select! {
         called = calling => called?,
         () = &mut stop => bail!("interrupted"),
        };
        let (link, Some(Pulled { single_file })) = called else { bail!(Absent(self.peer.name.clone())) };
        let spot = Space::Anywhere.land(destination, single_file, false)?;
        let asked_for = match options.naming {
            _ if !spot.is_dir => Some(AskedFor::only(spot.path.clone())?),
            // A restore of a directory fills the destination with what is in it.
            _ if restore.is_some() && !single_file => None,
            naming @ Naming::Listed { .. } => AskedFor::sources(list, naming)?,
            naming => AskedFor::sources(sources, naming)?,
        };
        let directory = Directory {
            has_the_user: true,
            refuses_overwrites: !overwrites,
            keeps_owners: restore.is_some(),
            asked_for,
            ..new_directory()
        };
        if dry_run {
            return tokio::select! {
             done = dry_run::judge(link, Judge::new(&Space::Anywhere, &spot, directory)?, self.user) => done,
             () = stop => bail!("interrupted"),
            };
        }
        let receiving = Receiving::open(
            Space::Anywhere,
            destination.clone(),
            single_file,
            directory,
            Arc::default(),
            None,
            receivers,
        )
        .await?;
        let _ = self.end.set(End::Sink(receiving.sink.clone()));
        receiving.run(link, self.user, stop).await.map_err(|error| self.broke_off(&error))
    }
}
