//! The real `drainkeeper serve --file` behind a real Envoy, with no cluster.

mod cache;
mod commands;
mod crowd;
mod limits;
mod listeners;
mod minting;
mod outages;
mod replicas;
pub mod rig;
mod routing;
mod stores;
mod valkey;
