//! What Istio's ambient mode shows of itself on pods and Services.

use k8s_openapi::api::core::v1::Service;

use super::{APP_LABEL, DEFAULT_ROOT_NAMESPACE};
use crate::cluster::Labels;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::drain::model::Name;
use crate::drain::tunnels::Tunnel;

/// Istio's CNI sets this to `enabled` on a pod in ambient mode.
pub(crate) const AMBIENT_ANNOTATION: &str = "ambient.istio.io/redirection";
/// With this label, a sidecar pod or a WorkloadEntry takes connections through Istio's tunnel, HBONE.
pub(crate) const TUNNEL_LABEL: (&str, &str) = ("networking.istio.io/tunnel", "http");
pub(crate) const ZTUNNEL: &str = "ztunnel";
/// The condition that istiod gives a Service with a waypoint. It takes the namespace's labels and the waypoint's own state
/// into account. Its message is kept under this key, as if it were an annotation.
pub(crate) const WAYPOINT_BOUND: &str = "istio.io/WaypointBound";
const INGRESS_USES_WAYPOINT: &str = "Ingress traffic will traverse the waypoint";

/// Where ztunnel is usually installed. No tenant can write there.
pub(crate) fn ztunnel_namespaces(root_namespace: &str) -> [&str; 4] {
    [root_namespace, DEFAULT_ROOT_NAMESPACE, "kube-system", ZTUNNEL]
}

pub(crate) fn is_ztunnel(pod: &Name, labels: &Labels, root_namespace: &str) -> bool {
    labels.get(APP_LABEL).is_some_and(|app| app == ZTUNNEL)
        && ztunnel_namespaces(root_namespace).contains(&pod.namespace.as_str())
}

/// Whether these are the labels of a waypoint's pod or Service.
pub(crate) fn is_waypoint(labels: &Labels) -> bool {
    labels.get("gateway.istio.io/managed").is_some_and(|by| by.ends_with("mesh-controller"))
}

/// The message of the Service's [`WAYPOINT_BOUND`], if that is true.
pub(crate) fn waypoint_binding(service: &Service) -> Option<String> {
    let mut conditions = service.status.as_ref()?.conditions.iter().flatten();
    Some(conditions.find(|it| it.type_ == WAYPOINT_BOUND && it.status == "True")?.message.clone())
}

impl ServiceInfo {
    /// Whether ztunnel hands the Service's connections to a waypoint, and so picks none of its pods.
    pub(crate) fn has_waypoint(&self) -> bool {
        !self.headless && self.annotations.contains_key(WAYPOINT_BOUND)
    }

    /// The waypoint that istiod names: "Successfully attached to waypoint NAMESPACE/NAME", perhaps with more sentences.
    pub(crate) fn waypoint(&self) -> Option<Name> {
        let message = self.annotations.get(WAYPOINT_BOUND)?;
        Some(message.split(' ').find(|word| word.contains('/')).unwrap_or_default().trim_end_matches('.').into())
    }

    /// Whether gateways send through the waypoint too.
    pub(crate) fn ingress_uses_waypoint(&self) -> bool {
        self.annotations.get(WAYPOINT_BOUND).is_some_and(|message| message.contains(INGRESS_USES_WAYPOINT))
    }

    /// If this is a waypoint's own Service, the name of its Gateway.
    pub(crate) fn serves_waypoint(&self) -> Option<&str> {
        let gateway = self.labels.get("gateway.networking.k8s.io/gateway-name");
        gateway.map(String::as_str).filter(|_| is_waypoint(&self.labels))
    }
}

impl PodInfo {
    pub(crate) fn tunnel(&self) -> Tunnel {
        match self.labels.get(TUNNEL_LABEL.0) {
            _ if self.is_ambient => Tunnel::Required,
            Some(value) if value == TUNNEL_LABEL.1 => Tunnel::Accepted,
            _ => Tunnel::Refused,
        }
    }
}
