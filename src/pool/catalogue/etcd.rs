//! The catalogue in etcd, through the JSON gateway of its 3.4 API. Every call blocks.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use parking_lot::Mutex;
use serde_json::{Value, json};
use ureq::tls::{ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, RustlsConnector};

use super::requests::{Compact, GrantLease, ListChanges, RenewLease, RevokeLease};
use super::socket::{Dialer, SILENCE_LIMIT};
use super::{Entry, OutOfSpace, Read, Txn, TxnReply, Write, keys};
use crate::config::{Home, PoolConfig};
use crate::wire::one_line;
use crate::wire::request::{Answer, Call, route};

/// Bounds the memory that a server which never stops talking can take.
const MOST_ANSWER_BYTES: u64 = 2 << 30;
/// A member that hangs must leave time to renew a lease at the next.
const RENEW_PATIENCE: Duration = Duration::from_secs(3);

pub struct Etcd {
    agent: ureq::Agent,
    urls: Vec<String>,
    /// Counts up to the URL that answered last.
    current: AtomicUsize,
    prefix: String,
    credentials: Option<Value>,
    token: Mutex<Option<String>>,
}

enum Fault {
    /// Nothing was sent.
    Unreachable(String),
    /// It may have happened or not.
    Silent(String),
    Refused(String),
}

fn read(home: &Home, param: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(home.path().join(path)).with_context(|| format!("cannot read {param} {}", path.display()))
}

fn certificates(home: &Home, param: &str, path: &Path) -> Result<Vec<ureq::tls::Certificate<'static>>> {
    let pem = read(home, param, path)?;
    let found: Vec<_> = ureq::tls::parse_pem(&pem)
        .map_while(Result::ok)
        .filter_map(|item| if let PemItem::Certificate(found) = item { Some(found) } else { None })
        .collect();
    ensure!(!found.is_empty(), "{param} {} holds no certificate; name a PEM file", path.display());
    Ok(found)
}

fn tls(home: &Home, config: &PoolConfig) -> Result<TlsConfig> {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let roots = config.etcd_ca.as_ref().map(|path| certificates(home, "ETCD_CA", path)).transpose()?;
    let client = match (&config.etcd_cert, &config.etcd_key) {
        (Some(cert), Some(key)) => {
            let (chain, pem) = (certificates(home, "ETCD_CERT", cert)?, read(home, "ETCD_KEY", key)?);
            // ureq would panic on a pair that rustls refuses.
            let der = rustls::pki_types::pem::PemObject::from_pem_slice(&pem).ok();
            let pair = der.and_then(|der| {
                rustls::sign::CertifiedKey::from_der(
                    chain.iter().map(|cert| cert.der().to_vec().into()).collect(),
                    der,
                    &provider,
                )
                .ok()
            });
            let key = pair
                .and(PrivateKey::from_pem(&pem).ok())
                .with_context(|| format!("ETCD_KEY {} is not the PEM private key of ETCD_CERT", key.display()))?;
            Some(ClientCert::new_with_certs(&chain, key))
        }
        (None, None) => None,
        _ => bail!("set both ETCD_CERT and ETCD_KEY, or neither"),
    };
    let roots = roots.map_or(RootCerts::PlatformVerifier, |roots| RootCerts::new_with_certs(&roots));
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider.into())
        .root_certs(roots)
        .client_cert(client)
        .build())
}

fn credentials(home: &Home, path: &Path) -> Result<Value> {
    let text = String::from_utf8(read(home, "ETCD_AUTH_FILE", path)?).unwrap_or_default();
    let line =
        text.trim_start_matches('\u{feff}').lines().find(|line| !line.trim().is_empty() && !line.starts_with('#'));
    let (name, password) = line
        .and_then(|line| line.split_once(':'))
        .with_context(|| format!("ETCD_AUTH_FILE {} must hold one line, USER:PASSWORD", path.display()))?;
    Ok(json!({ "name": name.trim(), "password": password }))
}

