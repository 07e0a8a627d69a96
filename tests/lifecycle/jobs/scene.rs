//! A namespace of one test's own, and the pods that the tests of `jobs` and `startup` put in it.

use std::net::SocketAddr;

use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::task::AbortOnDropHandle;

use crate::app::App;
use crate::kube::{apply, feed, get, kubectl, list, meshed, text, try_run};
use crate::support::until;

/// Long enough for a machine that is starved of CPU.
pub const PATIENCE: u64 = 150;

/// Dropping it removes the namespace.
pub struct Scene {
    pub namespace: String,
}

impl Scene {
    pub async fn new(name: &str, labels: Value) -> Self {
        let namespace = format!("{name}-{:04x}", rand::random::<u16>());
        let metadata = json!({ "name": namespace, "labels": labels });
        apply(&[json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata })]).await;
        let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
        until("the service account", PATIENCE, async || get(&account).await.get("metadata").map(drop)).await;
        Self { namespace }
    }

    pub async fn create(&self, objects: &[Value]) {
        let all = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
        feed(&format!("create -n {} -f -", self.namespace), &all).await.unwrap();
    }

    pub async fn kubectl(&self, line: &str) -> String {
        kubectl(&format!("-n {} {line}", self.namespace)).await
    }

    /// The first pod made from the template `run`, or null.
    pub async fn pod(&self, run: &str) -> Value {
        self.list("api/v1", "pods", run).await.first().cloned().unwrap_or_default()
    }

    pub async fn list(&self, group: &str, kind: &str, run: &str) -> Vec<Value> {
        list(&format!("/{group}/namespaces/{}/{kind}?labelSelector=run={run}", self.namespace)).await
    }

    pub async fn pod_when(&self, run: &str, what: &str, is: impl Fn(&Value) -> bool) -> Value {
        until(&format!("{run} {what}"), PATIENCE, async || Some(self.pod(run).await).filter(&is)).await
    }

    /// Waits for `words` in a container's log, and returns the rest of their line.
    pub async fn logged(&self, pod: &Value, container: &str, words: &str) -> String {
        let line = format!("logs -n {} {} -c {container}", self.namespace, text(&pod["metadata"]["name"]));
        let find = async || {
            Some(try_run("kubectl", &line).await.ok()?.split_once(words)?.1.lines().next().unwrap_or("").trim().into())
        };
        until(&format!("{words:?} in `{line}`"), PATIENCE, find).await
    }

    pub async fn events(&self, object: &Value) -> Vec<Value> {
        let uid = text(&object["metadata"]["uid"]);
        list(&format!("/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={uid}", self.namespace)).await
    }

    /// Waits for an Event of this reason that has `words` in it.
    pub async fn event(&self, object: &Value, reason: &str, words: &str) -> Value {
        let fits = |event: &Value| event["reason"] == reason && text(&event["message"]).contains(words);
        let what = format!("the Event {reason} with {words:?}");
        until(&what, PATIENCE, async || self.events(object).await.into_iter().find(fits)).await
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let kubectl = |line: &str| {
            std::process::Command::new("kubectl").args(["-n", &self.namespace]).args(line.split(' ')).output().unwrap()
        };
        if std::thread::panicking() {
            let seen = [kubectl("get pods -o wide").stdout, kubectl("events --types=Warning").stdout].concat();
            eprintln!("{}", String::from_utf8_lossy(&seen));
        }
        kubectl(&format!("delete namespace {} --wait=false", self.namespace));
    }
}

/// A pod's metadata and spec. Its label `run` and its object's name are `run`.
#[derive(Clone)]
pub struct Template(Value);

impl Template {
    pub fn new(run: &str, restart_policy: &str, containers: Value) -> Self {
        let volumes = json!([{ "name": "scratch", "emptyDir": {} }]);
        let spec = json!({ "restartPolicy": restart_policy, "containers": containers, "volumes": volumes });
        Self(json!({ "metadata": { "labels": { "run": run } }, "spec": spec }))
    }

