//! Everything that the checks look at, read once with the caller's own rights.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use kube::Client;
use serde::Deserialize;
use serde_json::Value;

use super::dry_run::{self, DryRun};
use super::proxy_admin::{self, ProxyState};
use crate::cli::client::{Connection, explain};
use crate::cli::raw_api::{get, list};
use crate::cluster::istio::ambient::{ZTUNNEL, ztunnel_namespaces};
use crate::cluster::istio::{APP_LABEL, DEFAULT_ROOT_NAMESPACE, ISTIOD};
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, PREFIX, is_status, plain, selects};
use crate::drain::faults::FaultKind;
use crate::drain::model::Name;
use crate::server::in_cluster::WEBHOOK_PORT;
use crate::server::proto::{ListDrainsRequest, ListServicesRequest, Service};
use crate::session::settings::Settings;

/// The kinds that are read, by their API and their plural.
const KINDS: [(&str, &str); 16] = [
    ("api/v1", "pods"),
    ("api/v1", "services"),
    ("api/v1", "namespaces"),
    ("api/v1", "nodes"),
    ("api/v1", "resourcequotas"),
    ("apis/apps/v1", "deployments"),
    ("apis/apps/v1", "statefulsets"),
    ("apis/networking.k8s.io/v1", "networkpolicies"),
    ("apis/networking.k8s.io/v1", "ingresses"),
    ("apis/networking.istio.io/v1beta1", "destinationrules"),
    ("apis/networking.istio.io/v1beta1", "sidecars"),
    ("apis/networking.istio.io/v1beta1", "virtualservices"),
    ("apis/networking.istio.io/v1alpha3", "envoyfilters"),
    ("apis/gateway.networking.k8s.io/v1", "httproutes"),
    ("apis/karpenter.sh/v1", "nodepools"),
    ("apis/flagger.app/v1beta1", "canaries"),
];
const AUTOSCALER_STATUS: &str = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status";

#[derive(Default)]
pub struct Survey {
    pub in_cluster: bool,
    /// The namespace to check, or empty for all namespaces.
    pub namespace: String,
    /// The services as the coordinator sees them.
    pub services: Vec<Service>,
    /// Why the coordinator could not be asked, if it could not.
    pub no_coordinator: Option<String>,
    pub objects: BTreeMap<&'static str, Vec<Value>>,
    /// Kinds that could not be listed, and why.
    pub unread: BTreeMap<&'static str, String>,
    /// Whether cluster-autoscaler runs, even if its pod and flags are not visible.
    pub autoscaled: bool,
    /// The names of the coordinator's faults.
    pub faults: Vec<String>,
    /// Whether the API server gets an answer from the lifecycle modules' webhooks, if that could be tried.
    pub reaches_modules: Option<bool>,
    /// What each istiod says that its version is, by its pod.
    pub istiod_versions: BTreeMap<Name, String>,
    /// What each of the mesh's proxies has, by its pod, or why it could not be asked.
    pub proxies: BTreeMap<Name, Result<ProxyState, String>>,
    /// What a new pod of each Service would get.
    pub dry_runs: BTreeMap<Name, DryRun>,
}

impl Survey {
    pub async fn take(connection: &Connection, namespace: String) -> anyhow::Result<Self> {
        let ask = async {
            let mut coordinator = connection.open().await?;
            let services = coordinator.list_services(ListServicesRequest { namespace: namespace.clone() }).await;
            let request = ListDrainsRequest { namespace: namespace.clone(), ..Default::default() };
            let faults = coordinator.list_drains(request).await.map_err(explain)?.into_inner().faults;
            let faults: Vec<String> = faults.into_iter().map(|fault| fault.kind).collect();
            anyhow::Ok((services.map_err(explain)?.into_inner().services, faults))
        };
        let mut survey = match ask.await {
            Ok((services, faults)) => Self { services, faults, namespace, ..Self::default() },
            Err(error) => Self { no_coordinator: Some(format!("{error:#}")), namespace, ..Self::default() },
        };
        let Some(client) = connection.cluster().await? else { return Ok(survey) };
        survey.in_cluster = true;
        let lists = futures::future::join_all(KINDS.map(|(api, kind)| list(&client, format!("/{api}/{kind}")))).await;
        for ((api, kind), listed) in KINDS.into_iter().zip(lists) {
            let objects = match listed {
                Ok(objects) => objects,
                Err(error) if is_status(&error, 404) => Vec::new(),
                Err(error) => {
                    survey.unread.insert(kind, plain(error).to_string());
                    list(&client, format!("/{api}/namespaces/{}/{kind}", survey.namespace)).await.unwrap_or_default()
                }
            };
            survey.objects.insert(kind, objects);
        }
        survey.autoscaled = get(&client, AUTOSCALER_STATUS).await.is_ok();
        survey.read_meshes(&client).await;
        (survey.reaches_modules, survey.istiod_versions, survey.proxies, survey.dry_runs) = tokio::join!(
            dry_run::probe_modules(&survey, &client),
            proxy_admin::istiod_versions(&survey, &client),
            proxy_admin::inspect_all(&survey, &client),
            dry_run::try_all(&survey, &client),
        );
        Ok(survey)
    }

