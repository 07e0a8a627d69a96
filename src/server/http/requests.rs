//! Holds each request to its port's limits, and hands it to the site.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::BoxError;
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::service::Service;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tower::ServiceExt;

use super::Site;
use super::limits::{MAX_HEADER_BYTES, SMALL_BODY_BYTES};
use super::port::{Port, Refusal};
use super::quota::Permit;
use crate::envoy::ext_proc;

/// The header that tells handlers the caller's address, since gRPC handlers pass on only headers. Any value that the
/// caller sent is replaced.
const PEER_HEADER: &str = "x-drainkeeper-peer";
/// xDS and LRS, whose requests are streams that last as long as the proxy does.
const ENVOY_SERVICES: &str = "/envoy.service.";

/// The address that a request with these headers came from.
pub fn peer_address(headers: &HeaderMap) -> IpAddr {
    let address = headers.get(PEER_HEADER).and_then(|field| field.to_str().ok()?.parse().ok());
    address.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
}

/// The hyper service that passes one connection's requests to the site.
#[derive(Clone)]
pub struct Handler(pub Arc<Connection>);

pub struct Connection {
    pub port: Arc<Port>,
    pub site: Site,
    pub peer: IpAddr,
    pub has_sent_a_request: AtomicBool,
}

impl Connection {
    pub fn refuse(&self, refusal: Refusal) -> Refusal {
        self.port.record(self.peer, refusal)
    }
}

impl Service<Request<Incoming>> for Handler {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let connection = self.0.clone();
        connection.has_sent_a_request.store(true, Ordering::Relaxed);
        let permit = match connection.port.requests.take_one(connection.peer) {
            Ok(permit) => permit,
            Err(excess) => {
                connection.site.note_excess(&connection.port, excess);
                return ready(Ok(connection.refuse(Refusal::Requests).response(is_grpc(&request)))).boxed();
            }
        };
        let Some(processor) = connection.site.processor.as_ref().filter(|_| request.uri().path() == ext_proc::METHOD)
        else {
            return route(connection, permit, request).map(Ok).boxed();
        };
        // The response begins with the first answer, so the deadline does not apply to the rest of the call.
        let first_answer = timeout(connection.port.limits.deadline, processor.clone().process_request(request));
        let respond = move |answer: Result<Response, _>| {
            drop(permit);
            Ok(answer.unwrap_or_else(|_| connection.refuse(Refusal::SlowRequest).response(true)))
        };
        first_answer.map(respond).boxed()
    }
}

/// What a request holds of its port's quotas, until its response has been sent.
struct Held {
    _request: Permit,
    body: Permit,
    /// Why its body was cut off.
    refusal: Option<Refusal>,
}

async fn route(connection: Arc<Connection>, permit: Permit, mut request: Request<Incoming>) -> Response {
    let (port, is_grpc) = (&connection.port, is_grpc(&request));
    if header_bytes(&request) > MAX_HEADER_BYTES {
        return connection.refuse(Refusal::LargeHeaders).response(is_grpc);
    }
    if request.body().size_hint().lower() > port.limits.body_bytes as u64 {
        return connection.refuse(Refusal::LargeBody).response(is_grpc);
    }
    let peer = HeaderValue::try_from(connection.peer.to_string()).expect("an address is ASCII");
    request.headers_mut().insert(PEER_HEADER, peer);

    let held = Held { _request: permit, body: port.bodies.empty_permit(connection.peer), refusal: None };
    let held = Arc::new(Mutex::new(held));
    let is_long_lived = connection.site.processor.is_some() && request.uri().path().starts_with(ENVOY_SERVICES);
    let request = request.map(|body| {
        let deadline = Instant::now() + port.limits.deadline;
        let upload =
            Upload { body, connection: connection.clone(), held: held.clone(), deadline, is_long_lived, received: 0 };
        Body::from_stream(stream::try_unfold(upload, Upload::next))
    });
    let Ok(response) = connection.site.router.clone().oneshot(request).await;

    if let Some(refusal) = held.lock().refusal {
        return refusal.response(is_grpc);
    }
    // A route may have a lower limit than its port.
    if response.status() == StatusCode::PAYLOAD_TOO_LARGE {
        connection.refuse(Refusal::LargeBody);
    }
    // The closure is there to own the permits for as long as the body lasts.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &held;
            error
        }))
    })
}

/// A request's body as it arrives.
struct Upload {
    body: Incoming,
    connection: Arc<Connection>,
    held: Arc<Mutex<Held>>,
    deadline: Instant,
    /// True for an xDS or LRS stream. Only its first bytes have a deadline, and gRPC limits the size of each message
    /// instead of the whole body.
    is_long_lived: bool,
    received: usize,
}

impl Upload {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>, BoxError> {
        let frame = if self.is_long_lived && self.received > 0 {
            Ok(self.body.frame().await)
        } else {
            timeout_at(self.deadline, self.body.frame()).await
        };
        let frame = frame.map_err(|_| self.cut_off(Refusal::SlowRequest))?.transpose()?;
        // Trailers end a body, and no route reads them.
        let Some(data) = frame.and_then(|frame| frame.into_data().ok()) else { return Ok(None) };
        self.count(data.len()).map_err(|refusal| self.cut_off(refusal))?;
        Ok(Some((data, self)))
    }

    fn count(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.received = self.received.saturating_add(bytes);
        if self.is_long_lived || self.received <= SMALL_BODY_BYTES {
            return Ok(());
        }
        if self.received > self.connection.port.limits.body_bytes {
            return Err(Refusal::LargeBody);
        }
        self.held.lock().body.grow(bytes.min(self.received - SMALL_BODY_BYTES)).map_err(|_| Refusal::Bodies)
    }

    fn cut_off(&self, refusal: Refusal) -> Refusal {
        self.held.lock().refusal = Some(refusal);
        self.connection.refuse(refusal)
    }
}

fn is_grpc(request: &Request<Incoming>) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn header_bytes(request: &Request<Incoming>) -> usize {
    let fields: usize = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    fields + request.uri().path_and_query().map_or(0, |target| target.as_str().len())
}
