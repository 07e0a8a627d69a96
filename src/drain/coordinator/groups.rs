//! The steps that involve several services of a group: finding the table that has a request's session, and keeping
//! each pod a guest of the right services.

use super::Coordinator;
use crate::drain::exchange::Exchange;
use crate::drain::model::Name;
use crate::drain::placement::Target;
use crate::drain::scope::Knowledge;
use crate::session::id::SessionKey;
use crate::session::message::Headers;
use crate::session::time::Time;

const PODS_IN_A_BATCH: usize = 128;

impl Coordinator {
    /// The other service of the target's group whose table has the request's session, or awaits its first answer.
    /// `None` leaves the request to the target's own table.
    pub fn sibling_for(&mut self, target: &Target, request: &Headers, now: Time) -> Option<Name> {
        let group = self.group_names(&target.service);
        if group.len() < 2 {
            return None;
        }
        let keys: Vec<SessionKey> = self.scope(&target.service)?.keys_in(request);
        // Every service of the group looks in the same order, so they agree if two tables have one id.
        let pairs = keys.iter().flat_map(|key| group.iter().map(move |name| (name, *key)));
        let known = pairs.filter_map(|(name, key)| Some((name, self.scope(name)?.knowledge_of(key, now)?)));
        let (name, _): (&Name, Knowledge) = known.min_by_key(|(_, knowledge)| *knowledge)?;
        (*name != target.service).then(|| name.clone())
    }

    pub fn request(&mut self, target: &Target, request: Headers, now: Time) -> Option<Exchange> {
        let sibling = self.sibling_for(target, &request, now);
        self.step(sibling.as_ref().unwrap_or(&target.service), now, |scope| scope.request(target, request, now))
    }

    /// Routes the request again if any table of its group has pinned one of its ids since.
    pub fn reconsider(&mut self, target: &Target, exchange: &mut Exchange, now: Time) {
        let sibling = self.sibling_for(target, &exchange.request, now);
        let is_in_place = *sibling.as_ref().unwrap_or(&target.service) == exchange.service;
        let Some(mut scope) = self.scope(&exchange.service) else { return };
        if is_in_place {
            return scope.reconsider(target, exchange, now);
        }
        scope.withdraw(exchange, now);
        drop(scope);
        if let Some(again) = self.request(target, exchange.request.clone(), now) {
            *exchange = again;
        }
    }

    /// Counts each id that the response has minted while another table of the group has it for another pod.
    pub fn note_collisions_in_group(&mut self, exchange: &Exchange, now: Time) {
        let Some(pod) = &exchange.pod else { return };
        for sibling in self.group_names(&exchange.service).iter().filter(|name| **name != exchange.service) {
            for (_, key) in exchange.opened.iter().filter(|(_, key)| exchange.ids.iter().all(|id| id.key != *key)) {
                if self.scope(sibling).is_some_and(|scope| scope.owner_of(*key, now).is_some_and(|it| it != pod)) {
                    self.step(&exchange.service, now, |scope| scope.note_collision(pod, now));
                }
            }
        }
    }

    /// Empty for a service that is in no group.
    pub(super) fn group_names(&self, name: &Name) -> Vec<Name> {
        self.topology.group_of(name).map(|service| service.spec.name.clone()).collect()
    }

    /// The service is about to change its group, or has just done so.
    pub(super) fn queue_regrouping(&mut self, name: &Name) {
        let services = self.topology.group_of(name);
        self.to_regroup.extend(services.flat_map(|service| service.members.iter().cloned()));
    }

    /// Brings the memberships of a batch of pods up to date. Returns whether more pods are due.
    pub(super) fn regroup(&mut self, now: Time) -> bool {
        for _ in 0..PODS_IN_A_BATCH {
            let Some(uid) = self.to_regroup.pop_first() else { return false };
            if let Some(spec) =
                self.topology.as_listed(&uid).filter(|_| self.topology.pod(&uid).is_some_and(|pod| !pod.is_released()))
            {
                self.apply_pod(spec, now);
            }
        }
        true
    }
}
