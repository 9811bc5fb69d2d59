//! The ways in which an etcd can be set up, and what pts says when it cannot get in.

use std::fs;
use std::time::{Duration, Instant};

use pts::config::{Home, PoolConfig};
use pts::pool::catalogue::requests::{Compact, GrantLease, ListChanges, RenewLease, RevokeLease};
use pts::pool::catalogue::{self, Found, Txn, keys};
use pts::pool::records::Id;
use pts::wire::request::{Call, Request};
use rustix::process::{Pid, Signal, kill_process};

use crate::rig::etcd::Etcd;
use crate::rig::pool::Pool;
use crate::rig::{MIB, Node, Outcome, data, host};

const AS_ROOT: &str = "--cacert ca.pem --cert root.pem --key root.key";

fn running_etcd() -> Etcd {
    let mut etcd = Etcd::new();
    etcd.start();
    etcd
}

fn issue_certificate(etcd: &Etcd, name: &str, options: &str) {
    host::sh(&format!(
        "cd '{}'; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
         -keyout {name}.key -out {name}.pem {options} 2>&1",
        etcd.dir.path().display()
    ));
}

/// etcd's own certificate is valid only for a server. The clients' are for `root`, `pts` and `stranger`, as CNs.
fn etcd_with_tls() -> Etcd {
    let mut etcd = Etcd::new();
    issue_certificate(&etcd, "ca", "");
    let leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    let server = format!("{leaf} -addext extendedKeyUsage=serverAuth -addext subjectAltName=IP:{}", etcd.ip);
    issue_certificate(&etcd, "server", &server);
    for client in ["root", "pts", "stranger"] {
        issue_certificate(&etcd, client, &format!("{leaf} -addext extendedKeyUsage=clientAuth"));
    }
    let dir = etcd.dir.path().display();
    etcd.options = vec![
        "--client-cert-auth".into(),
        "--bcrypt-cost=4".into(),
        format!("--trusted-ca-file={dir}/ca.pem"),
        format!("--cert-file={dir}/server.pem"),
        format!("--key-file={dir}/server.key"),
    ];
    etcd.scheme = "https";
    etcd.start();
    etcd
}

fn enable_users(etcd: &Etcd) {
    for line in [
        "user add root:top",
        "user add pts:secret",
        "role add pts",
        "role grant-permission pts --prefix readwrite /pts/",
        "user grant-role pts pts",
        "auth enable",
    ] {
        etcd.control(&format!("{AS_ROOT} {line}"));
    }
}

fn tls_params(etcd: &Etcd, client: &str) -> String {
    let dir = etcd.dir.path().display();
    format!("POOL={},ETCD_CA={dir}/ca.pem,ETCD_CERT={dir}/{client}.pem,ETCD_KEY={dir}/{client}.key", etcd.url())
}

fn login_param(etcd: &Etcd, login: &str) -> String {
    let path = etcd.dir.path().join("login");
    fs::write(&path, login).unwrap();
    format!("ETCD_AUTH_FILE={}", path.display())
}

fn pool_with_a_table(etcd: Etcd, params: String) -> Pool {
    let mut pool = Pool::around(etcd, params);
    pool.add("");
    pool.put("lib.t", data::lineitem(MIB), "COPIES=0");
    pool.check_tables();
    pool
}

fn plain_pool(etcd: Etcd) -> Pool {
    let params = format!("POOL={}", etcd.url());
    pool_with_a_table(etcd, params)
}

#[test]
fn the_json_gateway_may_be_off() {
    let mut etcd = Etcd::new();
    etcd.options.push("--enable-grpc-gateway=false".into());
    etcd.start();
    assert!(etcd.put("/other", b"through the gateway").is_err());
    plain_pool(etcd).converge();
}

#[test]
fn without_a_login_the_user_is_the_cn_of_the_certificate() {
    let etcd = etcd_with_tls();
    enable_users(&etcd);
    let params = tls_params(&etcd, "pts");
    let pool = pool_with_a_table(etcd, params);
    pool.client.set(&tls_params(&pool.etcd, "stranger"));
    pool.run("table list").expect_one_line(1, &["permission denied", "ETCD_AUTH_FILE", "CN"]);
}

#[test]
fn a_login_overrides_the_cn_even_if_users_are_enabled_under_a_running_pool() {
    let etcd = etcd_with_tls();
    let params = format!("{},{}", tls_params(&etcd, "stranger"), login_param(&etcd, "pts:secret"));
    let mut pool = pool_with_a_table(etcd, params);
    enable_users(&pool.etcd);
    pool.put("lib.u", data::noise(1, MIB), "COPIES=0");
    pool.check_tables();

    login_param(&pool.etcd, "pts:wrong");
    pool.run("table list").expect_one_line(1, &["authentication failed", "correct ETCD_AUTH_FILE"]);
}

