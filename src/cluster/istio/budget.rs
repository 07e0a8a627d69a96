//! Keeps the EnvoyFilters small enough to be stored.
//!
//! Every namespace's Services and routes go into the same objects. If one namespace could make them too large to write,
//! no other's changes would reach the proxies.

use std::collections::BTreeMap;

use super::filters::{Mesh, filters_on};
use crate::cluster::index::Index;
use crate::cluster::objects::Object;
use crate::drain::model::ServiceSpec;
use crate::envoy::chain;

/// etcd takes 1.5 MiB by default, and the API server adds fields of its own.
pub(crate) const MAX_OBJECT_BYTES: usize = 1_400_000;
/// About what a Service adds besides its settings.
const BYTES_PER_SERVICE: usize = 500;

/// Which virtual hosts have our filters turned on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum VirtualHosts {
    /// Those that lead to a labelled Service, where we can name them.
    Named,
    /// Every virtual host, which takes only one patch. Requests to other Services then pass through the filters, and
    /// are routed as before.
    All,
}

pub(crate) struct Fitted<'a> {
    pub objects: Vec<Object>,
    /// Those that there was room for.
    pub services: Vec<&'a ServiceSpec>,
    /// How many of each namespace's Services there was no room for.
    pub left_out: BTreeMap<String, usize>,
}

/// Builds the EnvoyFilters, each of at most `limit` bytes. If they are too large, it first stops naming virtual hosts,
/// and then leaves out the newest Services of the namespaces that take the most room.
pub(crate) fn fit<'a>(mesh: &Mesh, index: &Index, services: &'a [ServiceSpec], limit: usize) -> Fitted<'a> {
    let fits = |objects: &[Object]| objects.iter().all(|object| object.body.to_string().len() <= limit);
    let mut services: Vec<&ServiceSpec> = services.iter().collect();
    services.sort_by_key(|spec| &spec.name);
    for hosts in [VirtualHosts::Named, VirtualHosts::All] {
        let objects = filters_on(hosts, mesh, index, &services);
        if fits(&objects) {
            return Fitted { objects, services, left_out: BTreeMap::new() };
        }
    }
    let ranked = with_running_totals(index, services);
    let mut share = limit;
    loop {
        let mut kept: Vec<&ServiceSpec> = Vec::new();
        let mut left_out: BTreeMap<String, usize> = BTreeMap::new();
        for (spec, total) in &ranked {
            if *total <= share {
                kept.push(spec);
            } else {
                *left_out.entry(spec.name.namespace.clone()).or_default() += 1;
            }
        }
        let objects = filters_on(VirtualHosts::All, mesh, index, &kept);
        if kept.is_empty() || fits(&objects) {
            return Fitted { objects, services: kept, left_out };
        }
        share = share / 4 * 3;
    }
}

/// Each Service, with the room that it and the older ones of its namespace take.
fn with_running_totals<'a>(index: &Index, mut services: Vec<&'a ServiceSpec>) -> Vec<(&'a ServiceSpec, usize)> {
    services.sort_by_key(|spec| index.service(&spec.name).map(|info| info.created));
    let mut totals: BTreeMap<&str, usize> = BTreeMap::new();
    let add = |spec: &'a ServiceSpec| {
        let total = totals.entry(&spec.name.namespace).or_default();
        *total += BYTES_PER_SERVICE + chain::cluster_metadata(spec).to_string().len();
        (spec, *total)
    };
    services.into_iter().map(add).collect()
}
