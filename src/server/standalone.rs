//! The coordinator without Kubernetes: services from a file, and everything on one port.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::access::Access;
use super::health::{self, Health};
use super::http::Limits;
use super::tasks::Tasks;
use super::{Audience, Running, Store, file, grpc, http, memory, open_keeper};
use crate::drain::fleet::Policy;
use crate::envoy::ext_proc::Proxies;

pub async fn start(path: &Path, listen: SocketAddr, store: Store, policy: Policy) -> anyhow::Result<Running> {
    let (mut tasks, closing, health) = (Tasks::default(), CancellationToken::new(), Health::default());
    // Report a port that is in use before touching the store. Close it again while the store opens, or proxies would
    // connect and wait.
    drop(http::bind(listen, "--listen").await?);
    let keeper = open_keeper(store, policy, &mut tasks).await?;
    health.watch(keeper.clone());
    tasks.spawn("memory", memory::watch(keeper.clone(), &mut health.modules.lock()));
    tasks.spawn("services file", file::watch::start(path.into(), keeper.clone())?);
    tasks.spawn("endpoint probes", file::probe::run(keeper.clone()));
    let listener = http::bind(listen, "--listen").await?;
    let address = listener.local_addr()?;
    tasks.spawn("clock", keeper.clone().keep_time());
    let mut site = grpc(&keeper, &[Audience::Operators(&Access::Open), Audience::Proxies(Proxies::Plain)]).await?;
    let port = health.port(Limits::STANDALONE);
    site.router = site.router.merge(health::router(health));
    tasks.spawn("server", http::serve(listener, port, None, site, closing.clone()));
    tracing::info!("serving on {address}");
    Ok(Running { keeper, address, tasks, closing, lame_duck: Duration::ZERO })
}
