//! Evaluates a pod's condition on each new failure, and stops the pod when the condition is true.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::events::EventType::{Normal, Warning};
use kube::runtime::watcher::Config;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::failure::{Failing, Failure};
use super::owner::{Kind, Step, Stop, reference};
use super::{CAUSE, CONDITION, Guard, HISTORY, workloads};
use crate::cluster::objects;
use crate::cluster::reasons;
use crate::lifecycle::Work;
use crate::lifecycle::follow::{Cache, Retries, next_pass};
use crate::lifecycle::text::printable;
use crate::session::settings::excerpt;
use crate::session::time::Time;
use crate::store::keeper::now;

const PODS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    /// The pod restarts, and is judged again at its next failure.
    Restarts,
    /// Like `Restarts`, but an Event has already reported that the pod's condition is invalid.
    BadCondition,
    /// There is no more to do or say unless its annotations change.
    Settled,
    WaitsUntil(Time),
}

pub fn work(guard: &Arc<Guard>) -> Vec<Work> {
    let changed = Arc::new(Notify::new());
    let pods = Cache::new(&changed);
    let watch = pods.follow(Api::<Pod>::all(guard.client.clone()), Config::default(), Failing::read);
    vec![watch, keep(guard.clone(), pods, changed).boxed()]
}

async fn keep(guard: Arc<Guard>, pods: Cache<Failing>, changed: Arc<Notify>) -> anyhow::Result<()> {
    let (mut judged, mut retries) = (BTreeMap::<String, (Arc<Failing>, Outcome)>::new(), Retries::default());
    loop {
        next_pass(&changed).await;
        let (mut before, mut due) = (std::mem::take(&mut judged), Vec::new());
        for pod in pods.all().unwrap_or_default() {
            let last = before
                .remove(&pod.uid)
                .filter(|(was, _)| (&was.condition, was.dry_run) == (&pod.condition, pod.dry_run));
            let is_new =
                last.as_ref().is_none_or(|(was, outcome)| *outcome != Outcome::Settled && was.failures != pod.failures);
            if is_new && retries.is_due(&pod.uid, now()) {
                let was_told = last.as_ref().is_some_and(|(_, outcome)| *outcome == Outcome::BadCondition);
                let (guard, pod) = (&guard, pod.clone());
                due.push(async move { (judge(guard, &pod, was_told).await, pod) });
            }
            judged.extend(last.map(|last| (pod.uid.clone(), last)));
        }
        let mut outcomes = futures::stream::iter(due).buffer_unordered(PODS_AT_ONCE);
        while let Some((outcome, pod)) = outcomes.next().await {
            match outcome {
                Ok(Outcome::WaitsUntil(time)) => retries.postpone(&pod.uid, time),
                Ok(outcome) => drop(judged.insert(pod.uid.clone(), (pod, outcome))),
                Err(error) => retries.failed(&pod.uid, format_args!("guard pod {}", pod.name), &error, now()),
            }
        }
    }
}

async fn judge(guard: &Guard, pod: &Failing, was_told: bool) -> anyhow::Result<Outcome> {
    let (now, found) = (now(), guard.library.find(&pod.condition).await);
    let history = pod.history(now);
    let current = pod.failures.iter().filter(|failure| failure.is_current(now)).cloned().collect();
    let verdict = match found.clone() {
        Ok(condition) => {
            let verdict = condition.first_match(current, history.clone(), now).await;
            verdict.map_err(|cause| format!("{} {cause}", excerpt(&pod.condition)))
        }
        Err(problem) => Err(problem),
    };
    if let Ok(Some(failure)) = &verdict {
        return stop(guard, pod, failure).await;
    }
    // Save the history on the pod, since the kubelet keeps only a container's last termination.
    if found.is_ok_and(|condition| condition.reads_failures) && history != pod.remembered {
        patch(guard, pod, json!({ "metadata": { "annotations": { HISTORY: json!(history).to_string() } } })).await?;
    }
    match verdict {
        Err(problem) if !was_told => {
            let note = format!("Restarts as usual, because {CONDITION}: {problem}");
            guard.tell(vec![pod.reference.clone()], Warning, reasons::BAD_CONDITION, &note);
            Ok(Outcome::BadCondition)
        }
        _ => Ok(if was_told { Outcome::BadCondition } else { Outcome::Restarts }),
    }
}

async fn stop(guard: &Guard, pod: &Failing, failure: &Failure) -> anyhow::Result<Outcome> {
    let cause = format!("restart-unless {} holds: {}", excerpt(pod.condition.trim()), failure.describe());
    let (namespace, mut objects) = (&pod.name.namespace, vec![pod.reference.clone()]);
    let owner = match &pod.owner {
        Some(owner) if Kind::of(owner).is_none() => {
            let kind = printable(&owner.kind, 63);
            objects.push(reference(namespace, owner.clone()));
            guard.tell(
                objects,
                Warning,
                reasons::CANNOT_STOP,
                &format!("Left to restart, since its {kind} might replace it without end: {cause}"),
            );
            return Ok(Outcome::Settled);
        }
        Some(owner) => workloads::read(&guard.client, namespace, owner).await?,
        None => None,
    };
    if guard.dry_run || pod.dry_run {
        if let Some(owner) = &owner {
            objects.extend(workloads::lineage(&guard.client, owner).await);
        }
        guard.metrics.would_stop.inc();
        guard.tell(
            objects,
            Normal,
            reasons::WOULD_STOP,
            &format!("Dry run: pod {} would be stopped: {cause}", pod.name.name),
        );
        return Ok(Outcome::Settled);
    }
    // Record the stop on the owner first, since the owner replaces a failed pod within milliseconds.
    if let Some(owner) = &owner {
        let first =
            Stop { since: now(), pod: pod.name.name.clone(), cause: cause.clone(), rounds: 0, last_round: now() };
        match owner.before_failing(&pod.revision, pod.created, first) {
            Step::Nothing => {}
            Step::Record(record) => workloads::patch(&guard.client, owner, &record).await?,
            Step::WaitUntil(time) => return Ok(Outcome::WaitsUntil(time)),
        }
    }
    // Setting a deadline is the only change that makes the kubelet end a running pod while the object stays.
    patch(
        guard,
        pod,
        json!({ "metadata": { "annotations": { CAUSE: cause } }, "spec": { "activeDeadlineSeconds": 1 } }),
    )
    .await?;
    guard.metrics.stopped.inc();
    guard.tell(objects, Warning, reasons::RESTARTS_STOPPED, &cause);
    Ok(Outcome::Settled)
}

async fn patch(guard: &Guard, pod: &Failing, mut patch: Value) -> anyhow::Result<()> {
    // Guard the patch with the UID, since a StatefulSet reuses pod names.
    patch["metadata"]["uid"] = pod.uid.as_str().into();
    let pods = Api::namespaced_with(guard.client.clone(), &pod.name.namespace, &objects::Kind::Pod.resource());
    workloads::merge(&pods, &pod.name.name, &patch).await
}
