use serde_json::json;

use super::report::findings;
use super::*;
use crate::cluster::inject::raw::{all_containers, list_mut, name, text, texts};
use crate::cluster::inject::tests::inject;
use crate::cluster::plan::{Check, Handler, PostStart, Probe, Wait};
use crate::lifecycle::jobs::admit::convert;
use crate::lifecycle::jobs::admit::tests::{job, layout, with_classic_proxy};

fn editor(native_sidecars: bool) -> Editor {
    Editor {
        pull_secrets: Vec::new(),
        image: HookImage { image: "drainkeeper:dev".into(), pull_policy: "Never".into() },
        native_sidecars,
    }
}

fn edit(pod: &Value) -> Value {
    let (edited, problems) = editor(true).edit(pod);
    assert_eq!(problems, [""; 0]);
    assert_eq!(editor(true).edit(&edited).0, edited, "a second pass changed the pod");
    edited
}

fn waiting_for(targets: &str) -> Value {
    let mut pod = job();
    pod["metadata"]["annotations"] = json!({ "drainkeeper.io/wait-for": targets });
    pod
}

fn detaching(probes: Value) -> Value {
    let hook = json!({ "postStart": { "exec": { "command": ["sh", "-c", "echo $(date) $$"] } } });
    let mut app = json!({ "name": "app", "lifecycle": hook });
    json_patch::merge(&mut app, &probes);
    json!({ "metadata": { "annotations": { "drainkeeper.io/post-start": "detach" } }, "spec": { "containers": [app] } })
}

fn container<'a>(pod: &'a Value, wanted: &str) -> &'a Value {
    all_containers(pod).find(|container| name(container) == wanted).unwrap()
}

fn awaited(pod: &Value, by: &str) -> Vec<String> {
    let wait: Wait = serde_json::from_str(&text(&container(pod, by)["command"][2])).unwrap();
    wait.targets.iter().map(ToString::to_string).collect()
}

#[test]
fn without_a_mesh_the_wait_comes_first() {
    let pod = edit(&waiting_for("proxy, http://api/$(HOME)"));
    assert_eq!(layout(&pod), "drainkeeper-wait migrate | logs work");
    assert_eq!(awaited(&pod, "drainkeeper-wait"), ["http://api/$(HOME)"]);
    assert!(!pod["spec"].to_string().contains('$'), "the kubelet would expand it");
    assert_eq!(edit(&waiting_for("proxy")), waiting_for("proxy"));
}

#[test]
fn a_classic_proxy_becomes_native_and_no_longer_blocks_the_wait() {
    let mut injected = with_classic_proxy(edit(&waiting_for("tcp:db:5432")));
    let hold = json!({ "postStart": { "exec": { "command": ["pilot-agent", "wait"] } } });
    injected["spec"]["containers"][2]["lifecycle"] = hold;
    let pod = edit(&injected);
    assert_eq!(layout(&pod), "migrate istio-init istio-proxy* drainkeeper-wait | logs work");
    assert_eq!(awaited(&pod, "drainkeeper-wait"), ["proxy", "tcp:db:5432"]);
    let proxy = container(&pod, "istio-proxy");
    assert!(proxy["startupProbe"].is_null() && proxy["lifecycle"]["postStart"].is_null());
    assert!(proxy["readinessProbe"].is_object());
}

#[test]
fn init_containers_behind_a_native_proxy_still_start_after_it_is_ready() {
    let mut pod = waiting_for("tcp:localhost:5432");
    let proxy = json!({ "name": "istio-proxy", "restartPolicy": "Always", "args": ["proxy"] });
    list_mut(&mut pod["spec"]["initContainers"]).insert(0, proxy);
    assert_eq!(layout(&edit(&pod)), "istio-proxy* drainkeeper-wait migrate | logs work");

    list_mut(&mut pod["spec"]["initContainers"]).push(json!({ "name": "sql", "restartPolicy": "Always" }));
    let pod = edit(&pod);
    assert_eq!(layout(&pod), "istio-proxy* drainkeeper-wait-proxy migrate sql* drainkeeper-wait | logs work");
    assert_eq!(awaited(&pod, "drainkeeper-wait-proxy"), ["proxy"]);
}

#[test]
fn without_native_sidecars_a_pod_with_a_classic_proxy_is_not_held() {
    let (first, _) = editor(false).edit(&waiting_for("tcp:db:5432"));
    let (pod, problems) = editor(false).edit(&with_classic_proxy(first));
    assert_eq!(pod, with_classic_proxy(waiting_for("tcp:db:5432")));
    assert!(problems[0].contains("startup.nativeSidecars"));
}

