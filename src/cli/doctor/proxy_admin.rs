//! Asks each of the mesh's proxies which labelled Services it has called, and what it has of our configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;

use super::survey::{Survey, has_proxy, is_ready, items, name_of, stays, text};
use crate::cluster::inject::PROXY;
use crate::cluster::inject::mesh::istio_ports;
use crate::cluster::inject::raw::all_containers;
use crate::cluster::istio::full_host;
use crate::cluster::pod::PodInfo;
use crate::cluster::port_forward::{self, Call};
use crate::drain::model::Name;
use crate::envoy::chain::{self, COORDINATOR};

const AT_ONCE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(15);
/// The routes of a large mesh take tens of megabytes.
const MAX_PAGE_BYTES: usize = 256 << 20;
const ISTIOD_MONITORING_PORT: u16 = 15014;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxyState {
    /// The labelled Services to which it has sent HTTP requests. The other fields are read only if there are any.
    pub calls: BTreeMap<Name, CalledService>,
    /// Whether it has accepted a body for each of our filters.
    pub has_filters: bool,
    pub reaches_coordinator: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CalledService {
    /// Our metadata on each of the Service's clusters that it has used. Empty for a cluster that has none.
    pub settings: BTreeSet<String>,
    /// A listener that leads to those clusters lacks one of our filters.
    pub has_bare_listener: bool,
    /// The virtual hosts that lead to those clusters and have our filters off.
    pub bare_hosts: BTreeSet<String>,
}

pub async fn inspect_all(survey: &Survey, client: &Client) -> BTreeMap<Name, Result<ProxyState, String>> {
    let names = survey.services.iter().map(|service| Name::new(&service.namespace, &service.name));
    let with_cluster_ip =
        names.filter(|it| survey.find("services", it).is_some_and(|it| it["spec"]["clusterIP"] != "None"));
    let hosts: BTreeMap<String, Name> =
        with_cluster_ip.map(|name| (full_host(&name, survey.cluster_domain()), name)).collect();
    let is_proxy =
        |pod: &&Value| has_proxy(pod) && Pod::deserialize(*pod).is_ok_and(|pod| PodInfo::from(&pod).has_proxy);
    let pods = survey.all("pods").filter(|pod| !hosts.is_empty() && stays(pod) && is_ready(pod)).filter(is_proxy);
    let states =
        pods.map(async |pod| (name_of(pod), inspect(client, pod, &hosts).await.map_err(|it| format!("{it:#}"))));
    futures::stream::iter(states).buffer_unordered(AT_ONCE).collect().await
}

/// Leaves out an istiod that cannot be asked.
pub async fn istiod_versions(survey: &Survey, client: &Client) -> BTreeMap<Name, String> {
    let version = async |pod: &Value| {
        Some((name_of(pod), get(client, &name_of(pod), ISTIOD_MONITORING_PORT, "/version").await.ok()?))
    };
    futures::future::join_all(survey.istiods().map(version)).await.into_iter().flatten().collect()
}

async fn get(client: &Client, pod: &Name, port: u16, path: &str) -> anyhow::Result<String> {
    let call = Call { method: http::Method::GET, port, path, max_body_bytes: Some(MAX_PAGE_BYTES), timeout: TIMEOUT };
    let body = port_forward::send(&Api::namespaced(client.clone(), &pod.namespace), &pod.name, &call).await?;
    Ok(String::from_utf8(body.into())?)
}

async fn inspect(client: &Client, pod: &Value, hosts: &BTreeMap<String, Name>) -> anyhow::Result<ProxyState> {
    let container: &Value = all_containers(pod).find(|it| it["name"] == PROXY).unwrap_or(&Value::Null);
    let (name, port) = (name_of(pod), istio_ports(pod, container).admin_port);
    let namespaces: BTreeSet<&str> = hosts.values().map(|service| service.namespace.as_str()).collect();
    let pattern: String = format!(r"{COORDINATOR}|outbound.*\.({})\.svc\..*", Vec::from_iter(namespaces).join("|"));
    let pattern = utf8_percent_encode(&pattern, NON_ALPHANUMERIC);
    let statistics: String = get(client, &name, port, &format!("/clusters?filter={pattern}")).await?;
    if used_clusters(&statistics, hosts).is_empty() {
        return Ok(ProxyState::default());
    }
    let dump = async |query: &str| -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&get(client, &name, port, &format!("/config_dump?resource={query}")).await?)?)
    };
    let clusters: String = format!("dynamic_active_clusters&name_regex={pattern}");
    let (filters, clusters, routes, listeners) = tokio::try_join!(
        dump("ecds_filters"),
        dump(&clusters),
        dump("dynamic_route_configs"),
        dump("dynamic_listeners")
    )?;
    Ok(read(&statistics, &ConfigDump { filters, clusters, routes, listeners }, hosts))
}

