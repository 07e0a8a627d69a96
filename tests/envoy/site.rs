//! A web site that hands out ids in the ways that real ones do, and a user with a cookie jar.
//!
//! Each id names the pod that minted it, and any other pod answers it with a 401.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::support::client::{Client, Reply};

#[derive(Default)]
struct Pod {
    name: String,
    serial: AtomicU32,
    waiting: AtomicU32,
    proceed: CancellationToken,
}

pub async fn serve(name: String, listener: TcpListener) {
    let router = Router::new().fallback(handle).with_state(Arc::new(Pod { name, ..Pod::default() }));
    let listener = axum::serve::ListenerExt::tap_io(listener, |stream| _ = stream.set_nodelay(true));
    axum::serve(listener, router).await.unwrap();
}

async fn handle(State(pod): State<Arc<Pod>>, request: Request) -> Response {
    ([("x-pod", pod.name.clone())], respond(&pod, request).await).into_response()
}

async fn respond(pod: &Pod, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let prefix = format!("secret-{}-", pod.name);
    let is_known = head.headers.values().any(|value| value.to_str().unwrap().contains(&prefix));
    let id = format!("{prefix}{:032x}", rand::random::<u128>());
    let (directory, verb) = head.uri.path().rsplit_once('/').unwrap();
    let path = if directory.is_empty() { "/" } else { directory };
    match verb {
        "page" | "logout" | "api" if !is_known => StatusCode::UNAUTHORIZED.into_response(),
        "login" | "page" => [("set-cookie", format!("sid={id}; Path={path}"))].into_response(),
        "logout" => [("set-cookie", format!("sid=; Path={path}; Max-Age=0"))].into_response(),
        "token" => Json(json!({ "access_token": id })).into_response(),
        "Open" => grpc_answer(&[("grpc-status", "0"), ("x-session-id", &id)]),
        "Use" | "Close" => grpc_answer(&[("grpc-status", if is_known { "0" } else { "5" })]),
        // Every pod counts from 0.
        "number" => [("x-session-id", format!("n{}", pod.serial.fetch_add(1, Ordering::Relaxed)))].into_response(),

        "wait" => {
            pod.waiting.fetch_add(1, Ordering::Relaxed);
            pod.proceed.cancelled().await;
            ().into_response()
        }
        "waiting" => pod.waiting.load(Ordering::Relaxed).to_string().into_response(),
        "proceed" => {
            pod.proceed.cancel();
            ().into_response()
        }
        _ => digest(&body).into_response(),
    }
}

/// What the site says of a body that it got.
pub fn digest(body: &[u8]) -> String {
    format!("{} bytes, {}", body.len(), blake3::hash(body))
}

fn grpc_answer(trailers: &[(&str, &str)]) -> Response {
    let trailers: HeaderMap =
        trailers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let frames = [Frame::data(Bytes::from_static(&[0; 5])), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
    ([("content-type", "application/grpc")], Body::new(StreamBody::new(futures::stream::iter(frames)))).into_response()
}

pub struct User {
    client: Client,
    /// The pod that gave the first answer.
    pub pod: String,
    /// Values by path and name.
    pub jar: BTreeMap<(String, String), String>,
    /// These go with every request.
    pub fields: Vec<(&'static str, String)>,
    pub body: String,
}

impl User {
    pub fn new(client: &Client) -> Self {
        Self { client: client.fresh(), pod: String::new(), jar: BTreeMap::new(), fields: vec![], body: String::new() }
    }

    pub async fn entering_at(mut self, path: &str) -> Self {
        let reply = self.visit(path).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        self
    }

    pub async fn log_in_many(client: &Client, count: usize) -> Vec<Self> {
        let mut users = Vec::new();
        for _ in 0..count {
            users.push(Self::new(client).entering_at("/login").await);
        }
        users
    }

    pub async fn visit(&mut self, path: &str) -> Reply {
        // A browser sends the cookie with the longer path first.
        let in_scope = self.jar.iter().rev().filter(|((scope, _), _)| path.starts_with(scope));
        let cookies: Vec<String> = in_scope.map(|((_, name), value)| format!("{name}={value}")).collect();
        let mut fields = self.fields.clone();
        fields.extend((!cookies.is_empty()).then(|| ("cookie", cookies.join("; "))));
        let reply = self.client.call_with_body("POST", path, &fields, self.body.clone().into()).await;
        for field in reply.headers.get_all("set-cookie") {
            let cookie = cookie::Cookie::parse(field.to_str().unwrap()).unwrap();
            let key = (cookie.path().unwrap().to_owned(), cookie.name().to_owned());
            if cookie.max_age().is_some_and(|age| age.is_zero()) {
                self.jar.remove(&key);
            } else {
                self.jar.insert(key, cookie.value().into());
            }
        }
        if self.pod.is_empty() {
            self.pod = reply.pod.clone();
        }
        reply
    }

    /// Whether the user's own pod accepts a visit.
    pub async fn is_served(&mut self, path: &str) -> bool {
        let reply = self.visit(path).await;
        reply.status == 200 && reply.pod == self.pod
    }
}

/// Has each user visit `path` once, and returns how many their pods did not serve.
pub async fn count_strays(users: &mut [User], path: &str) -> usize {
    let mut strays = 0;
    for some in users.chunks_mut(4) {
        strays += join_all(some.iter_mut().map(|user| user.is_served(path))).await.iter().filter(|ok| !**ok).count();
    }
    strays
}

pub fn count_on(users: &[User], pod: &str) -> usize {
    users.iter().filter(|user| user.pod == pod).count()
}
