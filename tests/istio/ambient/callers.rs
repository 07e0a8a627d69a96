//! Gateways and sidecars, which pick an ambient pod themselves.

use super::broken_by;
use crate::kube::workload::Spec;
use crate::support::pause;
use crate::support::sessions::{Kind, Session};

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_gateway_and_a_sidecar_keep_sessions_through_a_rollout() {
    for replicas in [3, 1] {
        let spec = Spec::new("callers").ambient().replicas(replicas);
        for (spec, is_control) in [(spec.control(), true), (spec, false)] {
            let workload = spec.deploy().await;
            let (old, clients) =
                (workload.ready_pods(replicas).await, [workload.gateway_client().await, workload.client.clone()]);
            let case = format!("{}, {replicas} pods", workload.namespace);
            assert_eq!(broken_by(&case, &clients, 30, workload.roll_out(replicas)).await > 0, is_control);
            workload.all_gone(&old).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn with_a_waypoint_they_keep_a_draining_pod_that_turns_unready() {
    for has_waypoint in [false, true] {
        let workload = Spec::new("unready").ambient().replicas(2).deploy().await;
        if has_waypoint {
            workload.add_waypoint().await;
        }
        let (pod, clients) =
            (workload.ready_pods(2).await.remove(0), [workload.gateway_client().await, workload.client.clone()]);
        let session = Session::open_on(&clients[0], Kind::MintedHeader, &pod.name).await;
        let change = async {
            workload.delete(&pod.name).await;
            pause(1.0).await;
            assert_eq!(session.call(&clients[0], "GET", "fail-readiness").await.pod, pod.name);
            pause(8.0).await;
        };
        let broken = broken_by(&format!("unready, waypoint: {has_waypoint}"), &clients, 15, change).await;
        assert_eq!(broken == 0, has_waypoint);
    }
}
