//! Borrowed stand-ins, for a subset or a Service of a group whose pods are all draining.
//!
//! A waypoint cannot follow a pin unless its balancer has some host to pick. A pod's own stand-in needs Istio's label off,
//! and the other pods need it on. So this entry has the labels of a draining pod and the address of a ready one, the
//! lender. The coordinator names the pod for each request there, so the lender gets only those that no replica routes.

use std::collections::BTreeSet;

use super::overlay::{TLS_MODE_LABEL, name_with};
use super::{DRAINING_LABEL, stand_in};
use crate::cluster::index::Index;
use crate::cluster::objects::Object;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, selects};
use crate::drain::fleet::{Fleet, Pod, Service};
use crate::drain::model::Health;
use crate::session::id::PodUid;

/// Sorts after every real locality, so that the lender's own endpoint hides the entry wherever that is. It sorts before
/// our other entries, whose copy of the lender is `DRAINING`.
const LOCALITY: &str = "~borrowed";

/// The Service's draining pods, if its settings let a session cross from one version to another.
pub(crate) fn borrowers(fleet: &Fleet, service: &Service) -> Vec<PodUid> {
    let (name, settings) = (&service.spec.name, &service.spec.settings);
    if !settings.lets_sessions_cross() {
        return Vec::new();
    }
    let is_held = |pod: &&Pod| pod.is_leaving(name) && !pod.is_released() && pod.spec().health != Health::Down;
    fleet.members(service).filter(|pod| !pod.is_guest(name)).filter(is_held).map(|pod| pod.spec().uid.clone()).collect()
}

pub(crate) fn entries(index: &Index, service: &ServiceInfo, borrowers: &[PodUid]) -> Vec<Object> {
    let labels_of = |pod: &PodInfo| {
        let mut labels = pod.labels.clone();
        labels.remove(DRAINING_LABEL);
        // The lender has no sidecar, whatever this pod has.
        labels.remove(TLS_MODE_LABEL);
        labels
    };
    let label_sets: BTreeSet<Labels> =
        borrowers.iter().filter_map(|uid| index.pod_by_uid(uid)).map(labels_of).collect();
    let in_service = label_sets.into_iter().filter(|labels| selects(&service.selector, labels));
    in_service.filter_map(|labels| borrow(index, service, labels)).collect()
}

fn borrow(index: &Index, service: &ServiceInfo, labels: Labels) -> Option<Object> {
    let selecting: Vec<&ServiceInfo> = index.selecting(&service.name.namespace, &labels).collect();
    // ztunnel would balance over the entry.
    if !selecting.iter().all(|other| other.has_waypoint()) {
        return None;
    }
    let group: Vec<&ServiceInfo> =
        index.group_of(&service.name).filter_map(|(name, _)| index.service(name)).chain([service]).collect();
    let is_ready = |pod: &&PodInfo| pod.ready && pod.deletion.is_none() && !pod.labels.contains_key(DRAINING_LABEL);
    // The entry joins each Service and subset that selects its labels. The lender must be in them already, except in
    // those of the group that have no ready pod.
    let (mut must_be_in, mut is_needed): (Vec<Labels>, bool) = (Vec::new(), false);
    for other in &selecting {
        for subset in index.subsets_of(other).into_iter().chain([Labels::new()]).filter(|it| selects(it, &labels)) {
            let has_ready_pod = index.pods_selected_by(other).filter(is_ready).any(|pod| selects(&subset, &pod.labels));
            if has_ready_pod || group.iter().all(|member| member.name != other.name) {
                must_be_in.push(subset.into_iter().chain(other.selector.clone()).collect());
            } else {
                is_needed |= other.name == service.name;
            }
        }
    }
    // istiod takes a sidecar's inbound ports from an entry with its address, so only an ambient pod can lend that.
    let can_lend = |pod: &&PodInfo| pod.is_ambient && must_be_in.iter().all(|selector| selects(selector, &pod.labels));
    let pods = group.iter().filter(|_| is_needed).flat_map(|member| index.pods_selected_by(member));
    let lender = pods.filter(is_ready).find(can_lend)?;

    let name = name_with(lender, &format!("{} {labels:?}", service.name.name));
    let mut entry = stand_in::at_address_of(lender, name, labels.clone(), service, &selecting)?;
    entry.body["spec"]["locality"] = LOCALITY.into();
    Some(entry)
}