/// Parts of the page `/config_dump`.
struct ConfigDump {
    filters: Value,
    clusters: Value,
    routes: Value,
    listeners: Value,
}

/// The route configurations that some listener uses without all of our filters before them.
fn unfiltered_routes(listeners: &Value) -> BTreeSet<&str> {
    let active = items(&listeners["configs"]).map(|it| &it["active_state"]["listener"]);
    let chains = active.flat_map(|it| items(&it["filter_chains"]).chain([&it["default_filter_chain"]]));
    let managers = chains.flat_map(|chain| items(&chain["filters"])).map(|filter| &filter["typed_config"]);
    let has_ours =
        |it: &Value| chain::SLOTS.iter().all(|slot| items(&it["http_filters"]).any(|it| it["name"] == *slot));
    managers.filter(|it| !has_ours(it)).filter_map(|it| it["rds"]["route_config_name"].as_str()).collect()
}

/// The clusters of `hosts` through which a request has gone. A line is `outbound|80||HOST::ADDRESS::rq_total::7`.
fn used_clusters<'a>(statistics: &'a str, hosts: &'a BTreeMap<String, Name>) -> BTreeMap<&'a str, &'a Name> {
    let used = statistics.lines().filter(|line| line.contains("::rq_total::") && !line.ends_with("::0"));
    let clusters = used.filter_map(|line| line.split("::").next());
    clusters.filter_map(|cluster| Some((cluster, hosts.get(cluster.rsplit('|').next()?)?))).collect()
}

/// `statistics` is the page `/clusters`.
fn read(statistics: &str, dump: &ConfigDump, hosts: &BTreeMap<String, Name>) -> ProxyState {
    let ConfigDump { filters, clusters, routes, listeners } = dump;
    let unfiltered: BTreeSet<&str> = unfiltered_routes(listeners);
    let accepted: BTreeSet<&str> = items(&filters["configs"]).map(|it| text(&it["ecds_filter"]["name"])).collect();
    let is_healthy = |line: &str| line.ends_with("::health_flags::healthy") || line.ends_with("::/degraded_active_hc");
    let mut state = ProxyState {
        calls: BTreeMap::new(),
        has_filters: chain::SLOTS.iter().all(|slot| accepted.contains(slot)),
        reaches_coordinator: statistics.lines().any(|it| it.split("::").next() == Some(COORDINATOR) && is_healthy(it)),
    };
    let configurations = items(&routes["configs"]).map(|it| &it["route_config"]);
    let virtual_hosts = configurations.flat_map(|it| items(&it["virtual_hosts"]).map(|host| (text(&it["name"]), host)));
    for (cluster, service) in used_clusters(statistics, hosts) {
        let leads_there = |route: &Value| {
            route["route"]["cluster"] == cluster
                || items(&route["route"]["weighted_clusters"]["clusters"]).any(|it| it["name"] == cluster)
        };
        // A cluster to which no route leads is that of a TCP port.
        for (configuration, host) in virtual_hosts.clone().filter(|(_, host)| items(&host["routes"]).any(leads_there)) {
            let called: &mut CalledService = state.calls.entry(service.clone()).or_default();
            called.has_bare_listener |= unfiltered.contains(configuration);
            let is_bare: bool = chain::SLOTS.iter().any(|slot| host["typed_per_filter_config"][slot].is_null());
            called.bare_hosts.extend(is_bare.then(|| text(&host["name"]).into()));
            let found = items(&clusters["configs"]).map(|it| &it["cluster"]).filter(|it| it["name"] == cluster);
            called
                .settings
                .extend(found.map(|it| text(&it["metadata"]["filter_metadata"][COORDINATOR]["service"]).into()));
        }
    }
    state
}
