//! The other replicas: their heartbeats, the state of the link to them, and records that came before our own watch.
//!
//! Each replica watches the cluster itself, so only what a watch cannot see is shared: sessions, operators' orders,
//! releases, and what is in flight.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use super::model::Name;
use super::output::PodRecord;
use super::record::{HeartbeatDetail, Record};
use super::replica::{Heartbeat, PeerPodLoad};
use crate::session::id::{PodUid, SessionKey};
use crate::session::time::Time;
use crate::timing::{DEAD_AFTER, HEARTBEAT_TTL, REPEAT_PODS_EVERY, SILENT_AFTER};

/// How long a record waits for our own watch to show what it is about.
const WATCH_LAG: Duration = Duration::from_secs(3600);
const MAX_EARLY_RECORDS: usize = 1_000_000;
/// After this long, a replica that fell silent is taken to have stopped.
const MISSING_FOR: Duration = Duration::from_secs(3600);
/// How much further apart two clocks may have drifted with each heartbeat.
const DRIFT_MS: i64 = 1;

#[derive(Default)]
pub(super) struct Peers {
    others: BTreeMap<String, Peer>,
    /// Since when the store has been in reach.
    linked: Option<Time>,
    /// When this replica last had all that the store had.
    synced: Time,
    /// The replicas that fell silent, and when. One that is only cut off still answers proxies that have no better one.
    missing: HashMap<String, Time>,
    /// When a replica last left or died.
    changed: Time,
    /// When this replica last read the store in place of the log.
    pub last_refill: Time,
    /// It is still writing sessions that the store and the others may lack.
    pub is_republishing: bool,
    /// The others are to be told of our pods: one of them has done that, or `REPEAT_PODS_EVERY` has passed.
    pub owes_pods: bool,
    repeated_pods: Time,
    /// Records of services that our own watch has yet to show, and when the first of each came.
    early_ids: HashMap<Name, (Time, VecDeque<Record>)>,
    early_pods: HashMap<PodUid, (Time, PodRecord)>,
}

struct Peer {
    /// When it made its last heartbeat, by our clock.
    heard: Time,
    /// The least by which our clock was ahead of its heartbeats when they came. What one has beyond that is its delay.
    offset_ms: Option<i64>,
    presence: Heartbeat,
    has_unstored_sessions: bool,
    /// `None` for a release that knows only format 1.
    detail: Option<Box<HeartbeatDetail>>,
}

pub(super) struct Dead {
    pub id: String,
    pub presence: Heartbeat,
    /// The sessions that it began after this may be lost.
    pub known_until: Time,
}

impl Peers {
    pub fn count(&self) -> usize {
        self.others.len()
    }

    /// Each replica's id, and when it last read the store in place of the log.
    pub fn refills(&self) -> Vec<(String, Time)> {
        let last_refill = |peer: &Peer| peer.detail.as_ref().map_or(Time(0), |detail| detail.last_refill);
        self.others.iter().map(|(id, peer)| (id.clone(), last_refill(peer))).collect()
    }

    pub fn is_any_holding(&self) -> bool {
        self.details().any(|detail| detail.is_holding)
    }

    pub fn is_any_missing(&self) -> bool {
        !self.missing.is_empty()
    }

    pub fn is_linked(&self) -> bool {
        self.linked.is_some()
    }

    pub fn synced_at(&self) -> Time {
        self.synced
    }

    /// When a replica last left or died, or this one last reached the store. Proxies look for another replica then.
    pub fn last_change(&self) -> Time {
        self.changed.max(self.linked.unwrap_or_default())
    }

    pub fn loads<'a>(&'a self, uid: &'a PodUid, is_departure: bool) -> impl Iterator<Item = &'a PeerPodLoad> {
        self.others.values().filter_map(move |peer| peer.load(uid, is_departure))
    }

    pub fn sessions_on(&self, uid: &PodUid) -> u64 {
        self.details().filter_map(|detail| detail.sessions.get(uid).copied()).max().unwrap_or(0)
    }

