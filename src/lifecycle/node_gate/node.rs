//! What a node waits for, and the change that makes its taint say so.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::daemon_set::{Daemon, Required};
use super::{GATED_BY, SWITCH, TAINT};
use crate::cluster::Labels;
use crate::session::settings::parse_bool;
use crate::session::time::Time;

/// How long a new node's inherited pods are not trusted to be Ready. A machine that takes over a node's name also takes
/// over its pods, which keep their old status until the new kubelet reports.
const INHERITED_STATUS_LASTS: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub struct Host {
    pub name: String,
    pub uid: String,
    pub created: Time,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub gated_by: Option<String>,
}

impl From<&Node> for Host {
    fn from(node: &Node) -> Self {
        Self {
            name: node.name_any(),
            uid: node.uid().unwrap_or_default(),
            created: node.creation_timestamp().map_or(Time(0), |at| at.0.into()),
            labels: node.labels().clone(),
            taints: node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default(),
            gated_by: node.annotations().get(GATED_BY).cloned(),
        }
    }
}

impl Host {
    /// `None` if the node is not gated. A taint that the node registered with has no time, so the node's creation is
    /// used.
    pub fn gated_since(&self) -> Option<Time> {
        let taint = self.taints.iter().find(|taint| is_ours(taint))?;
        Some(taint.time_added.as_ref().map_or(self.created, |at| at.0.into()))
    }

    /// The names of the DaemonSets in `sets` that should be ready on this node and are not. `daemons` are its pods.
    pub fn awaited(&self, sets: &[Arc<Required>], daemons: &[Arc<Daemon>], now: Time) -> Vec<String> {
        if self.labels.get(SWITCH).is_some_and(|value| parse_bool(value) == Ok(false)) {
            return Vec::new();
        }
        let is_ready = |daemon: &Daemon| {
            daemon.ready_since.is_some_and(|since| {
                since.max(daemon.created) >= self.created || now >= self.created + INHERITED_STATUS_LASTS
            })
        };
        let is_awaited = |set: &Required| {
            let mut own = daemons.iter().filter(|daemon| daemon.set_uid == set.uid).peekable();
            set.passes_gate() && set.selects(self, own.peek().is_some()) && !own.any(|daemon| is_ready(daemon))
        };
        sets.iter().filter(|set| is_awaited(set)).map(|set| set.name.to_string()).collect()
    }

    /// A merge patch that gates the node for `awaited`, or opens it if `awaited` is empty. `None` if nothing would
    /// change.
    pub fn patch(&self, awaited: &[String], now: Time) -> Option<Value> {
        let gated_by = (!awaited.is_empty()).then(|| awaited.join(", "));
        let is_gated = self.gated_since().is_some();
        if gated_by == self.gated_by && is_gated == gated_by.is_some() {
            return None;
        }
        let mut taints = self.taints.clone();
        match gated_by {
            None => taints.retain(|taint| !is_ours(taint)),
            Some(_) if is_gated => {}
            Some(_) => taints.push(our_taint(Some(now))),
        }
        Some(json!({ "metadata": { "annotations": { GATED_BY: gated_by } }, "spec": { "taints": taints } }))
    }
}

pub fn our_taint(added: Option<Time>) -> Taint {
    let added = added.and_then(|at| jiff::Timestamp::from_second((at.0 / 1000) as i64).ok());
    Taint { key: TAINT.into(), effect: "NoSchedule".into(), time_added: added.map(meta::Time), value: None }
}

fn is_ours(taint: &Taint) -> bool {
    taint.key == TAINT && taint.effect == "NoSchedule"
}
