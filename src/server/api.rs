//! The gRPC API, `drainkeeper.v1.Drains`.

use std::pin::Pin;
use std::time::Duration;

use futures::Stream;
use tonic::{Request, Response, Status};

use super::access::{Access, Right, Scope};
use super::convert;
use super::proto::drains_server::{Drains, DrainsServer};
use super::proto::{self, ListDrainsRequest, ListDrainsResponse, PodRequest};
use crate::drain::fleet::{Fleet, Pod};
use crate::drain::holding::Refusal;
use crate::drain::model::Name;
use crate::drain::placement::REACH;
use crate::drain::state::Phase;
use crate::session::id::{PodUid, SessionKey};
use crate::session::settings::excerpt;
use crate::session::time::Time;
use crate::store::keeper::Keeper;

const WATCH_EVERY: Duration = Duration::from_millis(100);
pub(super) const MAX_REQUEST_BYTES: usize = 64 << 10;

pub fn service(keeper: Keeper, access: Access) -> DrainsServer<Api> {
    DrainsServer::new(Api { keeper, access }).max_decoding_message_size(MAX_REQUEST_BYTES)
}

pub struct Api {
    pub(super) keeper: Keeper,
    pub(super) access: Access,
}

impl Api {
    /// Checks the caller, and brings this replica up to date with what was done through the others.
    pub(super) async fn admit<T>(&self, request: &Request<T>, right: Right, namespace: &str) -> Result<Scope, Status> {
        let scope = self.access.caller(request.metadata()).await?.scope(right, namespace).await?;
        self.keeper.catch_up().await;
        Ok(scope)
    }
}

