//! Whether ztunnel runs, and which objects have to be planned again because of what it would make of them.

use std::collections::BTreeSet;

use super::{Index, ReconcileKey};
use crate::cluster::Labels;
use crate::cluster::istio::ambient::is_ztunnel;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::drain::model::Name;

impl Index {
    /// Has the waypoints' stub added to an installation that lacks it.
    pub(crate) fn adding_waypoint_stub(self, adds_waypoint_stub: bool) -> Self {
        Self { adds_waypoint_stub, ..self }
    }

    pub(crate) fn adds_waypoint_stub(&self) -> bool {
        self.adds_waypoint_stub
    }

    /// The names of the namespace's waypoints, the oldest first.
    pub(crate) fn waypoints_in(&self, namespace: &str) -> Vec<&str> {
        let services = self.services.values().filter(|service| service.name.namespace == namespace);
        let found: BTreeSet<_> = services.filter_map(|it| Some((it.created, it.serves_waypoint()?))).collect();
        found.into_iter().map(|(_, name)| name).collect()
    }

    /// Whether ambient mode's node proxy runs.
    pub(crate) fn has_ztunnel(&self) -> bool {
        !self.ztunnels.is_empty()
    }

    /// Whether any pod at all [is beside ztunnel](Self::is_beside_ztunnel).
    pub(crate) fn is_any_pod_beside_ztunnel(&self) -> bool {
        self.has_ztunnel() || !self.ambient_pods.is_empty()
    }

    /// Whether a ztunnel would see an entry of this pod. The pod's own annotation counts only for itself, since any tenant
    /// can write one.
    pub(crate) fn is_beside_ztunnel(&self, pod: &PodInfo) -> bool {
        pod.is_ambient || self.has_ztunnel()
    }

    /// Whether ztunnel would send new connections to an entry of this pod that has these labels. It takes every entry for a
    /// healthy pod of each Service that selects it.
    pub(crate) fn would_ztunnel_use(&self, pod: &PodInfo, entry: &Labels) -> bool {
        self.is_beside_ztunnel(pod) && !self.selecting(&pod.name.namespace, entry).all(ServiceInfo::has_waypoint)
    }

    /// Follows a change to a pod, which had `old_labels` if it was there before.
    pub(super) fn follow_ambient_pod(&mut self, name: &Name, old_labels: Option<&Labels>) {
        let (pod, had_ztunnel) = (self.pods.get(name), self.has_ztunnel());
        if pod.is_some_and(|pod| is_ztunnel(name, &pod.labels, self.root_namespace())) {
            self.ztunnels.insert(name.clone());
        } else {
            self.ztunnels.remove(name);
        }
        if pod.is_some_and(|pod| pod.is_ambient) {
            self.ambient_pods.insert(name.clone());
        } else {
            self.ambient_pods.remove(name);
        }
        let stale: Vec<ReconcileKey> = if !self.synced {
            return;
        } else if had_ztunnel != self.has_ztunnel() {
            self.units().collect()
        } else if self.has_ztunnel() || pod.is_none_or(|pod| pod.is_ambient) {
            let labels = old_labels.into_iter().chain(pod.map(|pod| &pod.labels));
            let services = labels.flat_map(|labels| self.selecting(&name.namespace, labels));
            self.overlapping(&name.namespace, services.map(|service| &service.selector).collect())
        } else {
            return;
        };
        self.effects.stale.extend(stale);
    }

    /// Follows a change to a Service's selector or waypoint. One that is not labelled counts too.
    pub(super) fn follow_ambient_service(&mut self, name: &Name, old: Option<&ServiceInfo>) {
        let new = self.services.get(name);
        if old.is_some_and(ServiceInfo::ingress_uses_waypoint) != new.is_some_and(ServiceInfo::ingress_uses_waypoint) {
            self.effects.stale.insert(ReconcileKey::Filters);
        }
        let shape = |it: &ServiceInfo| (it.selector.clone(), it.has_waypoint());
        if !self.synced || old.map(shape) == new.map(shape) {
            return;
        }
        let selectors = old.into_iter().chain(new).map(|it| &it.selector).filter(|selector| !selector.is_empty());
        let mut stale = self.overlapping(&name.namespace, selectors.clone().collect());
        // A pod of a group has entries in Services that do not select it.
        let siblings = self.group_of(name).filter_map(|(sibling, _)| Some(&self.services.get(sibling)?.selector));
        let pods = selectors.chain(siblings).flat_map(|selector| self.pods_matching(&name.namespace, selector));
        stale.extend(pods.filter(|pod| self.is_beside_ztunnel(pod)).map(|pod| ReconcileKey::Pod(pod.uid.clone())));
        self.effects.stale.extend(stale);
    }

    /// The labelled Services that could share a pod with one of these selectors. Their stand-ins depend on its pods.
    fn overlapping(&self, namespace: &str, selectors: BTreeSet<&Labels>) -> Vec<ReconcileKey> {
        let agree = |a: &Labels, b: &Labels| a.iter().all(|(key, value)| b.get(key).is_none_or(|other| other == value));
        let services = self.by_selector.get(namespace).into_iter().flat_map(|by_keys| by_keys.values()).flatten();
        let services = services.filter(|(theirs, _)| selectors.iter().any(|ours| agree(ours, theirs)));
        let names = services.flat_map(|(_, names)| names).filter(|name| self.managed.contains_key(*name));
        names.cloned().map(ReconcileKey::Service).collect()
    }
}
