//! Pins at a waypoint.

use serde_json::{Value, json};

use super::{ambient_client_on, broken_by, broken_of_kind, connections};
use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, feed, metrics_pages};
use crate::support::pause;
use crate::support::sessions::{Kind, Session};
use crate::support::streams::{Stream, StreamKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Routing {
    None,
    HttpRoute,
    VirtualService,
}

impl Workload {
    /// Splits the requests over these Services. Each route adds the header `x-route` to its responses.
    pub(super) async fn http_route(&self, weights: &[(&str, u32)]) {
        let backend = |(name, weight): &(&str, u32)| json!({ "name": name, "port": 80, "weight": weight });
        let header = json!({ "set": [{ "name": "x-route", "value": "yes" }] });
        let filter = json!({ "type": "ResponseHeaderModifier", "responseHeaderModifier": header });
        let rule = json!({ "backendRefs": Vec::from_iter(weights.iter().map(backend)), "filters": [filter] });
        let spec = json!({ "parentRefs": [{ "group": "", "kind": "Service", "name": "chat" }], "rules": [rule] });
        apply(&[self.object("gateway.networking.k8s.io/v1", "HTTPRoute", "chat", spec)]).await;
        pause(2.0).await;
    }

    /// Splits the requests over these subsets. The empty name is the whole Service.
    pub(super) async fn virtual_service(&self, weights: &[(&str, u32)], response_headers: Value) {
        let to = |(subset, weight): &(&str, u32)| json!({ "destination": { "host": "chat", "subset": subset }, "weight": weight });
        let headers = json!({ "response": { "set": response_headers } });
        let spec = json!({ "hosts": ["chat"], "http": [{ "route": Vec::from_iter(weights.iter().map(to)), "headers": headers }] });
        apply(&[self.object("networking.istio.io/v1", "VirtualService", "chat", spec)]).await;
        pause(2.0).await;
    }

    /// Another Service, like `chat` but for the pods of one Deployment.
    pub(super) async fn add_service(&self, name: &str, selector: Value) {
        let chat = self.get("services/chat").await;
        let spec = json!({ "selector": selector, "ports": [chat["spec"]["ports"][0]] });
        let mut service = self.object("v1", "Service", name, spec);
        let label = "drainkeeper.io/long-drain";
        service["metadata"]["annotations"] = chat["metadata"]["annotations"].clone();
        service["metadata"]["labels"][label] = chat["metadata"]["labels"][label].as_str().unwrap_or("false").into();
        apply(&[service]).await;
    }

    pub(super) async fn evict(&self, pod: &str) {
        let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } });
        let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", self.namespace);
        feed(&format!("create --raw {path} -f -"), &eviction).await.unwrap();
    }
}

pub(super) fn marked() -> Value {
    json!({ "x-route": "yes" })
}

