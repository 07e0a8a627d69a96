//! Releases by the real tools, under traffic with minted ids, through a sidecar and a gateway.
//!
//! Each test takes the same steps with drainkeeper and without it. A version has one pod, so every session that the
//! control breaks is broken by the release.

mod argo;
mod flagger;
mod gateway_api;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::process::{Child, Command};
use tokio_util::task::AbortOnDropHandle;

use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, gateway_client, kubectl, list, proxies, proxy_admin, text};
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, Traffic, close_all};
use crate::support::{pause, until};

const GATEWAYS: [&str; 2] = ["mesh", "istio-ingress/gateway"];

/// A workload, and the users of it.
struct Release {
    workload: Workload,
    is_control: bool,
    clients: [Client; 2],
    sessions: Vec<Session>,
    traffic: Vec<Traffic>,
    /// The first failure of each broken session, by its place in `sessions`.
    broken: BTreeMap<usize, String>,
    /// What went wrong for users who come, make two requests and leave, all the time.
    visitors_failures: Arc<Mutex<Vec<String>>>,
    visitors: Vec<AbortOnDropHandle<()>>,
}

/// Takes the steps with drainkeeper and without it, side by side.
async fn compare(spec: Spec, steps: impl AsyncFn(&mut Release)) {
    let run = async |spec: Spec, is_control: bool| {
        let workload = spec.set("session", "header:x-session-id").create().await;
        let clients = [workload.client.clone(), gateway_client(&workload.client.host).await];
        let (sessions, traffic, broken, visitors_failures, visitors) = Default::default();
        let mut release =
            Release { workload, is_control, clients, sessions, traffic, broken, visitors_failures, visitors };
        steps(&mut release).await;
        release.stop_traffic().await;
        release
    };
    let (control, release) = tokio::join!(run(spec.control(), true), run(spec.clone(), false));
    let [without, with] = [&control, &release].map(|it| format!("{} of {}", it.broken.len(), it.sessions.len()));
    println!("{}: {without} sessions broken without drainkeeper, and {with} with it", release.workload.namespace);
    assert!(!control.broken.is_empty());
    assert!(release.broken.is_empty(), "{:#?}", release.broken.values().take(5).collect::<Vec<_>>());
    assert_eq!(*release.visitors_failures.lock(), [""; 0]);

    close_all(&release.clients[0], &release.sessions).await;
    let has_none_left = async || {
        let pods = release.list("api/v1", "pods").await;
        pods.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null()).then_some(())
    };
    until("the old pods to go", 60, has_none_left).await;
}

impl Release {
    async fn list(&self, api: &str, kind: &str) -> Vec<Value> {
        list(&format!("/{api}/namespaces/{}/{kind}", self.workload.namespace)).await
    }

    /// Another Service like `chat`.
    async fn add_service(&self, name: &str, selector: Value) {
        let chat = self.workload.get("services/chat").await;
        let mut service = self.workload.object(
            "v1",
            "Service",
            name,
            json!({ "selector": selector, "ports": chat["spec"]["ports"] }),
        );
        service["metadata"]["annotations"] = chat["metadata"]["annotations"].clone();
        service["metadata"]["labels"] = self.labels();
        apply(&[service]).await;
    }

    fn labels(&self) -> Value {
        if self.is_control { json!({}) } else { json!({ "drainkeeper.io/long-drain": "true" }) }
    }

    /// Opens `count` more sessions once the proxies have caught up, and keeps using all of them. Returns their pods.
    async fn open(&mut self, count: usize) -> Vec<String> {
        self.wait_for_healthy_clusters().await;
        let mut pods = Vec::new();
        for client in self.clients.iter().cycle().take(count) {
            match Session::try_open(client, Kind::MintedHeader).await {
                Ok(session) => {
                    pods.push(session.pod.clone());
                    self.sessions.push(session);
                }
                Err(reply) => assert!(self.is_control, "{reply:?}"),
            }
        }
        let traffic = self.clients.iter().map(|client| Traffic::start(client, &self.sessions)).collect();
        for earlier in std::mem::replace(&mut self.traffic, traffic) {
            self.broken.extend(earlier.broken());
        }
        if self.visitors.is_empty() && !self.is_control {
            self.visitors = self.clients.iter().map(|client| self.visit(client.fresh())).collect();
        }
        pods
    }

    /// Opens sessions, and checks that about `percent` of them go to another pod than `old`.
    async fn open_expecting(&mut self, old: &str, percent: usize) {
        // istiod sends a route's weights apart from the endpoints.
        pause(4.0).await;
        let on_new = self.open(60).await.iter().filter(|pod| *pod != old).count();
        let slack = if percent.is_multiple_of(100) { 0 } else { 15 };
        assert!(self.is_control || on_new.abs_diff(60 * percent / 100) <= slack, "{on_new} of 60 at {percent}%");
    }

