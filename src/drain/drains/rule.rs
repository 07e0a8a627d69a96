//! The release rule: a pure function from the evidence about a pod to what holds it, or to its release.

use std::time::Duration;

use crate::drain::model::{Health, PodSpec, Report};
use crate::drain::output::PodRecord;
use crate::drain::state::{Cause, Drain, Facts, Hold, HookStatus, Phase, Reason};
use crate::session::settings::{DrainUntil, Settings};
use crate::session::time::Time;
use crate::timing::{HOOK_REPORT_TTL, LOST_PROXY_NOTICED};

/// A response leaves the pod a moment before the caller's proxy reports the session that it started.
const REPORT_LAG: Duration = Duration::from_millis(150);

/// All that is known about a draining pod at one moment.
pub(in crate::drain) struct Evidence<'a> {
    pub pod: &'a PodRecord,
    /// It is in ambient mode. No proxy reports its load, and its hook cannot tell a silent stream from an idle connection.
    pub is_ambient: bool,
    /// The services that have a say in the drain.
    pub services: Vec<ServiceEvidence<'a>>,
    /// When every proxy will have heard of the drain.
    pub settled_at: Time,
    /// Requests on the pod that this replica follows.
    pub followed: u32,
    /// Requests on the pod as this replica's plain Envoys count them, which overlaps with `followed`.
    pub load: u32,
    /// Plain Envoys are reporting their load, and none can be on its way from one replica to another.
    pub has_load_reports: bool,
    /// The hook's last report, and when it came.
    pub report: Option<(Time, Report)>,
    /// When the hook first told this replica that nothing was in flight, from `settled_at` on.
    pub first_idle: Time,
    pub peers: PeerEvidence,
    /// Kubernetes states its deadline by a wall clock. If ours was stepped, either may be right, and the later counts.
    pub lead_over_wall_clock: Duration,
}

/// What one service's table says of the pod.
pub(in crate::drain) struct ServiceEvidence<'a> {
    pub settings: &'a Settings,
    pub sessions: usize,
    /// When the last of those sessions will be idle, if none is used again.
    pub last_expiry: Option<Time>,
    /// Requests from before `settled_at` that have no answer yet, and so may be on any pod.
    pub unanswered: u32,
}

/// What the other replicas have said of the pod, added up.
#[derive(Default)]
pub(in crate::drain) struct PeerEvidence {
    /// Each of them knows of the drain, and has just said what it has on the pod.
    pub all_confirmed: bool,
    /// The time up to which each has been heard. `None` if there is no other replica.
    pub heard: Option<Time>,
    /// The most sessions that any of them counts on the pod. It may have some that the store has not passed on.
    pub sessions: u64,
    pub followed: u32,
    pub load: u32,
    pub unanswered: u32,
}

