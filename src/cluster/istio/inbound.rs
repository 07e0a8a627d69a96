//! A hidden Service that keeps a pod's sidecar listening while the Services of a release change their selectors.
//!
//! istiod opens a sidecar's inbound ports for the Services that select the pod's main WorkloadEntry. That entry can have
//! only one version's labels, so a switch leaves it in no Service until it is rewritten, and the sidecar answers 503
//! meanwhile. This Service selects the entry by a label of our own. No proxy is told of it, and istiod prefers any older
//! Service for the same port.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::index::Index;
use crate::cluster::objects::{Kind, Object};
use crate::cluster::service::ServiceInfo;
use crate::cluster::{PREFIX, US};
use crate::drain::model::Name;

/// The label by which the hidden Service of `service` selects an entry. `None` if it needs no such Service.
pub(crate) fn label(index: &Index, service: &ServiceInfo) -> Option<(String, String)> {
    let is_switched = index.group_of(&service.name).next().is_some() || service.is_switched();
    (is_switched && !service.headless).then(|| (format!("{PREFIX}{}", name_for(service)), US.into()))
}

pub(crate) fn service(index: &Index, info: &ServiceInfo) -> Option<Object> {
    let (key, value) = label(index, info).filter(|_| !info.ports.is_empty() && !index.has_ztunnel())?;
    let ports = info.ports.iter().map(|it| {
        json!({ "name": it.name, "port": it.port, "protocol": "TCP", "targetPort": it.target_port, "appProtocol": it.app_protocol })
    });
    let body = json!({
        "metadata": { "annotations": { "networking.istio.io/exportTo": "~" } },
        "spec": { "selector": { key: value }, "ports": ports.collect::<Vec<Value>>() },
    });
    let name = Name::new(&info.name.namespace, name_for(info));
    Some(Object::new(Kind::Service, name, body).owned_by("Service", &info.name.name, &info.uid))
}

/// Of two Services that were made in the same second, istiod prefers the one whose name sorts first.
fn name_for(service: &ServiceInfo) -> String {
    format!("zz-drainkeeper-{:016x}", xxh3_64(service.name.name.as_bytes()))
}
