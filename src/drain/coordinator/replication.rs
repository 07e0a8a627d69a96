//! The steps that load a store, take in what other replicas did, and tell them what this one has.

use super::Coordinator;
use crate::drain::drains::{self, lifecycle};
use crate::drain::model::Name;
use crate::drain::output::Change;
use crate::drain::replica::{PeerPodLoad, Presence};
use crate::drain::state::Phase;
use crate::drain::topology::Pod;
use crate::session::id::{HashKey, PodUid, SessionKey};
use crate::session::table::Pin;
use crate::session::time::Time;

impl Coordinator {
    pub fn replicas(&self) -> usize {
        1 + self.peers.count()
    }

    pub fn is_cut_off(&self) -> bool {
        self.policy.shared && !self.peers.is_linked()
    }

    pub fn load(&mut self, change: Change, now: Time) {
        match change {
            Change::Service(name, Some(record)) => {
                self.topology.load_service(record.spec, record.retired);
                self.scopes.add(&name);
                // A store does not keep uses.
                self.in_scopes(&[name], |scope| scope.touch_all(now));
            }
            Change::Pod(uid, Some(record)) => {
                self.drains.track(&uid, Some(&record));
                self.topology.load_pod(*record, now - self.policy.settle);
            }
            Change::Pin { service: name, key, pin, .. } => match self.scope(&name) {
                Some(mut scope) => scope.load_pin(key, pin),
                None => self.output.changes.push(Change::Unpin(name, key, pin.owner)),
            },
            Change::Replica(id, Some(presence)) => self.peers.load_heartbeat(id, presence, now),
            _ => {}
        }
    }

    pub fn absorb(&mut self, change: Change, now: Time) {
        match change {
            Change::Pin { service: ref name, .. } | Change::Unpin(ref name, ..)
                if self.topology.service(name).is_none() =>
            {
                self.peers.keep_pin(name.clone(), change, now);
            }
            Change::Pin { service, key, pin, .. } => {
                _ = self.scope(&service).map(|mut scope| scope.absorb_pin(key, pin, now))
            }
            Change::Unpin(name, key, owner) => _ = self.scope(&name).map(|mut scope| scope.absorb_unpin(key, &owner)),
            Change::Uses(name, uses) => _ = self.scope(&name).map(|mut scope| scope.absorb_uses(uses)),
            Change::Pod(uid, Some(record)) => {
                self.peers.keep_pod(*record, now);
                self.merge_peer_record(&uid, now);
            }
            Change::Replica(id, presence) => self.peers.note_heartbeat(id, presence, now),
            Change::Service(..) | Change::Pod(_, None) => {}
        }
    }

    /// Merges what another replica last recorded of the pod. It can be done twice, and in any order.
    pub(super) fn merge_peer_record(&mut self, uid: &PodUid, now: Time) {
        let Some(ours) = self.topology.lend_record(uid) else { return };
        let Some((arrived, theirs)) = self.peers.take_pod(uid) else { return };
        let order = lifecycle::merge_order(ours, &theirs);
        self.carry_out(uid, order, now);
        if let Some(until) = theirs.unseen_until {
            self.mark_untracked_sessions(uid, until);
        }
        let Some(ours) = self.topology.lend_record(uid) else { return };
        if lifecycle::is_ahead(ours, &theirs) {
            return self.peers.keep_pod(theirs, arrived);
        }
        let release = lifecycle::merge_drain(ours, &theirs);
        self.carry_out(uid, release, now);
    }

    pub fn presence(&self, now: Time) -> Presence {
        let load = |pod: &Pod| {
            let (uid, drain) = (&pod.spec().uid, pod.drain().filter(|drain| drain.phase() != Phase::Exited)?);
            let evidence = self.evidence(pod, drain, now);
            let load = PeerPodLoad {
                in_flight: evidence.followed,
                load: evidence.load,
                unanswered: evidence.unanswered(),
                settled: now >= evidence.settled_at,
                proxies: self.drains.proxies(uid).collect(),
            };
            Some((uid.clone(), load))
        };
        Presence { at: now, views: self.leaving().filter_map(load).collect() }
    }

    pub fn synced(&mut self, now: Time) {
        for (id, presence) in self.peers.note_synced(now) {
            self.note_gap(presence.at, now);
            let busy = presence.views.iter().filter(|(_, load)| load.in_flight + load.load + load.unanswered > 0);
            busy.for_each(|(uid, _)| self.lose_streams(uid, now));
            self.output.changes.push(Change::Replica(id, None));
        }
    }

    pub fn cut_off(&mut self, now: Time) {
        if self.peers.note_cut_off() {
            self.touch_all(now);
        }
    }

    pub fn touch_all(&mut self, now: Time) {
        self.each_scope(|scope| scope.touch_all(now));
    }

    pub fn note_gap(&mut self, since: Time, now: Time) {
        self.touch_all(now);
        let exposed = self.pods_where(|pod| drains::is_exposed_to_gap(&pod.record, since, self.policy.settle));
        exposed.iter().for_each(|uid| self.mark_untracked_sessions(uid, now));
    }

    pub fn leave(&mut self, id: &str, now: Time) {
        self.each_scope(|scope| scope.share_uses(now, true));
        self.pods_where(|pod| self.followed_on(pod) > 0).iter().for_each(|uid| self.lose_streams(uid, now));
        // Any pod of such a service may yet answer with a new session.
        let unanswered = |name: &Name| self.scopes.unanswered_before(name, Time(u64::MAX)) > 0;
        let exposed = self.pods_where(|pod| pod.spec().services.keys().any(unanswered));
        exposed.iter().for_each(|uid| self.mark_untracked_sessions(uid, now));
        let last = (self.peers.count() == 0).then(|| self.presence(now));
        self.output.changes.push(Change::Replica(id.into(), last));
    }

    pub fn rekey(&mut self, key: HashKey, now: Time) {
        self.scopes.set_key(key);
        self.each_scope(|scope| scope.clear());
        self.note_gap(Time(0), now);
    }

    pub fn records_of(&self, name: &Name) -> Vec<Change> {
        let Some(service) = self.topology.service(name) else { return Vec::new() };
        let pod = |pod: &Pod| Change::Pod(pod.spec().uid.clone(), Some(Box::new(pod.record.clone())));
        let pin =
            |(key, pin): (SessionKey, &Pin)| Change::Pin { service: name.clone(), key, pin: pin.clone(), over: None };
        let own = Change::Service(name.clone(), Some(service.record()));
        [own].into_iter().chain(self.topology.members(service).map(pod)).chain(service.table.all().map(pin)).collect()
    }

    /// Streams on the pod are no longer followed, which matters unless its sidecar shows them to its hook.
    fn lose_streams(&mut self, uid: &PodUid, now: Time) {
        if !self.topology.pod(uid).is_some_and(|pod| drains::hook_sees_streams(&pod.record)) {
            self.mark_untracked_sessions(uid, now);
        }
    }

    fn pods_where(&self, test: impl Fn(&Pod) -> bool) -> Vec<PodUid> {
        self.topology.pods().filter(|pod| test(pod)).map(|pod| pod.spec().uid.clone()).collect()
    }
}
