//! Lets a master in, and runs its session. Talks on the network, and changes whom this node follows.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{MutexGuard, watch};

use super::answers::Answers;
use super::following::{Following, clone_refusal};
use super::replica::Replica;
use super::{CurrentSession, Subordinate};
use crate::engine::Receivers;
use crate::engine::sink::{Sink, SinkDriver};
use crate::files::target::TreeTarget;
use crate::io::blocking;
use crate::link::{Caller, GREETING_PATIENCE, HEARTBEAT};
use crate::replication::master::Master;
use crate::replication::requests::{MasterNote, Replicate, Resume, Welcome};
use crate::store::Ledger;
use crate::wire::control::{Halt, Lane, ToSource};
use crate::wire::hello::{MAX_GREETING_BYTES, Node, Token};
use crate::wire::request::Responder;
use crate::wire::{RelPath, printable};

/// What the daemon gives a session.
pub struct Terms {
    /// Where the replica is.
    pub location: PathBuf,
    pub receivers: Arc<Receivers>,
    pub window: usize,
    pub relay: Option<Arc<Master>>,
}

/// A master that was let in, and has not been welcomed yet.
pub struct Admitted<'a> {
    subordinate: &'a Subordinate,
    _turn: MutexGuard<'a, ()>,
    dismissed: watch::Receiver<()>,
    ledger: Arc<Ledger>,
    answers: Arc<Answers>,
    window: usize,
    is_relay: bool,
    driver: SinkDriver<TreeTarget<Replica>>,
    pub sink: Sink,
}

impl Subordinate {
    /// `master_ip` is where the master's connection came from.
    fn hear(&self, note: MasterNote, master_ip: IpAddr) {
        match note {
            MasterNote::Lag(lag) => self.lag.set(Some((lag, Instant::now()))),
            MasterNote::Set(mut set) => {
                if std::mem::take(&mut set.is_master_guessed) {
                    set.master.host = master_ip.to_string();
                }
                set.save(&self.home);
                self.masters_params
                    .send_if_modified(|params| std::mem::replace(params, set.params.clone()) != set.params);
            }
        }
    }

    /// Whether the open session's master is still speaking. A master calls again only after it has
    /// hung up, so the caller is then another one.
    async fn is_session_alive(&self) -> bool {
        const LOOK_EVERY: Duration = Duration::from_millis(20);
        // What a master sent before it hung up may still be arriving.
        const LAST_WORDS: Duration = HEARTBEAT;
        let began = tokio::time::Instant::now();
        let mut heard_before = 0;
        while began.elapsed() < LAST_WORDS + 3 * HEARTBEAT {
            let Some(heard) = self.connection.borrow().as_ref().map(|open| open.sink.messages_heard()) else { break };
            if began.elapsed() < LAST_WORDS {
                heard_before = heard;
            } else if heard > heard_before {
                return true;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        false
    }

    /// Decides whether the caller is the master to follow.
    async fn judge(&self, Replicate { master: caller, via, runs, above, .. }: &Replicate) -> Result<()> {
        let run = *runs.first().context("the master names no run")?;
        let mut following = Following::load(&self.home)?;
        following.admit(caller)?;
        if let Some(other) = self.connection.borrow().as_ref().filter(|open| open.via != *via) {
            bail!("it is the same node as {}; list it only once in SUBORDINATES", printable(&other.via));
        }
        let is_clone = following.is_clone(runs) || self.is_session_alive().await;
        // `pts follow` may have run meanwhile.
        let before = Following::load(&self.home)?;
        following = before.clone();
        following.admit(caller)?;
        if is_clone {
            following.bar_run(run)
        } else {
            following.accept_runs(runs);
            following.above = above.iter().chain([&caller.id]).cloned().collect();
            self.above.send_replace(following.above.clone());
        }
        if following != before {
            following.save(&self.home)?;
        }
        if is_clone { Err(clone_refusal(caller)) } else { Ok(()) }
    }

    /// Errors are worded for the master's operator, who is told them.
    pub async fn admit(&self, hello: Replicate, terms: Terms) -> Result<Admitted<'_>> {
        let Terms { location, receivers, window, relay } = terms;
        let _door = self.door.lock().await;
        self.judge(&hello).await?;
        let Replicate { master: caller, via, runs, .. } = hello;
        let is_relay = relay.is_some();
        let peer = printable(&caller.name) + &self.dir.as_ref().map_or(String::new(), |dir| format!(" dir={dir}"));
        // The master has given up on any session that is still open here.
        let (_turn, dismissed) = self.take_turn().await;
        let (destination, replica) = self.open_destination(&location, peer, relay).await?;
        let ledger = replica.ledger.clone();
        self.lag.set(None);
        self.troubles.note_admitted(runs[0]);
        let answers = Arc::new(Answers::new(destination.clone(), replica.clone(), self.troubles.clone()));
        let target = Arc::new(TreeTarget::new(destination, replica.clone()));
        let (sink, mut driver) = Sink::new(target, window, receivers);
        driver.takes_brief_appends = true;
        self.connection.replace(Some(CurrentSession { via, sink: sink.clone(), replica }));
        Ok(Admitted { subordinate: self, _turn, dismissed, ledger, answers, window, is_relay, driver, sink })
    }
}

impl Admitted<'_> {
    /// Runs the session, and returns why it ended.
    pub async fn serve(
        self,
        caller: &mut Caller,
        responder: Responder<Replicate>,
        node: Node,
        session: Token,
        master_ip: IpAddr,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Error {
        let Self { subordinate, _turn, mut dismissed, ledger, answers, window, is_relay, driver, .. } = self;
        let begin = async {
            let (run, positions) = ledger.position()?;
            let link = caller
                .accept(responder, &Welcome { node, session, window: window as u32, run, positions, is_relay })
                .await?;
            let resume = tokio::time::timeout(GREETING_PATIENCE, link.recv_message::<Resume>(MAX_GREETING_BYTES));
            let Resume { run, valid_through, era } = resume.await.context("the master fell silent")??;
            let ledger = ledger.clone();
            let resumed =
                blocking(move || ledger.resume(run, valid_through, era)).await.context("cannot write the ledger");
            if let Err(error) = &resumed {
                let halt = Halt::new(Lane::Ordered, &RelPath::ROOT, format_args!("{error:#}"));
                subordinate.troubles.note_halt(halt.clone());
                link.send_message(&ToSource::Halted(halt)).await?;
                // Closing with its messages unread would reset the connection, and might lose ours.
                let drain = async { while link.recv_delimited(crate::wire::MAX_MESSAGE_BYTES).await.is_ok() {} };
                let _ = tokio::time::timeout(HEARTBEAT, drain).await;
            }
            resumed.map(|()| link)
        };
        let ended = match begin.await {
            Err(error) => error,
            Ok(link) => {
                let stop = async {
                    tokio::select! {
                        _ = dismissed.changed() => {}
                        () = answers.displaced.notified() => {}
                        () = stop => {}
                    }
                };
                let answer = async |call| {
                    let answers = answers.clone();
                    blocking(move || answers.answer(&call)).await
                };
                let ended = driver.run(link, stop, answer, |note| subordinate.hear(note, master_ip)).await;
                ended.halt.into_iter().for_each(|halt| subordinate.troubles.note_halt(halt));
                anyhow!(ended.cause)
            }
        };
        subordinate.connection.take();
        answers.session_ended.store(true, Relaxed);
        subordinate.reopen_if_failed(ledger).await;
        ended
    }
}
