//! Decides a restart's next step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::apps::v1::{DeploymentSpec, ReplicaSet};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::detached::HASH_LABEL;
use super::snapshot::Snapshot;
use crate::cluster::pod::PodInfo;
use crate::cluster::service::protocol;
use crate::cluster::{LABEL, PREFIX, selects};
use crate::drain::model::Protocol;
use crate::server::proto::drain::Phase;
use crate::session::settings::Settings;
use crate::session::time::Time;

pub(super) const WITHOUT_HOOK: &str = "does not get the hook; see that the chart's webhook.excludedNamespaces does not \
                                       list this namespace, and run `drainkeeper doctor`";
/// Kubernetes' defaults.
const DEFAULT_SURGE_PERCENT: usize = 25;
const DEFAULT_PROGRESS_DEADLINE: i32 = 600;

/// What was known when the command started.
pub(super) struct Run {
    /// The UIDs of the pods at the start. Any other pod without the hook is a failed replacement, and replacing those
    /// would never end.
    first_pods: BTreeSet<String>,
    installed: Option<Time>,
    skips_idle_timeout: bool,
    started: Time,
}

impl Run {
    pub(super) fn new(first: &Snapshot, installed: Option<Time>, skips_idle_timeout: bool, started: Time) -> Self {
        let first_pods = first.pods.iter().filter_map(ResourceExt::uid).collect();
        Self { first_pods, installed, skips_idle_timeout, started }
    }

    fn is_failed_replacement(&self, pod: &Pod) -> bool {
        !has_hook(pod) && pod.uid().is_some_and(|uid| !self.first_pods.contains(&uid))
    }
}

#[derive(Debug)]
pub(super) enum Step<'a> {
    Detach(&'a Pod, &'a ReplicaSet),
    Drain(&'a Pod),
    Delete(&'a Pod),
    /// Wait for something that ends by itself.
    Wait(String),
    /// The restart stops if nothing has moved for `patience`.
    Blocked {
        why: String,
        patience: Duration,
    },
    Done,
}

/// Picks the next step. Pods that are already detached are drained and deleted even if no further pod can be detached.
pub(super) fn next_step<'a>(snapshot: &'a Snapshot, run: &Run, now: Time) -> Step<'a> {
    let is_spent = |pod: &&Pod| {
        let released = snapshot.drain_of(pod).is_some_and(|drain| drain.phase() != Phase::Draining);
        pod.metadata.deletion_timestamp.is_none() && (released || PodInfo::from(*pod).finished)
    };
    if let Some(pod) = snapshot.detached().find(is_spent) {
        return Step::Delete(pod);
    }

    let spec: &DeploymentSpec = &snapshot.deployment.spec;
    let wanted: usize = count(spec.replicas.unwrap_or(1));
    let replicas: Vec<(&Pod, &ReplicaSet)> = snapshot.replicas().collect();
    let (available, starting): (Vec<&Pod>, Vec<&Pod>) = replicas
        .iter()
        .map(|(pod, _)| *pod)
        .partition(|pod| !run.is_failed_replacement(pod) && is_available(snapshot, spec, pod, now));
    let missing: usize = wanted.saturating_sub(available.len());
    let undrained: Vec<&Pod> = snapshot.undrained().collect();
    let stalled = |why: String| Step::Blocked { why, patience: progress_deadline(snapshot) };

    // Leave one detached pod undrained for each missing replica, so that as many pods take new sessions as before.
    if let Some(pod) = undrained.get(missing) {
        return match snapshot.as_managed(pod).next() {
            Some(_) => Step::Drain(pod),
            None => Step::Blocked { why: unlabelled(pod), patience: Duration::ZERO },
        };
    }
    if let Some(pod) = starting.iter().find(|pod| run.is_failed_replacement(pod)) {
        return Step::Blocked {
            why: format!("the new pod {} {WITHOUT_HOOK}", pod.name_any()),
            patience: Duration::ZERO,
        };
    }
    let Some(&(pod, replica_set)) = replicas.iter().find(|(pod, _)| !has_hook(pod)) else {
        return match (undrained.is_empty(), snapshot.detached().next()) {
            (false, _) => stalled(why_missing(snapshot, &starting)),
            (true, Some(_)) => Step::Wait("Waiting for the old pods to drain and exit.".into()),
            (true, None) => Step::Done,
        };
    };

    if let Some(why) = refusal(snapshot, spec, pod, replica_set) {
        return Step::Blocked { why, patience: patience_with_refusal(snapshot) };
    }
    if let Some((_, service)) = snapshot.labelled(pod).find(|(_, service)| snapshot.managed(service).is_none()) {
        return stalled(format!("the coordinator does not list Service {}; run `drainkeeper doctor`", service.name));
    }
    let observed: Option<i64> = snapshot.deployment.status.as_ref().and_then(|status| status.observed_generation);
    if observed < snapshot.deployment.metadata.generation {
        return stalled("its controller has not acted on the last change to it".into());
    }
    // Disruption budgets count a detached pod as a replica, so no more are detached than a rollout would add.
    if missing > undrained.len() || missing >= max_surge(spec, wanted) || replicas.len() < wanted {
        return stalled(why_missing(snapshot, &starting));
    }
    match all_sessions_seen_at(snapshot, run, pod).filter(|at| now < *at && !run.skips_idle_timeout) {
        Some(at) => Step::Wait(format!(
            "Waiting until {at}, one idle-timeout after drainkeeper began to follow the Service. Until then a session \
             may be idle and still unknown, and a new pod could take its hash. --now skips this wait."
        )),
        None => Step::Detach(pod, replica_set),
    }
}

