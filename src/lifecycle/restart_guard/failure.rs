//! The failures that a guarded pod's status shows, and the history that is kept of them.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use super::owner::{Kind, controller_of};
use super::{CAUSE, CONDITION, DRY_RUN, HISTORY};
use crate::cluster::name_of;
use crate::drain::model::Name;
use crate::lifecycle::text::printable;
use crate::session::settings::parse_bool;
use crate::session::time::Time;

/// How many of a container's failures are remembered.
pub const MAX_FAILURES: usize = 20;
const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_REMEMBERED_MESSAGE_BYTES: usize = 256;
/// How long a failure still counts after its container has restarted. The first restart is immediate, so the status may
/// only ever show the failure beside a running container. After this time the container has recovered, and stopping it
/// would do harm.
const FRESH: Duration = Duration::from_secs(60);
const NO_EXIT_CODE: i32 = -1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    pub container: String,
    /// Tells one failure from the next, however often the status shows it.
    pub id: String,
    pub reason: String,
    pub message: String,
    pub exit_code: i32,
    pub signal: i32,
    /// How often the container had restarted before this failure.
    pub restart_count: i32,
    /// When the container ended. The kubelet gives no time for one that never started.
    pub time: Option<Time>,
    /// Whether the kubelet has yet to start the container again.
    #[serde(skip)]
    pub pending: bool,
}

impl Failure {
    pub fn is_current(&self, now: Time) -> bool {
        self.pending || self.time.is_some_and(|time| now.since(time) < FRESH)
    }

    /// Safe to print, and short enough to leave room in an Event.
    pub fn describe(&self) -> String {
        let code =
            if self.exit_code == NO_EXIT_CODE { String::new() } else { format!(", exit code {}", self.exit_code) };
        let message = if self.message.is_empty() { String::new() } else { format!(": {}", self.message) };
        printable(&format!("container {} failed with {}{code}{message}", self.container, self.reason), 600)
    }
}

/// A pod that has a condition and a failure, and that nothing else is ending.
#[derive(Debug, PartialEq)]
pub struct Failing {
    pub name: Name,
    pub uid: String,
    pub reference: ObjectReference,
    pub created: Time,
    pub condition: String,
    pub dry_run: bool,
    pub owner: Option<OwnerReference>,
    /// Which of its owner's templates it was made from.
    pub revision: String,
    /// Oldest first, for each container.
    pub failures: Vec<Failure>,
    pub remembered: Vec<Failure>,
}

impl Failing {
    pub fn read(pod: &Pod) -> Option<Self> {
        let (annotations, status) = (pod.annotations(), pod.status.as_ref()?);
        let condition = annotations.get(CONDITION)?;
        let mut conditions = status.conditions.iter().flatten();
        // A delete, an eviction or a deadline kills containers too, and those exits are not failures.
        let is_ending = pod.metadata.deletion_timestamp.is_some()
            || status.reason.as_ref().is_some_and(|reason| !reason.is_empty())
            || conditions.any(|it| it.type_ == "DisruptionTarget" && it.status == "True");
        // Check the deadline too, since a copy of a stopped pod may carry the annotation.
        let is_stopped = annotations.contains_key(CAUSE) && pod.spec.as_ref()?.active_deadline_seconds == Some(1);
        let failures = failures(pod).filter(|failures| !failures.is_empty() && !is_ending && !is_stopped)?;
        let (owner, created) = (controller_of(&pod.metadata), pod.creation_timestamp()?.0.into());
        let history = annotations.get(HISTORY).and_then(|text| serde_json::from_str::<Vec<Failure>>(text).ok());
        Some(Self {
            name: name_of(pod),
            uid: pod.uid()?,
            reference: pod.object_ref(&()),
            created,
            condition: condition.clone(),
            // An invalid value counts as true, since its author probably wanted a dry run.
            dry_run: annotations.get(DRY_RUN).is_some_and(|value| parse_bool(value) != Ok(false)),
            revision: owner.as_ref().and_then(Kind::of).map(|kind| kind.revision(pod.labels())).unwrap_or_default(),
            owner,
            failures,
            remembered: history.unwrap_or_default().into_iter().filter(|it| it.time >= Some(created)).collect(),
        })
    }

