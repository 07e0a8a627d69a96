//! What the tests on a cluster share. `tests/lab/setup` has installed drainkeeper and a proxy to call through.

pub mod doctor;
pub mod firewall;
pub mod timeline;
pub mod workload;

use std::process::Stdio;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::{Mutex, OnceCell};

use crate::support::client::Client;
use crate::support::{DRAINKEEPER, output, until};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/drainkeeper");

pub async fn try_run(program: &str, line: &str) -> Result<String, String> {
    output(Command::new(program).args(line.split_whitespace())).await
}

pub async fn kubectl(line: &str) -> String {
    try_run("kubectl", line).await.unwrap_or_else(|error| panic!("kubectl {line}: {error}"))
}

/// Runs kubectl with `input` on its standard input.
pub async fn feed(line: &str, input: &Value) -> Result<String, String> {
    let mut command = Command::new("kubectl");
    let mut child = command
        .args(line.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub async fn apply(objects: &[Value]) {
    feed(
        "apply --server-side --force-conflicts -f -",
        &serde_json::json!({ "apiVersion": "v1", "kind": "List", "items": objects }),
    )
    .await
    .unwrap();
}

/// Reads the API directly: starting kubectl for every poll would starve the cluster of CPU. Null if it is not there.
pub async fn get(path: &str) -> Value {
    let client = ::kube::Client::try_default().await.unwrap();
    match client.request(http::Request::get(path).body(Vec::new()).unwrap()).await {
        Err(::kube::Error::Api(status)) if status.code == 404 => Value::Null,
        other => other.unwrap(),
    }
}

pub async fn list(path: &str) -> Vec<Value> {
    get(path).await["items"].as_array().cloned().unwrap_or_default()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).into()
}

/// The command, with no `--server`: it has only the lab's kubeconfig, which has only a client certificate.
pub async fn drainkeeper(line: &str) -> String {
    try_run(DRAINKEEPER, line).await.unwrap_or_else(|error| panic!("drainkeeper {line}: {error}"))
}

pub async fn drainkeeper_json(line: &str) -> Value {
    serde_json::from_str(&drainkeeper(&format!("{line} -o json")).await).unwrap()
}

pub async fn meshed() -> bool {
    static MESHED: OnceCell<bool> = OnceCell::const_new();
    *MESHED.get_or_init(async || !get("/api/v1/namespaces/istio-system").await.is_null()).await
}

/// A client of `host` through the lab's proxy: the client pod's sidecar, or the plain Envoy.
pub async fn client_of(host: &str, port: u16) -> Client {
    let ip = text(&get("/api/v1/namespaces/default/pods/client").await["status"]["podIP"]);
    if meshed().await {
        Client::new(Some(format!("{ip}:7000")), format!("{host}:{port}"), host)
    } else {
        Client::new(None, format!("{ip}:{port}"), host)
    }
}

pub async fn gateway_client(host: &str) -> Client {
    let ip = text(&list("/api/v1/namespaces/istio-ingress/pods").await[0]["status"]["podIP"]);
    Client::new(None, format!("{ip}:80"), host)
}

/// The namespaces and names of the pods that the tests call through.
pub async fn proxies() -> Vec<(String, String)> {
    let gateways = list("/api/v1/namespaces/istio-ingress/pods").await;
    let gateways = gateways.iter().map(|pod| ("istio-ingress".into(), text(&pod["metadata"]["name"])));
    [("default".into(), "client".into())].into_iter().chain(gateways).collect()
}

/// A page of the admin interface of a pod's Istio proxy, or of the plain Envoy.
pub async fn proxy_admin(namespace: &str, pod: &str, page: &str) -> String {
    if meshed().await {
        return kubectl(&format!("exec -n {namespace} {pod} -c istio-proxy -- pilot-agent request GET {page}")).await;
    }
    client_of("client", 9901).await.get(&format!("/{page}")).await.body
}

pub async fn minicluster(line: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    try_run(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab/minicluster"), line).await.unwrap();
}

/// A node that only pods which ask for it run on, for a test that disturbs its node.
pub async fn own_node(name: &str) {
    if get(&format!("/api/v1/nodes/{name}")).await.is_null() {
        minicluster(&format!("add-node {name} --register-with-taints={name}=true:NoSchedule")).await;
    }
    kubectl(&format!("uncordon {name}")).await;
}

/// The note of the first Event with this reason on this object.
pub async fn event(namespace: &str, object: &str, reason: &str) -> String {
    let path =
        format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={object},reason={reason}");
    until(&format!("the Event {reason} on {object}"), 60, async || Some(text(&list(&path).await.first()?["message"])))
        .await
}

pub fn millis() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// drainkeeper's own pods of one component, but for those that are terminating.
pub async fn own_pods(component: &str) -> Vec<Value> {
    let mut pods =
        list(&format!("/api/v1/namespaces/drainkeeper/pods?labelSelector=app.kubernetes.io/component={component}"))
            .await;
    pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    pods
}

/// The metrics of each of those pods that is ready.
pub async fn metrics_pages(component: &str) -> Vec<String> {
    let mut pages = Vec::new();
    for pod in own_pods(component).await.iter().filter(|pod| timeline::is_ready(pod)) {
        let address = format!("{}:9090", text(&pod["status"]["podIP"]));
        pages.push(Client::new(None, address, "drainkeeper").get("/metrics").await.body);
    }
    pages
}

/// Changes the chart's values, and waits until only the new replicas run.
pub async fn upgrade(flags: &str) {
    helm_upgrade(flags).await.unwrap();
    old_pods_gone().await;
}

pub async fn helm_upgrade(flags: &str) -> Result<String, String> {
    try_run(
        "helm",
        &format!("upgrade drainkeeper {CHART} -n drainkeeper --reuse-values --force-conflicts --wait {flags}"),
    )
    .await
}

pub async fn old_pods_gone() {
    let all_stay = async || {
        let pods = list("/api/v1/namespaces/drainkeeper/pods").await;
        pods.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()).then_some(())
    };
    until("the old replicas to go", 60, all_stay).await;
}
