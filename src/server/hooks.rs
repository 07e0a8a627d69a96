//! Answers the hooks. A hook speaks only for the pod that its token is bound to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use tokio::time::sleep;

use super::access::bearer;
use super::hook_tokens::{Caller, HookTokens};
use super::http::peer_address;
use super::throttle::{self, Throttles};
use crate::cluster::US;
use crate::cluster::index::SharedIndex;
use crate::cluster::plan::PodPort;
use crate::drain::fleet::Fleet;
use crate::drain::model::Report;
use crate::hook::protocol::{Answer, PATH, Question};
use crate::session::id::PodUid;
use crate::session::time::Time;
use crate::store::keeper::Keeper;

const POLL: Duration = Duration::from_millis(25);
/// How long a hook's poll may block: `LONG_WAIT` while sessions hold the pod, and `SHORT_WAIT` when only requests in
/// flight do.
const LONG_WAIT: Duration = crate::timing::HOOK_LONG_POLL;
const SHORT_WAIT: Duration = Duration::from_millis(200);

type Refusal = (StatusCode, String);

struct Hooks {
    client: Client,
    index: SharedIndex,
    keeper: Keeper,
    tokens: HookTokens,
}

pub fn router(client: Client, index: SharedIndex, keeper: Keeper, throttles: &Throttles) -> Router {
    let tokens = HookTokens::new(client.clone(), index.clone(), throttles);
    let hooks = Arc::new(Hooks { client, index, keeper, tokens });
    Router::new().route(PATH, post(hold)).layer(DefaultBodyLimit::max(4096)).with_state(hooks)
}

async fn hold(
    State(hooks): State<Arc<Hooks>>,
    headers: HeaderMap,
    Json(question): Json<Question>,
) -> Result<Json<Answer>, Refusal> {
    let caller = hooks.identify(&headers).await?;
    if let Some(answer) = hooks.unless_deleted(&caller).await? {
        return Ok(Json(answer));
    }
    let Question { in_flight, app_exited, app_hook_returned, wait } = question;
    let asked = Instant::now();
    let nearly_done =
        |fleet: &Fleet| fleet.pod(&caller.uid).and_then(|pod| pod.drain()).is_some_and(|drain| drain.is_nearly_done());
    let was_nearly_done = hooks.keeper.update(|fleet, now| {
        fleet.report(&caller.uid, Report { in_flight, app_exited, app_hook_returned }, now);
        nearly_done(fleet)
    });
    loop {
        let (answer, is_nearly_done) =
            hooks.keeper.read(|fleet, now| (answer(fleet, &caller.uid, now), nearly_done(fleet)));
        let waited = asked.elapsed() >= if is_nearly_done { SHORT_WAIT } else { LONG_WAIT };
        // When the last session ends, the release needs a fresh report, so answer at once to make the hook send one.
        if !wait || waited || answer == Answer::Released || is_nearly_done != was_nearly_done {
            return Ok(Json(answer));
        }
        sleep(POLL).await;
    }
}

/// The answer for a deleted pod. One that is in no labelled Service has nothing to wait for, and is released.
fn answer(fleet: &Fleet, uid: &PodUid, now: Time) -> Answer {
    let Some((pod, drain)) =
        fleet.pod(uid).and_then(|pod| Some((pod, pod.drain().filter(|drain| drain.release.is_none())?)))
    else {
        return Answer::Released;
    };
    let ports = fleet.services_of(pod).flat_map(|service| {
        let addresses = pod.membership(&service.spec.name).map(|member| &member.addresses);
        service.spec.ports.iter().filter_map(move |port| {
            Some(PodPort { port: addresses?.get(&port.number)?.port(), protocol: port.protocol })
        })
    });
    Answer::Held {
        millis_left: drain.deadline.since(now).as_millis() as u64,
        by_app_hook: fleet.waits_for_app_hook(pod),
        ports: ports.collect(),
        proxies: fleet.counted_proxies(pod).into_iter().collect(),
    }
}

impl Hooks {
    async fn identify(&self, headers: &HeaderMap) -> Result<Caller, Refusal> {
        let refused =
            || (StatusCode::UNAUTHORIZED, format!("the token is not one that is bound to a pod and meant for {US}"));
        let token = headers.get(AUTHORIZATION).and_then(|value| bearer(value.to_str().ok()?)).ok_or_else(refused)?;
        match self.tokens.identify(token, peer_address(headers)).await {
            Ok(caller) => caller.ok_or_else(refused),
            Err(error @ throttle::Error::Throttled) => Err((StatusCode::TOO_MANY_REQUESTS, error.to_string())),
            Err(error) => Err(unavailable(error)),
        }
    }

    /// The answer for a pod that is not being deleted, or has gone. `None` once the fleet knows of the pod's deletion.
    async fn unless_deleted(&self, caller: &Caller) -> Result<Option<Answer>, Refusal> {
        let known = || self.index.read().pod_by_uid(&caller.uid).is_some_and(|pod| pod.deletion.is_some());
        if known() {
            return Ok(None);
        }
        // The kubelet may learn of a deletion before our watch does, so only the API server can say that there is none.
        let pods = Api::<Pod>::namespaced(self.client.clone(), &caller.name.namespace);
        let live = pods.get_metadata_opt(&caller.name.name).await.map_err(unavailable)?;
        match live.map(|pod| pod.metadata).filter(|metadata| metadata.uid.as_deref() == Some(caller.uid.as_str())) {
            None => return Ok(Some(Answer::Released)),
            Some(metadata) if metadata.deletion_timestamp.is_none() => return Ok(Some(Answer::NotDeleted)),
            Some(_) => {}
        }
        let asked = Instant::now();
        while !known() {
            if asked.elapsed() > LONG_WAIT {
                return Err(unavailable("the watch on pods is behind"));
            }
            sleep(POLL).await;
        }
        Ok(None)
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("the coordinator cannot tell yet: {cause}"))
}