    pub fn id_collisions(&self, service: &Name) -> u64 {
        self.details().filter_map(|detail| detail.id_collisions.get(service)).sum()
    }

    /// Whether another replica awaits the answer to the first request with this id, and the pods have changed meanwhile.
    /// Old word does not count: a replica that is cut off would never hear of the answer.
    pub fn awaits_first_answer(&self, service: &Name, key: SessionKey, now: Time) -> bool {
        let heard_lately = self.others.values().filter(|peer| now < peer.heard + DEAD_AFTER);
        heard_lately
            .filter_map(|peer| peer.detail.as_ref()?.first_requests.get(service))
            .any(|keys| keys.contains(&key.to_string()))
    }

    /// The time up to which every other replica has been heard. `None` if there is no other.
    pub fn heard(&self) -> Option<Time> {
        self.others.values().map(|peer| peer.heard).min()
    }

    /// The time after which the others may have used sessions without our hearing of it. `None` if nobody can have.
    pub fn uses_known_until(&self) -> Option<Time> {
        if self.is_linked() { self.heard().map(|heard| heard + SILENT_AFTER) } else { Some(self.synced) }
    }

    /// Whether every other replica knows of the drain, and has just said what it has on the pod.
    pub fn all_confirmed(&self, uid: &PodUid, now: Time) -> bool {
        self.all_fresh_and(now, |peer| peer.load(uid, false).is_some_and(|load| load.settled))
    }

    /// As `all_confirmed`. A replica that says nothing of the departure may have finished it before it started, so that
    /// counts as its consent once the departure is old. Format 1 has no departures.
    pub fn all_confirmed_departure(&self, uid: &PodUid, started: Time, now: Time) -> bool {
        let consents_silently = |peer: &Peer| peer.detail.is_none() || now >= started + 2 * DEAD_AFTER;
        self.all_fresh_and(now, |peer| {
            peer.load(uid, true).map_or_else(|| consents_silently(peer), |load| load.settled)
        })
    }

    /// Returns when the replica's last gap ended, by our clock, if that is news.
    pub fn note_heartbeat(
        &mut self,
        id: String,
        presence: Heartbeat,
        detail: Option<Box<HeartbeatDetail>>,
        now: Time,
    ) -> Option<Time> {
        let known = self.others.get(&id);
        if known.is_some_and(|peer| presence.at < peer.presence.at) {
            return None;
        }
        let ahead = now.0 as i64 - presence.at.0 as i64;
        let offset = known.and_then(|peer| peer.offset_ms).map_or(ahead, |offset| ahead.min(offset + DRIFT_MS));
        let by_our_clock = |time: Time| Time(time.0.saturating_add_signed(offset));
        let last_gap =
            |detail: &Option<Box<HeartbeatDetail>>| detail.as_ref().map_or(Time(0), |detail| detail.last_gap);
        let is_news = last_gap(&detail) > known.map_or(Time(0), |peer| last_gap(&peer.detail));
        let gap = is_news.then(|| by_our_clock(last_gap(&detail)).min(now));
        let last_refill = |detail: &HeartbeatDetail| detail.last_refill;
        let refilled_before = known.and_then(|peer| peer.detail.as_deref()).map_or(Time(0), last_refill);
        self.owes_pods |= detail.as_deref().is_some_and(|detail| last_refill(detail) > refilled_before);
        self.missing.remove(&id);
        let has_unstored_sessions = detail.as_ref().is_some_and(|detail| detail.has_unstored_sessions);
        let heard = by_our_clock(presence.at);
        self.others.insert(id, Peer { heard, offset_ms: Some(offset), presence, has_unstored_sessions, detail });
        gap
    }

    pub fn note_farewell(&mut self, id: &str, now: Time) {
        // Another replica may have written this, on finding it dead.
        if self.others.remove(id).is_some_and(|peer| now >= peer.heard + SILENT_AFTER) {
            self.missing.insert(id.into(), now);
        }
        self.changed = now;
    }

