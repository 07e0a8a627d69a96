//! Which leases are void. The core writes that here, and the check-ins of proxies read it without the core's lock.
//!
//! Nothing is kept for each proxy. A check-in names the pods on which its worker has leases, and says how long ago it last
//! heard of each, so any replica can answer it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::session::id::{PodUid, SessionKey};
use crate::session::time::Time;
use crate::timing::CHECK_IN_OVERLAP;

/// A worker that has missed more of a pod's ended sessions than this, or older ones, loses all its leases on that pod.
const MAX_VOIDED_PER_POD: usize = 1024;
const VOIDED_KEPT_FOR: Duration = Duration::from_secs(300);
/// Past this, an answer names whole pods instead.
const MAX_SESSIONS_IN_ANSWER: usize = 8192;
const MAX_QUEUED_RENEWALS: usize = 100_000;

/// What a proxy calls a pod. Every replica has the same tag for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PodTag(pub u64);

/// What a proxy calls a session. If two have the same tag, the end of one costs the other a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SessionTag(pub u32);

/// A worker's right to route a session by itself for a long time, as long as it checks in.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lease {
    pub pod: PodTag,
    pub session: SessionTag,
    pub length: Duration,
    /// The session's ids that the request carried.
    pub ids: Vec<SessionKey>,
}

/// A worker's leases on one pod, as its check-in describes them.
#[derive(Debug)]
pub(crate) struct LeasedPod {
    pub pod: PodTag,
    /// How long ago a replica last confirmed them.
    pub age: Duration,
    /// Those that the worker has used, and wants for their whole length again.
    pub renewals: Vec<Lease>,
}

/// The answer to a check-in. All other leases stand, and their renewals are granted.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Void {
    pub pods: Vec<PodTag>,
    pub sessions: Vec<SessionTag>,
}

#[derive(Default)]
pub(crate) struct LeaseBoard {
    /// The pods that can have leases.
    pods: DashMap<PodTag, PodLeases>,
    /// The time from which this replica has followed all changes, and until which the core vouches for that.
    complete_from: AtomicU64,
    complete_until: AtomicU64,
    renewals: Mutex<Renewals>,
    check_ins: AtomicU64,
}

struct PodLeases {
    uid: PodUid,
    /// Leases that were last confirmed before this are void.
    valid_from: Time,
    last_gap: Option<Time>,
    /// The sessions that have ended or left the pod since `valid_from`, oldest first.
    voided: VecDeque<(Time, SessionTag)>,
}

/// Granted, and not yet recorded in the tables.
#[derive(Default)]
struct Renewals {
    queue: Vec<(PodUid, Lease)>,
    is_closed: bool,
}

impl PodTag {
    pub fn of(uid: &PodUid) -> Self {
        Self(xxh3_64(uid.as_str().as_bytes()))
    }
}

impl SessionTag {
    pub fn of(SessionKey([a, b, c, d, ..]): SessionKey) -> Self {
        Self(u32::from_be_bytes([a, b, c, d]))
    }
}

impl LeaseBoard {
    /// `None` if this replica can promise no renewal now. The worker's leases then stay as they are, unconfirmed.
    pub fn check_in(&self, leased: Vec<LeasedPod>, now: Time) -> Option<Void> {
        self.check_ins.fetch_add(1, Ordering::Relaxed);
        let is_complete = now.0 < self.complete_until.load(Ordering::Acquire);
        let complete_from = Time(self.complete_from.load(Ordering::Acquire));
        let (mut void, mut granted) = (Void::default(), Vec::new());
        for LeasedPod { pod, age, renewals } in leased {
            let since = now - age - CHECK_IN_OVERLAP;
            let known = self.pods.get(&pod).filter(|it| is_complete && since >= it.valid_from.max(complete_from));
            match known.filter(|_| void.sessions.len() < MAX_SESSIONS_IN_ANSWER) {
                Some(known) => {
                    let news = known.voided.iter().rev().take_while(|(at, _)| *at >= since);
                    void.sessions.extend(news.map(|(_, session)| *session));
                    granted.extend(renewals.into_iter().map(|lease| (known.uid.clone(), lease)));
                }
                None => void.pods.push(pod),
            }
        }
        if !granted.is_empty() {
            let mut renewals = self.renewals.lock();
            if renewals.is_closed || renewals.queue.len() + granted.len() > MAX_QUEUED_RENEWALS {
                return None;
            }
            renewals.queue.extend(granted);
        }
        Some(void)
    }

    pub fn check_ins(&self) -> u64 {
        self.check_ins.load(Ordering::Relaxed)
    }
}

/// The core's side.
impl LeaseBoard {
    /// The board has every change up to `now`, and may be believed until `until`.
    pub(super) fn vouch(&self, now: Time, until: Time) {
        if now.0 >= self.complete_until.load(Ordering::Acquire) {
            self.complete_from.store(now.0, Ordering::Release);
        }
        self.complete_until.store(until.0, Ordering::Release);
    }

    /// A gap voids the pod's leases, since the table may lack their sessions.
    pub(super) fn admit_pod(&self, uid: &PodUid, last_gap: Option<Time>, now: Time) {
        let fresh = || PodLeases { uid: uid.clone(), valid_from: now, last_gap, voided: VecDeque::new() };
        let mut known = self.pods.entry(PodTag::of(uid)).or_insert_with(fresh);
        if known.last_gap != last_gap {
            *known = fresh();
        }
    }

    pub(super) fn void_pod(&self, uid: &PodUid) {
        self.pods.remove(&PodTag::of(uid));
    }

    pub(super) fn void_session(&self, pod: PodTag, session: SessionTag, now: Time) {
        let Some(mut known) = self.pods.get_mut(&pod) else { return };
        known.voided.push_back((now, session));
        while let Some(&(at, _)) = known.voided.front()
            && (known.voided.len() > MAX_VOIDED_PER_POD || at + VOIDED_KEPT_FOR < now)
        {
            known.voided.pop_front();
            known.valid_from = known.valid_from.max(at.next());
        }
    }

    pub(super) fn take_renewals(&self, limit: usize) -> Vec<(PodUid, Lease)> {
        let queue = &mut self.renewals.lock().queue;
        queue.split_off(queue.len().saturating_sub(limit))
    }

    /// For a replica that is about to stop, and would not record any later one.
    pub(super) fn refuse_renewals(&self) {
        self.renewals.lock().is_closed = true;
    }
}