    /// Merges the remembered failures with those in the status. Returns each container's latest ones, oldest first.
    pub fn history(&self, now: Time) -> Vec<Failure> {
        let mut all = self.remembered.clone();
        for failure in &self.failures {
            match all.iter_mut().find(|known| known.container == failure.container && known.id == failure.id) {
                // The runtime can learn of an OOM kill after it has reported the exit.
                Some(known) if failure.reason == "OOMKilled" => known.reason.clone_from(&failure.reason),
                Some(_) => {}
                None => all.push(Failure {
                    message: start_of(&failure.message, MAX_REMEMBERED_MESSAGE_BYTES),
                    time: failure.time.or(Some(now)).max(Some(self.created)),
                    pending: false,
                    ..failure.clone()
                }),
            }
        }
        let mut counts = std::collections::BTreeMap::<String, usize>::new();
        all.reverse();
        all.retain(|failure| {
            let count = counts.entry(failure.container.clone()).or_default();
            *count += 1;
            *count <= MAX_FAILURES
        });
        all.reverse();
        all
    }
}

fn failures(pod: &Pod) -> Option<Vec<Failure>> {
    let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
    let policy = spec.restart_policy.as_deref().unwrap_or("Always");
    let main = status.container_statuses.as_deref().unwrap_or_default();
    let has_ended = |container: &ContainerStatus| {
        let end = container.state.as_ref().and_then(|state| state.terminated.as_ref());
        end.is_some_and(|end| policy == "Never" || policy == "OnFailure" && end.exit_code == 0)
    };
    let work_is_over = !main.is_empty() && main.iter().all(has_ended);
    if work_is_over && policy == "OnFailure" {
        return None;
    }
    let mut found = Vec::new();
    for container in status.init_container_statuses.iter().flatten() {
        let is_sidecar =
            spec.init_containers.iter().flatten().any(|it| it.name == container.name && it.restart_policy.is_some());
        // The kubelet itself kills a sidecar once the work is over.
        if !(is_sidecar && work_is_over) {
            found.extend(of_container(container, is_sidecar && policy == "Always"));
        }
    }
    found.extend(main.iter().flat_map(|container| of_container(container, policy == "Always")));
    // Nothing restarts in a pod that has failed by itself, but its owner may be about to replace it.
    found.iter_mut().for_each(|failure| failure.pending &= status.phase.as_deref() != Some("Failed"));
    Some(found)
}

/// Exit code 0 is a failure only in a container that is meant to run `forever`.
fn of_container(status: &ContainerStatus, forever: bool) -> Vec<Failure> {
    let state = status.state.clone().unwrap_or_default();
    let ended = |end: &ContainerStateTerminated, restart_count: i32, pending: bool| {
        let (reason, time) = (end.reason.clone().unwrap_or_default(), end.finished_at.as_ref().map(|at| at.0.into()));
        // The kubelet makes up an exit code of 137 for a container that it has lost track of.
        let counts = (end.exit_code != 0 || forever) && reason != "ContainerStatusUnknown";
        let id = end.container_id.as_deref().map(|id| start_of(id.rsplit('/').next().unwrap_or(id), 12));
        // Runtimes leave the signal out, and report it as a shell would.
        let signal = if (129..=192).contains(&end.exit_code) { end.exit_code - 128 } else { 0 };
        counts.then(|| Failure {
            container: status.name.clone(),
            id: id.unwrap_or_else(|| restart_count.to_string()),
            reason,
            message: start_of(end.message.as_deref().unwrap_or_default(), MAX_MESSAGE_BYTES),
            exit_code: end.exit_code,
            signal: end.signal.filter(|signal| *signal != 0).unwrap_or(signal),
            restart_count,
            time,
            pending,
        })
    };
    let restarts = status.restart_count;
    let last = status.last_state.as_ref().and_then(|last| last.terminated.as_ref());
    let last = last.and_then(|end| match state.waiting {
        Some(_) => ended(end, restarts, true),
        None => ended(end, (restarts - 1).max(0), false),
    });
    let waiting = state.waiting.as_ref().and_then(|waiting| {
        let reason = waiting.reason.clone()?;
        if ["", "ContainerCreating", "PodInitializing", "CrashLoopBackOff"].contains(&reason.as_str()) {
            return None;
        }
        let message = start_of(waiting.message.as_deref().unwrap_or_default(), MAX_MESSAGE_BYTES);
        Some(match &last {
            // Both states describe the same failure, so report it with the waiting state's reason and message.
            Some(last) if reason == "RunContainerError" && last.reason == "StartError" => {
                Failure { reason, message, ..last.clone() }
            }
            _ => Failure {
                container: status.name.clone(),
                id: format!("{restarts}/{reason}"),
                reason,
                message,
                exit_code: NO_EXIT_CODE,
                restart_count: restarts,
                pending: true,
                ..Default::default()
            },
        })
    });
    [last, waiting, state.terminated.as_ref().and_then(|end| ended(end, restarts, true))]
        .into_iter()
        .flatten()
        .collect()
}

fn start_of(text: &str, max_bytes: usize) -> String {
    text[..text.floor_char_boundary(max_bytes)].into()
}
