//! WorkloadEntries that keep a pod in an Envoy cluster, as `DRAINING`, where istiod would leave it out.
//!
//! Envoy keeps the first copy of an address, and istiod orders endpoints by locality. An entry therefore stays
//! hidden behind Kubernetes' own endpoint, and takes over when that goes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::ambient::TUNNEL_LABEL;
use super::{DRAINING_LABEL, inbound};
use crate::cluster::index::Index;
use crate::cluster::objects::{Kind, Object};
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, US, selects};
use crate::drain::fleet::{Fleet, Pod, Service};
use crate::drain::model::{Health, Name};
use crate::drain::state::Phase;
use crate::session::settings::Settings;

/// Sorts after every real locality. An entry that sorted first would hide the real endpoint.
const LOCALITY: &str = "~drainkeeper";
pub(super) const TLS_MODE_LABEL: &str = "security.istio.io/tlsMode";

/// A pod's place in one Service, copied out of the fleet so that entries can be built without its lock.
#[derive(Clone)]
pub(crate) struct Place {
    service: Name,
    across_subsets: bool,
    leaving: bool,
    /// Only another Service of the group selects the pod, or is about to.
    guest: bool,
}

/// The pod's place in each of its Services. Empty for a pod that can no longer serve.
pub(crate) fn places(fleet: &Fleet, pod: &Pod) -> Vec<Place> {
    if pod.spec().health == Health::Down || pod.phase() == Some(Phase::Exited) {
        return Vec::new();
    }
    let place = |service: &Service| Place {
        service: service.spec.name.clone(),
        across_subsets: service.spec.settings.across_subsets,
        leaving: pod.is_leaving(&service.spec.name),
        guest: pod.is_guest(&service.spec.name),
    };
    fleet.services_of(pod).map(place).collect()
}

pub fn entries(index: &Index, fleet: &Fleet, pod: &Pod, info: &PodInfo) -> Vec<Object> {
    entries_for(index, &places(fleet, pod), info)
}

/// The places of a pod whose version no Service of its group selects yet. Its first session cannot wait for istiod.
fn upcoming_places(index: &Index, places: &[Place], info: &PodInfo) -> Vec<Place> {
    let services = index.switching_to(info).flat_map(|service| index.group_of(service));
    let mut services: BTreeMap<&Name, &Settings> = services.collect();
    services
        .retain(|name, _| info.deletion.is_none() && !info.finished && places.iter().all(|it| it.service != **name));
    let place = |(name, settings): (&Name, &Settings)| Place {
        service: name.clone(),
        across_subsets: settings.across_subsets,
        leaving: false,
        guest: true,
    };
    services.into_iter().map(place).collect()
}

