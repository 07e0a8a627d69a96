//! Jobs finish. In a mesh the proxy is Istio's classic one, and otherwise a stand-in.

pub mod scene;

use std::collections::BTreeSet;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use self::scene::{PATIENCE, Scene, Template, container, has_condition, is_in, own_port, serve, status};
use crate::kube::{meshed, millis, text};
use crate::support::until;

const LABEL: &str = "drainkeeper.io/finish-sidecars";

/// Work whose every try needs the proxy: Istio's to reach the test, or the stand-in itself.
struct Work {
    test: String,
    _server: AbortOnDropHandle<()>,
}

impl Work {
    async fn new() -> Self {
        let (address, socket) = own_port().await;
        Self { test: address.to_string(), _server: serve(socket.listen(64).unwrap()) }
    }

    async fn behind_proxy(&self, run: &str, restart_policy: &str, codes: &str, sidecars: &[Value]) -> Template {
        let host = if meshed().await { &self.test } else { "127.0.0.1:15020" };
        let containers = [&[container("work", &format!("work {host} {codes}"), json!({}))], sidecars].concat();
        Template::new(run, restart_policy, containers.into()).classic_proxy().await
    }
}

impl Scene {
    /// Waits for the work's last try, and checks that the proxy then keeps the pod running.
    async fn stuck(&self, run: &str, code: i32) -> Value {
        let ended = |pod: &Value| status(pod, "work")["state"]["terminated"]["exitCode"] == code;
        let pod = self.pod_when(run, "to end its work", |pod| ended(pod) && is_in(pod, "istio-proxy", "running")).await;
        assert_eq!(pod["status"]["phase"], "Running");
        pod
    }

    /// Waits until one of the Jobs of `run` that is not among `earlier` has this condition.
    async fn job_when(&self, run: &str, condition: &str, earlier: &BTreeSet<String>) -> String {
        let find = async || {
            let jobs = self.list("apis/batch/v1", "jobs", run).await;
            let mut names =
                jobs.iter().filter(|job| has_condition(job, condition)).map(|job| text(&job["metadata"]["name"]));
            names.find(|name| !earlier.contains(name))
        };
        until(&format!("a Job of {run} to be {condition}"), PATIENCE, find).await
    }
}

