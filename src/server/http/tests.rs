//! A listener with small limits on loopback, and callers from several loopback addresses.

use std::convert::Infallible;

use axum::body::Body;
use axum::routing::{get, post};
use bytes::Bytes;
use futures::channel::mpsc;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::quota::Limit;
use super::*;
use crate::cluster::authority::{Authority, provider};
use crate::server::tls::Identity;
use crate::store::keeper::now;

/// No test waits this long unless it is failing.
const NEVER: Duration = Duration::from_secs(60);
const ROOMY: Limits = Limits { deadline: Duration::from_secs(3600), ..Limits::WEBHOOK };

struct Server {
    address: SocketAddr,
    connector: TlsConnector,
    registry: Registry,
    _task: AbortOnDropHandle<anyhow::Result<()>>,
}

impl Server {
    async fn start(limits: Limits) -> Self {
        let authority = Authority::generate().unwrap();
        let config = Identity::issue(&authority, "dk.test", now()).unwrap().config(None).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.certificate.as_bytes()).unwrap()).unwrap();
        let client = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap();
        let connector = Arc::new(client.with_root_certificates(roots).with_no_client_auth()).into();

        let endless = || Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
        let router = Router::new()
            .route("/", post(async |body: Bytes| body.len().to_string()))
            .route("/peer", post(async |headers: HeaderMap| peer_address(&headers).to_string()))
            .route("/watch", post(async move |_: Bytes| endless()))
            .route("/slow", get(async move || sleep(limits.deadline * 2).await));
        let listener = bind(([127, 0, 0, 1], 0).into(), "port").await.unwrap();
        let (address, mut registry) = (listener.local_addr().unwrap(), Registry::default());
        let (port, tls) = (PortMetrics::register(&mut registry).port(limits), watch::channel(Some(config)).1);
        let task = tokio::spawn(serve(listener, port, Some(tls), router.into(), CancellationToken::new()));
        Self { address, connector, registry, _task: AbortOnDropHandle::new(task) }
    }

    async fn connect(&self, peer: u8) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, peer], 0).into()).unwrap();
        socket.connect(self.address).await.unwrap()
    }

    async fn secure(&self, peer: u8) -> std::io::Result<TlsStream<TcpStream>> {
        self.connector.connect("dk.test".try_into().unwrap(), self.connect(peer).await).await
    }

    async fn http2(&self, peer: u8) -> SendRequest<Body> {
        let stream = TokioIo::new(self.secure(peer).await.unwrap());
        let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        sender
    }

    /// Sends `text`, and returns all that comes back until the server closes the connection.
    async fn http1(&self, text: &str) -> String {
        let mut stream = self.secure(1).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        until_closed(stream).await
    }

    /// Each reason for which something was refused, with its count.
    fn refusals(&self) -> Vec<String> {
        let mut page = String::new();
        encode(&mut page, &self.registry).unwrap();
        let samples = page.lines().filter_map(|line| line.split_once("reason=\"")?.1.split_once("\"} "));
        let mut found: Vec<_> = samples.filter(|(_, n)| *n != "0").map(|(reason, n)| format!("{reason} {n}")).collect();
        found.sort();
        found
    }
}

async fn until_closed(mut stream: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(NEVER, stream.read_to_end(&mut bytes)).await.expect("the connection stayed open");
    String::from_utf8_lossy(&bytes).into()
}

async fn send(sender: &SendRequest<Body>, path: &str, body: impl Into<Body>) -> Response<Incoming> {
    let request = Request::post(format!("https://dk.test{path}")).header("x-drainkeeper-peer", "127.0.0.99");
    timeout(NEVER, sender.clone().send_request(request.body(body.into()).unwrap())).await.unwrap().unwrap()
}

/// A body of no stated length, which lasts until the sender is dropped.
fn unfinished(bytes: usize) -> (mpsc::UnboundedSender<Bytes>, Body) {
    let (sender, chunks) = mpsc::unbounded();
    sender.unbounded_send(vec![0; bytes].into()).unwrap();
    (sender, Body::from_stream(chunks.map(Ok::<_, Infallible>)))
}