    /// Reads each istiod's ConfigMap, and puts its parsed mesh configuration in the field `mesh`.
    async fn read_meshes(&mut self, client: &Client) {
        let config_map = |istiod: &Value| match text(&istiod["metadata"]["labels"]["istio.io/rev"]) {
            "" | "default" => Name::new(name_of(istiod).namespace, "istio"),
            revision => Name::new(name_of(istiod).namespace, format!("istio-{revision}")),
        };
        for name in self.istiods().map(config_map).collect::<BTreeSet<Name>>() {
            match get(client, &format!("/api/v1/namespaces/{}/configmaps/{}", name.namespace, name.name)).await {
                Ok(mut map) => {
                    map["mesh"] = serde_saphyr::from_str(text(&map["data"]["mesh"])).unwrap_or_default();
                    self.objects.entry("configmaps").or_default().push(map);
                }
                Err(error) if is_status(&error, 404) => {}
                Err(error) => drop(self.unread.insert("configmaps", plain(error).to_string())),
            }
        }
    }

    /// Each mesh configuration, and the name of its ConfigMap.
    pub fn meshes(&self) -> impl Iterator<Item = (Name, &Value)> {
        self.all("configmaps").filter(|map| map["mesh"].is_object()).map(|map| (name_of(map), &map["mesh"]))
    }

    /// One of the chart's Deployments.
    pub fn own_deployment(&self, name: &str) -> Option<&Value> {
        self.find("deployments", &Name::new(name_of(self.coordinators().next()?).namespace, name))
    }

    pub fn has_fault(&self, kind: FaultKind) -> bool {
        self.faults.iter().any(|fault| fault == kind.name())
    }

    pub fn istiods(&self) -> impl Iterator<Item = &Value> + Clone {
        self.all("pods").filter(|pod| is_istiod(pod) && stays(pod))
    }

    pub fn has_ztunnel(&self) -> bool {
        let candidates = self.all("pods").filter(|pod| pod["metadata"]["labels"][APP_LABEL] == ZTUNNEL);
        candidates.map(name_of).any(|pod| ztunnel_namespaces(self.root_namespace()).contains(&pod.namespace.as_str()))
    }

    /// Whether the coordinator works with Istio. False if its pods could not be read.
    pub fn uses_istio(&self) -> bool {
        let words = self.coordinators().flat_map(containers).flat_map(|container| items(&container["args"]));
        self.coordinators().next().is_some() && !words.map(text).collect::<Vec<_>>().contains(&"--no-istio")
    }

    /// Istio's root namespace, as the coordinator was told it.
    pub fn root_namespace(&self) -> &str {
        self.flag("istio-root-namespace").next().unwrap_or(DEFAULT_ROOT_NAMESPACE)
    }

    /// The chart's `istio.namespaces`. Empty for the whole mesh.
    pub fn limited_to(&self) -> Vec<&str> {
        self.flag("istio-namespaces").collect()
    }

    /// The namespaces that get the EnvoyFilters. There is at least one.
    pub fn filter_namespaces(&self) -> Vec<&str> {
        Some(self.limited_to()).filter(|names| !names.is_empty()).unwrap_or_else(|| vec![self.root_namespace()])
    }

