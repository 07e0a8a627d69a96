//! The filter chain, as JSON. The EnvoyFilter and our own xDS both get it from here.
//!
//! `enter` drops a client's copies of our headers and names the service; `cache` (Lua) or else `ask` (ext_proc)
//! names the owner; `pin` (stateful_session) routes to it; the virtual host drops the headers again.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::{cache, health};
use crate::drain::model::ServiceSpec;
use crate::drain::placement::Target;
use crate::session::carrier::SOURCE_HEADER;
use crate::session::reading::PREFLIGHT_HEADER;
use crate::session::verdict::{END_HEADER, fields_needed};
use crate::timing::{FIRST_ANSWER_PATIENCE, HEALTH_CHECK_INTERVAL, HEALTH_CHECK_TIMEOUT, MESSAGE_TIMEOUT};

pub const OWNER_HEADER: &str = "x-dk-owner";
pub const SERVICE_HEADER: &str = "x-dk-service";
/// Removed from a request by `enter`, and again by a virtual host that has the slots on.
pub const OWN_HEADERS: [&str; 2] = [OWNER_HEADER, SERVICE_HEADER];
pub const NO_RETRY_HEADER: &str = "x-envoy-max-retries";
/// The cluster that leads to the coordinator, and the namespace of our cluster metadata.
pub const COORDINATOR: &str = "drainkeeper";
/// A pin reaches a draining owner, and one that outlier detection has ejected.
pub const PINNABLE: [&str; 5] = ["UNKNOWN", "HEALTHY", "DEGRADED", "DRAINING", "UNHEALTHY"];

/// The caller's address, for `source-ip`.
pub(super) const SOURCE_ATTRIBUTE: &str = "source.address";

/// The field of an ext_proc call that is the same in all its attempts: when its request began, in nanoseconds.
pub(crate) const STAMP_HEADER: &str = "x-dk-stamp";
/// How many times a proxy may put one question.
pub(super) const ATTEMPTS: usize = 6;

const ENTER: &str = "drainkeeper.enter";
const CACHE: &str = "drainkeeper.cache";
const ASK: &str = "drainkeeper.ask";
const PIN: &str = "drainkeeper.pin";
pub(crate) const SLOTS: [&str; 4] = [ENTER, CACHE, ASK, PIN];

pub(super) const HEADER_MUTATION: &str = "envoy.extensions.filters.http.header_mutation.v3.HeaderMutation";
pub(super) const WITH_MATCHER: &str = "envoy.extensions.common.matching.v3.ExtensionWithMatcher";
pub(super) const EXT_PROC: &str = "envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor";
const STATEFUL_SESSION: &str = "envoy.extensions.filters.http.stateful_session.v3.StatefulSession";
pub(super) const LUA: &str = "envoy.extensions.filters.http.lua.v3.Lua";

/// What every service needs to see of an exchange.
const COMMON_FIELDS: [&str; 8] =
    [":method", ":status", "content-type", "grpc-status", PREFLIGHT_HEADER, END_HEADER, SERVICE_HEADER, OWNER_HEADER];

/// The filter slots that a listener holds, each off until a virtual host turns it on.
///
/// Frozen: any change here drains every listener in the mesh, and so cuts its long streams.
pub fn stub() -> Vec<Value> {
    let type_urls = [HEADER_MUTATION, WITH_MATCHER, EXT_PROC, STATEFUL_SESSION, LUA].map(type_url);
    let slot = |name: &str| {
        // The default does nothing. Without one, a missing body is a 500 for every request.
        let source = json!({ "config_source": { "ads": {} }, "type_urls": type_urls, "default_config": nothing() });
        json!({ "name": name, "disabled": true, "config_discovery": source })
    };
    SLOTS.map(slot).into()
}

/// The fields of a virtual host that turn the slots on. Any per-filter config of a known type does.
pub fn enable() -> Value {
    let on = typed(&format!("{HEADER_MUTATION}PerRoute"), json!({}));
    let slots: Map<String, Value> = SLOTS.into_iter().map(|name| (name.to_owned(), on.clone())).collect();
    json!({ "typed_per_filter_config": slots, "request_headers_to_remove": OWN_HEADERS })
}

