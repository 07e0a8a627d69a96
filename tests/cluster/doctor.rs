//! `doctor` and `status`, as a kubectl plugin.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokio::process::Command;

use crate::kube::workload::Spec;
use crate::kube::{apply, doctor, event, kubectl, text};
use crate::support::sessions::{Kind, Session};
use crate::support::{DRAINKEEPER, until};

/// Whether it succeeded, and what it printed.
async fn plugin(line: &str) -> (bool, String) {
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(DRAINKEEPER, dir.path().join("kubectl-drainkeeper")).unwrap();
    let path = format!("{}:{}", dir.path().display(), std::env::var("PATH").unwrap());
    let output =
        Command::new("kubectl").arg("drainkeeper").args(line.split(' ')).env("PATH", path).output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn doctor_passes_a_sound_service_and_fails_a_broken_one_and_status_says_why_a_pod_stays() {
    let workload = Spec::new("doctor").deploy().await;
    let (session, namespace) = (Session::open(&workload.client, Kind::Header).await, &workload.namespace);
    let examine = async || {
        let (ok, printed) = plugin(&format!("doctor -n {namespace} -o json --context mini")).await;
        let report: Value = serde_json::Deserializer::from_str(&printed).into_iter().next().unwrap().expect(&printed);
        assert_eq!(report["ok"], ok);
        let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] != "note");
        findings.map(|finding| text(&finding["check"])).collect::<BTreeSet<_>>()
    };
    doctor::expect(namespace, &[]).await;

    workload.delete(&session.pod).await;
    // A readiness probe may be named too, as in flight.
    let held = event(namespace, &session.pod, "DrainHeld").await;
    assert!(held.starts_with("Held by 1 live session; ") && held.contains("; should end at "), "{held}");
    let (ok, status) = plugin("status -A").await;
    assert!(
        ok && status.lines().any(|line| line.contains(&session.pod) && line.contains("held by 1 live session")),
        "{status}"
    );
    let (ok, error) = plugin("status --context nowhere").await;
    assert!(!ok && error.contains("--context"), "{error}");
    session.close(&workload.client).await;

    workload.serving_pods(1).await;
    workload.kubectl("annotate service chat drainkeeper.io/session=cookie:misspelt").await;
    workload
        .kubectl(r#"patch deployment chat -p {"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}"#)
        .await;
    apply(&[
        workload.object(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            "closed",
            json!({ "podSelector": {}, "policyTypes": ["Egress"] }),
        ),
        workload.object("v1", "ResourceQuota", "tight", json!({ "hard": { "pods": "1" } })),
    ])
    .await;
    let expected = BTreeSet::from(["never-asks", "quota-exhausted", "rollout-stalls", "session-key"].map(String::from));
    let all_found = async || {
        Session::open_many(&workload.client, Kind::Header, 30).await;
        (examine().await == expected).then_some(())
    };
    until("doctor to find the four faults", 30, all_found).await;

    workload.kubectl("annotate --overwrite service chat drainkeeper.io/session=header:x-session-id").await;
    workload.kubectl("annotate deployment chat drainkeeper.io/accept=rollout-stalls").await;
    for finding in doctor::expect(namespace, &["never-asks", "quota-exhausted"]).await {
        let fix = text(&finding["fix"]);
        let (object, spec) = match fix.strip_prefix("add the egress rule ") {
            Some(rule) => {
                ("networkpolicy/closed", json!({ "egress": [serde_saphyr::from_str::<Value>(rule).unwrap()] }))
            }
            None => ("quota/tight", json!({ "hard": { "pods": fix.rsplit(' ').next() } })),
        };
        workload.kubectl(&format!("patch {object} --type merge -p {}", json!({ "spec": spec }))).await;
    }
    doctor::expect(namespace, &[]).await;
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_commands_that_doctor_prints_clear_a_stateful_sets_findings_and_an_unpulled_hook_is_found() {
    let mut spec = Spec::new("fixes");
    spec.kind = "StatefulSet";
    let workload = spec.deploy().await;
    let (namespace, first) = (&workload.namespace, workload.only_pod().await);
    let token = json!({ "serviceAccountToken": { "path": "token", "expirationSeconds": 3600 } });
    let volume = json!({ "name": "azure-identity-token", "projected": { "sources": [token] } });
    let patch = json!({ "spec": { "template": { "spec": { "volumes": [volume] } } } });
    workload.kubectl(&format!("patch statefulset chat -p {patch}")).await;
    let is_replaced =
        async || (workload.only_pod().await.json["metadata"]["uid"] != first.json["metadata"]["uid"]).then_some(());
    until("the pod with the token", 90, is_replaced).await;

    for (checks, fixed) in
        [(&["rollout-stalls", "token-expires"][..], "token-expires"), (&["rollout-stalls"], "rollout-stalls")]
    {
        let findings = doctor::expect(namespace, checks).await;
        let fix = text(&findings.iter().find(|finding| finding["check"] == fixed).unwrap()["fix"]);
        kubectl(fix.rsplit_once("kubectl ").unwrap().1).await;
    }
    doctor::expect(namespace, &[]).await;

    // The lab has no registry, so this pod names a missing image itself. Its first label keeps the webhook from it.
    let containers = |name: &str| json!([{ "name": name, "image": "private:1", "imagePullPolicy": "Never" }]);
    let mut pod = workload.object(
        "v1",
        "Pod",
        "unpulled",
        json!({ "initContainers": containers("drainkeeper-init"), "containers": containers("app") }),
    );
    pod["metadata"]["labels"] = json!({ "app.kubernetes.io/name": "drainkeeper", "app": "chat" });
    apply(&[pod]).await;
    doctor::expect(namespace, &["hook-image", "no-hook"]).await;
}
