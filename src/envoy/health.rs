//! Answers a proxy's health check. A proxy uses a degraded replica only while it has no better one.

use axum::Router;
use axum::routing::get;
use http::{HeaderMap, HeaderValue};

use crate::store::keeper::Keeper;

pub(crate) const PATH: &str = "/proxy/v1/health";

pub(crate) fn router(keeper: Keeper) -> Router {
    // This takes the fleet's lock, so that a replica that is stuck on it fails the check.
    let check = move || async move {
        let is_degraded = keeper.read(|fleet, now| fleet.is_behind(now)) || keeper.stopping().is_cancelled();
        let mut fields = HeaderMap::new();
        is_degraded.then(|| fields.insert("x-envoy-degraded", HeaderValue::from_static("true")));
        fields
    };
    Router::new().route(PATH, get(check))
}

/// Returns once a replica that has peers has been behind them for a few seconds. A proxy that takes its config from that
/// replica would not hear of their drains, so its streams are then closed and it connects again, perhaps to another.
pub(super) async fn fallen_behind(keeper: &Keeper) {
    let mut seconds_behind = 0;
    while seconds_behind < 3 {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let is_behind = keeper.read(|fleet, now| fleet.is_behind(now) && fleet.replicas() > 1);
        seconds_behind = if is_behind { seconds_behind + 1 } else { 0 };
    }
}
