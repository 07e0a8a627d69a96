//! The lifecycle modules on pods in ambient mode.

use serde_json::{Value, json};

use crate::kube::workload::Spec;
use crate::lifecycle::jobs::scene::{Scene, Template, container, has_condition, is_in};
use crate::support::pause;

fn in_ambient_mode() -> Value {
    json!({ "istio.io/dataplane-mode": "ambient", "drainkeeper.io/finish-sidecars": "true" })
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_wait_is_not_fooled_by_ztunnel_or_a_waypoint() {
    let (direct, behind) = tokio::join!(
        Spec::new("direct").ambient().control().deploy(),
        Spec::new("behind").ambient().control().deploy()
    );
    behind.add_waypoint().await;
    let mut targets = Vec::new();
    for workload in [&direct, &behind] {
        let pod = workload.only_pod().await;
        workload.kubectl("scale deployment chat --replicas 0").await;
        workload.all_gone(&[pod]).await;
        let ports = workload.get("services/chat").await["spec"]["ports"].clone();
        targets.extend([0, 2].map(|port| format!("tcp:{}:{}", workload.client.host, ports[port]["port"])));
    }
    let scene = Scene::new("waits", in_ambient_mode()).await;
    let runs = ["direct-http", "direct-tcp", "behind-http", "behind-tcp"];
    let pod = |(run, target): (&&str, &String)| {
        Template::new(run, "Always", json!([container("app", "idle", json!({}))]))
            .annotate("drainkeeper.io/wait-for", target)
            .pod()
    };
    scene.create(&Vec::from_iter(runs.iter().zip(&targets).map(pod))).await;
    for run in runs {
        scene.pod_when(run, "to begin its wait", |pod| pod["status"]["podIP"].is_string()).await;
    }
    pause(8.0).await;
    for run in runs {
        assert!(is_in(&scene.pod(run).await, "app", "waiting"), "{run}");
    }
    for workload in [&direct, &behind] {
        workload.kubectl("scale deployment chat --replicas 1").await;
    }
    for run in runs {
        scene.pod_when(run, "to start", |pod| has_condition(pod, "Ready")).await;
    }
}

#[tokio::test]
#[ignore = "needs ambient mode"]
async fn a_job_has_no_sidecar_to_finish_and_is_left_alone() {
    let scene = Scene::new("job", in_ambient_mode()).await;
    scene.create(&[Template::new("work", "Never", json!([container("work", "note done", json!({}))])).job()]).await;
    let pod = scene.pod_when("work", "to succeed", |pod| pod["status"]["phase"] == "Succeeded").await;
    assert_eq!(
        (&pod["spec"]["initContainers"], pod["spec"]["containers"].as_array().unwrap().len()),
        (&Value::Null, 1)
    );
    assert!(scene.events(&pod).await.iter().all(|event| event["type"] == "Normal"));
}
