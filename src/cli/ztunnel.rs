//! Says when ztunnel will not honour the drain of a pod that is still running.

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ListParams;
use kube::{Api, Client};

use crate::cluster::istio::ambient::{ZTUNNEL, ztunnel_namespaces};
use crate::cluster::istio::{APP_LABEL, DEFAULT_ROOT_NAMESPACE};
use crate::cluster::pod::PodInfo;
use crate::cluster::selects;
use crate::cluster::service::{ServiceInfo, is_labelled};

/// `None` also if the caller may not read what would tell.
pub async fn warning(client: &Client, namespace: &str, pod: &str) -> Option<String> {
    let pod = PodInfo::from(&Api::<Pod>::namespaced(client.clone(), namespace).get(pod).await.ok()?);
    if pod.deletion.is_some() || !(pod.is_ambient || is_running(client).await) {
        return None;
    }
    let services = Api::<Service>::namespaced(client.clone(), namespace).list(&ListParams::default()).await.ok()?;
    let is_balanced = |service: &ServiceInfo| {
        is_labelled(&service.labels) == Ok(true)
            && !service.selector.is_empty()
            && selects(&service.selector, &pod.labels)
            && !service.has_waypoint()
    };
    let names: Vec<String> =
        services.iter().map(ServiceInfo::from).filter(is_balanced).map(|it| it.name.name).collect();
    (!names.is_empty()).then(|| {
        format!(
            "ztunnel does not honour the drain of a running pod: callers in ambient mode still open connections to {} \
             through the Service {}, and those do not hold it. Give the Service a waypoint, as `drainkeeper doctor` shows; \
             or, if the pod has the hook, delete it",
            pod.name,
            names.join(", ")
        )
    })
}

/// The command does not know Istio's root namespace, so it looks everywhere. It also looks in each usual namespace, for a
/// user who may not list the whole cluster's pods.
async fn is_running(client: &Client) -> bool {
    let labelled = ListParams::default().labels(&format!("{APP_LABEL}={ZTUNNEL}")).limit(1);
    let has_one = async |pods: Api<Pod>| pods.list_metadata(&labelled).await.is_ok_and(|pods| !pods.items.is_empty());
    let usual = ztunnel_namespaces(DEFAULT_ROOT_NAMESPACE).map(|namespace| Api::namespaced(client.clone(), namespace));
    futures::future::join_all(usual.into_iter().chain([Api::all(client.clone())]).map(has_one)).await.contains(&true)
}
