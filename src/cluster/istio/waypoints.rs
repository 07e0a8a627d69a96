//! The waypoints' two EnvoyFilters: a stub that never changes, and the bodies of its slots.

use serde_json::{Value, json};

use super::filters::{self, Mesh, filter, patch, router};
use crate::cluster::index::Index;
use crate::cluster::objects::Object;
use crate::drain::model::{Name, ServiceSpec};
use crate::envoy::waypoint;

/// These sort before the sidecars' filters, and so are made first. An install that stops half way still counts as fresh.
const BODIES: &str = "drainkeeper-ambient-filters";
pub(crate) const STUB: &str = "drainkeeper-ambient-stub";
const CONTEXT: &str = "SIDECAR_INBOUND";
/// The most that Istio takes.
const MAX_TARGETS: usize = 16;
/// The name that istioctl gives a waypoint.
pub(crate) const DEFAULT_NAME: &str = "waypoint";

/// The filters for each of the mesh's namespaces that should have them. `exists` says which of our EnvoyFilters do.
///
/// A new stub cuts the waypoints' long streams, so an upgrade adds it only when told to. Once made, it stays.
pub(crate) fn filters(
    mesh: &Mesh,
    index: &Index,
    services: &[&ServiceSpec],
    exists: impl Fn(Name) -> bool,
) -> Vec<Object> {
    let is_wanted = |namespace: &&String| {
        let has = |name: &str| exists(Name::new(*namespace, name));
        index.adds_waypoint_stub() || has(BODIES) || has(STUB) || !has(filters::STUB)
    };
    let bodies = filters::bodies(mesh, waypoint::bodies(services, index.domain()), &[CONTEXT]);
    let in_namespace = |namespace: &String| {
        [(BODIES, &bodies), (STUB, &stub())].map(|(name, patches)| {
            filter(namespace, name, json!({ "targetRefs": targets(index, namespace), "configPatches": patches }))
        })
    };
    mesh.namespaces.iter().filter(is_wanted).flat_map(in_namespace).collect()
}

pub(crate) fn is_theirs(filter: &Name) -> bool {
    [BODIES, STUB].contains(&filter.name.as_str())
}

/// A whole class can be the target only in the root namespace. A filter with no target would reach the sidecars.
fn targets(index: &Index, namespace: &str) -> Vec<Value> {
    let target = |kind: &str, name: &str| json!({ "group": "gateway.networking.k8s.io", "kind": kind, "name": name });
    if namespace == index.root_namespace() {
        return vec![target("GatewayClass", "istio-waypoint")];
    }
    let others = index.waypoints_in(namespace).into_iter().filter(|name| *name != DEFAULT_NAME);
    [DEFAULT_NAME].into_iter().chain(others).take(MAX_TARGETS).map(|name| target("Gateway", name)).collect()
}

fn stub() -> Vec<Value> {
    let place = |listener: &str, filter: Value| json!({ "context": CONTEXT, "listener": { "name": listener, "filterChain": { "filter": filter } } });
    let tcp_proxy = place("connect_originate", json!({ "name": "envoy.filters.network.tcp_proxy" }));
    let slot = |slot| patch("HTTP_FILTER", place("main_internal", router()), "INSERT_BEFORE", slot);
    let tunnel = patch("NETWORK_FILTER", tcp_proxy, "MERGE", waypoint::tunnel_stub());
    [tunnel].into_iter().chain(waypoint::stub().into_iter().map(slot)).collect()
}
