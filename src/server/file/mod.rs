//! The services file, which stands in for Kubernetes.

mod anchors;
pub mod parse;
pub(super) mod probe;
pub(super) mod watch;
mod yaml;
