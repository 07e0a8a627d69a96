//! Ambient mode, on the real ztunnel. These tests need the cluster of `tests/lab/setup ambient`.

mod alone;
mod callers;
mod canary;
mod migration;
mod modules;
mod waypoint;
mod ztunnel;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::kube::workload::{Pod, Workload};
use crate::kube::{apply, gateway_client, get, list, text, try_run};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all};
use crate::support::{pause, until};

/// A client that is in ambient mode itself. It calls through ztunnel, and through the Service's waypoint if there is one.
async fn ambient_client(host: &str) -> Client {
    ambient_client_on(host, 80).await
}

async fn ambient_client_on(host: &str, port: u16) -> Client {
    let ip = text(&get("/api/v1/namespaces/default/pods/ambient-client").await["status"]["podIP"]);
    Client::new(Some(format!("{ip}:7000")), format!("{host}:{port}"), host)
}

/// Opens `count` connections, and counts them by the pod that answered. Those that failed are under the empty name.
async fn connections(client: &Client, count: usize) -> BTreeMap<String, usize> {
    let mut by_pod = BTreeMap::new();
    for _ in 0..count {
        *by_pod.entry(client.fresh().get("/").await.pod).or_default() += 1;
    }
    by_pod
}

/// Opens `count` sessions through each client, uses each through all of them while `change` runs, and then ends them.
/// Returns how many broke, and prints that under `case`.
async fn broken_by(case: &str, clients: &[Client], count: usize, change: impl Future<Output = ()>) -> usize {
    broken_of_kind(Kind::MintedHeader, case, clients, count, change).await
}

async fn broken_of_kind(
    kind: Kind,
    case: &str,
    clients: &[Client],
    count: usize,
    change: impl Future<Output = ()>,
) -> usize {
    let mut sessions = Vec::new();
    for client in clients {
        sessions.extend(Session::open_many(client, kind, count).await);
    }
    let traffic: Vec<Traffic> = clients.iter().map(|client| Traffic::start(client, &sessions)).collect();
    change.await;
    futures::future::join_all(traffic.iter().map(Traffic::round)).await;
    let broken: BTreeMap<usize, String> = traffic.iter().flat_map(Traffic::broken).collect();
    let (requests, first) = (traffic.iter().map(Traffic::requests).sum::<usize>(), broken.values().min());
    println!("{case}: {} of {} sessions broken in {requests} requests; first: {first:?}", broken.len(), sessions.len());
    drop(traffic);
    if broken.is_empty() {
        // An older connection to a waypoint still has the routes of its time.
        close_all(&clients[0].fresh(), &sessions).await;
    }
    broken.len()
}

impl Workload {
    /// Replaces the `count` pods of the Deployment `chat`, and waits until the proxies know.
    async fn roll_out(&self, count: usize) {
        self.kubectl("rollout restart deployment/chat").await;
        self.kubectl("rollout status deployment/chat").await;
        self.ready_pods(count).await;
        pause(3.0).await;
    }

    /// No pod is replaced until `allow_pods`. A replacement that is ready at once would hide the time with no ready pod.
    async fn forbid_pods(&self) {
        self.kubectl("create quota full --hard pods=1").await;
    }

    /// The restart spares the wait for the ReplicaSet's back-off.
    async fn allow_pods(&self, deployment: &str) {
        self.kubectl("delete quota full").await;
        self.kubectl(&format!("rollout restart deployment/{deployment}")).await;
    }

    async fn all_gone(&self, pods: &[Pod]) {
        for pod in pods {
            self.gone(&pod.name, 60).await;
        }
    }

    async fn ambient_client(&self) -> Client {
        ambient_client(&self.client.host).await
    }

    /// Routes a host of the ingress gateway to the Service.
    async fn gateway_client(&self) -> Client {
        let host = format!("{}.example", self.namespace);
        let route = json!([{ "route": [{ "destination": { "host": "chat", "port": { "number": 80 } } }] }]);
        let spec = json!({ "hosts": [host], "gateways": ["istio-ingress/gateway"], "http": route });
        apply(&[self.object("networking.istio.io/v1", "VirtualService", "ingress", spec)]).await;
        let client = gateway_client(&host).await;
        until("the gateway's route", 30, async || (client.get("/").await.status == 200).then_some(())).await;
        pause(1.0).await;
        client
    }

    /// Gives the namespace a waypoint, and returns a client that calls through it.
    async fn add_waypoint(&self) -> Client {
        let minimesh = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/minimesh");
        try_run(minimesh, &format!("waypoint {}", self.namespace)).await.unwrap();
        self.kubectl(&format!("label namespace {} istio.io/use-waypoint=waypoint", self.namespace)).await;
        let client = self.ambient_client().await;
        let has_passed_it = async || {
            let reply = client.fresh().get("/").await;
            (reply.status == 200 && reply.header("server") == Some("istio-envoy")).then_some(())
        };
        until("the waypoint to serve", 60, has_passed_it).await;
        pause(2.0).await;
        client
    }

    async fn entries(&self) -> Vec<Value> {
        list(&format!("/apis/networking.istio.io/v1/namespaces/{}/workloadentries", self.namespace)).await
    }

    async fn wait_for_entries(&self, count: usize) {
        until(&format!("{count} entries"), 30, async || (self.entries().await.len() == count).then_some(())).await;
    }
}
