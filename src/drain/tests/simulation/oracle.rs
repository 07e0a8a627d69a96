//! The two invariants: no request of a live session leaves its pod, and no pod with a live session is released before
//! its deadline.

use std::time::Duration;

use super::Sim;
use super::clients::Message;
use super::excuses::{Excuse, Sign};
use super::plan::{IDLE, MAX_DRAIN};
use super::pods::uid;
use super::requests::Request;
use crate::drain::state::Reason;
use crate::session::time::Time;

/// A session counts as live for this much less than `idle-timeout`: replicas correct no smaller skew.
const MARGIN: Duration = Duration::from_secs(3);
/// How long a proxy may go on using a replica that has just been cut off, or avoiding one that is back.
const HEALTH_LAG: Duration = Duration::from_secs(1);

fn is_live(last_used: Time, now: Time) -> bool {
    now + MARGIN < last_used + IDLE
}

impl Sim {
    /// The request goes to `pod`. `owner` is the one that the proxy was told, or remembered.
    pub(super) fn check_route(&mut self, request: &Request, owner: Option<u32>, pod: Option<u32>, is_hit: bool) {
        let (message, router) = (&request.message, request.call.as_ref().map(|(replica, _)| *replica));
        let (number, proxy) = (message.session, request.proxy);
        let Message { kind, id, .. } = message;
        let line = format!("{kind:?} {id:?} by proxy {proxy}, replica {router:?}, hit {is_hit}: {owner:?} -> {pod:?}");
        self.record(Some(number), line);
        if router.is_none() && !is_hit {
            self.signs.note(Sign::ProxyFailure, self.now);
        }
        let Some(session) = self.sessions.get_mut(&number) else { return };
        let Some(home) = session.pod else { return session.first_router = router };
        if pod == Some(home) {
            return self.count(if self.pods[&home].deleted.is_some() {
                "requests to a draining pod"
            } else {
                "other requests"
            });
        }
        match self.excuse_for_route(request, home, owner, router) {
            Some(excuse) => self.excuse(number, excuse, "left its pod"),
            None => self.fail(Some(number), format!("a request of session {number} left pod {home} for {pod:?}")),
        }
        self.sessions.remove(&number);
    }

    /// The request has reached its session's pod.
    pub(super) fn note_use(&mut self, request: &Request, is_hit: bool) {
        let router = request.call.as_ref().map(|(replica, _)| *replica);
        let is_observable = is_hit || self.is_observable(request.proxy, router);
        let is_shared = router.is_some_and(|number| self.replicas[&number].is_in_step(self.now));
        let Some(session) = self.sessions.get_mut(&request.message.session) else { return };
        session.is_returned |= is_shared && session.is_established;
        if is_observable {
            session.last_observable_use = self.now;
        } else {
            session.hidden_by = Excuse::UsedInPartition;
        }
    }

    /// `replica` has seen the response. `None` if the proxy could show it to none.
    pub(super) fn note_learnt(&mut self, message: &Message, replica: Option<u32>, proxy: usize) {
        self.record(Some(message.session), format!("answer with {:?} seen by replica {replica:?}", message.minted));
        let is_observable = self.is_observable(proxy, replica);
        let knows_pod = replica.zip(message.pod).is_some_and(|(replica, pod)| self.should_know_pod(replica, pod));
        let Some(session) = self.sessions.get_mut(&message.session) else { return };
        let is_new = message.minted.is_some() || !session.is_established;
        let id = message.minted.clone().or(message.id.clone()).unwrap_or_default();
        if !session.is_established && !is_observable {
            session.last_observable_use = Time(0);
        }
        let Some(replica) = replica.map(|number| &self.replicas[&number]) else {
            session.unreported.extend(is_new.then_some(id));
            return self.signs.note(Sign::ProxyFailure, self.now);
        };
        let is_new = is_new || session.unreported.contains(&id);
        // An id that replaces an unknown one begins a new session in the table.
        let carried = message.id.as_ref().filter(|_| message.minted.is_some());
        if carried.is_some_and(|id| !replica.was_told_of_id(id)) {
            (session.is_returned, session.last_split) = (false, self.now);
        }
        session.unreported.retain(|unreported| *unreported != id || !replica.was_told_of_id(&id));
        let (has_refused, has_evicted) = replica.was_full;
        if is_new && !knows_pod {
            session.lost_by.get_or_insert(Excuse::PodUnknown);
        } else if has_refused {
            session.lost_by.get_or_insert(Excuse::TableFull);
        }
        // A session that no request has come back to may have made room for this one.
        for session in self.sessions.values_mut().filter(|session| has_evicted && !session.is_returned) {
            session.lost_by.get_or_insert(Excuse::TableFull);
        }
    }

