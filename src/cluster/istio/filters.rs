//! The three EnvoyFilters. The stub, which never changes, inserts filter slots into each proxy's filter chain. The
//! second gives each slot its configuration (its body), and the third turns the filters on for the labelled Services.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::budget::VirtualHosts;
use super::routes::{ANY_HOST, RouteTargets};
use super::{Host, full_host};
use crate::cluster::index::Index;
use crate::cluster::objects::{Kind, MADE_BY_LABEL, Object};
use crate::cluster::service::ServiceInfo;
use crate::cluster::{US, name_of};
use crate::drain::model::{Name, ServiceSpec};
use crate::envoy::chain::{self, Crowd, typed};

const CONTEXTS: [&str; 2] = ["SIDECAR_OUTBOUND", "GATEWAY"];
const BODIES: &str = "drainkeeper-filters";
pub(crate) const OPT_IN: &str = "drainkeeper-services";
pub(crate) const STUB: &str = "drainkeeper-stub";

/// Where the filters go, and how proxies reach us.
#[derive(Clone, Debug)]
pub struct Mesh {
    /// The root namespace, or the namespaces that the user has limited us to.
    pub namespaces: Vec<String>,
    /// The DNS name that resolves to every replica, so that a proxy can tell a dead one from the others.
    pub replicas: String,
    /// The address of the coordinator's Service, for when the cluster's DNS is down or out of date.
    pub coordinator: SocketAddr,
    pub cache: bool,
    /// The certificate of drainkeeper's authority, in PEM.
    pub authority: String,
}

/// Builds the EnvoyFilters. Their names sort in the order in which they must be created, and they are removed in
/// reverse.
pub fn filters(mesh: &Mesh, index: &Index, services: &[&ServiceSpec]) -> Vec<Object> {
    filters_on(VirtualHosts::Named, mesh, index, services)
}

pub(super) fn filters_on(hosts: VirtualHosts, mesh: &Mesh, index: &Index, services: &[&ServiceSpec]) -> Vec<Object> {
    let bodies = bodies(mesh, chain::bodies(services.iter().copied(), mesh.cache), &CONTEXTS);
    let patches = [(BODIES, bodies), (OPT_IN, opt_in(hosts, index, services)), (STUB, stub())];
    let in_namespace = |namespace: &String| {
        let sidecars =
            patches.iter().map(|(name, patches)| filter(namespace, name, json!({ "configPatches": patches })));
        sidecars.collect::<Vec<_>>()
    };
    mesh.namespaces.iter().flat_map(in_namespace).collect()
}

pub(super) fn filter(namespace: &str, name: &str, spec: Value) -> Object {
    // `istioctl analyze` asks for a priority, but a new one could reorder filters, which cuts streams.
    let metadata = json!({ "annotations": { "galley.istio.io/analyze-suppress": "IST0151" } });
    Object::new(Kind::EnvoyFilter, Name::new(namespace, name), json!({ "metadata": metadata, "spec": spec }))
}

/// The names of our EnvoyFilters in the cluster.
pub(crate) async fn existing(client: &Client) -> kube::Result<BTreeSet<Name>> {
    let all: Api<DynamicObject> = Api::all_with(client.clone(), &Kind::EnvoyFilter.resource());
    let ours = ListParams::default().labels(&format!("{MADE_BY_LABEL}={US}"));
    Ok(all.list_metadata(&ours).await?.iter().map(name_of).collect())
}

/// The EnvoyFilters that `namespaces` should have, and do not.
pub(crate) fn missing(namespaces: &[impl AsRef<str>], existing: &BTreeSet<Name>) -> impl Iterator<Item = Name> {
    let wanted = namespaces.iter().flat_map(|it| [BODIES, OPT_IN, STUB].map(|name| Name::new(it.as_ref(), name)));
    wanted.filter(|name| !existing.contains(name))
}

fn stub() -> Vec<Value> {
    let place = |context: &str| json!({ "context": context, "listener": { "filterChain": { "filter": router() } } });
    let slots = |context| {
        chain::stub().into_iter().map(move |slot| patch("HTTP_FILTER", place(context), "INSERT_BEFORE", slot))
    };
    CONTEXTS.into_iter().flat_map(slots).collect()
}

/// Matches the last HTTP filter.
pub(super) fn router() -> Value {
    json!({ "name": "envoy.filters.network.http_connection_manager", "subFilter": { "name": "envoy.filters.http.router" } })
}

