//! Ways in which nothing is pinned while every pod looks well. doctor passes before each, and fails after it.

use serde_json::{Value, json};

use crate::kube::doctor::{self, expect_sample};
use crate::kube::workload::{Spec, Workload};
use crate::kube::{apply, get, kubectl, text, upgrade};
use crate::support::sessions::{Kind, Session, count_broken};
use crate::support::until;

/// Waits until new sessions with minted ids are all kept, or until many are not.
async fn expect_pinned(workload: &Workload, is_pinned: bool) {
    let is_so = async || {
        let client = workload.client.fresh();
        let broken = count_broken(&client, &Session::open_many(&client, Kind::MintedHeader, 30).await).await;
        (if is_pinned { broken == 0 } else { broken > 5 }).then_some(())
    };
    until(&format!("sessions to be pinned: {is_pinned}"), 60, is_so).await;
}

async fn expect_sound(workload: &Workload) {
    expect_pinned(workload, true).await;
    doctor::expect(&workload.namespace, &[]).await;
}

fn filter(namespace: &str, name: &str, patch: Value) -> Value {
    let (metadata, spec) =
        (json!({ "namespace": namespace, "name": name }), json!({ "priority": 10, "configPatches": [patch] }));
    json!({ "apiVersion": "networking.istio.io/v1alpha3", "kind": "EnvoyFilter", "metadata": metadata, "spec": spec })
}

