//! Each part of drainkeeper dies in turn, under traffic and in mid-drain.

use serde_json::Value;

use super::listeners::listener_changes;
use crate::kube::workload::{Spec, Workload};
use crate::kube::{drainkeeper, event, get, kubectl, minicluster, own_pods, text, upgrade};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all};
use crate::support::streams::{Stream, StreamKind};
use crate::support::{pause, until};

/// Sessions whose ids the application minted, so that no hash finds them, and a stream, on a pod that is terminating.
pub struct Scene {
    pub workload: Workload,
    pub pod: String,
    pub sessions: Vec<Session>,
    traffic: Traffic,
    stream: Stream,
}

impl Scene {
    pub async fn start(name: &str) -> Self {
        // So short that every request asks, and that the doubt after a fault is soon over.
        let workload = Spec::new(name).set("idle-timeout", "15s").deploy().await;
        let sessions = Session::open_many(&workload.client, Kind::MintedHeader, 40).await;
        let (traffic, stream) =
            (Traffic::start(&workload.client, &sessions), Stream::open(&workload.client, StreamKind::WebSocket).await);
        let pod = sessions[0].pod.clone();
        workload.delete(&pod).await;
        workload.serving_pods(1).await;
        Self { workload, pod, sessions, traffic, stream }
    }

    pub async fn check(&self, fault: &str) {
        self.traffic.round().await;
        self.traffic.assert_unbroken();
        assert!(self.stream.works().await, "{fault} cut the stream");
        assert_eq!(self.workload.noted(&self.pod, "sigterm"), None, "{fault} released the pod");
        let drain = self.workload.drain_of(&self.pod).await;
        assert!(drain["phase"] == "DRAINING" && drain["sessions"] == self.sessions.len(), "{fault}: {drain}");
        println!("{fault}: 0 of {} sessions broken, {} requests so far", self.sessions.len(), self.traffic.requests());
    }

    pub async fn finish(self) {
        drop((self.traffic, self.stream));
        close_all(&self.workload.client, &self.sessions).await;
        self.workload.gone(&self.pod, 60).await;
        assert!(event(&self.workload.namespace, &self.pod, "DrainReleased").await.contains("its sessions ended"));
    }
}

/// SIGKILL. Returns once the kubelet has started the container again.
pub async fn kill(pod: &Value) {
    let status = &pod["status"]["containerStatuses"][0];
    let (node, id) = (text(&pod["spec"]["nodeName"]), text(&status["containerID"]).replace("containerd://", ""));
    minicluster(&format!("exec --node {node} ctr -n k8s.io tasks kill -s SIGKILL {id}")).await;
    let path = format!("/api/v1/namespaces/drainkeeper/pods/{}", text(&pod["metadata"]["name"]));
    let restarted = async || {
        let now = &get(&path).await["status"]["containerStatuses"][0];
        (now["restartCount"] != status["restartCount"] && now["ready"] == true).then_some(())
    };
    until("the restart", 90, restarted).await;
}

/// Waits until both replicas have the store, hear each other, and are being asked by the proxy.
async fn whole() {
    let is_whole = async || {
        let replicas = own_pods("coordinator").await;
        for pod in &replicas {
            let metrics = Client::new(None, format!("{}:9090", pod["status"]["podIP"].as_str()?), "drainkeeper")
                .get("/metrics")
                .await
                .body;
            let has = |line: &str| metrics.lines().any(|sample| sample == format!("drainkeeper_{line}"));
            (has("replicas 2") && has("store_failed 0") && !has("requests_total{route=\"pinned\"} 0")).then_some(())?;
        }
        (replicas.len() == 2).then_some(())
    };
    until("both replicas to serve", 90, is_whole).await;
    pause(0.5).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_hook_holds_an_idle_pod_while_the_store_is_away() {
    let workload = Spec::new("storeless").set("idle-timeout", "3s").deploy().await;
    let pod = workload.only_pod().await.name;
    kubectl("-n drainkeeper scale deployment drainkeeper-valkey --replicas 0").await;
    let is_away = async || drainkeeper("status").await.contains("store_away").then_some(());
    until("the store to be missed", 30, is_away).await;
    workload.delete(&pod).await;
    // A hook that got no answer would let go after `idle-timeout`.
    pause(15.0).await;
    let sigterm = workload.noted(&pod, "sigterm");
    kubectl("-n drainkeeper scale deployment drainkeeper-valkey --replicas 1").await;
    assert_eq!(sigterm, None);
    workload.gone(&pod, 90).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn any_one_part_can_die_and_no_session_breaks() {
    let (scene, changes) = (Scene::start("faults").await, listener_changes("default", "client").await);
    for pod in own_pods("coordinator").await {
        whole().await;
        kill(&pod).await;
        scene.check("SIGKILL of a replica").await;
    }

    whole().await;
    kill(&own_pods("valkey").await[0]).await;
    whole().await;
    scene.check("Valkey killed, and back empty").await;

    upgrade(&format!("--set-string podAnnotations.round={}", rand::random::<u32>())).await;
    scene.check("helm upgrade").await;
    assert_eq!(listener_changes("default", "client").await, changes);

    for node in ["node1", "node2"] {
        whole().await;
        // Only ours: the tests' own client is on one of these nodes, and the draining pod would block the command.
        kubectl(&format!("drain {node} --pod-selector app.kubernetes.io/name=drainkeeper --timeout=120s")).await;
        whole().await;
        kubectl(&format!("uncordon {node}")).await;
        scene.check(&format!("kubectl drain {node}")).await;
    }
    scene.finish().await;
}
