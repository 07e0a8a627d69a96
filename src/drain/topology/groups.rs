//! Services of one namespace that share their sessions, as the stable and canary Services of a release do.
//!
//! A route may draw any of them for any request. So a pod that one of them lists is a guest of the others: it serves
//! their requests for its sessions, and takes no new session through them. A session stays in the table of the service
//! through which it began, so joining or leaving a group moves no record.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Pod, Service, Topology};
use crate::drain::model::{Membership, Name, PodSpec, ServiceSpec};
use crate::session::id::PodUid;

/// Among a membership's subsets, this marks a guest. No real subset can have the name.
const GUEST: &str = "~guest";

/// The services of each group, by the group's namespace and name.
#[derive(Default)]
pub(super) struct Groups(HashMap<Name, BTreeSet<Name>>);

impl Groups {
    pub fn add(&mut self, spec: &ServiceSpec) {
        if let Some(group) = spec.group() {
            self.0.entry(group).or_default().insert(spec.name.clone());
        }
    }

    pub fn remove(&mut self, spec: &ServiceSpec) {
        if let Some(group) = spec.group()
            && self.0.get_mut(&group).is_some_and(|services| services.remove(&spec.name) && services.is_empty())
        {
            self.0.remove(&group);
        }
    }
}

impl ServiceSpec {
    fn group(&self) -> Option<Name> {
        Some(Name::new(&self.name.namespace, self.settings.group()?))
    }

    /// A deleted service is kept, without its ports, while its group can still reach the sessions in its table.
    pub(crate) fn is_remnant(&self) -> bool {
        self.ports.is_empty() && self.settings.group().is_some()
    }
}

impl Membership {
    pub(in crate::drain) fn is_guest(&self) -> bool {
        self.subsets.contains(GUEST)
    }
}

impl Pod {
    /// It is in `service` only because another service of the group lists it.
    pub(crate) fn is_guest(&self, service: &Name) -> bool {
        self.membership(service).is_some_and(Membership::is_guest)
    }
}

impl Topology {
    /// The services of the group that `name` is in, by their names. Empty if it is in none.
    pub fn group_of(&self, name: &Name) -> impl Iterator<Item = &Service> + use<'_> {
        let group = self.services.get(name).and_then(|service| service.spec.group());
        group.and_then(|group| self.groups.0.get(&group)).into_iter().flatten().filter_map(|it| self.services.get(it))
    }

    /// Whether the service has sessions that requests to another service of its group can reach.
    pub fn is_needed_by_group(&self, service: &Service) -> bool {
        let is_in_use = |other: &Service| other.retired.is_none() && !other.spec.is_remnant();
        let name = &service.spec.name;
        service.table.total() > 0 && self.group_of(name).any(|other| other.spec.name != *name && is_in_use(other))
    }

    /// The pod as its source last described it.
    pub fn as_listed(&self, uid: &PodUid) -> Option<PodSpec> {
        let pod = self.pods.get(uid)?;
        let mut spec = pod.spec().clone();
        spec.services.retain(|name, _| !pod.record.left.contains_key(name));
        Some(spec)
    }

    /// Makes the pod a guest of the other services of each group that lists it.
    pub(super) fn add_guest_memberships(&self, memberships: &mut BTreeMap<Name, Membership>) {
        let is_remnant = |name: &Name| self.services.get(name).is_some_and(|service| service.spec.is_remnant());
        memberships.retain(|name, membership| !membership.is_guest() && !is_remnant(name));
        memberships.extend(self.as_guest(memberships));
    }

    /// The memberships that a pod with these would gain as a guest.
    pub(super) fn as_guest(&self, memberships: &BTreeMap<Name, Membership>) -> BTreeMap<Name, Membership> {
        let mut as_guest: BTreeMap<Name, Membership> = BTreeMap::new();
        for (name, membership) in memberships.iter().filter(|(_, membership)| !membership.is_guest()) {
            for host in self.group_of(name).filter(|host| !memberships.contains_key(&host.spec.name)) {
                let guest = as_guest.entry(host.spec.name.clone()).or_default();
                guest.addresses.extend(&membership.addresses);
                guest.subsets.insert(GUEST.into());
            }
        }
        as_guest
    }
}