/// A refusal stops the restart at once, unless a detached pod is still waiting for its replacement.
pub(super) fn patience_with_refusal(snapshot: &Snapshot) -> Duration {
    if snapshot.undrained().next().is_some() { progress_deadline(snapshot) } else { Duration::ZERO }
}

/// Warnings about traffic that the restart cannot protect. They do not stop it.
pub(super) fn warnings(snapshot: &Snapshot) -> Vec<String> {
    let Some((pod, _)) = snapshot.replicas().find(|(pod, _)| !has_hook(pod)) else { return Vec::new() };
    let mut warnings: Vec<String> = Vec::new();
    for (_, service) in snapshot.labelled(pod) {
        warnings.extend(service.ports.iter().filter(|port| protocol(port) == Protocol::Tcp).map(|port| {
            format!(
                "Warning: port {} of Service {} is TCP. Only the hook counts such connections, so they may be cut.",
                port.port, service.name
            )
        }));
    }
    warnings
}

/// Why `pod` cannot be replaced safely.
fn refusal(snapshot: &Snapshot, spec: &DeploymentSpec, pod: &Pod, replica_set: &ReplicaSet) -> Option<String> {
    if spec.strategy.as_ref().and_then(|strategy| strategy.type_.as_deref()) == Some("Recreate") {
        let why = "spec.strategy.type: is Recreate, but each old pod would run beside its replacement; if that is safe, \
                   set it to RollingUpdate";
        return Some(why.into());
    }
    let has_replicas = |set: &&ReplicaSet| set.spec.replicas > Some(0);
    if snapshot.own_replica_sets().filter(has_replicas).count() > 1 {
        return Some("a rollout is under way, and deletes the old pods itself; let it finish, or undo it".into());
    }
    if snapshot.labelled(pod).next().is_none() {
        return Some(unlabelled(pod));
    }
    let template = replica_set.spec.template.as_ref().and_then(|template| template.metadata.as_ref()?.labels.as_ref());
    if let Some((_, service)) = snapshot.selecting(pod).find(|(_, service)| service.selector.contains_key(HASH_LABEL)) {
        return Some(format!(
            "Service {}: spec.selector has {HASH_LABEL}, so it would drop a pod that left its ReplicaSet; select by \
             other labels",
            service.name
        ));
    }
    if snapshot.labelled(pod).all(|(_, service)| service.headless) {
        let why = "its labelled Services are headless, so no session is pinned; label a Service that has a cluster IP";
        return Some(why.into());
    }
    snapshot.labelled(pod).find_map(|(_, service)| {
        let problem: String = if !template.is_some_and(|labels| selects(&service.selector, labels)) {
            "selects its pods by a label that the pod template lacks, so it would not select their replacements; \
             select by the template's labels"
                .into()
        } else if !service.headless && !snapshot.managed(&service)?.settings.contains_key("session") {
            format!(
                "has no session key, so no session would hold a pod; annotate it with {PREFIX}session, or with \
                 {PREFIX}session=none if only open requests matter"
            )
        } else {
            return None;
        };
        Some(format!("Service {} {problem}", service.name))
    })
}

fn unlabelled(pod: &Pod) -> String {
    format!(
        "no labelled Service selects pod {}; run `kubectl -n {} label service NAME {LABEL}=true` first",
        pod.name_any(),
        pod.namespace().unwrap_or_default()
    )
}

