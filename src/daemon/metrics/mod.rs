//! `METRICS_LISTEN`: serves the status over HTTP, as Prometheus reads it. Talks on the network.

mod figures;
mod page;

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::listener::OnConnection;
use super::state::Daemon;
use super::status::read_status;
use crate::telemetry::latency::Latencies;

// Anyone may call, so callers are few, brief, and served one at a time.
static CALLERS: Semaphore = Semaphore::const_new(64);
static SCRAPES: Semaphore = Semaphore::const_new(1);
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_REQUEST_BYTES: usize = 16 << 10;

pub fn on_connection(daemon: Rc<Daemon>) -> OnConnection {
    Rc::new(move |stream, _| {
        tokio::task::spawn_local(answer(daemon.clone(), stream));
    })
}

async fn answer(daemon: Rc<Daemon>, stream: TcpStream) -> Result<()> {
    let _permit = CALLERS.try_acquire()?;
    let serving = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MOST_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service_fn(|request| respond(&daemon, request)));
    Ok(tokio::time::timeout(PATIENCE, serving).await??)
}

async fn respond(daemon: &Daemon, request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
    let response = Response::builder().header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
    if request.uri().path() != "/metrics" {
        return response.status(StatusCode::NOT_FOUND).body("the metrics are at /metrics\n".into());
    }
    match scrape(daemon).await {
        Ok(text) => response.status(StatusCode::OK).body(text),
        Err(_) => response.status(StatusCode::SERVICE_UNAVAILABLE).body("see pts status\n".into()),
    }
}

async fn scrape(daemon: &Daemon) -> Result<String> {
    let _permit = SCRAPES.acquire().await?;
    figures::render(&read_status(daemon).await, &Latencies::now())
}
