//! Follows one request from its headers to its end, and keeps the session table in step.

use std::collections::hash_map::Entry;
use std::time::Duration;

use super::SessionScope;
use crate::drain::exchange::{Exchange, Upstream};
use crate::drain::model::GeneratedCookie;
use crate::drain::output::Change;
use crate::drain::placement::{Route, Target};
use crate::drain::topology::Pod;
use crate::session::body::{BodyReader, Found};
use crate::session::carrier::Carrier;
use crate::session::ending::Ending;
use crate::session::id::{PodUid, SessionId, SessionKey};
use crate::session::message::Headers;
use crate::session::table::{Pin, Standing};
use crate::session::time::Time;
use crate::session::verdict::{Claim, Minted, Used, Verdict, says_end};

/// A gRPC call that fails this soon after its headers rejected its id. A later failure is a stream that broke.
const REJECTION_WINDOW: Duration = Duration::from_secs(5);
/// How long a session outlives the stream that `ended-by` ties it to. A client whose upgrade to a WebSocket failed
/// goes on polling, and one whose connection dropped may resume.
const LINGER: Duration = Duration::from_secs(5);

impl SessionScope<'_> {
    /// Routes a request.
    pub fn request(&mut self, target: &Target, request: Headers, now: Time) -> Exchange {
        *self.serial += 1;
        let claim = Claim::read(&self.endpoints.spec.settings, &request);
        let over_limit = claim.ids.iter().any(|(id, _)| id.is_too_long());
        let (mut ids, mut unknown) = (Vec::new(), Vec::new());
        for (id, used) in claim.ids.into_iter().filter(|(id, _)| !id.is_too_long()) {
            let key = self.key.hash(&id);
            let owner = self.serving_owner(key, now);
            unknown.extend(owner.is_none().then_some(key));
            if owner.is_some() || used.carrier != Some(Carrier::MintedUrl) {
                ids.push((key, Used { known: owner.is_some(), ..used }, owner));
            }
        }
        let chosen = ids.iter().find(|(_, used, _)| used.known).or(ids.first());
        let (key, used) = chosen.map(|(key, used, _)| (*key, used.clone())).unzip();
        let owner = chosen.and_then(|(.., owner)| *owner);
        // A login's cookie is in use too while it accompanies the polls of a socket on the same pod.
        let in_use: Vec<SessionKey> = ids
            .iter()
            .filter(|(_, _, pod)| pod.zip(owner).is_some_and(|(pod, owner)| pod.spec().uid == owner.spec().uid))
            .filter(|(id, how, _)| Some(*id) == key || used.as_ref().is_some_and(|used| used.scheme != how.scheme))
            .map(|(id, ..)| *id)
            .collect();

        let route = match owner.and_then(|pod| Some((pod, self.endpoints.owner_address(pod, target)?))) {
            Some((pod, address)) => Route::Pinned(pod.spec().uid.clone(), address),
            None => self.endpoints.place(target, key, *self.serial, now),
        };
        let mut exchange = Exchange {
            route,
            body: None,
            followed: self.has_room_for_stream(),
            unknown,
            service: target.service.clone(),
            request,
            serial: (now, *self.serial),
            key,
            used,
            owner: owner.map(|pod| pod.spec().uid.clone()),
            pod: None,
            opened: Vec::new(),
            trusted: Duration::ZERO,
            pinned_at: None,
            reached_session: false,
            tied: None,
        };
        self.totals.over_limit +=
            u64::from(over_limit || (!exchange.followed && key.is_some() && exchange.owner.is_none()));
        self.totals.unfollowed += u64::from(!exchange.followed);
        self.state.streams += usize::from(exchange.followed);
        self.traffic.requests += 1;
        self.traffic.with_id += u64::from(key.is_some());
        self.take_route(&mut exchange);
        for key in in_use {
            self.confirm(key, now);
            self.keep_open(&mut exchange, key, now);
        }
        exchange
    }

    pub(super) fn set_route(&mut self, exchange: &mut Exchange, route: Route) {
        *self.totals.of_route(&exchange.route) -= 1;
        exchange.route = route;
        self.take_route(exchange);
    }

    fn take_route(&mut self, exchange: &mut Exchange) {
        *self.totals.of_route(&exchange.route) += 1;
        match exchange.route.clone() {
            Route::Pinned(uid, _) | Route::Placed(uid, _) => {
                self.state.unanswered.remove(&exchange.serial);
                self.move_in_flight(exchange, Some(uid));
            }
            Route::Balanced | Route::BalancedAfter(_) => drop(self.state.unanswered.insert(exchange.serial)),
            Route::Refused => {}
        }
    }

    /// Routes the request again if one of its ids has been pinned since.
    pub fn reconsider(&mut self, target: &Target, exchange: &mut Exchange, now: Time) {
        if exchange.unknown.iter().any(|key| self.serving_owner(*key, now).is_some()) {
            *self.totals.of_route(&exchange.route) -= 1;
            self.finish(exchange, now);
            *exchange = self.request(target, exchange.request.clone(), now);
        }
    }

    /// Learns from the response headers. Returns a `Set-Cookie` to send in place of any of that name, if Envoy
    /// owed the client one or made one that another client has.
    pub fn response(
        &mut self,
        exchange: &mut Exchange,
        upstream: Upstream,
        response: &Headers,
        now: Time,
    ) -> Option<String> {
        self.state.unanswered.remove(&exchange.serial);
        let uid = upstream.pod.and_then(|address| self.endpoints.pod_at(address)).map(|pod| pod.spec().uid.clone());
        let (settings, used) = (&self.endpoints.spec.settings, exchange.used.as_ref());
        let verdict = Verdict::read(settings, &exchange.request, used, response, now);
        let may_mint = uid.is_some() && !verdict.ended;
        exchange.body = may_mint.then(|| BodyReader::expecting(settings, &exchange.request, used, response)).flatten();
        let generated = self.endpoints.spec.generated_cookie.clone();
        self.move_in_flight(exchange, uid.clone());
        self.totals.landed_elsewhere +=
            u64::from(exchange.owner.is_some() && upstream.pod.is_some() && exchange.owner != uid);
        let uid = uid?;

        // What another pod than the owner says of a session moves nothing: it does not have the session.
        exchange.reached_session = exchange.owner.as_ref().is_none_or(|owner| *owner == uid);
        let (mut replaced, mut collided) = (false, false);
        for Minted { id, carrier, replaces } in &verdict.minted {
            let key = self.key.hash(id);
            if Some(key) == exchange.key || (verdict.ended && exchange.key.is_none()) {
                continue;
            }
            let offered =
                matches!((carrier, &generated), (Some(Carrier::Cookie(name)), Some(cookie)) if *name == cookie.name);
            // Envoy makes its cookie from the connection's addresses, and a caller's port is soon used again.
            if offered && exchange.key.is_none() && id.could_be_envoys() && self.table.pin(key).is_some() {
                collided = true;
                continue;
            }
            self.mint(exchange, id, &uid, if offered { Standing::Offered } else { Standing::Live }, now);
            replaced |= replaces;
        }

        match exchange.key.filter(|_| exchange.reached_session) {
            Some(key) if verdict.ended => drop(self.end_session(key)),
            Some(key) if replaced => self.set_standing(key, Standing::Replaced, now),
            Some(key) if exchange.owner.is_none() && verdict.accepted && !exchange.ends() => {
                exchange.pinned_at = self.pin(exchange, key, &uid, Standing::Live, now).then_some(now);
            }
            _ => {}
        }

        let tied = exchange.used.as_ref().is_some_and(|used| used.scheme.ended_by.contains(&Ending::StreamClose));
        exchange.tied = exchange.key.filter(|_| tied && verdict.opens_stream && exchange.reached_session);

        // Envoy makes its cookie while balancing, which a request that we placed has skipped.
        let placed = matches!(exchange.route, Route::Placed(..)) && exchange.key.is_none() && verdict.minted.is_empty();
        let cookie = generated.filter(|_| placed || collided)?;
        let value = self.key.hash(&SessionId::new(&format!("{:?}", exchange.serial))?).to_string();
        self.mint(exchange, &SessionId::new(&value)?, &uid, Standing::Offered, now);
        Some(set_cookie(&cookie, &value))
    }

    /// Pins an id that the exchange's [`BodyReader`] found.
    pub fn minted_in_body(&mut self, exchange: &mut Exchange, minted: &Found, now: Time) {
        let key = self.key.hash(&minted.id);
        let Some(uid) = exchange.pod.clone().filter(|_| Some(key) != exchange.key) else { return };
        self.mint(exchange, &minted.id, &uid, Standing::Live, now);
        if let Some(old) = exchange.key.filter(|_| minted.replaces && exchange.reached_session) {
            self.set_standing(old, Standing::Replaced, now);
        }
        if minted.ends_with_stream {
            exchange.tied = Some(key);
        }
    }

    /// A gRPC call's outcome is in its trailers.
    pub fn trailers(&mut self, exchange: &Exchange, trailers: &Headers, now: Time) {
        let Some(key) = exchange.key.filter(|_| exchange.reached_session) else { return };
        let ends = match trailers.grpc_ok() {
            Some(true) => exchange.ends(),
            Some(false) => exchange.pinned_at.is_some_and(|at| now < at + REJECTION_WINDOW && self.used_once(key, at)),
            None => false,
        };
        if ends || says_end(trailers) {
            self.end_session(key);
        }
    }

    /// The request is over, however it ended.
    pub fn finish(&mut self, exchange: &mut Exchange, now: Time) {
        self.move_in_flight(exchange, None);
        self.state.unanswered.remove(&exchange.serial);
        self.state.streams = self.state.streams.saturating_sub(std::mem::take(&mut exchange.followed).into());
        exchange.opened.iter().for_each(|key| self.table.close(*key));
        for key in exchange.opened.drain(..) {
            self.touch(key, now + exchange.trusted);
        }
        if let Some(key) = exchange.tied.take() {
            self.expire_soon(exchange, key, now);
        }
    }

    /// Ages the session so that it is idle after [`LINGER`]. Any use before then restores it.
    fn expire_soon(&mut self, exchange: &Exchange, key: SessionKey, now: Time) {
        let Some(pin) = self.table.pin(key).filter(|pin| pin.standing == Standing::Live) else { return };
        // A proxy that gives up on us hangs up just as it does at the end of a stream.
        let unseen_until = self.endpoints.pod(&pin.owner).and_then(|pod| pod.record.unseen_until);
        let in_doubt = unseen_until.is_some_and(|gap| gap > exchange.serial.0 && now < gap + LINGER);
        if self.table.open_streams(key) == 0 && !in_doubt {
            let last_used = now - self.endpoints.spec.settings.idle_timeout().saturating_sub(LINGER);
            self.write(key, Pin { last_used, ..pin.clone() });
        }
    }

    fn used_once(&self, key: SessionKey, pinned_at: Time) -> bool {
        self.table.open_streams(key) == 1 && self.table.pin(key).is_some_and(|pin| pin.last_used == pinned_at)
    }

    fn mint(&mut self, exchange: &mut Exchange, id: &SessionId, uid: &PodUid, standing: Standing, now: Time) {
        if id.is_too_long() {
            self.totals.over_limit += 1;
        } else {
            self.pin(exchange, self.key.hash(id), uid, standing, now);
        }
    }

    /// Pins `key` to `uid` unless it has an owner that can serve: the first writer wins. Returns whether it did.
    fn pin(&mut self, exchange: &mut Exchange, key: SessionKey, uid: &PodUid, standing: Standing, now: Time) -> bool {
        let known = self.table.pin(key);
        let taken =
            known.is_some_and(|pin| pin.standing != Standing::Replaced) && self.serving_owner(key, now).is_some();
        let released = self.endpoints.pod(uid).is_none_or(Pod::is_released);
        let full = known.is_none() && !self.has_room_for_session();
        self.totals.over_limit += u64::from(full);
        let made = !taken && !released && !full;
        if made {
            self.totals.sessions_started += 1;
            self.write(key, Pin { owner: uid.clone(), standing, started: now, last_used: now });
        }
        if made || taken {
            self.table.open(key);
            exchange.opened.push(key);
        }
        made
    }

    fn keep_open(&mut self, exchange: &mut Exchange, key: SessionKey, now: Time) {
        self.touch(key, now);
        self.table.open(key);
        exchange.opened.push(key);
    }

    /// A client that returns an offered cookie has a session.
    fn confirm(&mut self, key: SessionKey, now: Time) {
        if self.table.pin(key).is_some_and(|pin| pin.standing == Standing::Offered) {
            self.set_standing(key, Standing::Live, now);
        }
    }

    fn set_standing(&mut self, key: SessionKey, standing: Standing, now: Time) {
        let pin = self.table.pin(key);
        if let Some(pin) = pin.filter(|pin| pin.standing != standing) {
            self.write(key, Pin { standing, last_used: now, ..pin.clone() });
        }
    }

    fn write(&mut self, key: SessionKey, pin: Pin) {
        let over = self.table.pin(key).map(|old| old.owner.clone());
        self.table.put(key, pin.clone());
        self.changes.push(Change::Pin { service: self.name().clone(), key, pin, over });
    }

    fn move_in_flight(&mut self, exchange: &mut Exchange, to: Option<PodUid>) {
        if let Some(Entry::Occupied(mut count)) = exchange.pod.take().map(|uid| self.state.in_flight.entry(uid)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if let Some(uid) = &to {
            *self.state.in_flight.entry(uid.clone()).or_default() += 1;
        }
        exchange.pod = to;
    }
}

/// The field as Envoy would have written it.
fn set_cookie(cookie: &GeneratedCookie, value: &str) -> String {
    let mut field = format!("{}=\"{value}\"", cookie.name);
    if cookie.ttl_seconds > 0 {
        field += &format!("; Max-Age={}", cookie.ttl_seconds);
    }
    if !cookie.path.is_empty() {
        field += &format!("; Path={}", cookie.path);
    }
    for (name, value) in &cookie.attributes {
        field += &if value.is_empty() { format!("; {name}") } else { format!("; {name}={value}") };
    }
    field + "; HttpOnly"
}
