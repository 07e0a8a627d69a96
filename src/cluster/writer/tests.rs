use std::convert::Infallible;
use std::sync::Arc;

use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::json;

use super::*;
use crate::cluster::index::tests::World;

#[test]
fn an_object_is_never_taken_for_part_of_another_namespaces_unit() {
    let mut world = World::new();
    world.pod(json!({}));
    let unit = |namespace: &str, kind: &str| {
        let owner = json!({ "apiVersion": "v1", "kind": kind, "name": "chat", "uid": "a" });
        let object = json!({ "metadata": { "namespace": namespace, "name": "it", "ownerReferences": [owner] } });
        unit_of(Kind::WorkloadEntry, &serde_json::from_value(object).unwrap(), &world.index)
    };
    assert_eq!((unit("shop", "Pod"), unit("other", "Pod")), (Some(ReconcileKey::Pod("a".into())), None));
    assert_eq!(unit("other", "Service"), Some(ReconcileKey::Service("other/chat".into())));
}

fn writer(client: Client, index: Index) -> Writer {
    Writer {
        client,
        index: Arc::new(index.into()),
        keeper: Keeper::in_memory(Default::default()),
        mesh: crate::cluster::index::tests::mesh("istio-system"),
        meshed: watch::channel(true).1,
    }
}

/// The EnvoyFilters that a new leader writes in an empty cluster, whose API server forbids the calls that `forbids` picks.
async fn filters_written(forbids: fn(&Method, &str) -> bool) -> Vec<String> {
    let api_server = tower::service_fn(move |request: Request<Body>| async move {
        let is_forbidden = forbids(request.method(), request.uri().path());
        let (code, body) = match is_forbidden {
            true => (403, json!({ "status": "Failure", "code": 403 })),
            false => (200, json!({ "metadata": {}, "items": [] })),
        };
        Ok::<_, Infallible>(Response::builder().status(code).body(Body::from(body.to_string().into_bytes())).unwrap())
    });
    let writer = writer(Client::new(api_server, "drainkeeper"), World::new().index);
    let found = writer.find_existing().await.unwrap().remove(&ReconcileKey::Filters).unwrap_or_default();
    let (_, written, _) = writer.write(found, ReconcileKey::Filters).await;
    written.into_keys().map(|(_, filter)| filter.name.replace("drainkeeper-", "")).collect()
}

#[tokio::test]
async fn a_refused_waypoint_filter_does_not_stop_the_sidecars() {
    assert_eq!(filters_written(|_, _| false).await, ["ambient-filters", "ambient-stub", "filters", "services", "stub"]);
    assert_eq!(filters_written(|_, path| path.ends_with("ambient-filters")).await, ["filters", "services", "stub"]);
}

#[tokio::test]
async fn no_waypoint_is_changed_unless_the_install_is_known_to_be_fresh() {
    assert_eq!(filters_written(|method, _| method == Method::GET).await, ["filters", "services", "stub"]);
}

#[tokio::test]
async fn istios_label_is_set_when_a_stand_in_goes_even_if_the_watch_still_shows_it() {
    let mut world = World::new();
    world.service(json!({ "metadata": { "labels": { "istio.io/persistent-session": "drainkeeper" } } }));
    let spec = world.fleet.service(&"shop/chat".into()).unwrap().spec.clone();
    let api_server = tower::service_fn(|_| std::future::pending::<Result<Response<Body>, Infallible>>());
    let writer = writer(Client::new(api_server, "drainkeeper"), world.index);
    writer.keeper.update(|fleet, _| fleet.apply_service(spec));
    let patches = |written: Written| {
        writer.wanted(&ReconcileKey::Service("shop/chat".into()), &written, &writer.index.read()).patch.is_some()
    };
    let stand_in = ((Kind::WorkloadEntry, "shop/chat-0-1".into()), Value::Null);
    assert_eq!([patches(Written::new()), patches([stand_in].into())], [false, true]);
}