fn is_converted(pod: &Value) -> bool {
    pod["spec"]["containers"].as_array().unwrap().iter().all(|container| container["name"] != "istio-proxy")
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_cron_job_that_forbids_overlap_completes_as_without_a_sidecar_and_runs_again() {
    let (scene, work) = (Scene::new("cron", json!({ LABEL: "True" })).await, Work::new().await);
    let templates = [
        work.behind_proxy("labelled", "Never", "0", &[]).await.endless_grace(),
        Template::new("alone", "Never", json!([container("work", &format!("work {} 0", work.test), json!({}))])),
        work.behind_proxy("control", "Never", "0", &[]).await.label(LABEL, "false"),
    ];
    // A CronJob makes up at once for the last run that it missed, so no minute has to pass.
    let ago = |minutes| Timestamp::now() - SignedDuration::from_mins(minutes);
    let cron_jobs = templates.map(|template| {
        let job = template.job();
        let spec = json!({
            "schedule": ago(5).strftime("%M * * * *").to_string(),
            "timeZone": "Etc/UTC",
            "concurrencyPolicy": "Forbid",
            "jobTemplate": { "metadata": { "labels": job["metadata"]["labels"] }, "spec": job["spec"] },
        });
        json!({ "apiVersion": "batch/v1", "kind": "CronJob", "metadata": job["metadata"], "spec": spec })
    });
    scene.create(&cron_jobs).await;
    let missed = json!({ "status": { "lastScheduleTime": ago(10).strftime("%FT%TZ").to_string() } });
    let again = format!(r#"{{"spec":{{"schedule":"{}\u0020*\u0020*\u0020*\u0020*"}}}}"#, ago(2).strftime("%M"));

    let mut earlier = BTreeSet::new();
    for change in [format!("--subresource=status -p {missed}"), format!("-p {again}")] {
        scene.kubectl(&format!("patch cronjob labelled alone control --type=merge {change}")).await;
        // After a change of schedule the controller sleeps until the next run, unless something else changes.
        scene.kubectl(&format!("annotate cronjob --all --overwrite runs={}", earlier.len())).await;
        let finish = async |run| {
            let job = scene.job_when(run, "Complete", &earlier).await;
            let (seen, pods) = (millis(), scene.list("api/v1", "pods", run).await);
            let pod = pods.iter().find(|pod| pod["metadata"]["labels"]["job-name"] == job).unwrap();
            (job, seen - scene.logged(pod, "work", "exit at").await.parse::<i64>().unwrap())
        };
        let (labelled, alone) = tokio::join!(finish("labelled"), finish("alone"));
        println!("from the end of the work to Complete: {} ms with a proxy, {} ms without", labelled.1, alone.1);
        earlier.extend([labelled.0, alone.0]);
    }
    assert_eq!(earlier.len(), 4);
    // The kubelet ended each proxy by itself: it was neither killed, nor left for the controller to ask.
    for pod in scene.list("api/v1", "pods", "labelled").await {
        assert!(is_converted(&pod));
        assert_eq!(status(&pod, "istio-proxy")["state"]["terminated"]["exitCode"], 0);
        assert!(scene.events(&pod).await.iter().all(|event| event["reason"] != "SidecarQuit"));
    }
    if meshed().await {
        let pod = scene.pod("labelled").await;
        scene.logged(&pod, "istio-proxy", "Agent already drained, exiting immediately").await;
    }

    scene.stuck("control", 0).await;
    scene.event(&scene.list("apis/batch/v1", "cronjobs", "control").await[0], "JobAlreadyActive", "").await;
    assert_eq!(scene.list("apis/batch/v1", "jobs", "control").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_job_that_was_already_stuck_completes_and_a_deployment_is_not_touched() {
    let (scene, work) = (Scene::new("stuck", json!({})).await, Work::new().await);
    let sidecar = |name, line| container(name, line, json!({}));
    let stoppable = [sidecar("vault-agent", "sidecar 8200 /agent/v1/quit"), sidecar("logs", "sidecar 2020 /stop")];
    let stubborn = [sidecar("cloud-sql-proxy", "idle"), sidecar("cache", "idle")];
    let declared = "drainkeeper.io/sidecars";
    scene
        .create(&[
            work.behind_proxy("stuck", "Never", "0", &stoppable).await.annotate(declared, "logs=2020/stop").job(),
            work.behind_proxy("stubborn", "Never", "0", &stubborn).await.annotate(declared, "cache, cahce").pod(),
            work.behind_proxy("control", "Never", "0", &[]).await.label(LABEL, "false").job(),
        ])
        .await;
    let (pod, stubborn) = (scene.stuck("stuck", 0).await, scene.stuck("stubborn", 0).await);

    scene.kubectl(&format!("label namespace {} {LABEL}=true", scene.namespace)).await;
    let labelled = millis();
    scene.create(&[work.behind_proxy("service", "Always", "0", &[]).await.deployment()]).await;
    scene.job_when("stuck", "Complete", &BTreeSet::new()).await;
    println!("a stuck Job with three sidecars completed {} ms after its namespace was labelled", millis() - labelled);
    let proxy_quit: Timestamp =
        text(&scene.event(&pod, "SidecarQuit", "istio-proxy").await["eventTime"]).parse().unwrap();
    for sidecar in ["vault-agent", "logs"] {
        assert!(scene.logged(&pod, sidecar, "exit at").await.parse::<i64>().unwrap() < proxy_quit.as_millisecond());
    }

    scene.event(&stubborn, "BadSetting", "\"cahce\" is not a container of the pod; did you mean cache?").await;
    scene.event(&stubborn, "SidecarNotStopped", "cache keeps the pod running: it has no known quit endpoint").await;
    scene.event(&stubborn, "SidecarNotStopped", "localhost:9091/quitquitquit: nothing listens there").await;
    scene.stuck("stubborn", 0).await;
    scene.stuck("control", 0).await;
    let service =
        scene.pod_when("service", "to restart", |pod| status(pod, "work")["restartCount"].as_u64() > Some(0)).await;
    assert!(!is_converted(&service) && is_in(&service, "istio-proxy", "running"));
    assert_eq!(status(&service, "istio-proxy")["restartCount"], 0);
}

/// Runs the work with its proxy made native, with its proxy left to the controller, and as a control.
async fn three_ways(scene: &Scene, restart_policy: &str, codes: &str, object: fn(Template) -> Value) -> Work {
    let work = Work::new().await;
    let template = async |run| work.behind_proxy(run, restart_policy, codes, &[]).await;
    let templates =
        [template("native").await.label(LABEL, "true"), template("classic").await, template("control").await];
    scene.create(&templates.map(object)).await;
    scene.pod_when("classic", "to be admitted", Value::is_object).await;
    scene.kubectl(&format!("label pod -l run=classic {LABEL}=yes")).await;
    work
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_proxy_serves_every_try_of_work_that_is_restarted() {
    let scene = Scene::new("retry", json!({})).await;
    let _work = three_ways(&scene, "OnFailure", "1,1,0", Template::job).await;
    for (run, converted) in [("native", true), ("classic", false)] {
        scene.job_when(run, "Complete", &BTreeSet::new()).await;
        let pod = scene.pod(run).await;
        assert_eq!(is_converted(&pod), converted);
        assert_eq!(scene.logged(&pod, "work", "tries served:").await, "3");
        assert_eq!(status(&pod, "istio-proxy")["restartCount"], 0);
    }
    scene.stuck("control", 0).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn a_bare_pod_whose_work_fails_ends_with_that_code_and_keeps_its_log() {
    let scene = Scene::new("bare", json!({})).await;
    let _work = three_ways(&scene, "Never", "3", Template::pod).await;
    let failed =
        ["native", "classic"].map(|run| scene.pod_when(run, "to fail", |pod| pod["status"]["phase"] == "Failed"));
    for (pod, converted) in join_all(failed).await.iter().zip([true, false]) {
        assert_eq!(is_converted(pod), converted);
        assert_eq!(status(pod, "work")["state"]["terminated"]["exitCode"], 3);
        assert_eq!(scene.logged(pod, "work", "tries served:").await, "1");
    }
    scene.stuck("control", 3).await;
}
