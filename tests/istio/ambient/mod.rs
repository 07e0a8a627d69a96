//! Ambient mode, on the real ztunnel. These tests need the cluster of `tests/lab/setup ambient`.

mod alone;
mod ztunnel;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::kube::workload::Workload;
use crate::kube::{get, list, text, try_run};
use crate::support::client::Client;
use crate::support::{pause, until};

/// A client that is in ambient mode itself. It calls through ztunnel, and through the Service's waypoint if there is one.
async fn ambient_client(host: &str) -> Client {
    let ip = text(&get("/api/v1/namespaces/default/pods/ambient-client").await["status"]["podIP"]);
    Client::new(Some(format!("{ip}:7000")), format!("{host}:80"), host)
}

/// Opens `count` connections, and counts them by the pod that answered. Those that failed are under the empty name.
async fn connections(client: &Client, count: usize) -> BTreeMap<String, usize> {
    let mut by_pod = BTreeMap::new();
    for _ in 0..count {
        *by_pod.entry(client.fresh().get("/").await.pod).or_default() += 1;
    }
    by_pod
}

impl Workload {
    async fn ambient_client(&self) -> Client {
        ambient_client(&self.client.host).await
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
