//! The webhook that adds the gate's taint in the same write that would open a node to pods. It never refuses a write.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::Node;
use serde::Deserialize;
use serde_json::Value;

use super::Listed;
use super::daemon_set::Required;
use super::node::Host;
use crate::cluster::admission::{MAX_REVIEW_BYTES, allow};
use crate::session::time::Time;
use crate::store::keeper::now;

/// Well inside the webhook's own timeout.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

pub fn router(listed: Arc<Listed>) -> Router {
    Router::new().route("/admit/nodes", post(admit)).layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES)).with_state(listed)
}

async fn admit(State(listed): State<Arc<Listed>>, Json(review): Json<Value>) -> Json<Value> {
    // Prefer a fresh read, since the watch may lag. Fall back on the watch if the API server is slow.
    let sets = match tokio::time::timeout(READ_TIMEOUT, listed.fresh()).await {
        Ok(Ok(sets)) => sets,
        _ => listed.cached().unwrap_or_default(),
    };
    allow(&review["request"], gated(&review["request"], &sets, now()), Vec::new())
}

/// The request's node with the taint, if this write brings it under one of `sets`: by creating it, by labelling it, or
/// by removing a taint that kept the DaemonSet away.
pub fn gated(request: &Value, sets: &[Arc<Required>], now: Time) -> Option<Value> {
    let read = |field: &str| {
        let node = Node::deserialize(&request[field]).ok()?;
        Some(Host::from(&node))
    };
    let host = read("object")?;
    let mut awaited = host.awaited(sets, &[], now);
    if request["operation"] != "CREATE" {
        // Leave a kubelet's write alone: NodeRestriction would blame the kubelet for the taint, and refuse the write.
        if request["userInfo"]["groups"].as_array().is_some_and(|groups| groups.contains(&"system:nodes".into())) {
            return None;
        }
        let before = read("oldObject")?.awaited(sets, &[], now);
        awaited.retain(|name| !before.contains(name));
    }
    let patch = host.patch(&awaited, now).filter(|_| !awaited.is_empty())?;
    let mut node = request["object"].clone();
    json_patch::merge(&mut node, &patch);
    Some(node)
}