/// The slots' bodies by name. They come by ECDS, and can change under open streams.
pub fn bodies<'a>(services: impl IntoIterator<Item = &'a ServiceSpec>, cached: bool) -> Vec<(&'static str, Value)> {
    let profiles: BTreeSet<BTreeSet<String>> = services.into_iter().map(|spec| fields_needed(&spec.settings)).collect();
    let all: BTreeSet<String> = profiles.iter().flatten().cloned().collect();
    let narrower = profiles.iter().filter(|fields| **fields != all);
    let mut asks: Vec<(Value, Value)> =
        narrower.map(|fields| (json!({ "suffix": profile(fields) }), ext_proc(fields))).collect();
    // Clusters and bodies reach a proxy separately, so for a moment a cluster may name a profile that is not here.
    asks.push((json!({ "suffix": ";" }), ext_proc(&all)));

    let name_service = json!({ "key": SERVICE_HEADER, "value": format!("%UPSTREAM_CLUSTER_RAW%|%CLUSTER_METADATA({COORDINATOR}:service)%") });
    let mut on_request = OWN_HEADERS.map(|name| json!({ "remove": name })).to_vec();
    on_request.push(json!({ "append": { "header": name_service } }));
    let enter = json!({
        "request_mutations": on_request,
        "response_mutations": [{ "remove": OWNER_HEADER }, { "remove": END_HEADER }],
    });
    let state = typed(
        "envoy.extensions.http.stateful_session.header.v3.HeaderBasedSessionState",
        json!({ "name": OWNER_HEADER }),
    );
    let pin = json!({ "session_state": { "name": "envoy.http.stateful_session.header", "typed_config": state } });
    let script = json!({ "default_source_code": { "inline_string": cache::SCRIPT }, "clear_route_cache": false });
    vec![
        (ENTER, typed(HEADER_MUTATION, json!({ "mutations": enter }))),
        (CACHE, if cached { typed(LUA, script) } else { nothing() }),
        (ASK, by_service(asks)),
        (PIN, typed(STATEFUL_SESSION, pin)),
    ]
}

/// The cluster metadata by which a service opts in: its name, its rules for the cache, and the fields that may
/// leave the proxy for it.
pub fn cluster_metadata(spec: &ServiceSpec) -> Value {
    json!({ "service": format!("{}|{}{}", spec.name, cache::rules(&spec.settings), profile(&fields_needed(&spec.settings))) })
}

/// Reads what `enter` wrote: the cluster's name, `outbound|PORT|SUBSET|HOST`, and then its [`cluster_metadata`].
pub fn target_named(header: &str) -> Option<Target> {
    let mut parts = header.split('|').skip(1);
    let (port, subset) = (parts.next()?.parse().ok()?, parts.next()?.into());
    Some(Target { port, subset, service: parts.nth(1)?.into() })
}

/// How many proxies there are, which decides how often each may check on the coordinator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Crowd {
    Few,
    Mesh,
}

/// With this much added to its interval, a health check still fails before a proxy gives up on its question.
const MESH_JITTER_PERCENT: u32 = 20;

/// Hosts and ports. A tier is used only while none before it answers.
pub type Tier = Vec<(String, u16)>;

