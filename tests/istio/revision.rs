//! Istio is upgraded by a second revision, while a pod drains.

/// Run one at a time: this takes the first istiod away for a while.
mod alone {
    use serde_json::json;
    use tokio::process::Command;

    use crate::alone::faults::Scene;
    use crate::kube::workload::Spec;
    use crate::kube::{doctor, get, kubectl, text, try_run};
    use crate::support::client::Client;
    use crate::support::sessions::count_broken;
    use crate::support::{output, until};

    /// `NEXT_ISTIO_BIN`, `NEXT_ISTIO_SRC` and `NEXT_ENVOY_BIN` name the second version. Without them it is the same one.
    async fn install_revision() {
        let mut minimesh = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/minimesh"));
        minimesh.env("ENVOY_BIN", crate::support::envoy().await);
        for name in ["ISTIO_BIN", "ISTIO_SRC", "ENVOY_BIN"] {
            minimesh.envs(std::env::var(format!("NEXT_{name}")).ok().map(|value| (name, value)));
        }
        output(minimesh.args(["revision", "next"])).await.unwrap();
    }

    async fn client_on_the_revision(host: &str) -> Client {
        let metadata = json!({
            "namespace": "default",
            "name": "client-next",
            "labels": { "istio.io/rev": "next" },
            "annotations": { "traffic.sidecar.istio.io/excludeInboundPorts": "7000" },
        });
        let spec = json!({ "containers": [{ "name": "relay", "image": "test-app:1", "args": ["relay"] }] });
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec });
        // Istio's webhook fails closed, and may not be reachable yet.
        until("the new client", 60, async || crate::kube::feed("create -f -", &pod).await.ok()).await;
        kubectl("wait --for=condition=Ready --timeout=2m pod/client-next").await;
        let pod = get("/api/v1/namespaces/default/pods/client-next").await;
        assert!(pod["spec"].to_string().contains("lab/proxyv2:next"), "{pod}");
        Client::new(Some(format!("{}:7000", text(&pod["status"]["podIP"]))), format!("{host}:80"), host)
    }

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn sessions_on_a_draining_pod_outlast_an_upgrade_of_istio() {
        let scene = Scene::start("revision").await;
        install_revision().await;
        let moved = client_on_the_revision(&scene.workload.client.host).await;
        assert_eq!(count_broken(&moved, &scene.sessions).await, 0);
        scene.check("a second revision of Istio").await;

        let patch = json!({ "spec": { "template": { "metadata": { "labels": { "istio.io/rev": "next" } } } } });
        let old = scene.workload.only_pod().await.name;
        scene.workload.kubectl(&format!("patch deployment chat -p {patch}")).await;
        scene.workload.gone(&old, 90).await;
        scene.workload.serving_pods(1).await;
        doctor::expect(&scene.workload.namespace, &[]).await;

        kubectl("-n istio-system scale deployment istiod --replicas 0").await;
        kubectl("-n istio-system wait --for=delete --timeout=2m pod -l istio.io/rev=default").await;
        let broken = count_broken(&moved, &scene.sessions).await;
        scene.check("the first istiod gone").await;
        scene.finish().await;
        kubectl("-n istio-system scale deployment istiod --replicas 1").await;
        kubectl("-n istio-system rollout status deployment istiod").await;
        kubectl("delete pod client-next --wait=false").await;
        try_run("helm", "uninstall istiod-next -n istio-system").await.unwrap();
        assert_eq!(broken, 0);
        // The tests that follow need the first istiod's webhook, and its pushes.
        drop(Spec::new("after-revision").deploy().await);
    }
}