pub(crate) fn entries_for(index: &Index, places: &[Place], info: &PodInfo) -> Vec<Object> {
    let places: Vec<Place> = [places, &upcoming_places(index, places, info)].concat();
    let (places, services): (Vec<&Place>, Vec<&ServiceInfo>) =
        places.iter().filter_map(|place| Some((place, index.service(&place.service)?))).unzip();
    // The standing entries are there before a route or a selector needs them, and stay while the main entry changes.
    let (mut label_sets, mut standing): (BTreeSet<Labels>, BTreeSet<Labels>) = Default::default();
    for (place, service) in places.iter().zip(&services).filter(|(_, service)| !service.headless) {
        // Add the selector's labels, so that the entry is in the Service even if the pod no longer is.
        let listed: Labels = info.labels.clone().into_iter().chain(service.selector.clone()).collect();
        standing.extend(place.guest.then(|| listed.clone()));
        standing.extend(index.in_each_version(&service.name, &listed));
        if place.across_subsets {
            let others = index.subsets(&service.name).filter(|subset| !selects(subset, &listed));
            let disguised = others.map(|subset| listed.clone().into_iter().chain(subset.clone()).collect::<Labels>());
            for labels in disguised.filter(|labels| selects(&service.selector, labels)) {
                standing.extend(index.in_each_version(&service.name, &labels));
                label_sets.insert(labels);
            }
        }
        // An unready pod needs an entry too: through Istio 1.30 istiod drops it, and its sessions should survive a
        // brief loss of readiness.
        if place.leaving || info.lost_readiness {
            label_sets.insert(listed);
        }
    }
    standing.retain(|labels| *labels != info.labels || places.iter().all(|place| place.guest || place.leaving));
    // Beside ztunnel there is no hidden Service to keep a sidecar listening while such entries change.
    if index.has_ztunnel() && !info.is_ambient {
        standing.clear();
    }
    let selecting: Vec<&ServiceInfo> = index.selecting(&info.name.namespace, &info.labels).collect();
    let needs_entries = !label_sets.is_empty() || !standing.is_empty();
    let address = services.first().and_then(|service| info.ips.iter().find(|ip| ip.is_ipv6() == service.ipv6));
    let Some(address) = address.filter(|_| needs_entries && !has_headless_port(info, &selecting)) else {
        return Vec::new();
    };

    let ports = named_ports(info, selecting.iter().chain(&services).copied());
    let entry = |(name, mut labels): (String, Labels)| {
        labels.insert(DRAINING_LABEL.into(), US.into());
        entry(info, name, *address, &ports, labels)
    };
    // istiod takes a proxy's inbound ports from an entry with the proxy's address, and prefers the entry named like the
    // pod. So that main entry must be in every Service that the pod is in, and if possible in those that the pod has
    // left. Its name sorts first, so it is created first and removed last.
    let is_only_a_guest = places.iter().all(|place| place.guest);
    let own = places.iter().zip(&services).filter(|(place, _)| !place.guest || is_only_a_guest);
    let left = own.flat_map(|(_, service)| service.selector.clone());
    let rejoined: Labels = info.labels.clone().into_iter().chain(left).collect();
    let loses_none = selecting.iter().all(|service| selects(&service.selector, &rejoined));
    let main = if loses_none { rejoined } else { info.labels.clone() };
    standing.extend(label_sets.into_iter().filter(|labels| *labels != main));
    let others = standing.into_iter().map(|labels| (name_with(info, &json!(labels).to_string()), labels));
    let main = main.into_iter().chain(services.iter().filter_map(|service| inbound::label(index, service))).collect();
    let all: Vec<(String, Labels)> = std::iter::once((info.name.name.clone(), main)).chain(others).collect();
    // A sidecar needs its main entry if it has any, so the pod gets all or none.
    if all.iter().any(|(_, labels)| index.would_ztunnel_use(info, labels)) {
        return Vec::new();
    }
    all.into_iter().map(entry).collect()
}

/// A name for one of the pod's entries, which `purpose` tells from the others.
pub(super) fn name_with(info: &PodInfo, purpose: &str) -> String {
    let start: String = info.name.name.chars().take(230).collect();
    format!("{start}-{:016x}", xxh3_64(purpose.as_bytes()))
}

/// The pod's ports that these Services refer to by name.
pub(super) fn named_ports<'a>(
    info: &PodInfo,
    services: impl Iterator<Item = &'a ServiceInfo>,
) -> BTreeMap<&'a String, u16> {
    let named = |port: &'a ServicePort| match &port.target_port {
        Some(IntOrString::String(name)) => Some((name, *info.named_ports.get(name)?)),
        _ => None,
    };
    services.flat_map(|service| &service.ports).filter_map(named).collect()
}

pub(super) fn entry(
    info: &PodInfo,
    name: String,
    address: IpAddr,
    ports: &BTreeMap<&String, u16>,
    mut labels: Labels,
) -> Object {
    // With a service account and no such label, istiod would assume a sidecar.
    labels.entry(TLS_MODE_LABEL.into()).or_insert("disabled".into());
    if info.is_ambient {
        // Otherwise the entry is dialled in plain text, and is another host than the pod to a proxy.
        labels.insert(TUNNEL_LABEL.0.into(), TUNNEL_LABEL.1.into());
    }
    let mut spec =
        json!({ "address": address, "serviceAccount": info.service_account, "locality": LOCALITY, "ports": ports });
    if let Some(network) = labels.get("topology.istio.io/network") {
        spec["network"] = network.as_str().into();
    }
    spec["labels"] = json!(labels);
    let entry = Object::new(Kind::WorkloadEntry, Name::new(&info.name.namespace, name), json!({ "spec": spec }));
    entry.owned_by("Pod", &info.name.name, info.uid.as_str())
}

/// Whether the pod has a port that only headless Services expose. Those Services ignore entries, so an entry would make
/// the pod's proxy stop listening on that port.
pub(super) fn has_headless_port(info: &PodInfo, selecting: &[&ServiceInfo]) -> bool {
    let exposed = |headless: bool| -> BTreeSet<u16> {
        let services = selecting.iter().filter(|service| service.headless == headless);
        services.flat_map(|service| info.addresses(service).into_values()).map(|address| address.port()).collect()
    };
    !exposed(true).is_subset(&exposed(false))
}
