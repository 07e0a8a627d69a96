//! The questions and answers about one request.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Question;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response as Answer;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    BodyResponse, HeadersResponse, HttpBody, HttpHeaders, ProcessingRequest, ProcessingResponse,
};
use hyper::body::Incoming;
use tokio::time::{Instant, sleep};

use super::messages::{self, address, answer, changing, field, headers, text_attribute};
use super::passing_on::{can_come_back, should_pass_on};
use super::{Proxies, note_stall, waypoint};
use crate::drain::exchange::{Exchange, Upstream};
use crate::drain::fleet::Fleet;
use crate::drain::placement::{Route, Target};
use crate::drain::tunnels::Tunnel;
use crate::envoy::cache::leased_grant_field;
use crate::envoy::chain::{NO_RETRY_HEADER, OWNER_HEADER, SERVICE_HEADER, SOURCE_ATTRIBUTE, target_named};
use crate::envoy::framing::{self, Reader};
use crate::envoy::host::Host;
use crate::session::carrier::{BODY_HEADER, SOURCE_HEADER};
use crate::session::message::Headers;
use crate::session::request_body::{BodyCarrier, declares_too_much, id_in_body};
use crate::session::time::Time;
use crate::session::verdict::END_HEADER;
use crate::store::keeper::Keeper;
use crate::timing::{FIRST_ANSWER_PATIENCE, MESSAGE_TIMEOUT};

/// How often a waiting request looks whether the first one with its id has been answered.
const POLL: Duration = Duration::from_millis(25);

pub(super) struct Call {
    keeper: Keeper,
    proxies: Proxies,
    /// `None` from a proxy that an older release set up, which would not ask again.
    stamp: Option<u64>,
    /// The cluster that the route chose, if a waypoint is asking.
    waypoint_cluster: Option<String>,
    questions: Reader<Incoming>,
    stage: Stage,
    /// The store has shown that the request's id is new, and only the id decides where the request goes.
    is_new_id: bool,
    exchange: Option<Exchange>,
}

/// How far the routing of the request has come.
enum Stage {
    Unrouted,
    /// Its id may be in its body, which the proxy is buffering.
    AwaitingBody(Box<(Target, Headers, Vec<BodyCarrier>)>),
    /// It waits for the answer to an earlier request with its id.
    Waiting(Box<Routing>),
    PassedOn,
    Routed,
}

struct Routing {
    target: Target,
    /// The owner that the proxy remembers.
    cached: Option<Host>,
    /// The proxy's question was about the body, and so must the answer be.
    is_for_body: bool,
}

impl Call {
    pub fn new(
        keeper: Keeper,
        proxies: Proxies,
        stamp: Option<u64>,
        waypoint_cluster: Option<String>,
        body: Incoming,
    ) -> Self {
        Self {
            keeper,
            proxies,
            stamp,
            waypoint_cluster,
            questions: Reader::new(body),
            stage: Stage::Unrouted,
            is_new_id: false,
            exchange: None,
        }
    }

    pub fn is_passed_on(&self) -> bool {
        matches!(self.stage, Stage::PassedOn)
    }

    pub fn goes_on(&self) -> bool {
        !matches!(self.stage, Stage::Routed) || self.exchange.as_ref().is_some_and(|exchange| exchange.followed)
    }

    /// `None` closes the stream, and the request carries on without us.
    pub async fn next_answer(&mut self) -> Option<Bytes> {
        let answer = match std::mem::replace(&mut self.stage, Stage::Routed) {
            Stage::Waiting(routing) => self.wait_for_first_answer(&routing).await,
            stage => {
                // The end of a request arrives as the end of the stream or as a cancel.
                let question = self.questions.next().await?;
                let asked = self.keeper.now();
                let answer = self.answer(stage, question).await;
                self.note_if_late(asked);
                answer
            }
        };
        Some(framing::encode(&answer?))
    }

