//! Applications start when their network works, and a postStart blocks nothing.

use std::time::Instant;

use serde_json::{Value, json};

use super::jobs::scene::{Scene, Template, container, has_condition, is_in, own_port, serve, status};
use crate::kube::{feed, meshed, text};

const WAIT_FOR: &str = "drainkeeper.io/wait-for";
const TIMEOUT: &str = "drainkeeper.io/wait-timeout";
const POST_START: &str = "drainkeeper.io/post-start";
const WAITER: &str = "drainkeeper-wait";

fn app(run: &str, line: &str, more: Value) -> Template {
    Template::new(run, "Always", json!([container("app", line, more)]))
}

fn post_start(line: &str) -> Value {
    let command: Vec<&str> = ["/test-app"].into_iter().chain(line.split(' ')).collect();
    json!({ "lifecycle": { "postStart": { "exec": { "command": command } } } })
}

/// Leads nowhere until [`Scene::open`].
fn closed_service(name: &str) -> Value {
    let ports = json!([{ "name": "http", "port": 80, "targetPort": 8080 }, { "name": "tcp", "port": 9000 }]);
    let spec = json!({ "selector": { "run": "nobody" }, "ports": ports });
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec })
}

async fn backend() -> Value {
    let backend = app(
        "backend",
        "serve",
        json!({ "readinessProbe": { "httpGet": { "port": 8080 }, "periodSeconds": 1, "timeoutSeconds": 5 } }),
    );
    if meshed().await { backend.injected(true).pod() } else { backend.pod() }
}

fn is_ready(pod: &Value) -> bool {
    has_condition(pod, "Ready")
}

