//! The ADS server (state of the world) for a plain Envoy.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use envoy_types::pb::envoy::config::core::v3::node::UserAgentVersionType;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server::{
    AggregatedDiscoveryService, AggregatedDiscoveryServiceServer,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::google::protobuf::Any;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::health::fallen_behind;
use super::resources::{self, Inputs, Snapshot};
use crate::drain::faults::FaultKind;
use crate::session::time::Time;
use crate::store::keeper::Keeper;

/// A fault is shown for a minute, so one that lasts is noted again this often.
const REMIND_OF_REJECTION: std::time::Duration = std::time::Duration::from_secs(10);

pub fn service(keeper: Keeper) -> AggregatedDiscoveryServiceServer<Ads> {
    AggregatedDiscoveryServiceServer::new(Ads(keeper))
}

pub struct Ads(Keeper);

#[tonic::async_trait]
impl AggregatedDiscoveryService for Ads {
    type StreamAggregatedResourcesStream = ReceiverStream<Result<DiscoveryResponse, Status>>;
    type DeltaAggregatedResourcesStream = tokio_stream::Empty<Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let (sender, responses) = mpsc::channel(16);
        tokio::spawn(serve(self.0.clone(), request.into_inner(), sender));
        Ok(Response::new(responses.into()))
    }

    async fn delta_aggregated_resources(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented("delta xDS is not served; set api_type: GRPC, as `drainkeeper envoy-bootstrap` does"))
    }
}

async fn serve(
    keeper: Keeper,
    mut requests: Streaming<DiscoveryRequest>,
    responses: mpsc::Sender<Result<DiscoveryResponse, Status>>,
) -> Option<()> {
    let mut changes = keeper.follow();
    let mut proxy = Proxy { table_id: keeper.table_id(), ..Proxy::default() };
    let everything = |proxy: &Proxy| {
        resources::all_resources(&keeper.read(|fleet, _| Inputs::of_all(fleet)), proxy.minor.unwrap_or(u32::MAX))
    };
    let mut fallen_behind = std::pin::pin!(fallen_behind(&keeper));
    let mut reminder = tokio::time::interval(REMIND_OF_REJECTION);
    reminder.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let mut updates = Vec::new();
        let pushes = tokio::select! {
            () = &mut fallen_behind => return None,
            _ = reminder.tick(), if !proxy.rejected.is_empty() => {
                keeper.update(|fleet, now| fleet.note_fault(FaultKind::ConfigRejected, now));
                Vec::new()
            }
            request = requests.message() => {
                let request = request.ok()??;
                if proxy.subscriptions.is_empty() && proxy.served_by_stranger(&request) {
                    tracing::warn!("a proxy was routing before this session table began; drains wait out idle-timeout");
                    keeper.update(|fleet, now| fleet.note_gap(Time(0), now));
                }
                if proxy.subscribe(request) { proxy.push_all(everything(&proxy)) } else { Vec::new() }
            }
            _ = changes.recv_many(&mut updates, usize::MAX) => {
                if updates.iter().any(|update| update.settings_changed) {
                    proxy.push_all(everything(&proxy))
                } else {
                    let services: BTreeSet<_> = updates.iter().flat_map(|update| &update.services).collect();
                    proxy.push_parts(resources::endpoint_resources(&keeper.read(|fleet, _| Inputs::of(fleet, services))))
                }
            }
        };
        for response in pushes {
            responses.send(Ok(response)).await.ok()?;
        }
    }
}

/// What one proxy has asked for and been sent.
#[derive(Default)]
struct Proxy {
    table_id: String,
    /// Envoy's minor version.
    minor: Option<u32>,
    pushes: u64,
    subscriptions: HashMap<String, Subscription>,
    /// The types of which it has rejected the last push.
    rejected: BTreeSet<String>,
}

#[derive(Default)]
struct Subscription {
    names: BTreeSet<String>,
    sent: Option<BTreeMap<String, Any>>,
}

impl Proxy {
    /// A reconnecting proxy names the version that it has, which tells whose sessions it has been routing.
    fn served_by_stranger(&self, request: &DiscoveryRequest) -> bool {
        !request.version_info.is_empty() && !request.version_info.starts_with(&self.table_id)
    }

    /// Returns whether the proxy wants anything else than before.
    fn subscribe(&mut self, request: DiscoveryRequest) -> bool {
        if let Some(UserAgentVersionType::UserAgentBuildVersion(build)) =
            request.node.and_then(|node| node.user_agent_version_type)
        {
            self.minor = build.version.map(|version| version.minor_number);
        }
        if let Some(error) = &request.error_detail {
            tracing::error!(kind = request.type_url, "a proxy refused its configuration: {:?}", error.message);
        }
        if !resources::types().iter().any(|(url, _)| *url == request.type_url) {
            return false;
        }
        if request.error_detail.is_some() {
            self.rejected.insert(request.type_url.clone());
        } else {
            self.rejected.remove(&request.type_url);
        }
        let subscription = self.subscriptions.entry(request.type_url).or_default();
        let before = std::mem::replace(&mut subscription.names, request.resource_names.into_iter().collect());
        subscription.sent.is_none() || before != subscription.names
    }

    fn push_all(&mut self, mut snapshot: Snapshot) -> Vec<DiscoveryResponse> {
        let mut responses = Vec::new();
        let mut parent_changed = false;
        for (type_url, whole) in resources::types() {
            let Some(subscription) = self.subscriptions.get_mut(&type_url) else { continue };
            let mut wanted = snapshot.remove(&type_url).unwrap_or_default();
            wanted.retain(|name, _| whole || subscription.names.contains(name));
            let sent = subscription.sent.replace(wanted.clone());
            if whole {
                parent_changed = sent.as_ref() != Some(&wanted);
            } else if !parent_changed {
                // A changed cluster or listener warms until it hears of its parts again, changed or not.
                wanted.retain(|name, resource| sent.as_ref().and_then(|sent| sent.get(name)) != Some(resource));
            }
            if if whole { parent_changed } else { !wanted.is_empty() } {
                responses.push(self.response(type_url, wanted));
            }
        }
        responses
    }

    /// Sends those of a few resources that differ, at a cost that does not depend on how many others there are.
    fn push_parts(&mut self, parts: Snapshot) -> Vec<DiscoveryResponse> {
        let mut responses = Vec::new();
        for (type_url, mut wanted) in parts {
            let Some(Subscription { names, sent: Some(sent) }) = self.subscriptions.get_mut(&type_url) else {
                continue;
            };
            wanted.retain(|name, resource| {
                names.contains(name) && sent.insert(name.clone(), resource.clone()).as_ref() != Some(resource)
            });
            if !wanted.is_empty() {
                responses.push(self.response(type_url, wanted));
            }
        }
        responses
    }

    fn response(&mut self, type_url: String, resources: BTreeMap<String, Any>) -> DiscoveryResponse {
        self.pushes += 1;
        DiscoveryResponse {
            version_info: format!("{}-{}", self.table_id, self.pushes),
            nonce: self.pushes.to_string(),
            resources: resources.into_values().collect(),
            type_url,
            ..Default::default()
        }
    }
}
