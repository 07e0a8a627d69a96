//! The listeners, routes, clusters and endpoints that a plain Envoy gets.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use envoy_types::pb::envoy::config::cluster::v3::{self as cluster, Cluster};
use envoy_types::pb::envoy::config::core::v3::{self as core, HealthStatus};
use envoy_types::pb::envoy::config::endpoint::v3::{self as endpoint, ClusterLoadAssignment};
use envoy_types::pb::envoy::config::listener::v3::{self as listener, Listener};
use envoy_types::pb::envoy::config::route::v3::route_action::hash_policy::{self, PolicySpecifier};
use envoy_types::pb::envoy::config::route::v3::{self as route, RouteConfiguration};
use envoy_types::pb::envoy::service::runtime::v3::Runtime;
use envoy_types::pb::envoy::r#type::v3::Percent;
use envoy_types::pb::google::protobuf::{Any, Duration, UInt32Value};
use prost::Name;
use serde_json::{Value, json};

use super::chain::{self, HTTP_OPTIONS, typed};
use super::typed::{any, any_of_json, to_struct};
use crate::drain::fleet::{Fleet, Service};
use crate::drain::model::{self, Health, Port, Protocol, ServiceSpec};
use crate::session::carrier::{Carrier, SOURCE_HEADER};

/// Resources by type URL, then by name.
pub type Snapshot = BTreeMap<String, BTreeMap<String, Any>>;

/// What the resources are made from. It is copied out of the fleet, so that they are made outside its lock.
pub(super) struct Inputs {
    services: Vec<(ServiceSpec, Vec<Statuses>)>,
    is_cached: bool,
}

/// Of the pods at one port of a service.
type Statuses = BTreeMap<SocketAddr, HealthStatus>;

impl Inputs {
    pub fn of_all(fleet: &Fleet) -> Self {
        Self::of(fleet, fleet.services().map(|service| &service.spec.name))
    }

    pub fn of<'a>(fleet: &Fleet, names: impl IntoIterator<Item = &'a model::Name>) -> Self {
        let copy = |service: &Service| {
            (service.spec.clone(), service.spec.ports.iter().map(|port| statuses(fleet, service, port)).collect())
        };
        let services = names.into_iter().filter_map(|name| fleet.service(name)).map(copy).collect();
        Self { services, is_cached: fleet.policy().cache }
    }

    fn ports(&self) -> impl Iterator<Item = (&ServiceSpec, &Port, &Statuses)> {
        self.services
            .iter()
            .flat_map(|(spec, all)| spec.ports.iter().zip(all).map(move |(port, statuses)| (spec, port, statuses)))
    }
}

/// `minor` is that of the proxy's version, 1.MINOR.
pub fn snapshot(fleet: &Fleet, minor: u32) -> Snapshot {
    all_resources(&Inputs::of_all(fleet), minor)
}

pub(super) fn all_resources(inputs: &Inputs, minor: u32) -> Snapshot {
    let mut snapshot = Snapshot::new();
    let mut add = |name: &str, resource: Any| {
        snapshot.entry(resource.type_url.clone()).or_default().insert(name.into(), resource);
    };
    // Or it leaves a quiet stream out of its load reports. A later Envoy has no such flag, and complains of it.
    let flags =
        if minor <= 36 { json!({ "envoy.reloadable_features.report_load_with_rq_issued": false }) } else { json!({}) };
    add(chain::COORDINATOR, any(&Runtime { name: chain::COORDINATOR.into(), layer: Some(to_struct(&flags)) }));
    let mut by_address: BTreeMap<SocketAddr, Vec<(&ServiceSpec, &Port)>> = BTreeMap::new();
    for (spec, port, statuses) in inputs.ports() {
        let name = cluster_name(spec, port);
        add(&name, any(&cluster(spec, port)));
        add(&name, any(&endpoints(spec, port, statuses)));
        by_address.entry(port.listen).or_default().push((spec, port));
    }
    for (address, mut users) in by_address {
        users.sort_by_key(|(spec, _)| &spec.name);
        let name = address.to_string();
        // HTTP services share a port by host name. A TCP service gets it only if it is free of those.
        let http: Vec<_> = users.iter().copied().filter(|(_, port)| port.protocol != Protocol::Tcp).collect();
        if http.is_empty() {
            add(&name, any(&listener(address, "envoy.filters.network.tcp_proxy", &tcp_proxy(users[0]))));
        } else {
            add(&name, any(&listener(address, "envoy.filters.network.http_connection_manager", &http_proxy(&name))));
            add(&name, any(&routes(&name, &http)));
        }
    }
    for (name, body) in chain::bodies(inputs.services.iter().map(|(spec, _)| spec), inputs.is_cached) {
        add(name, any(&core::TypedExtensionConfig { name: name.into(), typed_config: Some(any_of_json(&body)) }));
    }
    snapshot
}