impl Scene {
    async fn open(&self, services: &str) {
        self.kubectl(&format!(r#"patch service {services} -p {{"spec":{{"selector":{{"run":"backend"}}}}}}"#)).await;
    }

    async fn published(&self, run: &str) -> Value {
        self.pod_when(run, "to have an IP", |pod| pod["status"]["podIP"].is_string()).await
    }

    /// Deletes a pod that has [`Template::endless_grace`], and returns the seconds until it is gone.
    async fn delete(&self, run: &str) -> f64 {
        let pod = self.pod(run).await;
        self.kubectl(&format!("delete pod {run} --wait=false")).await;
        let start = Instant::now();
        self.pod_when(run, "to go", Value::is_null).await;
        let seconds = start.elapsed().as_secs_f64();
        let events = self.events(&pod).await;
        assert_eq!(events.iter().find(|event| event["reason"] == "FailedPreStopHook"), None);
        seconds
    }

    /// Waits for the wait to fail, and returns the pod and what the wait left in its status.
    async fn timed_out(&self, run: &str) -> (Value, String) {
        let end = |pod: &Value| {
            let ends = ["state", "lastState"].map(|field| status(pod, WAITER)[field]["terminated"].clone());
            ends.into_iter().find(Value::is_object)
        };
        let pod = self.pod_when(run, "to time out", |pod| end(pod).is_some()).await;
        let end = end(&pod).unwrap();
        assert_eq!(end["exitCode"], 1, "{run}");
        assert!(is_in(&pod, "app", "waiting"));
        (pod, text(&end["message"]))
    }
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_pod_whose_network_opens_once_its_ip_is_published_starts_and_its_first_call_succeeds() {
    let scene = Scene::new("network", json!({})).await;
    let targets = "proxy, dns:db, tcp:db:9000, http://db/ready";
    let (never, later) = own_port().await;
    scene
        .create(&[
            closed_service("db"),
            backend().await,
            app("waits", "call db:80", json!({})).annotate(WAIT_FOR, targets).classic_proxy().await.pod(),
            app("control", "call db:80", json!({})).classic_proxy().await.pod(),
            app("hooked", "idle", post_start(&format!("await {never}"))).pod(),
        ])
        .await;

    let pod = scene.published("waits").await;
    println!("awaited: tcp:db:9000: {}", scene.logged(&pod, WAITER, "waiting for tcp:db:9000:").await);
    assert!(is_in(&scene.pod("waits").await, "app", "waiting"));
    assert_eq!(scene.logged(&scene.published("control").await, "app", "first call").await, "failed");
    scene.open("db").await;
    assert_eq!(scene.logged(&pod, "app", "first call").await, "succeeded");
    scene.pod_when("waits", "to be ready", is_ready).await;

    // Whoever opens the network for a published IP would wait for this pod for ever.
    scene.event(&scene.pod("hooked").await, "Started", "").await;
    assert!(scene.pod("hooked").await["status"]["podIP"].is_null());
    let _server = serve(later.listen(8).unwrap());
    scene.published("hooked").await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_timeout_names_the_target_and_leaves_the_proxy_up_and_a_delete_is_prompt() {
    let scene = Scene::new("timeout", json!({})).await;
    let idle = |run| app(run, "idle", json!({}));
    let unready = async |run| match meshed().await {
        true => idle(run).injected(true).annotate("proxy.istio.io/config", "discoveryAddress: localhost:1"),
        false => idle(run).stand_in_proxy(1),
    };
    let once = json!({ "spec": { "restartPolicy": "Never" } });
    scene
        .create(&[
            unready("proxy").await.annotate(WAIT_FOR, "proxy").annotate(TIMEOUT, "2").pod(),
            unready("control").await.pod(),
            idle("once")
                .annotate(WAIT_FOR, "dns:nowhere.test.svc.cluster.local., db:80")
                .annotate(TIMEOUT, "2s")
                .with(once)
                .pod(),
            idle("deleted")
                .label("drainkeeper.io/long-drain", "true")
                .annotate(WAIT_FOR, "tcp:localhost:1")
                .endless_grace()
                .classic_proxy()
                .await
                .stand_in_pre_stop()
                .pod(),
        ])
        .await;

    let (pod, message) = scene.timed_out("once").await;
    let name = "nowhere.test.svc.cluster.local.";
    assert_eq!(message, format!("gave up on dns:{name} after 2s: {name} has no address"));
    scene.event(&pod, "BadSetting", "\"db:80\" is not a target").await;
    scene.pod_when("once", "to fail", |pod| pod["status"]["phase"] == "Failed").await;

    let (_, message) = scene.timed_out("proxy").await;
    println!("{message}");
    assert!(message.starts_with("gave up on proxy after 2s: "), "{message}");
    let pod =
        scene.pod_when("proxy", "to wait again", |pod| status(pod, WAITER)["restartCount"].as_u64() > Some(0)).await;
    assert!(is_in(&pod, "istio-proxy", "running") && status(&pod, "istio-proxy")["restartCount"] == 0);
    // Istio's native proxy holds the pod with no end in sight, and a classic one does not hold it at all.
    let control = scene.pod_when("control", "to run its proxy", |pod| is_in(pod, "istio-proxy", "running")).await;
    assert_eq!(is_in(&control, "app", "waiting"), meshed().await);

    scene.logged(&scene.published("deleted").await, WAITER, "waiting for tcp:localhost:1:").await;
    let seconds = scene.delete("deleted").await;
    println!("a waiting pod was gone {seconds:.1} s after its delete");
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_post_start_that_never_returns_leaves_a_pod_that_has_an_ip_says_why_and_deletes_at_once() {
    let scene = Scene::new("endless", json!({})).await;
    let (never, later) = own_port().await;
    let containers =
        json!([container("app", "idle", post_start(&format!("await {never}"))), container("next", "idle", json!({}))]);
    let endless = |run| Template::new(run, "Always", containers.clone());
    scene
        .create(&[
            endless("detached").annotate(POST_START, "detach").annotate(TIMEOUT, "5s").endless_grace().pod(),
            endless("control").pod(),
        ])
        .await;

    let pod = scene.pod_when("detached", "to start its next container", |pod| is_in(pod, "next", "running")).await;
    assert!(pod["status"]["podIP"].is_string());
    let message = text(&scene.event(&pod, "Unhealthy", "try 1 failed: it timed out after 5s").await["message"]);
    assert!(message.contains(&format!("still waiting for {never}")) && message.len() < 1200, "{message}");
    assert!(!is_ready(&scene.pod("detached").await));
    let control = scene.pod("control").await;
    scene.event(&control, "Started", "").await;
    assert!(control["status"]["podIP"].is_null() && !is_in(&control, "next", "running"));

    scene.kubectl("delete pod control --wait=false --grace-period=1").await;
    let seconds = scene.delete("detached").await;
    println!("a pod with an endless postStart was gone {seconds:.1} s after its delete");
    assert!(scene.events(&control).await.iter().all(|event| event["reason"] != "Killing"));
    assert!(scene.pod("control").await.is_object(), "the control went although its hook still runs");
    let _server = serve(later.listen(8).unwrap());
    scene.pod_when("control", "to go", Value::is_null).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_post_start_that_floods_and_fails_is_tried_again_and_then_the_pods_own_probe_decides() {
    let scene = Scene::new("flood", json!({})).await;
    let probe =
        |path: &str| json!({ "httpGet": { "port": 8080, "path": path }, "periodSeconds": 1, "timeoutSeconds": 5 });
    let mut probed = post_start("flood 7,7,0");
    json_patch::merge(&mut probed, &json!({ "startupProbe": probe("/live"), "readinessProbe": probe("/ready") }));
    let by_http = json!({ "lifecycle": { "postStart": { "httpGet": { "port": 8080, "path": "/note" } } } });
    scene
        .create(&[
            app("probed", "serve", probed).annotate(POST_START, "detach").pod(),
            app("by-http", "serve", by_http).annotate(POST_START, "detach").pod(),
            app("control", "serve", post_start("flood 0")).with(json!({ "spec": { "restartPolicy": "Never" } })).pod(),
        ])
        .await;

    let pod = scene.pod_when("probed", "to be ready", is_ready).await;
    let event = scene.event(&pod, "Unhealthy", "failed: it ended with exit status: 7").await;
    assert!(text(&event["message"]).contains("the last words of try "));
    assert_eq!(status(&pod, "app")["restartCount"], 0);
    let ip = text(&pod["status"]["podIP"]);
    crate::support::client::Client::new(None, format!("{ip}:8080"), "app").get("/fail-readiness").await;
    scene.pod_when("probed", "to fail its own probe", |pod| !is_ready(pod)).await;
    scene.pod_when("by-http", "to be ready", is_ready).await;

    let control = scene.pod_when("control", "to be killed", |pod| is_in(pod, "app", "terminated")).await;
    scene.event(&control, "FailedPostStartHook", "").await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_restricted_pod_can_have_every_module_at_once() {
    let scene = Scene::new("restricted", json!({ "pod-security.kubernetes.io/enforce": "restricted" })).await;
    let (address, socket) = own_port().await;
    let _server = serve(socket.listen(8).unwrap());
    let confined =
        json!({ "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } } });
    let mut hooked = post_start(&format!("await {address}"));
    json_patch::merge(&mut hooked, &confined);
    let containers =
        json!([container("work", "work 127.0.0.1:2020 0", confined), container("logs", "sidecar 2020 /stop", hooked)]);
    let lax = Template::new("all", "Never", containers)
        .label("drainkeeper.io/long-drain", "true")
        .label("drainkeeper.io/finish-sidecars", "true")
        .annotate("drainkeeper.io/sidecars", "logs")
        .annotate(WAIT_FOR, "tcp:localhost:2020")
        .annotate(POST_START, "detach");
    let refusal = feed(&format!("create -n {} -f -", scene.namespace), &lax.clone().pod()).await.unwrap_err();
    assert!(refusal.contains("violates PodSecurity"), "{refusal}");

    let security = json!({ "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } });
    scene.create(&[lax.with(json!({ "spec": { "securityContext": security } })).pod()]).await;
    let pod = scene.pod_when("all", "to succeed", |pod| pod["status"]["phase"] == "Succeeded").await;
    let inits: Vec<String> =
        pod["spec"]["initContainers"].as_array().unwrap().iter().map(|it| text(&it["name"])).collect();
    assert_eq!(inits, ["drainkeeper-init", "logs", WAITER]);
    assert!(scene.events(&pod).await.iter().all(|event| event["reason"] != "FailedPreStopHook"));
}

mod istio {
    use std::time::Duration;

    use tokio::net::TcpStream;

    use super::*;

    /// The proxy accepts each of these connections itself.
    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn a_port_is_awaited_behind_the_proxy_whether_it_speaks_http_or_drops_packets() {
        let scene = Scene::new("relayed", json!({})).await;
        // A listener whose queue is full drops new connections, as a firewall does.
        let (dropping, socket) = own_port().await;
        let listener = socket.listen(1).unwrap();
        let mut queued = Vec::new();
        while let Ok(stream) = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect(dropping)).await {
            queued.push(stream.unwrap());
        }
        let waiting = |run, target: &str| app(run, "idle", json!({})).injected(true).annotate(WAIT_FOR, target).pod();
        let connects = format!(
            "until nc -w 1 db 80 </dev/null && nc -w 1 {} {} </dev/null; do sleep 1; done",
            dropping.ip(),
            dropping.port()
        );
        let usual = json!({ "spec": { "initContainers": [{ "name": "nc", "image": "busybox:1", "command": ["sh", "-c", connects] }] } });
        scene
            .create(&[
                closed_service("db"),
                backend().await,
                waiting("http", "tcp:db:80"),
                waiting("dropped", &format!("tcp:{dropping}")),
                app("control", "idle", json!({})).injected(true).with(usual).pod(),
            ])
            .await;

        scene.pod_when("control", "to be fooled", |pod| is_in(pod, "app", "running")).await;
        for (run, words) in [("http", "and answered 503"), ("dropped", "and closed it")] {
            scene.logged(&scene.published(run).await, WAITER, words).await;
            assert!(is_in(&scene.pod(run).await, "app", "waiting"));
        }
        scene.open("db").await;
        let _server = serve(listener);
        for run in ["http", "dropped"] {
            scene.pod_when(run, "to be ready", is_ready).await;
        }
    }
}