pub(super) type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Drains for Api {
    type WatchDrainsStream = Pin<Box<dyn Stream<Item = Result<ListDrainsResponse, Status>> + Send>>;

    async fn list_drains(&self, request: Request<ListDrainsRequest>) -> Reply<ListDrainsResponse> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        Ok(Response::new(list(&self.keeper, &scope, request.get_ref())))
    }

    async fn get_drain(&self, request: Request<PodRequest>) -> Reply<proto::Drain> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        self.keeper.read(|fleet, now| {
            let uid = find(fleet, &scope, request.get_ref(), Prefer::Draining)?;
            drain_of(fleet, &uid, now).ok_or_else(|| Status::not_found(about(request.get_ref(), Refusal::NotDraining)))
        })
    }

    async fn watch_drains(&self, request: Request<ListDrainsRequest>) -> Reply<Self::WatchDrainsStream> {
        let caller = self.access.caller(request.metadata()).await?;
        caller.scope(Right::See, &request.get_ref().namespace).await?;
        self.keeper.catch_up().await;
        let start = (self.keeper.clone(), caller, request.into_inner(), None);
        let lists = futures::stream::try_unfold(start, |(keeper, caller, filter, last)| async move {
            loop {
                if last.is_some() {
                    tokio::time::sleep(WATCH_EVERY).await;
                }
                // Check the right on each pass, so that revoking it ends the watch.
                let current = list(&keeper, &caller.scope(Right::See, &filter.namespace).await?, &filter);
                if last.as_ref() != Some(&current) {
                    return Ok(Some((current.clone(), (keeper, caller, filter, Some(current)))));
                }
            }
        });
        Ok(Response::new(Box::pin(lists)))
    }

    async fn list_services(&self, request: Request<proto::ListServicesRequest>) -> Reply<proto::ListServicesResponse> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        let mut names: Vec<Name> =
            self.keeper.read(|fleet, _| fleet.services().map(|service| service.spec.name.clone()).collect());
        names.retain(|name| scope.has(&name.namespace));
        // The fleet's lock is taken for one service at a time.
        let describe = |name: &Name| self.keeper.read(|fleet, _| Some(convert::service(fleet, fleet.service(name)?)));
        let mut services: Vec<proto::Service> = names.iter().filter_map(describe).collect();
        services.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        Ok(Response::new(proto::ListServicesResponse { services }))
    }

    async fn list_sessions(&self, request: Request<proto::ListSessionsRequest>) -> Reply<proto::ListSessionsResponse> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        let proto::ListSessionsRequest { namespace, pod, service, limit } = request.into_inner();
        let (wanted, limit) =
            (PodRequest { namespace, pod, service }, if limit == 0 { 1000 } else { limit.min(10_000) });
        self.keeper.read(|fleet, now| {
            let uid = find(fleet, &scope, &wanted, Prefer::Draining)?;
            let mut reply = proto::ListSessionsResponse::default();
            let services = fleet.pod(&uid).into_iter().flat_map(|pod| fleet.services_of(pod));
            for service in services.filter(|service| fits(&wanted.service, &service.spec.name.name)) {
                reply.total += service.table.count(&uid) as u32;
                let room = limit as usize - reply.sessions.len();
                let sessions = service.table.sessions(&uid).take(room);
                reply.sessions.extend(sessions.map(|(key, pin)| convert::session(service, &wanted.pod, key, pin, now)));
            }
            Ok(Response::new(reply))
        })
    }

    async fn start_drain(&self, request: Request<PodRequest>) -> Reply<proto::Drain> {
        let scope = self.admit(&request, Right::Steer, &request.get_ref().namespace).await?;
        let start = |fleet: &mut Fleet, now| {
            let uid = find(fleet, &scope, request.get_ref(), Prefer::Serving)?;
            fleet.start_drain(&uid, now);
            Ok::<_, Status>(uid)
        };
        let uid = self.keeper.update_durably(start).await?;
        // Wait for the proxies, so that the pod is out of the balancer when the call returns.
        tokio::time::sleep(REACH).await;
        let drain = self.keeper.read(|fleet, now| drain_of(fleet, &uid, now));
        drain.ok_or_else(|| Status::aborted(about(request.get_ref(), "was returned to service meanwhile")))
    }

    async fn cancel_drain(&self, request: Request<PodRequest>) -> Reply<proto::CancelDrainResponse> {
        let scope = self.admit(&request, Right::Steer, &request.get_ref().namespace).await?;
        let cancel = |fleet: &mut Fleet, now| {
            let uid = find(fleet, &scope, request.get_ref(), Prefer::Serving)?;
            let was_draining = fleet.pod(&uid).and_then(Pod::drain).is_some();
            fleet
                .cancel_drain(&uid, now)
                .map_err(|refusal| Status::failed_precondition(about(request.get_ref(), refusal)))?;
            Ok::<_, Status>(was_draining)
        };
        let was_draining = self.keeper.update_durably(cancel).await?;
        if was_draining {
            // Wait for the proxies, so that a rolling restart can go straight on to the next pod.
            tokio::time::sleep(REACH).await;
        }
        Ok(Response::new(proto::CancelDrainResponse { was_draining }))
    }

    async fn release_drain(&self, request: Request<PodRequest>) -> Reply<proto::Drain> {
        let scope = self.admit(&request, Right::Steer, &request.get_ref().namespace).await?;
        let release = |fleet: &mut Fleet, now| {
            let uid = find(fleet, &scope, request.get_ref(), Prefer::Draining)?;
            let released =
                fleet.release_now(&uid, now).and_then(|()| drain_of(fleet, &uid, now).ok_or(Refusal::NotDraining));
            released.map_err(|refusal| Status::failed_precondition(about(request.get_ref(), refusal)))
        };
        self.keeper.update_durably(release).await
    }

    async fn end_session(&self, request: Request<proto::EndSessionRequest>) -> Reply<proto::EndSessionResponse> {
        let scope = self.admit(&request, Right::Steer, &request.get_ref().namespace).await?;
        let request = request.into_inner();
        let key: SessionKey = request.key.parse().map_err(|cause| Status::invalid_argument(format!("key: {cause}")))?;
        let end = |fleet: &mut Fleet, now| {
            let names = fleet.services().map(|service| service.spec.name.clone());
            let names: Vec<Name> =
                names.filter(|name| scope.has(&name.namespace) && fits(&request.service, &name.name)).collect();
            names.iter().filter(|name| fleet.end_session_at(name, key, now)).count()
        };
        match self.keeper.update_durably(end).await {
            0 => {
                Err(Status::not_found(format!("session {key} is not live; list them with `drainkeeper sessions POD`")))
            }
            _ => Ok(Response::new(proto::EndSessionResponse {})),
        }
    }
}

