//! The filter chain of a waypoint, the proxy that ambient mode puts in front of a Service.
//!
//! `enter` notes the route's cluster; `ask` (ext_proc) has the coordinator name the owner; `pin` redirects the tunnel to it,
//! whichever host the balancer picks. A redirect can reach any pod, and each body arrives by itself. So every step reads only
//! filter state or metadata, which no caller and no backend can write, and a missing body means no pin.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::chain::{
    self, EXT_PROC, HEADER_MUTATION, LUA, OWN_HEADERS, WITH_MATCHER, first_that_fits, nothing, type_url, typed,
};
use crate::drain::model::ServiceSpec;
use crate::session::verdict::fields_needed;

const ENTER: &str = "drainkeeper.waypoint.enter";
/// Empty. The stub cannot gain a slot later.
const CACHE: &str = "drainkeeper.waypoint.cache";
const ASK: &str = "drainkeeper.waypoint.ask";
const PIN: &str = "drainkeeper.waypoint.pin";

const SET_FILTER_STATE: &str = "envoy.extensions.filters.http.set_filter_state.v3.Config";

const CLUSTER_STATE: &str = "drainkeeper.cluster";
/// The owner as text, for the tunnel's CONNECT request.
const OWNER_STATE: &str = "drainkeeper.owner";
/// Where the tunnel is opened to. It is part of the pool's key, so each owner has its own connections.
const DESTINATION_STATE: &str = "envoy.network.transport_socket.original_dst_address";

/// The field of a waypoint's ext_proc call that names the route's cluster. No other proxy sends it.
pub(super) const CLUSTER_FIELD: &str = "x-dk-waypoint-cluster";
/// The namespace and the key of the metadata in which the coordinator names the owner.
pub(super) const OWNER_METADATA: (&str, &str) = ("drainkeeper.waypoint", "owner");
/// Where `pin` redirected the tunnel to, if it did.
pub(super) const REDIRECT_ATTRIBUTE: &str = "filter_state['drainkeeper.owner']";
/// True in a mesh of several networks, where Istio sets the destination itself and `pin` could not.
pub(super) const TAKEN_ATTRIBUTE: &str = "'envoy.network.transport_socket.original_dst_address' in filter_state";

/// Keeps each pattern well under Istio's limit on the size of a regular expression.
const SERVICES_PER_PATTERN: usize = 100;

/// The filter slots that a waypoint holds. They are on for every Service, since no patch reaches a virtual host that has a
/// route attached.
///
/// Frozen, like [`tunnel_stub`]: any change cuts the long streams of every waypoint.
pub(crate) fn stub() -> Vec<Value> {
    let type_urls = [HEADER_MUTATION, WITH_MATCHER, EXT_PROC, SET_FILTER_STATE, LUA].map(type_url);
    let source = json!({ "config_source": { "ads": {} }, "type_urls": type_urls, "default_config": nothing() });
    [ENTER, CACHE, ASK, PIN].map(|name| json!({ "name": name, "config_discovery": source })).into()
}

/// The change to the filter that opens tunnels. ztunnel refuses a CONNECT that names another pod than the one dialled.
pub(crate) fn tunnel_stub() -> Value {
    let hostname = format!("%CEL('{OWNER_STATE}' in filter_state ? {REDIRECT_ATTRIBUTE} : destination.address)%");
    let config = json!({ "tunneling_config": { "hostname": hostname } });
    json!({ "typed_config": typed("envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy", config) })
}

