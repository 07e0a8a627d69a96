//! A backend that knows only the sessions that were opened on it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::routing::any;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub const SESSION_HEADER: &str = "x-session-id";

pub struct Backend {
    pub name: String,
    pub address: SocketAddr,
    sessions: Arc<Mutex<HashSet<Vec<u8>>>>,
    server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Backend {
    pub async fn start(count: usize) -> anyhow::Result<Vec<Self>> {
        futures::future::try_join_all((0..count).map(|n| Self::start_one(format!("chat-{n}")))).await
    }

    pub fn sessions(&self) -> usize {
        self.sessions.lock().len()
    }

    /// Stops the backend, which loses its sessions.
    pub fn stop(&self) {
        self.server.abort();
        self.sessions.lock().clear();
    }

    async fn start_one(name: String) -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let sessions = Arc::<Mutex<HashSet<Vec<u8>>>>::default();
        let (known, signature) = (sessions.clone(), name.clone());
        let handle = move |method: Method, headers: HeaderMap| async move {
            let id = headers.get(SESSION_HEADER).map(|id| id.as_bytes().to_vec()).unwrap_or_default();
            let found = match method {
                Method::POST => known.lock().insert(id),
                Method::DELETE => known.lock().remove(&id),
                _ => known.lock().contains(&id),
            };
            (if found { StatusCode::OK } else { StatusCode::NOT_FOUND }, signature)
        };
        let address = listener.local_addr()?;
        let server = tokio::spawn(axum::serve(listener, Router::new().route("/session", any(handle))).into_future());
        Ok(Self { name, address, sessions, server: AbortOnDropHandle::new(server) })
    }
}
