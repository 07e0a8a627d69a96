//! A Deployment of the test application with its Service, each in a namespace of its own.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{
    apply, client_of, drainkeeper_json, get, kubectl, list, meshed, metrics_pages, proxies, proxy_admin, text,
};
use crate::support::client::Client;
use crate::support::{envoy, pause, until};

#[derive(Clone)]
pub struct Spec {
    name: String,
    labelled: bool,
    replicas: usize,
    annotations: Value,
    hash: Value,
    pub template: Value,
    pub kind: &'static str,
}

impl Spec {
    /// One pod, labelled, with a DestinationRule that hashes `x-session-id`.
    pub fn new(name: &str) -> Self {
        let probe = json!({ "httpGet": { "path": "/ready", "port": "web" }, "periodSeconds": 1, "timeoutSeconds": 5 });
        let container = json!({
            "name": "app",
            "image": "test-app:1",
            "args": ["serve"],
            "ports": [{ "name": "web", "containerPort": 8080 }],
            "readinessProbe": probe,
            "volumeMounts": [{ "name": "journal", "mountPath": "/journal" }],
        });
        let template = json!({ "metadata": { "labels": { "app": "chat", "sidecar.istio.io/inject": "true" } }, "spec": { "containers": [container] } });
        let annotations = json!({ "drainkeeper.io/ended-by": "DELETE /close" });
        Self {
            name: name.into(),
            labelled: true,
            replicas: 1,
            annotations,
            hash: json!({ "httpHeaderName": "x-session-id" }),
            template,
            kind: "Deployment",
        }
    }

    /// The same, without drainkeeper.
    pub fn control(&self) -> Self {
        Self { labelled: false, ..self.named("control") }
    }

    pub fn named(&self, suffix: &str) -> Self {
        Self { name: format!("{}-{suffix}", self.name), ..self.clone() }
    }

    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    pub fn hash(self, hash: Value) -> Self {
        Self { hash, ..self }
    }

    pub fn set(mut self, setting: &str, value: &str) -> Self {
        self.annotations[format!("drainkeeper.io/{setting}")] = value.into();
        self
    }

