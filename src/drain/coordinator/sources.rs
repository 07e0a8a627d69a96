//! The steps that follow when a source describes a service or a pod.

use std::collections::BTreeMap;

use super::Coordinator;
use crate::drain::drains::lifecycle;
use crate::drain::model::{Health, Name, PodSpec, ServiceSpec};
use crate::drain::state::{Phase, Reason};
use crate::drain::topology::ServiceChange;
use crate::drain::tunnels::Tunnel;
use crate::session::id::PodUid;
use crate::session::table::Fate;
use crate::session::time::Time;

impl Coordinator {
    pub fn set_tunnel(&mut self, uid: &PodUid, tunnel: Tunnel) {
        self.tunnels.set(uid, tunnel);
    }

    pub fn set_switched(&mut self, name: &Name, is_switched: bool) {
        self.topology.set_switched(name, is_switched);
    }

    pub fn apply_service(&mut self, spec: ServiceSpec) {
        let name = spec.name.clone();
        let role = |spec: &ServiceSpec| (spec.settings.group().map(String::from), spec.is_remnant());
        let is_regrouped = self.topology.service(&name).is_none_or(|service| role(&service.spec) != role(&spec));
        is_regrouped.then(|| self.queue_regrouping(&name));
        let change = self.topology.apply_service(spec);
        if change == ServiceChange::None {
            return;
        }
        is_regrouped.then(|| self.queue_regrouping(&name));
        self.scopes.add(&name);
        self.output.voided_pods.extend(self.members_of(&name));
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
        self.absorb_early_records(self.next_sweep);
    }

    pub fn retire_service(&mut self, name: &Name, now: Time) {
        if self.topology.retire_service(name, now) {
            self.save_service(name);
        }
    }

    pub fn delete_service(&mut self, name: &Name) {
        if let Some(service) = self.topology.service(name).filter(|service| self.topology.is_needed_by_group(service)) {
            return self.apply_service(ServiceSpec { ports: Vec::new(), ..service.spec.clone() });
        }
        self.queue_regrouping(name);
        for uid in self.members_of(name) {
            if self.topology.pod(&uid).and_then(|pod| pod.phase()) == Some(Phase::Draining) {
                self.drains.note_sessions_lost(&uid, self.sessions_in(&uid, std::slice::from_ref(name)));
            }
            self.drop_membership(&uid, name);
        }
        if let Some(service) = self.topology.remove_service(name) {
            self.scopes.remove(name, service.table);
            self.save_service(name);
        }
    }

    pub fn apply_pod(&mut self, spec: PodSpec, now: Time) {
        let uid = spec.uid.clone();
        let Some(replaced) = self.topology.replaced_by(&spec) else { return };
        replaced.iter().for_each(|older| self.remove_pod(older, now));
        let health = self.topology.pod(&uid).map(|pod| pod.spec().health);
        if !self.topology.apply_pod(spec, now) {
            return;
        }
        // These are recorded before a deletion is applied, since that starts the drain.
        self.note_early_answers(&uid);
        if health.is_none() {
            self.expose_new_pod_to_last_gap(&uid, now);
        }
        self.merge_peer_record(&uid, now);
        let transition = self.topology.pod(&uid).and_then(|pod| lifecycle::by_sources(&pod.record));
        self.carry_out(&uid, transition, now);
        // Another replica's record of this deletion can be merged now that the drain has begun here too.
        self.merge_peer_record(&uid, now);
        self.advance_pod(&uid, now);
        self.note_exit(&uid, health, now);
        self.save_pod(&uid);
    }

    pub fn withdraw_pod(&mut self, uid: &PodUid, now: Time) {
        if let Some(pod) = self.topology.pod(uid) {
            self.apply_pod(PodSpec { services: BTreeMap::new(), ..pod.spec().clone() }, now);
        }
    }

    pub fn set_health(&mut self, uid: &PodUid, health: Health, now: Time) {
        let before = self.topology.pod(uid).map(|pod| pod.spec().health);
        if self.topology.set_health(uid, health, now) {
            self.advance_pod(uid, now);
            self.note_exit(uid, before, now);
            self.save_pod(uid);
        }
    }

    pub fn remove_pod(&mut self, uid: &PodUid, now: Time) {
        self.tunnels.forget(uid);
        self.finish_departure(uid, Reason::AppNotRunning, now);
        self.release(uid, Reason::AppNotRunning, now);
        if self.topology.pod(uid).is_none_or(|pod| pod.phase() == Some(Phase::Exited)) {
            return;
        }
        self.edit_drain(uid, |drain| drain.exited = Some(now));
        let services = self.topology.service_names_of(uid);
        services.iter().for_each(|name| self.drop_membership(uid, name));
        self.save_pod(uid);
        self.work_off_backlog(&services, now);
    }

    /// A pod that answered before any source had shown it may have sessions that the table lacks.
    fn note_early_answers(&mut self, uid: &PodUid) {
        let memberships = self.topology.pod(uid).into_iter().flat_map(|pod| &pod.spec().services);
        let addresses = memberships
            .flat_map(|(name, membership)| membership.addresses.values().map(move |address| (name, *address)));
        if let Some(last) =
            addresses.filter_map(|(name, address)| self.scopes.take_unknown_address(name, address)).max()
        {
            self.mark_untracked_sessions(uid, last);
        }
    }

    fn note_exit(&mut self, uid: &PodUid, health_before: Option<Health>, now: Time) {
        let is_down = self.topology.pod(uid).is_some_and(|pod| pod.spec().health == Health::Down);
        if is_down && health_before.is_some_and(|health| health != Health::Down) {
            self.note_restart(uid, Time(u64::MAX), now);
        }
    }

    /// An application that has exited comes back without its sessions, unless it keeps them elsewhere. So they still
    /// route to the pod, and hold it again only once it has accepted them. Those that were used from
    /// `running_since` on are the new run's.
    pub fn note_restart(&mut self, uid: &PodUid, running_since: Time, now: Time) {
        let services = self.topology.service_names_of(uid);
        self.output.voided_pods.insert(uid.clone());
        self.in_scopes(&services, |scope| scope.set_aside(uid, Fate::Dormant(running_since)));
        self.work_off_backlog(&services, now);
    }

    pub(super) fn drop_membership(&mut self, uid: &PodUid, name: &Name) {
        self.in_scopes(std::slice::from_ref(name), |scope| scope.set_aside(uid, Fate::Removed));
        self.topology.drop_membership(uid, name);
        self.output.voided_pods.insert(uid.clone());
        self.output.services.insert(name.clone());
        self.save_pod(uid);
    }

    pub(super) fn members_of(&self, name: &Name) -> Vec<PodUid> {
        self.topology.service(name).map(|service| service.members.iter().cloned().collect()).unwrap_or_default()
    }
}