/// The slots' bodies by name.
pub(crate) fn bodies(services: &[&ServiceSpec], domain: &str) -> Vec<(&'static str, Value)> {
    let mut by_fields: BTreeMap<BTreeSet<String>, Vec<String>> = BTreeMap::new();
    for spec in services {
        let host = format!("{}.{}", spec.name.name, spec.name.namespace);
        by_fields.entry(fields_needed(&spec.settings)).or_default().push(host);
    }
    let pattern = |hosts: &[String]| {
        let regex = format!(r"[^|]*\|[^|]*\|[^|]*\|(?:{}).svc.{domain}", hosts.join("|")).replace('.', r"\.");
        json!({ "safe_regex": { "google_re2": {}, "regex": regex } })
    };
    let asks = by_fields
        .iter()
        .flat_map(|(fields, hosts)| hosts.chunks(SERVICES_PER_PATTERN).map(|hosts| (pattern(hosts), ask(fields))));
    let input =
        typed("envoy.extensions.matching.common_inputs.network.v3.FilterStateInput", json!({ "key": CLUSTER_STATE }));

    let cluster = state(CLUSTER_STATE, "%UPSTREAM_CLUSTER_RAW%");
    let owner = format!("%DYNAMIC_METADATA({}:{})%", OWNER_METADATA.0, OWNER_METADATA.1);
    let mut redirect = [state(DESTINATION_STATE, &owner), state(OWNER_STATE, &owner)];
    redirect.iter_mut().for_each(|state| state["shared_with_upstream"] = "ONCE".into());
    let set = |states: &[Value]| typed(SET_FILTER_STATE, json!({ "on_request_headers": states }));
    let bodies = match services {
        [] => [nothing(), nothing(), nothing()],
        _ => [set(&[cluster]), first_that_fits(&input, asks.collect()), set(&redirect)],
    };
    [ENTER, ASK, PIN].into_iter().zip(bodies).chain([(CACHE, nothing())]).collect()
}

fn state(key: &str, format: &str) -> Value {
    let format = json!({ "omit_empty_values": true, "text_format_source": { "inline_string": format } });
    let factory = if key == DESTINATION_STATE { key } else { "envoy.string" };
    json!({ "object_key": key, "factory_key": factory, "format_string": format, "skip_if_empty": true })
}

/// A sidecar's question, with filter state and metadata in place of our headers.
fn ask(fields: &BTreeSet<String>) -> Value {
    let mut config = chain::ext_proc(fields);
    let cluster = json!({ "key": CLUSTER_FIELD, "value": format!("%FILTER_STATE({CLUSTER_STATE}:PLAIN)%") });
    append(&mut config["grpc_service"]["initial_metadata"], cluster);
    append(&mut config["request_attributes"], TAKEN_ATTRIBUTE.into());
    append(&mut config["response_attributes"], REDIRECT_ATTRIBUTE.into());
    if let Some(allowed) = config["forward_rules"]["allowed_headers"]["patterns"].as_array_mut() {
        allowed.retain(|pattern| OWN_HEADERS.iter().all(|name| pattern["exact"] != *name));
    }
    config["metadata_options"] = json!({ "receiving_namespaces": { "untyped": [OWNER_METADATA.0] } });
    config
}

/// Makes the list if there is none.
fn append(list: &mut Value, item: Value) {
    *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::settings::settings;

    #[test]
    fn the_stub_is_frozen() {
        insta::assert_snapshot!(serde_json::to_string_pretty(&(tunnel_stub(), stub())).unwrap());
    }

    #[test]
    fn no_body_reads_a_header_of_ours_and_each_service_sends_only_its_own_fields() {
        let spec = |name: &str, session| ServiceSpec {
            name: name.into(),
            settings: settings(&[("session", session)]),
            ..Default::default()
        };
        let bodies = bodies(&[&spec("a/chat", "header:sid"), &spec("a/shop", "cookie:sid")], "cluster.local");
        let text = json!(bodies).to_string();
        assert!(["%REQ", "HeaderMatchInput"].iter().chain(&OWN_HEADERS).all(|it| !text.contains(it)), "{text}");

        let matchers = bodies[1].1["xds_matcher"]["matcher_list"]["matchers"].as_array().unwrap();
        let sends_cookies = |host: &str| {
            let regex = format!(r"[^|]*\|[^|]*\|[^|]*\|(?:{host}\.a)\.svc\.cluster\.local");
            let fits = |it: &&Value| it["predicate"]["single_predicate"]["value_match"]["safe_regex"]["regex"] == regex;
            matchers.iter().find(fits).unwrap()["on_match"].to_string().contains("cookie")
        };
        assert_eq!(["chat", "shop"].map(sends_cookies), [false, true]);
    }
}
