//! The restart guard. Each workload runs beside the same one without the annotation.

use std::time::{Duration, Instant};

use drainkeeper::lifecycle::restart_guard::stopped_workloads;
use serde_json::{Value, json};

use super::node_gate::metric;
use crate::kube::timeline::{Timeline, in_phase, is_ready};
use crate::kube::{apply, drainkeeper, event, feed, get, kubectl, text, try_run};
use crate::support::{DRAINKEEPER, until};

const CONDITION: &str = "drainkeeper.io/restart-unless";
const DENIAL: &str = "container blocked by policy";

/// A container that runc refuses to start. The lab has no security tool, so its words come from the program's name.
pub(super) fn refused() -> Value {
    json!({ "command": [DENIAL] })
}

fn script(text: &str) -> Value {
    json!({ "command": ["sh", "-c", text], "resources": { "limits": { "memory": "32Mi" } } })
}

fn app(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

fn restarted(times: u64) -> impl Fn(&Value) -> bool {
    move |pod| app(pod)["restartCount"].as_u64() >= Some(times)
}

fn is_stopped(pod: &Value) -> bool {
    !pod["spec"]["activeDeadlineSeconds"].is_null()
}

/// A namespace, which goes when this is dropped.
pub(super) struct Space(String);

impl Space {
    pub(super) async fn new(name: &str) -> Self {
        let name = format!("{name}-{:04x}", rand::random::<u16>());
        kubectl(&format!("create namespace {name}")).await;
        Self(name)
    }

    fn workload(&self, kind: &str, name: &str, condition: Option<&str>, mut container: Value) -> Value {
        json_patch::merge(&mut container, &json!({ "name": "app", "image": "busybox:1" }));
        let annotations = condition.map_or(json!({}), |condition| json!({ CONDITION: condition }));
        let pod = json!({ "containers": [container], "terminationGracePeriodSeconds": 1 });
        let mut spec = json!({ "template": { "metadata": { "labels": { "app": name }, "annotations": annotations }, "spec": pod } });
        match kind {
            "Job" => spec["template"]["spec"]["restartPolicy"] = "Never".into(),
            _ => spec["selector"] = json!({ "matchLabels": { "app": name } }),
        }
        match kind {
            "DaemonSet" => spec["template"]["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node2" }),
            "StatefulSet" => spec["replicas"] = 2.into(),
            _ => {}
        }
        let version = if kind == "Job" { "batch/v1" } else { "apps/v1" };
        json!({ "apiVersion": version, "kind": kind, "metadata": { "namespace": self.0, "name": name }, "spec": spec })
    }

    pub(super) async fn deploy(&self, kind: &str, name: &str, condition: Option<&str>, container: Value) -> Timeline {
        let pods = Timeline::of_pods(&self.0, name).await;
        apply(&[self.workload(kind, name, condition, container)]).await;
        pods
    }

    pub(super) async fn kubectl(&self, line: &str) -> String {
        kubectl(&format!("-n {} {line}", self.0)).await
    }

    async fn await_stopped(&self, expected: &[&str]) {
        let client = kube::Client::try_default().await.unwrap();
        let check = async || {
            let stopped = stopped_workloads(&client, Some(&self.0)).await.unwrap();
            stopped.iter().map(|it| it.workload.as_str()).eq(expected.iter().copied()).then_some(())
        };
        until(&format!("just {expected:?} to be stopped"), 60, check).await;
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        std::process::Command::new("kubectl").args(["delete", "--wait=false", "namespace", &self.0]).output().unwrap();
    }
}

