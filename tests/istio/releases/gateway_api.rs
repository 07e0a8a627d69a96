//! A canary by hand over two Services, with an HTTPRoute and the setting `group`.

use serde_json::json;

use super::{Release, compare, install_crds};
use crate::kube::workload::Spec;
use crate::kube::{apply, gateway_client};

impl Release {
    fn public_host(&self) -> String {
        format!("{}.example", self.workload.namespace)
    }

    async fn split(&self, percent: usize) {
        let backends = [("chat", 100 - percent), ("chat-canary", percent)];
        let backends = backends.iter().filter(|(_, weight)| *weight > 0);
        let backends: Vec<_> =
            backends.map(|(name, weight)| json!({ "name": name, "port": 80, "weight": weight })).collect();
        let route = |name: &str, parent, hostnames: &[String]| {
            let spec =
                json!({ "parentRefs": [parent], "hostnames": hostnames, "rules": [{ "backendRefs": backends }] });
            self.workload.object("gateway.networking.k8s.io/v1", "HTTPRoute", name, spec)
        };
        apply(&[
            route("mesh", json!({ "group": "", "kind": "Service", "name": "chat", "port": 80 }), &[]),
            route("public", json!({ "namespace": "istio-ingress", "name": "public" }), &[self.public_host()]),
        ])
        .await;
    }
}

#[tokio::test]
#[ignore = "needs a cluster with Istio; `make test` runs it"]
async fn a_canary_by_an_http_route_breaks_no_session_even_when_its_service_is_deleted() {
    install_crds("ISTIO_SRC", "tests/integration/pilot/testdata/gateway-api-crd.yaml").await;
    let listener = json!({ "name": "http", "port": 80, "protocol": "HTTP", "hostname": "*.example", "allowedRoutes": { "namespaces": { "from": "All" } } });
    let address = json!({ "type": "Hostname", "value": "gateway.istio-ingress.svc.cluster.local" });
    apply(&[json!({
        "apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway",
        "metadata": { "namespace": "istio-ingress", "name": "public" },
        "spec": { "gatewayClassName": "istio", "addresses": [address], "listeners": [listener] },
    })])
    .await;

    compare(Spec::new("httproute").set("group", "chat"), async |release: &mut Release| {
        let select = |set: &str| format!("patch service chat -p {}", json!({ "spec": { "selector": { "set": set } } }));
        release.clients[1] = gateway_client(&release.public_host()).await;
        release.workload.kubectl(&select("chat")).await;
        release.split(0).await;
        let old = release.workload.only_pod().await.name;
        release.wait_for_a_route().await;
        release.open_expecting(&old, 0).await;

        release.add_service("chat-canary", json!({ "app": "chat", "set": "next" })).await;
        release.workload.add_pods("next", json!({})).await;
        release.workload.ready_pods(2).await;
        release.wait_for_healthy_clusters().await;
        for percent in [30, 100] {
            release.split(percent).await;
            release.open_expecting(&old, percent).await;
        }
        release.workload.kubectl(&select("next")).await;
        release.wait_for_healthy_clusters().await;
        release.split(0).await;
        release.open_expecting(&old, 100).await;
        release.workload.kubectl("delete service/chat-canary deployment/chat").await;
        release.open_expecting(&old, 100).await;
    })
    .await;
}
