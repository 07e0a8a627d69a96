//! Removes what the coordinator added to the cluster. The chart runs it once the coordinator has gone.

use std::time::Duration;

use anyhow::Context;
use kube::{Client, ResourceExt};
use serde_json::json;

use super::eviction::mark::SAFE_TO_EVICT;
use super::istio::{DRAINING_LABEL, PERSISTENT_SESSION_LABEL};
use super::objects::{Kind, MADE_BY_LABEL};
use super::{cost, name_of};

/// For the stub to leave the proxies before the bodies and the cluster that it names do.
const STUB_LEAD: Duration = Duration::from_secs(2);

pub async fn run(client: &Client) -> anyhow::Result<()> {
    for kind in Kind::MADE.into_iter().rev() {
        let mut names: Vec<_> = kind.marked(client, MADE_BY_LABEL).await?.iter().map(name_of).collect();
        names.sort_by(|a, b| b.name.cmp(&a.name));
        for (at, name) in names.iter().enumerate() {
            kind.delete(client, name).await.with_context(|| format!("{kind:?} {name}"))?;
            if name.name == "drainkeeper-stub" && names.get(at + 1).is_some_and(|next| next.name != name.name) {
                tokio::time::sleep(STUB_LEAD).await;
            }
        }
    }
    for (kind, label) in [(Kind::Pod, DRAINING_LABEL), (Kind::Service, PERSISTENT_SESSION_LABEL)] {
        for object in kind.marked(client, label).await? {
            let (name, uid) = (name_of(&object), object.uid().unwrap_or_default());
            let patched = kind.patch_metadata(client, &name, &uid, json!({ "labels": { label: null } })).await;
            patched.with_context(|| format!("{kind:?} {name}"))?;
        }
    }
    SAFE_TO_EVICT.remove_all(client).await?;
    cost::remove_all(client).await
}
