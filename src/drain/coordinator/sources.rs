//! The steps that follow when a source describes a service or a pod.

use std::collections::BTreeMap;

use super::Coordinator;
use crate::drain::drains::{self, lifecycle};
use crate::drain::model::{Health, Name, PodSpec, ServiceSpec};
use crate::drain::state::{Phase, Reason};
use crate::drain::topology::ServiceChange;
use crate::session::id::PodUid;
use crate::session::time::Time;

impl Coordinator {
    pub fn apply_service(&mut self, spec: ServiceSpec) {
        let name = spec.name.clone();
        let change = self.topology.apply_service(spec);
        if change == ServiceChange::None {
            return;
        }
        self.scopes.add(&name);
        if change == ServiceChange::NewCarrier {
            self.in_scopes(std::slice::from_ref(&name), |scope| scope.reset_traffic());
            // Whatever its pods answered so far may have started sessions under the new carrier.
            for uid in self.members_of(&name) {
                if let Some(last_answer) = self.drains.last_answer(&uid) {
                    self.mark_untracked_sessions(&uid, last_answer);
                }
            }
        }
        self.save_service(&name);
        if let Some((arrived, changes)) = self.peers.take_pins(&name) {
            changes.into_iter().for_each(|change| self.absorb(change, arrived));
        }
    }

    pub fn retire_service(&mut self, name: &Name, now: Time) {
        if self.topology.retire_service(name, now) {
            self.save_service(name);
        }
    }

    pub fn delete_service(&mut self, name: &Name) {
        self.members_of(name).iter().for_each(|uid| self.drop_membership(uid, name));
        if self.topology.remove_service(name).is_some() {
            self.scopes.remove(name);
            self.save_service(name);
        }
    }

    pub fn apply_pod(&mut self, spec: PodSpec, now: Time) {
        let uid = spec.uid.clone();
        let Some(replaced) = self.topology.replaced_by(&spec) else { return };
        replaced.iter().for_each(|older| self.remove_pod(older, now));
        if !self.topology.apply_pod(spec, now) {
            return;
        }
        self.merge_peer_record(&uid, now);
        let transition = self.topology.pod(&uid).and_then(|pod| lifecycle::by_sources(&pod.record));
        self.carry_out(&uid, transition, now);
        // Another replica's record of this deletion can be merged now that the drain has begun here too.
        self.merge_peer_record(&uid, now);
        self.advance_pod(&uid, now);
        self.save_pod(&uid);
    }

    pub fn withdraw_pod(&mut self, uid: &PodUid, now: Time) {
        if let Some(pod) = self.topology.pod(uid) {
            self.apply_pod(PodSpec { services: BTreeMap::new(), ..pod.spec().clone() }, now);
        }
    }

    pub fn set_health(&mut self, uid: &PodUid, health: Health, now: Time) {
        if self.topology.set_health(uid, health, now) {
            self.save_pod(uid);
        }
    }

    pub fn remove_pod(&mut self, uid: &PodUid, now: Time) {
        self.release(uid, Reason::AppNotRunning, now);
        if self.topology.pod(uid).is_none_or(|pod| pod.phase() == Some(Phase::Exited)) {
            return;
        }
        self.edit_drain(uid, |drain| drain.exited = Some(now));
        self.topology.service_names_of(uid).iter().for_each(|name| self.drop_membership(uid, name));
        self.save_pod(uid);
    }

    pub fn mark_untracked_sessions(&mut self, uid: &PodUid, until: Time) {
        if self.topology.lend_record(uid).is_some_and(|pod| drains::mark_untracked_sessions(pod, until)) {
            self.save_pod(uid);
        }
    }

    pub(super) fn drop_membership(&mut self, uid: &PodUid, name: &Name) {
        self.in_scopes(std::slice::from_ref(name), |scope| scope.forget_sessions(uid));
        self.topology.drop_membership(uid, name);
        self.output.services.insert(name.clone());
        self.save_pod(uid);
    }

    pub(super) fn members_of(&self, name: &Name) -> Vec<PodUid> {
        self.topology.service(name).map(|service| service.members.iter().cloned().collect()).unwrap_or_default()
    }
}
