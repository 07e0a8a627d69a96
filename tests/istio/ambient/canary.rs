//! A weighted canary, through a waypoint and a sidecar: over two Services of a group, and over two subsets.

use serde_json::json;

use super::waypoint::{Routing, marked};
use super::{broken_by, connections};
use crate::kube::apply;
use crate::kube::workload::{Spec, Workload};
use crate::support::pause;

async fn canary(routing: Routing, spec: Spec) {
    let spec = spec.ambient().set("session", "header:x-session-id");
    for (spec, is_control) in [(spec.control(), true), (spec, false)] {
        let workload = spec.deploy().await;
        workload.add_pods("next", json!({})).await;
        let pods = workload.ready_pods(2).await;
        add_versions(&workload, routing).await;
        let clients = [workload.add_waypoint().await, workload.client.clone()];
        let split = async |old: u32| match routing {
            Routing::HttpRoute => workload.http_route(&[("old", old), ("new", 100 - old)]).await,
            _ => workload.virtual_service(&[("old", old), ("new", 100 - old)], marked()).await,
        };
        split(80).await;
        let case = format!("{}, {routing:?}", workload.namespace);

        let evicted = pods.iter().find(|pod| pod.name.starts_with("next")).unwrap();
        let eviction = async {
            workload.forbid_pods().await;
            workload.evict(&evicted.name).await;
            pause(4.0).await;
            workload.allow_pods("next").await;
            workload.serving_pods(2).await;
            pause(2.0).await;
        };
        assert_eq!(broken_by(&format!("{case}, its only pod"), &clients, 30, eviction).await > 0, is_control);

        let promotion = async {
            pause(2.0).await;
            split(0).await;
            let by_pod = connections(&clients[0], 20).await;
            assert!(by_pod.keys().all(|pod| pod.starts_with("next") && *pod != evicted.name), "{by_pod:?}");
            workload.kubectl("scale deployment chat --replicas 0").await;
            pause(3.0).await;
            let by_pod = connections(&clients[0], 20).await;
            assert!(by_pod.keys().all(|pod| pod.starts_with("next")), "{by_pod:?}");
        };
        assert_eq!(broken_by(&format!("{case}, promotion"), &clients, 30, promotion).await > 0, is_control);
    }
}

async fn add_versions(workload: &Workload, routing: Routing) {
    if routing == Routing::HttpRoute {
        workload.add_service("old", json!({ "set": "chat" })).await;
        workload.add_service("new", json!({ "set": "next" })).await;
    } else {
        let subsets =
            json!([{ "name": "old", "labels": { "set": "chat" } }, { "name": "new", "labels": { "set": "next" } }]);
        let rule = json!({ "host": "chat", "subsets": subsets });
        apply(&[workload.object("networking.istio.io/v1", "DestinationRule", "chat", rule)]).await;
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_the_eviction_and_the_promotion_of_a_canary_service() {
    canary(Routing::HttpRoute, Spec::new("canary-service").set("group", "chat")).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_the_eviction_and_the_promotion_of_a_canary_subset() {
    canary(Routing::VirtualService, Spec::new("canary-subset").set("across-subsets", "true")).await;
}
