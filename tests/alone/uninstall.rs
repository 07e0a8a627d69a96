//! The last test on a cluster.

use tokio::process::Command;

use super::listeners::listener_changes;
use crate::kube::workload::Spec;
use crate::kube::{CHART, drainkeeper, event, list, meshed, try_run};
use crate::support::sessions::{Kind, Session, Traffic};
use crate::support::{pause, until};

const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

#[tokio::test]
#[ignore = "needs a cluster; `make test` runs it"]
async fn uninstalling_names_the_drains_that_it_cuts_and_leaves_nothing_and_a_new_install_works_at_once() {
    let workload = Spec::new("uninstall").replicas(2).set("mirror", "true").set("idle-timeout", "8s").deploy().await;
    let drained = workload.ready_pods(2).await.remove(0).name;
    drainkeeper(&format!("drain {drained}")).await;
    drainkeeper(&format!("undrain {drained}")).await;
    let pods = workload.serving_pods(2).await;
    let sessions = Session::open_many(&workload.client, Kind::Header, 20).await;
    let (traffic, changes) = (Traffic::start(&workload.client, &sessions), listener_changes("default", "client").await);

    let other = Spec::new("cut").deploy().await;
    let held = Session::open(&other.client, Kind::Header).await.pod;
    other.delete(&held).await;
    let mark = async || other.get(&format!("pods/{held}")).await["metadata"]["annotations"][SAFE_TO_EVICT].clone();
    until("the mark", 30, async || (mark().await == "false").then_some(())).await;

    let helm =
        Command::new("helm").args("uninstall drainkeeper -n drainkeeper --wait".split(' ')).output().await.unwrap();
    let printed = String::from_utf8([helm.stdout, helm.stderr].concat()).unwrap();
    println!("{printed}");
    assert!(helm.status.success() && printed.contains(&format!("{}/{held}", other.namespace)));
    assert!(!printed.contains(&workload.namespace));
    event(&other.namespace, &held, "DrainCut").await;
    assert!(other.exists(&held).await && mark().await.is_null());
    pause(3.0).await;
    traffic.assert_unbroken();
    drop(traffic);
    for kind in [
        "apis/networking.istio.io/v1alpha3/envoyfilters",
        "apis/networking.istio.io/v1/workloadentries",
        "apis/discovery.k8s.io/v1/endpointslices",
        "api/v1/services",
    ] {
        assert_eq!(list(&format!("/{kind}?labelSelector=drainkeeper.io/made-by")).await.len(), 0, "{kind}");
    }
    assert_eq!(list("/api/v1/services?labelSelector=istio.io/persistent-session").await.len(), 0);
    let ours = "get clusterroles,clusterrolebindings,mutatingwebhookconfigurations,all,secrets,configmaps,roles,rolebindings,serviceaccounts,networkpolicies,poddisruptionbudgets -A -o name -l app.kubernetes.io/name=drainkeeper";
    until("the chart's objects to go", 30, async || try_run("kubectl", ours).await.unwrap().is_empty().then_some(()))
        .await;
    let leases = "/apis/coordination.k8s.io/v1/namespaces/drainkeeper/leases";
    until("the Lease to go", 30, async || list(leases).await.is_empty().then_some(())).await;
    if meshed().await {
        // This is the one change that does touch listeners, which also shows that the count can move.
        assert!(listener_changes("default", "client").await > changes);
    }

    workload.delete(&pods[0].name).await;
    workload.gone(&pods[0].name, 40).await;
    assert!(workload.noted(&pods[0].name, "exit").is_some());
    event(&workload.namespace, &pods[0].name, "FailedPreStopHook").await;

    try_run("helm", &format!("install drainkeeper {CHART} -n drainkeeper --wait --set startup.enabled=true"))
        .await
        .unwrap();
    super::install::assert_admitted().await;
    try_run("helm", "uninstall drainkeeper -n drainkeeper --wait").await.unwrap();
}