/// The endpoints of these services alone.
pub fn endpoints_of<'a>(fleet: &Fleet, names: impl IntoIterator<Item = &'a model::Name>) -> Snapshot {
    endpoint_resources(&Inputs::of(fleet, names))
}

pub(super) fn endpoint_resources(inputs: &Inputs) -> Snapshot {
    let ports =
        inputs.ports().map(|(spec, port, statuses)| (cluster_name(spec, port), any(&endpoints(spec, port, statuses))));
    [(ClusterLoadAssignment::type_url(), ports.collect())].into()
}

/// In the order in which they must be pushed, and whether a response has to list every one of its type.
pub fn types() -> [(String, bool); 6] {
    [
        (Runtime::type_url(), false),
        (Cluster::type_url(), true),
        (ClusterLoadAssignment::type_url(), false),
        (Listener::type_url(), true),
        (core::TypedExtensionConfig::type_url(), false),
        (RouteConfiguration::type_url(), false),
    ]
}

/// In Istio's form, so that ext_proc reads both alike.
pub(super) fn cluster_name(spec: &ServiceSpec, port: &Port) -> String {
    format!("outbound|{}||{}", port.number, spec.name)
}

fn cluster(spec: &ServiceSpec, port: &Port) -> Cluster {
    let versions = match port.protocol {
        Protocol::Http2 => json!({ "explicit_http_config": { "http2_protocol_options": {} } }),
        Protocol::Http1 | Protocol::Tcp => json!({ "explicit_http_config": { "http_protocol_options": {} } }),
        Protocol::Auto => {
            json!({ "use_downstream_protocol_config": { "http_protocol_options": {}, "http2_protocol_options": {} } })
        }
    };
    let hashes = !spec.settings.carriers.is_empty() && port.protocol != Protocol::Tcp;
    let unlimited = Some(UInt32Value { value: u32::MAX });
    let threshold = cluster::circuit_breakers::Thresholds {
        max_connections: unlimited,
        max_pending_requests: unlimited,
        max_requests: unlimited,
        max_retries: unlimited,
        ..Default::default()
    };
    let statuses = chain::PINNABLE.iter().filter_map(|name| HealthStatus::from_str_name(name)).map(i32::from).collect();
    let from_ads = core::ConfigSource {
        config_source_specifier: Some(core::config_source::ConfigSourceSpecifier::Ads(Default::default())),
        ..Default::default()
    };
    Cluster {
        name: cluster_name(spec, port),
        cluster_discovery_type: Some(cluster::cluster::ClusterDiscoveryType::Type(
            cluster::cluster::DiscoveryType::Eds.into(),
        )),
        eds_cluster_config: Some(cluster::cluster::EdsClusterConfig {
            eds_config: Some(from_ads),
            ..Default::default()
        }),
        lb_policy: if hashes { cluster::cluster::LbPolicy::RingHash } else { cluster::cluster::LbPolicy::RoundRobin }
            .into(),
        circuit_breakers: Some(cluster::CircuitBreakers { thresholds: vec![threshold], ..Default::default() }),
        common_lb_config: Some(cluster::cluster::CommonLbConfig {
            healthy_panic_threshold: Some(Percent { value: 0.0 }),
            update_merge_window: Some(Duration::default()),
            override_host_status: Some(core::HealthStatusSet { statuses }),
            ..Default::default()
        }),
        metadata: Some(core::Metadata {
            filter_metadata: [(chain::COORDINATOR.into(), to_struct(&chain::cluster_metadata(spec)))].into(),
            ..Default::default()
        }),
        typed_extension_protocol_options: [(HTTP_OPTIONS.into(), any_of_json(&typed(HTTP_OPTIONS, versions)))].into(),
        ..Default::default()
    }
}

