//! The steps that load a store, take in what other replicas did, and tell them what this one has.

use super::{BUDGET, Coordinator};
use crate::drain::drains::lifecycle;
use crate::drain::faults::FaultKind;
use crate::drain::model::Name;
use crate::drain::output::Change;
use crate::drain::peers::Dead;
use crate::drain::record::{HeartbeatDetail, Record, Removal, RemovalCause};
use crate::drain::replica::{Heartbeat, PeerPodLoad};
use crate::drain::state::{Cause, Drain, Phase};
use crate::drain::topology::Pod;
use crate::session::id::{HashKey, PodUid, SessionKey};
use crate::session::table::IdRecord;
use crate::session::time::Time;
use crate::timing::HEARTBEAT_TTL;

impl Coordinator {
    pub fn replicas(&self) -> usize {
        1 + self.peers.count()
    }

    pub fn peers_refills(&self) -> Vec<(String, Time)> {
        self.peers.refills()
    }

    pub fn is_any_replica_holding(&self) -> bool {
        self.pods_being_held().next().is_some() || self.peers.is_any_holding()
    }

    pub fn is_cut_off(&self) -> bool {
        self.policy.shared && !self.peers.is_linked()
    }

    /// Whether the table may lack sessions that the other replicas have made.
    pub fn is_behind(&self, now: Time) -> bool {
        self.falls_behind_at().is_some_and(|at| now >= at)
    }

    /// When this replica is behind, unless it reads the store again. `None` if it has no peers.
    pub(super) fn falls_behind_at(&self) -> Option<Time> {
        if self.is_cut_off() {
            Some(Time(0))
        } else {
            self.policy.shared.then(|| self.peers.synced_at() + HEARTBEAT_TTL)
        }
    }

    pub fn id_collisions(&self, service: &Name) -> u64 {
        self.scopes.id_collisions_in(service) + self.peers.id_collisions(service)
    }

    pub fn load(&mut self, record: Record, now: Time) {
        if let Some(name) = record.table().cloned() {
            if let Some(mut scope) = self.scope(&name) {
                return scope.load(record);
            }
            self.next_sweep = now;
            return self.peers.keep_early(name, record, now);
        }
        match record {
            Record::Change(Change::Service(name, Some(record))) => {
                self.topology.load_service(record.spec, record.retired);
                self.scopes.add(&name);
                // A store does not keep uses.
                self.in_scopes(&[name], |scope| scope.touch_all(now));
            }
            Record::Change(Change::Pod(uid, Some(record))) => {
                self.drains.track(&uid, Some(&record));
                self.topology.load_pod(*record, now - self.policy.settle);
                self.post_pod(&uid, now);
            }
            Record::Change(Change::Replica(id, Some(presence))) => self.peers.load_heartbeat(id, presence, false, now),
            Record::Heartbeat(id, presence, detail) => {
                self.peers.load_heartbeat(id, presence, detail.has_unstored_sessions, now);
            }
            _ => {}
        }
    }

    pub fn absorb(&mut self, record: Record, now: Time) {
        // A pod that was only removed from its services may have been listed again by now.
        let is_gone = |pod: &Pod| pod.is_released() && !pod.may_be_listed_again();
        if matches!(&record, Record::Id(_, id) if self.topology.pod(&id.pin.owner).is_some_and(is_gone)) {
            return;
        }
        if let Some(name) = record.table().cloned() {
            // Records of one id must not overtake each other.
            let is_next = !self.peers.has_early(&name);
            if let Some(mut scope) = self.scope(&name).filter(|_| is_next) {
                return scope.absorb(record, now);
            }
            return self.peers.keep_early(name, record, now);
        }
        match record {
            Record::Change(Change::Uses(name, uses)) => _ = self.scope(&name).map(|mut scope| scope.absorb_uses(uses)),
            Record::Change(Change::Pod(uid, record)) => {
                self.output.services.extend(self.topology.note_peers_pod(&uid, record.as_deref(), now));
                record.into_iter().for_each(|record| self.peers.keep_pod(*record, now));
                self.merge_peer_record(&uid, now);
            }
            Record::Change(Change::Replica(id, None)) => self.peers.note_farewell(&id, now),
            Record::Change(Change::Replica(id, Some(presence))) => {
                _ = self.peers.note_heartbeat(id, presence, None, now)
            }
            Record::Heartbeat(id, presence, detail) => {
                // Sessions may have been used unseen in that replica's gap.
                if let Some(gap) = self.peers.note_heartbeat(id, presence, Some(detail), now) {
                    self.touch_all(gap);
                }
            }
            _ => {}
        }
    }

