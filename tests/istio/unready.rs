//! A pod turns unready outside a drain.

use serde_json::json;

use crate::kube::workload::{Pod, Spec, Workload};
use crate::kube::{apply, proxy_admin};
use crate::support::sessions::{Kind, Session, Traffic};
use crate::support::until;

/// Through 1.30 istiod drops every unready pod. From 1.31 it does so only under a rule with `minHealthPercent`.
async fn deploy(spec: Spec, drops_unready: bool) -> Workload {
    let workload = spec.replicas(2).app(json!({ "readinessProbe": { "failureThreshold": 1 } })).create().await;
    let mut policy = json!({ "loadBalancer": { "consistentHash": { "httpHeaderName": "x-session-id" } } });
    if drops_unready {
        policy["outlierDetection"] = json!({ "consecutive5xxErrors": 1000, "minHealthPercent": 1 });
    }
    let spec = json!({ "host": "chat", "trafficPolicy": policy });
    apply(&[workload.object("networking.istio.io/v1beta1", "DestinationRule", "chat", spec)]).await;
    workload.serving_pods(2).await;
    until("a route", 30, async || Session::try_open(&workload.client, Kind::Header).await.ok()).await;
    workload
}

/// Returns once the proxies balance only over the other pod.
async fn fail_readiness(workload: &Workload, session: &Session) -> Pod {
    let (mut owner, others): (Vec<Pod>, Vec<Pod>) =
        workload.ready_pods(2).await.into_iter().partition(|pod| pod.name == session.pod);
    assert_eq!(session.call(&workload.client, "POST", "fail-readiness").await.pod, session.pod);
    workload.balanced_over(&others).await;
    owner.remove(0)
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn an_unready_pod_keeps_its_sessions_and_gets_no_new_one() {
    let spec = Spec::new("lapse");
    let control = deploy(spec.control(), true).await;
    let lost = Session::open(&control.client, Kind::Header).await;
    fail_readiness(&control, &lost).await;
    assert!(!lost.works(&control.client).await);
    drop(control);

    for drops_unready in [true, false] {
        let workload = deploy(spec.clone(), drops_unready).await;
        let kept = Session::open(&workload.client, Kind::MintedHeader).await;
        let traffic = Traffic::start(&workload.client, std::slice::from_ref(&kept));
        let owner = fail_readiness(&workload, &kept).await;
        if drops_unready {
            let overlaid = format!("{}::{}:8080::health_flags::/eds_status_draining", workload.client.host, owner.ip);
            let page = format!("clusters?filter={}", workload.namespace);
            let is_overlaid = async || proxy_admin("default", "client", &page).await.contains(&overlaid).then_some(());
            until("the overlay", 30, is_overlaid).await;
        }
        assert!(kept.works(&workload.client).await);
        let new = Session::open_many(&workload.client, Kind::Header, 30).await;
        assert!(new.iter().all(|session| session.pod != kept.pod));
        println!(
            "istiod drops unready pods: {drops_unready}; a request missed its owner meanwhile: {}",
            !traffic.failures().is_empty()
        );
    }
}
