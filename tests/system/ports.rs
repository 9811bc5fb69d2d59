//! The engine's two ports are enough to carry a pipe to a pipe, with nothing added to the engine.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::rc::Rc;
use std::sync::Arc;

use pts::config::{Address, Senders, SetKey};
use pts::engine::blocks::{BlockData, BlockWriter, Blocks, Feed, MOST_OUTSTANDING_BLOCKS};
use pts::engine::sink::Sink;
use pts::engine::source::{Source, Totals};
use pts::engine::{End, Pipeline, Placement, Receivers, StreamPlan, Switchboard, hold_streams, one_shot_config};
use pts::io::blocking;
use pts::link::{self, Dialer, Keys};
use pts::wire::RelPath;
use pts::wire::control::Block;
use pts::wire::hello::{Node, Probe, ProbeReport, Token};
use tokio::net::TcpListener;
use tokio::sync::SetOnce;

use crate::rig::{MIB, PATIENCE, data};

const SESSION: Token = [7; 16];

struct PipeTarget(PipeWriter);

impl BlockWriter for PipeTarget {
    fn write(&self, _: &RelPath, _: &Block, data: BlockData<'_>) -> anyhow::Result<()> {
        let BlockData::Bytes { bytes, .. } = data else { anyhow::bail!("a pipe has only bytes") };
        Ok((&self.0).write_all(bytes)?)
    }
}

async fn receive(listener: TcpListener, keys: Arc<Keys>, placement: &Placement, output: PipeWriter) {
    let target = Arc::new(Blocks::new(Arc::new(PipeTarget(output))));
    let (sink, driver) = Sink::new(target, MOST_OUTSTANDING_BLOCKS, Receivers::new(placement).into());
    let switchboard = Rc::new(Switchboard::default());
    let _listed = switchboard.list(SESSION, End::Sink(sink));
    let next_caller = async || {
        let socket = link::tuned(listener.accept().await.unwrap().0).unwrap();
        link::answer(socket, &keys).await.unwrap()
    };
    let (mut caller, hello) = next_caller().await;
    let (Probe { .. }, responder) = hello.open().unwrap().unwrap();
    let control = caller.accept(responder, &ProbeReport::default()).await.unwrap();
    let attaching = async {
        loop {
            let (caller, hello) = next_caller().await;
            let (stream, responder) = hello.open().unwrap().unwrap();
            let switchboard = switchboard.clone();
            tokio::task::spawn_local(async move { switchboard.connect(caller, stream, responder, false).await });
        }
    };
    driver.run(control, attaching, async |call| Err(call.unknown().into()), |()| {}).await;
}

/// Offers the pipe's bytes as they come, without knowing how many there will be.
async fn offer_all(feed: &Feed, input: PipeReader) {
    let input = Arc::new(input);
    let name = RelPath::new("pipe").unwrap();
    let mut tickets = Vec::new();
    let mut offset = 0;
    loop {
        let input = input.clone();
        let chunk = blocking(move || {
            let mut chunk = Vec::new();
            (&*input).take(700_001).read_to_end(&mut chunk).map(|_| chunk).unwrap()
        });
        let chunk = chunk.await;
        if chunk.is_empty() {
            break;
        }
        let block = Block { offset, bytes: chunk.len() as u64, compare: false };
        offset = block.range().end;
        tickets.push(feed.offer(&name, block, Arc::new(chunk)).await);
    }
    for ticket in tickets {
        ticket.written().await.unwrap();
    }
}

/// Returns what went over the wire.
async fn send(port: u16, keys: Arc<Keys>, placement: &Placement, input: PipeReader) -> u64 {
    let config = pts::copy::config("COMPRESSION_LEVEL=1,SENDER_THREADS=4").unwrap();
    let totals = Arc::<Totals>::default();
    let (source, driver) = Source::with_pipeline(Pipeline::new(&config, placement, None).unwrap(), totals.clone());
    let dialer = Dialer::new(Address { host: "127.0.0.1".into(), port }, keys);
    let (control, _) =
        dialer.call(port, &Probe { caller: Node::default(), ports: 0, dir: None }, PATIENCE).await.unwrap();
    let end = Rc::new(SetOnce::new_with(Some(End::Source(source.clone()))));
    let feed = Feed::new(source, MOST_OUTSTANDING_BLOCKS);
    let log = Arc::default();
    tokio::select! {
        () = offer_all(&feed, input) => totals.wire.bytes(),
        ended = driver.run(control, "", &log, |_, finished| feed.note_finished(finished)) => panic!("{}", ended.cause),
        never = hold_streams(dialer, SESSION, StreamPlan::on_one_port(Senders::Fixed(4)), end) => match never {},
    }
}

#[test]
fn a_pipe_arrives_in_order_and_compressed_over_four_streams() {
    let bytes = data::lineitem(60 * MIB);
    let (input, mut producer) = std::io::pipe().unwrap();
    let (mut consumer, output) = std::io::pipe().unwrap();
    let transfer = async {
        let keys = Arc::new(Keys::new(&[SetKey([1; 32])]).unwrap());
        let placement = Placement::new(&one_shot_config()).unwrap();
        let listener = link::listen(Some([127, 0, 0, 1].into()), 0).unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::join!(send(port, keys.clone(), &placement, input), receive(listener, keys, &placement, output)).0
    };
    std::thread::scope(|scope| {
        let bytes = &bytes;
        scope.spawn(move || producer.write_all(bytes).unwrap());
        let arrived = scope.spawn(move || {
            let mut arrived = vec![0; bytes.len()];
            consumer.read_exact(&mut arrived).map(|()| arrived).unwrap()
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let wire_bytes = tokio::task::LocalSet::new().block_on(&runtime, transfer);
        assert!(arrived.join().unwrap() == *bytes);
        assert!(wire_bytes < bytes.len() as u64 / 2, "{wire_bytes} bytes were sent");
    });
}
