//! Runs on both clusters, one test at a time: these take the time, or disturb the whole cluster.

pub mod faults;
mod install;
pub mod listeners;
mod promptness;
mod single;
mod uninstall;