/// The cluster that leads to the coordinator.
pub fn coordinator_cluster(tiers: &[Tier], crowd: Crowd) -> Value {
    let (retry, unused) = if crowd == Crowd::Few { ("0.05s", "0.5s") } else { ("1s", "10s") };
    // A failed health check closes no HTTP connection, but an unanswered ping does. The proxy then puts its open questions
    // to another replica before they time out. In a mesh, only a connection that is in use is pinged that often.
    let pings = json!({
        "interval": if crowd == Crowd::Few { seconds(HEALTH_CHECK_INTERVAL) } else { "30s".into() },
        "connection_idle_interval": "0.1s",
        "timeout": seconds(HEALTH_CHECK_TIMEOUT),
    });
    let mut cluster = grpc_cluster(COORDINATOR, tiers, pings);
    // Each open request holds one stream, and the default limit of 1,024 would silently unpin the rest.
    let unlimited = json!({ "max_connections": u32::MAX, "max_requests": u32::MAX, "max_pending_requests": u32::MAX, "max_retries": u32::MAX });
    cluster["circuit_breakers"] = json!({ "thresholds": [unlimited] });
    // An older release does not have the path, and is healthy whatever it answers.
    cluster["health_checks"] = json!([{
        "http_health_check": { "path": health::PATH, "codec_client_type": "HTTP2", "expected_statuses": [{ "start": 200, "end": 500 }] },
        "timeout": seconds(HEALTH_CHECK_TIMEOUT),
        "interval": seconds(HEALTH_CHECK_INTERVAL),
        "unhealthy_threshold": 1,
        "healthy_threshold": 1,
        "unhealthy_interval": retry,
        "no_traffic_interval": retry,
        "no_traffic_healthy_interval": unused,
    }]);
    if crowd == Crowd::Mesh {
        // Proxies get this cluster at the same moment, and would go on checking in step.
        cluster["health_checks"][0]["interval_jitter_percent"] = MESH_JITTER_PERCENT.into();
        // Envoy tells a cluster that is in use by one of its counters, and Istio keeps only those with certain prefixes.
        // Under its own name this cluster would always count as idle.
        cluster["alt_stat_name"] = "xds-grpc-drainkeeper".into();
    }
    cluster["common_lb_config"] = json!({ "healthy_panic_threshold": { "value": 0 }, "update_merge_window": "0s" });
    cluster
}

pub(super) fn grpc_cluster(name: &str, tiers: &[Tier], keepalive: Value) -> Value {
    let endpoint = |(host, port): &(String, u16)| json!({ "endpoint": { "address": { "socket_address": { "address": host, "port_value": port } } } });
    let literal = tiers.iter().flatten().all(|(host, _)| host.parse::<std::net::IpAddr>().is_ok());
    let keepalive = json!({ "connection_keepalive": keepalive });
    let tier = |(priority, servers): (usize, &Tier)| json!({ "priority": priority, "lb_endpoints": servers.iter().map(endpoint).collect::<Vec<_>>() });
    let options = typed(HTTP_OPTIONS, json!({ "explicit_http_config": { "http2_protocol_options": keepalive } }));
    json!({
        "name": name,
        "type": if literal { "STATIC" } else { "STRICT_DNS" },
        "dns_lookup_family": "V4_PREFERRED",
        "connect_timeout": "1s",
        "typed_extension_protocol_options": { HTTP_OPTIONS: options },
        "load_assignment": {
            "cluster_name": name,
            "endpoints": tiers.iter().enumerate().map(tier).collect::<Vec<_>>(),
            "policy": { "overprovisioning_factor": 10_000 },
        },
    })
}

pub(super) const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";

/// `fields` with its `@type`.
pub fn typed(name: &str, mut fields: Value) -> Value {
    fields["@type"] = type_url(name).into();
    fields
}

pub(super) fn type_url(name: &str) -> String {
    format!("type.googleapis.com/{name}")
}

fn seconds(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f32())
}

pub(super) fn nothing() -> Value {
    typed(HEADER_MUTATION, json!({}))
}

fn profile(fields: &BTreeSet<String>) -> String {
    format!("|{};", fields.iter().map(String::as_str).collect::<Vec<_>>().join(","))
}

