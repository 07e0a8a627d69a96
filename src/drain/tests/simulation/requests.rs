//! A request's way through a proxy, as `cache.lua` and Envoy's ext_proc filter take it.

use std::time::Duration;

use rand::RngExt;

use super::Sim;
use super::call::Granted;
use super::clients::{Kind, Message};
use super::plan::Sabotage;
use super::pods::number_of;
use super::streams::StreamRecord;
use crate::drain::caching::Grant;
use crate::drain::exchange::Exchange;
use crate::drain::placement::Route;
use crate::session::id::HashKey;
use crate::session::time::Time;
use crate::timing::{FIRST_ANSWER_PATIENCE, MESSAGE_TIMEOUT};

const TRIES: usize = 6;
/// How long a replica takes to notice that a proxy which it cannot hear has gone.
const KEEPALIVE: Duration = Duration::from_secs(20);

pub struct Request {
    pub message: Message,
    pub proxy: usize,
    stage: Stage,
    /// When the stage began.
    since: Time,
    /// The owner that the proxy remembered, and whether it routed by that alone.
    cached: Option<u32>,
    is_hit: bool,
    /// The replicas that were asked. The last has the open question, if `is_asking`.
    tried: Vec<u32>,
    is_asking: bool,
    /// The replica that follows the request.
    pub call: Option<(u32, Exchange)>,
    /// For the oracle: whether that replica had been told of the id when it chose the route.
    pub was_id_known: bool,
    /// For the oracle: the key of the table in which the id was looked up.
    pub table: Option<HashKey>,
    pub stream_record: StreamRecord,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Asking,
    /// For the answer to the first request with its id.
    Waiting,
    /// Until then.
    AtPod(Time),
    Responding,
    /// Until then.
    Streaming(Time),
    Done,
}

enum Asked {
    Answers(u32),
    NotYet,
    Nobody,
}

impl Request {
    pub fn in_flight_on(&self) -> Option<u32> {
        let is_open = self.message.kind == Kind::Stream || matches!(self.stage, Stage::AtPod(_));
        self.message.pod.filter(|_| is_open)
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.stage, Stage::Streaming(_))
    }

    pub fn streaming_since(&self) -> Option<Time> {
        self.is_streaming().then_some(self.since)
    }

    pub fn close_stream(&mut self) {
        if self.is_streaming() {
            self.stage = Stage::Streaming(Time(0));
        }
    }

    /// Whether the question has come back to a replica that had it before.
    fn is_back(&self) -> bool {
        self.tried.split_last().is_some_and(|(last, earlier)| earlier.contains(last))
    }

    fn enter(&mut self, stage: Stage, now: Time) {
        (self.stage, self.since, self.is_asking) = (stage, now, false);
        self.tried.clear();
    }
}

impl Sim {
    pub(super) fn send(&mut self, proxy: usize, message: Message) {
        let entry = message.id.as_ref().and_then(|id| self.proxies[proxy].cache.get(id)).copied();
        let is_hit = message.kind == Kind::Plain
            && entry.is_some_and(|(owner, until)| until > self.now || self.use_lease(proxy, &message, owner));
        let (cached, stage, since) = (entry.map(|(owner, _)| owner), Stage::Asking, self.now);
        let (tried, is_asking, call, was_id_known, table, stream_record) = Default::default();
        self.requests.push(Request {
            message,
            proxy,
            stage,
            since,
            cached,
            is_hit,
            tried,
            is_asking,
            call,
            was_id_known,
            table,
            stream_record,
        });
    }

    pub(super) fn advance_requests(&mut self) {
        for mut request in std::mem::take(&mut self.requests) {
            if request.call.as_ref().is_some_and(|(replica, _)| !self.proxies[request.proxy].is_healthy(*replica)) {
                self.lose_call(&mut request);
            }
            loop {
                let before = request.stage;
                self.advance(&mut request);
                if request.stage == before {
                    break;
                }
            }
            if request.stage != Stage::Done {
                self.requests.push(request);
            }
        }
    }

