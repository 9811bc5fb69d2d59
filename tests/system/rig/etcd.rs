//! An etcd of the test's own, and a gate in front of it that can kill a process at a chosen step. Touches the disk,
//! loopback and the processes that the test started.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use base64::prelude::*;
use http_body_util::{BodyExt, Either, Empty, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http2::SendRequest;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::{eventually, fresh_address, host};

const PORT: u16 = 22379;
const PEER_PORT: u16 = 22380;

pub struct Etcd {
    pub ip: Ipv4Addr,
    pub scheme: &'static str,
    pub options: Vec<String>,
    pub dir: tempfile::TempDir,
    /// The other members of its cluster.
    peers: Vec<Ipv4Addr>,
    process: Option<Child>,
}

fn peer_url(ip: Ipv4Addr) -> String {
    format!("http://{ip}:{PEER_PORT}")
}

impl Etcd {
    pub fn new() -> Self {
        Self {
            ip: fresh_address(),
            scheme: "http",
            options: Vec::new(),
            dir: tempfile::tempdir_in("/var/tmp").unwrap(),
            peers: Vec::new(),
            process: None,
        }
    }

    pub fn url(&self) -> String {
        format!("{}://{}:{PORT}", self.scheme, self.ip)
    }

    pub fn address(&self) -> SocketAddr {
        (self.ip, PORT).into()
    }

    /// Writes through etcd's JSON gateway, which shares no code with pts. Fails with etcd's answer.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), String> {
        let body = json!({ "key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value) }).to_string();
        let mut stream = TcpStream::connect(self.address()).unwrap();
        let request = format!("POST /v3/kv/put HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        let answer = std::io::read_to_string(stream).unwrap();
        if answer.starts_with("HTTP/1.0 200") { Ok(()) } else { Err(answer) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn cluster_options(&self) -> [String; 4] {
        let members: Vec<_> = self.peers.iter().chain([&self.ip]).map(|ip| format!("{ip}={}", peer_url(*ip))).collect();
        [
            format!("--data-dir={}", self.path("data").display()),
            format!("--name={}", self.ip),
            format!("--initial-advertise-peer-urls={}", peer_url(self.ip)),
            format!("--initial-cluster={}", members.join(",")),
        ]
    }

    /// Starts three members of one cluster.
    pub fn three() -> [Self; 3] {
        let mut members = [(); 3].map(|()| Self::new());
        let all = members.each_ref().map(|member| member.ip);
        for member in &mut members {
            member.peers = all.into_iter().filter(|ip| *ip != member.ip).collect();
            member.launch();
        }
        for member in &members {
            member.await_service();
        }
        members
    }

    pub fn is_leader(&self) -> bool {
        self.control("endpoint status").split(", ").nth(4) == Some("true")
    }

    pub fn start(&mut self) {
        self.launch();
        self.await_service();
    }

    fn launch(&mut self) {
        let mut command = Command::new("etcd");
        command.env_clear().env("PATH", std::env::var("PATH").unwrap());
        command.args(self.cluster_options());
        command.arg(format!("--listen-client-urls={}", self.url()));
        command.arg(format!("--advertise-client-urls={}", self.url()));
        command.arg(format!("--listen-peer-urls={}", peer_url(self.ip)));
        if self.peers.is_empty() {
            // A member that is alone need not wait long to elect itself.
            command.args(["--heartbeat-interval=20", "--election-timeout=200"]);
        }
        command.args(&self.options);
        command.stderr(File::create(self.path("log")).unwrap());
        self.process = Some(command.spawn().unwrap());
    }

    fn await_service(&self) {
        eventually("etcd serves", || fs::read_to_string(self.path("log")).unwrap().contains("client requests on"));
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Runs etcdctl.
    pub fn control(&self, arguments: &str) -> String {
        host::sh(&format!(
            "cd '{}'; NO_PROXY='*' ETCDCTL_API=3 etcdctl --endpoints={} {arguments}",
            self.dir.path().display(),
            self.url()
        ))
    }

    /// Restarts etcd with no data, or from a snapshot that `control` saved.
    pub fn come_back(&mut self, snapshot: Option<&str>) {
        self.kill();
        fs::remove_dir_all(self.path("data")).unwrap();
        if let Some(name) = snapshot {
            self.control(&format!("snapshot restore {name} {}", self.cluster_options().join(" ")));
        }
        self.start();
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}

/// As much of etcd's `TxnRequest` as shows which keys it names.
#[derive(Message)]
struct Transaction {
    #[prost(message, repeated, tag = "2")]
    success: Vec<Operation>,
}

#[derive(Message)]
struct Operation {
    #[prost(message, required, tag = "1")]
    read: Keyed,
    #[prost(message, required, tag = "2")]
    put: Keyed,
    #[prost(message, required, tag = "3")]
    delete: Keyed,
}

/// The key is empty in the two kinds that an operation is not.
#[derive(Message)]
struct Keyed {
    #[prost(string, tag = "1")]
    key: String,
}

/// A step is any transaction that names an intent, puts a segment, or deletes a retirement.
fn is_step(grpc_body: &[u8]) -> bool {
    const GRPC_PREFIX_BYTES: usize = 5;
    let transaction = Transaction::decode(&grpc_body[GRPC_PREFIX_BYTES..]).unwrap();
    transaction.success.iter().any(|Operation { read, put, delete }| {
        [read, put, delete].iter().any(|keyed| keyed.key.contains("/intents/"))
            || put.key.contains("/segments/")
            || delete.key.contains("/retired/")
    })
}

#[derive(Default)]
enum Trap {
    #[default]
    Clear,
    Armed {
        steps_to_pass: usize,
        victim: u32,
    },
    /// The fatal step is with etcd, and the victim still lives.
    Sprung,
}

#[derive(Default)]
struct Rules {
    trap: Mutex<Trap>,
    refuses_transactions: AtomicBool,
}

impl Rules {
    /// Returns the victim if this step is the fatal one.
    fn count_step(&self) -> Option<u32> {
        let mut trap = self.trap.lock().unwrap();
        match *trap {
            Trap::Armed { steps_to_pass: 0, victim } => {
                *trap = Trap::Sprung;
                return Some(victim);
            }
            Trap::Armed { ref mut steps_to_pass, .. } => *steps_to_pass -= 1,
            Trap::Clear | Trap::Sprung => {}
        }
        None
    }
}

type Reply = Response<Either<Incoming, Empty<Bytes>>>;

fn out_of_space() -> Reply {
    Response::builder()
        .header("content-type", "application/grpc")
        .header("grpc-status", tonic::Code::ResourceExhausted as i32)
        .header("grpc-message", "etcdserver: mvcc: database space exceeded")
        .body(Either::Right(Empty::new()))
        .unwrap()
}

async fn forward(
    request: Request<Incoming>,
    mut etcd: SendRequest<Full<Bytes>>,
    rules: Arc<Rules>,
) -> anyhow::Result<Reply> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let is_transaction = head.uri.path() == "/etcdserverpb.KV/Txn";
    if is_transaction && rules.refuses_transactions.load(Relaxed) {
        return Ok(out_of_space());
    }
    let victim = if is_transaction && is_step(&body) { rules.count_step() } else { None };
    let response = etcd.send_request(Request::from_parts(head, Full::new(body))).await;
    if let Some(pid) = victim {
        let is_etcd = fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == "etcd");
        let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
        *rules.trap.lock().unwrap() = Trap::Clear;
        ensure!(!is_etcd, "what etcd never answered, nobody may hear");
    }
    Ok(response?.map(Either::Left))
}

/// Serves one connection until the caller or etcd hangs up.
async fn relay(near: tokio::net::TcpStream, etcd: SocketAddr, rules: Arc<Rules>) -> anyhow::Result<()> {
    let far = tokio::net::TcpStream::connect(etcd).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    let (sender, far) = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(far)).await?;
    let far = tokio::spawn(far);
    let service = hyper::service::service_fn(move |request| {
        // A task of its own kills the victim even if the caller hangs up first.
        let forwarding = tokio::spawn(forward(request, sender.clone(), rules.clone()));
        async { forwarding.await.unwrap() }
    });
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::select! {
        _ = server.serve_connection(TokioIo::new(near), service) => {}
        _ = far => {}
    }
    Ok(())
}

/// A gRPC proxy in front of etcd. Its victim dies when etcd has carried out the chosen step, and before the step's
/// sender has heard.
pub struct Gate {
    ip: Ipv4Addr,
    rules: Arc<Rules>,
}

impl Gate {
    pub fn new(etcd: &Etcd) -> Self {
        let gate = Self { ip: fresh_address(), rules: Arc::default() };
        let listener = TcpListener::bind((gate.ip, PORT)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let rules = gate.rules.clone();
        let etcd = etcd.address();
        let accepting = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            loop {
                if let Ok((near, _)) = listener.accept().await {
                    tokio::spawn(relay(near, etcd, rules.clone()));
                }
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(accepting));
        gate
    }

    pub fn url(&self) -> String {
        format!("http://{}:{PORT}", self.ip)
    }

    /// Refuses every transaction, as an etcd before 3.4.23 or 3.5.7 does when it is out of space.
    pub fn refuse_transactions(&self) {
        self.rules.refuses_transactions.store(true, Relaxed);
    }

    /// Steps are counted from 0.
    pub fn kill_at(&self, step: usize, pid: u32) {
        *self.rules.trap.lock().unwrap() = Trap::Armed { steps_to_pass: step, victim: pid };
    }

    pub fn has_killed(&self) -> bool {
        matches!(*self.rules.trap.lock().unwrap(), Trap::Clear)
    }

    /// Returns whether the gate had killed, or was about to.
    pub fn disarm(&self) -> bool {
        let mut trap = self.rules.trap.lock().unwrap();
        if matches!(*trap, Trap::Armed { .. }) {
            *trap = Trap::Clear;
            return false;
        }
        drop(trap);
        eventually("the victim is killed", || self.has_killed());
        true
    }
}
