//! The core's views as the API's messages.

use prost_types::Timestamp;

use super::proto::{self, drain, hold};
use crate::drain::faults::Fault;
use crate::drain::fleet::{Fleet, Pod, Service};
use crate::drain::model::Health;
use crate::drain::state::{Cause, Hold, Phase, Reason};
use crate::drain::status::DrainStatus;
use crate::session::id::SessionKey;
use crate::session::table::{Pin, State};
use crate::session::time::Time;

pub fn timestamp(time: Time) -> Option<Timestamp> {
    Some(Timestamp { seconds: (time.0 / 1000) as i64, nanos: (time.0 % 1000 * 1_000_000) as i32 })
}

pub fn drain(fleet: &Fleet, status: DrainStatus) -> proto::Drain {
    let services: Vec<String> = status.services.into_iter().map(|service| service.name).collect();
    let phase = match status.phase {
        Phase::Draining => drain::Phase::Draining,
        Phase::Released => drain::Phase::Released,
        Phase::Exited => drain::Phase::Exited,
    };
    let cause = match status.cause {
        Cause::Deleted => drain::Cause::Deleted,
        Cause::Removed => drain::Cause::Removed,
        Cause::Operator => drain::Cause::Requested,
    };
    let reason = match status.release.map(|release| release.reason) {
        None => drain::ReleaseReason::Unspecified,
        Some(Reason::SessionsEnded) => drain::ReleaseReason::SessionsEnded,
        Some(Reason::AppHookReturned) => drain::ReleaseReason::AppHookReturned,
        Some(Reason::Deadline) => drain::ReleaseReason::Deadline,
        Some(Reason::Operator) => drain::ReleaseReason::Operator,
        Some(Reason::AppNotRunning) => drain::ReleaseReason::AppNotRunning,
        Some(Reason::Unprotected) => drain::ReleaseReason::Unprotected,
    };
    proto::Drain {
        namespace: status.pod.namespace,
        service: services.first().cloned().unwrap_or_default(),
        pod: status.pod.name,
        pod_uid: status.uid.as_str().into(),
        services,
        phase: phase.into(),
        cause: cause.into(),
        sessions: status.sessions as u32,
        sessions_unreturned: fleet.unreturned_on(&status.uid).min(status.sessions) as u32,
        sessions_at_start: status.sessions_at_start as u32,
        in_flight: status.in_flight,
        holds: status.holds.into_iter().map(hold).collect(),
        started: timestamp(status.started),
        deadline: timestamp(status.deadline),
        expected_end: timestamp(status.expected_end),
        release_reason: reason.into(),
        sessions_lost: status.release.map_or(0, |release| release.sessions_lost as u32),
    }
}

pub fn service(fleet: &Fleet, service: &Service) -> proto::Service {
    let name = &service.spec.name;
    let pod = |pod: &Pod| proto::Pod {
        name: pod.spec().name.name.clone(),
        uid: pod.spec().uid.as_str().into(),
        addresses: pod
            .membership(name)
            .iter()
            .flat_map(|member| member.addresses.values())
            .map(ToString::to_string)
            .collect(),
        ready: pod.spec().health == Health::Ready,
        draining: pod.is_leaving(name),
        unprotected: pod.is_unprotected(),
        sessions: service.table.count(&pod.spec().uid) as u32,
        sessions_unreturned: service.table.count_in(&pod.spec().uid, &State::UNRETURNED) as u32,
    };
    let is_shown = |pod: &&Pod| !pod.is_guest(name) || service.table.count(&pod.spec().uid) > 0;
    let mut pods: Vec<proto::Pod> = fleet.members(service).filter(is_shown).map(pod).collect();
    pods.sort_by(|a, b| a.name.cmp(&b.name));
    proto::Service {
        namespace: name.namespace.clone(),
        name: name.name.clone(),
        settings: std::collections::BTreeMap::from(service.spec.settings.clone()).into_iter().collect(),
        sessions: pods.iter().map(|pod| pod.sessions).sum(),
        pods,
        requests: service.traffic.requests,
        requests_with_id: service.traffic.with_id,
        id_collisions: fleet.id_collisions(name),
    }
}

pub(super) fn session(service: &Service, pod: &str, key: SessionKey, pin: &Pin, now: Time) -> proto::Session {
    proto::Session {
        namespace: service.spec.name.namespace.clone(),
        service: service.spec.name.name.clone(),
        pod: pod.into(),
        key: key.to_string(),
        started: timestamp(pin.started),
        last_used: timestamp(pin.last_used.min(now)),
        open_streams: service.table.open_streams(key),
    }
}

pub fn fault(fault: Fault) -> proto::Fault {
    let (kind, description, service) = (fault.kind.name().into(), fault.to_string(), fault.service.unwrap_or_default());
    proto::Fault { kind, description, namespace: service.namespace, service: service.name }
}

fn hold(hold: Hold) -> proto::Hold {
    let kind = match hold {
        Hold::Settling(_) => hold::Kind::RoutingChange,
        Hold::Sessions(_) => hold::Kind::Sessions,
        Hold::UnknownSessions(_) => hold::Kind::UnknownSessions,
        Hold::AppHook => hold::Kind::AppHook,
        Hold::InFlight(_) => hold::Kind::InFlight,
        Hold::Unanswered(_) => hold::Kind::UnansweredRequests,
        Hold::HookReport => hold::Kind::HookReport,
        Hold::Replicas => hold::Kind::Replicas,
        Hold::Overdue(_) => hold::Kind::Overdue,
    };
    proto::Hold { kind: kind.into(), description: hold.to_string() }
}
