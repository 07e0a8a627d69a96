//! What stickiness costs, as a ratio to a peer in the same run. `docs/performance.md` has the method.

mod crowds;
mod http2;
mod load;
mod mesh;
mod meter;
mod pace;
mod setups;
mod turns;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What runs when no part is named. `mesh` and `waypoint` need a cluster.
const PARTS: [&str; 7] = ["pace", "busy", "new", "grpc", "cookie", "million", "check-ins"];

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

async fn run(part: &str) {
    let backends = futures::future::join_all([(); 4].map(|()| load::backend())).await;
    match part {
        "pace" => pace::behind_a_plain_envoy(&backends).await,
        "busy" => turns::busy_sessions(&backends).await,
        "new" => turns::new_sessions(&backends).await,
        "grpc" => turns::grpc_calls(&backends).await,
        "cookie" => turns::changing_cookies(&backends).await,
        "million" => crowds::a_million_sessions(&backends).await,
        "check-ins" => crowds::check_ins().await,
        "mesh" => mesh::from_a_sidecar().await,
        "waypoint" => mesh::at_a_waypoint().await,
        _ => panic!("there is no part {part:?}; name mesh, waypoint or some of {PARTS:?}"),
    }
}

fn main() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut parts: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if parts.is_empty() {
        parts = PARTS.map(String::from).into();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    parts.iter().for_each(|part| tokio::task::LocalSet::new().block_on(&runtime, run(part)));
}
