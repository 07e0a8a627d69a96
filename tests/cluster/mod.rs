//! Runs on a real cluster, behind a plain Envoy and again in an Istio mesh.

mod autoscaler;
mod chart;
mod doctor;
mod eviction;
mod operating;
mod owners;
mod pod_life;
mod questions;
mod reference;
mod restart;
pub mod rollout;
mod trust;
