//! Tells when Istio's label on a Service has taken effect.
//!
//! istiod decides whether a terminating pod is `DRAINING` only when the pod's EndpointSlice changes. A new label counts
//! because Kubernetes copies a Service's labels to its slices, which a busy cluster does late.

use std::time::Duration;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use super::PERSISTENT_SESSION_LABEL;
use crate::drain::model::Name;

const POLL: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(5);

/// Returns once each of the Service's slices has the label, or after [`PATIENCE`].
pub(crate) async fn wait_for_label(client: &Client, service: &Name) {
    let slices: Api<EndpointSlice> = Api::namespaced(client.clone(), &service.namespace);
    let unlabelled = ListParams::default().labels(&format!(
        "kubernetes.io/service-name={},endpointslice.kubernetes.io/managed-by=endpointslice-controller.k8s.io,\
         !{PERSISTENT_SESSION_LABEL}",
        service.name
    ));
    let all_labelled = async {
        while !slices.list_metadata(&unlabelled).await.is_ok_and(|list| list.items.is_empty()) {
            sleep(POLL).await;
        }
    };
    if timeout(PATIENCE, all_labelled).await.is_err() {
        tracing::warn!(
            "Service {service}: its EndpointSlices still lack the label {PERSISTENT_SESSION_LABEL}, so gateways and \
             sidecars may lose its draining pods for a while; check kube-controller-manager"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use kube::client::Body;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn it_waits_for_a_late_slice_but_not_for_ever() {
        let lists_if_late_for = async |late: usize| {
            let lists = Arc::new(AtomicUsize::new(0));
            let counter = lists.clone();
            let api_server = tower::service_fn(move |_| {
                let items = Vec::from_iter((counter.fetch_add(1, Relaxed) < late).then(|| json!({ "metadata": {} })));
                let list = json!({ "metadata": {}, "items": items }).to_string();
                std::future::ready(Ok::<_, Infallible>(http::Response::new(Body::from(list.into_bytes()))))
            });
            wait_for_label(&Client::new(api_server, "shop"), &"shop/chat".into()).await;
            lists.load(Relaxed)
        };
        assert_eq!(lists_if_late_for(3).await, 4);
        assert!(lists_if_late_for(usize::MAX).await > 1);
    }
}
