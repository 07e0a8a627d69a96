//! Argo Rollouts: a canary over two Services, one over subsets, and a blue-green.

use serde_json::{Value, json};
use tokio::process::Child;

use super::{GATEWAYS, Release, compare, install_crds, start_controller};
use crate::kube::workload::Spec;
use crate::kube::{apply, drainkeeper, drainkeeper_json, kubectl, text};
use crate::support::{pause, until};

async fn start_argo() -> Child {
    install_crds("ARGO_SRC", "manifests/crds").await;
    start_controller("ARGO_BIN", "--leader-elect=false --loglevel=error --metricsPort=0 --healthzPort=0")
}

impl Release {
    /// Returns the first version's pod.
    async fn start_rollout(&mut self, strategy: Value, destinations: &[Value]) -> String {
        let weighted =
            destinations.iter().zip([100, 0]).map(|(to, weight)| json!({ "destination": to, "weight": weight }));
        let http = json!([{ "name": "main", "route": weighted.collect::<Vec<_>>() }]);
        let route = json!({ "hosts": ["chat"], "gateways": GATEWAYS, "http": http });
        let selector = json!({ "matchLabels": { "app": "chat" } });
        let rollout =
            json!({ "replicas": 1, "selector": selector, "template": self.workload.template(), "strategy": strategy });
        apply(&[
            self.workload.object("networking.istio.io/v1", "VirtualService", "chat", route),
            self.workload.object("argoproj.io/v1alpha1", "Rollout", "chat", rollout),
        ])
        .await;
        self.wait_for("Healthy", None).await;
        let pod = self.workload.only_pod().await.name;
        self.open_expecting(&pod, 0).await;
        pod
    }

    async fn wait_for(&self, phase: &str, step: Option<u64>) {
        let is_there = async || {
            let rollout = self.list("apis/argoproj.io/v1alpha1", "rollouts").await.pop()?;
            let status = &rollout["status"];
            let is_current =
                status["observedGeneration"].as_str()?.parse().ok() == rollout["metadata"]["generation"].as_u64();
            (is_current && status["phase"] == phase && step.is_none_or(|step| status["currentStepIndex"] == step))
                .then_some(())
        };
        until(&format!("the Rollout to be {phase} at step {step:?}"), 180, is_there).await;
    }

    async fn release_version(&self, version: u32) {
        let patch =
            json!({ "spec": { "template": { "metadata": { "annotations": { "version": version.to_string() } } } } });
        self.workload.kubectl(&format!("patch rollout chat --type=merge -p {patch}")).await;
    }

    /// As the kubectl plugin promotes and aborts.
    async fn set_status(&self, status: Value) {
        let patch = json!({ "status": status });
        self.workload.kubectl(&format!("patch rollout chat --subresource=status --type=merge -p {patch}")).await;
    }