    fn advance(&mut self, request: &mut Request) {
        match request.stage {
            Stage::Asking if request.is_hit => {
                self.count("cache hits");
                self.forward(request, request.cached);
            }
            Stage::Asking => self.ask_for_route(request),
            Stage::Waiting => self.wait_for_first_answer(request),
            Stage::AtPod(until) if self.now >= until => request.enter(Stage::Responding, self.now),
            Stage::Responding => self.respond(request),
            Stage::Streaming(until) if self.now >= until || !self.pods.contains_key(&request.message.pod.unwrap()) => {
                self.finish(request);
            }
            Stage::Streaming(_) => self.note_stream_use(request),
            Stage::AtPod(_) | Stage::Done => {}
        }
    }

    /// Puts a question to a replica, and to another if that one fails its health check meanwhile.
    fn ask(&mut self, request: &mut Request) -> Asked {
        let open =
            request.tried.last().filter(|last| request.is_asking && self.proxies[request.proxy].is_healthy(**last));
        if open.is_none() {
            let next = self.pick_replica(request.proxy, &request.tried).filter(|_| request.tried.len() < TRIES);
            let Some(next) = next else { return Asked::Nobody };
            request.tried.push(next);
            request.is_asking = true;
            self.hear_without_answering(request, next);
        }
        match *request.tried.last().unwrap() {
            replica if self.answers(request.proxy, replica) => Asked::Answers(replica),
            _ if self.now >= request.since + MESSAGE_TIMEOUT => Asked::Nobody,
            _ => Asked::NotYet,
        }
    }

    /// A replica whose answers are lost still routes the request.
    fn hear_without_answering(&mut self, request: &Request, number: u32) {
        let hears = self.proxies[request.proxy].cut_from.get(&number) == Some(&true) && request.stage == Stage::Asking;
        if let Some(replica) = self.replicas.get_mut(&number).filter(|replica| hears && !replica.is_paused) {
            let exchange = replica.route(&self.plan, &request.message, request.cached, request.is_back());
            replica.orphans.extend(exchange.map(|exchange| (self.now + MESSAGE_TIMEOUT, exchange)));
        }
    }

    fn ask_for_route(&mut self, request: &mut Request) {
        loop {
            let number = match self.ask(request) {
                Asked::Answers(number) => number,
                Asked::NotYet => return,
                Asked::Nobody => return self.forward(request, request.cached),
            };
            let replica = self.replicas.get_mut(&number).unwrap();
            if let Some(exchange) = replica.route(&self.plan, &request.message, request.cached, request.is_back()) {
                request.was_id_known = request.message.id.as_ref().is_some_and(|id| replica.was_told_of_id(id));
                request.table = Some(replica.table());
                request.call = Some((number, exchange));
                return request.enter(Stage::Waiting, self.now);
            }
            self.count("questions passed on");
            request.is_asking = false;
        }
    }

    fn wait_for_first_answer(&mut self, request: &mut Request) {
        let Some((number, exchange)) = &mut request.call else { return self.forward(request, request.cached) };
        if !self.answers(request.proxy, *number) {
            return;
        }
        let replica = &self.replicas[number];
        if exchange.awaits_first_answer() && self.now < request.since + FIRST_ANSWER_PATIENCE {
            replica.reconsider(exchange);
            if exchange.awaits_first_answer() {
                return self.count("steps spent waiting for a first answer");
            }
        }
        let owner = match &exchange.route {
            Route::Pinned(uid, _) | Route::Placed(uid, _) => Some(number_of(uid)),
            Route::BalancedAfter(at) if replica.keeper.now() < *at => return,
            Route::Balanced | Route::BalancedAfter(_) | Route::Refused => None,
        };
        self.forward(request, owner.filter(|_| self.plan.sabotage != Some(Sabotage::IgnorePins)));
    }

    /// Envoy balances a request whose `owner` is not among its endpoints.
    fn forward(&mut self, request: &mut Request, owner: Option<u32>) {
        let is_there =
            |pod: &u32| self.proxies[request.proxy].endpoints.contains_key(pod) && self.pods.contains_key(pod);
        let pod = owner.filter(is_there).or_else(|| self.balance(request.proxy, request.message.id.as_deref()));
        self.check_route(request, owner, pod, request.is_hit);
        let Some(pod) = pod else { return self.finish(request) };
        let delay = self.serve(&mut request.message, pod);
        self.note_use(request, request.is_hit);
        request.enter(Stage::AtPod(self.now + delay), self.now);
    }

