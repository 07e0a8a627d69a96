//! The controller that makes a guarded pod, and the record of a stop that it carries.
//!
//! A stop is recorded as a label, by which stopped owners are found, and an annotation whose key is a hash of the
//! template. So a stop does not apply to a changed template. Nor does it apply to a ReplicaSet that lacks the label and
//! only got the annotation as a copy from its Deployment.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::STOPPED;
use crate::cluster::{Labels, name_of};
use crate::drain::model::Name;
use crate::lifecycle::text::{is_plain_name, printable};
use crate::session::time::Time;

/// A Deployment and its newest ReplicaSet have the same value here.
pub const ROLLOUT: &str = "deployment.kubernetes.io/revision";
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    Job,
    ReplicationController,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::ReplicaSet, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::ReplicationController];

    pub fn of(owner: &OwnerReference) -> Option<Self> {
        let is_it = |resource: ApiResource| resource.kind == owner.kind && resource.api_version == owner.api_version;
        Self::ALL.into_iter().find(|kind| is_it(kind.resource()) && is_plain_name(&owner.name))
    }

    pub fn resource(self) -> ApiResource {
        let group = match self {
            Self::ReplicaSet | Self::StatefulSet | Self::DaemonSet => "apps",
            Self::Job => "batch",
            Self::ReplicationController => "",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", &format!("{self:?}")))
    }

    /// Which template a pod with these labels came from. Empty for a kind that does not say.
    pub fn revision(self, labels: &Labels) -> String {
        let label = match self {
            Self::StatefulSet => labels.get("controller-revision-hash"),
            Self::DaemonSet => labels.get("pod-template-generation"),
            _ => None,
        };
        label.cloned().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub since: Time,
    pub pod: String,
    pub cause: String,
    /// How many rounds of pods have got past the webhook since the stop, and when the last round was failed.
    pub rounds: u32,
    pub last_round: Time,
}

impl Stop {
    /// Safe to print, whoever wrote the annotation.
    pub fn why(&self) -> String {
        printable(&format!("pod {}: {}", self.pod, self.cause), 900)
    }
}

/// What has to happen before a matching pod is failed.
#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    /// A merge patch for the owner.
    Record(Value),
    WaitUntil(Time),
}

#[derive(Debug, PartialEq)]
pub struct Owner {
    pub kind: Kind,
    pub name: Name,
    pub uid: String,
    pub version: String,
    pub parent: Option<OwnerReference>,
    /// The owner's `ROLLOUT` annotation, if the owner is scaled to zero.
    pub idle_at_rollout: Option<String>,
    template: u64,
    /// The revisions that it may still make pods of.
    revisions: Vec<String>,
    is_marked: bool,
    records: BTreeMap<String, Option<Stop>>,
}

impl Owner {
    /// `None` for an owner that is being deleted, and so makes no more pods.
    pub fn read(kind: Kind, object: &DynamicObject) -> Option<Self> {
        let (annotations, status) = (object.annotations(), &object.data["status"]);
        let revisions = match kind {
            Kind::StatefulSet => vec![status["updateRevision"].as_str(), status["currentRevision"].as_str()],
            Kind::DaemonSet => vec![annotations.get("deprecated.daemonset.template.generation").map(String::as_str)],
            _ => vec![None],
        };
        let records =
            annotations.iter().filter(|(key, _)| key.strip_prefix(STOPPED).is_some_and(|rest| rest.starts_with('-')));
        Some(Self {
            kind,
            name: name_of(object),
            uid: object.uid().filter(|_| object.metadata.deletion_timestamp.is_none())?,
            version: object.resource_version().unwrap_or_default(),
            parent: controller_of(&object.metadata).filter(|it| is_plain_name(&it.kind) && is_plain_name(&it.name)),
            idle_at_rollout: annotations.get(ROLLOUT).filter(|_| object.data["spec"]["replicas"] == 0).cloned(),
            template: xxhash_rust::xxh3::xxh3_64(object.data["spec"]["template"].to_string().as_bytes()),
            revisions: revisions.into_iter().map(|revision| revision.unwrap_or_default().into()).collect(),
            is_marked: object.labels().contains_key(STOPPED),
            records: records.map(|(key, text)| (key.clone(), serde_json::from_str(text).ok())).collect(),
        })
    }

