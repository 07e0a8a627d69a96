//! The demo's clients.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;

use super::backend::SESSION_HEADER;

const THINK: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Tally {
    pub broken: usize,
    pub requests: usize,
    /// Sessions opened during the drain.
    pub late: usize,
    pub late_on_drained: usize,
}

pub struct Traffic {
    caller: Caller,
    /// One task for each session. It returns how many requests it sent, and whether a backend knew the session each
    /// time.
    sessions: JoinSet<(usize, bool)>,
}

impl Traffic {
    /// Opens the sessions. Each then talks for 3 to 6 seconds, and ends.
    pub async fn start(proxy: SocketAddr, count: usize) -> anyhow::Result<Self> {
        let caller = Caller { client: Client::builder(TokioExecutor::new()).build_http(), proxy };
        let ids = (0..count).map(|n| format!("session-{n}"));
        for id in ids.clone() {
            caller.call(Method::POST, &id).await.context("a session could not be opened through Envoy")?;
        }
        let mut sessions = JoinSet::new();
        for (n, id) in ids.enumerate() {
            let caller = caller.clone();
            sessions.spawn(async move {
                tokio::time::sleep(THINK * n as u32 / count as u32).await;
                let mut requests = 1;
                for method in std::iter::repeat_n(Method::GET, 7 + n % 8).chain([Method::DELETE]) {
                    requests += 1;
                    if caller.call(method, &id).await.is_none() {
                        return (requests, false);
                    }
                    tokio::time::sleep(THINK).await;
                }
                (requests, true)
            });
        }
        Ok(Self { caller, sessions })
    }

    /// Opens some more sessions to see where they go, and waits for the first ones to end.
    pub async fn finish(mut self) -> anyhow::Result<Tally> {
        let mut tally = Tally { late: 100, ..Tally::default() };
        for n in 0..tally.late {
            let backend =
                self.caller.call(Method::POST, &format!("late-{n}")).await.context("a new session was refused")?;
            tally.late_on_drained += usize::from(backend == "chat-0");
            tally.requests += 1;
        }
        while let Some(session) = self.sessions.join_next().await {
            let (requests, whole) = session?;
            tally.requests += requests;
            tally.broken += usize::from(!whole);
        }
        Ok(tally)
    }
}

#[derive(Clone)]
struct Caller {
    client: Client<HttpConnector, Empty<Bytes>>,
    proxy: SocketAddr,
}

impl Caller {
    /// The backend that answered, if it knew the session.
    async fn call(&self, method: Method, id: &str) -> Option<Bytes> {
        let request =
            Request::builder().method(method).uri(format!("http://{}/session", self.proxy)).header(SESSION_HEADER, id);
        let response = self.client.request(request.body(Empty::new()).ok()?).await.ok()?;
        let known = response.status().is_success();
        Some(response.into_body().collect().await.ok()?.to_bytes()).filter(|_| known)
    }
}
