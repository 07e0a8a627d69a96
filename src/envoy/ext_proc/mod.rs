//! Answers a proxy's questions about each request. One gRPC stream follows one request to its end.

mod call;
mod messages;
mod passing_on;

use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http::{Request, StatusCode};
use hyper::body::Incoming;

use self::call::Call;
pub(super) use self::messages::text;
use super::chain::STAMP_HEADER;
use super::framing;
use crate::store::keeper::Keeper;

pub const METHOD: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";

/// Who calls on a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proxies {
    /// Their bootstrap has them report their load.
    Plain,
    Mesh,
}

#[derive(Clone)]
pub struct Processor {
    pub keeper: Keeper,
    pub proxies: Proxies,
}

impl Processor {
    /// Takes one call to [`METHOD`].
    pub async fn process(self, body: Incoming) -> Response {
        self.process_request(Request::new(body)).await
    }

    pub(crate) async fn process_request(self, request: Request<Incoming>) -> Response {
        let stamp = request.headers().get(STAMP_HEADER).and_then(|field| field.to_str().ok()?.parse().ok());
        let mut call = Call::new(self.keeper, self.proxies, stamp, request.into_body());
        // Our headers wait for the first answer, since Envoy tries another replica only until it has them.
        let first = call.next_answer().await;
        if call.is_passed_on() {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        let rest = stream::unfold((first.is_some() && call.goes_on()).then(|| Box::new(call)), |call| async move {
            let mut call = call?;
            Some((call.next_answer().await?, call.goes_on().then_some(call)))
        });
        framing::respond(stream::iter(first).chain(rest))
    }
}
