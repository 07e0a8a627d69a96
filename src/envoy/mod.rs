//! What drainkeeper says to Envoy: the filter chain, ext_proc, and xDS for a proxy outside a mesh.

pub mod ads;
pub mod bootstrap;
pub mod cache;
pub mod chain;
mod check_in;
pub mod ext_proc;
mod framing;
pub(crate) mod health;
mod host;
pub mod load;
pub mod resources;
mod typed;
pub(crate) mod waypoint;