    async fn answer(&mut self, stage: Stage, mut message: ProcessingRequest) -> Option<ProcessingResponse> {
        match (stage, message.request.take()?) {
            (Stage::Unrouted, Question::RequestHeaders(request)) => self.request_headers(request, &message).await,
            (Stage::AwaitingBody(awaited), Question::RequestBody(body)) => {
                let (target, mut request, carriers) = *awaited;
                // Outside the lock, since it may have to decompress.
                let id = id_in_body(&carriers, &request, &body.body);
                request.set(BODY_HEADER, id.as_ref().ok().cloned().flatten());
                let (cached, is_unsized) = (Host::named_in(&request), is_unsized(&request));
                self.exchange = self.keeper.update(|fleet, now| {
                    id.is_err().then(|| fleet.note_unreadable_body());
                    fleet.request(&target, request, now)
                });
                // After an answer about part of a body, Envoy 1.39 loses the body's end if that came in an empty chunk,
                // and the request hangs. It passes everything on if we hang up instead.
                if id.is_err() && !body.end_of_stream && is_unsized && self.exchange.as_ref()?.route != Route::Refused {
                    return None;
                }
                self.route(Routing { target, cached, is_for_body: true }).await
            }
            (Stage::Routed, Question::ResponseHeaders(response)) => {
                let proxy = address(&message, "upstream.local_address").map(|local| local.ip());
                let mut host = text_attribute(&message, "upstream.address").and_then(Host::parse);
                if self.is_waypoint() {
                    host = host.map(|picked| waypoint::host_that_served(picked, &message));
                }
                self.response_headers(host, proxy, &headers(response.headers)).await
            }
            (Stage::Routed, Question::ResponseBody(chunk)) => self.response_body(&chunk).await,
            (Stage::Routed, Question::ResponseTrailers(trailers)) => {
                let (exchange, trailers) = (self.exchange.as_ref()?, headers(trailers.trailers));
                self.keeper.update_durably(|fleet, now| fleet.trailers(exchange, &trailers, now)).await;
                Some(answer(Answer::ResponseTrailers(Default::default())))
            }
            _ => None,
        }
    }

    async fn request_headers(
        &mut self,
        question: HttpHeaders,
        message: &ProcessingRequest,
    ) -> Option<ProcessingResponse> {
        let mut request = headers(question.headers);
        let target = match &self.waypoint_cluster {
            Some(cluster) => {
                // A waypoint sends this only if a Service's settings read it, and then it is the caller's.
                request.set(OWNER_HEADER, None);
                waypoint::target(cluster, message)?
            }
            None => target_named(request.first(SERVICE_HEADER)?)?,
        };
        let cached = Host::named_in(&request);
        if let Some(source) = address(message, SOURCE_ATTRIBUTE) {
            request.set(SOURCE_HEADER, Some(source.ip().to_string()));
        }
        let awaited = self.keeper.update(|fleet, now| {
            let carriers = if question.end_of_stream { Vec::new() } else { body_carriers(fleet, &target, &request) };
            if carriers.is_empty() {
                self.exchange = fleet.request(&target, request, now);
                return None;
            }
            Some((request, carriers))
        });
        let Some((request, carriers)) = awaited else {
            return self.route(Routing { target, cached, is_for_body: false }).await;
        };
        // If the body turns out too long, this answer is our last.
        let fallback = is_unsized(&request).then(|| self.owner_without_body(&target, &request)).flatten();
        let owner = fallback.filter(|_| !self.is_waypoint()).map(|host| field(OWNER_HEADER, &host.field(), false));
        let dynamic_metadata = self.is_waypoint().then(|| waypoint::naming(fallback));
        self.stage = Stage::AwaitingBody(Box::new((target, request, carriers)));
        let response = changing(owner.into_iter().collect(), Vec::new());
        let go_on = answer(Answer::RequestHeaders(HeadersResponse { response }));
        Some(ProcessingResponse { mode_override: Some(messages::with_request_body()), dynamic_metadata, ..go_on })
    }

    /// The pod that the request would be sent to if its body had no id.
    fn owner_without_body(&self, target: &Target, request: &Headers) -> Option<Host> {
        self.keeper.update(|fleet, now| {
            let mut trial = fleet.request(target, request.clone(), now)?;
            let host = self.host_for(&trial.route, fleet.tunnel_to_pod_of(&trial));
            fleet.withdraw(&mut trial, now);
            host
        })
    }

