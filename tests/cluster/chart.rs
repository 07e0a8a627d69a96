//! The chart's schema, its renderings, and its alerts and dashboard against the real metrics.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::kube::workload::Spec;
use crate::kube::{metrics_pages, own_pods, text, try_run};
use crate::support::client::Client;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const MONITORED: &str = "--set monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true";

async fn render(flags: &str) -> Result<String, String> {
    try_run("helm", &format!("template x {ROOT}/deploy/helm/drainkeeper -n other --kube-version 1.34.0 {flags}")).await
}

#[tokio::test]
#[ignore = "needs the lab's Helm; `make test` runs it"]
async fn it_renders_the_same_twice_and_refuses_bad_values() {
    for flags in [
        "".into(),
        format!("-f {ROOT}/tests/lab/values.yaml {MONITORED} --set persistence.enabled=true,settle=90"),
        "--set ha.enabled=false,istio.enabled=false,maxDrainCeiling=1h30m".into(),
        // What `helm upgrade --reuse-values` gives the chart after the previous version.
        "--set webhook.port=null,webhook.wait=null,webhook.imagePullSecrets=null,istio.roots=null,lifecycle=null,jobs.enabled=true".into(),
        "--set valkey.url=rediss://db,valkey.caSecret=ca,valkey.passwordSecret=pw".into(),
    ] {
        let first = render(&flags).await.unwrap();
        assert_eq!(first, render(&flags).await.unwrap(), "{flags}");
        assert_eq!(
            first.contains("name: drainkeeper-valkey"),
            !flags.contains("ha.enabled") && !flags.contains("valkey.url")
        );
    }
    for (bad, field) in [
        ("ha.enable=true", "enable"),
        ("settle=soon", "settle"),
        ("webhook.port=9090", "port"),
        ("maxSessions=0", "maxSessions"),
        ("nodeGate.daemonSets={cni}", "daemonSets"),
    ] {
        let error = render(&format!("--set {bad}")).await.unwrap_err();
        assert!(error.contains("schema") && error.contains(field), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs the lab's Helm; `make test` runs it"]
async fn the_memory_limit_follows_max_sessions_unless_the_user_has_set_one() {
    for (values, limits) in [
        ("logLevel=info", json!({ "memory": "2978Mi" })),
        ("maxSessions=1000", json!({ "memory": "1026Mi" })),
        ("maxSessions=100000000", json!({ "memory": "196337Mi" })),
        ("resources.limits.cpu=2", json!({ "cpu": 2, "memory": "2978Mi" })),
        ("resources.limits.memory=200Mi", json!({ "memory": "200Mi" })),
        ("resources.requests.memory=35Gi", json!({ "memory": "71680Mi" })),
        ("resources.requests.memory=2.5G", json!({ "memory": "4769Mi" })),
        ("resources.requests.memory=4e9", json!({ "memory": "7630Mi" })),
        ("resources.requests.memory=4294967296", json!({ "memory": "8192Mi" })),
        ("resources=null", Value::Null),
    ] {
        let rendered = render(&format!("--set {values} -s templates/coordinator.yaml")).await.unwrap();
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
        assert_eq!(deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"], limits, "{values}");
    }
}

#[tokio::test]
#[ignore = "needs the lab's Helm; `make test` runs it"]
async fn valkey_is_full_before_it_reaches_its_memory_limit() {
    let valkey = async |values: &str| render(&format!("--set {values} -s templates/valkey.yaml")).await.unwrap();
    let limited = valkey("valkey.resources.limits.memory=1Gi").await;
    assert!(limited.split_whitespace().collect::<String>().contains(r#"--maxmemory-"536870912""#), "{limited}");
    assert!(!valkey("valkey.resources=null").await.contains("maxmemory"));
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn the_coordinator_finds_the_memory_limit_that_the_chart_gave_it() {
    let address = format!("{}:9090", text(&own_pods("coordinator").await[0]["status"]["podIP"]));
    let page = Client::new(None, address, "drainkeeper").get("/metrics").await.body;
    let gauge = |name: &str| -> u64 {
        page.lines().find_map(|line| line.strip_prefix(&format!("drainkeeper_memory_{name} "))?.parse().ok()).unwrap()
    };
    assert_eq!((gauge("limit_bytes"), gauge("short")), (2978 << 20, 0));
    assert!((1 << 20..1 << 30).contains(&gauge("used_bytes")), "{page}");
}

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn every_alert_and_every_panel_is_a_valid_query_of_real_metrics() {
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&render(&format!("{MONITORED},jobs.enabled=true")).await.unwrap()).unwrap();
    let of_kind = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();
    let port = &of_kind("ServiceMonitor")["spec"]["endpoints"][0]["port"];
    assert_eq!(
        objects
            .iter()
            .filter(|it| it["kind"] == "Service" && it["spec"]["ports"].to_string().contains(&port.to_string()))
            .count(),
        2,
        "one for the coordinator, and one for the modules"
    );

    let dashboard: Value = serde_json::from_str(&text(&of_kind("ConfigMap")["data"]["drainkeeper.json"])).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let as_rule = |target: &Value| json!({ "record": "panel", "expr": text(&target["expr"]).replace("$__rate_interval", "5m").replace("$__range", "1h") });
    let mut rules = of_kind("PrometheusRule")["spec"].clone();
    rules["groups"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "name": "dashboard", "rules": targets.map(as_rule).collect::<Vec<_>>() }));
    assert!(rules["groups"][0]["rules"].to_string().contains("DrainkeeperModulesDown"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, rules.to_string()).unwrap();
    try_run("promtool", &format!("check rules {}", file.path().display())).await.unwrap();
    try_run("promtool", &format!("test rules {ROOT}/tests/cluster/alerts-test.yaml")).await.unwrap();

    let names = |text: &str| -> BTreeSet<String> {
        text.split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("drainkeeper_"))
            .map(String::from)
            .collect()
    };
    let _has_metrics_by_service = Spec::new("alerts").replicas(0).create().await;
    let page = [metrics_pages("coordinator").await, metrics_pages("lifecycle").await].concat().concat();
    let (queried, served) = (
        names(&rules.to_string()),
        names(&page.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n")),
    );
    assert!(queried.len() > 15 && queried.is_subset(&served), "{:?}", queried.difference(&served));
}

#[tokio::test]
#[ignore = "needs the lab's Helm; `make test` runs it"]
async fn it_renders_what_each_provider_asks_for() {
    let on = async |platform: &str| {
        render(&format!("-f {ROOT}/deploy/helm/drainkeeper/platforms/{platform}.yaml")).await.unwrap()
    };
    assert!(on("eks").await.contains("containerPort: 10250") && on("gke").await.contains("- ports: [{ port: 10250 }"));
    assert!(on("aks").await.contains("--istio-root-namespace=aks-istio-system"));

    let single = "--set ha.enabled=false,persistence.enabled=true";
    let names_a_user = |rendered: String| rendered.contains("runAsUser") || rendered.contains("fsGroup");
    for flags in ["", single] {
        assert!(names_a_user(render(flags).await.unwrap()));
        assert!(!names_a_user(render(&format!("{flags} --api-versions security.openshift.io/v1")).await.unwrap()));
    }
    assert!(!names_a_user(on("openshift").await));

    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&render(&format!("-f {ROOT}/tests/lab/values.yaml")).await.unwrap()).unwrap();
    for configuration in objects.iter().filter(|object| object["kind"] == "MutatingWebhookConfiguration") {
        assert_eq!(configuration["metadata"]["annotations"]["admissions.enforcer/disabled"], "true");
        let others = ["probe.drainkeeper.io", "nodes.drainkeeper.io"];
        for webhook in
            configuration["webhooks"].as_array().unwrap().iter().filter(|it| !others.contains(&&*text(&it["name"])))
        {
            assert!(webhook["namespaceSelector"].to_string().contains("kubernetes.azure.com/managedby"), "{webhook}");
        }
    }
    assert!(render("").await.unwrap().contains("prometheus.io/scrape"));
    assert!(!render(MONITORED).await.unwrap().contains("prometheus.io/scrape"));
}

/// Argo CD renders the chart with no cluster and as an install, and runs a `post-upgrade` hook after each sync.
#[tokio::test]
#[ignore = "needs the lab's Helm; `make test` runs it"]
async fn a_module_that_is_off_is_cleaned_up_without_a_look_at_the_cluster() {
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&render("--set restartGuard.enabled=true").await.unwrap()).unwrap();
    let job =
        objects.iter().find(|it| it["kind"] == "Job" && it["metadata"]["name"] == "drainkeeper-switch-off").unwrap();
    assert_eq!(job["metadata"]["annotations"]["helm.sh/hook"], "post-upgrade,post-rollback");
    assert_eq!(job["spec"]["template"]["spec"]["containers"][0]["args"], json!(["uninstall", "--only=node-gate"]));
}
