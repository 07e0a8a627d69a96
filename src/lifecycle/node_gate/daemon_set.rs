//! A listed DaemonSet and its pods, and which nodes it puts a pod on.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint, Toleration};
use kube::ResourceExt;

use super::node::{Host, our_taint};
use crate::cluster::{Labels, name_of, selects};
use crate::drain::model::Name;
use crate::session::time::Time;

/// Prefixes of the temporary taints that a new node starts with, and that Kubernetes removes by itself.
const PASSING_TAINTS: [&str; 2] = ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"];

#[derive(Debug, PartialEq)]
pub struct Required {
    pub name: Name,
    pub uid: String,
    node_name: Option<String>,
    node_selector: Labels,
    affinity: Option<Vec<NodeSelectorTerm>>,
    tolerations: Vec<Toleration>,
}

impl Required {
    pub fn read(set: &DaemonSet) -> Option<Self> {
        let pod = set.spec.template.spec.as_ref().filter(|_| set.metadata.deletion_timestamp.is_none())?;
        let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let affinity = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        Some(Self {
            name: name_of(set),
            uid: set.uid()?,
            node_name: pod.node_name.clone().filter(|name| !name.is_empty()),
            node_selector: pod.node_selector.clone().unwrap_or_default(),
            affinity: affinity.map(|required| required.node_selector_terms.clone()),
            tolerations: pod.tolerations.clone().unwrap_or_default(),
        })
    }

    /// Whether the DaemonSet's pods tolerate the gate's taint. If not, the pod and the gate would wait for each other.
    pub fn passes_gate(&self) -> bool {
        self.tolerates(&our_taint(None))
    }

    /// Whether the DaemonSet wants a pod on `host`. A `NoSchedule` taint does not evict a pod that is already there.
    pub fn selects(&self, host: &Host, has_pod: bool) -> bool {
        let repels = |taint: &Taint| {
            (taint.effect == "NoExecute" || taint.effect == "NoSchedule" && !has_pod)
                && !PASSING_TAINTS.iter().any(|prefix| taint.key.starts_with(prefix))
                && !self.tolerates(taint)
        };
        self.node_name.as_ref().is_none_or(|name| *name == host.name)
            && selects(&self.node_selector, &host.labels)
            && self.affinity.as_ref().is_none_or(|terms| terms.iter().any(|term| term_matches(term, host)))
            && !host.taints.iter().any(repels)
    }

    fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| {
            let [key, operator, value, effect] =
                [&toleration.key, &toleration.operator, &toleration.value, &toleration.effect]
                    .map(|field| field.as_deref().unwrap_or_default());
            let value_fits = match operator {
                "Exists" => true,
                "Equal" | "" => value == taint.value.as_deref().unwrap_or_default(),
                _ => false,
            };
            value_fits && (key.is_empty() || key == taint.key) && (effect.is_empty() || effect == taint.effect)
        })
    }
}

/// A DaemonSet's pod that has a node.
#[derive(Debug, PartialEq)]
pub struct Daemon {
    pub set_uid: String,
    pub node: String,
    pub created: Time,
    pub ready_since: Option<Time>,
}

impl Daemon {
    pub fn read(pod: &Pod) -> Option<Self> {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet")?;
        let ready = pod.status.iter().flat_map(|status| status.conditions.iter().flatten()).find(|condition| {
            condition.type_ == "Ready" && condition.status == "True" && pod.metadata.deletion_timestamp.is_none()
        });
        Some(Self {
            set_uid: owner.uid.clone(),
            node: pod.spec.as_ref()?.node_name.clone()?,
            created: pod.creation_timestamp()?.0.into(),
            ready_since: ready.map(|ready| ready.last_transition_time.as_ref().map_or(Time(0), |at| at.0.into())),
        })
    }
}

fn term_matches(term: &NodeSelectorTerm, host: &Host) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|rule| holds(rule, host.labels.get(&rule.key)));
    // The only field that the API accepts is metadata.name.
    let fields = term.match_fields.iter().flatten().map(|rule| holds(rule, Some(&host.name)));
    // An empty term matches no node.
    labels.chain(fields).reduce(|a, b| a && b).unwrap_or(false)
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let order = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}
