//! Everything that the checks look at, read once with the caller's own rights.

use std::collections::BTreeMap;

use kube::Client;
use serde_json::Value;

use crate::cli::client::{Connection, explain};
use crate::cluster::{Labels, is_status, plain};
use crate::drain::model::Name;
use crate::server::proto::{ListServicesRequest, Service};

/// The kinds that are read, by their API and their plural.
const KINDS: [(&str, &str); 15] = [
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
}

impl Survey {
    pub async fn take(connection: &Connection, namespace: String) -> anyhow::Result<Self> {
        let ask = async {
            let request = ListServicesRequest { namespace: namespace.clone() };
            anyhow::Ok(connection.open().await?.list_services(request).await.map_err(explain)?.into_inner().services)
        };
        let mut survey = match ask.await {
            Ok(services) => Self { services, namespace, ..Self::default() },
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
        Ok(survey)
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
        let stays =
            |pod: &&Value| service.pods.iter().any(|ours| !ours.draining && pod["metadata"]["name"] == *ours.name);
        self.in_namespace("pods", &service.namespace).filter(stays)
    }

    pub fn coordinators(&self) -> impl Iterator<Item = &Value> + Clone {
        self.all("pods").filter(|pod| {
            let labels = &pod["metadata"]["labels"];
            labels["app.kubernetes.io/name"] == "drainkeeper"
                && labels["app.kubernetes.io/component"] == "coordinator"
                && pod["metadata"]["deletionTimestamp"].is_null()
        })
    }

    /// The values of one of the coordinator's flags.
    pub fn flag<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.coordinators().take(1).flat_map(move |pod| flag(pod, name))
    }
}

async fn get(client: &Client, path: &str) -> kube::Result<Value> {
    client.request(http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?).await
}

async fn list(client: &Client, path: String) -> kube::Result<Vec<Value>> {
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let mut page = get(client, &format!("{path}?limit=500&continue={next}")).await?;
        next = percent_encoding::utf8_percent_encode(
            text(&page["metadata"]["continue"]),
            percent_encoding::NON_ALPHANUMERIC,
        )
        .to_string();
        for mut object in page["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
            // Drop `managedFields`, which is about half of an object's size.
            object["metadata"]["managedFields"].take();
            objects.push(object);
        }
        if next.is_empty() {
            return Ok(objects);
        }
    }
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

/// A sidecar, or a gateway.
pub fn has_proxy(pod: &Value) -> bool {
    containers(pod).any(|container| container["name"] == crate::cluster::inject::PROXY)
}

/// The values that a pod's containers are given as `--NAME=VALUE`.
pub fn flag<'a>(pod: &'a Value, name: &'a str) -> impl Iterator<Item = &'a str> {
    let words = containers(pod).flat_map(|container| items(&container["command"]).chain(items(&container["args"])));
    words.filter_map(move |word| text(word).strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
}
