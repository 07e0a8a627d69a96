//! A Service, cut down to what drainkeeper needs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::index::versions::is_version_hash;
use super::istio::ambient::{WAYPOINT_BOUND, waypoint_binding};
use super::istio::proxyless;
use super::{LABEL, Labels, PREFIX, name_of};
use crate::drain::model::{Name, Port, Protocol};
use crate::session::settings::{BadSetting, Settings, excerpt, parse_bool};
use crate::session::time::Time;

/// After drainkeeper's prefix, the annotation that names the checks of doctor's whose findings the object's owner accepts.
pub(crate) const ACCEPTED_FINDINGS: &str = "accept";
/// Argo Rollouts puts this annotation on each Service whose selector it manages. It names the Rollout.
pub(super) const ARGO_ROLLOUT: &str = "argo-rollouts.argoproj.io/managed-by-rollouts";
/// The name of the Flagger Canary that owns a Service is kept under this key, as if it were an annotation.
pub(super) const FLAGGER_CANARY: &str = "flagger.app/canary";
/// The `externalName` of an ExternalName Service is kept under this key, as if it were an annotation.
pub(super) const EXTERNAL_NAME: &str = "kubernetes.io/external-name";

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceInfo {
    pub name: Name,
    pub uid: String,
    pub created: Time,
    pub labels: Labels,
    /// Only the annotations that start with `drainkeeper.io/`, and those that name its release tool, its external name or
    /// its waypoint.
    pub annotations: Labels,
    pub selector: Labels,
    /// TCP only.
    pub ports: Vec<ServicePort>,
    pub headless: bool,
    pub ipv6: bool,
}

impl From<&Service> for ServiceInfo {
    fn from(service: &Service) -> Self {
        let spec = service.spec.clone().unwrap_or_default();
        let mut ports = spec.ports.unwrap_or_default();
        ports.retain(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
        Self {
            name: name_of(service),
            uid: service.uid().unwrap_or_default(),
            created: service.creation_timestamp().map(|time| time.0.into()).unwrap_or_default(),
            labels: service.labels().clone(),
            annotations: kept_annotations(service),
            selector: spec.selector.filter(|_| spec.type_.as_deref() != Some("ExternalName")).unwrap_or_default(),
            ports,
            headless: spec.cluster_ip.as_deref() == Some("None"),
            ipv6: spec.ip_families.is_some_and(|families| families.first().is_some_and(|family| family == "IPv6")),
        }
    }
}

impl ServiceInfo {
    pub(super) fn has_release_tool(&self) -> bool {
        [ARGO_ROLLOUT, FLAGGER_CANARY].iter().any(|key| self.annotations.contains_key(*key))
    }

    /// Whether its selector names one version, as it does when a release tool switches it.
    pub(crate) fn is_switched(&self) -> bool {
        self.selector.keys().any(|key| is_version_hash(key))
    }

    pub fn model_ports(&self) -> Vec<Port> {
        let any: IpAddr = if self.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let port = |port: &ServicePort| Port {
            number: port.port as u16,
            protocol: protocol(port),
            listen: (any, port.port as u16).into(),
        };
        self.ports.iter().map(port).collect()
    }
}

/// Whether the label is on. The error has the field, the cause and the fix.
pub fn is_labelled(labels: &Labels) -> Result<bool, String> {
    labels.get(LABEL).map_or(Ok(false), |value| {
        parse_bool(value).map_err(|cause| format!("label {LABEL}: {} {cause}", excerpt(value)))
    })
}

/// The settings in `annotations` that are good, and what is wrong with the others.
pub fn read_settings(annotations: &Labels) -> (Settings, Vec<BadSetting>) {
    let mut settings = Settings::default();
    let written = annotations.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)));
    let errors = written.filter_map(|(key, value)| match key {
        // This annotation concerns only Istio's label, so it is checked here but not kept in the settings.
        proxyless::CALLERS => {
            let cause = parse_bool(value).err()?;
            Some(BadSetting { key: key.into(), problem: format!("{} {cause}", excerpt(value)) })
        }
        ACCEPTED_FINDINGS => None,
        _ => settings.set(key, value).err(),
    });
    let errors = errors.collect();
    (settings, errors)
}

/// The pod's port behind a Service's port. `named` looks up a container port.
pub fn target_port(port: &ServicePort, named: impl Fn(&str) -> Option<u16>) -> Option<u16> {
    match &port.target_port {
        Some(IntOrString::String(name)) => named(name),
        Some(IntOrString::Int(number)) => u16::try_from(*number).ok(),
        None => u16::try_from(port.port).ok(),
    }
}

/// By Istio's convention: `appProtocol`, or else the start of the port's name.
pub fn protocol(port: &ServicePort) -> Protocol {
    let hint = port.app_protocol.as_deref().or(port.name.as_deref()).unwrap_or_default().to_ascii_lowercase();
    match hint.trim_start_matches("kubernetes.io/").split('-').next().unwrap_or_default() {
        "grpc" if hint.starts_with("grpc-web") => Protocol::Auto,
        "http2" | "h2c" | "grpc" => Protocol::Http2,
        "http" | "ws" => Protocol::Http1,
        "tcp" | "tls" | "https" | "wss" | "mongo" | "mysql" | "redis" => Protocol::Tcp,
        _ => Protocol::Auto,
    }
}

fn kept_annotations(service: &Service) -> Labels {
    let kept = service.annotations().iter().filter(|(key, _)| key.starts_with(PREFIX) || *key == ARGO_ROLLOUT);
    let is_canary = |owner: &&OwnerReference| owner.kind == "Canary" && owner.api_version.starts_with("flagger.app/");
    let canary = service.owner_references().iter().find(is_canary).map(|it| (FLAGGER_CANARY.into(), it.name.clone()));
    let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() == Some("ExternalName"));
    let alias = spec.and_then(|spec| Some((EXTERNAL_NAME.into(), spec.external_name.clone()?)));
    let waypoint = waypoint_binding(service).map(|message| (WAYPOINT_BOUND.into(), message));
    kept.map(|(key, value)| (key.clone(), value.clone())).chain(canary).chain(alias).chain(waypoint).collect()
}