    /// istiod takes a while to notice a new kind of route.
    async fn wait_for_a_route(&self) {
        for client in &self.clients {
            until("a route", 60, async || (client.get("/ready").await.status == 200).then_some(())).await;
        }
    }

    fn visit(&self, client: Client) -> AbortOnDropHandle<()> {
        let failures = self.visitors_failures.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let reply = match Session::try_open(&client, Kind::MintedHeader).await {
                    Ok(session) => session.call(&client, "DELETE", "close").await,
                    Err(reply) => *reply,
                };
                failures.lock().extend((reply.status != 200).then(|| format!("{} {reply:?}", jiff::Timestamp::now())));
                pause(0.03).await;
            }
        }))
    }

    async fn stop_traffic(&mut self) {
        self.wait_for_healthy_clusters().await;
        self.visitors.clear();
        for traffic in std::mem::take(&mut self.traffic) {
            traffic.round().await;
            self.broken.extend(traffic.broken());
        }
    }

    /// Waits until each cluster of each proxy has as healthy exactly the ready pods that its Service and subset select.
    /// A wrong WorkloadEntry would hide one, or add one.
    async fn wait_for_healthy_clusters(&self) {
        let namespace = &self.workload.namespace;
        for (proxy_namespace, proxy) in proxies().await {
            let agrees = async || {
                let clusters = proxy_admin(&proxy_namespace, &proxy, &format!("clusters?filter={namespace}")).await;
                let lines = clusters.lines().filter(|line| line.contains(&format!(".{namespace}.svc")));
                let healthy = lines.filter_map(|line| line.strip_suffix(":8080::health_flags::healthy"));
                (healthy.map(String::from).collect::<BTreeSet<_>>() == self.healthy_endpoints().await).then_some(())
            };
            until(&format!("{proxy} to have each ready pod of {namespace} as healthy"), 60, agrees).await;
        }
    }

    /// Each as `CLUSTER::IP`.
    async fn healthy_endpoints(&self) -> BTreeSet<String> {
        let (mut pods, mut endpoints) = (self.list("api/v1", "pods").await, BTreeSet::new());
        pods.retain(|pod| {
            items(&pod["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True")
                && pod["metadata"]["deletionTimestamp"].is_null()
        });
        let rules = self.list("apis/networking.istio.io/v1", "destinationrules").await;
        for service in self.list("api/v1", "services").await {
            let (name, whole) = (text(&service["metadata"]["name"]), json!({ "name": "" }));
            let rules = rules.iter().filter(|rule| rule["spec"]["host"] == name);
            let ports = items(&service["spec"]["ports"]).filter(|port| port["name"] != "tcp");
            for subset in rules.flat_map(|rule| items(&rule["spec"]["subsets"])).chain([&whole]) {
                let wanted = [&service["spec"]["selector"], &subset["labels"]].map(Value::as_object);
                let is_selected = |pod: &&Value| {
                    wanted
                        .iter()
                        .flatten()
                        .copied()
                        .flatten()
                        .all(|(key, value)| pod["metadata"]["labels"][key] == *value)
                };
                for (port, pod) in
                    ports.clone().flat_map(|port| pods.iter().filter(is_selected).map(move |it| (port, it)))
                {
                    let (host, subset) =
                        (format!("{name}.{}.svc.cluster.local", self.workload.namespace), text(&subset["name"]));
                    endpoints.insert(format!(
                        "outbound|{}|{subset}|{host}::{}",
                        port["port"],
                        text(&pod["status"]["podIP"])
                    ));
                }
            }
        }
        endpoints
    }

    /// Waits until the pod is terminating or gone.
    async fn scaled_down(&self, pod: &str) {
        let is_going = async || {
            let pod = self.workload.get(&format!("pods/{pod}")).await;
            (pod.is_null() || pod["metadata"]["deletionTimestamp"].is_string()).then_some(())
        };
        until(&format!("{pod} to be scaled down"), 90, is_going).await;
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// Installs the CRDs at `path` in the checkout that the environment variable names.
async fn install_crds(checkout: &str, path: &str) {
    let files = format!("{}/{path}", std::env::var(checkout).expect(checkout));
    let flag = if files.ends_with(".yaml") { "-f" } else { "-k" };
    kubectl(&format!("apply --server-side --force-conflicts {flag} {files}")).await;
    kubectl("wait --for=condition=Established crd --all").await;
}

/// Runs the controller that the environment variable names, beside the test.
fn start_controller(program: &str, flags: &str) -> Child {
    let mut command = Command::new(std::env::var(program).expect(program));
    command.args(flags.split(' ')).arg(format!("--kubeconfig={}", std::env::var("KUBECONFIG").unwrap()));
    command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
}
