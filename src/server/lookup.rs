//! The gRPC service `drainkeeper.v1.Lookup`: where a session is, and how long pods would take to drain.

use tonic::{Request, Response};

use super::access::{Access, Right, Scope};
use super::api::{Api, MAX_REQUEST_BYTES, Reply};
use super::convert::{self, timestamp};
use super::proto::lookup_server::{Lookup, LookupServer};
use super::proto::{self, FindSessionRequest};
use crate::drain::model::Name;
use crate::session::id::{PodUid, SessionId};
use crate::store::keeper::Keeper;

pub fn service(keeper: Keeper, access: Access) -> LookupServer<Api> {
    LookupServer::new(Api { keeper, access }).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl Lookup for Api {
    async fn find_session(&self, request: Request<proto::FindSessionRequest>) -> Reply<proto::ListSessionsResponse> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        let sessions = find_sessions(&self.keeper, &scope, request.get_ref());
        Ok(Response::new(proto::ListSessionsResponse { total: sessions.len() as u32, sessions }))
    }

    async fn preview_drains(
        &self,
        request: Request<proto::PreviewDrainsRequest>,
    ) -> Reply<proto::PreviewDrainsResponse> {
        let scope = self.admit(&request, Right::See, &request.get_ref().namespace).await?;
        let pods = preview_drains(&self.keeper, &scope, &request.get_ref().pod_uids);
        Ok(Response::new(proto::PreviewDrainsResponse { pods }))
    }
}

/// Nothing here may log the request, or put its id in an error.
fn find_sessions(keeper: &Keeper, scope: &Scope, request: &FindSessionRequest) -> Vec<proto::Session> {
    // People paste a cookie's pair, or a header's value with its scheme, as often as the id alone.
    let text: &str = request.id.trim();
    let spellings = [Some(text), text.split_once('=').map(|it| it.1), text.split_once(' ').map(|it| it.1)];
    let ids: Vec<SessionId> = spellings.into_iter().flatten().filter_map(SessionId::new).collect();
    let mut names: Vec<Name> = keeper.read(|fleet, _| fleet.services().map(|it| it.spec.name.clone()).collect());
    names.retain(|name| scope.has(&name.namespace) && (request.service.is_empty() || request.service == name.name));
    names.sort();
    // The fleet's lock is taken for one service at a time.
    let find_in = |name: &Name| {
        keeper.read(|fleet, now| {
            let service = fleet.service(name)?;
            let key = ids.iter().find_map(|id| service.table.session_of(fleet.key().hash(id)))?;
            let pin = service.table.pin(key)?;
            Some(convert::session(service, &fleet.pod(&pin.owner)?.spec().name.name, key, pin, now))
        })
    };
    names.iter().filter_map(find_in).collect()
}

fn preview_drains(keeper: &Keeper, scope: &Scope, uids: &[String]) -> Vec<proto::DrainPreview> {
    let preview = |uid: &String| {
        keeper.read(|fleet, now| {
            let uid: PodUid = uid.as_str().into();
            let pod = fleet.pod(&uid).filter(|pod| scope.has(&pod.spec().name.namespace))?;
            let (preview, Name { namespace, name }) = (fleet.preview(&uid, now)?, pod.spec().name.clone());
            Some(proto::DrainPreview {
                namespace,
                pod: name,
                pod_uid: uid.as_str().into(),
                sessions: preview.sessions as u32,
                unprotected: pod.is_unprotected(),
                draining: pod.drain().is_some(),
                earliest_end: timestamp(preview.earliest_end),
                deadline: timestamp(preview.deadline),
            })
        })
    };
    uids.iter().filter_map(preview).collect()
}
