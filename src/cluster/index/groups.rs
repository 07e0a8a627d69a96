//! Finds the Services that Argo Rollouts or Flagger use for one release, which share their sessions without being told.

use super::{Index, Managed};
use crate::cluster::istio::Host;
use crate::cluster::service::{ARGO_ROLLOUT, FLAGGER_CANARY, ServiceInfo};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::session::settings::Settings;
use crate::session::time::Time;

/// How the names of the groups that are found begin.
const FOUND: [&str; 2] = ["canary/", "rollout/"];

/// What a Service has from its group.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Grouping {
    pub name: Option<String>,
    /// The `session` of another Service of the group, if this one has none. Flagger's main Service has no
    /// DestinationRule to take one from.
    pub session: Option<String>,
}

impl Index {
    /// `has_session` is whether the Service's own settings or DestinationRule say where its ids are.
    pub(super) fn grouping(
        &self,
        info: &ServiceInfo,
        settings: &Settings,
        has_session: bool,
        fleet: &Fleet,
    ) -> Grouping {
        let name = if settings.is_set("group") {
            settings.group().map(String::from)
        } else {
            self.flaggers_group(info).or_else(|| self.argos_group(info)).or_else(|| group_in_use(&info.name, fleet))
        };
        let others = name.iter().filter(|_| !has_session).flat_map(|group| self.in_group(&info.name.namespace, group));
        let sessions = others.filter_map(|(name, managed)| Some((name, managed.session.as_ref()?)));
        let session = sessions.min().map(|(_, session)| session.clone());
        Grouping { name, session }
    }

    /// The labelled Services of the group that `service` is in. Empty if it is in none.
    pub(crate) fn group_of<'a>(&'a self, service: &'a Name) -> impl Iterator<Item = (&'a Name, &'a Settings)> {
        let group = self.managed.get(service).and_then(|managed| managed.grouping.name.as_ref());
        let services = group.into_iter().flat_map(|group| self.in_group(&service.namespace, group));
        services.map(|(name, managed)| (name, &managed.settings))
    }

    /// Applies each of the namespace's Services again whose `Grouping` is out of date.
    pub(super) fn follow_groups(&mut self, namespace: &str, fleet: &mut Fleet, now: Time) {
        let is_outdated = |(name, managed): &(&Name, &Managed)| {
            let now = |info| self.grouping(info, &managed.settings, managed.session.is_some(), fleet);
            name.namespace == namespace && self.services.get(*name).is_some_and(|info| now(info) != managed.grouping)
        };
        let outdated: Vec<Name> = self.managed.iter().filter(is_outdated).map(|(name, _)| name.clone()).collect();
        outdated.iter().for_each(|name| self.project_service(name, false, fleet, now));
    }

    fn in_group<'a>(&'a self, namespace: &'a str, group: &'a str) -> impl Iterator<Item = (&'a Name, &'a Managed)> {
        let services = self.managed.iter().filter(move |(name, _)| name.namespace == namespace);
        services.filter(move |(_, managed)| managed.grouping.name.as_deref() == Some(group))
    }

    /// Flagger does not own a main Service that was there before it, but gives it the selector of one that it does own.
    fn flaggers_group(&self, info: &ServiceInfo) -> Option<String> {
        let alike = self.selecting(&info.name.namespace, &info.selector).filter(|it| it.selector == info.selector);
        let canary = [info].into_iter().chain(alike).find_map(|service| service.annotations.get(FLAGGER_CANARY))?;
        Some(format!("canary/{canary}"))
    }

    /// No route leads to both the active and the preview Service of a blue-green, whose sessions must stay apart.
    fn argos_group(&self, info: &ServiceInfo) -> Option<String> {
        let rollout = info.annotations.get(ARGO_ROLLOUT)?;
        let is_sibling = |host: &Host| {
            let Host::Service(other) = host else { return false };
            let theirs = self.services.get(other).and_then(|other| other.annotations.get(ARGO_ROLLOUT));
            *other != info.name && other.namespace == info.name.namespace && theirs == Some(rollout)
        };
        let host = Host::Service(info.name.clone());
        // A route in another namespace does not count, since it must not change how these Services are routed.
        let mut routes = self.routes.iter().filter(|((_, name), _)| name.namespace == info.name.namespace);
        let is_split = routes.any(|(_, route)| route.to.contains(&host) && route.to.iter().any(is_sibling));
        is_split.then(|| format!("rollout/{}", rollout.replace(',', "/")))
    }
}

/// A group that was found outlasts its route and its other Services while it has sessions that need it.
fn group_in_use(service: &Name, fleet: &Fleet) -> Option<String> {
    let name =
        fleet.service(service)?.spec.settings.group().filter(|name| FOUND.iter().any(|it| name.starts_with(it)))?;
    let tables: Vec<usize> = fleet.group_of(service).map(|member| member.table.total()).collect();
    (tables.len() > 1 && tables.iter().any(|sessions| *sessions > 0)).then(|| name.into())
}
