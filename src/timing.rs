//! Durations that depend on each other. The assertions at the end say how.

use std::time::Duration;

/// How long a proxy waits for the coordinator's answer before it routes without one.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a proxy checks that a replica answers, and how long it waits for that. Its pings go by the same, and when
/// one fails, the proxy puts its open questions to another replica.
pub(crate) const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
pub(crate) const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_millis(1800);
/// How long a request waits for the answer to an earlier one with the same new id, once the pods have changed.
pub(crate) const FIRST_ANSWER_PATIENCE: Duration = Duration::from_secs(9);
/// How long a routing change usually takes to reach a proxy.
pub const REACH: Duration = Duration::from_millis(750);
/// How long it usually takes from the start of a drain until the stand-in that it calls for has reached a waypoint.
pub(crate) const STAND_IN_REACH: Duration = Duration::from_millis(1500);
/// How long an answer waits for the store.
pub(crate) const WRITE_PATIENCE: Duration = Duration::from_millis(500);
/// A process that stood still for this long may have had requests routed without it.
pub(crate) const STALL: Duration = Duration::from_millis(1500);
/// How often each thread that serves proxies checks that it has not fallen that far behind.
pub(crate) const LAG_PROBE: Duration = Duration::from_millis(200);

/// How often the coordinator pings a silent connection, and how long it waits for the reply.
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(30);
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(20);
/// By then, the coordinator has noticed that a proxy can no longer reach it.
pub(crate) const LOST_PROXY_NOTICED: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT).saturating_add(STALL);

/// How long the answer to a hook waits for news while sessions hold the pod.
pub(crate) const HOOK_LONG_POLL: Duration = Duration::from_secs(2);
/// How long a hook's report counts as evidence.
pub(crate) const HOOK_REPORT_TTL: Duration = Duration::from_secs(3);

/// How often a replica sends its heartbeat.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
pub(crate) const HEARTBEAT_IN_A_DRAIN: Duration = Duration::from_millis(100);
/// How long a heartbeat counts as evidence about a drain.
pub(crate) const HEARTBEAT_TTL: Duration = Duration::from_secs(1);
/// While a replica has said nothing for this long, no session expires.
pub(crate) const SILENT_AFTER: Duration = Duration::from_millis(2500);
/// A replica that has said nothing for this long is dead, and what it alone knew is lost.
pub const DEAD_AFTER: Duration = Duration::from_secs(5);

/// How long another replica's word for a pod lasts, should that replica die without taking it back.
pub(crate) const PEERS_POD_TTL: Duration = Duration::from_secs(3600);
/// How often a replica repeats that word for each of its pods.
pub(crate) const REPEAT_PODS_EVERY: Duration = Duration::from_secs(1500);

/// How long a proxy routes a session after it last heard from the coordinator, by a grant or by a check-in.
pub const TRUST: Duration = Duration::from_secs(5);
/// A lease lasts this part of the Service's `idle-timeout`, up to a limit.
pub(crate) const LEASES_PER_IDLE_TIMEOUT: u32 = 10;
pub(crate) const LONGEST_LEASE: Duration = Duration::from_secs(3600);
/// How long a worker waits for the answer to a check-in. `leases.lua` has the same figure.
const CHECK_IN_TIMEOUT: Duration = Duration::from_millis(500);
/// An answer repeats what became void this long before the worker's last check-in. The replica that answered that one may
/// not have known it yet, and a grant may have been on its way.
pub(crate) const CHECK_IN_OVERLAP: Duration = Duration::from_secs(5);
/// The shortest `idle-timeout` with which proxies may use their cache. The coordinator does not see the end of a
/// request that the cache routed, so a session must not lapse in the time that one takes.
pub(crate) const SHORTEST_CACHED_IDLE: Duration = Duration::from_secs(60);

const fn is_shorter(first: Duration, second: Duration) -> bool {
    first.as_millis() < second.as_millis()
}

const _: () = {
    assert!(is_shorter(REACH, MESSAGE_TIMEOUT) && is_shorter(WRITE_PATIENCE, MESSAGE_TIMEOUT));
    assert!(is_shorter(STAND_IN_REACH.saturating_add(WRITE_PATIENCE), MESSAGE_TIMEOUT));
    assert!(is_shorter(HOOK_LONG_POLL, HOOK_REPORT_TTL));
    assert!(is_shorter(HEARTBEAT_IN_A_DRAIN, HEARTBEAT_TTL) && is_shorter(HEARTBEAT_TTL, DEAD_AFTER));
    assert!(is_shorter(HEARTBEAT, SILENT_AFTER) && is_shorter(SILENT_AFTER, DEAD_AFTER));
    assert!(is_shorter(STALL.saturating_add(LAG_PROBE), HEALTH_CHECK_TIMEOUT));
    assert!(is_shorter(HEALTH_CHECK_INTERVAL.saturating_add(HEALTH_CHECK_TIMEOUT), MESSAGE_TIMEOUT));
    assert!(is_shorter(REPEAT_PODS_EVERY.saturating_mul(2), PEERS_POD_TTL));
    assert!(is_shorter(TRUST.saturating_mul(LEASES_PER_IDLE_TIMEOUT), SHORTEST_CACHED_IDLE));
    assert!(is_shorter(
        MESSAGE_TIMEOUT.saturating_add(HEARTBEAT_TTL).saturating_add(CHECK_IN_TIMEOUT),
        CHECK_IN_OVERLAP
    ));
};
