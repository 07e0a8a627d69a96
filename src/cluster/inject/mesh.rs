//! The mesh proxies that drainkeeper knows.

use serde_json::Value;

use super::PROXY;
use super::raw::{all_containers, annotation, list, name, port_number, variable};
use crate::cluster::plan::Proxy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mesh {
    Istio,
    Linkerd,
}

impl Mesh {
    /// The mesh whose proxy this container is.
    pub fn of(container: &Value) -> Option<Self> {
        match name(container) {
            PROXY => Some(Self::Istio),
            "linkerd-proxy" => Some(Self::Linkerd),
            _ => None,
        }
    }
}

/// The pod's sidecar proxy, once it is injected. A gateway's only container is its application, not a sidecar.
pub fn sidecar_proxy(pod: &Value) -> Option<(Mesh, &Value)> {
    list(&pod["spec"]["containers"]).iter().find(|container| Mesh::of(container).is_none())?;
    let mut injected = all_containers(pod).filter(|container| !awaits_injection(pod, container));
    injected.find_map(|container| Some((Mesh::of(container)?, container)))
}

/// Whether `container` only holds a user's overrides for Istio's proxy. It must stay in place for the injector to find.
pub fn awaits_injection(pod: &Value, container: &Value) -> bool {
    let runs_nothing = list(&container["command"]).is_empty() && list(&container["args"]).is_empty();
    name(container) == PROXY
        && annotation(pod, "sidecar.istio.io/status").is_none()
        && (container["image"] == "auto" || runs_nothing)
}

pub fn istio_ports(pod: &Value, proxy: &Value) -> Proxy {
    let config: Value =
        variable(proxy, "PROXY_CONFIG").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let annotated = annotation(pod, "status.sidecar.istio.io/port").and_then(|port| port.parse().ok());
    Proxy {
        name: PROXY.into(),
        admin_port: port_number(&config["proxyAdminPort"]).unwrap_or(15000),
        status_port: annotated.or(port_number(&config["statusPort"])).unwrap_or(15020),
    }
}

pub fn linkerd_admin_port(proxy: &Value) -> u16 {
    let address = variable(proxy, "LINKERD2_PROXY_ADMIN_LISTEN_ADDR");
    address.and_then(|address| address.rsplit(':').next()?.parse().ok()).unwrap_or(4191)
}
