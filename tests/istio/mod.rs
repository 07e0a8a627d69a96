//! What only an Istio mesh has.

mod canary;
mod releases;
mod routes;
mod tenants;
mod unready;
