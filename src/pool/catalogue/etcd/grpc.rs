//! One gRPC connection to a member of etcd. Touches the network.
//!
//! A connection carries one request at a time. So a lease's renewal never queues behind a large page, and the traffic
//! of one request cannot hide that another is stuck.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::http2;
use hyper::http::uri::{PathAndQuery, Scheme, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

use super::fault::MemberFault;
use super::messages::Rpc;
use super::socket::{self, Watchdog};

const DEFAULT_PORT: u16 = 2379;
/// Bounds the memory that a server which never stops talking can take.
const MOST_RESPONSE_BYTES: usize = 2 << 30;
/// HTTP/2's window is so large that only TCP's ever holds a page back.
const WINDOW_BYTES: u32 = 1 << 30;
/// tonic panics if this header is not base64, and nothing here needs it.
const STATUS_DETAILS: &str = "grpc-status-details-bin";

/// What etcd gives for a login, and wants with every request after it.
pub type AuthToken = AsciiMetadataValue;

/// Says whether a response is the last one wanted from a stream that etcd would keep open.
pub type IsLast<'a, R> = &'a dyn Fn(&<R as Rpc>::Response) -> bool;

/// Lets tonic send over one connection of hyper's. tonic's own channel reconnects out of sight, and so cannot say
/// whether a request that failed was sent.
struct Http2(http2::SendRequest<Body>);

fn without_status_details(mut response: hyper::Response<Incoming>) -> hyper::Response<Body> {
    response.headers_mut().remove(STATUS_DETAILS);
    let strip = |mut frame: Frame<Bytes>| {
        if let Some(trailers) = frame.trailers_mut() {
            trailers.remove(STATUS_DETAILS);
        }
        frame
    };
    response.map(|body| Body::new(body.map_frame(strip)))
}

impl GrpcService<Body> for Http2 {
    type ResponseBody = Body;
    type Error = hyper::Error;
    type Future = Pin<Box<dyn Future<Output = hyper::Result<hyper::Response<Body>>>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        let response = self.0.send_request(request);
        Box::pin(async { response.await.map(without_status_details) })
    }
}

/// A connection with or without TLS. Boxing it keeps HTTP/2 from being compiled twice.
trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

/// Does not wait for the server's greeting, so the first request costs no extra round trip.
async fn start_http2(stream: Box<dyn ByteStream>) -> Result<Http2> {
    let (sender, driver) = http2::Builder::new(TokioExecutor::new())
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(driver);
    Ok(Http2(sender))
}

async fn receive<R: Rpc>(
    mut stream: Streaming<R::Response>,
    is_last: IsLast<'_, R>,
) -> Result<Vec<R::Response>, Status> {
    let mut responses = Vec::new();
    let mut held_bytes = 0;
    while let Some(response) = stream.message().await? {
        held_bytes += size_of_val(&response) + response.encoded_len();
        if held_bytes > MOST_RESPONSE_BYTES {
            return Err(Status::internal("its answer is too long"));
        }
        let is_complete = is_last(&response);
        responses.push(response);
        if is_complete {
            break;
        }
    }
    Ok(responses)
}

pub struct GrpcConnection {
    client: Grpc<Http2>,
    watchdog: Watchdog,
}

impl GrpcConnection {
    pub async fn open(url: &str, tls: &Arc<ClientConfig>) -> Result<Self> {
        let origin: Uri = url.parse()?;
        let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
        let stream = socket::connect(host, origin.port_u16().unwrap_or(DEFAULT_PORT)).await?;
        let (watchdog, stream) = Watchdog::attach(stream)?;
        let stream: Box<dyn ByteStream> = if origin.scheme() == Some(&Scheme::HTTPS) {
            let handshake = TlsConnector::from(tls.clone()).connect(ServerName::try_from(host.to_owned())?, stream);
            Box::new(watchdog.unless_silent(handshake).await??)
        } else {
            Box::new(stream)
        };
        let http2 = start_http2(stream).await?;
        let client = Grpc::with_origin(http2, origin).max_decoding_message_size(MOST_RESPONSE_BYTES);
        Ok(Self { client, watchdog })
    }

    /// A member hangs up when it restarts, and a request must not be sent into that connection.
    pub async fn is_open(&mut self) -> bool {
        self.client.ready().await.is_ok()
    }

    /// Sends one request, and returns its responses up to the end of their stream or the one that `is_last`.
    pub async fn exchange<R: Rpc>(
        &mut self,
        request: &R,
        token: Option<&AuthToken>,
        is_last: IsLast<'_, R>,
    ) -> Result<Vec<R::Response>, MemberFault> {
        let mut request = tonic::Request::new(request.clone());
        if let Some(token) = token {
            request.metadata_mut().insert("token", token.clone());
        }
        let exchange = async {
            let path = PathAndQuery::from_static(R::PATH);
            let stream = self.client.server_streaming(request, path, ProstCodec::default()).await?;
            receive::<R>(stream.into_inner(), is_last).await
        };
        match self.watchdog.unless_silent(exchange).await {
            Ok(outcome) => Ok(outcome?),
            Err(silence) => Err(MemberFault::OutcomeUnknown(silence.to_string())),
        }
    }
}
