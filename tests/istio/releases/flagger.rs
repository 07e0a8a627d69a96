//! Flagger takes over a Service that has sessions, and then runs a canary to its promotion.

use std::collections::BTreeSet;

use serde_json::json;

use super::{GATEWAYS, Release, compare, install_crds, start_controller};
use crate::kube::workload::Spec;
use crate::kube::{apply, try_run};
use crate::support::{DRAINKEEPER, pause};

impl Release {
    /// Flagger waits for nobody, so this keeps opening sessions until it has got there.
    async fn open_until(&mut self, phase: &str) {
        for _ in 0..100 {
            let is_there = self.list("apis/flagger.app/v1beta1", "canaries").await[0]["status"]["phase"] == phase;
            self.open(6).await;
            if is_there {
                return;
            }
            pause(2.0).await;
        }
        panic!("the Canary is never {phase}");
    }
}

#[tokio::test]
#[ignore = "needs Istio and Flagger; `make test` runs it"]
async fn a_canary_breaks_no_session_from_its_set_up_to_its_promotion() {
    install_crds("FLAGGER_SRC", "artifacts/flagger/crd.yaml").await;
    // The Canary has no metrics, so nothing needs to answer for Prometheus.
    let flags =
        "-selector-labels=set -metrics-server=http://127.0.0.1:1 -port=0 -log-level=fatal -control-loop-interval=2s";
    let _flagger = start_controller("FLAGGER_BIN", flags);
    compare(Spec::new("flagger"), async |release: &mut Release| {
        let route = json!({ "hosts": ["chat"], "gateways": GATEWAYS, "http": [{ "route": [{ "destination": { "host": "chat", "port": { "number": 80 } } }] }] });
        apply(&[release.workload.object("networking.istio.io/v1", "VirtualService", "chat", route)]).await;
        let first = release.workload.only_pod().await.name;
        release.open_expecting(&first, 0).await;

        let annotations = &release.workload.get("services/chat").await["metadata"]["annotations"];
        let ours = json!({ "labels": release.labels(), "annotations": annotations });
        let service = json!({
            "port": 80, "targetPort": 8080, "gateways": GATEWAYS, "apex": ours, "primary": ours, "canary": ours,
            "unmanagedMetadata": { "labels": ["istio.io/persistent-session"] },
        });
        let canary = json!({
            "targetRef": { "apiVersion": "apps/v1", "kind": "Deployment", "name": "chat" },
            "service": service,
            "analysis": { "interval": "10s", "threshold": 5, "stepWeights": [30, 70] },
        });
        apply(&[release.workload.object("flagger.app/v1beta1", "Canary", "chat", canary)]).await;
        release.open_until("Initialized").await;
        release.workload.kubectl("set env deployment/chat VERSION=2").await;
        release.open_until("Succeeded").await;

        // The first pod, the canary, and the primary of each version.
        assert_eq!(release.sessions.iter().map(|session| &session.pod).collect::<BTreeSet<_>>().len(), 4);
        if !release.is_control {
            try_run(DRAINKEEPER, &format!("doctor -n {}", release.workload.namespace)).await.unwrap();
        }
    })
    .await;
}
