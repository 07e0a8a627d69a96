//! Sessions of the test application, and traffic that keeps count of the broken ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::client::{Client, Reply};
use super::{pause, until};

/// Who chooses the id, and where it travels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Header,
    Cookie,
    Query,
    Path,
    MintedHeader,
    MintedCookie,
    /// Envoy's hash cookie, `lb`. The application tells sessions apart by a query that no proxy looks at.
    EnvoyCookie,
}

#[derive(Clone, Debug)]
pub struct Session {
    pub kind: Kind,
    pub id: String,
    pub pod: String,
    cookie: Option<String>,
}

impl Session {
    pub async fn open(client: &Client, kind: Kind) -> Self {
        Self::try_open(client, kind).await.unwrap()
    }

    pub async fn try_open(client: &Client, kind: Kind) -> Result<Self, Box<Reply>> {
        let mut session =
            Self { kind, id: format!("secret-{:032x}", rand::random::<u128>()), pod: String::new(), cookie: None };
        let reply = match kind {
            Kind::MintedHeader | Kind::MintedCookie => client.call("POST", "/mint", &[]).await,
            // Envoy makes its cookie from the connection's addresses.
            Kind::EnvoyCookie => session.call(&client.fresh(), "POST", "open").await,
            _ => session.call(client, "POST", "open").await,
        };
        if reply.status != 200 {
            return Err(reply.into());
        }
        session.id = reply.header("x-session-id").map_or(session.id, str::to_owned);
        session.cookie = reply.header("set-cookie").map(|field| field.split(';').next().unwrap().into());
        session.pod = reply.pod;
        // A cookie that is not returned lapses in a minute, which a slow machine may take to open the other sessions.
        if kind == Kind::EnvoyCookie {
            let reply = session.call(client, "GET", "use").await;
            return if reply.status == 200 { Ok(session) } else { Err(reply.into()) };
        }
        Ok(session)
    }

    pub async fn open_many(client: &Client, kind: Kind, count: usize) -> Vec<Self> {
        futures::stream::iter(0..count).map(|_| Self::open(client, kind)).buffered(4).collect().await
    }

    /// Opens sessions until one lands on `pod`, and closes the others.
    pub async fn open_on(client: &Client, kind: Kind, pod: &str) -> Self {
        for _ in 0..500 {
            match Self::open(client, kind).await {
                session if session.pod == pod => return session,
                session => session.close(client).await,
            }
        }
        panic!("no session lands on {pod}")
    }

    pub async fn call(&self, client: &Client, method: &str, verb: &str) -> Reply {
        let id = &self.id;
        let (path, field) = match self.kind {
            Kind::Header | Kind::MintedHeader => (format!("/{verb}"), Some(("x-session-id", id.clone()))),
            Kind::Cookie | Kind::MintedCookie => {
                (format!("/{verb}"), Some(("cookie", format!("theme=dark; sid={id}"))))
            }
            Kind::Query => (format!("/{verb}?a=b&sid={id}"), None),
            Kind::Path => (format!("/s/{id}/{verb}"), None),
            Kind::EnvoyCookie => (format!("/{verb}?sid={id}"), self.cookie.clone().map(|cookie| ("cookie", cookie))),
        };
        client.call(method, &path, field.as_slice()).await
    }

    pub async fn works(&self, client: &Client) -> bool {
        self.call(client, "GET", "use").await.status == 200
    }

    pub async fn close(&self, client: &Client) {
        let reply = self.call(client, "DELETE", "close").await;
        assert_eq!(reply.status, 200, "closing a session of {}: {reply:?}", self.pod);
    }
}

/// Uses each session once.
pub async fn count_broken(client: &Client, sessions: &[Session]) -> usize {
    futures::stream::iter(sessions)
        .map(|session| session.works(client))
        .buffer_unordered(4)
        .filter(|works| std::future::ready(!works))
        .count()
        .await
}

pub async fn close_all(client: &Client, sessions: &[Session]) {
    futures::stream::iter(sessions).for_each_concurrent(4, |session| session.close(client)).await;
}

/// Uses every session in turn, until it is stopped.
pub struct Traffic {
    /// The first failure of each broken session.
    failures: Arc<Mutex<BTreeMap<usize, String>>>,
    requests: Arc<AtomicUsize>,
    count: usize,
    _workers: Vec<AbortOnDropHandle<()>>,
}

impl Traffic {
    pub fn start(client: &Client, sessions: &[Session]) -> Self {
        let (failures, requests) = (Arc::<Mutex<BTreeMap<_, _>>>::default(), Arc::new(AtomicUsize::new(0)));
        let shared: Arc<[Session]> = sessions.into();
        let worker = |_| {
            let (client, sessions, failures, requests) =
                (client.fresh(), shared.clone(), failures.clone(), requests.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    let index = requests.fetch_add(1, Ordering::Relaxed) % sessions.len();
                    let reply = sessions[index].call(&client, "GET", "use").await;
                    if reply.status != 200 {
                        let failure = format!(
                            "{} of {} got {} from {:?}: {}",
                            jiff::Timestamp::now(),
                            sessions[index].pod,
                            reply.status,
                            reply.pod,
                            reply.body
                        );
                        failures.lock().entry(index).or_insert(failure);
                    }
                    pause(0.01).await;
                }
            }))
        };
        Self { _workers: (0..sessions.len().min(4)).map(worker).collect(), failures, requests, count: sessions.len() }
    }

    /// Returns once every session has been used again.
    pub async fn round(&self) {
        let goal = self.requests() + self.count + 8;
        until("a round of traffic", 120, async || (self.requests() >= goal).then_some(())).await;
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }

    /// The first failure of each broken session, by its place in the list.
    pub fn broken(&self) -> BTreeMap<usize, String> {
        self.failures.lock().clone()
    }

    pub fn failures(&self) -> Vec<String> {
        self.failures.lock().values().cloned().collect()
    }

    #[track_caller]
    pub fn assert_unbroken(&self) {
        let mut failures = self.failures();
        failures.sort();
        assert!(failures.is_empty(), "{} sessions broke, first: {}", failures.len(), failures[0]);
    }
}
