//! The webhook that makes a pod's sidecars native, so that the kubelet ends them itself.

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use kube::Client;
use serde_json::Value;

use super::work::runs_to_an_end;
use super::{Choice, sidecars};
use crate::cluster::admission::{MAX_REVIEW_BYTES, allow};
use crate::cluster::inject::mesh::awaits_injection;
use crate::cluster::inject::native;
use crate::cluster::inject::raw::{list, name};

pub fn router(client: Client, native: bool) -> Router {
    Router::new()
        .route("/admit/jobs", post(admit))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state((client, native))
}

async fn admit(State((client, native)): State<(Client, bool)>, Json(review): Json<Value>) -> Json<Value> {
    let (request, pod) = (&review["request"], &review["request"]["object"]);
    if request["operation"] != "CREATE" || !runs_to_an_end(pod) {
        return allow(request, None, Vec::new());
    }
    match Choice::of(&client, request["namespace"].as_str().unwrap_or_default(), pod).await {
        Ok(Choice::On) => allow(request, native.then(|| convert(pod)), sidecars::find(pod).1),
        Ok(Choice::Off) => allow(request, None, Vec::new()),
        Ok(Choice::Bad(problem)) => allow(request, None, vec![problem]),
        Err(error) => {
            tracing::warn!("a pod's sidecars are left to the controller: {error:#}");
            allow(request, None, Vec::new())
        }
    }
}

/// Returns the pod with its sidecars made native. It is safe to call again on its own result, even after more sidecars
/// have been injected.
pub fn convert(pod: &Value) -> Value {
    let unripe = list(&pod["spec"]["containers"]).iter().find(|container| awaits_injection(pod, container)).map(name);
    let mut names: Vec<String> = sidecars::find(pod).0.into_iter().map(|sidecar| sidecar.name).collect();
    names.retain(|name| Some(name.as_str()) != unripe);
    let mut pod = pod.clone();
    native::convert(&mut pod, &names);
    pod
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::inject::handlers::{own_pre_stop, runs_hook};
    use crate::cluster::inject::raw::list_mut;
    use crate::cluster::inject::tests::inject;
    use crate::cluster::plan::Handler;

    pub fn job() -> Value {
        json!({
            "metadata": { "annotations": { "drainkeeper.io/sidecars": "logs" } },
            "spec": {
                "restartPolicy": "Never",
                "initContainers": [{ "name": "migrate" }],
                "containers": [{ "name": "logs", "fieldFromTheFuture": true }, { "name": "work" }],
            },
        })
    }

    /// What Istio's injector does for a classic proxy.
    pub fn with_classic_proxy(mut pod: Value) -> Value {
        let probe = json!({ "httpGet": { "path": "/healthz/ready", "port": 15021 } });
        let proxy = json!({ "name": "istio-proxy", "startupProbe": probe, "readinessProbe": probe });
        pod["metadata"]["annotations"]["sidecar.istio.io/status"] = "{}".into();
        list_mut(&mut pod["spec"]["initContainers"]).push(json!({ "name": "istio-init" }));
        list_mut(&mut pod["spec"]["containers"]).push(proxy);
        pod
    }

    /// The init containers, with a star on the native sidecars, and then the others.
    pub fn layout(pod: &Value) -> String {
        let show = |field: &str| {
            let star = |container: &Value| if container["restartPolicy"] == "Always" { "*" } else { "" };
            list(&pod["spec"][field]).iter().map(|it| format!("{}{}", name(it), star(it))).collect::<Vec<_>>().join(" ")
        };
        format!("{} | {}", show("initContainers"), show("containers"))
    }

    #[test]
    fn sidecars_start_behind_the_proxy_whichever_webhook_is_first() {
        let pod = convert(&with_classic_proxy(convert(&job())));
        assert_eq!(layout(&pod), "migrate istio-init istio-proxy* logs* | work");
        assert_eq!(pod["spec"]["initContainers"][3]["fieldFromTheFuture"], true);
        assert_eq!(pod, convert(&with_classic_proxy(job())));
        assert_eq!(pod, convert(&pod));
    }

    #[test]
    fn a_converted_proxy_drains_before_sigterm_also_behind_the_hook_of_a_long_drain() {
        let meshed = with_classic_proxy(job());
        for (pod, hooked) in
            [(convert(&meshed), false), (convert(&inject(&meshed)), true), (inject(&convert(&meshed)), true)]
        {
            let proxy = list(&pod["spec"]["initContainers"]).iter().find(|it| name(it) == "istio-proxy").unwrap();
            let drain = ["pilot-agent", "request", "--debug-port=15020", "POST", "drain"].map(String::from);
            assert_eq!(own_pre_stop(proxy), Some(Handler::Exec(drain.into())));
            assert_eq!(runs_hook(&proxy["lifecycle"]["preStop"]), hooked);
        }
    }

    #[test]
    fn a_users_overrides_stay_where_istio_looks_for_them() {
        let mut pod = job();
        list_mut(&mut pod["spec"]["containers"]).push(json!({ "name": "istio-proxy", "image": "auto" }));
        assert_eq!(layout(&convert(&pod)), "migrate logs* | work istio-proxy");
    }

    #[test]
    fn a_pod_without_sidecars_is_not_changed() {
        let pod = json!({ "metadata": {}, "spec": { "containers": [{ "name": "work" }] } });
        assert_eq!(convert(&pod), pod);
    }
}