/// The patches that give the slots their bodies, and the proxies of `contexts` the cluster that leads to the coordinator.
pub(super) fn bodies(mesh: &Mesh, bodies: Vec<(&str, Value)>, contexts: &[&str]) -> Vec<Value> {
    let agent = json!({
        "api_type": "GRPC",
        "transport_api_version": "V3",
        "set_node_on_first_message_only": true,
        "grpc_services": [{ "envoy_grpc": { "cluster_name": "sds-grpc" } }],
    });
    let own_certificate = json!({
        "name": "default",
        "sds_config": { "resource_api_version": "V3", "initial_fetch_timeout": "0s", "api_config_source": agent },
    });
    let tls = json!({ "common_tls_context": {
        "alpn_protocols": ["h2"],
        "tls_params": { "tls_maximum_protocol_version": "TLSv1_3" },
        "validation_context": { "trusted_ca": { "inline_string": mesh.authority } },
        "tls_certificate_sds_secret_configs": [own_certificate],
    } });
    // Keep this cluster the same from one release to the next: when a cluster changes, Envoy resets the calls that it
    // carries.
    let port = mesh.coordinator.port();
    let tiers = [vec![(mesh.replicas.clone(), port)], vec![(mesh.coordinator.ip().to_string(), port)]];
    let mut cluster = chain::coordinator_cluster(&tiers, Crowd::Mesh);
    let tls = typed("envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext", tls);
    cluster["transport_socket"] = json!({ "name": "envoy.transport_sockets.tls", "typed_config": tls });

    let body = |(name, config)| json!({ "applyTo": "EXTENSION_CONFIG", "patch": { "operation": "ADD", "value": { "name": name, "typed_config": config } } });
    let clusters =
        contexts.iter().map(|context| patch("CLUSTER", json!({ "context": context }), "ADD", cluster.clone()));
    bodies.into_iter().map(body).chain(clusters).collect()
}

fn opt_in(wanted: VirtualHosts, index: &Index, services: &[&ServiceSpec]) -> Vec<Value> {
    let mut patches = Vec::new();
    for spec in services {
        // Set the statuses here, since subset clusters do not get them from the Service's label. Turn off merged
        // updates and the panic threshold, since either would send new sessions to draining pods.
        let balancing = json!({
            "override_host_status": { "statuses": chain::PINNABLE },
            "update_merge_window": "0s",
            "healthy_panic_threshold": { "value": 0 },
        });
        let value = json!({ "metadata": { "filter_metadata": { chain::COORDINATOR: chain::cluster_metadata(spec) } }, "common_lb_config": balancing });
        let mut place = json!({ "cluster": { "service": full_host(&spec.name, index.domain()) } });
        // A gateway that sends through a waypoint picks no pod, so only the waypoint asks.
        if index.service(&spec.name).is_some_and(ServiceInfo::ingress_uses_waypoint) {
            place["context"] = "SIDECAR_OUTBOUND".into();
        }
        patches.push(patch("CLUSTER", place, "MERGE", value));
    }
    let ours: BTreeSet<Host> = services.iter().map(|spec| Host::Service(spec.name.clone())).collect();
    // istiod sends a route to an ExternalName Service to the cluster of the Service that it stands for.
    let is_ours = |host: &Host| index.with_aliased(host).any(|host| ours.contains(&host));
    let leads: Vec<&RouteTargets> = index.leads().filter(|leads| leads.to.iter().any(is_ours)).collect();
    let in_sidecars = virtual_hosts(index, ours.iter().chain(leads.iter().flat_map(|leads| &leads.from)));
    let at_gateways: BTreeSet<String> = leads.iter().flat_map(|leads| leads.at_gateways.iter().cloned()).collect();
    let at_gateways = Some(at_gateways).filter(|domains| !domains.contains(ANY_HOST));
    for (context, field, hosts) in [("SIDECAR_OUTBOUND", "name", in_sidecars), ("GATEWAY", "domainName", at_gateways)] {
        let hosts = hosts.filter(|_| wanted == VirtualHosts::Named);
        let one = |host: String| json!({ "context": context, "routeConfiguration": { "vhost": { field: host } } });
        let places =
            hosts.map_or_else(|| vec![json!({ "context": context })], |hosts| hosts.into_iter().map(one).collect());
        patches.extend(places.into_iter().map(|place| patch("VIRTUAL_HOST", place, "MERGE", chain::enable())));
    }
    patches
}

/// The names of the sidecars' virtual hosts for `hosts`. `None` if we cannot name them all.
fn virtual_hosts<'a>(index: &Index, hosts: impl Iterator<Item = &'a Host>) -> Option<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for host in hosts {
        let Host::Service(name) = host else { return None };
        let ports = &index.service(name)?.ports;
        names.extend(ports.iter().map(|port| format!("{}:{}", full_host(name, index.domain()), port.port)));
    }
    Some(names)
}

pub(super) fn patch(target: &str, place: Value, operation: &str, value: Value) -> Value {
    json!({ "applyTo": target, "match": place, "patch": { "operation": operation, "value": value } })
}
