//! The API's messages as tables, lines and JSON.

use comfy_table::{Table, presets};
use prost_types::Timestamp;
use serde_json::{Value, json};

use crate::drain::model::Name;
use crate::drain::state::plural;
use crate::server::proto::drain::{Phase, ReleaseReason};
use crate::server::proto::{Drain, ListSessionsResponse, Pod, Service};
use crate::session::time::{Time, show_duration};

pub fn time(stamp: Option<Timestamp>) -> Time {
    stamp.map_or(Time(0), |stamp| Time(stamp.seconds as u64 * 1000 + stamp.nanos as u64 / 1_000_000))
}

pub fn pod_name(drain: &Drain) -> String {
    Name::new(&drain.namespace, &drain.pod).to_string()
}

/// What holds a draining pod, or why it was released.
pub fn why(drain: &Drain) -> String {
    let holds = drain.holds.iter().map(|hold| hold.description.as_str()).collect::<Vec<_>>().join("; ");
    let reason = match drain.release_reason() {
        ReleaseReason::Unspecified if holds.is_empty() => return "about to be released".into(),
        ReleaseReason::Unspecified if drain.sessions_unreturned > 0 => {
            return format!("held by {holds} ({} never returned)", plural(drain.sessions_unreturned.into(), "session"));
        }
        ReleaseReason::Unspecified => return format!("held by {holds}"),
        ReleaseReason::SessionsEnded => "sessions ended",
        ReleaseReason::AppHookReturned => "its own preStop returned",
        ReleaseReason::Deadline => "deadline passed",
        ReleaseReason::Operator => "released by an operator",
        ReleaseReason::AppNotRunning => "application not running",
        ReleaseReason::Unprotected => "unprotected: it had no hook",
    };
    let still = if holds.is_empty() { String::new() } else { format!("; held by {holds}") };
    format!("{reason}, {} lost{still}", plural(drain.sessions_lost.into(), "session"))
}

/// Everything but the pod's name and the count of its sessions.
pub fn outlook(drain: &Drain, now: Time) -> String {
    if drain.phase() != Phase::Draining {
        return why(drain);
    }
    format!(
        "{}; should end in {}, deadline in {}",
        why(drain),
        left(drain.expected_end, now),
        left(drain.deadline, now)
    )
}

pub fn line(drain: &Drain, now: Time) -> String {
    let (phase, sessions) = (drain.phase().as_str_name(), sessions_left(drain));
    format!("{} {phase} {sessions} sessions, {} in flight: {}", pod_name(drain), drain.in_flight, outlook(drain, now))
}

pub fn status_table(drains: &[Drain], services: &[Service], now: Time) -> String {
    let row = |drain: &Drain| {
        let remaining = |at| if drain.phase() == Phase::Draining { left(at, now) } else { "-".into() };
        let (phase, in_flight) = (drain.phase().as_str_name().into(), drain.in_flight.to_string());
        let (ends, deadline) = (remaining(drain.expected_end), remaining(drain.deadline));
        [pod_name(drain), drain.services.join(","), phase, sessions_left(drain), in_flight, ends, deadline, why(drain)]
    };
    let header = ["POD", "SERVICE", "PHASE", "SESSIONS", "IN FLIGHT", "ENDS IN", "DEADLINE IN", "WHY"];
    let mut text = if drains.is_empty() { "No pod is draining.".into() } else { table(header, drains.iter().map(row)) };
    for (service, pod) in unprotected(services) {
        let name = Name::new(&service.namespace, &pod.name);
        text += &format!("\n{name} is unprotected: it was made without the hook. Restart its workload.");
    }
    text
}

pub fn drains_json(drains: &[Drain]) -> Value {
    let drain = |drain: &Drain| {
        let holds = drain
            .holds
            .iter()
            .map(|hold| json!({ "kind": hold.kind().as_str_name(), "description": hold.description }));
        json!({
            "namespace": drain.namespace,
            "service": drain.service,
            "services": drain.services,
            "pod": drain.pod,
            "podUid": drain.pod_uid,
            "phase": drain.phase().as_str_name(),
            "cause": drain.cause().as_str_name(),
            "sessions": drain.sessions,
            "sessionsAtStart": drain.sessions_at_start,
            "sessionsUnreturned": drain.sessions_unreturned,
            "sessionsLost": drain.sessions_lost,
            "inFlight": drain.in_flight,
            "holds": holds.collect::<Vec<_>>(),
            "started": time(drain.started).to_string(),
            "deadline": time(drain.deadline).to_string(),
            "expectedEnd": time(drain.expected_end).to_string(),
            "releaseReason": (drain.phase() != Phase::Draining).then(|| drain.release_reason().as_str_name()),
        })
    };
    json!({ "drains": drains.iter().map(drain).collect::<Vec<_>>() })
}

