//! `ptsd`: start-up, signals, reload, and the role that the parameters call for.

pub mod control;
mod listener;
mod lock;
mod metrics;
mod pool;
mod server;
mod status;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use lock::running_pid;
pub use status::Status;

use crate::config::{Address, Config, Home};
use crate::engine::source::Totals;
use crate::engine::{Pipeline, Placement, Receivers};
use crate::link::Keys;
use crate::pool::worker;
use crate::replication::master::{Dialling, Role};
use crate::replication::subordinate::{Following, Subordinate};
use crate::store::Tree;
use crate::wire::hello::Node;

const TICK: Duration = Duration::from_secs(1);
/// A disk that hangs must not keep the daemon from stopping. Nothing unsynced was acknowledged.
const STOP_PATIENCE: Duration = Duration::from_secs(8);

/// Everything read from the home, checked and ready to be put in force.
struct Settings {
    config: Config,
    keys: Arc<Keys>,
    placement: Placement,
    tree: Tree,
}

impl Settings {
    fn load(home: &Home) -> Result<Self> {
        let config = home.config_file()?.config()?;
        let keys = Arc::new(Keys::new(&home.keys()?)?);
        let tree = open_data_dir(home, &home.data_dir(&config))?;
        pool::check(home, &config)?;
        Ok(Self { placement: Placement::new(&config)?, config, keys, tree })
    }
}

pub fn open_data_dir(home: &Home, path: &Path) -> Result<Tree> {
    let cure = "create or mount it, or choose another with `ptsconfigure -param DATA_DIR=...`";
    let tree = Tree::open(path).map_err(|error| anyhow!("cannot open DATA_DIR {}: {error}; {cure}", path.display()))?;
    let real = path.canonicalize()?;
    for own in [home.key_path(), home.state(""), home.log(""), home.run_dir()] {
        if own.canonicalize().is_ok_and(|own| own.starts_with(&real)) {
            bail!(
                "DATA_DIR {} contains {}, which must never be replicated; choose a directory beside it",
                path.display(),
                own.display()
            );
        }
    }
    Ok(tree)
}

/// What the daemon's tasks share. They all run on the main thread.
struct Daemon {
    home: Home,
    started: Instant,
    config: RefCell<Config>,
    placement: RefCell<Placement>,
    node: watch::Sender<Node>,
    keys: watch::Sender<Arc<Keys>>,
    receivers: RefCell<Arc<Receivers>>,
    subordinate: Subordinate,
    master: RefCell<Option<Role>>,
    /// Why the master last failed. A new one can fail the same way, so this stays until it has saved its first scan.
    problem: RefCell<Option<String>>,
    /// The outcome of the latest reload.
    reloads: watch::Sender<Result<(), String>>,
    server: server::Server,
    pool: RefCell<Option<Rc<worker::WorkerRole>>>,
    /// Why the node is not the worker that it should be.
    pool_problem: RefCell<Option<String>>,
}

/// The part of the daemon that only the main loop touches.
struct Supervisor {
    daemon: Rc<Daemon>,
    listener: Option<listener::Listener>,
    metrics: Option<listener::Listener>,
    pipelines: Option<watch::Sender<Arc<Pipeline>>>,
    totals: HashMap<Address, Arc<Totals>>,
    pool: pool::Seat,
}

/// Runs until SIGTERM or SIGINT.
pub fn run(home: &Home) -> Result<()> {
    crate::io::run_main(serve(home))?
}

async fn serve(home: &Home) -> Result<()> {
    // Before the pid is published, so that an early SIGHUP cannot kill the process.
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    home.config_file()?;
    home.make_dirs()?;
    let _lock = lock::PidLock::take(home)?;
    let settings = Settings::load(home)?;
    let Settings { config, keys, placement, .. } = &settings;
    let daemon = Rc::new(Daemon {
        home: home.clone(),
        started: Instant::now(),
        config: config.clone().into(),
        placement: placement.clone().into(),
        node: watch::Sender::new(Node { id: home.node_id()?, name: config.node_name.clone(), term: 0 }),
        keys: watch::Sender::new(keys.clone()),
        receivers: Arc::new(Receivers::new(placement)).into(),
        subordinate: Subordinate::new(home),
        master: RefCell::default(),
        problem: RefCell::default(),
        reloads: watch::Sender::new(Ok(())),
        server: server::Server::new()?,
        pool: RefCell::default(),
        pool_problem: RefCell::default(),
    });
    let mut supervisor = Supervisor {
        daemon: daemon.clone(),
        listener: None,
        metrics: None,
        pipelines: None,
        totals: HashMap::new(),
        pool: pool::Seat::default(),
    };
    supervisor.apply(settings).await?;
    let _control = control::Socket::serve(daemon.clone())?;
    tracing::info!("ptsd {} is running: {}", env!("CARGO_PKG_VERSION"), daemon.summary());

    daemon.announce_ready();
    let mut tick = tokio::time::interval(TICK);
    loop {
        tokio::select! {
            _ = hangup.recv() => supervisor.reload().await,
            _ = tick.tick() => supervisor.supervise().await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    supervisor.listener = None;
    let stopping = async {
        supervisor.pool.leave(&daemon).await;
        daemon.subordinate.dismiss().await;
        supervisor.stop_master().await;
    };
    tokio::time::timeout(STOP_PATIENCE, stopping).await.context("stopped without waiting for the disk")?;
    tracing::info!("stopped");
    Ok(())
}

impl Daemon {
    fn is_master(&self) -> bool {
        !self.config.borrow().subordinates.is_empty()
    }

    /// Tells systemd, if that is what started us.
    fn announce_ready(&self) {
        let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&self.summary())]);
    }

    fn summary(&self) -> String {
        let (config, backend) = (self.config.borrow(), self.placement.borrow().backend.name());
        let common = format!("{} on port {} with {backend}", config.node_name, config.port);
        if !self.is_master() {
            return format!("subordinate {common}");
        }
        format!("master {common}, compression level {}, {} sender(s)", config.compression_level, config.sender_threads)
    }
}

