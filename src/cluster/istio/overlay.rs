//! WorkloadEntries that keep a pod in an Envoy cluster, as `DRAINING`, where istiod would leave it out.
//!
//! Envoy keeps the first copy of an address, and istiod orders endpoints by locality. An entry therefore stays
//! hidden behind Kubernetes' own endpoint, and takes over when that goes.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::DRAINING_LABEL;
use crate::cluster::index::Index;
use crate::cluster::objects::{Kind, Object};
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, US, selects};
use crate::drain::fleet::{Fleet, Pod, Service};
use crate::drain::model::{Health, Name};
use crate::drain::state::Phase;

/// Sorts after every real locality. An entry that sorted first would hide the real endpoint.
const LOCALITY: &str = "~drainkeeper";
const TLS_MODE_LABEL: &str = "security.istio.io/tlsMode";

/// A pod's place in one Service, copied out of the fleet so that entries can be built without its lock.
pub(crate) struct Place {
    service: Name,
    across_subsets: bool,
    leaving: bool,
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
    };
    fleet.services_of(pod).map(place).collect()
}

pub fn entries(index: &Index, fleet: &Fleet, pod: &Pod, info: &PodInfo) -> Vec<Object> {
    entries_for(index, &places(fleet, pod), info)
}

pub(crate) fn entries_for(index: &Index, places: &[Place], info: &PodInfo) -> Vec<Object> {
    let (places, services): (Vec<&Place>, Vec<&ServiceInfo>) =
        places.iter().filter_map(|place| Some((place, index.service(&place.service)?))).unzip();
    let mut label_sets: BTreeSet<Labels> = BTreeSet::new();
    for (place, service) in places.iter().zip(&services).filter(|(_, service)| !service.headless) {
        // Add the selector's labels, so that the entry is in the Service even if the pod no longer is.
        let listed: Labels = info.labels.clone().into_iter().chain(service.selector.clone()).collect();
        if place.across_subsets {
            let others = index.subsets(&service.name).filter(|subset| !selects(subset, &listed));
            let disguised = others.map(|subset| listed.clone().into_iter().chain(subset.clone()).collect::<Labels>());
            label_sets.extend(disguised.filter(|labels| selects(&service.selector, labels)));
        }
        // An unready pod needs an entry too: through Istio 1.30 istiod drops it, and its sessions should survive a
        // brief loss of readiness. It gets none if ztunnel runs, which treats every entry as healthy and would send it
        // new connections.
        if place.leaving || (info.lost_readiness && !index.has_ztunnel()) {
            label_sets.insert(listed);
        }
    }
    let selecting: Vec<&ServiceInfo> = index.selecting(&info.name.namespace, &info.labels).collect();
    let address = services.first().and_then(|service| info.ips.iter().find(|ip| ip.is_ipv6() == service.ipv6));
    let Some(address) = address.filter(|_| !label_sets.is_empty() && !has_headless_port(info, &selecting)) else {
        return Vec::new();
    };

    let named = selecting.iter().chain(&services).flat_map(|service| &service.ports).filter_map(|port| {
        match &port.target_port {
            Some(IntOrString::String(name)) => Some((name, *info.named_ports.get(name)?)),
            _ => None,
        }
    });
    let ports: BTreeMap<&String, u16> = named.collect();
    let entry = |name: String, mut labels: Labels| {
        labels.insert(DRAINING_LABEL.into(), US.into());
        // With a service account and no such label, istiod would assume a sidecar.
        labels.entry(TLS_MODE_LABEL.into()).or_insert("disabled".into());
        let mut spec =
            json!({ "address": address, "serviceAccount": info.service_account, "locality": LOCALITY, "ports": ports });
        if let Some(network) = labels.get("topology.istio.io/network") {
            spec["network"] = network.as_str().into();
        }
        spec["labels"] = json!(labels);
        Object::new(Kind::WorkloadEntry, Name::new(&info.name.namespace, name), json!({ "spec": spec })).owned_by(
            "Pod",
            &info.name.name,
            info.uid.as_str(),
        )
    };
    // istiod takes a proxy's inbound ports from an entry with the proxy's address, and prefers the entry named like the
    // pod. So that main entry must be in every Service that the pod is in, and if possible in those that the pod has
    // left. Its name sorts first, so it is created first and removed last.
    let left = services.iter().flat_map(|service| service.selector.clone());
    let rejoined: Labels = info.labels.clone().into_iter().chain(left).collect();
    let loses_none = selecting.iter().all(|service| selects(&service.selector, &rejoined));
    let main = if loses_none { rejoined } else { info.labels.clone() };
    let others = label_sets.into_iter().filter(|labels| *labels != main).map(|labels| {
        let start: String = info.name.name.chars().take(230).collect();
        entry(format!("{start}-{:016x}", xxh3_64(json!(labels).to_string().as_bytes())), labels)
    });
    std::iter::once(entry(info.name.name.clone(), main.clone())).chain(others).collect()
}

/// Whether the pod has a port that only headless Services expose. Those Services ignore entries, so an entry would make
/// the pod's proxy stop listening on that port.
fn has_headless_port(info: &PodInfo, selecting: &[&ServiceInfo]) -> bool {
    let exposed = |headless: bool| -> BTreeSet<u16> {
        let services = selecting.iter().filter(|service| service.headless == headless);
        services.flat_map(|service| info.addresses(service).into_values()).map(|address| address.port()).collect()
    };
    !exposed(true).is_subset(&exposed(false))
}
