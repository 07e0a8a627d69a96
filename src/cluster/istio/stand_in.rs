//! Stand-ins: WorkloadEntries that keep a Service's last pods in reach of ztunnel and of waypoints.
//!
//! Both drop a terminating pod even when no other is ready, and a waypoint cannot follow a pin unless its balancer has some
//! host to pick. A stand-in counts as healthy everywhere, so it exists only while it can misplace nothing. While Istio's
//! label is on the Service, the pod's own `DRAINING` copy hides the stand-in, so the writer takes that label off meanwhile.

use super::DRAINING_LABEL;
use super::overlay::{entry, has_headless_port, name_with, named_ports};
use crate::cluster::index::Index;
use crate::cluster::objects::Object;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, selects};
use crate::drain::fleet::{Fleet, Service};
use crate::drain::model::Health;
use crate::drain::state::Phase;
use crate::drain::tunnels::Tunnel;
use crate::session::id::PodUid;

/// The annotation that names a stand-in's Service. The pod owns the stand-in, so Kubernetes deletes both together.
pub(crate) const STANDS_IN_FOR: &str = "drainkeeper.io/stands-in-for";

/// A Service that has at most one ready pod, copied out of the fleet.
#[derive(Default)]
pub(crate) struct LastPods {
    ready: Option<PodUid>,
    leaving: Vec<PodUid>,
    /// Starting, or unready outside a drain.
    unready: Vec<PodUid>,
    allows_in_advance: bool,
}

/// `None` if several pods are ready.
pub(crate) fn last_pods(fleet: &Fleet, service: &Service) -> Option<LastPods> {
    let name = &service.spec.name;
    let mut last = LastPods { allows_in_advance: service.allows_stand_in_in_advance(), ..LastPods::default() };
    for pod in fleet.members(service).filter(|pod| pod.spec().health != Health::Down && !pod.is_guest(name)) {
        let uid = pod.spec().uid.clone();
        match pod.phase() {
            Some(Phase::Released | Phase::Exited) => {}
            _ if pod.is_leaving(name) => last.leaving.push(uid),
            _ if !pod.takes_new_sessions(name) => last.unready.push(uid),
            _ if last.ready.is_some() => return None,
            _ => last.ready = Some(uid),
        }
    }
    Some(last)
}

pub(crate) fn entries(index: &Index, service: &ServiceInfo, last: &LastPods) -> Vec<Object> {
    // Other entries, and a pod that is draining, need Istio's label.
    let needs_label = || {
        !last.leaving.is_empty()
            || !last.allows_in_advance
            || last.unready.iter().any(|uid| index.pod_by_uid(uid).is_some_and(|pod| pod.lost_readiness))
    };
    let chosen: &[PodUid] = match &last.ready {
        Some(_) if needs_label() => &[],
        // Made while the pod is ready, so that its deletion interrupts nothing.
        Some(only) => std::slice::from_ref(only),
        None => &last.leaving,
    };
    // Without the label, gateways and sidecars lose any draining pod that has no stand-in. So all get one, or none.
    let all = chosen.iter().map(|uid| stand_in(index, service, index.pod_by_uid(uid)?, chosen));
    all.collect::<Option<_>>().unwrap_or_default()
}

fn stand_in(index: &Index, service: &ServiceInfo, pod: &PodInfo, chosen: &[PodUid]) -> Option<Object> {
    let is_of_use = !service.headless && index.is_beside_ztunnel(pod) && pod.tunnel() != Tunnel::Refused;
    if !is_of_use || !selects(&service.selector, &pod.labels) {
        return None;
    }
    let selecting: Vec<&ServiceInfo> = index.selecting(&pod.name.namespace, &pod.labels).collect();
    let is_rival = |other: &PodInfo| other.ready && other.deletion.is_none() && !chosen.contains(&other.uid);
    let mut others = selecting.iter().filter(|other| other.selector != service.selector);
    if others.any(|other| index.pods_selected_by(other).any(is_rival))
        || (pod.has_proxy && has_headless_port(pod, &selecting))
    {
        return None;
    }
    let mut labels = pod.labels.clone();
    labels.remove(DRAINING_LABEL);
    at_address_of(pod, name_with(pod, &service.name.name), labels, service, &selecting)
}

/// A stand-in of either kind for `service`, which is among the Services `selecting` its labels.
pub(super) fn at_address_of(
    pod: &PodInfo,
    name: String,
    labels: Labels,
    service: &ServiceInfo,
    selecting: &[&ServiceInfo],
) -> Option<Object> {
    let address = *pod.ips.iter().find(|ip| ip.is_ipv6() == service.ipv6)?;
    let mut entry = entry(pod, name, address, &named_ports(pod, selecting.iter().copied()), labels);
    entry.body["metadata"]["annotations"][STANDS_IN_FOR] = service.name.name.as_str().into();
    Some(entry)
}
