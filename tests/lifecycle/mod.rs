//! The modules for the rest of a pod's life, on a cluster.

pub mod jobs;
mod node_gate;
mod restart_guard;
mod startup;
