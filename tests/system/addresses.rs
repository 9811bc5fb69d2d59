//! Tests hosts whose names have two addresses, the first of them dead. Runs real daemons with hosts files of their own.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;

use socket2::{Domain, Socket, Type};

use crate::rig::etcd::Etcd;
use crate::rig::{MIB, Node, Pair, data, eventually, host};

/// An address at which some ports drop every attempt to connect, because their queues are full.
struct BlackHole {
    ip: Ipv4Addr,
    _sockets: Vec<Socket>,
}

impl BlackHole {
    /// The resolver puts first the address nearest to the caller's 127.0.0.1, and no node's is as near as these.
    fn new(ports: &[u16]) -> Self {
        (2..=254).find_map(|last| Self::at(Ipv4Addr::new(127, 0, 0, last), ports).ok()).unwrap()
    }

    fn at(ip: Ipv4Addr, ports: &[u16]) -> io::Result<Self> {
        let mut sockets = Vec::new();
        for &port in ports {
            let address = SocketAddr::from((ip, port));
            let listener = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            listener.bind(&address.into())?;
            listener.listen(0)?;
            sockets.push(listener);
            sockets.push(TcpStream::connect(address)?.into());
        }
        Ok(Self { ip, _sockets: sockets })
    }

    /// Lines for `/etc/hosts`.
    fn ahead_of(&self, live: Ipv4Addr, name: &str) -> String {
        format!("{} {name}\n{live} {name}\n", self.ip)
    }
}

/// Has `node`'s programs run with an `/etc/hosts` of their own.
fn give_hosts_file(node: &mut Node, hosts: &str) {
    let dir = node.scratch().display().to_string();
    let programs = node.programs.display();
    let wrapper = format!(
        r#"#!/bin/sh
exec unshare --mount sh -ec 'mount --bind {dir}/hosts /etc/hosts; RESOLV_MULTI=on exec "$0" "$@"' "{programs}/${{0##*/}}" "$@"
"#
    );
    fs::write(node.scratch().join("hosts"), hosts).unwrap();
    fs::write(node.scratch().join("wrapper"), wrapper).unwrap();
    host::sh(&format!("cd '{dir}'; for program in pts ptsd ptsconfigure; do install wrapper $program; done"));
    node.programs = dir.into();
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
#[ignore = "needs root"]
fn replication_copies_and_the_doctor_reach_the_second_address() {
    let mut pair = Pair::new("auto", "SENDER_THREADS=2");
    let port = pair.replica.port;
    let dead = BlackHole::new(&[port, port + 1, port + 2]);
    give_hosts_file(&mut pair.master, &dead.ahead_of(pair.replica.ip, "west"));
    pair.master.set(&format!("SUBORDINATES=west:{port}"));
    pair.replica.start();
    let source = pair.master.home.join("pts.conf");
    pair.master.pts(&["copy", text(&source), &format!("pts://west:{port}/copied")]).expect(0, &["1 file(s) sent"]);
    pair.replica.remove("copied");

    pair.master.start();
    pair.master.put("file", data::noise(1, 3 * MIB));
    pair.converge();
    pair.master.pts(&["doctor"]).expect(0, &["round trip", "0 failure(s)"]);
}

#[test]
#[ignore = "needs root"]
fn a_pool_reaches_the_second_address_of_etcd_and_of_a_worker() {
    let mut etcd = Etcd::new();
    etcd.start();
    let etcd_port: u16 = etcd.url().rsplit(':').next().unwrap().parse().unwrap();
    let mut worker = Node::new("worker", "auto", None);
    let mut client = Node::new("client", "auto", Some(&worker));
    let dead = BlackHole::new(&[worker.port, etcd_port]);
    let hosts = dead.ahead_of(worker.ip, "worker") + &dead.ahead_of(etcd.ip, "etcd");
    give_hosts_file(&mut worker, &hosts);
    give_hosts_file(&mut client, &hosts);
    worker.set(&format!("POOL={},ADVERTISE=worker", etcd.url()));
    client.set(&format!("POOL=http://etcd:{etcd_port}"));
    worker.start();
    eventually("it has joined", || worker.status()["pool"]["state"] == "up");

    let source = client.scratch().join("source");
    let got = client.scratch().join("got");
    fs::write(&source, data::lineitem(MIB)).unwrap();
    client.pts(&["table", "put", "lib.t", text(&source), "--param", "COPIES=0"]).expect(0, &[]);
    client.pts(&["table", "get", "lib.t", text(&got)]).expect(0, &[]);
    assert!(fs::read(got).unwrap() == fs::read(source).unwrap());
}
