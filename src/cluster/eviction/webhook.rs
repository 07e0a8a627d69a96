//! The webhook for `outlast-evictions`: gives an autoscaler's eviction the pod's whole grace period. It refuses none.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::EventType;
use serde_json::Value;

use crate::cluster::PREFIX;
use crate::cluster::admission::allow;
use crate::cluster::events::Events;
use crate::cluster::index::SharedIndex;
use crate::cluster::pod::PodInfo;
use crate::cluster::reasons;
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::settings::excerpt;
use crate::session::time::show_duration;
use crate::store::keeper::Keeper;

/// An Eviction has little more than a name.
const MAX_REVIEW_BYTES: usize = 256 << 10;
const AUTOSCALER: &str = "cluster-autoscaler";

struct Webhook {
    index: SharedIndex,
    keeper: Keeper,
    events: Events,
}

/// The API server sends the evictions of the users in the chart's `webhook.outlastEvictionsBy` to a path of their own.
pub(crate) fn router(index: SharedIndex, keeper: Keeper, events: Events) -> Router {
    let admit = |is_listed: bool| {
        post(move |State(webhook): State<Arc<Webhook>>, Json(review): Json<Value>| async move {
            webhook.admit(&review["request"], is_listed)
        })
    };
    Router::new()
        .route("/admit/evictions", admit(false))
        .route("/admit/evictions/listed", admit(true))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(Webhook { index, keeper, events }))
}

/// An eviction that names a grace period.
pub(super) struct Eviction<'a> {
    pub user: &'a str,
    pub is_listed: bool,
    pub grace_seconds: i64,
}

/// What the webhook does about an eviction, with the note for the Event on the pod.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Lengthen(String),
    Warn(String),
}

impl Webhook {
    fn admit(&self, request: &Value, is_listed: bool) -> Json<Value> {
        let Some((pod, verdict)) = self.judge(request, is_listed) else { return allow(request, None, Vec::new()) };
        let (kind, reason, note, changed) = match verdict {
            Verdict::Lengthen(note) => {
                (EventType::Normal, reasons::EVICTION_LENGTHENED, note, Some(without_grace(&request["object"])))
            }
            Verdict::Warn(note) => (EventType::Warning, reasons::EVICTION_CUTS_DRAIN, note, None),
        };
        if request["dryRun"] != true && request["object"]["deleteOptions"]["dryRun"][0].is_null() {
            self.events.publish(pod, kind, "Evict", reason, &note);
        }
        allow(request, changed, Vec::new())
    }

    fn judge(&self, request: &Value, is_listed: bool) -> Option<(ObjectReference, Verdict)> {
        let grace_seconds: i64 = request["object"]["deleteOptions"]["gracePeriodSeconds"].as_i64()?;
        let eviction = Eviction { user: request["userInfo"]["username"].as_str()?, is_listed, grace_seconds };
        let index = self.index.read();
        let info: &PodInfo = index.pod(&Name::new(request["namespace"].as_str()?, request["name"].as_str()?))?;
        let verdict: Verdict = self.keeper.read(|fleet, _| verdict(&eviction, info, fleet))?;
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(info.name.namespace.clone()),
            name: Some(info.name.name.clone()),
            uid: Some(info.uid.as_str().into()),
            ..Default::default()
        };
        Some((pod, verdict))
    }
}

/// `None` if the eviction takes nothing from a drain.
pub(super) fn verdict(eviction: &Eviction<'_>, info: &PodInfo, fleet: &Fleet) -> Option<Verdict> {
    let is_short: bool = info.hook.is_some() && eviction.grace_seconds < info.eviction.grace_seconds;
    let pod = fleet.pod(&info.uid).filter(|pod| is_short && !pod.is_released())?;
    let show = |seconds: i64| show_duration(Duration::from_secs(seconds.try_into().unwrap_or(0)));
    let (user, asked, whole) =
        (excerpt(eviction.user), show(eviction.grace_seconds), show(info.eviction.grace_seconds));
    let outlasts: bool = fleet.services_of(pod).any(|service| service.spec.settings.outlast_evictions());
    let annotate: String = format!("annotate its Service with {PREFIX}outlast-evictions=true");
    let list: &str = "list that user in the chart's webhook.outlastEvictionsBy";
    let fix: String = match (outlasts, eviction.is_listed || eviction.user.ends_with(AUTOSCALER)) {
        (true, true) => {
            return Some(Verdict::Lengthen(format!(
                "Evicted by {user} with {asked} of grace, and given its own {whole}"
            )));
        }
        (true, false) => list.into(),
        (false, true) => annotate,
        (false, false) => format!("{annotate}, and {list}"),
    };
    (pod.drain().is_some() || fleet.sessions_on(pod) > 0).then(|| {
        Verdict::Warn(format!(
            "Evicted by {user} with {asked} of grace in place of its own {whole}, which may cut its drain short. To \
             outlast such evictions, {fix}"
        ))
    })
}

/// Removes the eviction's grace period. A running pod then gets its own, and a terminating pod keeps the one it has.
pub(super) fn without_grace(eviction: &Value) -> Value {
    let mut eviction: Value = eviction.clone();
    if let Some(options) = eviction["deleteOptions"].as_object_mut() {
        options.remove("gracePeriodSeconds");
    }
    eviction
}
