//! Runs the real promotion, step by step, on nodes in memory: through partitions, lost messages, crashes and rival candidates.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::task::{Context, Poll, Waker};

use anyhow::{Result, ensure};
use futures_util::future::LocalBoxFuture;

use super::requests::{Promise, Report};
use super::{Candidate, Members, promote};
use crate::config::Address;
use crate::replication::set::{MasterParams, SetRecord};
use crate::replication::subordinate::Following;
use crate::wire::hello::Node;

const STEPS: usize = 1500;

/// All of it survives a crash.
#[derive(Default)]
struct Host {
    following: Following,
    set: Option<SetRecord>,
    /// `Some` on a master.
    role: Option<Reign>,
    files: BTreeSet<u64>,
}

#[derive(Clone)]
struct Reign {
    term: u64,
    subordinates: Vec<usize>,
    awaited: Vec<usize>,
}

struct World {
    random: fastrand::Rng,
    hosts: Vec<Host>,
    /// Hosts reach each other if they are on the same side.
    sides: Vec<u8>,
    clock: u64,
    acknowledged: BTreeSet<u64>,
    /// The term and the host of the master that last took over.
    latest: (u64, usize),
}

fn address(host: usize) -> Address {
    Address { host: host.to_string(), port: 1 }
}

fn host_at(address: &Address) -> usize {
    address.host.parse().unwrap()
}

fn node(host: usize, term: u64) -> Node {
    Node { id: host.to_string(), name: format!("n{host}"), term }
}

impl World {
    fn report(&self, host: usize) -> Report {
        let Host { following, set, role, .. } = &self.hosts[host];
        Report::new(node(host, 0), role.is_some(), following, set.clone())
    }

    fn reign(&mut self, host: usize, reign: Reign) {
        self.clock += 1;
        self.hosts[host].set = Some(SetRecord {
            term: reign.term,
            revised: self.clock,
            master: address(host),
            is_master_guessed: false,
            others: reign.subordinates.iter().chain(&reign.awaited).copied().map(address).collect(),
            collectors: Vec::new(),
            is_outside: false,
            own: None,
            params: MasterParams::default(),
        });
        self.hosts[host].role = Some(reign);
    }

    fn deliver(&mut self, from: usize, to: usize) -> Result<()> {
        ensure!(self.sides[from] == self.sides[to] && self.random.u8(..25) > 0, "no answer");
        Ok(())
    }

    fn promise(&mut self, host: usize, promise: &Promise) -> Result<()> {
        promise.judge(&self.report(host), &mut self.hosts[host].following)?;
        self.hosts[host].role = None;
        Ok(())
    }

    /// A session in which the master sends some of its files.
    fn replicate(&mut self, master: usize, subordinate: usize, files: BTreeSet<u64>) -> Result<()> {
        let reign = self.hosts[master].role.clone().filter(|reign| reign.subordinates.contains(&subordinate));
        let Some(Reign { term, .. }) = reign else { anyhow::bail!("it is no subordinate") };
        self.deliver(master, subordinate)?;
        let set = self.hosts[master].set.clone();
        let host = &mut self.hosts[subordinate];
        ensure!(host.role.is_none(), "it is a master itself");
        host.following.admit(&node(master, term))?;
        host.set = set.map(|set| SetRecord { own: Some(address(subordinate)), ..set });
        host.files.extend(files);
        Ok(())
    }

    /// `pts archive` on any host that takes itself for the master.
    fn archive(&mut self, master: usize, subordinate: usize) {
        let Some(Reign { term, .. }) = self.hosts[master].role else { return };
        self.clock += 1;
        self.hosts[master].files.insert(self.clock);
        if self.replicate(master, subordinate, [self.clock].into()).is_ok() {
            assert!(
                (term, master) == self.latest,
                "{master} was acknowledged in term {term}, after {:?} took over",
                self.latest
            );
            self.acknowledged.insert(self.clock);
        }
    }

    fn summon(&mut self, master: usize, host: usize) -> Result<()> {
        let Some(mut reign) = self.hosts[master].role.clone().filter(|reign| reign.awaited.contains(&host)) else {
            return Ok(());
        };
        self.deliver(master, host)?;
        self.promise(host, &Promise { candidate: node(master, reign.term), is_for_master: false })?;
        self.deliver(host, master)?;
        reign.awaited.retain(|awaited| *awaited != host);
        reign.subordinates.push(host);
        self.reign(master, reign);
        Ok(())
    }
}

struct Simulated<'a> {
    world: &'a RefCell<World>,
    host: usize,
}

/// Lets anything else happen first.
async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