fn list(keeper: &Keeper, scope: &Scope, filter: &ListDrainsRequest) -> ListDrainsResponse {
    keeper.read(|fleet, now| {
        let drains = fleet.drains(now).into_iter().filter(|drain| {
            scope.has(&drain.pod.namespace)
                && fits(&filter.pod, &drain.pod.name)
                && in_service(&filter.service, &drain.services)
        });
        let is_visible = |name: &Name| scope.has(&name.namespace) && fits(&filter.service, &name.name);
        let faults = fleet.faults(now).into_iter().filter(|fault| fault.service.as_ref().is_none_or(is_visible));
        ListDrainsResponse {
            drains: drains.map(|drain| convert::drain(fleet, drain)).collect(),
            faults: faults.map(convert::fault).collect(),
        }
    })
}

fn drain_of(fleet: &Fleet, uid: &PodUid, now: Time) -> Option<Response<proto::Drain>> {
    fleet.drain_status(uid, now).map(|drain| Response::new(convert::drain(fleet, drain)))
}

/// Which of two pods is meant, when one has taken over the other's name.
#[derive(Clone, Copy, PartialEq)]
enum Prefer {
    Serving,
    Draining,
}

fn find(fleet: &Fleet, scope: &Scope, wanted: &PodRequest, prefer: Prefer) -> Result<PodUid, Status> {
    if wanted.pod.is_empty() {
        return Err(Status::invalid_argument("pod: is empty; give a pod's name"));
    }
    let services =
        |pod: &Pod| pod.drain().map_or_else(|| pod.spec().services.keys().cloned().collect(), |d| d.services.clone());
    let mut named: Vec<&Pod> = fleet
        .pods_named(&wanted.pod)
        .filter(|pod| scope.has(&pod.spec().name.namespace))
        .filter(|pod| in_service(&wanted.service, &services(pod)))
        .collect();
    if named.iter().any(|pod| pod.phase() != Some(Phase::Exited)) {
        named.retain(|pod| pod.phase() != Some(Phase::Exited));
    }
    let places: std::collections::BTreeSet<Name> =
        named.iter().filter_map(|pod| services(pod).into_iter().next()).collect();
    if places.len() > 1 {
        let places = places.iter().map(Name::to_string).collect::<Vec<_>>().join(" and ");
        return Err(Status::invalid_argument(about(
            wanted,
            format!("is in {places}; give its namespace or its service"),
        )));
    }
    let rank = |pod: &&Pod| {
        (pod.record.left.is_empty() == (prefer == Prefer::Serving), pod.drain().map(|drain| drain.started))
    };
    let found = named.into_iter().max_by_key(rank).map(|pod| pod.spec().uid.clone());
    found.ok_or_else(|| {
        Status::not_found(about(wanted, "is in no service that drainkeeper looks after; see `drainkeeper services`"))
    })
}

fn about(wanted: &PodRequest, problem: impl std::fmt::Display) -> String {
    format!("pod {} {problem}", excerpt(&Name::new(&wanted.namespace, &wanted.pod).to_string()))
}

fn fits(filter: &str, value: &str) -> bool {
    filter.is_empty() || filter == value
}

fn in_service(filter: &str, services: &[Name]) -> bool {
    filter.is_empty() || services.iter().any(|service| service.name == filter)
}
