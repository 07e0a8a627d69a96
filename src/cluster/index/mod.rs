//! The index of what the watches have seen, which it applies to the fleet. It is synchronous, with time passed in.

mod ambient;
mod backlog;
mod groups;
mod mesh;
mod project;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod versions;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;

use self::groups::Grouping;
use self::versions::Versions;
use super::events::PendingEvent;
use super::istio::Host;
use super::istio::routes::RouteTargets;
use super::istio::rules::Rule;
use super::pod::PodInfo;
use super::service::{EXTERNAL_NAME, ServiceInfo};
use super::{Labels, selects};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::id::PodUid;
use crate::session::settings::Settings;
use crate::session::time::Time;

/// Lock it before the fleet, never after.
pub type SharedIndex = Arc<RwLock<Index>>;

/// An object as it is now. `None` means that it is gone.
pub enum Seen {
    Service(Name, Option<Box<ServiceInfo>>),
    Pod(Name, Option<Box<PodInfo>>),
    Rule(Name, Option<Rule>),
    Route(&'static str, Name, Option<RouteTargets>),
}

/// The name that this crate uses for [`Unit`].
pub(crate) use self::Unit as ReconcileKey;

/// Something for which drainkeeper writes objects or labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unit {
    Filters,
    Service(Name),
    Pod(PodUid),
}

/// The work that a change leaves besides updating the fleet: objects to write again, and Events to publish.
#[derive(Default)]
pub struct Effects {
    pub stale: BTreeSet<ReconcileKey>,
    pub remarks: Vec<PendingEvent>,
}

#[derive(Default)]
pub struct Index {
    domain: String,
    /// Istio's root namespace, if it is not the default one.
    root_namespace: Option<String>,
    /// Whether every kind has been listed. Until then nothing reaches the fleet, since a partial index would start
    /// drains.
    synced: bool,
    services: HashMap<Name, ServiceInfo>,
    /// Services by namespace, then by their selector's keys, then by the whole selector. Finding a pod's Services takes
    /// one look-up for each set of keys.
    by_selector: HashMap<String, BTreeMap<Vec<String>, BySelector>>,
    managed: HashMap<Name, Managed>,
    /// For each labelled Service that a release tool points at one version at a time.
    versions: BTreeMap<Name, Versions>,
    pods: BTreeMap<Name, PodInfo>,
    pod_names: HashMap<PodUid, Name>,
    rules: BTreeMap<Name, Rule>,
    routes: BTreeMap<(&'static str, Name), RouteTargets>,
    proxyless_pods: BTreeSet<Name>,
    ztunnels: BTreeSet<Name>,
    ambient_pods: BTreeSet<Name>,
    adds_waypoint_stub: bool,
    /// The problems that Events have already reported for each Service.
    complaints: HashMap<Name, Vec<String>>,
    effects: Effects,
    backlog: backlog::Backlog,
}

type BySelector = HashMap<Labels, BTreeSet<Name>>;

/// A labelled Service.
struct Managed {
    /// The settings from the last valid annotations, before a DestinationRule's key is added.
    settings: Settings,
    subsets: BTreeMap<String, Labels>,
    /// Its own `session`, or else its DestinationRule's key.
    session: Option<String>,
    grouping: Grouping,
}

impl Index {
    pub fn new(domain: &str) -> Self {
        Self { domain: domain.into(), ..Self::default() }
    }

    pub fn domain(&self) -> &str {
        &self.domain
    }

    pub fn service(&self, name: &Name) -> Option<&ServiceInfo> {
        self.services.get(name)
    }

    pub fn pod(&self, name: &Name) -> Option<&PodInfo> {
        self.pods.get(name)
    }

    pub fn pod_by_uid(&self, uid: &PodUid) -> Option<&PodInfo> {
        self.pods.get(self.pod_names.get(uid)?)
    }

    pub fn pods(&self) -> impl Iterator<Item = &PodInfo> {
        self.pods.values()
    }

    /// The pods whose names sort after `name`, in order, for a scan in batches.
    pub(crate) fn pods_after(&self, name: &Name) -> impl Iterator<Item = &PodInfo> + use<'_> {
        self.pods.range((std::ops::Bound::Excluded(name), std::ops::Bound::Unbounded)).map(|(_, pod)| pod)
    }

    /// The labels of each of a labelled Service's subsets.
    pub fn subsets(&self, service: &Name) -> impl Iterator<Item = &Labels> {
        self.managed.get(service).into_iter().flat_map(|managed| managed.subsets.values())
    }

    pub fn leads(&self) -> impl Iterator<Item = &RouteTargets> {
        self.routes.values()
    }

    /// Whether a proxyless gRPC pod runs in any namespace.
    pub fn has_proxyless_grpc(&self) -> bool {
        !self.proxyless_pods.is_empty()
    }

    /// Every key that may have objects or labels to write or remove.
    pub fn units(&self) -> impl Iterator<Item = ReconcileKey> {
        let services = self.services.keys().cloned().map(ReconcileKey::Service);
        services.chain(self.pod_names.keys().cloned().map(ReconcileKey::Pod)).chain([ReconcileKey::Filters])
    }

