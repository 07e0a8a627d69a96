//! Services, pods and their addresses, as the sources describe them.
//!
//! A service's table and a pod's drain are stored here too, since they are public fields. Topology never writes them:
//! it lends them to the parts that do.

mod groups;
mod members;
mod placement;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use self::groups::Groups;
pub use self::members::{Pod, Service, Traffic};
pub(super) use self::placement::{Balance, Endpoints, Newcomer, address_in};
use super::model::{Health, Membership, Name, PodSpec, ServiceSpec};
use super::output::PodRecord;
use crate::session::id::PodUid;
use crate::session::table::SessionTable;
use crate::session::time::Time;
use crate::timing::PEERS_POD_TTL;

#[derive(Default)]
pub(super) struct Topology {
    services: HashMap<Name, Service>,
    pods: HashMap<PodUid, Pod>,
    /// By their name without its namespace.
    by_name: HashMap<String, BTreeSet<PodUid>>,
    /// Pods that only another replica's sources have shown. Their sessions are routed, and nothing else is done for them.
    peers_pods: HashMap<PodUid, Pod>,
    groups: Groups,
}

/// What applying a service's spec did.
#[derive(PartialEq, Eq)]
pub(super) enum ServiceChange {
    None,
    Settings,
    /// Ids now travel somewhere that was not looked at before.
    NewCarrier,
}

impl Topology {
    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    pub fn service_names(&self) -> Vec<Name> {
        self.services.keys().cloned().collect()
    }

