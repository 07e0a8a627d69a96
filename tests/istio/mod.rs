//! What only an Istio mesh has.

mod canary;
mod routes;
mod tenants;
mod unready;
