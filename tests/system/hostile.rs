//! Peers that break the rules are refused, and honest transfers go on.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use pts::codec::{Codec, Encoder, Method};
use pts::config::SetKey;
use pts::copy::messages::{Pull, Pulled};
use pts::link::{Dialer, Keys, Link};
use pts::replication::requests::{Digested, ListNames, ReadDigests, Replicate, Resume};
use pts::wire::control::{Action, FileOffer, Lane, Offer, Op, ToSink, ToSource};
use pts::wire::frame::{Content, Extent, Header};
use pts::wire::hello::{self, Token};
use pts::wire::request::{Call, Request};
use pts::wire::{self, Meta, RelPath};

use crate::rig::{MIB, Node, PATIENCE, Pair, data, trees};

/// A master that has the key and says whatever it is told to.
struct Rogue {
    dialer: Dialer,
    control: Link,
    session: Token,
    offered: u64,
    streams: std::cell::Cell<u64>,
}

impl Rogue {
    async fn connect(victim: &Node) -> Self {
        let keys = Arc::new(Keys::new(&SetKey::load(&victim.home.join("set.key")).unwrap()).unwrap());
        let dialer = Dialer::new(victim.address().parse().unwrap(), keys);
        let hello = Replicate {
            master: hello::Node { id: "1".into(), name: "rogue".into(), term: 1 },
            via: String::new(),
            runs: vec![1],
            above: vec![],
            dir: None,
        };
        let (control, welcome) = dialer.call(victim.port, &hello, PATIENCE).await.unwrap();
        control.send_message(&Resume { run: 1, valid_through: 0, era: Default::default() }).await.unwrap();
        Self { dialer, control, session: welcome.session, offered: 0, streams: 1.into() }
    }

    fn next_offer(&mut self, path: &str, action: Action) -> ToSink {
        self.offered += 1;
        let op = Op::new(RelPath::new(path).unwrap(), 1, action);
        ToSink::Offer(Offer { lane: Lane::Ordered, number: self.offered - 1, transfer: self.offered, op })
    }

    async fn offer(&mut self, path: &str, action: Action) {
        let offer = self.next_offer(path, action);
        self.control.send_message(&offer).await.unwrap();
    }

    /// `None` once the victim has hung up.
    async fn hear(&self) -> Option<ToSource> {
        loop {
            match self.control.recv_message(wire::MAX_MESSAGE_BYTES).await.ok()? {
                ToSource::Heartbeat(_) | ToSource::Latency(_) | ToSource::Fresh(_) => {
                    self.control.send_message(&ToSink::Heartbeat).await.ok()?
                }
                message => return Some(message),
            }
        }
    }

    async fn ask<R: Request>(&self, request: &R) -> R::Reply {
        self.control.send_message(&ToSink::Ask { id: 1, call: Call::new(request) }).await.unwrap();
        let Some(ToSource::Answer { id: 1, answer }) = self.hear().await else { panic!("no answer came") };
        answer.unwrap().open::<R>().unwrap()
    }

    async fn stream(&self) -> Link {
        let name = hello::StreamName { number: 1, id: self.streams.replace(self.streams.get() + 1), is_auto: false };
        let hello = hello::AttachStream { session: self.session, name, clear: false };
        self.dialer.call(self.dialer.address.port, &hello, PATIENCE).await.unwrap().0
    }
}

fn file(size: u64) -> Action {
    Action::File(FileOffer {
        attributes: Meta { mode: 0o644, ..Meta::default() }.into(),
        size,
        size_now: size,
        ..FileOffer::default()
    })
}