/// Run one at a time: these break the mesh for everyone.
mod alone {
    use super::*;
    use crate::alone::listeners::listener_changes;
    use crate::support::streams::{Stream, StreamKind};

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn a_caller_that_rejects_our_configuration_is_named() {
        let workload = Spec::new("rejected").replicas(3).deploy().await;
        expect_sound(&workload).await;

        // A socket match needs a name, so the client's proxy rejects each new version of the Service's clusters.
        let place = json!({ "context": "SIDECAR_OUTBOUND", "cluster": { "service": workload.client.host } });
        let value = json!({ "transport_socket_matches": [{ "name": "" }] });
        apply(&[filter(
            "default",
            "bad",
            json!({ "applyTo": "CLUSTER", "match": place, "patch": { "operation": "MERGE", "value": value } }),
        )])
        .await;
        crate::support::pause(3.0).await;
        workload.kubectl("annotate service chat drainkeeper.io/session=header:x-session-id,cookie:other").await;
        let findings = doctor::expect(&workload.namespace, &["config-rejected"]).await;
        assert!(text(&findings[0]["problem"]).contains("default/client call it"), "{findings:?}");
        kubectl("delete envoyfilter -n default bad").await;
        expect_sound(&workload).await;

        // Another team's filter takes one of ours out of one of the client's listeners.
        let chain = json!({ "filter": { "name": "envoy.filters.network.http_connection_manager", "subFilter": { "name": "drainkeeper.pin" } } });
        let place = json!({ "context": "SIDECAR_OUTBOUND", "listener": { "portNumber": 80, "filterChain": chain } });
        let removal = filter(
            "default",
            "removal",
            json!({ "applyTo": "HTTP_FILTER", "match": place, "patch": { "operation": "REMOVE" } }),
        );
        apply(&[removal]).await;
        expect_pinned(&workload, false).await;
        doctor::expect(&workload.namespace, &["config-rejected"]).await;
        kubectl("delete envoyfilter -n default removal").await;
        expect_sound(&workload).await;
    }

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn roots_that_are_missing_or_are_not_the_proxies_own_are_found_and_a_volume_mends_that() {
        let workload = Spec::new("roots").replicas(3).deploy().await;
        expect_sound(&workload).await;
        let changes = listener_changes("default", "client").await;

        // As with global.trustBundleName, or a ClusterTrustBundle.
        upgrade("--set istio.roots.configMap=other-roots").await;
        expect_pinned(&workload, false).await;
        doctor::expect(&workload.namespace, &["never-asks", "no-mesh-roots"]).await;
        expect_sample(r#"fault{kind="no_mesh_roots"} 1"#).await;

        // As with SPIRE, where the ConfigMap has a root that signed none of the proxies' certificates.
        let unrelated =
            get("/api/v1/namespaces/drainkeeper/configmaps/kube-root-ca.crt").await["data"]["ca.crt"].take();
        let metadata = json!({ "namespace": "drainkeeper", "name": "other-roots" });
        apply(&[json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "root-cert.pem": unrelated } })]).await;
        expect_sample(r#"fault{kind="handshakes_refused"} 1"#).await;
        expect_pinned(&workload, false).await;
        doctor::expect(&workload.namespace, &["handshakes-refused", "never-asks"]).await;
        expect_sample(r#"proxies{connected="true"} 0"#).await;

        upgrade("--set istio.roots.volume.configMap.name=istio-ca-root-cert").await;
        expect_sound(&workload).await;
        expect_sample(r#"proxies{connected="false"} 0"#).await;
        assert_eq!(listener_changes("default", "client").await, changes);
    }

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn a_wrong_root_namespace_is_found_whether_it_exists_or_not() {
        let workload = Spec::new("root").replicas(3).deploy().await;
        expect_sound(&workload).await;
        upgrade("--set istio.rootNamespace=not-the-root").await;
        expect_pinned(&workload, false).await;
        expect_sample(r#"fault{kind="no_filters"} 1"#).await;
        doctor::expect(&workload.namespace, &["config-rejected", "no-filters"]).await;

        kubectl("create namespace not-the-root").await;
        expect_sample(r#"fault{kind="no_filters"} 0"#).await;
        expect_sample(r#"proxies{connected="true"} 0"#).await;
        let findings = doctor::expect(&workload.namespace, &["config-rejected", "no-filters"]).await;
        let fix = text(&findings.iter().find(|finding| finding["check"] == "no-filters").unwrap()["fix"]);
        upgrade(&format!("--set {}", fix.rsplit(' ').next().unwrap())).await;
        expect_sound(&workload).await;
    }

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn a_busy_proxy_checks_health_often_and_a_change_of_the_checks_cuts_no_stream() {
        let workload = Spec::new("checks").replicas(3).deploy().await;
        let mut streams = Vec::new();
        for (client, kind) in [
            (&workload.client, StreamKind::WebSocket),
            (&workload.client, StreamKind::Sse),
            (&workload.grpc, StreamKind::Grpc),
        ] {
            streams.push(Stream::open(client, kind).await);
        }
        let changes = listener_changes("default", "client").await;
        let path = "/apis/networking.istio.io/v1alpha3/namespaces/istio-system/envoyfilters/drainkeeper-filters";
        let older = get(path).await["spec"]
            .to_string()
            .replace(r#""no_traffic_healthy_interval":"10s""#, r#""no_traffic_healthy_interval":"2s""#);
        let mut object = filter("istio-system", "drainkeeper-filters", Value::Null);
        object["spec"] = serde_json::from_str(&older).unwrap();
        apply(&[object]).await;
        // The coordinator puts its own back, as an upgrade would.
        for interval in ["2s", "10s"] {
            let has_it = async || {
                let dump = crate::kube::proxy_admin(
                    "default",
                    "client",
                    "config_dump?resource=dynamic_active_clusters&name_regex=drainkeeper",
                )
                .await;
                dump.contains(&format!(r#""no_traffic_healthy_interval": "{interval}""#)).then_some(())
            };
            until(&format!("checks every {interval}"), 60, has_it).await;
        }
        assert_eq!(listener_changes("default", "client").await, changes);
        for stream in &streams {
            assert!(stream.works().await);
        }

        // At the idle pace, its three checks every 10 s would take minutes to add up to this.
        let attempts = async || -> u64 {
            let stats =
                crate::kube::proxy_admin("default", "client", "stats?filter=drainkeeper.health_check.attempt").await;
            stats.trim().rsplit(' ').next().unwrap().parse().unwrap()
        };
        let before = attempts().await;
        Session::open(&workload.client, Kind::Header).await;
        until("frequent checks", 60, async || (attempts().await > before + 40).then_some(())).await;
    }

    #[tokio::test]
    #[ignore = "needs a cluster with Istio; `make test` runs it"]
    async fn a_root_namespace_that_istiod_does_not_watch_and_istios_own_session_filter_are_found() {
        let workload = Spec::new("istiod").replicas(3).deploy().await;
        expect_sound(&workload).await;
        let original = text(&get("/api/v1/namespaces/istio-system/configmaps/istio").await["data"]["mesh"]);
        let set_mesh = async |mesh: &str| {
            let metadata = json!({ "namespace": "istio-system", "name": "istio" });
            apply(&[
                json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "mesh": mesh } }),
            ])
            .await;
        };
        let others = json!([{ "matchExpressions": [{ "key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["istio-system"] }] }]);
        set_mesh(&format!("{original}\ndiscoverySelectors: {others}\n")).await;
        expect_pinned(&workload, false).await;
        doctor::expect(&workload.namespace, &["config-rejected", "no-filters"]).await;
        set_mesh(&original).await;
        expect_sound(&workload).await;

        let set_env = async |change: &str| {
            kubectl(&format!(
                "-n istio-system set env deployment/istiod PILOT_ENABLE_PERSISTENT_SESSION_FILTER{change}"
            ))
            .await;
            kubectl("-n istio-system rollout status deployment/istiod").await;
        };
        let expect_cookie = async |is_wanted: bool| {
            let has_cookie = async || {
                let reply = workload.client.fresh().get("/use").await;
                let has_cookie = reply.header("set-cookie").is_some_and(|it| it.starts_with("drainkeeper="));
                (has_cookie == is_wanted).then_some(())
            };
            until(&format!("Istio's cookie: {is_wanted}"), 90, has_cookie).await;
        };
        set_env("=true").await;
        expect_cookie(true).await;
        doctor::expect(&workload.namespace, &["istio-mode"]).await;
        set_env("-").await;
        expect_cookie(false).await;
        expect_sound(&workload).await;
    }
}
