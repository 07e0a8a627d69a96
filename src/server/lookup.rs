//! The API's answers to "where is this session?" and "how long would these pods take to drain?".

use super::access::Scope;
use super::convert::{self, timestamp};
use super::proto::{self, FindSessionRequest};
use crate::drain::model::Name;
use crate::session::id::{PodUid, SessionId};
use crate::store::keeper::Keeper;

/// Nothing here may log the request, or put its id in an error.
pub fn find_sessions(keeper: &Keeper, scope: &Scope, request: &FindSessionRequest) -> Vec<proto::Session> {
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

pub fn preview_drains(keeper: &Keeper, scope: &Scope, uids: &[String]) -> Vec<proto::DrainPreview> {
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
