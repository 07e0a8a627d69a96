//! Keeps each established session on its pod while Kubernetes and Istio drain it.

pub mod cli;
pub mod cluster;
pub mod drain;
pub mod envoy;
pub mod hook;
pub mod lifecycle;
pub mod server;
pub mod session;
pub mod store;
mod timing;
