//! Faults that a real etcd cannot be made to show, played by servers on loopback.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tonic::body::Body;

use super::Etcd;
use super::socket::{Watchdog, connect};
use crate::config::{Home, PoolConfig};
use crate::pool::catalogue::keys;
use crate::pool::catalogue::txn::Txn;
use crate::wire::request::Call;

/// A gRPC message with no fields.
const EMPTY_MESSAGE: &[u8] = &[0; 5];

struct FakeMember {
    url: String,
    requests: Arc<AtomicUsize>,
}

impl FakeMember {
    /// The member resets a request's stream if `respond` fails.
    async fn start(respond: fn() -> Result<Response<Body>, &'static str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let member = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = member.requests.clone();
        let service = service_fn(move |_| {
            requests.fetch_add(1, Relaxed);
            std::future::ready(respond())
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        member
    }

    async fn healthy() -> Self {
        Self::start(|| Ok(with_trailers(status("0")))).await
    }
}

fn status(code: &str) -> HeaderMap {
    HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())])
}

fn with_trailers(trailers: HeaderMap) -> Response<Body> {
    let message = Full::new(Bytes::from_static(EMPTY_MESSAGE));
    Response::new(Body::new(message.with_trailers(async { Some(Ok::<_, Infallible>(trailers)) })))
}

fn with_headers_only(headers: HeaderMap) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    *response.headers_mut() = headers;
    response
}

fn client(urls: &[&str]) -> Etcd {
    let dir = tempfile::tempdir().unwrap();
    let urls: Vec<_> = urls.iter().map(|url| url.to_string()).collect();
    Etcd::new(&Home::new(dir.path()).unwrap(), &PoolConfig::default(), &urls).unwrap()
}

fn read() -> Call {
    Call::new(&Txn::default().read(&keys::probe()))
}

fn write() -> Call {
    Call::new(&Txn::default().put(&keys::probe(), &true))
}

#[tokio::test]
async fn only_a_read_is_sent_again_after_an_unknown_outcome() {
    let broken = FakeMember::start(|| Err("the stream is reset")).await;
    let timed_out = FakeMember::start(|| Ok(with_headers_only(status("14")))).await;
    for faulty in [broken, timed_out] {
        let healthy = FakeMember::healthy().await;
        let etcd = client(&[&faulty.url, &healthy.url]);
        let error = etcd.serve(&write()).await.unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot reach etcd at {}", faulty.url)), "{error}");
        assert_eq!(healthy.requests.load(Relaxed), 0);

        // The next request passes the faulty member over.
        etcd.serve(&write()).await.unwrap();
        assert_eq!(faulty.requests.load(Relaxed), 1);

        client(&[&faulty.url, &healthy.url]).serve(&read()).await.unwrap();
        assert_eq!(faulty.requests.load(Relaxed), 2);
        assert_eq!(healthy.requests.load(Relaxed), 2);
    }
}

#[tokio::test]
async fn a_write_that_was_not_sent_goes_to_the_next_member() {
    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let healthy = FakeMember::healthy().await;
    let etcd = client(&[&format!("http://{}", not_listening.local_addr().unwrap()), &healthy.url]);
    etcd.serve(&write()).await.unwrap();
    assert_eq!(healthy.requests.load(Relaxed), 1);
}

#[tokio::test]
async fn a_refusal_with_malformed_details_is_still_a_refusal() {
    fn refusal() -> HeaderMap {
        let mut headers = status("3");
        headers.insert("grpc-message", "no".parse().unwrap());
        headers.insert("grpc-status-details-bin", "not base64!".parse().unwrap());
        headers
    }
    let in_headers = FakeMember::start(|| Ok(with_headers_only(refusal()))).await;
    let in_trailers = FakeMember::start(|| Ok(with_trailers(refusal()))).await;
    for member in [in_headers, in_trailers] {
        let error = client(&[&member.url]).serve(&read()).await.unwrap_err();
        assert_eq!(error.to_string(), format!("etcd at {} refuses: no", member.url));
    }
}

#[tokio::test]
async fn the_client_outlives_the_thread_that_first_used_it() {
    let healthy = FakeMember::healthy().await;
    let etcd = Arc::new(client(&[&healthy.url]));
    let shared = etcd.clone();
    let first_use = tokio::task::spawn_blocking(move || {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(shared.serve(&write()))
    });
    first_use.await.unwrap().unwrap();
    etcd.serve(&write()).await.unwrap();
}

/// Whether a watchdog waits for a whole minute while the peer sends `burst_bytes` at each `interval`.
async fn is_awaited(burst_bytes: usize, interval: Duration) -> bool {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let stream = connect("127.0.0.1", listener.local_addr().unwrap().port()).await.unwrap();
    let (mut peer, _) = listener.accept().await.unwrap();
    peer.set_nodelay(true).unwrap();
    let (watchdog, mut stream) = Watchdog::attach(stream).unwrap();
    tokio::time::pause();
    tokio::spawn(async move {
        while peer.write_all(&vec![0; burst_bytes]).await.is_ok() {
            tokio::time::sleep(interval).await;
        }
    });
    let mut sink = tokio::io::sink();
    let reading = tokio::time::timeout(Duration::from_secs(60), tokio::io::copy(&mut stream, &mut sink));
    watchdog.unless_silent(reading).await.is_ok()
}

#[tokio::test]
async fn a_packet_every_few_seconds_is_not_silence() {
    assert!(is_awaited(500, Duration::from_secs(7)).await);
}

#[tokio::test]
async fn pings_alone_are_silence() {
    const PING_FRAME_BYTES: usize = 17;
    assert!(!is_awaited(PING_FRAME_BYTES, Duration::from_secs(1)).await);
}
