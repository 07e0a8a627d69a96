//! The objects and labels that should exist for the filters, a Service or a pod.
//!
//! Requests wait for the fleet's lock, so data is only copied out under it.

use serde_json::{Value, json};

use super::{Writer, Written};
use crate::cluster::index::{Index, ReconcileKey};
use crate::cluster::istio::{
    DRAINING_LABEL, PERSISTENT_SESSION_LABEL, borrowed, budget, inbound, overlay, stand_in, waypoints,
};
use crate::cluster::objects::{Kind, Object};
use crate::cluster::pod::PodInfo;
use crate::cluster::service::ServiceInfo;
use crate::cluster::{Labels, US, mirror};
use crate::drain::model::{Name, ServiceSpec};
use crate::drain::state::Cause;

#[derive(Default)]
pub(super) struct Wanted {
    pub objects: Vec<Object>,
    /// A change to the metadata of the user's own object: its kind, name and UID, and the patch.
    pub patch: Option<(Kind, Name, String, Value)>,
    pub handover: Option<Handover>,
}

/// Either Istio's label or stand-ins keep a Service's draining pods in reach. One must work before the other goes.
#[derive(PartialEq)]
pub(super) enum Handover {
    ToStandIns,
    /// To the label of this Service.
    ToLabel(Name),
}

impl Writer {
    pub(super) fn wanted(&self, unit: &ReconcileKey, written: &Written, index: &Index) -> Wanted {
        let meshed = *self.meshed.borrow();
        let wanted = match unit {
            ReconcileKey::Filters => meshed.then(|| self.wanted_filters(written, index)),
            ReconcileKey::Service(name) => {
                index.service(name).map(|info| self.wanted_for_service(info, written, meshed, index))
            }
            ReconcileKey::Pod(uid) => index.pod_by_uid(uid).map(|info| self.wanted_for_pod(info, meshed, index)),
        };
        wanted.unwrap_or_default()
    }

    fn wanted_filters(&self, written: &Written, index: &Index) -> Wanted {
        let mut services: Vec<ServiceSpec> =
            self.keeper.read(|fleet, _| fleet.services().map(|service| service.spec.clone()).collect());
        services.retain(|spec| !spec.is_remnant() && index.service(&spec.name).is_some_and(|info| !info.headless));
        let fitted = budget::fit(&self.mesh, index, &services, budget::MAX_OBJECT_BYTES);
        for (namespace, count) in fitted.left_out {
            tracing::warn!(
                "namespace {namespace}: the newest {count} of its labelled Services do not fit in the EnvoyFilters, so \
                 their sessions are not kept; label fewer Services, or shorten their settings"
            );
        }
        let exists = |name| written.contains_key(&(Kind::EnvoyFilter, name));
        let mut objects = waypoints::filters(&self.mesh, index, &fitted.services, exists);
        objects.extend(fitted.objects);
        Wanted { objects, ..Wanted::default() }
    }

    fn wanted_for_service(&self, info: &ServiceInfo, written: &Written, meshed: bool, index: &Index) -> Wanted {
        let name = &info.name;
        let may_need_stand_ins = meshed && index.is_any_pod_beside_ztunnel();
        let (is_ours, mirrored, last_pods, borrowers) = self.keeper.read(|fleet, _| {
            let service = fleet.service(name);
            let mirrored = service.filter(|service| service.spec.settings.mirror);
            let tunnelled = service.filter(|_| may_need_stand_ins);
            (
                service.is_some(),
                mirrored.map(|service| mirror::endpoints(fleet, service)),
                tunnelled.and_then(|service| stand_in::last_pods(fleet, service)),
                tunnelled.map(|service| borrowed::borrowers(fleet, service)).unwrap_or_default(),
            )
        });
        let mut objects = borrowed::entries(index, info, &borrowers);
        let own = last_pods.filter(|_| objects.is_empty()).map(|last| stand_in::entries(index, info, &last));
        let has_own_stand_ins = own.as_ref().is_some_and(|own| !own.is_empty());
        objects.extend(own.into_iter().flatten());
        let mirrored = mirrored.filter(|_| index.can_mirror(name));
        objects.extend(mirrored.into_iter().flat_map(|endpoints| mirror::objects(index, &endpoints, info)));
        objects.extend(inbound::service(index, info).filter(|_| meshed && is_ours));
        let keeps_draining = meshed && is_ours && index.can_keep_draining(info) && !has_own_stand_ins;
        let is_unwanted_stand_in = |(kind, name): &(Kind, Name)| {
            *kind == Kind::WorkloadEntry && !objects.iter().any(|object| object.kind == *kind && object.name == *name)
        };
        let mut labels = info.labels.clone();
        let handover = if keeps_draining && written.keys().any(is_unwanted_stand_in) {
            // We may have taken the label off for that stand-in so recently that the watch still shows it.
            labels.retain(|key, value| key != PERSISTENT_SESSION_LABEL || value != US);
            Some(Handover::ToLabel(name.clone()))
        } else {
            has_own_stand_ins.then_some(Handover::ToStandIns)
        };
        let patch = relabel(&labels, PERSISTENT_SESSION_LABEL, keeps_draining);
        Wanted { objects, patch: patch.map(|patch| (Kind::Service, name.clone(), info.uid.clone(), patch)), handover }
    }

    fn wanted_for_pod(&self, info: &PodInfo, meshed: bool, index: &Index) -> Wanted {
        let copied = self.keeper.read(|fleet, _| {
            let pod = fleet.pod(&info.uid)?;
            Some((overlay::places(fleet, pod), pod.drain().is_some_and(|drain| drain.cause == Cause::Operator)))
        });
        let (places, drained) = copied.unwrap_or_default();
        // Taking the label off a pod that has since been deleted could put it back in the balancer for a moment.
        let patch = relabel(&info.labels, DRAINING_LABEL, drained).filter(|_| info.deletion.is_none());
        Wanted {
            objects: if meshed { overlay::entries_for(index, &places, info) } else { Vec::new() },
            patch: patch.map(|patch| (Kind::Pod, info.name.clone(), info.uid.as_str().into(), patch)),
            ..Wanted::default()
        }
    }
}

/// The patch that adds or removes our value of a label. A user's own value is left alone.
fn relabel(labels: &Labels, label: &str, wanted: bool) -> Option<Value> {
    match (labels.get(label).map(String::as_str), wanted) {
        (None | Some(""), true) => Some(json!({ "labels": { label: US } })),
        (Some(US), false) => Some(json!({ "labels": { label: null } })),
        _ => None,
    }
}
