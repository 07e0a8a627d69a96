//! Stateful backends and their clients, on bare sockets so that they leave the CPU to the proxy.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;

use crate::http2;

pub const CONNECTIONS: usize = 16;

/// `/open` makes a session, which `/use` then needs. `/rotate` hands out a new cookie, and any other path is served to all.
pub async fn backend() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, known) = (listener.local_addr().unwrap(), Rc::<RefCell<HashSet<String>>>::default());
    spawn_local(async move {
        while let Ok((socket, _)) = listener.accept().await {
            spawn_local(serve(Connection::new(socket, ""), known.clone()));
        }
    });
    address
}

async fn serve(mut connection: Connection, known: Rc<RefCell<HashSet<String>>>) {
    let mut start = [0; 3];
    if connection.socket.peek(&mut start).await.is_ok() && start == *b"PRI" {
        return http2::serve_grpc(connection.socket).await;
    }
    while let Some(head) = connection.read_head().await {
        let id = field(&head, "x-session-id").unwrap_or_default();
        let (ok, cookie) = match head.split(' ').nth(1) {
            Some("/open") => (known.borrow_mut().insert(id.into()), String::new()),
            Some("/use") => (known.borrow().contains(id), String::new()),
            Some("/rotate") => (true, format!("set-cookie: sid={:032x}; Path=/\r\n", rand::random::<u128>())),
            _ => (true, String::new()),
        };
        let status = if ok { "200 OK" } else { "404 Not Found" };
        connection.write(&format!("HTTP/1.1 {status}\r\n{cookie}content-length: 0\r\n\r\n")).await;
    }
}

#[derive(Clone)]
pub struct Session {
    pub id: u128,
    /// The last that a proxy or a backend set.
    cookie: Option<String>,
}

impl Session {
    pub fn new() -> Self {
        Self::with_id(rand::random())
    }

    pub fn with_id(id: u128) -> Self {
        Self { id, cookie: None }
    }
}

pub struct Connection {
    socket: TcpStream,
    buffer: Vec<u8>,
    host: String,
}

impl Connection {
    fn new(socket: TcpStream, host: &str) -> Self {
        socket.set_nodelay(true).unwrap();
        Self { socket, buffer: Vec::new(), host: host.into() }
    }

    /// Waits for a server that is still starting.
    pub async fn open(address: SocketAddr, host: &str) -> Self {
        for _ in 0..600 {
            if let Ok(socket) = TcpStream::connect(address).await {
                return Self::new(socket, host);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("nothing listens on {address}")
    }

    pub async fn open_many(address: SocketAddr, count: usize) -> Vec<Self> {
        join_all((0..count).map(|_| Self::open(address, "chat"))).await
    }

    /// Returns whether the backend knew the session, or made it.
    pub async fn call(&mut self, path: &str, session: &mut Session) -> bool {
        let cookie = session.cookie.as_ref().map(|cookie| format!("cookie: {cookie}\r\n")).unwrap_or_default();
        let (host, id) = (&self.host, session.id);
        let head = self
            .exchange(&format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nx-session-id: {id:032x}\r\n{cookie}\r\n"))
            .await;
        if let Some(cookie) = field(&head, "set-cookie") {
            session.cookie = cookie.split(';').next().map(str::to_owned);
        }
        head.starts_with("HTTP/1.1 200")
    }

    /// Returns the head of the response.
    pub async fn exchange(&mut self, request: &str) -> String {
        self.write(request).await;
        let head = self.read_head().await.expect("the server hung up");
        let length = field(&head, "content-length").map_or(0, |length| length.parse().unwrap());
        while self.buffer.len() < length {
            self.socket.read_buf(&mut self.buffer).await.unwrap();
        }
        self.buffer.clear();
        head
    }

    pub async fn write(&mut self, text: &str) {
        let _ = self.socket.write_all(text.as_bytes()).await;
    }

    async fn read_head(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.buffer.windows(4).position(|window| window == b"\r\n\r\n") {
                return String::from_utf8(self.buffer.drain(..end + 4).collect()).ok();
            }
            self.buffer.reserve(1024);
            (self.socket.read_buf(&mut self.buffer).await.ok()? > 0).then_some(())?;
        }
    }
}

pub fn field<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

/// Sends `count` requests, one at a time on each connection, and returns how long each took. `send` is given the
/// request's number, and returns whether it succeeded.
pub async fn drive<C>(connections: &mut [C], count: usize, send: impl AsyncFn(&mut C, usize) -> bool) -> Vec<Duration> {
    let (sent, send) = (&Cell::new(0), &send);
    let client = async |connection: &mut C| {
        let mut times = Vec::new();
        while sent.get() < count {
            let (number, start) = (sent.replace(sent.get() + 1), Instant::now());
            assert!(send(connection, number).await, "a request failed");
            times.push(start.elapsed());
        }
        times
    };
    join_all(connections.iter_mut().map(client)).await.concat()
}

pub async fn open_sessions(connections: &mut [Connection], count: usize) -> Vec<Session> {
    let opened = RefCell::new(Vec::new());
    let open = async |connection: &mut Connection, _| {
        let mut session = Session::new();
        let ok = connection.call("/open", &mut session).await;
        opened.borrow_mut().push(session);
        ok
    };
    drive(connections, count, open).await;
    opened.into_inner()
}
