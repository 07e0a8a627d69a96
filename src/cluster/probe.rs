//! Finds out whether the API server reaches our webhooks. They fail open, so nothing else would show that it does not.
//!
//! Each webhook configuration has an entry that matches only the probe: a Lease that is created in a dry run.

use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;

use super::admission::allow;

/// The value of this label is the name of the webhook configuration to probe.
const LABEL: &str = "drainkeeper.io/probe";
const ANSWER: &str = "drainkeeper.io/serves";

/// Answers the probe with `served`, which says whose webhooks this process has.
pub fn router(served: String) -> Router {
    let answer = async move |Json(review): Json<Value>| {
        let request: &Value = &review["request"];
        let mut lease: Value = request["object"].clone();
        json_patch::merge(&mut lease, &serde_json::json!({ "metadata": { "annotations": { ANSWER: served } } }));
        allow(request, Some(lease), Vec::new())
    };
    Router::new().route("/admit/probe", post(answer))
}

/// What the process behind `configuration` serves. `None` if the API server got no answer from it. `namespace` is
/// drainkeeper's own.
pub async fn ask(client: &Client, namespace: &str, configuration: &str) -> kube::Result<Option<String>> {
    let labels = Some([(LABEL.into(), configuration.into())].into());
    let metadata = ObjectMeta { name: Some("drainkeeper-probe".into()), labels, ..ObjectMeta::default() };
    let dry_run = PostParams { dry_run: true, field_manager: None };
    let admitted = Api::namespaced(client.clone(), namespace).create(&dry_run, &Lease { metadata, spec: None }).await?;
    Ok(admitted.annotations().get(ANSWER).cloned())
}
