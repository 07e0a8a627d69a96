//! The real `drainkeeper serve --file` behind a real Envoy, with no cluster.

mod cache;
mod commands;
mod crowd;
mod faults;
mod groups;
mod ids;
mod leases;
mod limits;
mod listeners;
mod minting;
mod outages;
mod relay;
mod replicas;
pub mod rig;
mod routing;
mod site;
mod stores;
mod upgrade;
mod valkey;