fn statuses(fleet: &Fleet, service: &Service, port: &Port) -> Statuses {
    let name = &service.spec.name;
    // Envoy follows a pin only to one of its endpoints, and a session may be on a pod that only another replica lists.
    let elsewhere = fleet.peers_members(service).filter(|pod| pod.spec().health != Health::Down);
    let addresses = elsewhere.filter_map(|pod| pod.membership(name)?.addresses.get(&port.number));
    let mut statuses: Statuses = addresses.map(|at| (*at, HealthStatus::Draining)).collect();
    for pod in fleet.members(service).filter(|pod| pod.spec().health != Health::Down) {
        let status = match (pod.is_leaving(name) || pod.is_guest(name), pod.spec().health) {
            (true, _) => HealthStatus::Draining,
            (false, Health::Ready) => HealthStatus::Healthy,
            (false, _) => HealthStatus::Unhealthy,
        };
        statuses
            .extend(pod.membership(name).and_then(|member| member.addresses.get(&port.number)).map(|at| (*at, status)));
    }
    statuses
}

fn endpoints(spec: &ServiceSpec, port: &Port, statuses: &Statuses) -> ClusterLoadAssignment {
    let endpoint = |(&at, &status): (&SocketAddr, &HealthStatus)| {
        let host = endpoint::Endpoint { address: Some(address(at)), ..Default::default() };
        let host_identifier = Some(endpoint::lb_endpoint::HostIdentifier::Endpoint(host));
        endpoint::LocalityLbEndpoints {
            // Envoy reports what is in flight by locality, so each pod has one. No balancer here looks at them.
            locality: Some(core::Locality { sub_zone: at.to_string(), ..Default::default() }),
            lb_endpoints: vec![endpoint::LbEndpoint {
                host_identifier,
                health_status: status.into(),
                ..Default::default()
            }],
            ..Default::default()
        }
    };
    ClusterLoadAssignment {
        cluster_name: cluster_name(spec, port),
        endpoints: statuses.iter().map(endpoint).collect(),
        ..Default::default()
    }
}

fn listener(at: SocketAddr, filter: &str, config: &Value) -> Listener {
    let config_type = Some(listener::filter::ConfigType::TypedConfig(any_of_json(config)));
    let filters = vec![listener::Filter { name: filter.into(), config_type }];
    Listener {
        name: at.to_string(),
        address: Some(address(at)),
        filter_chains: vec![listener::FilterChain { filters, ..Default::default() }],
        ..Default::default()
    }
}

/// Names no service, so no change of settings touches the listener.
fn http_proxy(routes: &str) -> Value {
    let mut filters = chain::stub();
    // Every virtual host here is ours.
    filters.iter_mut().for_each(|slot| slot["disabled"] = false.into());
    let router = typed("envoy.extensions.filters.http.router.v3.Router", json!({ "suppress_envoy_headers": true }));
    filters.push(json!({ "name": "envoy.filters.http.router", "typed_config": router }));
    let config = json!({
        "stat_prefix": "drainkeeper",
        "rds": { "route_config_name": routes, "config_source": { "ads": {} } },
        "upgrade_configs": [{ "upgrade_type": "websocket" }],
        "stream_idle_timeout": "0s",
        "server_header_transformation": "PASS_THROUGH",
        "http_filters": filters,
    });
    typed("envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager", config)
}

