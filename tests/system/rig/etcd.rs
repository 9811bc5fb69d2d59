//! An etcd of the test's own, and a gate in front of it that can kill a process at a chosen step.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use base64::prelude::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{eventually, fresh_address, host};

const PORT: u16 = 22379;

pub struct Etcd {
    pub ip: Ipv4Addr,
    pub scheme: &'static str,
    pub options: Vec<String>,
    pub dir: tempfile::TempDir,
    /// The other members of its cluster.
    peers: Vec<Ipv4Addr>,
    process: Option<Child>,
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

    /// Fails with etcd's answer.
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

    fn cluster(&self) -> String {
        let members: Vec<_> = self.peers.iter().chain([&self.ip]).map(|ip| format!("{ip}=http://{ip}:22380")).collect();
        format!(
            "--data-dir={} --name={1} --initial-advertise-peer-urls=http://{1}:22380 --initial-cluster={2}",
            self.path("data").display(),
            self.ip,
            members.join(",")
        )
    }

    /// Running members of one cluster.
    pub fn three() -> [Self; 3] {
        let mut members = [(); 3].map(|()| Self::new());
        let all = members.each_ref().map(|member| member.ip);
        for member in &mut members {
            member.peers = all.into_iter().filter(|ip| *ip != member.ip).collect();
            member.launch();
        }
        members.iter().for_each(Self::await_service);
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
        let listening = format!(
            "--listen-client-urls={0} --advertise-client-urls={0} --listen-peer-urls=http://{1}:22380",
            self.url(),
            self.ip
        );
        // A member that is alone need not wait long to elect itself.
        let mut command = Command::new("etcd");
        command
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .args(self.cluster().split(' '))
            .args(listening.split(' '));
        command
            .args(["--heartbeat-interval=20", "--election-timeout=200"].iter().filter(|_| self.peers.is_empty()))
            .args(&self.options)
            .stderr(File::create(self.path("log")).unwrap());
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
            let _ = (process.kill(), process.wait());
        }
    }

    pub fn control(&self, arguments: &str) -> String {
        host::sh(&format!(
            "cd '{}'; NO_PROXY='*' ETCDCTL_API=3 etcdctl --endpoints={} {arguments}",
            self.dir.path().display(),
            self.url()
        ))
    }

    /// Empty, or from a snapshot that `control` saved.
    pub fn come_back(&mut self, snapshot: Option<&str>) {
        self.kill();
        fs::remove_dir_all(self.path("data")).unwrap();
        snapshot.map(|name| self.control(&format!("snapshot restore {name} {}", self.cluster())));
        self.start();
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}

/// How many steps are still let through, and whom the next one kills.
type Trap = Arc<Mutex<Option<(usize, u32)>>>;

/// A step is any transaction that names an intent, or deletes a retirement. The victim dies when etcd
/// has carried it out, and before its sender has heard.
pub struct Gate {
    ip: Ipv4Addr,
    trap: Trap,
    refuses_transactions: Arc<AtomicBool>,
}

fn is_step(request: &Value) -> bool {
    let names = |operation: &Value, kind: &str, prefix: &str| {
        let key = BASE64_STANDARD.decode(operation[kind]["key"].as_str().unwrap_or_default()).unwrap();
        String::from_utf8_lossy(&key).contains(prefix)
    };
    request["success"].as_array().into_iter().flatten().any(|operation| {
        ["request_put", "request_range", "request_delete_range"].iter().any(|kind| names(operation, kind, "/intents/"))
            || names(operation, "request_put", "/segments/")
            || names(operation, "request_delete_range", "/retired/")
    })
}

fn relay(near: TcpStream, etcd: Ipv4Addr, trap: Trap, refuses_transactions: &AtomicBool) -> std::io::Result<()> {
    let (mut far, victim) = (TcpStream::connect((etcd, PORT))?, Arc::new(Mutex::new(None)));
    let (mut answers, mut back, doomed, sprung) = (far.try_clone()?, near.try_clone()?, victim.clone(), trap.clone());
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    std::thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(length @ 1..) = answers.read(&mut bytes) {
            if let Some(pid) = doomed.lock().unwrap().take() {
                let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
                *sprung.lock().unwrap() = None;
                // What etcd never answered, nobody may hear.
                if fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim() == "etcd") {
                    break;
                }
            }
            if back.write_all(&bytes[..length]).is_err() {
                break;
            }
        }
        let _ = back.shutdown(Shutdown::Both);
    });
    let mut requests = BufReader::new(near);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if requests.read_line(&mut head)? == 0 {
                return far.shutdown(Shutdown::Both);
            }
        }
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
        let mut body = vec![0; length];
        requests.read_exact(&mut body)?;
        if refuses_transactions.load(Relaxed) && head.starts_with("POST /v3/kv/txn") {
            let refusal = json!({ "message": "etcdserver: mvcc: database space exceeded", "code": 8 }).to_string();
            let answer =
                format!("HTTP/1.1 429 Too Many Requests\r\ncontent-length: {}\r\n\r\n{refusal}", refusal.len());
            requests.get_mut().write_all(answer.as_bytes())?;
            continue;
        }
        if is_step(&serde_json::from_slice(&body)?)
            && let Some((left, pid)) = &mut *trap.lock().unwrap()
        {
            *victim.lock().unwrap() = (*left == 0).then_some(*pid as i32);
            *left = left.wrapping_sub(1);
        }
        far.write_all(&[head.as_bytes(), &body].concat())?;
    }
}

impl Gate {
    pub fn new(etcd: &Etcd) -> Self {
        let gate = Self { ip: fresh_address(), trap: Trap::default(), refuses_transactions: Arc::default() };
        let refuses_transactions = gate.refuses_transactions.clone();
        let (listener, trap, etcd) = (TcpListener::bind((gate.ip, PORT)).unwrap(), gate.trap.clone(), etcd.ip);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let trap = trap.clone();
                let refuses_transactions = refuses_transactions.clone();
                std::thread::spawn(move || relay(near, etcd, trap, &refuses_transactions));
            }
        });
        gate
    }

    pub fn url(&self) -> String {
        format!("http://{}:{PORT}", self.ip)
    }

    /// As an etcd before 3.4.23 or 3.5.7 does when it is out of space.
    pub fn refuse_transactions(&self) {
        self.refuses_transactions.store(true, Relaxed);
    }

    pub fn kill_at(&self, step: usize, pid: u32) {
        *self.trap.lock().unwrap() = Some((step, pid));
    }

    pub fn has_killed(&self) -> bool {
        self.trap.lock().unwrap().is_none()
    }

    /// Returns whether it had killed, or was about to.
    pub fn disarm(&self) -> bool {
        if self.trap.lock().unwrap().take_if(|(left, _)| *left < usize::MAX / 2).is_some() {
            return false;
        }
        eventually("the victim is killed", || self.has_killed());
        true
    }
}