    pub fn pod(&self, uid: &PodUid) -> Option<&Pod> {
        self.pods.get(uid)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn pods_named(&self, name: &str) -> impl Iterator<Item = &Pod> {
        self.by_name.get(name).into_iter().flatten().filter_map(|uid| self.pods.get(uid))
    }

    pub fn members<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Pod> + Clone {
        service.members.iter().filter_map(|uid| self.pods.get(uid))
    }

    pub fn peers_members<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Pod> {
        self.peers_pods.values().filter(|pod| pod.membership(&service.spec.name).is_some())
    }

    pub fn services_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Service> {
        pod.spec().services.keys().filter_map(|name| self.services.get(name))
    }

    pub fn service_names_of(&self, uid: &PodUid) -> Vec<Name> {
        self.pods.get(uid).map(|pod| pod.spec().services.keys().cloned().collect()).unwrap_or_default()
    }

    /// The services that have a say in the pod's drain. A retired one holds only the drains that had begun before,
    /// unless its group can still reach its sessions.
    pub fn services_holding<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Service> {
        let started = pod.drain().map(|drain| drain.started);
        self.services_of(pod).filter(move |service| {
            service.retired.is_none_or(|at| started.is_some_and(|s| s <= at) || self.is_needed_by_group(service))
        })
    }

    /// Retired services whose last drain has ended, and remnants that their group no longer needs.
    pub fn finished_services(&self) -> Vec<Name> {
        let holds = |service: &Service, pod: &Pod| {
            pod.drain().is_some_and(|drain| drain.release.is_none() && Some(drain.started) <= service.retired)
        };
        let retired = self.services().filter(|service| service.retired.is_some());
        let finished = retired.filter(|service| !self.members(service).any(|pod| holds(service, pod)));
        let remnants = self.services().filter(|service| service.spec.is_remnant() && !self.is_needed_by_group(service));
        finished.chain(remnants).map(|service| service.spec.name.clone()).collect()
    }

    pub fn endpoints<'a>(&'a self, service: &'a Service) -> Endpoints<'a> {
        let Service { spec, members, by_address, .. } = service;
        Endpoints { spec, members, by_address, pods: &self.pods, peers_pods: &self.peers_pods }
    }

    /// Lends a service's table and its count of traffic to the session scope.
    pub fn lend_table(&mut self, name: &Name) -> Option<(Endpoints<'_>, &mut SessionTable, &mut Traffic)> {
        let Service { spec, members, by_address, table, traffic, .. } = self.services.get_mut(name)?;
        Some((Endpoints { spec, members, by_address, pods: &self.pods, peers_pods: &self.peers_pods }, table, traffic))
    }

    /// Lends a pod's record to the drains, which write its `drain`, `ordered` and `unseen_until`.
    pub fn lend_record(&mut self, uid: &PodUid) -> Option<&mut PodRecord> {
        self.pods.get_mut(uid).map(|pod| &mut pod.record)
    }

    /// Takes another replica's word for a pod that our own sources do not list. `None` if that replica has forgotten it.
    /// Returns the services whose endpoints may have changed.
    pub fn note_peers_pod(&mut self, uid: &PodUid, record: Option<&PodRecord>, now: Time) -> Vec<Name> {
        let is_listed = |record: &&PodRecord| record.spec.services.keys().any(|name| self.services.contains_key(name));
        let is_news = |record: &&PodRecord| {
            self.pods.get(uid).is_none_or(|ours| ours.may_be_listed_again() && record.drain.is_none())
        };
        let before = match record.filter(is_listed).filter(is_news) {
            Some(record) => self.peers_pods.insert(uid.clone(), Pod { record: record.clone(), changed: now }),
            None => self.peers_pods.remove(uid),
        };
        before.iter().chain(self.peers_pods.get(uid)).flat_map(|pod| pod.spec().services.keys().cloned()).collect()
    }

    /// Returns the services that had them.
    pub fn forget_old_peers_pods(&mut self, now: Time) -> Vec<Name> {
        let old = self.peers_pods.extract_if(|_, pod| now >= pod.changed + PEERS_POD_TTL);
        old.flat_map(|(_, pod)| pod.record.spec.services.into_keys()).collect()
    }

    /// Since when another replica has listed a pod that our own sources do not. Its word from before `last_refill` does not
    /// count: it may have taken that back in a lost write, and repeats it otherwise.
    pub fn differs_from_peers_since(&self, last_refill: Time) -> Option<Time> {
        self.peers_pods.values().map(|pod| pod.changed).filter(|at| *at >= last_refill).min()
    }

    pub fn load_service(&mut self, spec: ServiceSpec, retired: Option<Time>) {
        self.groups.add(&spec);
        self.services.insert(spec.name.clone(), Service::new(spec, retired));
    }

    pub fn load_pod(&mut self, record: PodRecord, changed: Time) {
        let uid = record.spec.uid.clone();
        self.pods.insert(uid.clone(), Pod { record, changed });
        self.index(&uid, &BTreeMap::new());
    }

    pub fn apply_service(&mut self, spec: ServiceSpec) -> ServiceChange {
        let Some(service) = self.services.get_mut(&spec.name) else {
            // A store that lost writes may have had the service's pods without the service.
            let members = self.pods().filter(|pod| pod.membership(&spec.name).is_some());
            let members: Vec<PodUid> = members.map(|pod| pod.spec().uid.clone()).collect();
            self.load_service(spec, None);
            members.iter().for_each(|uid| self.index(uid, &BTreeMap::new()));
            return ServiceChange::Settings;
        };
        if service.spec == spec && service.retired.is_none() {
            return ServiceChange::None;
        }
        let known = &service.spec.settings.carriers;
        let new_carrier = spec.settings.carriers.iter().any(|carrier| !known.contains(carrier));
        self.groups.remove(&service.spec);
        self.groups.add(&spec);
        (service.spec, service.retired) = (spec, None);
        if new_carrier { ServiceChange::NewCarrier } else { ServiceChange::Settings }
    }

    pub fn set_switched(&mut self, name: &Name, is_switched: bool) {
        if let Some(service) = self.services.get_mut(name) {
            service.is_switched = is_switched;
        }
    }

    /// Returns whether the service was in use until now.
    pub fn retire_service(&mut self, name: &Name, now: Time) -> bool {
        let service =
            self.services.get_mut(name).filter(|service| service.retired.is_none() && !service.spec.is_remnant());
        service.map(|service| service.retired = Some(now)).is_some()
    }

    pub fn remove_service(&mut self, name: &Name) -> Option<Service> {
        self.services.remove(name).inspect(|service| self.groups.remove(&service.spec))
    }

    /// Two running pods cannot share an address, so the older one has gone. Returns the pods that `spec` replaces, or
    /// `None` if `spec` is itself the older one.
    pub fn replaced_by(&self, spec: &PodSpec) -> Option<Vec<PodUid>> {
        if spec.health == Health::Down {
            return Some(Vec::new());
        }
        let holders = spec.services.iter().flat_map(|(name, membership)| {
            membership.addresses.values().filter_map(|address| self.services.get(name)?.by_address.get(address))
        });
        let rivals: Vec<&Pod> = holders.filter(|uid| **uid != spec.uid).filter_map(|uid| self.pods.get(uid)).collect();
        if rivals.iter().any(|rival| rival.spec().health != Health::Down && rival.spec().started > spec.started) {
            return None;
        }
        let older = rivals.iter().filter(|rival| rival.spec().started <= spec.started);
        Some(older.map(|rival| rival.spec().uid.clone()).collect())
    }

    /// Records what a source says of a pod, and returns whether that is news. The pod stays in the services that no
    /// longer list it, for the sake of its sessions there.
    pub fn apply_pod(&mut self, mut spec: PodSpec, now: Time) -> bool {
        let uid = spec.uid.clone();
        spec.services.retain(|name, _| self.services.contains_key(name));
        self.add_guest_memberships(&mut spec.services);
        if spec.services.is_empty() && !self.pods.contains_key(&uid) {
            return false;
        }
        self.peers_pods.remove(&uid);
        // A service may join the group after the pod has left it, and must reach the pod's sessions too.
        let late = self.pods.get(&uid).map(|pod| self.as_guest(&pod.spec().services)).unwrap_or_default();
        let blank = || PodRecord {
            spec: PodSpec { services: BTreeMap::new(), ..spec.clone() },
            left: BTreeMap::new(),
            unseen_until: None,
            drain: None,
            ordered: Time(0),
        };
        let pod = self.pods.entry(uid.clone()).or_insert_with(|| Pod { record: blank(), changed: now });
        let before = pod.record.clone();
        pod.record.left.retain(|name, _| !spec.services.contains_key(name));
        for (name, membership) in before.spec.services.iter().chain(&late) {
            if !spec.services.contains_key(name) {
                spec.services.insert(name.clone(), membership.clone());
                pod.record.left.entry(name.clone()).or_insert(now);
            }
        }
        pod.record.spec = spec;
        if pod.record == before {
            return false;
        }
        let has_changed_role = |(name, was): (&Name, &Membership)| was.is_guest() != pod.is_guest(name);
        if pod.record.spec.health != before.spec.health
            || pod.record.left != before.left
            || before.spec.services.iter().any(has_changed_role)
        {
            pod.changed = now;
        }
        self.unlist_name(&uid, &before.spec.name.name);
        self.index(&uid, &before.spec.services);
        true
    }

    /// Returns whether that is news.
    pub fn set_health(&mut self, uid: &PodUid, health: Health, now: Time) -> bool {
        let pod = self.pods.get_mut(uid).filter(|pod| pod.spec().health != health);
        pod.map(|pod| (pod.record.spec.health, pod.changed) = (health, now)).is_some()
    }

    /// The pod has begun or ceased to take new sessions.
    pub fn mark_changed(&mut self, uid: &PodUid, now: Time) {
        if let Some(pod) = self.pods.get_mut(uid) {
            pod.changed = now;
        }
    }

    /// Takes the pod out of one service. A pod with no service and no drain is forgotten.
    pub fn drop_membership(&mut self, uid: &PodUid, name: &Name) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        pod.record.left.remove(name);
        let membership = pod.record.spec.services.remove(name);
        if pod.record.spec.services.is_empty() && pod.record.drain.is_none() {
            self.forget_pod(uid);
        }
        if let Some(service) = self.services.get_mut(name) {
            service.members.remove(uid);
            service.release_addresses(uid, membership.as_ref());
        }
    }

    /// For a pod that is in no service any more.
    pub fn forget_pod(&mut self, uid: &PodUid) {
        if let Some(pod) = self.pods.remove(uid) {
            self.unlist_name(uid, &pod.spec().name.name);
        }
    }

    fn unlist_name(&mut self, uid: &PodUid, name: &str) {
        if self.by_name.get_mut(name).is_some_and(|named| named.remove(uid) && named.is_empty()) {
            self.by_name.remove(name);
        }
    }

    fn index(&mut self, uid: &PodUid, before: &BTreeMap<Name, Membership>) {
        let pod = &self.pods[uid];
        self.by_name.entry(pod.spec().name.name.clone()).or_default().insert(uid.clone());
        for (name, membership) in &pod.spec().services {
            let Some(service) = self.services.get_mut(name) else { continue };
            service.release_addresses(uid, before.get(name));
            service.members.insert(uid.clone());
            for address in membership.addresses.values() {
                // A pod on the host's network has its address before it runs, while another may still be using it.
                if pod.spec().health != Health::Down || !service.by_address.contains_key(address) {
                    service.by_address.insert(*address, uid.clone());
                }
            }
        }
    }
}