/// Afterwards nothing may have appeared beside `DATA_DIR`, and a real master must still be served.
fn against_a_subordinate(attempts: impl AsyncFnOnce(&Node)) {
    let mut pair = Pair::new("auto", "");
    let outside = pair.replica.scratch().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("private"), "x").unwrap();
    pair.replica.start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, attempts(&pair.replica)).await }).unwrap();
    assert_eq!(trees::files_under(&outside), [outside.join("private")]);
    assert!(!pair.replica.home.join("escaped").exists());
    pair.replica.pts(&["follow", "east"]).expect(0, &[]);
    pair.master.write("honest", "work");
    pair.master.start();
    pair.master.wait();
    assert_eq!(pair.replica.read("honest").unwrap(), b"work");
}

#[test]
fn illegal_paths_and_lengths_end_the_session() {
    against_a_subordinate(async |victim| {
        let absolute = victim.home.join("escaped");
        for path in ["../escaped", "a/../../escaped", absolute.to_str().unwrap(), ".nzptstmp/x", ".nzptskept"] {
            let mut rogue = Rogue::connect(victim).await;
            // No such path can be built, so it is written over a legal one of the same length.
            let mut message = wire::encode(&rogue.next_offer(&"@".repeat(path.len()), file(0)));
            message.iter_mut().filter(|byte| **byte == b'@').zip(path.bytes()).for_each(|(byte, real)| *byte = real);
            let mut bytes = Vec::new();
            wire::delimit(&message, &mut bytes);
            rogue.control.send(&[&bytes]).await.unwrap();
            assert_eq!(rogue.hear().await, None, "{path}");
        }
        let mut rogue = Rogue::connect(victim).await;
        rogue.offer("huge", file(u64::MAX)).await;
        assert_eq!(rogue.hear().await, None);
        let rogue = Rogue::connect(victim).await;
        rogue.control.send(&[&u32::MAX.to_le_bytes()]).await.unwrap();
        assert_eq!(rogue.hear().await, None);
        assert!(trees::files_under(&victim.data).is_empty());
    });
}

#[test]
fn nothing_is_written_or_read_through_a_symlink() {
    against_a_subordinate(async |victim| {
        let mut rogue = Rogue::connect(victim).await;
        let target = victim.scratch().join("outside").into_os_string().into_encoded_bytes();
        rogue.offer("link", Action::Symlink { meta: Meta::default(), target }).await;
        rogue.offer("link/file", file(0)).await;
        rogue.offer("link/dir/below", Action::Dir(Meta::default().into())).await;
        rogue.offer("link/private", Action::Delete).await;
        rogue
            .offer("stolen", Action::Rename { from: RelPath::new("link/private").unwrap(), is_dir: false, replaces: 0 })
            .await;
        let mut refused = Vec::new();
        loop {
            match rogue.hear().await.unwrap() {
                ToSource::Failed { number, .. } => refused.push(number),
                ToSource::Durable { below: 5, .. } => break,
                _ => {}
            }
        }
        assert_eq!(refused, [1, 2]);
        let ranges = vec![(RelPath::new("link/private").unwrap(), 0..1)];
        assert!(matches!(rogue.ask(&ReadDigests { ranges, sync: false }).await[..], [Digested::Missing]));
        assert_eq!(rogue.ask(&ListNames { id: 1, start: RelPath::new("link").ok() }).await, []);
    });
}

