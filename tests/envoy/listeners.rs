//! The limits of the coordinator's port, with a real Envoy's streams open on it.

use std::net::Ipv4Addr;

use bytes::Bytes;
use drainkeeper::server::proto::ListDrainsRequest;
use drainkeeper::server::proto::drains_client::DrainsClient;
use futures::future::join_all;
use futures::stream;
use http::Request;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};

use super::rig::Rig;
use super::routing::BY_HEADER;
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{DRAINKEEPER, until};

/// Connects from the loopback address `127.0.1.PEER`.
async fn connect(rig: &Rig, peer: u8) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::new(127, 0, 1, peer), 0).into()).unwrap();
    socket.connect(rig.server.parse().unwrap()).await.unwrap()
}

/// Sends `text`, and returns all that comes back until the coordinator closes the connection.
async fn until_closed(mut stream: TcpStream, text: &str) -> String {
    let (mut bytes, patience) = (Vec::new(), std::time::Duration::from_secs(60));
    let _ = stream.write_all(text.as_bytes()).await;
    let _ = tokio::time::timeout(patience, stream.read_to_end(&mut bytes)).await.expect("the connection stayed open");
    String::from_utf8_lossy(&bytes).into()
}

/// A connection that has had an answer, or `None` if it was refused.
async fn served(rig: &Rig, peer: u8) -> Option<TcpStream> {
    let mut stream = connect(rig, peer).await;
    stream.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").await.ok()?;
    stream.read_u8().await.ok().map(|_| stream)
}

/// Opens a gRPC call, sends no message, and returns the status that it ends with.
async fn silent_call(rig: &Rig, method: &str) -> Option<String> {
    let socket = TokioIo::new(connect(rig, 1).await);
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let body = StreamBody::new(stream::pending::<Result<Frame<Bytes>, std::convert::Infallible>>());
    let request = Request::post(format!("http://drainkeeper/{method}")).header("content-type", "application/grpc");
    let (head, body) = sender.send_request(request.body(body).unwrap()).await.unwrap().into_parts();
    let trailers = body.collect().await.ok().and_then(|body| body.trailers().cloned());
    Some(trailers.unwrap_or(head.headers).get("grpc-status")?.to_str().unwrap().into())
}

async fn refusals(rig: &Rig, reason: &str) -> u64 {
    rig.metric(0, &format!("listener_refusals_total{{port=\"all\",reason=\"{reason}\"}}")).await.unwrap()
}

/// A coordinator with no proxy, after the shell has run `ulimit`.
async fn start_after(ulimit: &str) -> (Rig, Child) {
    let rig = Rig::with_backends(1).await;
    rig.write_services(BY_HEADER, 0..1);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit {ulimit}; exec \"$@\" 2>coordinator.log"), "sh", DRAINKEEPER, "serve"]);
    command.args(["--file", "services.yaml", "--listen", &rig.server]).current_dir(&rig.dir).kill_on_drop(true);
    let coordinator = command.env("RUST_LOG", "info").spawn().unwrap();
    until("the coordinator", 20, async || rig.metric(0, "services").await).await;
    (rig, coordinator)
}

#[tokio::test]
async fn callers_that_stall_are_cut_off_while_the_proxys_streams_and_a_watch_last() {
    // Without the cache, so that the coordinator follows the stream.
    let rig = Rig::start_with(BY_HEADER, 2, |rig| rig.cache = false).await;
    let sessions = Session::open_many(&rig.client, Kind::MintedHeader, 20).await;
    let stream = Stream::open(&rig.client, StreamKind::Sse).await;
    let mut api = DrainsClient::connect(format!("http://{}", rig.server)).await.unwrap();
    let mut watch = api.watch_drains(ListDrainsRequest::default()).await.unwrap().into_inner();

    let stall = async |text| until_closed(connect(&rig, 1).await, text).await;
    let texts = ["POST /proxy/v1/tell HTTP/1.1\r\ncontent-length: 9\r\n\r\nhalf", "", "GET /healthz HT"];
    let methods = [
        "envoy.service.ext_proc.v3.ExternalProcessor/Process",
        "drainkeeper.v1.Drains/ListDrains",
        "envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources",
        "envoy.service.load_stats.v3.LoadReportingService/StreamLoadStats",
    ];
    let calls = join_all(methods.map(|method| silent_call(&rig, method)));
    let (answers, statuses) = tokio::join!(join_all(texts.map(stall)), calls);
    assert!(answers[0].starts_with("HTTP/1.1 408"), "{answers:?}");
    assert_eq!(statuses[..2], [Some("4".into()), Some("4".into())], "DEADLINE_EXCEEDED");
    // Had Envoy's own xDS, LRS or ext_proc stream been cut, there would be more.
    assert_eq!(refusals(&rig, "slow_request").await, 7);
    assert_eq!(rig.metric(0, "requests_open").await, Some(1));
    assert!(stream.works().await);
    rig.cli(&["drain", "chat-0"]).await;
    while watch.message().await.unwrap().expect("the watch was cut").drains.is_empty() {}
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);

    let large = stall("POST /proxy/v1/tell HTTP/1.1\r\ncontent-length: 999999999\r\n\r\n").await;
    assert!(large.starts_with("HTTP/1.1 413") && refusals(&rig, "large_body").await == 1, "{large}");
}

#[tokio::test]
async fn a_flood_from_one_address_stops_no_probe_and_only_a_full_port_is_a_gap() {
    let (rig, _coordinator) = start_after("-n 256").await;
    let capacity = rig.metric(0, "listener_capacity").await.unwrap();
    let mut open = Vec::new();
    for _ in 0..400 {
        open.extend(served(&rig, 1).await);
    }
    assert!((capacity / 3..=capacity / 2).contains(&(open.len() as u64)), "{} of {capacity}", open.len());
    assert_eq!(Client::new(None, &rig.server, "drainkeeper").get("/healthz").await.status, 200);
    assert_eq!(refusals(&rig, "peer_connections").await, 400 - open.len() as u64);
    assert!((1..=3).contains(&rig.log().matches("its address has too many connections").count()), "{}", rig.log());
    rig.cli(&["drain", "chat-0"]).await;
    rig.released("chat-0").await;
    rig.cli(&["undrain", "chat-0"]).await;

    for peer in 2..=capacity as u8 {
        open.extend(served(&rig, peer).await);
    }
    assert!(open.len() as u64 <= capacity);
    drop(open);
    until("room again", 20, async || rig.metric(0, "listener_connections").await.filter(|open| *open < 5)).await;
    assert!(refusals(&rig, "connections").await > 0);
    rig.cli(&["drain", "chat-0"]).await;
    let drain = rig.drain_of("chat-0").await;
    assert!(drain["holds"].to_string().contains("UNKNOWN_SESSIONS"), "{drain}");
}

#[tokio::test]
async fn thousands_of_proxy_workers_fit_although_the_process_starts_with_few_files() {
    const WORKERS: usize = 3000;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (rig, _coordinator) = start_after("-S -n 1024").await;
    let mut workers = Vec::new();
    for worker in 0..WORKERS {
        let socket = TokioIo::new(connect(&rig, (worker % 250) as u8 + 1).await);
        let (mut sender, driver) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
        tokio::spawn(driver);
        let request = Request::get("http://drainkeeper/healthz").body(String::new()).unwrap();
        assert_eq!(sender.send_request(request).await.unwrap().status(), 200);
        workers.push(sender);
    }
    assert!(rig.metric(0, "listener_connections").await > Some(WORKERS as u64));
    assert_eq!(rig.metric(0, "listener_refusals").await, Some(0));
}
