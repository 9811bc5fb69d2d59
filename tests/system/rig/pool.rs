//! Workers around one etcd, a home that only runs commands, and a slow link to put between them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;

use super::etcd::Etcd;
use super::{Node, Outcome, PATIENCE, eventually, fresh_address, trees};

pub struct Pool {
    pub workers: Vec<Node>,
    pub client: Node,
    pub etcd: Etcd,
    /// What each table must hold.
    pub tables: BTreeMap<String, Vec<u8>>,
    params: String,
}

impl Pool {
    pub fn new(workers: usize) -> Self {
        let mut etcd = Etcd::new();
        etcd.start();
        let params = format!("POOL={}", etcd.url());
        let mut pool = Self::around(etcd, params);
        (0..workers).for_each(|_| pool.add(""));
        pool
    }

    /// `params` are those of every home.
    pub fn around(etcd: Etcd, params: String) -> Self {
        let client = Node::new("client", "auto", None);
        client.set(&params);
        Self { workers: Vec::new(), client, etcd, tables: BTreeMap::new(), params }
    }

    /// Starts the worker `wN`, on each back end in turn.
    pub fn add(&mut self, params: &str) {
        let number = self.workers.len();
        let mut worker = Node::new(&format!("w{number}"), ["auto", "epoll"][number % 2], Some(&self.client));
        worker.set(&format!("{},{params}", self.params));
        worker.start();
        eventually("it has joined", || worker.status()["pool"]["state"] == "up");
        self.workers.push(worker);
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.client.scratch().join(name)
    }

    /// `@name` stands for a scratch file.
    pub fn words(&self, line: &str) -> Vec<String> {
        line.split(' ')
            .map(|word| word.strip_prefix('@').map_or(word.into(), |name| self.file(name).display().to_string()))
            .collect()
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.client.command("pts", &[]).args(self.words(line)).output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Outcome {
        self.run(line).expect(0, &[])
    }

    #[track_caller]
    pub fn put(&mut self, table: &str, bytes: Vec<u8>, params: &str) {
        fs::write(self.file("source"), &bytes).unwrap();
        self.ok(&format!("table put {table} @source --replace --param {params}"));
        self.tables.insert(table.into(), bytes);
    }

    #[track_caller]
    pub fn append(&mut self, table: &str, bytes: &[u8]) {
        fs::write(self.file("source"), bytes).unwrap();
        self.ok(&format!("table append --raw {table} @source"));
        self.tables.get_mut(table).unwrap().extend(bytes);
    }

    #[track_caller]
    pub fn get(&self, table: &str) -> Vec<u8> {
        self.ok(&format!("table get {table} @back"));
        fs::read(self.file("back")).unwrap()
    }

    #[track_caller]
    pub fn check_tables(&self) {
        assert_eq!(
            Vec::from_iter(self.column("tables", "name").iter().flat_map(Value::as_str)),
            Vec::from_iter(self.tables.keys())
        );
        for (table, bytes) in &self.tables {
            assert!(self.get(table) == *bytes, "{table} differs");
        }
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ok("pool status --json").stdout).unwrap()
    }

    pub fn column(&self, list: &str, field: &str) -> Vec<Value> {
        self.status()[list].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
    }

    /// By worker, in the order of their names.
    pub fn loads(&self) -> Vec<u64> {
        self.column("workers", "bytes").iter().flat_map(Value::as_u64).collect()
    }

    pub fn segment_files(&self, worker: usize) -> Vec<PathBuf> {
        trees::files_under(&self.workers[worker].home.join("pool/segments"))
    }

    /// The segments that a put has sent to the worker, and that have no name yet.
    pub fn staged_files(&self, worker: usize) -> Vec<PathBuf> {
        trees::files_under(&self.workers[worker].home.join("pool/.nzptstmp"))
    }

    #[track_caller]
    pub fn wait(&self) {
        self.ok(&format!("pool wait --timeout {}", PATIENCE.as_secs()));
    }