#[test]
fn frames_that_lie_about_their_size_are_never_written() {
    against_a_subordinate(async |victim| {
        let mut rogue = Rogue::connect(victim).await;
        rogue.offer("file", file(8000)).await;
        assert!(matches!(rogue.hear().await, Some(ToSource::Want(_))));
        let frame = |range, codec, payload: &[u8], payload_bytes| {
            let extents = vec![Extent { transfer: 1, range, content: Content::Data(wire::hash(&[0; 8000])) }];
            [&Header { id: 0, codec, is_in_context: false, payload_bytes, proof: None, extents }.to_bytes(), payload]
                .concat()
        };
        let frames = [
            u32::MAX.to_le_bytes().to_vec(),
            frame(0..8000, Codec::Stored, b"", u32::MAX),
            frame(1..8001, Codec::Stored, &[0; 8000], 8000),
        ];
        for codec in [Codec::Deflate, Codec::Zstd, Codec::Lz4, Codec::Columnar] {
            let mut bomb = vec![0; MIB];
            let length = Encoder::default().encode(Method { codec, level: 9 }, &vec![0; MIB], &mut bomb).unwrap();
            let stream = rogue.stream().await;
            stream.send(&[&frame(0..8000, codec, &bomb[..length], length as u32)]).await.unwrap();
            assert_eq!(rogue.hear().await, Some(ToSource::Undecodable(0)));
            assert!(victim.read("file").is_none());
        }
        for bytes in frames {
            let stream = rogue.stream().await;
            stream.send(&[&bytes]).await.unwrap();
            stream.closed().await;
            assert!(victim.read("file").is_none());
        }
        let stream = rogue.stream().await;
        stream.send(&[&frame(0..8000, Codec::Stored, &[0; 8000], 8000)]).await.unwrap();
        assert_eq!(
            [rogue.hear().await, rogue.hear().await],
            [ToSource::Received(0), ToSource::Durable { lane: Lane::Ordered, below: 1 }].map(Some)
        );
    });
}

#[test]
fn a_thousand_endless_handshakes_are_cut_off_and_keep_nobody_out() {
    pts::io::sys::raise_open_file_limit();
    let mut pair = Pair::new("auto", "SENDER_THREADS=4");
    pair.replica.start();
    let dial = |number: u64| {
        let mut stranger = TcpStream::connect(pair.replica.address()).unwrap();
        // Nothing, the start of a long TLS record, or noise.
        let _ =
            stranger.write_all(&[vec![], vec![22, 3, 1, 0x3f, 0xff, 1], data::noise(number, 300)][number as usize % 3]);
        stranger
    };
    let strangers: Vec<_> = (0..1000).map(dial).collect();
    pair.master.put("file", data::noise(1, 8 * MIB));
    pair.master.start();
    pair.converge();
    assert!(fs::read_dir(format!("/proc/{}/fd", pair.replica.pid())).unwrap().count() < 400);
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        assert!(
            stranger
                .read_to_end(&mut Vec::new())
                .err()
                .is_none_or(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
        );
    }
    assert!(pair.replica.stderr().lines().count() < 30);
}

#[test]
fn a_pull_takes_only_what_it_asked_for() {
    let node = Node::new("east", "auto", None);
    let listener = std::net::TcpListener::bind((node.ip, node.port)).unwrap();
    let out = node.path("wanted");
    let keys = Keys::new(&SetKey::load(&node.home.join("set.key")).unwrap()).unwrap();
    let mut pull =
        node.command("pts", &["copy", "--param", "SENDER_THREADS=1", &format!("pts://{}/wanted", node.address())]);
    let pull = pull.arg(&out).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let lie = async {
        let link = loop {
            let (mut caller, hello) = pts::link::answer(listener.accept()?.0.into(), &keys).await?;
            if let Some((Pull { .. }, responder)) = hello.open()? {
                break caller.accept(responder, &Some(Pulled { single_file: true })).await?;
            }
        };
        let op = Op {
            path: RelPath::new("beside")?,
            lineage: 0,
            may_replace: true,
            arrival: None,
            position: 0,
            as_of: 0,
            absent_companions: Vec::new(),
            action: Action::Dir(Default::default()),
        };
        link.send_message(&ToSink::Offer(Offer { lane: Lane::Ordered, number: 0, transfer: 1, op })).await?;
        loop {
            match link.recv_message(1 << 20).await? {
                ToSource::Failed { cause, .. } => return std::io::Result::Ok(cause),
                ToSource::Durable { .. } => return Ok("it was written".into()),
                _ => {}
            }
        }
    };
    let cause = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(lie).unwrap();
    crate::rig::Outcome::from(pull.wait_with_output().unwrap()).expect(1, &[]);
    assert!(cause.contains("not asked for") && !node.path("beside").exists(), "{cause}");
}
