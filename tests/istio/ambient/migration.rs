//! From sidecars to ambient mode, by a rollout.

use serde_json::json;

use super::{broken_by, connections};
use crate::kube::workload::Spec;
use crate::kube::{doctor, feed};
use crate::support::pause;

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_rollout_from_sidecars_to_ambient_mode_breaks_no_session() {
    let spec = Spec::new("migration").replicas(2);
    for (spec, is_control) in [(spec.control(), true), (spec, false)] {
        let workload = spec.deploy().await;
        let old = workload.ready_pods(2).await;
        let clients = [workload.add_waypoint().await, workload.gateway_client().await, workload.client.clone()];
        let migration = async {
            let labels = json!({ "sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "ambient" });
            let patch = json!({ "spec": { "template": { "metadata": { "labels": labels } } } });
            let line = format!("-n {} patch deployment chat --patch-file /dev/stdin", workload.namespace);
            feed(&line, &patch).await.unwrap();
            workload.kubectl("rollout status deployment/chat").await;
            let new = workload.serving_pods(2).await;
            assert!(
                new.iter().all(|pod| pod.json["metadata"]["annotations"]["ambient.istio.io/redirection"] == "enabled")
            );
            let case = format!("{}, begun beside both kinds of pod", workload.namespace);
            assert_eq!(broken_by(&case, &clients, 10, pause(1.0)).await > 0, is_control);
        };
        assert_eq!(broken_by(&workload.namespace, &clients, 15, migration).await > 0, is_control);
        workload.all_gone(&old).await;
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn doctor_finds_what_a_migration_lacks() {
    let closed = json!({ "proxy.istio.io/config": r#"{"proxyMetadata": {"ISTIO_META_ENABLE_HBONE": "false", "CLOUD_PLATFORM": "none"}}"# });
    let workload = Spec::new("doctor").deploy().await;
    workload
        .add_pods("next", json!({ "sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "ambient" }))
        .await;
    let patch = json!({ "spec": { "template": { "metadata": { "annotations": closed } } } });
    feed(&format!("-n {} patch deployment chat --patch-file /dev/stdin", workload.namespace), &patch).await.unwrap();
    workload.kubectl("rollout status deployment/chat").await;
    doctor::expect(&workload.namespace, &["no-tunnel", "no-waypoint"]).await;
    let client = workload.add_waypoint().await;
    assert!(connections(&client, 30).await.contains_key(""), "the waypoint cannot reach that sidecar");
    assert_eq!(broken_by("its sidecar callers", std::slice::from_ref(&workload.client), 20, pause(1.0)).await, 0);
    doctor::expect(&workload.namespace, &["no-tunnel"]).await;

    workload.kubectl("rollout undo deployment/chat").await;
    doctor::expect(&workload.namespace, &[]).await;
    let notes = json!(doctor::findings(&workload.namespace).await).to_string();
    assert!(notes.contains(&format!("the waypoint {}/waypoint", workload.namespace)), "{notes}");
}
