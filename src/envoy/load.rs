//! Has a plain Envoy report what it has in flight on the pods of each service that has a draining one.
//!
//! That count has what we do not follow: requests that the cache routed, and streams that outlived a replica.

use std::collections::BTreeMap;
use std::time::Duration;

use envoy_types::pb::envoy::service::load_stats::v3::load_reporting_service_server::{
    LoadReportingService, LoadReportingServiceServer,
};
use envoy_types::pb::envoy::service::load_stats::v3::{LoadStatsRequest, LoadStatsResponse};
use envoy_types::pb::google::protobuf;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::health::fallen_behind;
use super::resources::cluster_name;
use crate::drain::fleet::Fleet;
use crate::drain::model::{Name, Protocol};
use crate::store::keeper::Keeper;

const EVERY: Duration = Duration::from_millis(100);
const WITH_NO_DRAIN: Duration = Duration::from_secs(3600);

pub fn service(keeper: Keeper) -> LoadReportingServiceServer<Load> {
    LoadReportingServiceServer::new(Load(keeper))
}

pub struct Load(Keeper);

#[tonic::async_trait]
impl LoadReportingService for Load {
    type StreamLoadStatsStream = ReceiverStream<Result<LoadStatsResponse, Status>>;

    async fn stream_load_stats(
        &self,
        request: Request<Streaming<LoadStatsRequest>>,
    ) -> Result<Response<Self::StreamLoadStatsStream>, Status> {
        let ((sender, orders), keeper, proxy) = (mpsc::channel(4), self.0.clone(), rand::random());
        tokio::spawn(async move {
            serve(&keeper, proxy, request.into_inner(), sender).await;
            keeper.update(|fleet, _| fleet.note_proxy_disconnected(proxy));
        });
        Ok(Response::new(orders.into()))
    }
}

async fn serve(
    keeper: &Keeper,
    proxy: u64,
    mut reports: Streaming<LoadStatsRequest>,
    orders: mpsc::Sender<Result<LoadStatsResponse, Status>>,
) -> Option<()> {
    // The first message only names the proxy. It must not pass for a report that nothing is in flight.
    reports.message().await.ok()??;
    let (mut changes, mut clusters) = (keeper.follow(), BTreeMap::new());
    let mut fallen_behind = std::pin::pin!(fallen_behind(keeper));
    loop {
        let wanted = keeper.read(|fleet, _| draining_clusters(fleet));
        if wanted != clusters {
            if clusters.is_empty() {
                // The proxy's load is unknown until its first report.
                keeper.update(|fleet, now| {
                    fleet.note_load_report(proxy, [], now);
                    fleet.note_proxy_disconnected(proxy);
                });
            }
            clusters = wanted;
            let every = if clusters.is_empty() { WITH_NO_DRAIN } else { EVERY };
            let every = protobuf::Duration { seconds: every.as_secs() as i64, nanos: every.subsec_nanos() as i32 };
            let names = clusters.keys().cloned().collect();
            orders
                .send(Ok(LoadStatsResponse {
                    clusters: names,
                    load_reporting_interval: Some(every),
                    ..Default::default()
                }))
                .await
                .ok()?;
        }
        if clusters.is_empty() {
            keeper.update(|fleet, _| fleet.note_load(proxy, []));
        }
        let mut updates = Vec::new();
        tokio::select! {
            () = &mut fallen_behind => return None,
            _ = changes.recv_many(&mut updates, usize::MAX) => {}
            report = reports.message() => {
                let report = report.ok()??;
                let counts = report.cluster_stats.iter().flat_map(|cluster| {
                    cluster.upstream_locality_stats.iter().filter_map(|stats| {
                        let address = stats.locality.as_ref()?.sub_zone.parse().ok()?;
                        Some((clusters.get(&cluster.cluster_name)?.clone(), address, stats.total_requests_in_progress as u32))
                    })
                });
                keeper.update(|fleet, now| fleet.note_load_report(proxy, counts, now));
            }
        }
    }
}

/// Raw connections are left to the pod's hook, which would count them a second time.
fn draining_clusters(fleet: &Fleet) -> BTreeMap<String, Name> {
    let specs = fleet.pods_being_held().flat_map(|pod| fleet.services_of(pod)).map(|service| &service.spec);
    let ports = specs.flat_map(|spec| spec.ports.iter().map(move |port| (spec, port)));
    let http = ports.filter(|(_, port)| port.protocol != Protocol::Tcp);
    http.map(|(spec, port)| (cluster_name(spec, port), spec.name.clone())).collect()
}
