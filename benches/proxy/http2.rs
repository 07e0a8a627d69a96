//! Both ends of a gRPC unary call, and other HTTP/2 requests, on bare `h2`.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::SendRequest;
use http::{HeaderMap, Request, Response};
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use crate::load::Session;

const EMPTY_MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

pub async fn serve_grpc(socket: TcpStream) {
    let Ok(mut connection) = h2::server::handshake(socket).await else { return };
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        spawn_local(async move {
            read_body(&mut request.into_body()).await?;
            let head = Response::builder().header("content-type", "application/grpc").body(()).ok()?;
            let mut body = respond.send_response(head, false).ok()?;
            body.send_data(EMPTY_MESSAGE, false).ok()?;
            body.send_trailers(HeaderMap::from_iter([("grpc-status".parse().ok()?, 0.into())])).ok()
        });
    }
}

async fn read_body(body: &mut h2::RecvStream) -> Option<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(data) = body.data().await {
        let data = data.ok()?;
        body.flow_control().release_capacity(data.len()).ok()?;
        all.extend(data);
    }
    Some(all)
}

#[derive(Clone)]
pub struct Channel(SendRequest<Bytes>);

impl Channel {
    pub async fn open(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        spawn_local(connection);
        Self(sender)
    }

    /// Returns whether the call succeeded.
    pub async fn call(&mut self, session: &Session) -> bool {
        let request = Request::post("http://chat/chat.Chat/Say")
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("x-session-id", format!("{:032x}", session.id));
        let answer = self.send(request.body(()).unwrap(), EMPTY_MESSAGE).await;
        answer.and_then(|(_, trailers)| trailers).is_some_and(|trailers| trailers["grpc-status"] == "0")
    }

    /// Returns the body and the trailers of a response with status 200.
    pub async fn send(&mut self, request: Request<()>, body: Bytes) -> Option<(Vec<u8>, Option<HeaderMap>)> {
        std::future::poll_fn(|context| self.0.poll_ready(context)).await.ok()?;
        let (response, mut upload) = self.0.send_request(request, body.is_empty()).ok()?;
        if !body.is_empty() {
            upload.send_data(body, true).ok()?;
        }
        let mut response = response.await.ok().filter(|response| response.status() == 200)?.into_body();
        Some((read_body(&mut response).await?, response.trailers().await.ok()?))
    }
}