pub(super) fn ext_proc(fields: &BTreeSet<String>) -> Value {
    let allowed =
        COMMON_FIELDS.into_iter().chain(fields.iter().map(String::as_str).filter(|name| *name != SOURCE_HEADER));
    let elsewhere = typed("envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate", json!({}));
    // A replica that has just died is still in the cluster until its health check fails. One that is behind the
    // others answers 503 to an id that it does not know.
    let retry = json!({
        "retry_on": "connect-failure,refused-stream,reset,5xx",
        "num_retries": ATTEMPTS - 1,
        "retry_back_off": { "base_interval": "0.002s", "max_interval": "0.01s" },
        "retry_host_predicate": [{ "name": "envoy.retry_host_predicates.previous_hosts", "typed_config": elsewhere }],
        "host_selection_retry_max_attempts": 3,
    });
    let stamp = json!({ "key": STAMP_HEADER, "value": "%START_TIME(%s%9f)%" });
    let mut config = json!({
        "grpc_service": { "envoy_grpc": { "cluster_name": COORDINATOR }, "retry_policy": retry, "initial_metadata": [stamp] },
        "failure_mode_allow": true,
        "message_timeout": seconds(MESSAGE_TIMEOUT),
        "max_message_timeout": seconds(FIRST_ANSWER_PATIENCE + MESSAGE_TIMEOUT),
        // Asking for trailers keeps the stream open until the request ends, which is how streams are counted.
        "processing_mode": { "request_header_mode": "SEND", "response_header_mode": "SEND", "response_trailer_mode": "SEND" },
        // Bodies are off. The coordinator asks for the few in which it expects an id.
        "allow_mode_override": true,
        "response_attributes": ["upstream.address", "upstream.local_address"],
        "forward_rules": { "allowed_headers": { "patterns": allowed.map(|name| json!({ "exact": name })).collect::<Vec<_>>() } },
        "mutation_rules": { "allow_expression": { "regex": format!("^{NO_RETRY_HEADER}$") } },
    });
    if fields.contains(SOURCE_HEADER) {
        config["request_attributes"] = json!([SOURCE_ATTRIBUTE]);
    }
    typed(EXT_PROC, config)
}

/// Runs the first filter whose pattern fits the service header, and none for a cluster that is not ours.
fn by_service(choices: Vec<(Value, Value)>) -> Value {
    let input = typed("envoy.type.matcher.v3.HttpRequestHeaderMatchInput", json!({ "header_name": SERVICE_HEADER }));
    first_that_fits(&input, choices)
}

/// Runs the first filter whose pattern fits `input`, if any does.
pub(super) fn first_that_fits(input: &Value, choices: Vec<(Value, Value)>) -> Value {
    let matcher = |(pattern, filter): (Value, Value)| {
        let run = json!({ "typed_config": { "name": "drainkeeper", "typed_config": filter } });
        let run = typed("envoy.extensions.filters.http.composite.v3.ExecuteFilterAction", run);
        json!({
            "predicate": { "single_predicate": { "input": { "name": "service", "typed_config": input }, "value_match": pattern } },
            "on_match": { "action": { "name": "run", "typed_config": run } },
        })
    };
    let composite = typed("envoy.extensions.filters.http.composite.v3.Composite", json!({}));
    let config = json!({
        "extension_config": { "name": "composite", "typed_config": composite },
        "xds_matcher": { "matcher_list": { "matchers": choices.into_iter().map(matcher).collect::<Vec<_>>() } },
    });
    typed(WITH_MATCHER, config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::settings::settings;

    #[test]
    fn the_stub_is_frozen() {
        insta::assert_snapshot!(serde_json::to_string_pretty(&stub()).unwrap());
    }

    #[test]
    fn one_services_cookies_do_not_leave_the_proxy_for_anothers_sake() {
        let spec = |name: &str, session| ServiceSpec {
            name: name.into(),
            settings: settings(&[("session", session)]),
            ..Default::default()
        };
        let (by_header, by_cookie) = (spec("a/chat", "header:sid"), spec("a/shop", "cookie:sid"));
        let named = cluster_metadata(&by_header)["service"].as_str().unwrap().to_owned();
        let target = target_named(&format!("outbound|80|v1|chat.a.svc|{named}"));
        assert_eq!(target, Some(Target { service: by_header.name.clone(), port: 80, subset: "v1".into() }));

        let ask = &bodies([&by_header, &by_cookie], true)[2].1;
        let fits = |m: &&Value| {
            m["predicate"]["single_predicate"]["value_match"]["suffix"].as_str().is_some_and(|s| named.ends_with(s))
        };
        let chosen = ask["xds_matcher"]["matcher_list"]["matchers"].as_array().unwrap().iter().find(fits).unwrap();
        let filter = chosen["on_match"].to_string();
        assert!(filter.contains("\"sid\"") && !filter.contains("cookie") && !filter.contains(":path"), "{filter}");
    }
}
