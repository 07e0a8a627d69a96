//! A pod, cut down to what drainkeeper needs.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::cost::Cost;
use super::eviction::EvictionInfo;
use super::inject::{HOOK_ANNOTATION, INIT_CONTAINER, PROXY};
use super::istio::ambient::{AMBIENT_ANNOTATION, ZTUNNEL, is_waypoint};
use super::istio::{APP_LABEL, proxyless};
use super::plan::GAVE_UP;
use super::service::{ServiceInfo, target_port};
use super::{Labels, name_of};
use crate::drain::model::{Deletion, Health, Hook, Name};
use crate::session::id::PodUid;
use crate::session::time::Time;

#[derive(Clone, Debug, PartialEq)]
pub struct PodInfo {
    pub name: Name,
    pub uid: PodUid,
    pub labels: Labels,
    pub ips: Vec<IpAddr>,
    pub node: Option<String>,
    pub service_account: String,
    pub named_ports: BTreeMap<String, u16>,
    pub ready: bool,
    /// It has succeeded or failed, and its address may be another pod's by now.
    pub finished: bool,
    pub started: Option<Time>,
    pub deletion: Option<Deletion>,
    pub stateful: bool,
    pub hook: Option<Hook>,
    /// It is running, and Istio injected it as a proxyless gRPC pod.
    pub proxyless_grpc: bool,
    /// `None` unless a ReplicaSet owns it, since nothing else heeds the cost.
    pub cost: Option<Cost>,
    pub(super) eviction: EvictionInfo,
    apps: Vec<AppContainer>,
    /// It is not ready, but has been since its containers started, and so may have sessions.
    pub(crate) lost_readiness: bool,
    /// ztunnel carries its traffic.
    pub(crate) is_ambient: bool,
    /// It has a sidecar, or is a gateway.
    pub(crate) has_proxy: bool,
    /// Why its hook let it go with no word from the coordinator, as a container's termination message says.
    pub(super) hook_gave_up: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct AppContainer {
    ports: Vec<u16>,
    running: bool,
    /// When its current run began, by its node's clock.
    started: Option<Time>,
    restarts: i32,
}

impl From<&Pod> for PodInfo {
    fn from(pod: &Pod) -> Self {
        let (spec, status) = (pod.spec.clone().unwrap_or_default(), pod.status.clone().unwrap_or_default());
        let init = spec.init_containers.unwrap_or_default();
        let app = |container: &Container| {
            let status = status.container_statuses.iter().flatten().find(|status| status.name == container.name);
            let running = status.and_then(|status| status.state.as_ref()?.running.as_ref());
            AppContainer {
                ports: container.ports.iter().flatten().map(|port| port.container_port as u16).collect(),
                running: running.is_some(),
                started: running.and_then(|running| Some(running.started_at.as_ref()?.0.into())),
                restarts: status.map_or(0, |status| status.restart_count),
            }
        };
        let ports = spec.containers.iter().chain(&init).flat_map(|container| container.ports.iter().flatten());
        let ips = status.pod_ips.iter().flatten().map(|ip| &ip.ip).chain(&status.pod_ip);
        // An annotation can be copied from another pod; the init container shows that the hook is really there.
        let hook = pod
            .annotations()
            .get(HOOK_ANNOTATION)
            .filter(|_| init.iter().any(|container| container.name == INIT_CONTAINER));
        let readiness = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let ready = readiness.is_some_and(|condition| condition.status == "True");
        let readiness_changed = readiness.and_then(|condition| condition.last_transition_time.as_ref());
        let states = status.container_statuses.iter().flatten().filter_map(|status| status.state.as_ref());
        let running_since = states.filter_map(|state| state.running.as_ref()?.started_at.as_ref()).min();
        let proxyless_grpc = proxyless::is_running(pod);
        let statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
        let messages = statuses.filter_map(|status| status.state.as_ref()?.terminated.as_ref()?.message.as_deref());
        Self {
            is_ambient: pod.annotations().get(AMBIENT_ANNOTATION).is_some_and(|value| value == "enabled"),
            has_proxy: spec.containers.iter().chain(&init).any(|it| it.name == PROXY)
                && !is_waypoint(pod.labels())
                && pod.labels().get(APP_LABEL).is_none_or(|app| app != ZTUNNEL)
                && !proxyless_grpc,
            hook_gave_up: messages.flat_map(str::lines).find_map(|line| line.strip_prefix(GAVE_UP)).map(String::from),
            name: name_of(pod),
            uid: pod.uid().unwrap_or_default().as_str().into(),
            labels: pod.labels().clone(),
            ips: ips.filter_map(|ip| ip.parse().ok()).collect(),
            node: spec.node_name,
            service_account: spec.service_account_name.unwrap_or_else(|| "default".into()),
            named_ports: ports.filter_map(|port| Some((port.name.clone()?, port.container_port as u16))).collect(),
            ready,
            lost_readiness: !ready
                && readiness_changed.zip(running_since).is_some_and(|(changed, since)| changed > since),
            finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            started: status.start_time.as_ref().map(|time| time.0.into()),
            deletion: pod.metadata.deletion_timestamp.as_ref().map(|time| Deletion { kill_at: time.0.into() }),
            stateful: pod.owner_references().iter().any(|owner| owner.kind == "StatefulSet"),
            cost: pod
                .owner_references()
                .iter()
                .any(|owner| owner.kind == "ReplicaSet")
                .then(|| Cost::read(pod.annotations())),
            eviction: pod.into(),
            hook: hook.and_then(|json| serde_json::from_str(json).ok()),
            proxyless_grpc,
            apps: spec.containers.iter().filter(|c| c.name != PROXY || spec.containers.len() == 1).map(app).collect(),
        }
    }
}

impl PodInfo {
    /// By the Service's port.
    pub fn addresses(&self, service: &ServiceInfo) -> BTreeMap<u16, SocketAddr> {
        let Some(ip) = self.ips.iter().find(|ip| ip.is_ipv6() == service.ipv6) else { return BTreeMap::new() };
        let target = |port| target_port(port, |name| self.named_ports.get(name).copied());
        service.ports.iter().filter_map(|port| Some((port.port as u16, (*ip, target(port)?).into()))).collect()
    }

    /// The health of the application that serves `ports`.
    pub fn health(&self, ports: &[u16]) -> Health {
        match self.application(ports).any(|(_, app)| app.running) {
            false => Health::Down,
            true if self.ready => Health::Ready,
            true => Health::Unready,
        }
    }

    /// If the whole application has restarted since the pod was as in `before`, when it first ran again.
    pub(super) fn restarted_since(&self, before: &Self, ports: &[u16]) -> Option<Time> {
        let restart = |(index, app): (usize, &AppContainer)| {
            let old = before.apps.get(index)?;
            app.started.filter(|_| old.running && app.restarts > old.restarts)
        };
        self.application(ports).map(restart).min().flatten()
    }

    /// The containers that declare one of `ports`, or all if none does, each with its index.
    fn application(&self, ports: &[u16]) -> impl Iterator<Item = (usize, &AppContainer)> {
        let declares = |app: &AppContainer| app.ports.iter().any(|port| ports.contains(port));
        let is_declared = self.apps.iter().any(declares);
        self.apps.iter().enumerate().filter(move |(_, app)| !is_declared || declares(app))
    }
}
