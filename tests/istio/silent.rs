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

        // Another team's filter takes one of ours out of the client's listeners.
        let chain = json!({ "filter": { "name": "envoy.filters.network.http_connection_manager", "subFilter": { "name": "drainkeeper.pin" } } });
        let place = json!({ "context": "SIDECAR_OUTBOUND", "listener": { "filterChain": chain } });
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
        doctor::expect(&workload.namespace, &["handshakes-refused", "never-asks"]).await;
        expect_sample(r#"fault{kind="handshakes_refused"} 1"#).await;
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
    async fn a_change_of_the_health_checks_cuts_no_stream() {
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
            .replace(r#""no_traffic_healthy_interval":"30s""#, r#""no_traffic_healthy_interval":"2s""#);
        let mut object = filter("istio-system", "drainkeeper-filters", Value::Null);
        object["spec"] = serde_json::from_str(&older).unwrap();
        apply(&[object]).await;
        // The coordinator puts its own back, as an upgrade would.
        for interval in ["2s", "30s"] {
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
    }
}
