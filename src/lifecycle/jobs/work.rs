//! Whether a pod's work is done, and which sidecars are next to go.

use serde_json::Value;

use super::sidecars::Sidecar;
use crate::cluster::inject::raw::{list, name};

/// Whether the pod can finish. The pods of Deployments, StatefulSets and DaemonSets cannot: their policy is `Always`.
pub fn runs_to_an_end(pod: &Value) -> bool {
    matches!(pod["spec"]["restartPolicy"].as_str(), Some("Never" | "OnFailure"))
}

/// The sidecars to stop now: none while there is work, and the mesh proxy only when the others no longer need it.
pub fn due(pod: &Value, mut sidecars: Vec<Sidecar>) -> Vec<Sidecar> {
    let finished = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let containers = list(&pod["spec"]["containers"]).iter();
    let left: Vec<&str> = containers.filter(|container| !has_ended(pod, container)).map(name).collect();
    let has_work = left.iter().any(|left| sidecars.iter().all(|sidecar| sidecar.name != *left));
    if !runs_to_an_end(pod) || finished || has_work || !pod["metadata"]["deletionTimestamp"].is_null() {
        return Vec::new();
    }
    sidecars.retain(|sidecar| left.contains(&sidecar.name.as_str()));
    if sidecars.iter().any(|sidecar| !sidecar.is_mesh_proxy) {
        sidecars.retain(|sidecar| !sidecar.is_mesh_proxy);
    }
    sidecars
}

/// Whether the container has exited and the kubelet will not start it again.
fn has_ended(pod: &Value, container: &Value) -> bool {
    let status = list(&pod["status"]["containerStatuses"]).iter().find(|status| name(status) == name(container));
    let Some(code) = status.and_then(|status| status["state"]["terminated"]["exitCode"].as_i64()) else { return false };
    // Every action in `restartPolicyRules` is a restart, so only whether a rule matches is checked.
    let applies = |rule: &Value| {
        let listed = list(&rule["exitCodes"]["values"]).contains(&code.into());
        listed == (rule["exitCodes"]["operator"] == "In")
    };
    let policy = container["restartPolicy"].as_str().or(pod["spec"]["restartPolicy"].as_str());
    !list(&container["restartPolicyRules"]).iter().any(applies)
        && (policy == Some("Never") || policy == Some("OnFailure") && code == 0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::sidecars::find;
    use super::*;

    const RUNNING: Option<i32> = None;

    fn pod(policy: &str, exits: &[(&str, Option<i32>)]) -> Value {
        let state = |exit: Option<i32>| {
            exit.map_or(json!({ "running": {} }), |code| json!({ "terminated": { "exitCode": code } }))
        };
        let containers: Vec<_> = exits.iter().map(|(name, _)| json!({ "name": name })).collect();
        let statuses: Vec<_> =
            exits.iter().map(|(name, exit)| json!({ "name": name, "state": state(*exit) })).collect();
        json!({
            "spec": { "restartPolicy": policy, "containers": containers },
            "status": { "phase": "Running", "containerStatuses": statuses },
        })
    }

    fn next(pod: &Value) -> String {
        due(pod, find(pod).0).iter().map(|sidecar| sidecar.name.as_str()).collect::<Vec<_>>().join(",")
    }

    #[test]
    fn work_is_done_when_all_of_it_has_ended_for_good() {
        for (policy, first, second, stopped) in [
            ("Never", Some(3), Some(0), true),
            ("Never", Some(3), RUNNING, false),
            ("OnFailure", Some(0), Some(0), true),
            ("OnFailure", Some(0), Some(1), false),
            ("Always", Some(0), Some(0), false),
        ] {
            let pod = pod(policy, &[("a", first), ("b", second), ("istio-proxy", RUNNING)]);
            assert_eq!(next(&pod) == "istio-proxy", stopped, "{policy} {first:?} {second:?}");
        }
    }

    #[test]
    fn a_containers_own_restart_rules_count() {
        let rule =
            |operator: &str| json!([{ "action": "Restart", "exitCodes": { "operator": operator, "values": [42] } }]);
        for (policy, rules, code, stopped) in [
            ("OnFailure", json!([]), 1, false),
            ("Never", rule("In"), 42, false),
            ("Never", rule("In"), 1, true),
            ("Never", rule("NotIn"), 1, false),
        ] {
            let mut pod = pod("Never", &[("work", Some(code)), ("istio-proxy", RUNNING)]);
            pod["spec"]["containers"][0] =
                json!({ "name": "work", "restartPolicy": policy, "restartPolicyRules": rules });
            assert_eq!(next(&pod) == "istio-proxy", stopped, "{policy} {rules} {code}");
        }
    }

    #[test]
    fn the_mesh_proxy_goes_last() {
        let with_agent = |exit| pod("OnFailure", &[("istio-proxy", RUNNING), ("work", Some(0)), ("vault-agent", exit)]);
        assert_eq!(
            [RUNNING, Some(1), Some(0)].map(|exit| next(&with_agent(exit))),
            ["vault-agent", "vault-agent", "istio-proxy"]
        );
    }

    #[test]
    fn a_pod_that_has_not_started_or_is_being_deleted_is_left_alone() {
        let done = pod("Never", &[("work", Some(0)), ("istio-proxy", RUNNING)]);
        for change in
            [json!({ "status": null }), json!({ "metadata": { "deletionTimestamp": "2027-01-15T08:00:00Z" } })]
        {
            let mut pod = done.clone();
            json_patch::merge(&mut pod, &change);
            assert_eq!(next(&pod), "");
        }
    }
}