    pub fn cluster_domain(&self) -> &str {
        self.flag("cluster-domain").next().unwrap_or("cluster.local")
    }

    /// The number of the coordinator's port that the API server and the hooks call.
    pub fn webhook_port(&self) -> u64 {
        self.flag("webhook-port").next().and_then(|port| port.parse().ok()).unwrap_or(WEBHOOK_PORT.into())
    }

    /// The workloads of one kind whose pods the Service selects.
    pub fn workloads_of<'a>(&'a self, kind: &str, service: &'a Name) -> impl Iterator<Item = &'a Value> + use<'a> {
        let selector: Labels =
            self.find("services", service).map(|it| map(&it["spec"]["selector"])).unwrap_or_default();
        self.in_namespace(kind, &service.namespace).filter(move |workload| {
            !selector.is_empty() && selects(&selector, &map(&workload["spec"]["template"]["metadata"]["labels"]))
        })
    }

    /// How to give a Service `setting`, which is `KEY=VALUE`.
    pub fn how_to_set(&self, service: &Name, setting: &str) -> String {
        if !self.in_cluster {
            return format!("in the services file, set {}", setting.replacen('=', ": ", 1));
        }
        format!("kubectl -n {} annotate --overwrite service {} {PREFIX}{setting}", service.namespace, service.name)
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> + Clone + use<'_> {
        self.objects.get(kind).into_iter().flatten()
    }

    pub fn in_namespace<'a>(
        &'a self,
        kind: &str,
        namespace: &'a str,
    ) -> impl Iterator<Item = &'a Value> + Clone + use<'a> {
        self.all(kind).filter(move |object| object["metadata"]["namespace"] == namespace)
    }

    pub fn find(&self, kind: &str, name: &Name) -> Option<&Value> {
        self.all(kind).find(|object| name_of(object) == *name)
    }

    /// The pods of a service that are not on their way out.
    pub fn pods_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Value> + Clone {
        let serves =
            |pod: &&Value| service.pods.iter().any(|ours| !ours.draining && pod["metadata"]["name"] == *ours.name);
        self.in_namespace("pods", &service.namespace).filter(serves)
    }

    pub fn coordinators(&self) -> impl Iterator<Item = &Value> + Clone {
        self.all("pods").filter(|pod| {
            let labels = &pod["metadata"]["labels"];
            labels["app.kubernetes.io/name"] == "drainkeeper"
                && labels["app.kubernetes.io/component"] == "coordinator"
                && stays(pod)
        })
    }

    /// The values of one of the coordinator's flags.
    pub fn flag<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.coordinators().take(1).flat_map(move |pod| flag(pod, name))
    }
}

pub fn parse_service(service: &Value) -> Option<ServiceInfo> {
    core::Service::deserialize(service).ok().as_ref().map(ServiceInfo::from)
}

pub fn settings_of(service: &Service) -> Settings {
    Settings::try_from(BTreeMap::from_iter(service.settings.clone())).unwrap_or_default()
}

/// Whether the object is not being deleted.
pub fn stays(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_null()
}

/// Of a pod or a Deployment.
pub fn is_istiod(object: &Value) -> bool {
    object["metadata"]["labels"][APP_LABEL] == ISTIOD
}

pub fn is_ready(pod: &Value) -> bool {
    items(&pod["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True")
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

pub fn name_of(object: &Value) -> Name {
    Name::new(text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

pub fn map(value: &Value) -> Labels {
    serde_json::from_value(value.clone()).unwrap_or_default()
}

pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    items(&pod["spec"]["containers"]).chain(items(&pod["spec"]["initContainers"]))
}

/// A sidecar, a gateway or a waypoint. ztunnel's container has the same name.
pub fn has_proxy(pod: &Value) -> bool {
    containers(pod).any(|container| container["name"] == crate::cluster::inject::PROXY)
        && pod["metadata"]["labels"][APP_LABEL] != ZTUNNEL
}

/// The values that a pod's containers are given as `--NAME=VALUE`.
pub fn flag<'a>(pod: &'a Value, name: &'a str) -> impl Iterator<Item = &'a str> {
    let words = containers(pod).flat_map(|container| items(&container["command"]).chain(items(&container["args"])));
    words.filter_map(move |word| text(word).strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
}
