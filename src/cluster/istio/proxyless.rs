//! Whether a Service can safely have Istio's persistent-session label.
//!
//! istiod crashes when a proxyless gRPC client asks for a Service that has the label, and nothing in the cluster says
//! which Services a client will ask for. Without the label, a Service's draining pods lose their sessions. So only the
//! Service's own namespace can take the label off.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;

use super::PERSISTENT_SESSION_LABEL;
use crate::cluster::inject::PROXY;
use crate::cluster::reasons;
use crate::cluster::service::{ServiceInfo, protocol};
use crate::cluster::{PREFIX, US};
use crate::drain::model::{Name, Protocol};
use crate::session::settings::parse_bool;

/// The annotation by which a Service's owner says whether proxyless clients call it. It overrides our guess.
pub(crate) const CALLERS: &str = "proxyless-callers";
const PODS_NAMED: usize = 3;

/// Why a proxyless client may ask for a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Risk {
    /// The Service's annotation says that one does.
    Declared,
    /// A proxyless pod runs in its namespace.
    SameNamespace,
    /// A proxyless pod runs in another namespace, and the Service has a gRPC or HTTP/2 port. The label is withheld,
    /// since that pod may already call the Service.
    ElsewhereBeforeLabel,
    /// Like `ElsewhereBeforeLabel`, but the Service already has the label, and keeps it.
    ElsewhereAfterLabel,
}

/// Whether `pod` is running, and Istio injected it from the template `grpc-agent` or `grpc-simple`.
pub(crate) fn is_running(pod: &Pod) -> bool {
    // Any pod can name a template in an annotation, and a mesh can rename them, so look for what they add.
    let from_template = |container: &Container| {
        let mut variables = container.env.iter().flatten();
        let generator = variables.find(|variable| variable.name == "ISTIO_META_GENERATOR");
        let is_agent = container.name == PROXY && generator.is_some_and(|it| it.value.as_deref() == Some("grpc"));
        is_agent || container.name == "grpc-bootstrap-init"
    };
    let mut containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"))
        && pod.annotations().contains_key("sidecar.istio.io/status")
        && containers.any(from_template)
}

impl Risk {
    /// `pods` are the cluster's running proxyless pods.
    pub fn of(service: &ServiceInfo, pods: &BTreeSet<Name>) -> Option<Self> {
        let declared = service.annotations.get(&format!("{PREFIX}{CALLERS}")).and_then(|value| parse_bool(value).ok());
        let speaks_grpc = service.ports.iter().any(|port| protocol(port) == Protocol::Http2);
        let has_label = service.labels.get(PERSISTENT_SESSION_LABEL).is_some_and(|value| !value.is_empty());
        match declared {
            _ if service.headless => None,
            Some(declared) => declared.then_some(Self::Declared),
            None if neighbours(service, pods).next().is_some() => Some(Self::SameNamespace),
            None if pods.is_empty() || !speaks_grpc => None,
            None if has_label => Some(Self::ElsewhereAfterLabel),
            None => Some(Self::ElsewhereBeforeLabel),
        }
    }

    pub fn withholds_label(self) -> bool {
        self != Self::ElsewhereAfterLabel
    }

    /// The Event's reason.
    pub fn reason(self) -> &'static str {
        if self.withholds_label() { reasons::PROXYLESS_GRPC } else { reasons::PROXYLESS_GRPC_ELSEWHERE }
    }

    /// Describes the risk as `PROBLEM; FIX`.
    pub fn explain(self, service: &ServiceInfo, pods: &BTreeSet<Name>) -> String {
        let crash = format!(
            "istiod crashes if a proxyless gRPC client calls a Service with the label {PERSISTENT_SESSION_LABEL}"
        );
        let withheld = format!("{US} withholds that label, so draining pods lose their sessions");
        let annotate = format!("annotate the Service with {PREFIX}{CALLERS}");
        let names = match self {
            Self::SameNamespace => first_few(neighbours(service, pods)),
            _ => first_few(pods.iter()),
        };
        match self {
            Self::Declared => format!(
                "{crash}, and the annotation {PREFIX}{CALLERS} says that one does. {withheld}; \
                 give those clients sidecars, and remove the annotation"
            ),
            Self::SameNamespace | Self::ElsewhereBeforeLabel => format!(
                "{crash}, and proxyless pods are running: {names}. {withheld}; \
                 if none of them calls it, {annotate}=false, or else give them sidecars"
            ),
            Self::ElsewhereAfterLabel => format!(
                "{crash}. This Service has it, and proxyless pods are running in other namespaces: {names}; \
                 {annotate}=true if one of them calls it, or =false if none does"
            ),
        }
    }
}

fn neighbours<'a>(service: &'a ServiceInfo, pods: &'a BTreeSet<Name>) -> impl Iterator<Item = &'a Name> {
    let namespace = &service.name.namespace;
    pods.range(Name::new(namespace, "")..).take_while(move |pod| pod.namespace == *namespace)
}

fn first_few<'a>(mut pods: impl Iterator<Item = &'a Name>) -> String {
    let named: Vec<String> = pods.by_ref().take(PODS_NAMED).map(Name::to_string).collect();
    named.join(", ") + if pods.next().is_some() { " and others" } else { "" }
}
