//! A Deployment and its pods at one moment, as Kubernetes and the coordinator see them.

use anyhow::Context;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, ResourceExt};

use super::detached::DETACHED_LABEL;
use crate::cli::client::{Client, explain};
use crate::cluster::pod::PodInfo;
use crate::cluster::service::{ServiceInfo, is_labelled};
use crate::cluster::{US, plain, selects};
use crate::drain::model::Name;
use crate::server::proto::{self, Drain, ListDrainsRequest, ListServicesRequest};
use crate::session::time::Time;

pub(super) struct Snapshot {
    pub deployment: Deployment,
    /// `replica_sets` and `pods` have all that the Deployment's selector matches, including objects that it does not
    /// own.
    pub replica_sets: Vec<ReplicaSet>,
    pub pods: Vec<Pod>,
    /// These three lists cover the namespace.
    pub services: Vec<Service>,
    pub managed: Vec<proto::Service>,
    pub drains: Vec<Drain>,
}

impl Snapshot {
    pub(super) async fn take(cluster: &kube::Client, coordinator: &mut Client, name: &Name) -> anyhow::Result<Self> {
        let namespace: &str = &name.namespace;
        let found = Api::<Deployment>::namespaced(cluster.clone(), namespace).get_opt(&name.name).await;
        let deployment: Deployment = found.map_err(plain)?.with_context(|| {
            format!("there is no Deployment {name}; see `kubectl get deployments -A`, and give its namespace with -n")
        })?;
        let selector = Selector::try_from(deployment.spec.selector.clone())?;
        let (selected, all) = (ListParams::default().labels_from(&selector), ListParams::default());
        let (replica_sets, pods, services) = tokio::try_join!(
            async { Api::<ReplicaSet>::namespaced(cluster.clone(), namespace).list(&selected).await },
            async { Api::<Pod>::namespaced(cluster.clone(), namespace).list(&selected).await },
            async { Api::<Service>::namespaced(cluster.clone(), namespace).list(&all).await },
        )
        .map_err(plain)?;
        let managed = coordinator.list_services(ListServicesRequest { namespace: namespace.into() }).await;
        let filter = ListDrainsRequest { namespace: namespace.into(), ..Default::default() };
        Ok(Self {
            deployment,
            replica_sets: replica_sets.items,
            pods: pods.items,
            services: services.items,
            managed: managed.map_err(explain)?.into_inner().services,
            drains: coordinator.list_drains(filter).await.map_err(explain)?.into_inner().drains,
        })
    }

    pub(super) fn own_replica_sets(&self) -> impl Iterator<Item = &ReplicaSet> {
        self.replica_sets.iter().filter(|set| is_owned_by(*set, &self.deployment))
    }

    /// The pods that count as the Deployment's replicas.
    pub(super) fn replicas(&self) -> impl Iterator<Item = (&Pod, &ReplicaSet)> {
        let active = |pod: &&Pod| pod.metadata.deletion_timestamp.is_none() && !PodInfo::from(*pod).finished;
        let pods = self.pods.iter().filter(active);
        pods.filter_map(|pod| Some((pod, self.own_replica_sets().find(|set| is_owned_by(pod, *set))?)))
    }

    pub(super) fn detached(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.labels().contains_key(DETACHED_LABEL) && is_owned_by(*pod, &self.deployment))
    }

    /// The detached pods that still take new sessions.
    pub(super) fn undrained(&self) -> impl Iterator<Item = &Pod> {
        self.detached().filter(|pod| pod.metadata.deletion_timestamp.is_none() && self.drain_of(pod).is_none())
    }

    pub(super) fn drain_of(&self, pod: &Pod) -> Option<&Drain> {
        self.drains.iter().find(|drain| Some(&drain.pod_uid) == pod.metadata.uid.as_ref())
    }

    /// The Services that select `pod`, labelled or not.
    pub(super) fn selecting<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (&'a Service, ServiceInfo)> {
        let services = self.services.iter().map(|service| (service, ServiceInfo::from(service)));
        services.filter(|(_, info)| !info.selector.is_empty() && selects(&info.selector, pod.labels()))
    }

    pub(super) fn labelled<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (&'a Service, ServiceInfo)> {
        self.selecting(pod).filter(|(_, info)| is_labelled(&info.labels) == Ok(true))
    }

    /// The Service as the coordinator sees it.
    pub(super) fn managed(&self, service: &ServiceInfo) -> Option<&proto::Service> {
        self.managed.iter().find(|managed| managed.name == service.name.name)
    }

    /// The pod as the coordinator sees it, once for each of its Services.
    pub(super) fn as_managed<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a proto::Pod> {
        let pods = self.managed.iter().flat_map(|service| &service.pods);
        pods.filter(|managed| Some(&managed.uid) == pod.metadata.uid.as_ref())
    }
}

/// When the chart was installed, if the caller may see that.
pub(super) async fn installed_at(cluster: &kube::Client) -> Option<Time> {
    let webhooks = Api::<MutatingWebhookConfiguration>::all(cluster.clone()).get_metadata(US).await.ok()?;
    Some(webhooks.creation_timestamp()?.0.into())
}

fn is_owned_by(object: &impl ResourceExt, owner: &impl ResourceExt) -> bool {
    object.owner_references().iter().any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}