    /// The stop that forbids pods of this revision.
    pub fn stop_of(&self, revision: &str) -> Option<&Stop> {
        self.records.get(&self.key(revision)).filter(|_| self.is_marked)?.as_ref()
    }

    /// A stop that is in force.
    pub fn stop(&self) -> Option<&Stop> {
        self.revisions.iter().find_map(|revision| self.stop_of(revision))
    }

    /// Decides what must happen before failing a pod of `revision` that was made at `created`. `first` is the stop to
    /// record if the owner has none yet.
    pub fn before_failing(&self, revision: &str, created: Time, first: Stop) -> Step {
        let now = first.since;
        let stop = match self.stop_of(revision) {
            // The pod's replacement will come from another template, so no stop is needed.
            _ if !self.revisions.iter().any(|made| made == revision) => return Step::Nothing,
            None => first,
            Some(stop) if created <= stop.last_round => return Step::Nothing,
            // This pod bypassed the webhook, and its replacement may too. Failing each one at once would cause the
            // churn that the stop exists to prevent, so back off.
            Some(stop) => {
                let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(stop.rounds) - 1).min(LONGEST_PAUSE);
                if now < stop.last_round + pause {
                    return Step::WaitUntil(stop.last_round + pause);
                }
                Stop { rounds: stop.rounds.saturating_add(1), last_round: now, ..stop.clone() }
            }
        };
        let mut annotations = self.nulls(|key| !self.is_marked || !self.is_current(key));
        annotations.insert(self.key(revision), json!(stop).to_string().into());
        Step::Record(
            json!({ "metadata": { "uid": self.uid, "labels": { STOPPED: "true" }, "annotations": annotations } }),
        )
    }

    /// A merge patch that removes every stop. Like any change, it also makes the owner retry at once, despite its
    /// backoff.
    pub fn lift(&self) -> Value {
        json!({ "metadata": { "uid": self.uid, "labels": { STOPPED: null }, "annotations": self.nulls(|_| true) } })
    }

    /// `KIND/NAME` as its user knows it: a ReplicaSet goes by its Deployment, and a Job by its CronJob.
    pub fn workload(&self) -> String {
        match self.parent.as_ref().filter(|_| matches!(self.kind, Kind::ReplicaSet | Kind::Job)) {
            Some(parent) => format!("{}/{}", parent.kind.to_ascii_lowercase(), parent.name),
            None => format!("{}/{}", self.kind.resource().kind.to_ascii_lowercase(), self.name.name),
        }
    }

    pub fn explain(&self, stop: &Stop) -> String {
        let (workload, namespace) = (self.workload(), &self.name.namespace);
        format!(
            "Stopped until the template changes, or `drainkeeper resume {workload} -n {namespace}`. The cause, in {}",
            stop.why()
        )
    }

    pub fn as_reference(&self) -> OwnerReference {
        let ApiResource { api_version, kind, .. } = self.kind.resource();
        OwnerReference { api_version, kind, name: self.name.name.clone(), uid: self.uid.clone(), ..Default::default() }
    }

    fn key(&self, revision: &str) -> String {
        format!("{STOPPED}-{:016x}", xxhash_rust::xxh3::xxh3_64_with_seed(revision.as_bytes(), self.template))
    }

    fn is_current(&self, key: &str) -> bool {
        self.revisions.iter().any(|revision| self.key(revision) == key)
    }

    fn nulls(&self, remove: impl Fn(&str) -> bool) -> serde_json::Map<String, Value> {
        self.records.keys().filter(|key| remove(key)).map(|key| (key.clone(), Value::Null)).collect()
    }
}

pub fn controller_of(metadata: &ObjectMeta) -> Option<OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true)).cloned()
}

pub fn reference(namespace: &str, owner: OwnerReference) -> ObjectReference {
    ObjectReference {
        api_version: Some(owner.api_version),
        kind: Some(owner.kind),
        namespace: Some(namespace.into()),
        name: Some(owner.name),
        uid: Some(owner.uid),
        ..Default::default()
    }
}
