//! Services, their pods, and the drain of each. Facts and time go in and decisions come out; there is no I/O.
//!
//! The public modules hold the types that cross the core's boundary, and [`fleet::Fleet`] is the way in. The private
//! modules are the core's parts, which `ARCHITECTURE.md` describes.

pub mod caching;
pub mod exchange;
pub(crate) mod faults;
pub mod fleet;
pub mod holding;
pub(crate) mod lease_board;
pub mod model;
pub mod output;
pub mod placement;
pub(crate) mod record;
pub mod replica;
pub mod state;
pub mod status;

mod coordinator;
mod drains;
mod peers;
mod policy;
mod scope;
#[cfg(test)]
mod tests;
mod topology;
pub(crate) mod tunnels;