    /// The route's pod, as this proxy has it. `None` if the route names none, or one that the proxy cannot reach.
    fn host_for(&self, route: &Route, tunnel: Tunnel) -> Option<Host> {
        let (Route::Pinned(_, address) | Route::Placed(_, address)) = *route else { return None };
        Host::for_proxy(address, tunnel, self.proxies, self.is_waypoint())
    }

    fn is_waypoint(&self) -> bool {
        self.waypoint_cluster.is_some()
    }

    async fn route(&mut self, routing: Routing) -> Option<ProcessingResponse> {
        let (keeper, exchange) = (&self.keeper, self.exchange.as_mut()?);
        if exchange.has_unknown_id() && keeper.is_replicated() {
            let has_caught_up = keeper.try_to_catch_up().await;
            let replicas = keeper.update(|fleet, now| {
                fleet.reconsider(&routing.target, exchange, now);
                fleet.replicas()
            });
            self.is_new_id = has_caught_up && routing.cached.is_none() && routing.target.subset.is_empty();
            let can_pass_on =
                !has_caught_up && can_come_back(replicas) && routing.cached.is_none() && !routing.is_for_body;
            let question = self.stamp.zip(exchange.unowned_key()).filter(|_| can_pass_on);
            if question.is_some_and(|(stamp, key)| should_pass_on(keeper.id(), stamp, key)) {
                self.stage = Stage::PassedOn;
                return None;
            }
        }
        if let Some(Host { address, .. }) = routing.cached.filter(|_| !matches!(exchange.route, Route::Pinned(..))) {
            keeper.update(|fleet, now| fleet.heed_cache(&routing.target, exchange, address, now));
        }
        if exchange.awaits_first_answer() {
            self.stage = Stage::Waiting(Box::new(routing));
            return Some(messages::more_time(FIRST_ANSWER_PATIENCE + MESSAGE_TIMEOUT));
        }
        self.send_on_its_way(&routing).await
    }

    async fn wait_for_first_answer(&mut self, routing: &Routing) -> Option<ProcessingResponse> {
        let (exchange, deadline) = (self.exchange.as_mut()?, Instant::now() + FIRST_ANSWER_PATIENCE);
        while exchange.awaits_first_answer() && Instant::now() < deadline {
            sleep(POLL).await;
            self.keeper.update(|fleet, now| fleet.reconsider(&routing.target, exchange, now));
        }
        self.send_on_its_way(routing).await
    }

    async fn send_on_its_way(&mut self, routing: &Routing) -> Option<ProcessingResponse> {
        let exchange = self.exchange.as_ref()?;
        match exchange.route {
            Route::BalancedAfter(at) => sleep(at.since(self.keeper.now())).await,
            Route::Refused => return Some(messages::refusal()),
            _ => {}
        }
        let (tunnel, stand_in_due) = self.keeper.read(|fleet, now| {
            let due = self.is_waypoint().then(|| fleet.stand_in_due(&routing.target)).flatten();
            (fleet.tunnel_to_pod_of(exchange), due.filter(|due| *due > now))
        });
        if let Some(due) = stand_in_due {
            sleep(due.since(self.keeper.now())).await;
        }
        let host = self.host_for(&exchange.route, tunnel);
        let owner = |host: Host| field(OWNER_HEADER, &host.field(), false);
        let stale = || routing.cached.into_iter().flat_map(|_| [OWNER_HEADER.into(), NO_RETRY_HEADER.into()]).collect();
        let response = match (&exchange.route, host) {
            _ if self.is_waypoint() => None,
            (Route::Pinned(..), _) if routing.cached == host => None,
            // Envoy ignores the pin on a retry, and another pod's answer is worse than the owner's error.
            (Route::Pinned(..), Some(host)) => changing(vec![owner(host), field(NO_RETRY_HEADER, "0", false)], stale()),
            _ => changing(host.into_iter().map(owner).collect(), stale()),
        };
        let go_on = answer(if routing.is_for_body {
            Answer::RequestBody(BodyResponse { response })
        } else {
            Answer::RequestHeaders(HeadersResponse { response })
        });
        Some(ProcessingResponse { dynamic_metadata: self.is_waypoint().then(|| waypoint::naming(host)), ..go_on })
    }

