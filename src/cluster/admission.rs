//! The webhook that gives pods the hook, and the responses that all webhooks share. It never refuses a pod.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::index::{Index, SharedIndex};
use super::inject::image::add_pull_secrets;
use super::inject::{Injector, Purpose, can_take_hook};
use super::service::{is_labelled, read_settings};
use super::{Labels, PREFIX};
use crate::session::settings::ALL_KEYS;

/// The API server's own limit on a request, and room for the review around it.
pub const MAX_REVIEW_BYTES: usize = 4 << 20;

struct Webhook {
    index: SharedIndex,
    injector: Injector,
    pull_secrets: Vec<String>,
}

pub fn router(index: SharedIndex, injector: Injector) -> Router {
    router_with(index, injector, Vec::new())
}

pub(crate) fn router_with(index: SharedIndex, injector: Injector, pull_secrets: Vec<String>) -> Router {
    let state = Arc::new(Webhook { index, injector, pull_secrets });
    Router::new().route("/admit/pods", post(admit)).layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES)).with_state(state)
}

/// Admits the request's object, as `changed` if that is given.
pub fn allow(request: &Value, changed: Option<Value>, warnings: Vec<String>) -> Json<Value> {
    Response::allow(request["uid"].as_str().unwrap_or_default(), &request["object"], changed, warnings).into_review()
}

pub fn refuse(request: &Value, message: &str) -> Json<Value> {
    Response::refuse(request["uid"].as_str().unwrap_or_default(), message).into_review()
}

async fn admit(State(webhook): State<Arc<Webhook>>, Json(review): Json<Review>) -> Json<Value> {
    admit_pod(&review.request, &webhook.index.read(), &webhook.injector, &webhook.pull_secrets).into_review()
}

fn admit_pod(request: &Request, index: &Index, injector: &Injector, pull_secrets: &[String]) -> Response {
    let pod = &request.object;
    let map = |field: &str| Labels::deserialize(&pod["metadata"][field]).unwrap_or_default();
    let labels = map("labels");

    let services = index.managed_now_or_later(&request.namespace, &labels);
    let mut purposes: Vec<Purpose<'_>> =
        services.map(|(info, settings)| Purpose { settings: settings.clone(), service: Some(info) }).collect();
    let mut warnings = Vec::new();
    match is_labelled(&labels) {
        // No labelled Service selects the pod yet, so its own annotations decide how long it may drain.
        Ok(true) if purposes.is_empty() => {
            let (settings, errors) = read_settings(&map("annotations"));
            let errors = errors.iter().filter(|error| ALL_KEYS.contains(&error.key.as_str()));
            warnings.extend(errors.map(|error| format!("annotation {PREFIX}{error}")));
            purposes.push(Purpose { settings, service: None });
        }
        Ok(_) => {}
        Err(problem) => warnings.push(problem),
    }

    let wanted = request.operation == Operation::Create && !purposes.is_empty() && can_take_hook(pod);
    let mut changed = wanted.then(|| injector.inject(pod, &purposes));
    changed.iter_mut().for_each(|pod| add_pull_secrets(pod, pull_secrets));
    Response::allow(&request.uid, pod, changed, warnings)
}

/// The parts of an `admission.k8s.io/v1` AdmissionReview that we read.
#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    uid: String,
    operation: Operation,
    namespace: String,
    /// Untyped, since a patch made from a typed copy would remove the fields that the type lacks.
    object: Value,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Operation {
    Create,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Serialize)]
struct Response {
    uid: String,
    allowed: bool,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Outcome {
    Allowed {
        warnings: Vec<String>,
        #[serde(flatten)]
        patch: Option<Patch>,
    },
    Refused {
        status: Status,
    },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Patch {
    patch_type: &'static str,
    /// In base64.
    patch: String,
}

#[derive(Serialize)]
struct Status {
    code: u16,
    message: String,
}

impl Response {
    fn allow(uid: &str, object: &Value, changed: Option<Value>, warnings: Vec<String>) -> Self {
        let patch = changed.map(|changed| Patch {
            patch_type: "JSONPatch",
            patch: BASE64_STANDARD.encode(json!(json_patch::diff(object, &changed)).to_string()),
        });
        Self { uid: uid.into(), allowed: true, outcome: Outcome::Allowed { warnings, patch } }
    }

    fn refuse(uid: &str, message: &str) -> Self {
        let status = Status { code: http::StatusCode::FORBIDDEN.as_u16(), message: message.into() };
        Self { uid: uid.into(), allowed: false, outcome: Outcome::Refused { status } }
    }

    fn into_review(self) -> Json<Value> {
        Json(json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": self }))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::index::tests::World;
    use crate::cluster::plan::Coordinator;

    #[test]
    fn each_answer_has_the_form_that_the_api_server_expects() {
        let request = json!({ "uid": "7", "object": { "a": 1 } });
        let review =
            |response| json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response });
        assert_eq!(
            allow(&request, None, vec!["mind".into()]).0,
            review(json!({ "uid": "7", "allowed": true, "warnings": ["mind"] }))
        );
        let status = json!({ "code": 403, "message": "no" });
        assert_eq!(refuse(&request, "no").0, review(json!({ "uid": "7", "allowed": false, "status": status })));

        let patched = &allow(&request, Some(json!({ "a": 2 })), Vec::new()).0["response"];
        let patch: Value =
            serde_json::from_slice(&BASE64_STANDARD.decode(patched["patch"].as_str().unwrap()).unwrap()).unwrap();
        assert_eq!(patched["patchType"], "JSONPatch");
        assert_eq!(patch, json!([{ "op": "replace", "path": "/a", "value": 2 }]));
    }

    #[test]
    fn only_a_new_pod_in_the_services_own_namespace_gets_the_hook() {
        let mut world = World::new();
        world.service(json!({}));
        let coordinator =
            Coordinator { address: ([10, 0, 0, 9], 8443).into(), server_name: "dk".into(), authority: "".into() };
        let injector =
            Injector { image: "dk".into(), pull_policy: "Never".into(), coordinator, max_drain_ceiling: Duration::MAX };
        let is_patched = |operation: &str, namespace: &str| {
            let metadata = json!({ "namespace": "shop", "labels": { "app": "chat" } });
            let pod = json!({ "metadata": metadata, "spec": { "containers": [{ "name": "app" }] } });
            let request =
                json!({ "uid": "7", "operation": operation, "namespace": namespace, "object": pod, "dryRun": false });
            let review = Review::deserialize(json!({ "request": request })).unwrap();
            admit_pod(&review.request, &world.index, &injector, &[]).into_review().0["response"]["patch"].is_string()
        };
        assert_eq!(
            [is_patched("CREATE", "shop"), is_patched("UPDATE", "shop"), is_patched("CREATE", "other")],
            [true, false, false]
        );
    }
}