/// The time by which every session from before drainkeeper followed the pod's Services has been used or has expired.
fn all_sessions_seen_at(snapshot: &Snapshot, run: &Run, pod: &Pod) -> Option<Time> {
    let oldest_pod: Time = snapshot.pods.iter().filter_map(|pod| PodInfo::from(pod).started).min()?;
    let each = snapshot.labelled(pod).filter_map(|(service, info)| {
        let written = BTreeMap::from_iter(snapshot.managed(&info)?.settings.clone());
        let settings: Settings = Settings::try_from(written).unwrap_or_default();
        let followed: Time = labelled_at(service).unwrap_or(run.started).max(run.installed.unwrap_or_default());
        let served_before: bool = oldest_pod.max(info.created) < followed;
        (served_before && !settings.carriers.is_empty()).then(|| followed + settings.idle_timeout())
    });
    each.max()
}

/// A time at or after the last change to the Service's label or `session` setting. It comes from `managedFields`, where
/// the API server records when each writer last wrote.
fn labelled_at(service: &Service) -> Option<Time> {
    let wrote_ours = |entry: &&ManagedFieldsEntry| {
        entry.fields_v1.as_ref().is_some_and(|fields| {
            let metadata = &fields.0["f:metadata"];
            metadata["f:labels"].get(format!("f:{LABEL}")).is_some()
                || metadata["f:annotations"].get(format!("f:{PREFIX}session")).is_some()
        })
    };
    service.managed_fields().iter().filter(wrote_ours).filter_map(|entry| Some(entry.time.as_ref()?.0.into())).max()
}

/// Ready for `minReadySeconds`, and not unready as far as the coordinator knows.
fn is_available(snapshot: &Snapshot, spec: &DeploymentSpec, pod: &Pod, now: Time) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let Some(ready) = conditions.find(|it| it.type_ == "Ready" && it.status == "True") else { return false };
    let since: Time = ready.last_transition_time.as_ref().map(|time| time.0.into()).unwrap_or_default();
    now.since(since) >= seconds(spec.min_ready_seconds.unwrap_or(0)) && snapshot.as_managed(pod).all(|pod| pod.ready)
}

fn why_missing(snapshot: &Snapshot, starting: &[&Pod]) -> String {
    let Some(pod) = starting.first() else {
        let conditions = snapshot.own_replica_sets().filter_map(|set| set.status.as_ref()?.conditions.as_ref());
        let failure = conditions.flatten().find(|it| it.type_.as_deref() == Some("ReplicaFailure"));
        return format!("the ReplicaSet has not made a new pod{}", cause(failure.and_then(|it| it.message.as_ref())));
    };
    let status = pod.status.clone().unwrap_or_default();
    let unscheduled = status.conditions.iter().flatten().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut waiting = containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_ref());
    let is_fault = |reason: &&String| !["PodInitializing", "ContainerCreating"].contains(&reason.as_str());
    let fault = unscheduled.and_then(|it| it.message.as_ref()).or_else(|| waiting.find(is_fault));
    format!("pod {} is not ready{}", pod.name_any(), cause(fault))
}

fn cause(text: Option<&String>) -> String {
    text.map(|text| format!(" ({})", text.trim_end_matches('.'))).unwrap_or_default()
}

/// At least 1, as in a rollout, where a terminating pod runs beside its replacement whatever `maxSurge` is.
fn max_surge(spec: &DeploymentSpec, replicas: usize) -> usize {
    let percent = |percent: usize| (replicas * percent).div_ceil(100);
    let surge = match spec.strategy.as_ref().and_then(|strategy| strategy.rolling_update.as_ref()?.max_surge.as_ref()) {
        Some(IntOrString::Int(pods)) => count(*pods),
        Some(IntOrString::String(text)) => percent(count(text.trim_end_matches('%').parse().unwrap_or(0))),
        None => percent(DEFAULT_SURGE_PERCENT),
    };
    surge.max(1)
}

fn progress_deadline(snapshot: &Snapshot) -> Duration {
    seconds(snapshot.deployment.spec.progress_deadline_seconds.unwrap_or(DEFAULT_PROGRESS_DEADLINE))
}

fn has_hook(pod: &Pod) -> bool {
    PodInfo::from(pod).hook.is_some()
}

fn count(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}

fn seconds(number: i32) -> Duration {
    Duration::from_secs(number.try_into().unwrap_or(0))
}
