//! Tests against the real programs. `tests/README.md` says what each group needs.

mod alone;
#[path = "app/service.rs"]
mod app;
mod apps;
mod cluster;
mod envoy;
mod istio;
mod kube;
mod lifecycle;
mod slow;
mod support;
mod tutorial;