impl Simulated<'_> {
    /// The request or its reply may be lost.
    async fn call<T>(
        &self,
        from: usize,
        to: &Address,
        answer: impl FnOnce(&mut World, usize) -> Result<T>,
    ) -> Result<T> {
        let to = host_at(to);
        pause().await;
        self.world.borrow_mut().deliver(from, to)?;
        let reply = answer(&mut self.world.borrow_mut(), to);
        pause().await;
        self.world.borrow_mut().deliver(to, from).and(reply)
    }
}

impl Members for Simulated<'_> {
    fn own_report(&self) -> Result<Report> {
        Ok(self.world.borrow().report(self.host))
    }

    async fn report_of(&self, address: &Address) -> Result<Report> {
        self.call(self.host, address, |world, host| Ok(world.report(host))).await
    }
}

impl Candidate for Simulated<'_> {
    fn tell(&self, _: String) {}

    async fn ask_for_hand_over(&self, master: &Address, heir: &Address) -> Result<()> {
        let hand_over = |world: &mut World, master: usize| {
            world.replicate(master, host_at(heir), world.hosts[master].files.clone())
        };
        self.call(self.host, master, hand_over).await
    }

    async fn claim(&self, own: &Node) -> Result<()> {
        pause().await;
        self.world.borrow_mut().hosts[self.host].following.claim(own)
    }

    async fn ask_for_promise(&self, address: &Address, promise: Promise) -> Result<()> {
        self.call(self.host, address, |world, host| world.promise(host, &promise)).await
    }

    async fn equalize(&self, address: Option<&Address>, with: Vec<Address>, _: &MasterParams) -> Result<()> {
        let host = address.map_or(self.host, host_at);
        for other in &with {
            let files = self.call(host, other, |world, other| Ok(world.hosts[other].files.clone())).await?;
            self.world.borrow_mut().hosts[host].files.extend(files);
        }
        Ok(())
    }

    async fn take_over(
        &self,
        term: u64,
        _: &MasterParams,
        subordinates: Vec<Address>,
        awaited: Vec<Address>,
    ) -> Result<()> {
        pause().await;
        let world = &mut *self.world.borrow_mut();
        let host = &world.hosts[self.host];
        ensure!(host.following.has_claimed(term), "another node has taken over");
        assert_eq!(host.following.term_as_master(), term);
        // A candidate that a later one has overtaken may still finish, but nobody follows it.
        if term > world.latest.0 {
            assert!(
                host.files.is_superset(&world.acknowledged),
                "{} took over without an acknowledged file",
                self.host
            );
            world.latest = (term, self.host);
        }
        let [subordinates, awaited] = [subordinates, awaited].map(|addresses| addresses.iter().map(host_at).collect());
        world.reign(self.host, Reign { term, subordinates, awaited });
        Ok(())
    }
}

/// Returns how many promotions were completed.
fn run(seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = random.usize(2..6);
    let hosts = (0..count).map(|_| Host::default()).collect();
    let mut world = World {
        random: random.fork(),
        hosts,
        sides: vec![0; count],
        clock: 0,
        acknowledged: BTreeSet::new(),
        latest: (1, 0),
    };
    world.reign(0, Reign { term: 1, subordinates: (1..count).collect(), awaited: Vec::new() });
    let world = &RefCell::new(world);
    let mut promotions: Vec<Option<LocalBoxFuture<'_, Result<()>>>> = (0..count).map(|_| None).collect();
    let mut completed = 0;
    for _ in 0..STEPS {
        let [host, other] = [(); 2].map(|()| random.usize(..count));
        match random.u8(..100) {
            0 => world.borrow_mut().sides.fill_with(|| random.u8(..2)),
            1 => world.borrow_mut().sides[host] = 2 + host as u8,
            2..5 => world.borrow_mut().sides.fill(0),
            5 => promotions[host] = None,
            6..10 if promotions[host].is_none() => {
                promotions[host] = Some(Box::pin(async move { promote(&Simulated { world, host }, false).await }));
            }
            10..30 => world.borrow_mut().archive(host, other),
            30..40 => _ = world.borrow_mut().summon(host, other),
            _ => {
                let polled = promotions[host]
                    .as_mut()
                    .map(|running| running.as_mut().poll(&mut Context::from_waker(Waker::noop())));
                if let Some(Poll::Ready(outcome)) = polled {
                    completed += usize::from(outcome.is_ok());
                    promotions[host] = None;
                }
            }
        }
    }
    completed
}

#[test]
fn no_partition_gets_two_masters_acknowledged_or_loses_an_acknowledged_file() {
    const SEEDS: u64 = 3000;
    let completed: usize =
        (0..SEEDS).map(|seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"))).sum();
    assert!(completed as u64 > 2 * SEEDS, "only {completed} promotions were completed, which shows little");
}