    /// A heartbeat that was in the store already. It may be a dead replica's, so it confirms nothing.
    pub fn load_heartbeat(&mut self, id: String, presence: Heartbeat, has_unstored_sessions: bool, now: Time) {
        let heard = now - HEARTBEAT_TTL;
        self.others.entry(id).or_insert(Peer { heard, offset_ms: None, presence, has_unstored_sessions, detail: None });
    }

    /// Everything in the store up to now has been read, so silence means death. Returns the replicas that died.
    pub fn note_synced(&mut self, now: Time) -> Vec<Dead> {
        self.synced = now;
        let linked = *self.linked.get_or_insert(now);
        if !self.others.is_empty() && now >= linked.max(self.repeated_pods) + REPEAT_PODS_EVERY {
            (self.owes_pods, self.repeated_pods) = (true, now);
        }
        let dead = self.others.extract_if(.., |_, peer| now >= linked.max(peer.heard) + DEAD_AFTER);
        let dead: Vec<Dead> = dead
            .map(|(id, peer)| {
                // Its clock may have been ahead of ours.
                let known_until = if peer.has_unstored_sessions { Time(0) } else { peer.presence.at.min(peer.heard) };
                Dead { id, presence: peer.presence, known_until }
            })
            .collect();
        self.missing.retain(|_, since| now < *since + MISSING_FOR);
        for Dead { id, .. } in &dead {
            self.missing.insert(id.clone(), now);
            self.changed = now;
        }
        dead
    }

    /// The store now has another table, of which this replica has read nothing.
    pub fn forget_sync(&mut self) {
        self.synced = Time(0);
    }

    pub fn note_cut_off(&mut self) {
        self.linked = None;
    }

    pub fn keep_early(&mut self, service: Name, record: Record, now: Time) {
        let records = &mut self.early_ids.entry(service).or_insert((now, VecDeque::new())).1;
        if records.len() < MAX_EARLY_RECORDS {
            records.push_back(record);
        }
    }

    /// Up to `limit` records of one service that `is_known` now.
    pub fn take_early(&mut self, is_known: impl Fn(&Name) -> bool, limit: usize) -> Vec<Record> {
        self.take_early_where(|name, _| is_known(name), limit)
    }

    /// Up to `limit` records of one service that never came.
    pub fn take_abandoned(&mut self, now: Time, limit: usize) -> Vec<Record> {
        self.early_pods.retain(|_, (at, _)| now < *at + WATCH_LAG);
        self.take_early_where(|_, since| now >= since + WATCH_LAG, limit)
    }

    pub fn has_early(&self, service: &Name) -> bool {
        self.early_ids.contains_key(service)
    }

    /// A later record replaces one that is waiting, since it says all that that one did.
    pub fn keep_pod(&mut self, record: PodRecord, arrived: Time) {
        self.early_pods.insert(record.spec.uid.clone(), (arrived, record));
    }

    pub fn take_pod(&mut self, uid: &PodUid) -> Option<(Time, PodRecord)> {
        self.early_pods.remove(uid)
    }

    fn take_early_where(&mut self, test: impl Fn(&Name, Time) -> bool, limit: usize) -> Vec<Record> {
        let found = self.early_ids.iter_mut().find(|(name, (since, _))| test(name, *since));
        let taken = found.map(|(_, (_, records))| records.drain(..limit.min(records.len())).collect());
        self.early_ids.retain(|_, (_, records)| !records.is_empty());
        taken.unwrap_or_default()
    }

    fn details(&self) -> impl Iterator<Item = &HeartbeatDetail> {
        self.others.values().filter_map(|peer| peer.detail.as_deref())
    }

    fn all_fresh_and(&self, now: Time, test: impl Fn(&Peer) -> bool) -> bool {
        self.others.values().all(|peer| now < peer.heard + HEARTBEAT_TTL && test(peer))
    }
}

impl Peer {
    fn load(&self, uid: &PodUid, is_departure: bool) -> Option<&PeerPodLoad> {
        if is_departure { self.detail.as_ref()?.departures.get(uid) } else { self.presence.views.get(uid) }
    }
}