async fn eventually(mut works: impl AsyncFnMut() -> bool) {
    let retry = async {
        while !works().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(NEVER, retry).await.unwrap();
}

#[tokio::test]
async fn one_peer_cannot_take_the_connections_of_the_others() {
    let server = Server::start(Limits { connections: Limit { total: 4, per_peer: 2 }, ..ROOMY }).await;
    let greedy = [server.http2(2).await, server.http2(2).await];
    assert!(server.secure(2).await.is_err());
    let others = [server.http2(3).await, server.http2(4).await];
    assert!(server.secure(5).await.is_err());
    assert_eq!(server.refusals(), ["connections 1", "peer_connections 1"]);
    for sender in greedy.iter().chain(&others) {
        assert_eq!(send(sender, "/", "").await.status(), 200);
    }
    drop(greedy);
    eventually(async || server.secure(5).await.is_ok()).await;
}

#[tokio::test]
async fn only_unfinished_handshakes_count_against_their_limit() {
    let server = Server::start(Limits { handshakes: Limit { total: 8, per_peer: 2 }, ..ROOMY }).await;
    let mut finished = Vec::new();
    for _ in 0..5 {
        finished.push(server.http2(2).await);
        send(finished.last().unwrap(), "/", "").await;
    }
    let _unfinished = [server.connect(2).await, server.connect(2).await];
    until_closed(server.connect(2).await).await;
    assert_eq!(send(&server.http2(3).await, "/", "").await.status(), 200);
    assert_eq!(server.refusals(), ["handshakes 1"]);
}

#[tokio::test]
async fn a_caller_that_stalls_at_any_stage_is_cut_off_and_a_slow_answer_is_not() {
    let deadline = Duration::from_secs(2);
    let server = Server::start(Limits { deadline, idle: deadline * 2, ..ROOMY }).await;
    let (sender, (_more, body)) = (server.http2(1).await, unfinished(1));
    let mut watch = send(&sender, "/watch", "").await.into_body();
    let (.., slow_body, slow_http2_body, then_idle, slow_answer) = tokio::join!(
        async { until_closed(server.connect(1).await).await },
        server.http1(""),
        server.http1("POST / HTTP/1.1\r\nhost:"),
        server.http1("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
        server.http1("POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf"),
        send(&sender, "/", body),
        server.http1("POST / HTTP/1.1\r\n\r\nPOST / HTTP/1.1\r\nhost:"),
        server.http1("GET /slow HTTP/1.1\r\nconnection: close\r\n\r\n"),
    );
    assert!(slow_body.starts_with("HTTP/1.1 408") && slow_http2_body.status() == 408, "{slow_body}");
    assert!(then_idle.starts_with("HTTP/1.1 200") && slow_answer.starts_with("HTTP/1.1 200"), "{slow_answer}");
    assert_eq!(server.refusals(), ["slow_handshake 1", "slow_request 5"]);
    assert_eq!(send(&sender, "/", "").await.status(), 200);
    assert!(watch.frame().now_or_never().is_none(), "the watch was cut");
}

#[tokio::test]
async fn large_headers_and_bodies_are_refused_without_waiting_for_their_end() {
    let server = Server::start(Limits { body_bytes: 10_000, ..ROOMY }).await;
    let (sender, (_more, body)) = (server.http2(1).await, unfinished(10_001));
    assert_eq!(send(&sender, "/", vec![0; 10_000]).await.status(), 200);
    assert_eq!(send(&sender, "/", body).await.status(), 413);
    assert!(server.http1("POST / HTTP/1.1\r\ncontent-length: 10001\r\n\r\n").await.starts_with("HTTP/1.1 413"));

    assert_eq!(send(&sender, &format!("/?{}", "x".repeat(MAX_HEADER_BYTES - 100)), "").await.status(), 200);
    assert_eq!(send(&sender, &format!("/?{}", "x".repeat(MAX_HEADER_BYTES)), "").await.status(), 431);
    server.http1(&format!("POST / HTTP/1.1\r\nendless: {}", "x".repeat(HEADER_BUFFER_BYTES))).await;
    assert_eq!(server.refusals(), ["large_body 2", "large_headers 2"]);
}

#[tokio::test]
async fn open_requests_count_until_their_responses_end() {
    let server = Server::start(Limits { requests: Limit { total: 100, per_peer: 2 }, ..ROOMY }).await;
    let (greedy, other) = (server.http2(2).await, server.http2(3).await);
    let watches = [send(&greedy, "/watch", "").await, send(&greedy, "/watch", "").await];
    assert_eq!(send(&server.http2(2).await, "/", "").await.status(), 429);
    assert_eq!(send(&other, "/", "").await.status(), 200);
    assert_eq!(server.refusals(), ["requests 1"]);
    drop(watches);
    eventually(async || send(&greedy, "/", "").await.status() == 200).await;
}

#[tokio::test]
async fn one_peers_large_bodies_leave_room_for_small_ones_and_for_other_peers() {
    let server = Server::start(Limits { bodies: Limit { total: 1_000_000, per_peer: 100_000 }, ..ROOMY }).await;
    let (greedy, other) = (server.http2(2).await, server.http2(3).await);
    let open = send(&greedy, "/watch", vec![0; 100_000 + limits::SMALL_BODY_BYTES]).await;
    assert_eq!(send(&greedy, "/", vec![0; 10_000]).await.status(), 429);
    assert_eq!(send(&greedy, "/", vec![0; 4000]).await.status(), 200);
    assert_eq!(send(&other, "/", vec![0; 80_000]).await.status(), 200);
    assert_eq!((open.status().as_u16(), server.refusals()), (200, vec!["bodies 1".into()]));
    drop(open);
    eventually(async || send(&greedy, "/", vec![0; 10_000]).await.status() == 200).await;
}

#[tokio::test]
async fn a_caller_cannot_claim_another_address() {
    let server = Server::start(ROOMY).await;
    let response = send(&server.http2(7).await, "/peer", "").await;
    assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), "127.0.0.7");
}
