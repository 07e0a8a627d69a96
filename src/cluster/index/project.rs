//! Applies the index's Services and pods to the fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::backlog::Step;
use super::{Index, Managed, ReconcileKey};
use crate::cluster::events::PendingEvent;
use crate::cluster::istio::DRAINING_LABEL;
use crate::cluster::objects::{Kind, MADE_BY_LABEL};
use crate::cluster::pod::PodInfo;
use crate::cluster::reasons;
use crate::cluster::service::{ServiceInfo, is_labelled, read_settings};
use crate::cluster::{PREFIX, US, eviction, mirror, selects};
use crate::drain::fleet::Fleet;
use crate::drain::model::{Health, Membership, Name, PodSpec, ServiceSpec};
use crate::session::settings::Settings;
use crate::session::time::{Time, show_duration};

/// If a pod and its Service have both existed for less than this when the watch reports them, the pod is assumed to
/// have no untracked sessions.
const WATCH_LAG: Duration = Duration::from_secs(3);
/// How far a node's clock may be ahead of ours.
const NODE_CLOCK_SLACK: Duration = Duration::from_secs(3);

type Complaint = (&'static str, String);

impl Index {
    /// Called once every kind has been listed. Applies the whole index to the fleet, and removes the stored pods and
    /// Services that the cluster no longer has.
    pub fn finish_sync(&mut self, fleet: &mut Fleet, now: Time) {
        self.synced = true;
        let stored: Vec<_> = fleet.pods().map(|pod| pod.spec().uid.clone()).collect();
        let names = self.services.keys().cloned().chain(fleet.services().map(|service| service.spec.name.clone()));
        let services = names.collect::<BTreeSet<_>>().into_iter().map(|name| Step::Service { name, reselect: true });
        // Without a store, the label is the only record of a `drainkeeper drain`.
        let labelled = Step::DrainLabelled { except: stored.iter().cloned().collect() };
        self.schedule(Step::remove_gone(&stored).chain(services).chain([labelled]), fleet, now);
    }

    /// Whether the name of the Service's mirror is short enough, and is not taken by a user's Service.
    pub fn can_mirror(&self, service: &Name) -> bool {
        let name = mirror::name_for(service);
        name.name.len() <= 63
            && self.services.get(&name).is_none_or(|existing| existing.labels.contains_key(MADE_BY_LABEL))
    }

    pub(super) fn project_service(&mut self, name: &Name, reselect: bool, fleet: &mut Fleet, now: Time) {
        if self.synced {
            self.schedule([Step::Service { name: name.clone(), reselect }], fleet, now);
        }
    }

    /// `selected` are the pods that the Service's selector matches.
    pub(super) fn project_spec(
        &mut self,
        name: &Name,
        reselect: bool,
        selected: Vec<Name>,
        fleet: &mut Fleet,
        now: Time,
    ) {
        let is_grouped = |index: &Self| index.group_of(name).next().is_some();
        let was_grouped = is_grouped(self);
        self.project_one_spec(name, reselect, selected, fleet, now);
        if was_grouped || is_grouped(self) {
            self.follow_groups(&name.namespace, fleet, now);
        }
    }

    fn project_one_spec(
        &mut self,
        name: &Name,
        mut reselect: bool,
        mut selected: Vec<Name>,
        fleet: &mut Fleet,
        now: Time,
    ) {
        self.effects.stale.insert(ReconcileKey::Service(name.clone()));
        let Some(info) = self.services.get(name).cloned() else {
            self.forget_managed(name);
            self.complaints.remove(name);
            return fleet.delete_service(name);
        };
        let mut complaints = Vec::new();
        let Some(settings) = self.settings_for(&info, fleet, &mut complaints) else {
            self.forget_managed(name);
            fleet.retire_service(name, now);
            return self.complain(&info, complaints);
        };
        let ports = info.model_ports();
        let numbers: Vec<u16> = ports.iter().map(|port| port.number).collect();
        let balancing = self.balancing(name, &numbers);
        let mut spec = ServiceSpec {
            name: name.clone(),
            settings: settings.clone(),
            ports,
            hashed: balancing.hashed,
            generated_cookie: balancing.generated_cookie,
        };
        if !settings.is_set("session") && !balancing.keys.is_empty() {
            let keys: Vec<String> = balancing.keys.iter().map(ToString::to_string).collect();
            complaints.extend(
                spec.settings
                    .set("session", &keys.join(", "))
                    .err()
                    .map(|error| (reasons::BAD_SETTING, format!("its DestinationRule: {error}"))),
            );
        }
        let session = BTreeMap::from(spec.settings.clone()).remove("session");
        let grouping = self.grouping(&info, &settings, session.is_some(), fleet);
        for (key, value) in [("group", &grouping.name), ("session", &grouping.session)] {
            // This changes nothing if the user has written the setting.
            let _ = value.as_ref().map(|value| spec.settings.set(key, value));
        }
        complaints.extend(self.caveats(&info, &spec, fleet));
        self.complain(&info, complaints);
        fleet.apply_service(spec);
        fleet.set_switched(name, info.is_switched());

        let managed = Managed { settings, subsets: balancing.subsets.clone(), session, grouping };
        let before = self.managed.insert(name.clone(), managed);
        self.find_versions(name);
        reselect |= before.as_ref().is_none_or(|before| before.subsets != balancing.subsets);
        let members = fleet
            .service(name)
            .into_iter()
            .flat_map(|service| fleet.members(service))
            .map(|pod| pod.spec().name.clone());
        let mut members: BTreeSet<Name> = members.collect();
        selected.retain(|pod| members.remove(pod) || reselect);
        // Apply the pods that leave the Service last. Otherwise, between two batches, all of its pods could be
        // draining.
        selected.extend(members);
        self.project_pods(&selected, before.is_none(), fleet, now);
    }

    fn forget_managed(&mut self, name: &Name) {
        self.managed.remove(name);
        self.find_versions(name);
    }

    /// Applies one pod to the fleet. `late` is true if the pod or one of its Services is new to the index, so that the
    /// pod may have untracked sessions.
    pub(super) fn project_pod(&mut self, name: &Name, late: bool, fleet: &mut Fleet, now: Time) {
        let Some(info) = self.pods.get(name).filter(|_| self.synced) else { return };
        if info.finished {
            return fleet.remove_pod(&info.uid, now);
        }
        let known: Vec<Name> =
            fleet.pod(&info.uid).map(|pod| pod.spec().services.keys().cloned().collect()).unwrap_or_default();
        let services: Vec<&ServiceInfo> = self
            .selecting(&name.namespace, &info.labels)
            .filter(|service| fleet.service(&service.name).is_some())
            .collect();
        if services.is_empty() && known.is_empty() {
            return;
        }
        let membership = |service: &&ServiceInfo| {
            let subsets = self.managed.get(&service.name).into_iter().flat_map(|managed| &managed.subsets);
            let subsets =
                subsets.filter(|(_, labels)| selects(labels, &info.labels)).map(|(name, _)| name.clone()).collect();
            (service.name.clone(), Membership { addresses: info.addresses(service), subsets })
        };
        let memberships: BTreeMap<Name, Membership> = services.iter().map(membership).collect();
        let ports: Vec<u16> =
            memberships.values().flat_map(|member| member.addresses.values()).map(|at| at.port()).collect();
        let spec = PodSpec {
            uid: info.uid.clone(),
            name: name.clone(),
            health: info.health(&ports),
            started: info.started,
            stateful: info.stateful,
            hook: info.hook,
            deletion: eviction::limited_deletion(info, self, fleet),
            services: memberships,
        };
        let served_unseen = |service: &&ServiceInfo| {
            !known.contains(&service.name)
                && info.started.is_some_and(|started| started.max(service.created) + WATCH_LAG < now)
        };
        let unseen = late && spec.health != Health::Down && services.iter().any(served_unseen);
        if known.is_empty() && spec.hook.is_none() && spec.deletion.is_none() {
            let note =
                "It was made without drainkeeper's hook, so deleting it will break its sessions; restart its workload"
                    .into();
            let (name, uid) = (name.clone(), info.uid.as_str().into());
            self.effects.remarks.push(PendingEvent {
                kind: Kind::Pod,
                name,
                uid,
                warning: true,
                reason: reasons::UNPROTECTED,
                note,
            });
        }
        fleet.set_tunnel(&info.uid, info.tunnel());
        // Record that the pod may have untracked sessions before applying the deletion, which starts the drain.
        if unseen {
            fleet.apply_pod(
                PodSpec { deletion: fleet.pod(&info.uid).and_then(|pod| pod.spec().deletion), ..spec.clone() },
                now,
            );
            fleet.mark_unseen(&info.uid, now);
        }
        fleet.apply_pod(spec, now);
        self.effects.stale.insert(ReconcileKey::Pod(info.uid.clone()));
    }

    /// The kubelet's own Event for a failed preStop does not say why it failed.
    pub(super) fn report_hook_giving_up(&mut self, name: &Name, old: Option<&PodInfo>) {
        let Some(pod) = self.pods.get(name).filter(|_| old.is_none_or(|old| old.hook_gave_up.is_none())) else {
            return;
        };
        let Some(words) = pod.hook_gave_up.as_ref().filter(|_| pod.hook.is_some()) else { return };
        let note = format!(
            "The hook let the pod go by itself, and its sessions may have broken: {}",
            words.replace(char::is_control, " ")
        );
        let (name, uid, reason) = (name.clone(), pod.uid.as_str().into(), reasons::HOOK_GAVE_UP);
        self.effects.remarks.push(PendingEvent { kind: Kind::Pod, name, uid, warning: true, reason, note });
    }

    /// Notices a restart that came and went between two versions of the pod.
    pub(super) fn follow_restart(&self, name: &Name, old: Option<&PodInfo>, fleet: &mut Fleet, now: Time) {
        let Some((pod, old)) = self.pods.get(name).zip(old) else { return };
        let memberships = fleet.pod(&pod.uid).into_iter().flat_map(|pod| pod.spec().services.values());
        let ports: Vec<u16> = memberships.flat_map(|member| member.addresses.values()).map(|at| at.port()).collect();
        if let Some(at) = pod.restarted_since(old, &ports) {
            fleet.note_restart(&pod.uid, at.min(now) - NODE_CLOCK_SLACK, now);
        }
    }

    /// Starts or cancels a drain when a user sets or removes `istio.io/draining`, which takes the pod out of the
    /// balancer.
    pub(super) fn follow_draining_label(&self, name: &Name, old: Option<&PodInfo>, fleet: &mut Fleet, now: Time) {
        let theirs =
            |pod: &PodInfo| pod.labels.get(DRAINING_LABEL).is_some_and(|value| !value.is_empty() && value != US);
        let Some(pod) = self.pods.get(name).filter(|_| self.synced) else { return };
        match (old.is_some_and(theirs), theirs(pod)) {
            (false, true) => fleet.start_drain(&pod.uid, now),
            (true, false) => drop(fleet.cancel_drain(&pod.uid, now)),
            _ => {}
        }
    }

    /// `None` if the Service is not labelled or has no selector. If a setting is invalid, the last good ones stay in
    /// force.
    fn settings_for(&self, info: &ServiceInfo, fleet: &Fleet, complaints: &mut Vec<Complaint>) -> Option<Settings> {
        let stored =
            fleet.service(&info.name).filter(|service| service.retired.is_none()).map(|service| &service.spec.settings);
        let last_good = self.managed.get(&info.name).map(|managed| &managed.settings).or(stored);
        let labelled = is_labelled(&info.labels).unwrap_or_else(|problem| {
            complaints.push((reasons::BAD_SETTING, problem));
            last_good.is_some()
        });
        if !labelled {
            return None;
        }
        if info.selector.is_empty() {
            complaints.push((
                reasons::NO_SELECTOR,
                "spec.selector: is empty, so it has no pods to hold; label a Service that has one".into(),
            ));
            return None;
        }
        let (settings, errors) = read_settings(&info.annotations);
        let outcome = if last_good.is_some() { "The last good settings stay in force" } else { "It is ignored" };
        complaints.extend(
            errors.iter().map(|error| (reasons::BAD_SETTING, format!("annotation {PREFIX}{error}. {outcome}"))),
        );
        Some(last_good.filter(|_| !errors.is_empty()).cloned().unwrap_or(settings))
    }

    /// Settings that are valid but will not have their whole effect.
    fn caveats(&self, info: &ServiceInfo, spec: &ServiceSpec, fleet: &Fleet) -> Vec<Complaint> {
        let ceiling = fleet.policy().max_drain_ceiling;
        let mut caveats = Vec::new();
        if spec.settings.max_drain.is_some_and(|wanted| wanted > ceiling) {
            let ceiling = show_duration(ceiling);
            caveats.push((
                reasons::MAX_DRAIN_CAPPED,
                format!(
                    "annotation {PREFIX}max-drain: is cut to {ceiling}; lower it, or raise the chart's maxDrainCeiling"
                ),
            ));
        }
        if spec.settings.mirror && !self.can_mirror(&info.name) {
            let mirror = mirror::name_for(&info.name).name;
            caveats.push((reasons::NO_MIRROR, format!("annotation {PREFIX}mirror: the name {mirror} is taken or longer than 63 characters; rename a Service")));
        }
        caveats.extend(self.proxyless_risk(info).map(|risk| (risk.reason(), risk.explain(info, &self.proxyless_pods))));
        caveats
    }

    /// Queues an Event for each complaint that the Service did not already have.
    fn complain(&mut self, info: &ServiceInfo, complaints: Vec<Complaint>) {
        let said = self.complaints.remove(&info.name).unwrap_or_default();
        for (reason, problem) in complaints {
            if !said.contains(&problem) {
                let (name, uid, note) =
                    (info.name.clone(), info.uid.clone(), format!("Service {}: {problem}", info.name));
                self.effects.remarks.push(PendingEvent { kind: Kind::Service, name, uid, warning: true, reason, note });
            }
            self.complaints.entry(info.name.clone()).or_default().push(problem);
        }
    }
}