    /// At rest, every table is right, and the disks and the catalogue hold nothing else.
    #[track_caller]
    pub fn converge(&self) {
        self.wait();
        self.check_tables();
        eventually("no space is leaked", || {
            let dirs = self
                .workers
                .iter()
                .flat_map(|worker| ["segments", ".nzptstmp"].map(|dir| worker.home.join("pool").join(dir)));
            let on_disk: u64 = dirs
                .flat_map(|dir| trees::files_under(&dir))
                .flat_map(|file| file.metadata())
                .map(|found| found.len())
                .sum();
            let status = self.status();
            let keys = self.etcd.control("get --prefix --keys-only /pts/default/records/");
            let sum = |of: fn(&Value) -> u64| status["tables"].as_array().unwrap().iter().map(of).sum::<u64>();
            on_disk == sum(|table| table["stored_bytes"].as_u64().unwrap() * (table["copies"].as_u64().unwrap() + 1))
                && keys.split_whitespace().count() as u64 == 1 + sum(|table| 1 + table["segments"].as_u64().unwrap())
        });
    }

    /// Has everyone reach the only worker through a throttle.
    pub fn throttle(&self) -> Throttle {
        let worker = &self.workers[0];
        let throttle = Throttle::new((worker.ip, worker.port).into());
        worker.set(&format!("ADVERTISE={}", throttle.address));
        eventually("it is behind the throttle", || self.column("workers", "address") == [throttle.address.to_string()]);
        throttle
    }

    pub fn kill_and_wipe(&mut self, workers: &[usize]) {
        workers.iter().for_each(|&worker| self.workers[worker].kill());
        workers.iter().for_each(|&worker| fs::remove_dir_all(self.workers[worker].home.join("pool")).unwrap());
    }
}

#[derive(Clone, Copy, Default)]
struct Slowness {
    bytes_per_second: usize,
    seconds: usize,
    /// Of all connections, since it was last set.
    slowed_bytes: usize,
}

/// A relay that can be slow for the first bytes of each connection, in both directions.
pub struct Throttle {
    pub address: SocketAddr,
    slowness: Arc<Mutex<Slowness>>,
}

fn trickle(mut from: TcpStream, mut to: TcpStream, slowness: Arc<Mutex<Slowness>>) {
    std::thread::spawn(move || {
        let mut block = [0; 16 << 10];
        let mut slowed_bytes = 0;
        while let Ok(length @ 1..) = from.read(&mut block)
            && to.write_all(&block[..length]).is_ok()
        {
            let Slowness { bytes_per_second, seconds, .. } = *slowness.lock().unwrap();
            if slowed_bytes < bytes_per_second * seconds {
                slowed_bytes += length;
                slowness.lock().unwrap().slowed_bytes += length;
                std::thread::sleep(Duration::from_secs_f64(length as f64 / bytes_per_second as f64));
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Throttle {
    pub fn new(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((fresh_address(), target.port())).unwrap();
        let throttle = Self { address: listener.local_addr().unwrap(), slowness: Arc::default() };
        let slowness = throttle.slowness.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(target) else { continue };
                for socket in [&near, &far] {
                    // A link holds little, so its senders have to wait.
                    socket2::SockRef::from(socket).set_recv_buffer_size(64 << 10).unwrap();
                    socket.set_nodelay(true).unwrap();
                }
                trickle(far.try_clone().unwrap(), near.try_clone().unwrap(), slowness.clone());
                trickle(near, far, slowness.clone());
            }
        });
        throttle
    }

    /// Each connection has this rate until it has carried so many seconds' worth.
    pub fn slow_down(&self, bytes_per_second: usize, seconds: usize) {
        *self.slowness.lock().unwrap() = Slowness { bytes_per_second, seconds, slowed_bytes: 0 };
    }

    pub fn slowed_bytes(&self) -> usize {
        self.slowness.lock().unwrap().slowed_bytes
    }
}