    /// As `absorb`, for what a store holds that may have been restored from a snapshot.
    pub fn absorb_stored(&mut self, record: Record, now: Time) {
        if let Record::Id(name, id) = &record
            && self.topology.pod(&id.pin.owner).is_some_and(Pod::is_released)
        {
            return self.output.records.push(Record::Removal(name.clone(), Removal::of(id, RemovalCause::PodGone)));
        }
        let name = record.table().cloned();
        if let Some(mut scope) = name.and_then(|name| self.scope(&name)) {
            return scope.absorb_stored(record, now);
        }
        match record {
            // The record may be of a pod that is long gone. The other replicas will say so again if it is not.
            Record::Change(Change::Pod(uid, _)) if self.topology.pod(&uid).is_none() => {}
            record if record.replica().is_some() => self.load(record, now),
            record => self.absorb(record, now),
        }
    }

    /// Takes in a batch of the records that came before their service did. Returns how many.
    pub(super) fn absorb_early_records(&mut self, now: Time) -> usize {
        let records = self.peers.take_early(|name| self.topology.service(name).is_some(), BUDGET);
        let count = records.len();
        if let Some(mut scope) = records.first().and_then(Record::table).cloned().and_then(|name| self.scope(&name)) {
            scope.touch_all(now);
            records.into_iter().for_each(|record| scope.absorb(record, now));
        }
        count
    }

    /// Forgets records whose service never came. They leave the store too, unless another replica may know the service.
    pub(super) fn discard_abandoned_records(&mut self, now: Time) {
        let is_alone = self.peers.count() == 0 && !self.is_cut_off();
        for record in self.peers.take_abandoned(now, BUDGET).into_iter().filter(|_| is_alone) {
            let (name, record) = match record {
                Record::Id(name, record) => (name, record),
                Record::Change(Change::Pin { service, key, pin, .. }) => (service, IdRecord::of_pin(key, pin)),
                _ => continue,
            };
            self.output.records.push(Record::Removal(name, Removal::of(&record, RemovalCause::PodGone)));
        }
    }

    /// Merges what another replica last recorded of the pod. It can be done twice, and in any order.
    pub(super) fn merge_peer_record(&mut self, uid: &PodUid, now: Time) {
        let Some(ours) = self.topology.lend_record(uid) else { return };
        let Some((arrived, theirs)) = self.peers.take_pod(uid) else { return };
        let order = lifecycle::merge_order(ours, &theirs);
        self.carry_out(uid, order, now);
        if theirs.drain.as_ref().is_none_or(|drain| drain.release.is_none()) {
            self.merge_untracked_sessions(uid, theirs.unseen_until);
        }
        let Some(ours) = self.topology.lend_record(uid) else { return };
        if lifecycle::is_ahead(ours, &theirs) {
            return self.peers.keep_pod(theirs, arrived);
        }
        let release = lifecycle::merge_drain(ours, &theirs);
        self.carry_out(uid, release, now);
    }

    pub fn heartbeat(&self, now: Time) -> (Heartbeat, HeartbeatDetail) {
        let mut presence = Heartbeat { at: now, ..Heartbeat::default() };
        let mut detail = HeartbeatDetail {
            first_requests: self.scopes.contested_first_requests(&self.topology, self.policy.settle),
            id_collisions: self.scopes.id_collisions(),
            is_holding: self.pods_being_held().next().is_some(),
            has_unstored_sessions: self.peers.is_republishing
                || self.faults.at(now).any(|fault| fault.kind == FaultKind::StoreFull),
            last_gap: self.scopes.last_gap(),
            last_refill: self.peers.last_refill,
            ..HeartbeatDetail::default()
        };
        for pod in self.leaving() {
            // A replica that hears of a removal only after our release cannot tell that it is the same one, and asks anew.
            let matters = |drain: &&Drain| pod.phase() != Some(Phase::Exited) || drain.cause == Cause::Removed;
            let Some(drain) = self.drain_of(pod).filter(matters) else { continue };
            let (uid, evidence) = (&pod.spec().uid, self.evidence(pod, drain, now));
            let load = PeerPodLoad {
                in_flight: evidence.followed,
                load: evidence.load,
                unanswered: evidence.unanswered(),
                settled: now >= evidence.settled_at,
                proxies: self.drains.proxies(uid).collect(),
            };
            let loads = if pod.drain().is_some() { &mut presence.views } else { &mut detail.departures };
            loads.insert(uid.clone(), load);
            detail.sessions.insert(uid.clone(), evidence.sessions());
        }
        (presence, detail)
    }