impl Evidence<'_> {
    /// What holds the pod now.
    pub fn facts(&self, drain: &Drain, now: Time) -> Facts {
        let spec = &self.pod.spec;
        let hooked = drain.cause == Cause::Deleted && spec.hook.is_some();
        let sees_everything = hooked && spec.has_sidecar_hook();
        let by_app_hook = self.services.iter().any(|service| left_to_app_hook(spec, service.settings));
        let counts_traffic = !by_app_hook || self.by_sessions().next().is_some();
        let report = self.report.map(|(_, report)| report).unwrap_or_default();

        let sessions = self.sessions().max(self.peers.sessions);
        let could_miss = self.by_sessions().filter(|service| !service.settings.carriers.is_empty() || !sees_everything);
        let unknown =
            could_miss.filter_map(|service| Some(self.pod.unseen_until? + service.settings.idle_timeout())).max();
        let in_flight = if counts_traffic { self.in_flight() } else { 0 };
        let is_elsewhere = self.unanswered_ruled_out_at(drain).is_some_and(|at| now >= at);
        let unanswered = if is_elsewhere { 0 } else { self.unanswered() + self.peers.unanswered };
        let holds = [
            (sessions > 0).then_some(Hold::Sessions(sessions)),
            unknown.filter(|until| now < *until).map(Hold::UnknownSessions),
            (by_app_hook && !report.app_hook_returned).then_some(Hold::AppHook),
            (in_flight > 0).then_some(Hold::InFlight(in_flight)),
            (unanswered > 0).then_some(Hold::Unanswered(unanswered)),
            (now < self.settled_at).then_some(Hold::Settling(self.settled_at)),
            (now >= self.settled_at && !self.peers.all_confirmed).then_some(Hold::Replicas),
        ];
        let exited = report.app_exited && report.in_flight == 0 && !by_app_hook;
        Facts {
            futile: if spec.health == Health::Down || exited {
                Some(Reason::AppNotRunning)
            } else {
                (drain.cause == Cause::Deleted && !hooked).then_some(Reason::Unprotected)
            },
            holds: holds.into_iter().flatten().collect(),
            by_app_hook,
            hook: match self.report {
                _ if !hooked || !counts_traffic => HookStatus::NotNeeded,
                Some((at, report)) if now < at + HOOK_REPORT_TTL => {
                    HookStatus::Seen { at, in_flight: report.in_flight }
                }
                _ => HookStatus::Awaited,
            },
            heard: self.peers.heard,
        }
    }

    /// The holds as the status shows them, in any phase.
    pub fn shown_holds(&self, drain: &Drain, now: Time) -> Vec<Hold> {
        match drain.phase() {
            Phase::Draining => {
                let facts = self.facts(drain, now);
                let only_the_hook = facts.holds.is_empty() && !matches!(facts.hook, HookStatus::NotNeeded);
                if only_the_hook { vec![Hold::HookReport] } else { facts.holds }
            }
            Phase::Released => {
                let overdue = self.pod.spec.deletion.filter(|_| drain.overdue);
                overdue.map(|deletion| Hold::Overdue(deletion.kill_at)).into_iter().collect()
            }
            Phase::Exited => Vec::new(),
        }
    }

    /// When `holds` will be over, if no session is used again.
    pub fn expected_end(&self, drain: &Drain, holds: &[Hold], now: Time) -> Time {
        let end_of = |hold: &Hold| match *hold {
            Hold::Settling(until) | Hold::UnknownSessions(until) => Some(until),
            Hold::Sessions(_) => self.services.iter().filter_map(|service| service.last_expiry).max(),
            // Requests come and go while sessions are in use, and the estimate must not jump with each.
            Hold::InFlight(_) if matches!(holds[0], Hold::Sessions(_)) => None,
            Hold::Unanswered(_) => self.unanswered_ruled_out_at(drain).or(Some(drain.deadline)),
            Hold::AppHook | Hold::InFlight(_) => Some(drain.deadline),
            Hold::HookReport | Hold::Replicas | Hold::Overdue(_) => None,
        };
        let estimate = || holds.iter().filter_map(end_of).max().unwrap_or(now).min(drain.deadline);
        drain.release.map_or_else(estimate, |release| release.at)
    }

    /// The latest time of release, by the settings and by the grace period that was really granted.
    pub fn deadline(&self, drain: &Drain, ceiling: Duration) -> Time {
        let spec = &self.pod.spec;
        let own_grace = spec.hook.map(|hook| hook.own_grace()).unwrap_or_default();
        let longest = self.services.iter().map(|service| service.settings.longest_drain(own_grace, ceiling)).max();
        let by_settings = longest.map_or(drain.deadline, |longest| drain.started + longest);
        spec.deletion
            .map_or(by_settings, |deletion| by_settings.min(deletion.kill_at + self.lead_over_wall_clock - own_grace))
    }

    /// A sidecar sees the same requests as the callers' proxies; a hook without one counts only the others.
    pub fn in_flight(&self) -> u32 {
        let by_proxies = (self.followed + self.peers.followed).max(self.load + self.peers.load);
        let by_hook = self.report.map_or(0, |(_, report)| report.in_flight);
        if self.pod.spec.has_sidecar_hook() { by_proxies.max(by_hook) } else { by_proxies.saturating_add(by_hook) }
    }

    /// The sessions that hold the pod, by this replica's tables.
    pub fn sessions(&self) -> u64 {
        self.by_sessions().map(|service| service.sessions as u64).sum()
    }

    /// Whether a source that sees every stream, also one that no replica follows, says that the pod has none.
    pub fn shows_no_stream(&self, now: Time) -> bool {
        let has_report = self.report.is_some_and(|(at, _)| now < at + HOOK_REPORT_TTL);
        let is_known = (has_report || self.has_load_reports) && now >= self.settled_at && self.peers.all_confirmed;
        is_known && !self.is_ambient && self.in_flight() == 0
    }

    /// This replica's unanswered requests that may be on the pod.
    pub fn unanswered(&self) -> u32 {
        self.by_sessions().map(|service| service.unanswered).sum()
    }

    /// When the unanswered requests stop holding the pod. `None` if only their answers can tell.
    ///
    /// A sidecar shows that none of them is on the pod now. But the pod may have answered one, with a new session, to a
    /// proxy that has been cut off. That becomes a gap once we notice it.
    fn unanswered_ruled_out_at(&self, drain: &Drain) -> Option<Time> {
        let has_sessions = self.by_sessions().any(|service| !service.settings.carriers.is_empty());
        let at = if has_sessions { self.first_idle.max(self.settled_at) + LOST_PROXY_NOTICED } else { Time(0) };
        (drain.cause == Cause::Deleted && self.pod.spec.has_sidecar_hook()).then_some(at)
    }

    fn by_sessions(&self) -> impl Iterator<Item = &ServiceEvidence<'_>> {
        self.services.iter().filter(|service| !left_to_app_hook(&self.pod.spec, service.settings))
    }
}

/// Whether the application's own preStop decides for this service. With no such preStop, the sessions do.
pub(in crate::drain) fn left_to_app_hook(pod: &PodSpec, settings: &Settings) -> bool {
    settings.drain_until == DrainUntil::AppHookReturns
        && pod.deletion.is_some()
        && pod.hook.is_some_and(|hook| hook.own_pre_stop)
}

impl Drain {
    /// Returns the reason to release the pod, once there is one.
    pub fn advance(&mut self, facts: &Facts, now: Time) -> Option<Reason> {
        if facts.futile.is_some() {
            return facts.futile;
        }
        // Requests come and go while a lone pod serves; only the holds that last restart the wait for a report.
        let lasting = facts.holds.iter().any(|hold| !matches!(hold, Hold::InFlight(_)));
        self.clear_since = if lasting { None } else { self.clear_since.or(Some(now)) };
        self.quiet_since = match (facts.hook, self.clear_since) {
            // An older report could predate a connection that the last session opened.
            (HookStatus::Seen { at, in_flight: 0 }, Some(clear)) if at >= clear => self.quiet_since.or(Some(at)),
            _ => None,
        };
        let quiet =
            matches!(facts.hook, HookStatus::NotNeeded) || self.quiet_since.is_some_and(|at| now >= at + REPORT_LAG);
        // A heartbeat can be out of date too, so wait for one received after the last hold cleared.
        let agreed = facts.heard.is_none_or(|heard| self.clear_since.is_some_and(|clear| heard >= clear + REPORT_LAG));
        if facts.holds.is_empty() && quiet && agreed {
            Some(if facts.by_app_hook { Reason::AppHookReturned } else { Reason::SessionsEnded })
        } else {
            (now >= self.deadline).then_some(Reason::Deadline)
        }
    }
}
