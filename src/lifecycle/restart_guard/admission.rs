//! The webhook that rejects objects with an invalid condition, and new pods of a stopped owner.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::library::Library;
use super::owner::{Kind, controller_of};
use super::{CONDITION, DRY_RUN, Guard, workloads};
use crate::cluster::admission::{MAX_REVIEW_BYTES, allow, refuse};
use crate::lifecycle::text::printable;
use crate::session::settings::{excerpt, parse_bool};

/// Inside the webhook's own timeout.
const READ_TIMEOUT: Duration = Duration::from_millis(2500);

pub fn router(guard: Arc<Guard>) -> Router {
    Router::new().route("/admit/restarts", post(admit)).layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES)).with_state(guard)
}

async fn admit(State(guard): State<Arc<Guard>>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    if !guard.dry_run
        && let Some(why) = stop_against(&guard, request).await
    {
        guard.metrics.refused.inc();
        return refuse(request, &why);
    }
    match examine(&guard.library, request).await {
        Ok(warnings) => allow(request, None, warnings),
        Err(problem) => refuse(request, &problem),
    }
}

/// Returns why the pod is refused, if its owner is stopped. It reads from the API server, because a cache would lag: an
/// owner creates a pod within milliseconds of a stop or a resume.
async fn stop_against(guard: &Guard, request: &Value) -> Option<String> {
    if request["kind"]["kind"] != "Pod" || request["operation"] != "CREATE" {
        return None;
    }
    let pod = ObjectMeta::deserialize(&request["object"]["metadata"]).ok()?;
    let (namespace, reference) = (request["namespace"].as_str()?, controller_of(&pod)?);
    let read = tokio::time::timeout(READ_TIMEOUT, workloads::read(&guard.client, namespace, &reference)).await;
    let owner = read.unwrap_or_else(|late| Err(late.into())).unwrap_or_else(|error| {
        tracing::warn!("cannot read {} {namespace}/{}, and admits its pod: {error:#}", reference.kind, reference.name);
        None
    })?;
    Some(owner.explain(owner.stop_of(&owner.kind.revision(&pod.labels.unwrap_or_default()))?))
}

/// The warnings to admit the object with, or why it is refused.
pub async fn examine(library: &Library, request: &Value) -> Result<Vec<String>, String> {
    let (object, kind) = (&request["object"], request["kind"]["kind"].as_str().unwrap_or_default());
    let path = match kind {
        "Pod" => "/metadata/annotations",
        "CronJob" => "/spec/jobTemplate/spec/template/metadata/annotations",
        _ => "/spec/template/metadata/annotations",
    };
    let annotation = |object: &Value, key: &str| Some(object.pointer(path)?[key].as_str()?.to_owned());
    let metadata = ObjectMeta::deserialize(&object["metadata"]).unwrap_or_default();
    let (owner, field) = (controller_of(&metadata), path[1..].replace('/', "."));
    let name = printable(&metadata.name.or(metadata.generate_name).unwrap_or_default(), 253);
    let subject = format!("{kind} {}/{name}", request["namespace"].as_str().unwrap_or_default());

    let Some(text) = annotation(object, CONDITION) else {
        let is_misplaced = owner.is_none() && object["metadata"]["annotations"][CONDITION].is_string();
        return Ok(Vec::from_iter(
            is_misplaced.then(|| format!("{subject}: {CONDITION} has no effect there; move it to {field}")),
        ));
    };
    let mut warnings = Vec::new();
    if let Err(problem) = library.find(&text).await {
        let problem = format!("{subject}: {field}: {CONDITION}: {problem}");
        // A named condition can be removed from the chart while templates still use it. So refuse only a new or changed
        // condition on an object that has no owner, and let existing workloads keep their pods and updates.
        if owner.is_none() && annotation(&request["oldObject"], CONDITION).as_ref() != Some(&text) {
            return Err(problem);
        }
        warnings.push(problem);
    }
    if text.contains("CrashLoopBackOff") {
        warnings
            .push(format!("{subject}: {CONDITION}: reason is never CrashLoopBackOff; test restartCount or failures"));
    }
    if let Some(value) = annotation(object, DRY_RUN)
        && let Err(cause) = parse_bool(&value)
    {
        warnings.push(format!("{subject}: {DRY_RUN} is taken as true: {} {cause}", excerpt(&value)));
    }
    if kind == "Pod" && owner.is_some_and(|owner| Kind::of(&owner).is_none()) {
        warnings.push(format!(
            "{subject}: {CONDITION} only raises an Event here, since this kind of owner cannot be stopped"
        ));
    }
    Ok(warnings)
}
