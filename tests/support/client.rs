//! An HTTP client for one service behind one proxy.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};

type Connection = SendRequest<Body>;

#[derive(Clone)]
pub struct Client {
    /// The meshed pod that connects on our behalf, if any.
    relay: Option<String>,
    address: String,
    source: Option<Ipv4Addr>,
    pub host: String,
    idle: Arc<Mutex<Vec<Connection>>>,
}

/// A status of 0 means that there was no answer.
#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub pod: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Client {
    pub fn new(relay: Option<String>, address: impl ToString, host: &str) -> Self {
        Self { relay, address: address.to_string(), source: None, host: host.into(), idle: Arc::default() }
    }

    /// The same way, over connections of its own.
    pub fn fresh(&self) -> Self {
        Self { idle: Arc::default(), ..self.clone() }
    }

    /// The same way, from another of this machine's loopback addresses.
    pub fn calling_from(&self, source: Ipv4Addr) -> Self {
        Self { source: Some(source), ..self.fresh() }
    }

    pub async fn connect(&self) -> std::io::Result<TcpStream> {
        let target = self.relay.as_ref().unwrap_or(&self.address);
        let mut stream = match self.source {
            Some(source) => {
                let socket = TcpSocket::new_v4()?;
                socket.bind((source, 0).into())?;
                socket.connect(target.parse().unwrap()).await?
            }
            None => TcpStream::connect(target).await?,
        };
        stream.set_nodelay(true)?;
        if self.relay.is_some() {
            stream.write_all(format!("{}\n", self.address).as_bytes()).await?;
        }
        Ok(stream)
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.call("GET", path, &[]).await
    }

    pub async fn call(&self, method: &str, path: &str, fields: &[(&str, String)]) -> Reply {
        self.call_with_body(method, path, fields, Body::empty()).await
    }

    pub async fn call_with_body(&self, method: &str, path: &str, fields: &[(&str, String)], body: Body) -> Reply {
        let exchange = async {
            let (connection, response) = self.send_with_body(method, path, fields, body).await?;
            let (head, body) = response.into_parts();
            let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
            self.idle.lock().push(connection);
            let pod = head.headers.get("x-pod").map_or("", |pod| pod.to_str().unwrap()).into();
            anyhow::Ok(Reply { status: head.status.as_u16(), pod, headers: head.headers, body })
        };
        let result =
            tokio::time::timeout(Duration::from_secs(20), exchange).await.unwrap_or_else(|late| Err(late.into()));
        result.unwrap_or_else(|error| Reply { body: format!("{error:#}"), ..Reply::default() })
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        fields: &[(&str, String)],
    ) -> anyhow::Result<(Connection, Response<Incoming>)> {
        self.send_with_body(method, path, fields, Body::empty()).await
    }

    async fn send_with_body(
        &self,
        method: &str,
        path: &str,
        fields: &[(&str, String)],
        body: Body,
    ) -> anyhow::Result<(Connection, Response<Incoming>)> {
        let mut request = Request::builder().method(method).uri(path).header("host", &self.host);
        for (name, value) in fields {
            request = request.header(*name, value);
        }
        let mut connection = self.connection().await?;
        let response = connection.send_request(request.body(body)?).await?;
        Ok((connection, response))
    }

    async fn connection(&self) -> anyhow::Result<Connection> {
        while let Some(mut connection) = { self.idle.lock().pop() } {
            if connection.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        let (connection, driver) = handshake(TokioIo::new(self.connect().await?)).await?;
        tokio::spawn(driver);
        Ok(connection)
    }
}
