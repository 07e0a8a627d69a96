//! Kubernetes: what drainkeeper watches, what it adds to pods, and what it writes back.

pub mod admission;
mod annotation;
pub mod authority;
pub mod cost;
pub mod events;
pub(crate) mod eviction;
pub mod index;
pub mod inject;
pub mod istio;
pub mod lease;
pub mod login;
mod mirror;
pub mod objects;
pub mod plan;
pub mod pod;
pub(crate) mod port_forward;
pub(crate) mod probe;
pub(crate) mod reasons;
mod scan;
pub mod service;
pub mod uninstall;
pub mod watch;
pub mod writer;

use std::collections::BTreeMap;

use crate::drain::model::Name;

/// The label that turns drainkeeper on, for a Service or a pod.
pub const LABEL: &str = "drainkeeper.io/long-drain";
/// What a Service's annotations start with.
pub const PREFIX: &str = "drainkeeper.io/";
/// The name of drainkeeper's own objects, and the value of the labels that it puts on others.
pub const US: &str = "drainkeeper";
/// The name of the Deployment that runs the lifecycle modules, and of its other objects.
pub(crate) const LIFECYCLE: &str = "drainkeeper-lifecycle";

pub type Labels = BTreeMap<String, String>;

/// Whether `labels` have all of `selector`.
pub fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

pub fn name_of(object: &impl kube::ResourceExt) -> Name {
    Name::new(object.namespace().unwrap_or_default(), object.name_any())
}

/// Whether the API server answered with this HTTP status.
pub fn is_status(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// The API server's own sentence, without kube's dump of the whole status.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
        other => other.into(),
    }
}

/// Treats it as success if the object has gone or its namespace is terminating, since nothing is then left to do.
pub fn unless_gone<T>(result: kube::Result<T>) -> anyhow::Result<()> {
    let terminating = |details: &kube::core::response::StatusDetails| {
        details.causes.iter().any(|cause| cause.reason == "NamespaceTerminating")
    };
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 || status.details.as_ref().is_some_and(terminating) => {
            Ok(())
        }
        other => other.map(drop).map_err(plain),
    }
}