    pub fn with(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.0, &patch);
        self
    }

    pub fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({ "metadata": { "labels": { key: value } } }))
    }

    pub fn annotate(self, key: &str, value: &str) -> Self {
        self.with(json!({ "metadata": { "annotations": { key: value } } }))
    }

    /// No test is patient enough for this grace period, so a pod that ends did not wait it out.
    pub fn endless_grace(self) -> Self {
        self.with(json!({ "spec": { "terminationGracePeriodSeconds": PATIENCE * 10 } }))
    }

    /// Istio's classic proxy, or without Istio a stand-in of its name, with its quit endpoint and its probes.
    pub async fn classic_proxy(self) -> Self {
        if meshed().await { self.injected(false) } else { self.stand_in_proxy(15020) }
    }

    pub fn injected(self, native: bool) -> Self {
        self.label("sidecar.istio.io/inject", "true").annotate("sidecar.istio.io/nativeSidecar", &native.to_string())
    }

    pub fn stand_in_proxy(mut self, probed_port: u16) -> Self {
        let probe = json!({ "httpGet": { "port": probed_port }, "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 600 });
        let proxy = container(
            "istio-proxy",
            "sidecar 15020 /quitquitquit",
            json!({ "startupProbe": probe, "readinessProbe": probe }),
        );
        self.0["spec"]["containers"].as_array_mut().unwrap().push(proxy);
        self
    }

    /// A proxy with no preStop of its own gets Istio's, which fails in a stand-in for want of `pilot-agent`.
    pub fn stand_in_pre_stop(mut self) -> Self {
        let containers = self.0["spec"]["containers"].as_array_mut().unwrap();
        for proxy in containers.iter_mut().filter(|container| container["name"] == "istio-proxy") {
            proxy["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 1 } } });
        }
        self
    }

    pub fn pod(self) -> Value {
        let mut pod = self.object("v1", "Pod", self.0["spec"].clone());
        json_patch::merge(&mut pod["metadata"], &self.0["metadata"]);
        pod
    }

    pub fn job(self) -> Value {
        let retries = if self.0["spec"]["restartPolicy"] == "Never" { 0 } else { 6 };
        self.object("batch/v1", "Job", json!({ "backoffLimit": retries, "template": self.0 }))
    }

    pub fn deployment(self) -> Value {
        let selector = json!({ "matchLabels": { "run": self.0["metadata"]["labels"]["run"] } });
        self.object("apps/v1", "Deployment", json!({ "selector": selector, "template": self.0 }))
    }

    fn object(&self, version: &str, kind: &str, spec: Value) -> Value {
        let run = &self.0["metadata"]["labels"]["run"];
        json!({ "apiVersion": version, "kind": kind, "metadata": { "name": run, "labels": { "run": run } }, "spec": spec })
    }
}

/// The test application, whose image has no shell.
pub fn container(name: &str, line: &str, more: Value) -> Value {
    let (args, mounts) = (line.split(' ').collect::<Vec<_>>(), json!([{ "name": "scratch", "mountPath": "/scratch" }]));
    let mut container = json!({ "name": name, "image": "test-app:1", "args": args, "volumeMounts": mounts });
    json_patch::merge(&mut container, &more);
    container
}

/// Of a container or an init container; null before there is one.
pub fn status<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let lists = ["containerStatuses", "initContainerStatuses"].map(|field| pod["status"][field].as_array());
    lists.into_iter().flatten().flatten().find(|status| status["name"] == container).unwrap_or(&Value::Null)
}

pub fn is_in(pod: &Value, container: &str, state: &str) -> bool {
    status(pod, container)["state"][state].is_object()
}

pub fn has_condition(object: &Value, kind: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// A port of the test's own that pods can reach, and that refuses connections until it listens.
pub async fn own_port() -> (SocketAddr, TcpSocket) {
    // The tests run in the API server's network.
    let slice = get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::new(text(&slice["endpoints"][0]["addresses"][0]).parse().unwrap(), 0)).unwrap();
    (socket.local_addr().unwrap(), socket)
}

pub fn serve(listener: TcpListener) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(App::new("test").serve(listener)))
}