    /// Has the API server refuse every write of a WorkloadEntry in the namespace. Returns what to delete to end that.
    async fn refuse_entries(&self) -> String {
        let name = &self.workload.namespace;
        let rule = json!({ "apiGroups": ["networking.istio.io"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"], "resources": ["workloadentries"] });
        let here = json!({ "matchLabels": { "kubernetes.io/metadata.name": name } });
        let policy = json!({ "matchConstraints": { "resourceRules": [rule], "namespaceSelector": here }, "validations": [{ "expression": "false" }] });
        let binding = json!({ "policyName": name, "validationActions": ["Deny"] });
        let object = |kind: &str, spec| json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
        apply(&[object("ValidatingAdmissionPolicy", policy), object("ValidatingAdmissionPolicyBinding", binding)])
            .await;
        pause(3.0).await;
        format!("validatingadmissionpolicybinding/{name} validatingadmissionpolicy/{name}")
    }

    /// A canary that is promoted, and then one that is aborted.
    async fn promote_and_abort(&mut self, first: &str) {
        self.release_version(2).await;
        for (step, percent) in [(1, 30), (3, 70)] {
            self.wait_for("Paused", Some(step)).await;
            self.open_expecting(first, percent).await;
            self.set_status(json!({ "pauseConditions": null })).await;
        }
        self.wait_for("Healthy", None).await;
        self.scaled_down(first).await;
        self.open_expecting(first, 100).await;

        let good = self.sessions.last().unwrap().pod.clone();
        self.release_version(3).await;
        self.wait_for("Paused", Some(1)).await;
        self.open_expecting(&good, 30).await;
        let bad = self.sessions.iter().rfind(|session| session.pod != good).unwrap().pod.clone();
        self.set_status(json!({ "abort": true })).await;
        self.scaled_down(&bad).await;
        self.open_expecting(&good, 0).await;
        if !self.is_control {
            self.give_up(&bad).await;
        }
    }

    /// The status names the aborted version, and the command that it prints releases that pod alone.
    async fn give_up(&mut self, bad: &str) {
        self.stop_traffic().await;
        let line = format!("status -n {}", self.workload.namespace);
        let aborted = drainkeeper_json(&line).await["abortedReleases"][0].clone();
        let on_bad = self.sessions.extract_if(.., |session| session.pod == bad).count();
        assert!(
            aborted["release"] == "rollout/chat" && aborted["sessions"].as_u64() >= Some(on_bad as u64),
            "{aborted}"
        );
        let command = text(&aborted["command"]);
        assert!(drainkeeper(&line).await.contains(&command));
        let released = drainkeeper(command.strip_prefix("drainkeeper ").unwrap()).await;
        assert!(released.lines().count() == 1 && released.contains(bad), "{released}");
        self.workload.gone(bad, 60).await;
    }
}

fn canary(istio: Value) -> Value {
    let steps = json!([{ "setWeight": 30 }, { "pause": {} }, { "setWeight": 70 }, { "pause": {} }]);
    let mut istio = istio;
    istio["virtualService"] = json!({ "name": "chat", "routes": ["main"] });
    json!({ "steps": steps, "trafficRouting": { "istio": istio }, "scaleDownDelaySeconds": 5, "abortScaleDownDelaySeconds": 5 })
}

fn to(host: &str) -> Value {
    json!({ "host": host, "port": { "number": 80 } })
}

#[tokio::test]
#[ignore = "needs Istio and Argo Rollouts; `make test` runs it"]
async fn a_canary_over_two_services_breaks_no_session_when_promoted_or_aborted() {
    let _argo = start_argo().await;
    compare(Spec::new("argo").replicas(0), async |release: &mut Release| {
        release.add_service("chat-canary", json!({ "app": "chat" })).await;
        let mut canary = canary(json!({}));
        (canary["stableService"], canary["canaryService"]) = ("chat".into(), "chat-canary".into());
        let first = release.start_rollout(json!({ "canary": canary }), &[to("chat"), to("chat-canary")]).await;
        release.promote_and_abort(&first).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Istio and Argo Rollouts; `make test` runs it"]
async fn a_canary_over_subsets_breaks_no_session_when_promoted_or_aborted() {
    let _argo = start_argo().await;
    compare(Spec::new("subsets").replicas(0).set("across-subsets", "true"), async |release: &mut Release| {
        let subsets = ["stable", "canary"].map(|name| json!({ "name": name, "labels": { "app": "chat" } }));
        let rule = json!({ "host": "chat", "subsets": subsets });
        apply(&[release.workload.object("networking.istio.io/v1beta1", "DestinationRule", "chat", rule)]).await;
        let names = json!({ "name": "chat", "stableSubsetName": "stable", "canarySubsetName": "canary" });
        let destinations =
            ["stable", "canary"].map(|subset| json!({ "host": "chat", "subset": subset, "port": { "number": 80 } }));
        let first = release
            .start_rollout(json!({ "canary": canary(json!({ "destinationRule": names })) }), &destinations)
            .await;
        release.promote_and_abort(&first).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Istio and Argo Rollouts; `make test` runs it"]
async fn a_blue_green_switch_has_no_gap() {
    let _argo = start_argo().await;
    compare(Spec::new("blue-green").replicas(0), async |release: &mut Release| {
        release.add_service("chat-preview", json!({ "app": "chat" })).await;
        let blue_green = json!({ "activeService": "chat", "previewService": "chat-preview", "autoPromotionEnabled": false, "scaleDownDelaySeconds": 5 });
        let blue = release.start_rollout(json!({ "blueGreen": blue_green }), &[to("chat")]).await;
        release.release_version(2).await;
        release.wait_for("Paused", None).await;
        release.open_expecting(&blue, 0).await;
        // The switch must not depend on drainkeeper writing faster than istiod pushes.
        let policy = release.refuse_entries().await;
        release.set_status(json!({ "pauseConditions": null })).await;
        release.scaled_down(&blue).await;
        kubectl(&format!("delete {policy}")).await;
        release.open_expecting(&blue, 100).await;
    })
    .await;
}
