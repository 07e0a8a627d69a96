//! A pod annotation that both drainkeeper and users set. drainkeeper never changes a user's value.

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{Labels, US, is_status, name_of, unless_gone};
use crate::drain::model::Name;

const PAGE: u32 = 500;

#[derive(Clone, Copy)]
pub(crate) struct SharedAnnotation {
    pub key: &'static str,
    /// Holds a copy of what drainkeeper wrote. A value that differs from the copy is the user's.
    pub copy: &'static str,
}

impl SharedAnnotation {
    /// The value, if drainkeeper wrote it.
    pub(crate) fn ours(self, annotations: &Labels) -> Option<&str> {
        annotations.get(self.key).filter(|value| annotations.get(self.copy) == Some(value)).map(String::as_str)
    }

    /// Changes the value from `from` to `to`. Does nothing if the value is no longer `from`, so a value that the user
    /// has just set is never overwritten.
    pub(crate) async fn swap(
        self,
        client: &Client,
        pod: &Name,
        from: Option<&str>,
        to: Option<&str>,
    ) -> anyhow::Result<()> {
        let pods: Api<Pod> = Api::namespaced(client.clone(), &pod.namespace);
        let params = PatchParams { field_manager: Some(US.into()), ..Default::default() };
        for patch in self.patches(from, to) {
            match pods.patch_metadata(&pod.name, &params, &Patch::<()>::Json(serde_json::from_value(patch)?)).await {
                // The patch's test failed.
                Err(error) if is_status(&error, 422) => {}
                other => return unless_gone(other),
            }
        }
        Ok(())
    }

    /// Removes drainkeeper's values from every pod.
    pub(crate) async fn remove_all(self, client: &Client) -> anyhow::Result<()> {
        let ours = |pod: &PodMetadata| Some((name_of(pod), self.ours(pod.annotations())?.to_owned()));
        for (pod, value) in find_pods(client, ours).await? {
            self.swap(client, &pod, Some(&value), None).await.with_context(|| format!("pod {pod}"))?;
        }
        Ok(())
    }

    /// JSON patches, of which at most one applies.
    fn patches(self, from: Option<&str>, to: Option<&str>) -> Vec<Value> {
        const ALL: &str = "/metadata/annotations";
        let path = |key: &str| format!("{ALL}/{}", key.replace('/', "~1"));
        let change = |key: &str| match to {
            Some(value) => json!({ "op": "add", "path": path(key), "value": value }),
            None => json!({ "op": "remove", "path": path(key) }),
        };
        let unchanged: Value = json!({ "op": "test", "path": path(self.key), "value": from });
        let mut patches: Vec<Value> = vec![json!([unchanged, change(self.key), change(self.copy)])];
        // A pod without the hook may have no annotations at all, and a JSON patch cannot add to a missing map.
        if from.is_none() {
            patches.push(json!([
                { "op": "test", "path": ALL, "value": null },
                { "op": "add", "path": ALL, "value": { self.key: to, self.copy: to } },
            ]));
        }
        patches
    }
}

pub(super) type PodMetadata = PartialObjectMeta<Pod>;

/// What `pick` finds in the metadata of all the cluster's pods, which are read a page at a time.
pub(super) async fn find_pods<T>(client: &Client, pick: impl Fn(&PodMetadata) -> Option<T>) -> kube::Result<Vec<T>> {
    let (pods, mut page) = (Api::<Pod>::all(client.clone()), ListParams::default().limit(PAGE));
    let mut found: Vec<T> = Vec::new();
    loop {
        let listed = pods.list_metadata(&page).await?;
        found.extend(listed.iter().filter_map(&pick));
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(found);
        }
    }
}