fn tcp_proxy((spec, port): (&ServiceSpec, &Port)) -> Value {
    let config = json!({ "stat_prefix": "drainkeeper", "cluster": cluster_name(spec, port), "idle_timeout": "0s" });
    typed("envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy", config)
}

fn routes(name: &str, users: &[(&ServiceSpec, &Port)]) -> RouteConfiguration {
    let host = |&(spec, port): &(&ServiceSpec, &Port)| {
        let (short, full) = (&spec.name.name, format!("{}.{}", spec.name.name, spec.name.namespace));
        let mut domains = vec![format!("{full}:*"), format!("{full}.svc*"), full];
        if users.iter().filter(|(other, _)| other.name.name == *short).count() == 1 {
            domains.extend([short.clone(), format!("{short}:*")]);
        }
        if users.len() == 1 {
            domains = vec!["*".into()];
        }
        let everything = Some(route::route_match::PathSpecifier::Prefix("/".into()));
        let route = route::Route {
            r#match: Some(route::RouteMatch { path_specifier: everything, ..Default::default() }),
            action: Some(route::route::Action::Route(action(spec, port))),
            ..Default::default()
        };
        route::VirtualHost {
            name: spec.name.to_string(),
            domains,
            routes: vec![route],
            request_headers_to_remove: chain::OWN_HEADERS.map(String::from).into(),
            ..Default::default()
        }
    };
    RouteConfiguration { name: name.into(), virtual_hosts: users.iter().map(host).collect(), ..Default::default() }
}

fn action(spec: &ServiceSpec, port: &Port) -> route::RouteAction {
    let hash = |carrier: &Carrier| {
        let policy = match carrier.clone() {
            Carrier::Header(name) if name == SOURCE_HEADER => {
                PolicySpecifier::ConnectionProperties(hash_policy::ConnectionProperties { source_ip: true })
            }
            _ if carrier.is_synthetic() => return None,
            Carrier::Header(header_name) => {
                PolicySpecifier::Header(hash_policy::Header { header_name, ..Default::default() })
            }
            Carrier::Query(name) => PolicySpecifier::QueryParameter(hash_policy::QueryParameter { name }),
            Carrier::Cookie(name) => PolicySpecifier::Cookie(cookie_policy(spec, name)),
            _ => return None,
        };
        Some(route::route_action::HashPolicy { policy_specifier: Some(policy), terminal: true })
    };
    route::RouteAction {
        cluster_specifier: Some(route::route_action::ClusterSpecifier::Cluster(cluster_name(spec, port))),
        timeout: Some(Duration::default()),
        hash_policy: spec.settings.carriers.iter().filter_map(hash).collect(),
        // Only what never reached an application is tried again.
        retry_policy: Some(route::RetryPolicy {
            retry_on: "connect-failure,refused-stream".into(),
            num_retries: Some(UInt32Value { value: 2 }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn cookie_policy(spec: &ServiceSpec, name: String) -> hash_policy::Cookie {
    let Some(cookie) = spec.generated_cookie.clone().filter(|cookie| cookie.name == name) else {
        return hash_policy::Cookie { name, ..Default::default() };
    };
    hash_policy::Cookie {
        name,
        ttl: Some(Duration { seconds: cookie.ttl_seconds as i64, nanos: 0 }),
        path: cookie.path,
        attributes: cookie
            .attributes
            .into_iter()
            .map(|(name, value)| hash_policy::CookieAttribute { name, value })
            .collect(),
    }
}

fn address(at: SocketAddr) -> core::Address {
    let port_specifier = Some(core::socket_address::PortSpecifier::PortValue(at.port().into()));
    let socket = core::SocketAddress { address: at.ip().to_string(), port_specifier, ..Default::default() };
    core::Address { address: Some(core::address::Address::SocketAddress(socket)) }
}
