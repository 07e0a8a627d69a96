//! What Istio's ambient mode shows of itself on pods and Services.

use k8s_openapi::api::core::v1::Service;

use super::APP_LABEL;
use crate::cluster::Labels;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::drain::model::Name;

/// Istio's CNI sets this to `enabled` on a pod in ambient mode.
pub(crate) const AMBIENT_ANNOTATION: &str = "ambient.istio.io/redirection";
/// With this label, a sidecar pod or a WorkloadEntry takes connections through Istio's tunnel, HBONE.
pub(crate) const TUNNEL_LABEL: (&str, &str) = ("networking.istio.io/tunnel", "http");
pub(crate) const ZTUNNEL: &str = "ztunnel";
/// The condition that istiod gives a Service with a waypoint. It takes the namespace's labels and the waypoint's own state
/// into account. Its message is kept under this key, as if it were an annotation.
pub(crate) const WAYPOINT_BOUND: &str = "istio.io/WaypointBound";

/// Where ztunnel is usually installed. No tenant can write there.
pub(crate) fn ztunnel_namespaces(root_namespace: &str) -> [&str; 3] {
    [root_namespace, "kube-system", ZTUNNEL]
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
}

impl PodInfo {
    /// Whether a waypoint can reach it.
    pub(crate) fn accepts_tunnel(&self) -> bool {
        self.is_ambient || self.labels.get(TUNNEL_LABEL.0).is_some_and(|value| value == TUNNEL_LABEL.1)
    }
}