pub fn status_json(drains: &[Drain], services: &[Service]) -> Value {
    let mut status = drains_json(drains);
    let pod = |(service, pod): (&Service, &Pod)| json!({ "namespace": service.namespace, "service": service.name, "pod": pod.name });
    status["unprotected"] = unprotected(services).map(pod).collect();
    status
}

pub fn services_table(services: &[Service]) -> String {
    let mut rows = Vec::new();
    for service in services {
        let name = Name::new(&service.namespace, &service.name).to_string();
        let key = service
            .settings
            .get("session")
            .map_or("-".into(), |key| key.split_whitespace().collect::<Vec<_>>().join(" "));
        for pod in &service.pods {
            let state = if pod.draining {
                "draining"
            } else if pod.ready {
                "ready"
            } else {
                "not ready"
            };
            let state = format!("{state}{}", if pod.unprotected { ", unprotected" } else { "" });
            rows.push([name.clone(), key.clone(), pod.name.clone(), state, pod.sessions.to_string()]);
        }
        if service.pods.is_empty() {
            rows.push([name, key, "-".into(), "-".into(), "0".into()]);
        }
    }
    if rows.is_empty() {
        "No services.".into()
    } else {
        table(["SERVICE", "SESSION", "POD", "STATE", "SESSIONS"], rows)
    }
}

pub fn services_json(services: &[Service]) -> Value {
    let pod = |pod: &Pod| {
        let Pod { name, uid, addresses, ready, draining, unprotected, sessions, sessions_unreturned } = pod;
        json!({ "name": name, "uid": uid, "addresses": addresses, "ready": ready, "draining": draining, "unprotected": unprotected, "sessions": sessions, "sessionsUnreturned": sessions_unreturned })
    };
    let service = |service: &Service| {
        let Service { namespace, name, settings, pods, sessions, id_collisions, .. } = service;
        let pods: Vec<Value> = pods.iter().map(pod).collect();
        json!({ "namespace": namespace, "name": name, "settings": settings, "sessions": sessions, "idCollisions": id_collisions, "pods": pods })
    };
    json!({ "services": services.iter().map(service).collect::<Vec<_>>() })
}

pub fn sessions_table(list: &ListSessionsResponse, now: Time) -> String {
    if list.total == 0 {
        return "No sessions.".into();
    }
    let ago = |at| show_duration(now.since(time(at)));
    let rows = list
        .sessions
        .iter()
        .map(|s| [s.key.clone(), s.service.clone(), ago(s.started), ago(s.last_used), s.open_streams.to_string()]);
    let more = list.total as usize - list.sessions.len();
    table(["KEY", "SERVICE", "AGE", "IDLE", "OPEN"], rows)
        + &if more > 0 { format!("\nand {more} more") } else { String::new() }
}

pub fn sessions_json(list: &ListSessionsResponse) -> Value {
    let sessions = list.sessions.iter().map(|session| {
        json!({
            "namespace": session.namespace,
            "service": session.service,
            "pod": session.pod,
            "key": session.key,
            "started": time(session.started).to_string(),
            "lastUsed": time(session.last_used).to_string(),
            "openStreams": session.open_streams,
        })
    });
    json!({ "total": list.total, "sessions": sessions.collect::<Vec<_>>() })
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

pub fn sessions_left(drain: &Drain) -> String {
    format!("{}/{}", drain.sessions, drain.sessions_at_start)
}

fn left(until: Option<Timestamp>, now: Time) -> String {
    show_duration(time(until).since(now))
}

fn unprotected(services: &[Service]) -> impl Iterator<Item = (&Service, &Pod)> {
    services.iter().flat_map(|service| service.pods.iter().filter(|pod| pod.unprotected).map(move |pod| (service, pod)))
}