/// The gateway writes 64-bit numbers as strings, and leaves out those that are 0.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Etcd {
    pub fn new(home: &Home, config: &PoolConfig, urls: &[String]) -> Result<Self> {
        let options = ureq::Agent::config_builder()
            .tls_config(tls(home, config)?)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_resolve(Some(SILENCE_LIMIT))
            .timeout_connect(Some(SILENCE_LIMIT))
            .max_idle_connections_per_host(8);
        Ok(Self {
            agent: ureq::Agent::with_parts(
                options.build(),
                Dialer.chain(RustlsConnector::default()),
                DefaultResolver::default(),
            ),
            urls: urls.into(),
            current: AtomicUsize::new(0),
            prefix: format!("/pts/{}/", config.name),
            credentials: config.etcd_auth_file.as_ref().map(|path| credentials(home, path)).transpose()?,
            token: Mutex::default(),
        })
    }

    fn key(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}{key}", self.prefix))
    }

    fn entry(&self, pair: &Value, is_delete: bool) -> Result<Entry> {
        let bytes = |field: &str| BASE64_STANDARD.decode(pair[field].as_str().unwrap_or_default());
        let key = String::from_utf8_lossy(&bytes("key")?)
            .strip_prefix(&self.prefix)
            .context("etcd answers with another pool's key")?
            .into();
        Ok(Entry {
            key,
            value: (!is_delete).then(|| bytes("value")).transpose()?,
            revision: number(&pair["mod_revision"]),
        })
    }

    /// Gives `take` each line of the answer until it returns false.
    fn exchange(
        &self,
        url: &str,
        path: &str,
        body: &Value,
        token: Option<&str>,
        take: &mut dyn FnMut(Value) -> bool,
    ) -> Result<(), Fault> {
        let patience = (path == "lease/keepalive").then_some(RENEW_PATIENCE);
        let mut request = self.agent.post(format!("{url}/v3/{path}")).config().timeout_global(patience).build();
        if let Some(token) = token.filter(|token| !token.is_empty()) {
            request = request.header("Authorization", token);
        }
        let response = request.send(body.to_string()).map_err(|error| match &error {
            ureq::Error::Io(cause) if cause.kind() == std::io::ErrorKind::ConnectionRefused => {
                Fault::Unreachable("connection refused".into())
            }
            ureq::Error::Timeout(ureq::Timeout::Connect)
            | ureq::Error::HostNotFound
            | ureq::Error::ConnectionFailed => Fault::Unreachable(error.to_string()),
            _ => Fault::Silent(error.to_string()),
        })?;
        let (status, mut last) = (response.status(), Ok(()));
        for line in BufReader::new(response.into_body().into_with_config().limit(MOST_ANSWER_BYTES).reader()).lines() {
            let line = line.map_err(|error| Fault::Silent(error.to_string()))?;
            let Ok(answer) = serde_json::from_str::<Value>(&line) else {
                return Err(Fault::Refused(format!("{status}: {line:.200}")));
            };
            if let Some(cause) = answer["message"].as_str().or(answer["error"]["message"].as_str()) {
                last = Err(if status.is_server_error() || status.is_success() {
                    Fault::Silent(cause.into())
                } else {
                    Fault::Refused(cause.into())
                });
            } else if !take(answer) && path == "watch" {
                // Any other answer is read to its end, so that its connection can be used again.
                break;
            }
        }
        last
    }

    fn log_in_and_exchange(
        &self,
        url: &str,
        path: &str,
        body: &Value,
        take: &mut dyn FnMut(Value) -> bool,
    ) -> Result<(), Fault> {
        let Some(credentials) = &self.credentials else { return self.exchange(url, path, body, None, take) };
        let known = self.token.lock().clone();
        if let Some(token) = known {
            match self.exchange(url, path, body, Some(&token), take) {
                Err(Fault::Refused(cause))
                    if ["auth", "user name is empty"].iter().any(|words| cause.contains(words)) => {}
                outcome => return outcome,
            }
        }
        let mut token = String::new();
        let logged_in = self.exchange(url, "auth/authenticate", credentials, None, &mut |answer| {
            token = answer["token"].as_str().unwrap_or_default().into();
            false
        });
        match logged_in {
            Err(Fault::Refused(cause)) if cause.contains("not enabled") => {}
            Err(Fault::Silent(cause)) => return Err(Fault::Unreachable(cause)),
            outcome => outcome?,
        }
        *self.token.lock() = Some(token.clone());
        self.exchange(url, path, body, Some(&token), take)
    }

    /// Tries each member in turn. What may have been carried out is sent again only if that is harmless.
    fn post(&self, path: &str, body: &Value, may_repeat: bool, take: &mut dyn FnMut(Value) -> bool) -> Result<()> {
        let (first, mut faults) = (self.current.load(Relaxed), Vec::new());
        for turn in first..first + self.urls.len() {
            let url = &self.urls[turn % self.urls.len()];
            let (cause, may_go_on) = match self.log_in_and_exchange(url, path, body, take) {
                Ok(()) => return Ok(()),
                Err(Fault::Refused(cause) | Fault::Silent(cause)) if cause.contains("space exceeded") => {
                    bail!(OutOfSpace)
                }
                Err(Fault::Refused(cause)) => {
                    bail!("etcd at {url} refuses: {}{}", one_line(&cause), cure(&cause).unwrap_or_default())
                }
                Err(Fault::Unreachable(cause)) => (cause, true),
                Err(Fault::Silent(cause)) => (cause, may_repeat),
            };
            self.current.store(turn + 1, Relaxed);
            faults.push(format!("{url} ({})", one_line(&cause)));
            if !may_go_on {
                break;
            }
        }
        let faults = faults.join(", ");
        Err(anyhow!(
            "cannot reach etcd at {faults}{}",
            cure(&faults).unwrap_or("; check that it runs, and that POOL names it")
        ))
    }

    fn ask(&self, path: &str, body: &Value, may_repeat: bool) -> Result<Value> {
        let mut first = None;
        self.post(path, body, may_repeat, &mut |answer| first.replace(answer).is_none())?;
        first
            .filter(|answer| answer.get("header").or(answer.get("result")).is_some())
            .context("what POOL names does not answer as etcd does")
    }

    fn comparison(&self, key: &str, value: Option<&[u8]>) -> Value {
        let key = self.key(key);
        match value.map(|value| BASE64_STANDARD.encode(value)) {
            Some(value) => json!({ "key": key, "result": "EQUAL", "target": "VALUE", "value": value }),
            None => json!({ "key": key, "result": "EQUAL", "target": "CREATE", "create_revision": "0" }),
        }
    }

    fn range(&self, read: &Read) -> Value {
        json!({ "key": self.key(&read.from), "range_end": self.key(&read.to), "limit": read.limit.to_string() })
    }

    fn change(&self, write: &Write) -> Value {
        let key = self.key(&write.key);
        let lease = write.lease.unwrap_or(0).to_string();
        match write.value.as_ref().map(|value| BASE64_STANDARD.encode(value)) {
            Some(value) => json!({ "request_put": { "key": key, "value": value, "lease": lease } }),
            None => json!({ "request_delete_range": { "key": key } }),
        }
    }

    /// Before 3.4.23 and 3.5.7, an etcd that is out of space refuses even the transactions that add nothing, but takes
    /// their steps one by one. Nobody can write between those steps until an operator has made room.
    fn transact_in_steps(&self, Txn { guards, reads, writes }: &Txn) -> Result<TxnReply> {
        let mut revision = 0;
        let mut fetch = |read: &Read| {
            let mut range = self.range(read);
            range["revision"] = revision.to_string().into();
            let answer = self.ask("kv/range", &range, true)?;
            if revision == 0 {
                revision = number(&answer["header"]["revision"]);
            }
            list(&answer["kvs"]).iter().map(|pair| self.entry(pair, false)).collect::<Result<Vec<_>>>()
        };
        let mut response = TxnReply { succeeded: true, entries: Vec::new() };
        for read in reads {
            response.entries.extend(fetch(read)?);
        }
        for (key, expected) in guards {
            response.succeeded &= fetch(&Read::one(key))?.pop().and_then(|entry| entry.value) == *expected;
        }
        for write in writes.iter().filter(|_| response.succeeded) {
            self.ask("kv/deleterange", &json!({ "key": self.key(&write.key) }), false)?;
        }
        Ok(response)
    }

    fn transact(&self, txn: &Txn) -> Result<TxnReply> {
        let compare: Vec<_> = txn.guards.iter().map(|(key, value)| self.comparison(key, value.as_deref())).collect();
        let failure: Vec<_> = txn.reads.iter().map(|read| json!({ "request_range": self.range(read) })).collect();
        let success: Vec<_> =
            failure.iter().cloned().chain(txn.writes.iter().map(|write| self.change(write))).collect();
        let body = json!({ "compare": compare, "success": success, "failure": failure });
        let answer = match self.ask("kv/txn", &body, txn.writes.is_empty()) {
            Err(error) if error.is::<OutOfSpace>() && txn.writes.iter().all(|write| write.value.is_none()) => {
                return self.transact_in_steps(txn);
            }
            answer => answer?,
        };
        let pairs = list(&answer["responses"]).iter().flat_map(|response| list(&response["response_range"]["kvs"]));
        Ok(TxnReply {
            succeeded: answer["succeeded"] == true,
            entries: pairs.map(|pair| self.entry(pair, false)).collect::<Result<_>>()?,
        })
    }

    fn changes(&self, from: i64, through: i64) -> Result<TxnReply> {
        let range = &Txn::default().read_under(keys::RECORDS, 0).reads[0];
        let watch = json!({ "create_request": { "key": self.key(&range.from), "range_end": self.key(&range.to), "start_revision": from.to_string() } });
        let mut response = TxnReply::default();
        self.post("watch", &watch, false, &mut |answer| {
            let events = list(&answer["result"]["events"])
                .iter()
                .map(|event| self.entry(&event["kv"], event["type"] == "DELETE"));
            response.entries.extend(events.flatten());
            // The events of one revision come together.
            response.succeeded = response.entries.last().is_some_and(|last| last.revision >= through);
            !response.succeeded && answer["result"]["canceled"] != true
        })?;
        response.entries.retain(|entry| entry.revision <= through);
        Ok(response)
    }

    pub async fn serve(self: &std::sync::Arc<Self>, call: &Call) -> Result<Answer> {
        let etcd = self.clone();
        let call = call.clone();
        crate::io::blocking(move || etcd.serve_blocking(&call)).await
    }

    fn serve_blocking(&self, call: &Call) -> Result<Answer> {
        route!(call, {
            txn @ Txn { .. } => self.transact(&txn)?,
            ListChanges { from, through } => {
                let changes = self.changes(from, through)?;
                changes.succeeded.then_some(changes.entries)
            },
            GrantLease { lease, length } => {
                self.ask("lease/grant", &json!({ "ID": lease.to_string(), "TTL": length.as_secs().to_string() }), false)?;
            },
            RenewLease(lease) => {
                number(&self.ask("lease/keepalive", &json!({ "ID": lease.to_string() }), true)?["result"]["TTL"]) > 0
            },
            RevokeLease(lease) => {
                self.ask("lease/revoke", &json!({ "ID": lease.to_string() }), true)?;
            },
            Compact(revision) => match self.ask("kv/compaction", &json!({ "revision": revision.to_string() }), false) {
                // Another pool, or etcd itself, has got there first.
                Err(error) if error.to_string().contains("has been compacted") => {}
                answer => answer.map(drop)?,
            },
        })
    }
}

fn cure(cause: &str) -> Option<&'static str> {
    let cures = [
        (
            "CommonName",
            "; its gateway takes no client certificate with a CN once users are enabled, so issue one without, and log in with ETCD_AUTH_FILE",
        ),
        ("peer certificate", "; name its authority in ETCD_CA, and use a host name that its certificate has"),
        ("Certificate", "; it wants a client certificate that it trusts, in ETCD_CERT and ETCD_KEY"),
        // TLS 1.3 refuses a client only after the handshake, and its alert may be lost to the close.
        ("Broken pipe", "; check that it runs, and whether it wants a client certificate in ETCD_CERT and ETCD_KEY"),
        ("reset by peer", "; check that it runs, and whether it wants a client certificate in ETCD_CERT and ETCD_KEY"),
        ("user name is empty", "; put USER:PASSWORD in a file, and name it in ETCD_AUTH_FILE"),
        ("authentication failed", "; correct ETCD_AUTH_FILE"),
        ("permission denied", "; grant that user readwrite on the prefix /pts/"),
        ("Not Found", "; POOL must name the client URL of etcd 3.4 or later, with its JSON gateway enabled"),
    ];
    cures.into_iter().find(|(words, _)| cause.contains(words)).map(|(_, cure)| cure)
}