async fn rollout_and_eviction(routing: Routing) {
    let spec = Spec::new("waypoint").ambient().replicas(3);
    for (spec, is_control) in [(spec.control(), true), (spec, false)] {
        let workload = spec.deploy().await;
        let clients = [workload.add_waypoint().await];
        match routing {
            Routing::None => {}
            Routing::HttpRoute => workload.http_route(&[("chat", 1)]).await,
            Routing::VirtualService => workload.virtual_service(&[("", 100)], marked()).await,
        }
        let old = workload.ready_pods(3).await;
        let change = async {
            let session = Session::open(&clients[0], Kind::MintedHeader).await;
            workload.roll_out(3).await;
            let reply = session.call(&clients[0], "DELETE", "close").await;
            assert_eq!(reply.header("x-route").is_some(), routing != Routing::None);
            // Now most of the Service's pods are draining.
            workload.kubectl("scale deployment chat --replicas 1").await;
            let only = workload.serving_pods(1).await.remove(0).name;
            assert_eq!(Vec::from_iter(connections(&clients[0], 30).await), [(only, 30)]);
        };
        let case = format!("{}, {routing:?}", workload.namespace);
        assert_eq!(broken_by(&format!("{case}, a rollout"), &clients, 60, change).await > 0, is_control);
        workload.all_gone(&old).await;

        let only = workload.only_pod().await;
        workload.wait_for_entries(usize::from(!is_control)).await;
        let eviction = async {
            workload.forbid_pods().await;
            workload.evict(&only.name).await;
            pause(4.0).await;
            workload.allow_pods("chat").await;
            workload.serving_pods(1).await;
            pause(2.0).await;
        };
        assert_eq!(broken_by(&format!("{case}, the only pod"), &clients, 20, eviction).await > 0, is_control);
        workload.all_gone(&[only]).await;
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_a_rollout_and_an_eviction_with_no_route() {
    rollout_and_eviction(Routing::None).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_a_rollout_and_an_eviction_with_an_http_route() {
    rollout_and_eviction(Routing::HttpRoute).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_a_rollout_and_an_eviction_with_a_virtual_service() {
    rollout_and_eviction(Routing::VirtualService).await;
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_outlast_the_eviction_of_the_one_pod_of_a_switched_service() {
    let version = "rollouts-pod-template-hash";
    let mut spec = Spec::new("switched").ambient();
    spec.template["metadata"]["labels"][version] = "a".into();
    for (spec, is_control) in [(spec.control(), true), (spec, false)] {
        let workload = spec.deploy().await;
        let switch = json!({ "spec": { "selector": { version: "a" } } });
        workload.kubectl(&format!("patch service chat -p {switch}")).await;
        let clients = [workload.add_waypoint().await];
        let only = workload.only_pod().await;
        let eviction = async {
            workload.forbid_pods().await;
            workload.evict(&only.name).await;
            pause(4.0).await;
        };
        assert_eq!(broken_by(&workload.namespace, &clients, 60, eviction).await > 0, is_control);
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn sessions_of_a_hash_cookie_outlast_the_last_ready_pod_beside_an_older_drain() {
    let spec =
        Spec::new("cookie").ambient().replicas(2).hash(json!({ "httpCookie": { "name": "lb", "ttl": "3600s" } }));
    for (spec, is_control) in [(spec.control(), true), (spec, false)] {
        let workload = spec.deploy().await;
        let clients = [workload.add_waypoint().await];
        if is_control {
            // Without a route, Istio 1.30 would not even keep a session until the first deletion.
            workload.virtual_service(&[("", 100)], marked()).await;
        }
        let deletions = async {
            workload.forbid_pods().await;
            for pod in workload.ready_pods(2).await {
                workload.delete(&pod.name).await;
                pause(4.0).await;
            }
        };
        let broken = broken_of_kind(Kind::EnvoyCookie, &workload.namespace, &clients, 30, deletions).await;
        assert_eq!(broken > 0, is_control);
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_session_is_one_through_every_proxy_and_policies_apply_to_it() {
    let spec = Spec::new("every-proxy").ambient().replicas(2);
    let callers = async |it: &Workload| [it.add_waypoint().await, it.gateway_client().await, it.client.clone()];
    let control = spec.control().deploy().await;
    assert!(broken_by("every proxy, control", &callers(&control).await, 15, control.roll_out(2)).await > 0);
    drop(control);
    let workload = spec.deploy().await;
    let clients = callers(&workload).await;
    assert_eq!(broken_by("a waypoint, a gateway and a sidecar", &clients, 15, workload.roll_out(2)).await, 0);

    let deny = json!({
        "targetRefs": [{ "group": "", "kind": "Service", "name": "chat" }],
        "action": "DENY",
        "rules": [{ "to": [{ "operation": { "paths": ["/headers"] } }] }],
    });
    apply(&[workload.object("security.istio.io/v1", "AuthorizationPolicy", "deny", deny)]).await;
    let by_header = json!({ "uri": { "exact": "/teapot" }, "headers": { "x-session-id": { "regex": ".+" } } });
    let rules = json!([
        { "match": [by_header], "directResponse": { "status": 418 } },
        { "route": [{ "destination": { "host": "chat" } }] },
    ]);
    let spec = json!({ "hosts": ["chat"], "http": rules });
    apply(&[workload.object("networking.istio.io/v1", "VirtualService", "chat", spec)]).await;
    workload.kubectl("label service chat istio.io/ingress-use-waypoint=true").await;
    pause(4.0).await;
    let session = Session::open(&clients[1], Kind::MintedHeader).await;
    assert_eq!(broken_by("the gateway through the waypoint", &clients, 15, workload.roll_out(2)).await, 0);
    for client in &clients[..2] {
        assert_eq!((session.works(client).await, session.call(client, "GET", "headers").await.status), (true, 403));
        assert_eq!(session.call(client, "GET", "teapot").await.status, 418);
    }
    let ours = format!("namespace=\"{}\"", workload.namespace);
    let pages = metrics_pages("coordinator").await.concat();
    let astray: Vec<&str> = pages.lines().filter(|it| it.contains("landed_elsewhere") && it.contains(&ours)).collect();
    assert!(!astray.is_empty() && astray.iter().all(|line| line.ends_with(" 0")), "{astray:?}");
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_silent_stream_through_a_waypoint_holds_its_pod() {
    let spec = Spec::new("silent").ambient();
    let is_held = async |spec: Spec| {
        let workload = spec.deploy().await;
        let (client, pod) = (workload.add_waypoint().await, workload.only_pod().await);
        let stream = client.send("GET", "/quiet", &[]).await.unwrap();
        workload.delete(&pod.name).await;
        pause(15.0).await;
        let is_held = workload.noted(&pod.name, "sigterm").is_none();
        drop(stream);
        workload.gone(&pod.name, 45).await;
        is_held
    };
    assert_eq!(tokio::join!(is_held(spec.control()), is_held(spec)), (false, true));
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn each_kind_of_stream_through_a_waypoint_outlasts_its_pods_deletion() {
    let spec = Spec::new("kinds").ambient();
    let survivors = async |spec: Spec| {
        let workload = spec.deploy().await;
        let (http, pod) = (workload.add_waypoint().await, workload.only_pod().await);
        let grpc = ambient_client_on(&http.host, 81).await;
        let mut streams = Vec::new();
        for (client, kind) in [(&http, StreamKind::WebSocket), (&http, StreamKind::Sse), (&grpc, StreamKind::Grpc)] {
            streams.push(Stream::open(client, kind).await);
        }
        workload.delete(&pod.name).await;
        pause(12.0).await;
        let works = futures::future::join_all(streams.iter().map(Stream::works)).await;
        drop(streams);
        workload.gone(&pod.name, 45).await;
        works
    };
    assert_eq!(tokio::join!(survivors(spec.control()), survivors(spec)), (vec![false; 3], vec![true; 3]));
}
