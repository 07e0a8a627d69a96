//! The objects that drainkeeper makes, and how they are written, found again and removed.

use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{US, is_status, plain, unless_gone};
use crate::drain::model::Name;

/// Not the usual `app.kubernetes.io/managed-by`, which the chart's own objects could come to share.
pub const MADE_BY_LABEL: &str = "drainkeeper.io/made-by";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Pod,
    Service,
    EndpointSlice,
    WorkloadEntry,
    EnvoyFilter,
}

impl Kind {
    pub const MADE: [Self; 4] = [Self::Service, Self::EndpointSlice, Self::WorkloadEntry, Self::EnvoyFilter];

    pub fn resource(self) -> ApiResource {
        let (group, version, plural) = match self {
            Self::Pod => ("", "v1", "pods"),
            Self::Service => ("", "v1", "services"),
            Self::EndpointSlice => ("discovery.k8s.io", "v1", "endpointslices"),
            Self::WorkloadEntry => ("networking.istio.io", "v1beta1", "workloadentries"),
            Self::EnvoyFilter => ("networking.istio.io", "v1alpha3", "envoyfilters"),
        };
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, &format!("{self:?}")), plural)
    }

    fn api(self, client: &Client, name: &Name) -> Api<DynamicObject> {
        Api::namespaced_with(client.clone(), &name.namespace, &self.resource())
    }

    /// Lists the objects whose `label` is `drainkeeper`. Empty if the cluster has no such kind or we may not list it.
    pub async fn marked(self, client: &Client, label: &str) -> kube::Result<Vec<DynamicObject>> {
        Ok(self.marked_if_allowed(client, label).await?.unwrap_or_default())
    }

    /// Like [`Self::marked`], but `None` if we may not list the kind.
    pub(crate) async fn marked_if_allowed(
        self,
        client: &Client,
        label: &str,
    ) -> kube::Result<Option<Vec<DynamicObject>>> {
        let all: Api<DynamicObject> = Api::all_with(client.clone(), &self.resource());
        match all.list(&ListParams::default().labels(&format!("{label}={US}"))).await {
            Err(error) if is_status(&error, 403) => Ok(None),
            Err(error) if is_status(&error, 404) => Ok(Some(Vec::new())),
            listed => listed.map(|list| Some(list.items)),
        }
    }

    pub async fn delete(self, client: &Client, name: &Name) -> anyhow::Result<()> {
        unless_gone(self.api(client, name).delete(&name.name, &DeleteParams::default()).await)
    }

    /// Changes the labels or annotations of a user's object, unless another has taken its name.
    pub async fn patch_metadata(
        self,
        client: &Client,
        name: &Name,
        uid: &str,
        mut metadata: Value,
    ) -> anyhow::Result<()> {
        metadata["uid"] = uid.into();
        let params = PatchParams { field_manager: Some(US.into()), ..Default::default() };
        unless_gone(
            self.api(client, name).patch(&name.name, &params, &Patch::Merge(json!({ "metadata": metadata }))).await,
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub kind: Kind,
    pub name: Name,
    pub body: Value,
}

impl Object {
    pub fn new(kind: Kind, name: Name, mut body: Value) -> Self {
        let resource = kind.resource();
        (body["apiVersion"], body["kind"]) = (resource.api_version.into(), resource.kind.into());
        body["metadata"]["name"] = name.name.as_str().into();
        body["metadata"]["labels"][MADE_BY_LABEL] = US.into();
        Self { kind, name, body }
    }

    /// Sets the object's owner. The garbage collector then removes the object if we fail to, and after a restart the
    /// owner shows which pod or Service it was made for.
    pub fn owned_by(mut self, kind: &str, name: &str, uid: &str) -> Self {
        self.body["metadata"]["ownerReferences"] =
            json!([{ "apiVersion": "v1", "kind": kind, "name": name, "uid": uid }]);
        self
    }

    pub async fn apply(&self, client: &Client) -> anyhow::Result<()> {
        // Force only the EnvoyFilters, which are ours alone. Any other object's name could be a user's, and then the
        // write must fail.
        let params = PatchParams { force: self.kind == Kind::EnvoyFilter, ..PatchParams::apply(US) };
        match self.kind.api(client, &self.name).patch(&self.name.name, &params, &Patch::Apply(&self.body)).await {
            // For an apply, 404 means that the namespace or the kind is missing. Either may appear later, so fail and
            // retry.
            Err(error) if is_status(&error, 404) => Err(plain(error)),
            other => unless_gone(other),
        }
    }
}