    async fn response_headers(
        &mut self,
        host: Option<Host>,
        proxy: Option<IpAddr>,
        response: &Headers,
    ) -> Option<ProcessingResponse> {
        let (upstream, is_waypoint) = (Upstream { pod: host.map(|host| host.address), proxy }, self.is_waypoint());
        let exchange = self.exchange.as_mut()?;
        exchange.may_be_unhashed = is_waypoint;
        // The client may use a new id the moment it has it, so the pin is made before the answer. Its own id has
        // waited for the store once already, and would reach the same pod in the moment before the store has it.
        let learn = self.keeper.update_durably_if(|fleet, now| {
            let cookie = fleet.response(exchange, upstream, response, now);
            let must_wait = !(self.is_new_id && exchange.is_adoption_repeatable());
            // A waypoint has no cache.
            let grant =
                if is_waypoint { None } else { fleet.grant_with_lease(exchange, self.proxies == Proxies::Plain, now) };
            ((cookie, grant), must_wait)
        });
        let (cookie, grant) = learn.await;
        // In other proxies, `enter` removes the header that ends a session.
        let end = response.first(END_HEADER).filter(|_| is_waypoint).map(|_| END_HEADER.into());
        let stale = cookie.iter().map(|_| "set-cookie".into()).chain(end).collect();
        let cookies = cookie.iter().flat_map(|cookie| messages::with_cookie(response, cookie));
        let cookies = cookies.map(|cookie| field("set-cookie", cookie, true));
        let grant = grant.map(|(grant, lease)| field(OWNER_HEADER, &leased_grant_field(grant, lease, host), false));
        let changes = HeadersResponse { response: changing(cookies.chain(grant).collect(), stale) };
        let mode_override = exchange.body.is_some().then(messages::with_response_body);
        Some(ProcessingResponse { mode_override, ..answer(Answer::ResponseHeaders(changes)) })
    }

    async fn response_body(&mut self, chunk: &HttpBody) -> Option<ProcessingResponse> {
        let exchange = self.exchange.as_mut()?;
        let reader = exchange.body.as_mut()?;
        // Outside the lock, since it may have to decompress.
        let (found, is_bulk) = (reader.feed(&chunk.body, chunk.end_of_stream), reader.is_bulk());
        if let Some(found) = found {
            self.keeper.update_durably(|fleet, now| fleet.minted_in_body(exchange, &found, now)).await;
        }
        // Envoy takes a change of mode only in an answer to headers. The one way to stop the copies is to hang up, which
        // also hides the end of the response.
        let hang_up = is_bulk && !self.keeper.read(|fleet, _| fleet.must_follow_to_its_end(exchange));
        (!hang_up).then(|| answer(Answer::ResponseBody(Default::default())))
    }

    /// A proxy that has waited this long for an answer may have gone on without it.
    fn note_if_late(&self, asked: Time) {
        if self.keeper.now() >= asked + MESSAGE_TIMEOUT {
            note_stall(&self.keeper, asked);
        }
    }
}

/// A cancelled stream is simply dropped, so this is the one place that sees every end.
impl Drop for Call {
    fn drop(&mut self) {
        let is_passed_on = self.is_passed_on();
        let Some(exchange) = &mut self.exchange else { return };
        let may_go_on = self.questions.has_lost_its_connection() || self.keeper.has_left();
        self.keeper.update(|fleet, now| match (is_passed_on, may_go_on) {
            (true, _) => fleet.withdraw(exchange, now),
            (false, true) => fleet.abandon(exchange, now),
            (false, false) => fleet.finish(exchange, now),
        });
    }
}

fn is_unsized(request: &Headers) -> bool {
    request.first("content-length").is_none()
}

/// The entries of the service's settings that look for an id in this request's body.
fn body_carriers(fleet: &mut Fleet, target: &Target, request: &Headers) -> Vec<BodyCarrier> {
    let all = fleet.service(&target.service).into_iter().flat_map(|service| service.spec.settings.body_carriers());
    let carriers: Vec<BodyCarrier> = all.filter(|carrier| carrier.on.matches(request).is_some()).cloned().collect();
    if !carriers.is_empty() && declares_too_much(request) {
        fleet.note_unreadable_body();
        return Vec::new();
    }
    carriers
}
