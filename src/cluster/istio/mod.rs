//! What drainkeeper reads from Istio's objects, and the objects that it gives istiod.

pub(crate) mod ambient;
pub(crate) mod borrowed;
pub(crate) mod budget;
pub mod filters;
pub(crate) mod inbound;
pub mod overlay;
pub(crate) mod proxyless;
pub mod routes;
pub mod rules;
pub(crate) mod slices;
pub(crate) mod stand_in;
pub(crate) mod waypoints;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use crate::drain::model::Name;

/// On a Service, this label makes istiod send terminating pods as `DRAINING`.
pub const PERSISTENT_SESSION_LABEL: &str = "istio.io/persistent-session";
/// On a pod or a WorkloadEntry, this label makes the endpoint `DRAINING`.
pub const DRAINING_LABEL: &str = "istio.io/draining";
/// The label by which Istio's charts name their programs, and its value for istiod.
pub(crate) const APP_LABEL: &str = "app";
pub(crate) const ISTIOD: &str = "istiod";
pub(crate) const DEFAULT_ROOT_NAMESPACE: &str = "istio-system";
pub(crate) const DEFAULT_ROOTS_CONFIG_MAP: &str = "istio-ca-root-cert";

/// The roots that proxies' certificates chain to, in PEM. `None` while there is no istiod.
pub async fn mesh_roots(client: &Client, namespaces: [&str; 2]) -> kube::Result<Option<String>> {
    roots_in(client, DEFAULT_ROOTS_CONFIG_MAP, namespaces).await
}

/// The roots in the ConfigMap of this name, from the first of `namespaces` that has it.
pub(crate) async fn roots_in(client: &Client, name: &str, namespaces: [&str; 2]) -> kube::Result<Option<String>> {
    for namespace in namespaces {
        let map = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(name).await?;
        if let Some(roots) = map.and_then(|map| map.data?.remove("root-cert.pem")) {
            return Ok(Some(roots));
        }
    }
    Ok(None)
}

/// A host as an Istio object in some namespace wrote it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Service(Name),
    /// A wildcard, or a name outside the cluster.
    Other(String),
}

impl Host {
    pub fn parse(text: &str, namespace: &str) -> Self {
        match text.trim_end_matches('.').split('.').collect::<Vec<_>>()[..] {
            _ if text.contains('*') => Self::Other(text.into()),
            [name] => Self::Service(Name::new(namespace, name)),
            [name, namespace, "svc", _, ..] => Self::Service(Name::new(namespace, name)),
            _ => Self::Other(text.into()),
        }
    }
}

pub fn full_host(service: &Name, domain: &str) -> String {
    format!("{}.{}.svc.{domain}", service.name, service.namespace)
}