    pub fn synced(&mut self, now: Time) {
        // The others kept no use for us while we were away.
        if self.is_cut_off() {
            self.touch_all(now);
        }
        for Dead { id, presence, known_until } in self.peers.note_synced(now) {
            self.note_fault(FaultKind::ReplicaSilent, now);
            self.note_gap(known_until, now);
            let busy = presence.views.iter().filter(|(_, load)| load.in_flight + load.load + load.unanswered > 0);
            busy.for_each(|(uid, _)| self.lose_streams(uid, now));
            self.output.records.push(Change::Replica(id, None).into());
        }
    }

    /// While this replica is behind, proxies like it no better than one that is cut off, which tells nobody what it does.
    pub fn note_if_behind(&mut self, now: Time) {
        if self.peers.is_any_missing() && self.is_behind(now) && now > self.scopes.last_gap() {
            self.note_gap(self.peers.synced_at(), now.rounded_up_to_second());
        }
    }

    pub fn note_refill(&mut self, now: Time) {
        self.peers.last_refill = now;
        self.note_fault(FaultKind::StoreLostWrites, now);
    }

    pub fn set_republishing(&mut self, is_republishing: bool) {
        self.peers.is_republishing = is_republishing;
    }

    pub fn take_request_for_pods(&mut self) -> bool {
        std::mem::take(&mut self.peers.owes_pods)
    }

    pub fn cut_off(&mut self) {
        self.peers.note_cut_off();
    }

    /// Shares a batch of the uses and streams that only this replica knows of. Returns whether more are left.
    pub fn prepare_to_leave(&mut self, now: Time) -> bool {
        self.lease_board.refuse_renewals();
        if self.record_renewals(now) {
            return true;
        }
        let mut budget = BUDGET;
        self.each_scope(|scope| {
            scope.mark_all_young_streams(now, &mut budget);
            scope.share_last_round(now, &mut budget);
        });
        budget == 0
    }

    pub fn leave(&mut self, id: &str, now: Time) {
        while self.prepare_to_leave(now) {}
        self.repeat_gaps();
        self.each_scope(|scope| {
            scope.share_uses_since_last_round(now);
            scope.give_up_marks();
        });
        let is_busy = |pod: &Pod| self.followed_on(pod) + self.loads.on(&pod.spec().uid, |_| true) > 0;
        self.pods_where(is_busy).iter().for_each(|uid| self.lose_streams(uid, now));
        // Any pod of such a service may yet answer with a new session.
        let unanswered = |name: &Name| self.scopes.unanswered_before(name, Time(u64::MAX)) > 0;
        let exposed = self.pods_where(|pod| pod.spec().services.keys().any(unanswered));
        exposed.iter().for_each(|uid| self.mark_untracked_sessions(uid, now));
        if self.policy.shared {
            // One that takes sessions with it stays on record too, so that the others find it dead and record a gap.
            let last = (self.peers.count() == 0 || self.peers.is_republishing).then(|| self.heartbeat(now));
            let last = last.map(|(presence, detail)| Record::Heartbeat(id.into(), presence, Box::new(detail)));
            self.output.records.push(last.unwrap_or(Change::Replica(id.into(), None).into()));
        }
    }

    pub fn rekey(&mut self, key: HashKey, now: Time) {
        self.scopes.set_key(key);
        for name in self.topology.service_names() {
            let table = self.topology.lend_table(&name).map(|(_, table, _)| std::mem::take(table));
            table.into_iter().for_each(|table| self.scopes.discard(&name, table));
        }
        self.peers.forget_sync();
        self.note_gap(Time(0), now);
    }

    /// The records of a service and of its pods.
    pub fn service_records(&self, name: &Name) -> Vec<Record> {
        let Some(service) = self.topology.service(name) else { return Vec::new() };
        let pod = |pod: &Pod| Change::Pod(pod.spec().uid.clone(), Some(Box::new(pod.record.clone())));
        let own = Change::Service(name.clone(), Some(service.record()));
        [own].into_iter().chain(self.topology.members(service).map(pod)).map(Record::from).collect()
    }

    /// The sessions in one of the 256 pages of a service's table.
    pub fn sessions_in_page(&self, name: &Name, page: u8) -> Vec<SessionKey> {
        self.topology.service(name).into_iter().flat_map(|service| service.table.page(page)).collect()
    }

    /// The records of all ids of these sessions.
    pub fn session_records(&self, name: &Name, sessions: &[SessionKey]) -> Vec<Record> {
        let Some(table) = self.topology.service(name).map(|service| &service.table) else { return Vec::new() };
        let ids = sessions.iter().flat_map(|session| table.ids_of(*session).0);
        ids.filter_map(|id| Some(Record::Id(name.clone(), table.record(id.key)?))).collect()
    }
}
