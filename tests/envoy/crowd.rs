//! Twenty thousand open streams through one proxy.

use bytes::Bytes;
use futures::StreamExt;
use http::Request;
use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::rig::Rig;
use super::routing::BY_HEADER;
use crate::support::sessions::{Kind, Session, close_all, count_broken};

const CONNECTIONS: usize = 100;
const STREAMS_EACH: usize = 200;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute and both cores; `make test` runs it"]
async fn twenty_thousand_open_streams_are_all_pinned() {
    // Without the cache, so that the coordinator follows every one.
    let rig = Rig::start_with(BY_HEADER, 2, |rig| rig.cache = false).await;
    let sessions = Session::open_many(&rig.client, Kind::MintedHeader, CONNECTIONS).await;
    rig.cli(&["drain", "chat-0"]).await;
    let open_all = async |session: &Session| {
        let socket = TokioIo::new(rig.client.connect().await.unwrap());
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
        tokio::spawn(connection);
        let mut streams = Vec::new();
        for _ in 0..STREAMS_EACH {
            let request = Request::get("http://chat/quiet").header("x-session-id", &session.id);
            let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap()).await.unwrap();
            assert_eq!(response.headers()["x-pod"], session.pod);
            streams.push(response);
        }
        (sender, streams)
    };
    let open: Vec<_> = futures::stream::iter(&sessions).map(open_all).buffer_unordered(16).collect().await;

    let on_first = sessions.iter().filter(|session| session.pod == "chat-0").count();
    assert_eq!(rig.metric(0, "requests_open").await, Some((CONNECTIONS * STREAMS_EACH) as u64));
    assert_eq!(rig.drain_of("chat-0").await["inFlight"], on_first * STREAMS_EACH);
    assert_eq!(count_broken(&rig.client, &sessions).await, 0);
    println!("{} open streams, each on its session's pod; 0 sessions broken", CONNECTIONS * STREAMS_EACH);
    close_all(&rig.client, &sessions).await;
    drop(open);
    rig.emptied("chat-0").await;
}
