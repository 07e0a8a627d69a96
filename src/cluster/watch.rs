//! Watches the cluster and turns what it sees into changes to the index.

mod lean;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{ApiResource, GroupVersionKind};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use self::lean::Lean;
use super::index::Seen;
use super::istio::routes::RouteTargets;
use super::istio::rules::Rule;
use super::objects::Kind;
use super::{is_status, name_of};
use crate::drain::model::Name;

const RETRY: Duration = Duration::from_secs(1);
/// How often to look for a kind that the cluster does not have.
const RETRY_ABSENT: Duration = Duration::from_secs(5);

#[expect(clippy::large_enum_variant, reason = "nearly every value is the large one, and none is stored")]
pub enum Watched {
    Seen(Seen),
    /// This kind has been listed whole.
    Synced(&'static str),
}

/// The kinds that are watched, and everything that the watches see.
pub fn all(client: &Client, istio: bool) -> (BTreeSet<&'static str>, BoxStream<'static, Watched>) {
    let custom = |group: &str, version: &str, kind: &'static str| -> Api<Lean<Value, IgnoredAny>> {
        Api::all_with(client.clone(), &ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)))
    };
    let routes = |group: &str, version: &str, kind: &'static str, read: fn(&str, &Value) -> RouteTargets| {
        follow(kind, custom(group, version, kind), move |name, route| {
            let leads = route.map(|route| read(&name.namespace, &route.spec.unwrap_or_default()));
            Seen::Route(kind, name, leads)
        })
    };
    let mut watches = vec![
        follow("Service", Api::all_with(client.clone(), &Kind::Service.resource()), |name, service| {
            let service = service.map(|Lean { metadata, spec, status }| Service { metadata, spec, status });
            Seen::Service(name, service.map(|service| Box::new((&service).into())))
        }),
        follow("Pod", Api::all_with(client.clone(), &Kind::Pod.resource()), |name, pod| {
            let pod = pod.map(|Lean { metadata, spec, status }| Pod { metadata, spec, status });
            Seen::Pod(name, pod.map(|pod| Box::new((&pod).into())))
        }),
    ];
    if istio {
        watches.push(follow(
            "DestinationRule",
            custom("networking.istio.io", "v1beta1", "DestinationRule"),
            |name, rule| {
                let rule = rule.and_then(|rule| {
                    let created = rule.metadata.creation_timestamp.map(|time| time.0.into()).unwrap_or_default();
                    Some(Rule::parse(&name.namespace, &rule.spec?)?.created_at(created))
                });
                Seen::Rule(name, rule)
            },
        ));
        watches.extend([
            routes("networking.istio.io", "v1beta1", "VirtualService", RouteTargets::of_virtual_service),
            routes("networking.k8s.io", "v1", "Ingress", RouteTargets::of_ingress),
            routes("gateway.networking.k8s.io", "v1", "HTTPRoute", RouteTargets::of_gateway_route),
            routes("gateway.networking.k8s.io", "v1", "GRPCRoute", RouteTargets::of_gateway_route),
        ]);
    }
    let (kinds, streams): (BTreeSet<_>, Vec<_>) = watches.into_iter().unzip();
    (kinds, futures::stream::select_all(streams).boxed())
}

/// A relist also reports the deletions that the watch missed. A kind that does not exist counts as empty.
fn follow<K>(
    kind: &'static str,
    api: Api<K>,
    read: impl Fn(Name, Option<K>) -> Seen + Send + 'static,
) -> (&'static str, BoxStream<'static, Watched>)
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let (mut known, mut unlisted) = (BTreeSet::<Name>::new(), BTreeSet::<Name>::new());
    let events = watcher(api, watcher::Config::default()).map(move |event| {
        let gone = |names: BTreeSet<Name>| {
            names.into_iter().map(|name| Watched::Seen(read(name, None))).chain([Watched::Synced(kind)]).collect()
        };
        match event {
            Ok(Event::Init) => {
                unlisted = known.clone();
                (Vec::new(), None)
            }
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let name = name_of(&object);
                unlisted.remove(&name);
                known.insert(name.clone());
                (vec![Watched::Seen(read(name, Some(object)))], None)
            }
            Ok(Event::Delete(object)) => {
                known.remove(&name_of(&object));
                (vec![Watched::Seen(read(name_of(&object), None))], None)
            }
            Ok(Event::InitDone) => {
                known.retain(|name| !unlisted.contains(name));
                (gone(std::mem::take(&mut unlisted)), None)
            }
            Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error))
                if is_status(&error, 404) =>
            {
                (gone(std::mem::take(&mut known)), Some(RETRY_ABSENT))
            }
            Err(error) => {
                tracing::warn!("the watch on {kind}s failed, and is tried again: {error}");
                (Vec::new(), Some(RETRY))
            }
        }
    });
    let paced = events.flat_map(|(seen, pause)| {
        let pause = futures::stream::iter(pause).then(tokio::time::sleep).filter_map(async |()| None);
        futures::stream::iter(seen).chain(pause)
    });
    (kind, paced.boxed())
}