    pub(super) fn check_releases(&mut self) {
        let now = self.now;
        self.sessions.retain(|_, session| is_live(session.last_used, now));
        for session in self.sessions.values_mut().filter(|session| session.is_established) {
            if !is_live(session.last_observable_use, now) {
                session.lost_by.get_or_insert(session.hidden_by);
            }
        }
        for number in self.pods.keys().copied().collect::<Vec<_>>() {
            let release = self.running_replicas().find_map(|(by, replica)| {
                Some((by, replica.keeper.read(|fleet, _| fleet.pod(&uid(number))?.drain()?.release)?.reason))
            });
            if let Some((by, reason)) = release {
                self.check_release(number, by, reason);
                self.count(format!("released: {reason:?}"));
                self.remove_pod(number, &format!("replica {by} released it for {reason:?}"));
            } else if self.pods[&number].deleted.is_some_and(|at| now > at + 2 * MAX_DRAIN) {
                self.check_overdue(number);
            }
        }
    }

    fn check_release(&mut self, pod: u32, by: u32, reason: Reason) {
        let Some(deleted) = self.pods[&pod].deleted else {
            return self.fail(None, format!("pod {pod} was not draining"));
        };
        // A replica can only go by its own clock.
        if self.now + 2 * self.plan.skew >= deleted + MAX_DRAIN && reason == Reason::Deadline {
            return;
        }
        let live = self.sessions.iter().filter(|(_, session)| session.pod == Some(pod));
        for (number, excuse) in live.map(|(number, _)| (*number, self.excuse_for_release(*number))).collect::<Vec<_>>()
        {
            match excuse {
                Some(excuse) => self.excuse(number, excuse, "lost its pod"),
                None => self.fail(Some(number), format!("pod {pod} was released early by {by}, with session {number}")),
            }
        }
    }

    /// Only a pod that has left the file can be forgotten, with the store and every replica that had it.
    fn check_overdue(&mut self, pod: u32) {
        let knows = |replica: &super::Replica| replica.keeper.read(|fleet, _| fleet.pod(&uid(pod)).is_some());
        if self.replicas.values().all(|replica| !knows(replica)) {
            self.remove_pod(pod, "no replica knows it");
        } else if self.now > self.pods[&pod].deleted.unwrap() + 4 * MAX_DRAIN {
            self.fail(None, format!("pod {pod} outlived its deadline"));
        }
    }

    fn excuse_for_release(&self, number: u32) -> Option<Excuse> {
        let session = &self.sessions[&number];
        let is_hidden = !is_live(session.last_observable_use, self.now);
        is_hidden.then(|| session.lost_by.unwrap_or(session.hidden_by))
    }

    fn excuse_for_route(
        &self,
        request: &Request,
        home: u32,
        owner: Option<u32>,
        router: Option<u32>,
    ) -> Option<Excuse> {
        let (session, id) = (&self.sessions[&request.message.session], request.message.id.as_ref()?);
        if owner == Some(home) {
            return self.may_lack_endpoint(request.proxy, home).then_some(Excuse::PodUnknown);
        }
        let Some(replica) = router.map(|number| &self.replicas[&number]) else {
            return if owner.is_none() { Some(Excuse::NoAnswerAndNoCache) } else { session.lost_by };
        };
        if session.lost_by.is_some() {
            session.lost_by
        } else if !session.is_established {
            let had_old_endpoints = self.proxies[request.proxy].last_stale + HEALTH_LAG >= session.began;
            (router != session.first_router
                || !replica.is_in_step(self.now)
                || had_old_endpoints
                || replica.has_lagging_watch)
                .then_some(Excuse::FirstRequestsRaced)
        } else if session.unreported.contains(id) {
            Some(Excuse::IdNeverReported)
        } else if !request.was_id_known && (!replica.is_in_step(self.now) || !self.should_be_shared(id)) {
            Some(Excuse::IdNotShared)
        } else {
            (!self.should_know_pod(router?, home)).then_some(Excuse::PodUnknown)
        }
    }

    /// A use is hidden only if its proxy is cut off from some replica, and no replica that follows the log has seen it.
    fn is_observable(&self, proxy: usize, replica: Option<u32>) -> bool {
        self.now > self.proxies[proxy].last_cut + HEALTH_LAG
            || replica.is_some_and(|number| self.replicas[&number].is_in_step(self.now))
    }
}
