//! Sessions that come through a gateway, or through another host's VirtualService.

use serde_json::json;

use crate::cluster::rollout::{by_cookie, control_breaks, none_breaks};
use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, client_of, gateway_client};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::{pause, until};

async fn other_ways_in(workload: &Workload) -> [Client; 2] {
    let (public, front) =
        (format!("{}.example", workload.namespace), format!("front.{}.svc.cluster.local", workload.namespace));
    let http = json!([{ "route": [{ "destination": { "host": "chat", "port": { "number": 80 } } }] }]);
    let route = |name, spec| workload.object("networking.istio.io/v1", "VirtualService", name, spec);
    apply(&[
        workload.object("v1", "Service", "front", json!({ "ports": [{ "name": "http", "port": 80 }] })),
        route("front", json!({ "hosts": ["front"], "http": http })),
        route("public", json!({ "hosts": [public], "gateways": ["istio-ingress/gateway"], "http": http })),
    ])
    .await;
    pause(5.0).await;
    [gateway_client(&public).await, client_of(&front, 80).await]
}

async fn survive(spec: Spec, kind: Kind) {
    let control = spec.control().deploy().await;
    control_breaks(&control, &other_ways_in(&control).await, kind).await;
    drop(control);
    let workload = spec.deploy().await;
    none_breaks(&workload, &other_ways_in(&workload).await, kind).await;
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn a_header_holds_through_a_gateway_and_another_host() {
    survive(Spec::new("ways").replicas(3).classic_sidecar(), Kind::Header).await;
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn envoys_cookie_holds_through_a_gateway_and_another_host() {
    survive(Spec::new("ways-cookie").replicas(3).hash(by_cookie()), Kind::EnvoyCookie).await;
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn a_route_that_names_an_alias_of_the_service_keeps_its_sessions() {
    let broken = async |spec: Spec| {
        let workload = spec.replicas(3).deploy().await;
        let host = format!("{}.example", workload.namespace);
        let alias = json!({ "type": "ExternalName", "externalName": workload.client.host, "ports": [{ "name": "http", "port": 80 }] });
        let http = json!([{ "route": [{ "destination": { "host": "alias", "port": { "number": 80 } } }] }]);
        let route = json!({ "hosts": [host], "gateways": ["istio-ingress/gateway"], "http": http });
        apply(&[
            workload.object("v1", "Service", "alias", alias),
            workload.object("networking.istio.io/v1", "VirtualService", "public", route),
        ])
        .await;
        let client = gateway_client(&host).await;
        until("the route", 30, async || Session::try_open(&client, Kind::Header).await.ok()).await;
        pause(5.0).await;
        count_broken(&client, &Session::open_many(&client, Kind::MintedHeader, 60).await).await
    };
    let spec = Spec::new("alias");
    let (without, with) = tokio::join!(broken(spec.control()), broken(spec.clone()));
    assert!(without > 10 && with == 0, "{without} of 60 broke without drainkeeper, and {with} with it");
}