#[test]
fn without_etcd_ca_the_authorities_are_the_systems() {
    let etcd = etcd_with_tls();
    let params = tls_params(&etcd, "pts");
    let pool = pool_with_a_table(etcd, params);
    pool.client.set("ETCD_CA=none");
    pool.run("table list").expect_one_line(1, &["name its authority in ETCD_CA"]);
    let mut list = pool.client.command("pts", &["table", "list"]);
    list.env("SSL_CERT_FILE", pool.etcd.dir.path().join("ca.pem"));
    Outcome::from(list.output().unwrap()).expect(0, &["lib.t"]);
}

#[test]
fn a_url_at_which_etcd_serves_no_clients_is_named() {
    let mut etcd = Etcd::new();
    let metrics_url = format!("http://{}:22381", etcd.ip);
    etcd.options.push(format!("--listen-metrics-urls={metrics_url}"));
    etcd.start();
    let node = Node::new("client", "auto", None);
    node.set(&format!("POOL={metrics_url}"));
    node.pts(&["table", "list"]).expect_one_line(1, &[&metrics_url, "that POOL names it"]);
}

#[test]
fn a_member_that_hangs_is_given_up_after_eight_seconds() {
    let pool = plain_pool(running_etcd());
    let hung = running_etcd();
    kill_process(Pid::from_raw(hung.pid() as i32).unwrap(), Signal::STOP).unwrap();
    let alone = Node::new("alone", "auto", Some(&pool.client));
    alone.set(&format!("POOL={}", hung.url()));
    pool.client.set(&format!("POOL={},{}", hung.url(), pool.etcd.url()));
    std::thread::scope(|scope| {
        scope.spawn(|| pool.ok("table list").expect(0, &["lib.t"]));
        let began = Instant::now();
        alone.pts(&["table", "list"]).expect_one_line(1, &["cannot reach etcd", "silent for 8 s"]);
        assert!(began.elapsed() >= Duration::from_secs(8));
    });
}

/// The catalogue's client, without a pool around it.
struct Client(catalogue::Etcd);

impl Client {
    fn new(etcd: &Etcd) -> Self {
        let home = Home::new(etcd.dir.path()).unwrap();
        Self(catalogue::Etcd::new(&home, &PoolConfig::default(), &[etcd.url()]).unwrap())
    }

    async fn ask<R: Request>(&self, request: R) -> R::Reply {
        self.0.serve(&Call::new(&request)).await.unwrap().open::<R>().unwrap()
    }

    /// Sets or deletes the clock, and returns its revision, which is 0 after a delete.
    async fn write_clock(&self, value: Option<u8>) -> i64 {
        self.ask(Txn::default().write(&keys::clock(), value.map(|byte| Id([byte; 16])).as_ref())).await;
        Found::from(self.ask(Txn::default().read(&keys::clock())).await).latest_revision()
    }
}

#[tokio::test]
async fn a_page_may_be_larger_than_grpc_allows_by_default() {
    let etcd = running_etcd();
    for number in 0..6 {
        etcd.put(&format!("/pts/default/state/padding{number}"), &vec![7; MIB]).unwrap();
    }
    let page = Client::new(&etcd).ask(Txn::default().read_under(keys::STATE, usize::MAX)).await;
    assert_eq!(page.entries.len(), 6);
    assert!(page.entries.iter().all(|entry| entry.value == Some(vec![7; MIB])));
}

#[tokio::test]
async fn changes_are_listed_until_they_are_compacted() {
    let etcd = running_etcd();
    let client = Client::new(&etcd);
    let from = client.write_clock(Some(1)).await;
    client.write_clock(None).await;
    let through = client.write_clock(Some(2)).await;
    client.write_clock(Some(3)).await;
    let changes = client.ask(ListChanges { from, through }).await.unwrap();
    let values: Vec<Option<Id>> = changes.iter().map(|change| change.decode().unwrap()).collect();
    assert_eq!(values, [Some(Id([1; 16])), None, Some(Id([2; 16]))]);

    client.ask(Compact(through)).await;
    // A compaction that someone else has made already is no error.
    client.ask(Compact(through)).await;
    assert!(client.ask(ListChanges { from, through }).await.is_none());
    assert_eq!(client.ask(ListChanges { from: through, through }).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_lease_is_renewed_until_it_is_revoked_with_its_keys() {
    let etcd = running_etcd();
    let client = Client::new(&etcd);
    let lease = 7;
    client.ask(GrantLease { lease, length: Duration::from_secs(600) }).await;
    client.ask(Txn::default().put_leased(&keys::probe(), &true, lease)).await;
    assert!(client.ask(RenewLease(lease)).await);
    assert!(client.ask(Txn::default().expect(&keys::probe(), Some(&true))).await.succeeded);

    client.ask(RevokeLease(lease)).await;
    assert!(!client.ask(RenewLease(lease)).await);
    assert!(client.ask(Txn::default().expect(&keys::probe(), None)).await.succeeded);
}