/// Does `act`, and returns how long after it the owner made a pod, and that pod's UID.
async fn next_pod<T>(pods: &Timeline, act: impl Future<Output = T>) -> (Duration, Value) {
    let before = pods.uids();
    act.await;
    let acted = Instant::now();
    let (made, mut pod) = pods.first("a new pod", |pod| !before.contains(&text(&pod["metadata"]["uid"]))).await;
    (made - acted, pod["metadata"]["uid"].take())
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_refused_deployment_stops_and_runs_again_once_corrected() {
    let space = Space::new("guard-denial").await;
    let pods = space.deploy("Deployment", "denied", Some("security-denial"), refused()).await;
    let control = space.deploy("Deployment", "control", None, refused()).await;
    let ordinary =
        space.deploy("Deployment", "ordinary", Some("security-denial"), json!({ "command": ["/tmp"] })).await;

    let seen = pods.first("the refusal", |pod| pod["status"].to_string().contains(DENIAL)).await.0;
    let (stopped, (failed, pod)) =
        (pods.first("the stop", is_stopped).await.0, pods.first("Failed", in_phase("Failed")).await);
    assert!(text(&pod["metadata"]["annotations"]["drainkeeper.io/stopped-because"]).contains(DENIAL));
    assert!(event(&space.0, "denied", "RestartsStopped").await.contains(DENIAL));
    assert!(
        event(&space.0, &text(&pod["metadata"]["ownerReferences"][0]["name"]), "FailedCreate").await.contains(DENIAL)
    );

    control.first("the control to restart twice", restarted(2)).await;
    ordinary.first("a bare permission denied to restart twice", restarted(2)).await;
    assert!(ordinary.ever(|pod| pod["status"].to_string().contains("permission denied")) && !ordinary.ever(is_stopped));
    assert!(!pods.ever(restarted(2)), "the stop came too late to spare it a restart");
    assert_eq!(pods.uids().len(), 1);
    assert!(!pods.ever(|pod| !pod["metadata"]["deletionTimestamp"].is_null()));
    assert!(
        metric("restart_guard_pods_stopped_total").await > 0 && metric("restart_guard_workloads_stopped").await > 0
    );
    space.await_stopped(&["deployment/denied"]).await;

    let slip = try_run(DRAINKEEPER, &format!("resume control -n {}", space.0)).await.unwrap_err();
    assert!(slip.contains("is not stopped; write one of deployment/denied"), "{slip}");
    let (resumed, second) = next_pod(&pods, drainkeeper(&format!("resume deploy/denied -n {}", space.0))).await;
    pods.first("the second to be stopped", |pod| pod["metadata"]["uid"] == second && in_phase("Failed")(pod)).await;

    let corrected = [space.workload("Deployment", "denied", Some("security-denial"), script("sleep 999"))];
    let (changed, _) = next_pod(&pods, apply(&corrected)).await;
    pods.first("the corrected pod to run", is_ready).await;
    space.await_stopped(&[]).await;
    event(&space.0, "denied", "Resumed").await;
    assert_eq!(pods.uids().len(), 3);
    println!(
        "restart guard: stopped {:.0?} and Failed {:.1?} after the refusal showed; a pod {resumed:.0?} after resume, \
         and {changed:.0?} after the correction",
        stopped - seen,
        failed - seen,
    );
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn three_oom_kills_stop_a_pod_while_exit_1_keeps_restarting() {
    let space = Space::new("guard-oom").await;
    // The shell outlives the kill, since containerd can miss one that ends the container at once.
    let hungry = script("sleep 0.5; dd if=/dev/zero of=/dev/null bs=512M count=1; sleep 1; exit 137");
    let crashing = space.deploy("Deployment", "crashing", Some("oom-loop"), script("exit 1")).await;
    let control = space.deploy("Deployment", "control", None, hungry.clone()).await;
    let pods = space.deploy("Deployment", "hungry", Some("oom-loop"), hungry).await;

    let pod = pods.first("the pod to be stopped", is_stopped).await.1;
    pods.first("it to fail", in_phase("Failed")).await;
    assert_eq!(app(&pod)["restartCount"], 2, "{}", pod["metadata"]["annotations"]);
    assert!(event(&space.0, "hungry", "RestartsStopped").await.contains("OOMKilled"));
    crashing.first("exit 1 to restart a third time", restarted(3)).await;
    control.first("the control to restart a third time", restarted(3)).await;
    assert!(!crashing.ever(is_stopped) && !pods.ever(restarted(3)) && pods.uids().len() == 1);
    println!("restart guard: stopped at OOM kill 3; exit 1 and the unguarded OOM loop each started a fourth time");
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn other_owners_do_not_churn_and_a_healthy_sibling_keeps_running() {
    let space = Space::new("guard-owners").await;
    let second_fails = script("[ $HOSTNAME = db-1 ] && exit 42; sleep 999");
    let set = space.deploy("StatefulSet", "db", Some("exitCode == 42"), second_fails).await;
    // With no command at all, the container is never created.
    let condition = Some("reason == 'CreateContainerError' && exitCode == -1");
    let daemons = space.deploy("DaemonSet", "agent", condition, json!({})).await;
    let job = space.deploy("Job", "report", Some("security-denial"), refused()).await;

    for (owner, cause) in [("db", "exit code 42"), ("agent", "no command specified"), ("report", DENIAL)] {
        assert!(event(&space.0, owner, "RestartsStopped").await.contains(cause), "{owner}");
        assert!(event(&space.0, owner, "FailedCreate").await.contains(cause), "{owner}");
    }
    space.await_stopped(&["statefulset/db", "daemonset/agent", "job/report"]).await;
    assert_eq!([&set, &daemons, &job].map(|pods| pods.uids().len()), [2, 1, 1]);

    next_pod(&job, drainkeeper(&format!("resume job report -n {}", space.0))).await;
    next_pod(&daemons, apply(&[space.workload("DaemonSet", "agent", condition, script("sleep 999"))])).await;
    daemons.first("the corrected pod to run", is_ready).await;
    let (_, again) = next_pod(&set, drainkeeper(&format!("resume db -n {}", space.0))).await;
    set.first("it to be stopped again", |pod| pod["metadata"]["uid"] == again && is_stopped(pod)).await;
    space.await_stopped(&["statefulset/db", "job/report"]).await;
    assert_eq!([&set, &daemons, &job].map(|pods| pods.uids().len()), [3, 2, 2]);
    let is_disturbed =
        |pod: &Value| is_stopped(pod) || restarted(1)(pod) || !pod["metadata"]["deletionTimestamp"].is_null();
    assert!(!set.ever(|pod| pod["metadata"]["name"] == "db-0" && is_disturbed(pod)));

    let path = format!("/api/v1/namespaces/{}/pods/db-1", space.0);
    until("the StatefulSet to delete its failed pod", 60, async || get(&path).await.is_null().then_some(())).await;
    next_pod(&set, apply(&[space.workload("StatefulSet", "db", Some("exitCode == 42"), script("sleep 999"))])).await;
    space.await_stopped(&["job/report"]).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_bad_condition_is_refused_and_a_dry_run_stops_nothing() {
    let space = Space::new("guard-dry").await;
    let pods = Timeline::of_pods(&space.0, "trial").await;
    let mut trial = space.workload("Deployment", "trial", Some("security-denial"), refused());
    trial["spec"]["template"]["metadata"]["annotations"]["drainkeeper.io/restart-dry-run"] = "true".into();
    apply(&[trial]).await;

    let deep = format!("{}true{}", "(".repeat(1000), ")".repeat(1000));
    for (name, condition, expected) in [
        ("new", "exitcode == 1", "did you mean exitCode?"),
        ("new", &deep, "nested deeper than the limit"),
        ("trial", "oom-lop", "did you mean oom-loop?"),
    ] {
        let workload = space.workload("Deployment", name, Some(condition), refused());
        let error = feed("apply --server-side -f -", &workload).await.unwrap_err();
        assert!(error.contains(&format!("Deployment {}/{name}", space.0)) && error.contains(expected), "{error}");
    }

    assert!(event(&space.0, "trial", "WouldStop").await.contains(DENIAL));
    pods.first("it to restart", restarted(1)).await;
    space.await_stopped(&[]).await;
    assert!(!pods.ever(is_stopped));
}