impl Supervisor {
    async fn reload(&mut self) {
        let _ = NotifyState::monotonic_usec_now().and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
        let outcome = match Settings::load(&self.daemon.home) {
            Ok(settings) => self.apply(settings).await,
            Err(error) => Err(error),
        };
        match &outcome {
            Ok(()) => tracing::info!("reloaded: {}", self.daemon.summary()),
            Err(error) => tracing::error!("the reload failed: {error:#}"),
        }
        self.daemon.announce_ready();
        self.daemon.reloads.send_modify(|latest| *latest = outcome.map_err(|error| format!("{error:#}")));
    }

    /// What can be refused comes first, so that a refusal changes nothing.
    async fn apply(&mut self, Settings { config, keys, placement, tree }: Settings) -> Result<()> {
        let daemon = self.daemon.clone();
        self.pool.check_change(&config)?;
        let is_master = !config.subordinates.is_empty();
        let previous = self.pipelines.as_ref().map(|pipelines| pipelines.borrow().clone());
        let pipeline =
            is_master.then(|| Pipeline::new(&config, &placement, previous.as_deref()).map(Arc::new)).transpose()?;
        metrics::SERVICE.rebind(&mut self.metrics, &daemon, config.metrics_listen).await?;
        if let Err(error) =
            server::SERVICE.rebind(&mut self.listener, &daemon, Some((config.listen, config.port))).await
        {
            let before = daemon.config.borrow().metrics_listen;
            let _ = metrics::SERVICE.rebind(&mut self.metrics, &daemon, before).await;
            return Err(error);
        }

        let old = daemon.config.replace(config.clone());
        daemon.keys.send_replace(keys);
        daemon.node.send_modify(|node| {
            node.name.clone_from(&config.node_name);
            node.term = Following::load(&daemon.home).unwrap_or_default().term_as_master();
        });
        let moved_workers = daemon.placement.replace(placement.clone()) != placement;
        if moved_workers {
            daemon.receivers.replace(Arc::new(Receivers::new(&placement)));
        }
        let moved_data = old.data_dir != config.data_dir;
        if is_master
            || moved_workers
            || moved_data
            || (old.encryption, old.port, old.listen) != (config.encryption, config.port, config.listen)
        {
            daemon.subordinate.dismiss().await;
        }
        if !is_master || moved_data {
            self.stop_master().await;
        }
        match (pipeline, &self.pipelines) {
            (Some(pipeline), Some(pipelines)) => drop(pipelines.send_replace(pipeline)),
            (pipeline, _) => self.pipelines = pipeline.map(watch::Sender::new),
        }
        daemon.problem.take();
        self.run_master(tree).await?;
        self.pool.take(&daemon).await
    }

    /// Starts the master if one is called for, and gives it the parameters in force.
    async fn run_master(&mut self, tree: Tree) -> Result<()> {
        let (daemon, Some(pipelines)) = (&self.daemon, &self.pipelines) else { return Ok(()) };
        let config = daemon.config.borrow().clone();
        if daemon.master.borrow().is_none() {
            let dialling = Dialling {
                node: daemon.node.subscribe(),
                keys: daemon.keys.subscribe(),
                pipelines: pipelines.subscribe(),
            };
            daemon.master.replace(Some(Role::start(&daemon.home, tree, &config, dialling).await?));
        }
        daemon.master.borrow_mut().iter_mut().for_each(|role| role.configure(&config, &mut self.totals));
        Ok(())
    }

    async fn stop_master(&self) {
        if let Some(role) = self.daemon.master.take()
            && let Err(error) = role.stop().await
        {
            tracing::error!("{error:#}");
            self.daemon.problem.replace(Some(format!("{error:#}")));
        }
    }

    /// Brings the master back after its `DATA_DIR` was swapped or its index failed.
    async fn supervise(&mut self) {
        let daemon = self.daemon.clone();
        self.pool.supervise(&daemon).await;
        let has_recovered = daemon.master.borrow().as_ref().is_some_and(|role| role.master.has_saved_first_scan());
        if has_recovered && daemon.problem.take().is_some() {
            tracing::warn!("replication has started again");
        }
        let healthy = daemon.master.borrow().as_ref().map(|role| {
            role.master.sample_rates();
            role.is_healthy()
        });
        match healthy {
            Some(false) => self.stop_master().await,
            None if daemon.is_master() => {
                let data_dir = daemon.home.data_dir(&daemon.config.borrow());
                if let Err(error) = async { self.run_master(open_data_dir(&daemon.home, &data_dir)?).await }.await {
                    let problem = format!("{error:#}");
                    if daemon.problem.replace(Some(problem.clone())).as_ref() != Some(&problem) {
                        tracing::warn!("{problem}");
                    }
                }
            }
            _ => {}
        }
    }
}
