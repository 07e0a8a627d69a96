//! What only an Istio mesh has.

mod ambient;
mod canary;
mod endpoints;
mod releases;
mod revision;
mod routes;
mod silent;
mod tenants;
mod unready;
