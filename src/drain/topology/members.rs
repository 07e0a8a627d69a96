//! A service and a pod as the core keeps them.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use crate::drain::model::{Health, Membership, Name, PodSpec, ServiceSpec};
use crate::drain::output::{PodRecord, ServiceRecord};
use crate::drain::state::{Cause, Drain, Phase};
use crate::session::id::PodUid;
use crate::session::table::SessionTable;
use crate::session::time::Time;

pub struct Service {
    pub spec: ServiceSpec,
    pub retired: Option<Time>,
    pub members: BTreeSet<PodUid>,
    pub table: SessionTable,
    pub traffic: Traffic,
    pub(super) by_address: HashMap<SocketAddr, PodUid>,
    /// A release tool switches its selector from one version's pods to another's.
    pub(super) is_switched: bool,
}

/// The requests under the current session key, which show whether it is the right one.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub requests: u64,
    pub with_id: u64,
}

pub struct Pod {
    pub record: PodRecord,
    /// When it last began or ceased to take new sessions.
    pub(super) changed: Time,
}

impl Pod {
    pub fn spec(&self) -> &PodSpec {
        &self.record.spec
    }

    pub fn drain(&self) -> Option<&Drain> {
        self.record.drain.as_ref()
    }

    pub fn phase(&self) -> Option<Phase> {
        self.drain().map(Drain::phase)
    }

    pub fn is_released(&self) -> bool {
        self.drain().is_some_and(|drain| drain.release.is_some())
    }

    pub fn membership(&self, service: &Name) -> Option<&Membership> {
        self.record.spec.services.get(service)
    }

    /// It is in `service` only for the sessions that it has.
    pub fn is_leaving(&self, service: &Name) -> bool {
        self.record.drain.is_some() || self.record.left.contains_key(service)
    }

    pub fn takes_new_sessions(&self, service: &Name) -> bool {
        self.spec().health == Health::Ready && !self.is_leaving(service) && !self.is_guest(service)
    }

    /// A Kubernetes pod that missed the webhook: nothing can hold it once it is deleted.
    pub fn is_unprotected(&self) -> bool {
        let spec = self.spec();
        spec.hook.is_none() && !spec.name.namespace.is_empty() && !spec.services.is_empty()
    }

    /// Its drain is over, and it has left its services. But it was not deleted, so a source can bring it back.
    pub(crate) fn may_be_listed_again(&self) -> bool {
        self.drain().is_some_and(|drain| drain.cause == Cause::Removed && drain.phase() == Phase::Exited)
    }

    pub(crate) fn changed(&self) -> Time {
        self.changed
    }
}

impl Service {
    pub(super) fn new(spec: ServiceSpec, retired: Option<Time>) -> Self {
        let (members, table, traffic, by_address) = Default::default();
        Self { spec, retired, members, table, traffic, by_address, is_switched: false }
    }

    /// Whether its only pod may have a stand-in before it drains. Not if a stand-in would hide entries that it needs.
    pub(crate) fn allows_stand_in_in_advance(&self) -> bool {
        !self.is_switched && !self.spec.settings.lets_sessions_cross()
    }

    pub(crate) fn record(&self) -> Box<ServiceRecord> {
        Box::new(ServiceRecord { spec: self.spec.clone(), retired: self.retired })
    }

    pub(super) fn release_addresses(&mut self, uid: &PodUid, membership: Option<&Membership>) {
        for address in membership.into_iter().flat_map(|membership| membership.addresses.values()) {
            if self.by_address.get(address) == Some(uid) {
                self.by_address.remove(address);
            }
        }
    }
}
