//! Tests that restart or remove drainkeeper, and so run one at a time.

use super::connections;
use super::ztunnel::{add_old_entry, with_a_draining_pod};
use crate::kube::workload::Spec;
use crate::kube::{kubectl, old_pods_gone};
use crate::support::pause;

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_new_coordinator_removes_the_first_releases_entries() {
    let (workload, pod, _stream) = with_a_draining_pod(Spec::new("old-entry").ambient()).await;
    let client = workload.ambient_client().await;
    add_old_entry(&workload, &pod).await;
    assert!(connections(&client, 60).await.contains_key(""));

    kubectl("-n drainkeeper rollout restart deployment/drainkeeper").await;
    kubectl("-n drainkeeper rollout status deployment/drainkeeper").await;
    old_pods_gone().await;
    workload.wait_for_entries(0).await;
    pause(1.0).await;
    assert!(!connections(&client, 60).await.contains_key("") && workload.exists(&pod.name).await);
}
