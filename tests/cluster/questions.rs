//! An operator asks where a user's session is, and how long a node or a rollout would take.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::kube::doctor::expect_sample;
use crate::kube::workload::Spec;
use crate::kube::{drainkeeper, drainkeeper_json, kubectl, millis, text, try_run};
use crate::support::DRAINKEEPER;
use crate::support::sessions::{Kind, Session};

/// Whether it succeeded, and all that it printed.
async fn find(input: &str, flags: &str) -> (bool, String) {
    let mut command = Command::new(DRAINKEEPER);
    command
        .arg("find")
        .args(flags.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn find_names_a_sessions_pod_and_repeats_its_id_nowhere() {
    let workload = Spec::new("find").replicas(2).deploy().await;
    let session = Session::open(&workload.client, Kind::Header).await;
    let id = &session.id;
    for input in [id.clone(), format!("  {id}\r\n"), format!("sid={id}\n"), format!("Bearer {id}")] {
        let (is_found, printed) = find(&input, "").await;
        assert!(is_found && printed.contains(&session.pod) && !printed.contains(id), "{printed}");
    }
    let listed = drainkeeper_json(&format!("sessions {}", session.pod)).await;
    let found: Value = serde_json::from_str(&find(id, "-o json").await.1).unwrap();
    assert_eq!(found["sessions"][0]["key"], listed["sessions"][0]["key"]);

    assert!(!find(id, "-n default").await.0);
    session.close(&workload.client).await;
    let (is_found, printed) = find(id, "").await;
    assert!(!is_found && printed.contains("no session has that id") && !printed.contains(id), "{printed}");
    assert!(find("\n", "").await.1.contains("standard input: is empty"));
    assert!(!kubectl("logs -n drainkeeper -l app.kubernetes.io/component=coordinator --tail=-1").await.contains(id));
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn preview_foretells_a_drain_and_starts_none() {
    let workload = Spec::new("preview").set("idle-timeout", "10m").set("max-drain", "25m").deploy().await;
    let opened = millis();
    Session::open_many(&workload.client, Kind::Header, 3).await;
    let (pod, namespace) = (workload.only_pod().await, &workload.namespace);
    let line = format!("preview deployment/chat -n {namespace}");
    let of_rollout = drainkeeper_json(&line).await["pods"][0].clone();
    let of_node = drainkeeper_json(&format!("preview node {}", text(&pod.json["spec"]["nodeName"]))).await;
    assert!(of_node["pods"].as_array().unwrap().iter().any(|it| it["pod"] == pod.name && it["sessions"] == 3));
    assert!(drainkeeper(&line).await.contains("3 sessions on 1 pod"));
    assert_eq!((&of_rollout["draining"], workload.drain_of(&pod.name).await), (&json!(false), Value::Null));

    let asked = millis();
    let foretold = drainkeeper_json(&line).await["pods"][0].clone();
    drainkeeper(&format!("drain {}", pod.name)).await;
    let (drain, answered) = (workload.drain_of(&pod.name).await, millis());
    let at = |time: &Value| text(time).parse::<jiff::Timestamp>().unwrap().as_millisecond();
    // The replica that gave the preview may have heard of no use, and no lease, since the sessions were opened.
    for (guess, real, since) in [("earliestEnd", "expectedEnd", opened), ("deadline", "deadline", asked)] {
        assert!((at(&drain[real]) - at(&foretold[guess])).abs() <= answered - since + 6000, "{foretold} but {drain}");
    }
    for (object, error) in [("node/nowhere", "not found"), ("statefulset/chat", "write node/NAME or deployment/NAME")] {
        assert!(try_run(DRAINKEEPER, &format!("preview {object}")).await.unwrap_err().contains(error));
    }
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_metrics_say_which_service_has_sessions_on_a_draining_pod_and_which_lost_them() {
    let workload = Spec::new("which").deploy().await;
    let pod = Session::open_many(&workload.client, Kind::Header, 3).await.remove(0).pod;
    let service = format!("namespace=\"{}\",service=\"chat\"", workload.namespace);
    expect_sample(&format!("sessions_by_service{{{service},draining=\"false\"}} 3")).await;
    drainkeeper(&format!("drain {pod}")).await;
    expect_sample(&format!("sessions_by_service{{{service},draining=\"true\"}} 3")).await;
    expect_sample(&format!("drains_active_by_service{{{service}}} 1")).await;
    drainkeeper(&format!("release {pod}")).await;
    expect_sample(&format!("sessions_lost_by_service_total{{{service}}} 3")).await;
    expect_sample(&format!("drains_active_by_service{{{service}}} 0")).await;
}