    pub fn pod(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.template, &patch);
        self
    }

    pub fn app(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.template["spec"]["containers"][0], &patch);
        self
    }

    pub fn classic_sidecar(self) -> Self {
        self.pod(json!({ "metadata": { "annotations": { "sidecar.istio.io/nativeSidecar": "false" } } }))
    }

    /// In ambient mode, with no sidecar.
    pub fn ambient(self) -> Self {
        let labels = json!({ "sidecar.istio.io/inject": null, "istio.io/dataplane-mode": "ambient" });
        self.pod(json!({ "metadata": { "labels": labels } }))
    }

    /// On that node while it takes pods.
    pub fn on_node(self, node: &str) -> Self {
        let wish = json!({ "weight": 100, "preference": { "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] }] } });
        let affinity = json!({ "nodeAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [wish] } });
        self.pod(json!({ "spec": { "tolerations": [{ "key": node, "operator": "Exists" }], "affinity": affinity } }))
    }

    pub async fn deploy(self) -> Workload {
        let workload = self.create().await;
        workload.serving_pods(workload.spec.replicas).await;
        until("a route", 30, async || {
            workload
                .client
                .fresh()
                .send("GET", "/use", &[("cookie", "lb=x".into())])
                .await
                .ok()?
                .1
                .headers()
                .get("x-pod")
                .map(drop)
        })
        .await;
        workload
    }

    /// Does not wait for the pods.
    pub async fn create(mut self) -> Workload {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(0);
        // A plain Envoy has one listener for each TCP port, so no two Services may share one.
        let tcp_port = 20_000 + (std::process::id() % 100) as u16 * 100 + NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let namespace = format!("{}-{:04x}", self.name, rand::random::<u16>());
        let journal = TempDir::new().unwrap();
        std::fs::set_permissions(&journal, std::fs::Permissions::from_mode(0o777)).unwrap();
        self.template["spec"]["volumes"] = json!([{ "name": "journal", "hostPath": { "path": journal.path() } }]);

        let ports = json!([{ "name": "http", "port": 80, "targetPort": "web" }, { "name": "grpc", "port": 81, "targetPort": 8080 }, { "name": "tcp", "port": tcp_port, "targetPort": 9000 }]);
        let mut service =
            object("v1", "Service", &namespace, "chat", json!({ "selector": { "app": "chat" }, "ports": ports }));
        service["metadata"]["annotations"] = self.annotations.clone();
        service["metadata"]["labels"] =
            if self.labelled { json!({ "drainkeeper.io/long-drain": "true" }) } else { json!({}) };
        let policy = json!({ "host": "chat", "trafficPolicy": { "loadBalancer": { "consistentHash": self.hash } } });
        let mut objects = vec![
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace } }),
            object("networking.istio.io/v1beta1", "DestinationRule", &namespace, "chat", policy),
            service,
        ];
        let own_envoy = !self.labelled && !meshed().await;
        objects.extend(own_envoy.then(|| {
            object("v1", "Service", &namespace, "pods", json!({ "selector": { "app": "chat" }, "clusterIP": "None" }))
        }));
        apply(&objects).await;
        if self.labelled {
            // A pod gets the hook only from a replica whose watch has shown the Service.
            let sample = format!("sessions_by_service{{namespace=\"{namespace}\"");
            let all_know =
                async || metrics_pages("coordinator").await.iter().all(|it| it.contains(&sample)).then_some(());
            until("each replica to know the Service", 30, all_know).await;
        }

        let host = format!("chat.{namespace}.svc.cluster.local");
        let (envoy, clients) = if own_envoy {
            let ip = Ipv4Addr::new(127, 0, (tcp_port >> 8) as u8, tcp_port as u8);
            (
                Some(control_envoy(ip, &namespace, &self.hash).await),
                [80, 80, 9000].map(|port| Client::new(None, format!("{ip}:{port}"), &host)),
            )
        } else {
            (None, [client_of(&host, 80).await, client_of(&host, 81).await, client_of(&host, tcp_port).await])
        };
        let [client, grpc, tcp] = clients;
        let workload = Workload { namespace, client, grpc, tcp, journal, spec: self, envoy };
        workload.add_pods("chat", json!({})).await;
        workload
    }
}

/// Dropping it removes it from the cluster.
pub struct Workload {
    pub namespace: String,
    pub client: Client,
    pub grpc: Client,
    pub tcp: Client,
    journal: TempDir,
    spec: Spec,
    envoy: Option<Child>,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub ip: String,
    pub json: Value,
}

impl Pod {
    /// Only a pod without a sidecar answers here.
    pub fn direct(&self) -> Client {
        Client::new(None, format!("{}:8080", self.ip), "chat")
    }
}

impl Workload {
    /// Another Deployment behind the same Service, with more labels.
    pub async fn add_pods(&self, name: &str, labels: Value) {
        let mut template = self.spec.template.clone();
        json_patch::merge(&mut template["metadata"]["labels"], &labels);
        template["metadata"]["labels"]["set"] = name.into();
        let mut spec = json!({ "replicas": self.spec.replicas, "selector": { "matchLabels": { "set": name } }, "template": template });
        if self.spec.kind == "Deployment" {
            spec["strategy"] = json!({ "rollingUpdate": { "maxSurge": "100%", "maxUnavailable": 0 } });
        }
        apply(&[self.object("apps/v1", self.spec.kind, name, spec)]).await;
    }

    pub fn template(&self) -> &Value {
        &self.spec.template
    }

    pub fn object(&self, version: &str, kind: &str, name: &str, spec: Value) -> Value {
        object(version, kind, &self.namespace, name, spec)
    }

    pub async fn kubectl(&self, line: &str) -> String {
        kubectl(&format!("-n {} {line}", self.namespace)).await
    }

    /// Runs `line` for the Service, and for the one through which a control's Envoy finds the pods.
    pub async fn patch_services(&self, line: &str) {
        for service in ["chat"].into_iter().chain(self.envoy.is_some().then_some("pods")) {
            self.kubectl(&line.replace("SERVICE", service)).await;
        }
    }

    pub async fn get(&self, kind_and_name: &str) -> Value {
        get(&format!("/api/v1/namespaces/{}/{kind_and_name}", self.namespace)).await
    }

    /// Waits until exactly `count` pods are not terminating, and all of those are ready.
    pub async fn ready_pods(&self, count: usize) -> Vec<Pod> {
        let is_ready = |pod: &Value| {
            pod["status"]["conditions"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|c| c["type"] == "Ready" && c["status"] == "True")
        };
        let check = async || {
            let mut pods = list(&format!("/api/v1/namespaces/{}/pods", self.namespace)).await;
            pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
            pods.retain(|pod| pod["metadata"]["labels"]["gateway.istio.io/managed"].is_null());
            (pods.len() == count && pods.iter().all(is_ready)).then_some(pods)
        };
        let pods = until(&format!("{count} ready pods in {}", self.namespace), 180, check).await;
        pods.into_iter()
            .map(|json| Pod { name: text(&json["metadata"]["name"]), ip: text(&json["status"]["podIP"]), json })
            .collect()
    }

    pub async fn only_pod(&self) -> Pod {
        self.ready_pods(1).await.remove(0)
    }

    /// Waits until every proxy balances over exactly `pods`. On a starved machine istiod can take seconds.
    pub async fn balanced_over(&self, pods: &[Pod]) {
        if self.envoy.is_some() {
            // The control's Envoy asks DNS five times a second.
            return pause(2.0).await;
        }
        let wanted: BTreeSet<String> = pods.iter().map(|pod| format!("{}:8080", pod.ip)).collect();
        let cluster = format!(
            "outbound|80||{}::",
            if meshed().await { self.client.host.clone() } else { format!("{}/chat", self.namespace) }
        );
        for (namespace, proxy) in proxies().await {
            let check = async || {
                let clusters = proxy_admin(&namespace, &proxy, &format!("clusters?filter={}", self.namespace)).await;
                let healthy = clusters
                    .lines()
                    .filter_map(|line| line.strip_prefix(&cluster)?.strip_suffix("::health_flags::healthy"));
                let healthy = healthy.map(|address| address.trim_start_matches("envoy://connect_originate/"));
                (healthy.map(str::to_owned).collect::<BTreeSet<_>>() == wanted).then_some(())
            };
            until(&format!("{proxy} to balance over {wanted:?}"), 60, check).await;
        }
        // The admin interface hears before the workers do.
        pause(0.3).await;
    }

    /// Waits for `count` ready pods, and for the proxies to know.
    pub async fn serving_pods(&self, count: usize) -> Vec<Pod> {
        let pods = self.ready_pods(count).await;
        self.balanced_over(&pods).await;
        pods
    }

    pub async fn delete(&self, pod: &str) {
        self.kubectl(&format!("delete pod {pod} --wait=false")).await;
    }

    pub async fn exists(&self, pod: &str) -> bool {
        !self.get(&format!("pods/{pod}")).await.is_null()
    }

    pub async fn gone(&self, pod: &str, seconds: u64) {
        until(&format!("{pod} to go"), seconds, async || (!self.exists(pod).await).then_some(())).await;
    }

    /// When the application last noted `event`, in milliseconds.
    pub fn noted(&self, pod: &str, event: &str) -> Option<i64> {
        let journal = std::fs::read_to_string(self.journal.path().join(pod)).ok()?;
        journal.lines().rev().find_map(|line| line.strip_suffix(event)?.trim().parse().ok())
    }

    pub async fn wait_for(&self, pod: &str, event: &str) -> i64 {
        until(&format!("{pod} to note {event}"), 60, async || self.noted(pod, event)).await
    }

    /// The pod's entry in `status -o json`, or null.
    pub async fn drain_of(&self, pod: &str) -> Value {
        let status = drainkeeper_json(&format!("status -n {}", self.namespace)).await;
        status["drains"].as_array().unwrap().iter().rfind(|drain| drain["pod"] == pod).cloned().unwrap_or_default()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        let run = |program: &str, line: String| {
            std::process::Command::new(program).args(line.split(' ')).output().unwrap().stdout
        };
        if std::thread::panicking() {
            let status = run(crate::support::DRAINKEEPER, format!("status -n {}", self.namespace));
            let warnings = run(
                "kubectl",
                format!("get pods,events -n {} --field-selector metadata.namespace={0}", self.namespace),
            );
            let lines = String::from_utf8_lossy(&[status, warnings].concat()).into_owned();
            lines
                .lines()
                .filter(|line| !line.contains(" Normal ") || line.contains("Drain"))
                .for_each(|line| eprintln!("{}", line.split_whitespace().collect::<Vec<_>>().join(" ")));
        }
        // Without its Services, nothing holds a pod that still has sessions.
        run("kubectl", format!("delete services --all -n {} --wait=false", self.namespace));
        run("kubectl", format!("delete namespace {} --wait=false", self.namespace));
    }
}

fn object(version: &str, kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({ "apiVersion": version, "kind": kind, "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

/// A plain Envoy without drainkeeper: a ring hash over the pods that Kubernetes calls ready.
async fn control_envoy(ip: Ipv4Addr, namespace: &str, hash: &Value) -> Child {
    let policy = match hash.get("httpCookie") {
        Some(cookie) => json!({ "cookie": cookie }),
        None => json!({ "header": { "header_name": "x-session-id" } }),
    };
    let config = include_str!("control-envoy.yaml")
        .replace("$IP", &ip.to_string())
        .replace("$HASH", &policy.to_string())
        .replace("$NAMESPACE", namespace);
    let mut command = Command::new(envoy().await);
    command.args(["--disable-hot-restart", "--concurrency", "1", "-l", "critical", "--config-yaml", &config]);
    command.stdin(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}