    /// The Services, labelled or not, that select a pod with these labels.
    pub fn selecting<'a>(
        &'a self,
        namespace: &str,
        labels: &'a Labels,
    ) -> impl Iterator<Item = &'a ServiceInfo> + use<'a> {
        let names = self.by_selector.get(namespace).into_iter().flatten().filter_map(|(keys, services)| {
            services.get(
                &keys.iter().map(|key| Some((key.clone(), labels.get(key)?.clone()))).collect::<Option<Labels>>()?,
            )
        });
        names.flatten().filter_map(|name| self.services.get(name))
    }

    pub fn managed_for<'a>(
        &'a self,
        namespace: &str,
        labels: &'a Labels,
    ) -> impl Iterator<Item = (&'a ServiceInfo, &'a Settings)> + use<'a> {
        self.selecting(namespace, labels).filter_map(|info| Some((info, &self.managed.get(&info.name)?.settings)))
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    pub fn apply(&mut self, seen: Seen, fleet: &mut Fleet, now: Time) {
        match seen {
            Seen::Service(name, info) => self.apply_service(name, info.map(|info| *info), fleet, now),
            Seen::Pod(name, info) => self.apply_pod(name, info.map(|info| *info), fleet, now),
            Seen::Rule(name, rule) => self.apply_rule(name, rule, fleet, now),
            Seen::Route(kind, name, leads) => self.apply_route((kind, name), leads, fleet, now),
        }
    }

    fn apply_route(&mut self, key: (&'static str, Name), leads: Option<RouteTargets>, fleet: &mut Fleet, now: Time) {
        let old = self.routes.remove(&key);
        self.routes.extend(leads.clone().map(|leads| (key, leads)));
        if old == leads {
            return;
        }
        self.effects.stale.insert(ReconcileKey::Filters);
        let namespace = |host: &Host| match host {
            Host::Service(name) if self.services.get(name)?.has_release_tool() => Some(name.namespace.clone()),
            _ => None,
        };
        let namespaces: BTreeSet<String> =
            old.iter().chain(&leads).flat_map(|it| &it.to).filter_map(namespace).collect();
        namespaces.iter().for_each(|namespace| self.follow_groups(namespace, fleet, now));
    }

    fn apply_service(&mut self, name: Name, info: Option<ServiceInfo>, fleet: &mut Fleet, now: Time) {
        if self.services.get(&name) == info.as_ref() {
            return;
        }
        let old = self.services.remove(&name);
        if let Some(old) = &old {
            let by_keys = self.by_selector.entry(name.namespace.clone()).or_default();
            let services = by_keys.entry(old.selector.keys().cloned().collect()).or_default();
            services.entry(old.selector.clone()).or_default().remove(&name);
            services.retain(|_, names| !names.is_empty());
        }
        if let Some(info) = info.as_ref().filter(|info| !info.selector.is_empty()) {
            let by_keys = self.by_selector.entry(name.namespace.clone()).or_default();
            let services = by_keys.entry(info.selector.keys().cloned().collect()).or_default();
            services.entry(info.selector.clone()).or_default().insert(name.clone());
        }
        let shape = |info: &Option<ServiceInfo>| {
            let info = info.as_ref()?;
            Some((info.selector.clone(), info.ports.clone(), info.annotations.get(EXTERNAL_NAME).cloned()))
        };
        let reshaped = shape(&old) != shape(&info);
        let may_regroup = old.iter().chain(&info).any(ServiceInfo::has_release_tool);
        self.services.extend(info.map(|info| (name.clone(), info)));
        if reshaped {
            // A route may lead from this Service to a labelled one.
            self.effects.stale.insert(ReconcileKey::Filters);
        }
        self.follow_ambient_service(&name, old.as_ref());
        self.project_service(&name, reshaped, fleet, now);
        if may_regroup {
            self.follow_groups(&name.namespace, fleet, now);
        }
        if let Some(original) = name.name.strip_suffix("-drain") {
            self.project_service(&Name::new(&name.namespace, original), false, fleet, now);
        }
    }

    fn apply_pod(&mut self, name: Name, info: Option<PodInfo>, fleet: &mut Fleet, now: Time) {
        if self.pods.get(&name) == info.as_ref() {
            return;
        }
        let mut old = self.pods.remove(&name);
        let old_labels = old.as_ref().map(|old| old.labels.clone());
        if let Some(gone) = old.take_if(|old| info.as_ref().is_none_or(|info| info.uid != old.uid)) {
            self.pod_names.remove(&gone.uid);
            fleet.remove_pod(&gone.uid, now);
        }
        if let Some(info) = info {
            self.pod_names.insert(info.uid.clone(), name.clone());
            self.pods.insert(name.clone(), info);
            self.project_pod(&name, old.is_none(), fleet, now);
            self.report_hook_giving_up(&name, old.as_ref());
            self.follow_restart(&name, old.as_ref(), fleet, now);
            self.follow_draining_label(&name, old.as_ref(), fleet, now);
        }
        self.follow_proxyless(&name, fleet, now);
        self.follow_ambient_pod(&name, old_labels.as_ref());
        self.follow_versions(&name, old_labels.as_ref());
    }

    pub(crate) fn pods_selected_by<'a>(&'a self, service: &'a ServiceInfo) -> impl Iterator<Item = &'a PodInfo> {
        self.pods_matching(&service.name.namespace, &service.selector)
    }

    fn pods_matching<'a>(&'a self, namespace: &'a str, selector: &'a Labels) -> impl Iterator<Item = &'a PodInfo> {
        let pods = self.pods.range(Name::new(namespace, "")..).map(|(_, pod)| pod);
        pods.take_while(move |pod| pod.name.namespace == namespace).filter(|pod| selects(selector, &pod.labels))
    }
}