#[test]
fn every_order_of_the_three_webhooks_gives_a_pod_that_starts() {
    let mut pod = job();
    let hook = json!({ "postStart": { "sleep": { "seconds": 1 } } });
    pod["spec"]["containers"][1]["lifecycle"] = hook;
    let annotations = json!({ "drainkeeper.io/wait-for": "dns:db", "drainkeeper.io/post-start": "detach" });
    json_patch::merge(&mut pod["metadata"]["annotations"], &annotations);
    let webhooks: [fn(&Value) -> Value; 3] = [inject, convert, edit];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let pass = |pod: Value| order.iter().fold(pod, |pod, at| webhooks[*at](&pod));
        for pod in [pass(with_classic_proxy(pass(pod.clone()))), pass(pass(with_classic_proxy(pod.clone())))] {
            let expected =
                "drainkeeper-init migrate istio-init istio-proxy* drainkeeper-wait-proxy logs* drainkeeper-wait | work";
            assert_eq!(layout(&pod), expected, "{order:?}");
            assert_eq!(texts(&container(&pod, "drainkeeper-init")["command"]).len(), 3, "the plan was lost");
            assert_eq!(container(&pod, "work")["volumeMounts"].as_array().unwrap().len(), 3);
            assert_eq!(pod["spec"]["volumes"].as_array().unwrap().len(), 3);
        }
    }
}

#[test]
fn a_detached_hook_takes_the_startup_probe_if_that_is_free() {
    let ready = json!({ "httpGet": { "port": 80 } });
    let pod = edit(&detaching(json!({ "readinessProbe": ready })));
    assert_eq!(layout(&pod), "drainkeeper-init | app");
    let app = container(&pod, "app");
    assert_eq!(app["readinessProbe"], ready);
    let argument = text(&app["startupProbe"]["exec"]["command"][2]);
    let hook: PostStart = serde_json::from_str(&argument).unwrap();
    assert_eq!(hook.handler, Handler::Exec(["sh", "-c", "echo $(date) $$"].map(String::from).into()));
    assert_eq!((hook.timeout.as_secs(), argument.contains('$')), (300, false));
}

#[test]
fn otherwise_it_stands_in_front_of_the_readiness_probe() {
    let startup = json!({ "tcpSocket": { "port": 80 }, "failureThreshold": 7 });
    for (own, check, command) in [
        (json!({ "exec": { "command": ["check", "$(MODE)"] } }), Check::Exec, &["check", "$(MODE)"][..]),
        (json!({ "grpc": { "port": 81, "service": "a" } }), Check::Grpc { port: 81, service: "a".into() }, &[]),
        (json!({ "tcpSocket": { "port": "web" } }), Check::Tcp { host: None, port: 80 }, &[]),
    ] {
        let mut probes = json!({ "startupProbe": startup, "readinessProbe": own, "ports": [{ "name": "web", "containerPort": 80 }] });
        json_patch::merge(&mut probes["readinessProbe"], &json!({ "periodSeconds": 4, "timeoutSeconds": 2 }));
        let pod = edit(&detaching(probes));
        let (app, probe) = (container(&pod, "app"), &container(&pod, "app")["readinessProbe"]);
        assert_eq!(app["startupProbe"], startup);
        assert_eq!(probe.as_object().unwrap().keys().collect::<Vec<_>>(), ["exec", "periodSeconds", "timeoutSeconds"]);
        let line = texts(&probe["exec"]["command"]);
        assert_eq!(
            serde_json::from_str::<Probe>(&line[3]).unwrap(),
            Probe { check, timeout: std::time::Duration::from_secs(2) }
        );
        assert_eq!(line[4..], *command);
    }
}

#[test]
fn the_meshs_own_post_start_is_not_detached() {
    let mut pod = with_classic_proxy(detaching(json!({ "lifecycle": null })));
    pod["spec"]["containers"][1]["lifecycle"] =
        json!({ "postStart": { "exec": { "command": ["pilot-agent", "wait"] } } });
    assert_eq!(edit(&pod), pod);
}

#[test]
fn a_pod_is_told_what_has_no_effect() {
    let reasons = |pod: &Value| findings(&editor(true), pod).into_iter().map(|(reason, _)| reason).collect::<Vec<_>>();
    assert_eq!(reasons(&edit(&waiting_for("dns:db"))), [""; 0]);
    assert_eq!(reasons(&waiting_for("dns:db")), ["StartupNotApplied"]);
    assert_eq!(reasons(&detaching(json!({}))), ["StartupNotApplied"]);
    assert_eq!(reasons(&waiting_for("proxy")), ["BadSetting"]);
    let mut windows = waiting_for("dns:db");
    windows["spec"]["os"] = json!({ "name": "windows" });
    assert_eq!(reasons(&windows), ["BadSetting"]);
}
