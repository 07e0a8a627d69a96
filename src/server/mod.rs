//! The coordinator process: its wiring, its listeners, and the gRPC API.

mod access;
mod api;
mod certificates;
mod collisions;
mod convert;
pub mod file;
mod following;
mod health;
mod hook_tokens;
mod hooks;
mod http;
pub mod in_cluster;
pub(crate) mod lifecycle;
mod lookup;
mod memory;
mod metrics;
#[cfg(test)]
mod mock_reviews;
mod modules;
mod self_check;
mod sparingly;
pub mod standalone;
pub mod tasks;
mod throttle;
mod tls;

/// The types, client and server of `proto/`.
pub mod proto {
    tonic::include_proto!("drainkeeper.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

use std::path::PathBuf;
use std::time::Duration;

use axum::Router;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use self::access::Access;
use self::http::Site;
use self::tasks::Tasks;
use crate::cluster::authority::provider;
use crate::drain::fleet::Policy;
use crate::envoy::ext_proc::{Processor, Proxies};
use crate::envoy::{self, ads, cache, load};
use crate::store::embedded::Embedded;
use crate::store::keeper::Keeper;
use crate::store::valkey;
use crate::timing::HEALTH_CHECK_INTERVAL;

/// The time left at shutdown for calls that were in flight when the listeners closed, and for giving up the Lease.
const LAST_CALLS: Duration = Duration::from_millis(500);
/// How long a replica that is stopping follows the requests that it has. Streams may well outlast it.
const FOLLOW_FOR: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum Store {
    Memory,
    Embedded(PathBuf),
    Shared(valkey::Address),
}

/// A coordinator that is serving. Dropping it stops it.
pub struct Running {
    pub keeper: Keeper,
    /// Where the API is.
    pub address: std::net::SocketAddr,
    pub tasks: Tasks,
    /// Closes the listeners, and has callers make their next connection elsewhere.
    closing: CancellationToken,
    /// How long callers may still be sent here after the signal to stop.
    lame_duck: Duration,
}

impl Running {
    /// Hands the work to the other replicas, in stages. `hurry` cuts the waiting short.
    pub async fn stop(self, hurry: impl Future<Output = ()>) {
        let stages = async {
            if self.keeper.read(|fleet, _| fleet.replicas()) > 1 {
                // The health check now tells proxies to use another replica. The listeners stay open for calls in
                // flight.
                self.keeper.stopping().cancel();
                sleep(self.lame_duck.max(HEALTH_CHECK_INTERVAL * 2)).await;
                let idle = async {
                    while self.keeper.read(|fleet, _| fleet.open_requests()) > 0 {
                        sleep(Duration::from_millis(50)).await;
                    }
                };
                let _ = timeout(FOLLOW_FOR, idle).await;
                self.closing.cancel();
                sleep(LAST_CALLS).await;
            } else if !self.lame_duck.is_zero() {
                self.closing.cancel();
                sleep(LAST_CALLS).await;
            }
        };
        tokio::select! {
            () = stages => {}
            () = hurry => {}
        }
        self.keeper.leave().await;
    }
}

async fn open_keeper(store: Store, policy: Policy, tasks: &mut Tasks) -> anyhow::Result<Keeper> {
    match store {
        Store::Memory => {
            tracing::warn!("sessions are kept in memory only; give --state-dir to keep them across a restart");
            Ok(Keeper::in_memory(policy))
        }
        Store::Embedded(dir) => {
            let (store, (keeper, journal)) =
                Embedded::open_with(&dir, |contents| Keeper::with_records(policy, contents))?;
            tasks.spawn("store", store.run(journal));
            Ok(keeper)
        }
        Store::Shared(address) => {
            // The Valkey client uses the process's default TLS provider.
            let _ = provider().as_ref().clone().install_default();
            let (keeper, link) = tasks.during(valkey::open(address, policy)).await??;
            tasks.spawn("store", link);
            Ok(keeper)
        }
    }
}

/// Who a listener is for.
#[derive(Clone, Copy)]
enum Audience<'a> {
    Operators(&'a Access),
    Proxies(Proxies),
}

/// The gRPC services for `audiences`, with health and reflection.
async fn grpc(keeper: &Keeper, audiences: &[Audience<'_>]) -> anyhow::Result<Site> {
    let (reporter, health) = tonic_health::server::health_reporter();
    let (mut routes, mut plain, mut processor) = (Routes::new(health), Router::new(), None);
    for audience in audiences {
        routes = match audience {
            Audience::Operators(access) => {
                reporter.set_serving::<proto::drains_server::DrainsServer<api::Api>>().await;
                let reflection = || {
                    tonic_reflection::server::Builder::configure()
                        .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                };
                let routes = routes.add_service(api::service(keeper.clone(), (*access).clone()));
                let routes = routes.add_service(lookup::service(keeper.clone(), (*access).clone()));
                routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?)
            }
            Audience::Proxies(proxies) => {
                plain = cache::router(keeper.clone(), *proxies).merge(envoy::health::router(keeper.clone()));
                // A proxy that was set up by an older release uses gRPC's health check.
                let (stopping, reporter) = (keeper.stopping().clone(), reporter.clone());
                tokio::spawn(async move {
                    stopping.cancelled().await;
                    reporter.set_service_status("", ServingStatus::NotServing).await;
                });
                processor = Some(Processor { keeper: keeper.clone(), proxies: *proxies });
                match proxies {
                    Proxies::Plain => {
                        routes.add_service(ads::service(keeper.clone())).add_service(load::service(keeper.clone()))
                    }
                    Proxies::Mesh => routes,
                }
            }
        };
    }
    Ok(Site { router: routes.prepare().into_axum_router().merge(plain), processor })
}