    fn respond(&mut self, request: &mut Request) {
        let (message, proxy) = (request.message.clone(), request.proxy);
        let mut grant = None;
        if let Some((number, exchange)) = &mut request.call {
            if self.answers(proxy, *number) {
                grant = self.replicas.get_mut(number).unwrap().learn(&self.plan, exchange, &message);
                self.note_learnt(&message, Some(*number), proxy);
            } else if self.now < request.since + MESSAGE_TIMEOUT {
                return;
            } else {
                self.lose_call(request);
            }
        }
        let has_news = message.minted.is_some() || message.pod != request.cached;
        if request.is_hit && has_news {
            match self.ask(request) {
                Asked::Answers(number) => {
                    grant = Some(self.replicas.get_mut(&number).unwrap().tell(&self.plan, &message));
                    self.note_learnt(&message, Some(number), proxy);
                }
                Asked::NotYet => return,
                Asked::Nobody => {}
            }
        }
        if !request.is_hit || has_news {
            if request.call.is_none() && grant.is_none() {
                self.note_learnt(&message, None, proxy);
            }
            self.update_cache(proxy, &message, request.cached, grant);
        }
        self.deliver(&message);
        if message.kind == Kind::Stream && message.is_accepted {
            let length = Duration::from_secs(self.random.random_range(0..150));
            request.enter(Stage::Streaming(self.now + length), self.now);
        } else {
            self.finish(request);
        }
    }

    fn update_cache(&mut self, index: usize, message: &Message, cached: Option<u32>, granted: Option<Granted>) {
        let (grant, lease) = granted.unzip();
        let (proxy, owner) = (&mut self.proxies[index], message.pod.unwrap());
        let Grant { trust, minted } = match grant {
            _ if !self.plan.has_cache => return,
            Some(grant) => grant,
            None if message.is_accepted => {
                let is_first_use = message.id.as_ref().is_some_and(|id| proxy.missed_ids.insert(id.clone()));
                proxy.missed.extend((is_first_use || message.minted.is_some()).then(|| message.clone()));
                Grant { trust: Some(Duration::ZERO), minted: true }
            }
            None if cached == Some(owner) => return,
            None => Grant::default(),
        };
        if let Some(id) = &message.id {
            proxy.leases.set(id, lease.flatten(), self.now);
        }
        match (&message.id, trust) {
            (Some(id), Some(trust)) => _ = proxy.cache.insert(id.clone(), (owner, self.now + trust)),
            (Some(id), None) => _ = proxy.cache.remove(id),
            (None, _) => {}
        }
        proxy.cache.extend(message.minted.clone().filter(|_| minted).map(|id| (id, (owner, Time(0)))));
        if grant.is_some() && !proxy.missed.is_empty() {
            self.hand_over_missed(index);
        }
    }

    pub(super) fn hand_over_missed(&mut self, index: usize) {
        let Some(number) = self.pick_replica(index, &[]).filter(|number| self.answers(index, *number)) else { return };
        self.proxies[index].missed_ids.clear();
        let missed = std::mem::take(&mut self.proxies[index].missed);
        self.replicas.get_mut(&number).unwrap().note_missed(&self.plan, &missed);
        for message in &missed {
            self.count("missed requests handed over");
            self.note_learnt(message, Some(number), index);
        }
    }

    fn finish(&mut self, request: &mut Request) {
        if let Some((number, exchange)) = request.call.take_if(|(number, _)| self.answers(request.proxy, *number)) {
            self.replicas[&number].finish(exchange);
        }
        self.lose_call(request);
        if request.message.kind == Kind::Stream {
            self.record(Some(request.message.session), "its stream closes".into());
            self.sessions.entry(request.message.session).and_modify(|session| session.has_stream = false);
        }
        request.stage = Stage::Done;
    }

    fn lose_call(&mut self, request: &mut Request) {
        let Some((number, exchange)) = request.call.take() else { return };
        let is_deaf = self.proxies[request.proxy].cut_from.get(&number) == Some(&false);
        let noticed = if is_deaf { self.now + KEEPALIVE } else { self.now };
        self.replicas.entry(number).and_modify(|replica| replica.orphans.push((noticed, exchange)));
    }
}
