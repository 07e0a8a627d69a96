//! A stable and a canary service that share their sessions. Pod 1 begins in the first, and pod 2 in the second.

use super::*;
use crate::drain::faults::FaultKind;

const SETTINGS: [(&str, &str); 3] = [("session", "header:sid"), ("ended-by", "DELETE"), ("idle-timeout", "10h")];

fn name(service: &str) -> Name {
    Name::new("shop", service)
}

fn target(service: &str) -> Target {
    Target { service: name(service), port: 80, subset: String::new() }
}

impl World {
    fn release_with(group: &str) -> Self {
        let mut world = Self::new(&[], 0);
        ["stable", "canary"].iter().for_each(|service| world.join(service, group));
        world.list(1, &["stable"]);
        world.list(2, &["canary"]);
        world.wait(5);
        world
    }

    fn join(&mut self, service_name: &str, group: &str) {
        let ports = vec![Port { number: 80, protocol: Protocol::Http1, listen: address(0) }];
        let spec = service(&[&SETTINGS[..], &[("group", group)]].concat());
        self.fleet.apply_service(ServiceSpec { name: name(service_name), ports, ..spec });
    }

    fn list(&mut self, n: u8, services: &[&str]) {
        let services = services.iter().map(|service| (name(service), pod(n).services[&chat()].clone()));
        self.apply(PodSpec { services: services.collect(), ..pod(n) });
    }

    fn send(&mut self, service: &str, fields: &[(&str, &str)]) -> Exchange {
        self.fleet.request(&target(service), fields.iter().copied().collect(), self.now).unwrap()
    }

    fn exchange(&mut self, service: &str, request: &[(&str, &str)], n: u8, response: &[(&str, &str)]) {
        let mut exchange = self.send(service, request);
        self.answer(&mut exchange, n, response);
        self.fleet.finish(&mut exchange, self.now);
    }

    fn mint(&mut self, service: &str, n: u8, id: &str) {
        self.exchange(service, &[], n, &[(":status", "200"), ("sid", id)]);
    }

    fn route_via(&mut self, service: &str, id: &str) -> Route {
        let mut exchange = self.send(service, &[("sid", id)]);
        self.fleet.finish(&mut exchange, self.now);
        exchange.route
    }

    /// Waits with a hook that sees nothing in flight, and returns whether the pod has been released.
    fn is_released_soon(&mut self, n: u8) -> bool {
        self.wait_reporting(n, Report::default(), 10);
        self.released(n).is_some()
    }
}

#[test]
fn a_session_is_found_through_every_service_of_its_group_and_no_other() {
    for (group, expected) in [("Chat", pinned(2)), ("none", Route::Balanced)] {
        let mut world = World::release_with(group);
        world.mint("canary", 2, "a");
        assert_eq!(world.route_via("stable", "a"), expected);
    }
    let mut world = World::release_with("chat");
    let elsewhere = Name::new("other", "stable");
    let spec = world.fleet.service(&name("stable")).unwrap().spec.clone();
    world.fleet.apply_service(ServiceSpec { name: elsewhere.clone(), ..spec });
    world.wait(1);
    assert!(world.fleet.service(&elsewhere).unwrap().members.is_empty());
}

#[test]
fn a_guest_gets_no_new_session() {
    let mut world = World::release_with("chat");
    let spec = world.fleet.service(&name("stable")).unwrap().spec.clone();
    world.fleet.apply_service(ServiceSpec { hashed: Default::default(), ..spec });
    for id in 0..50 {
        assert_eq!(world.route_via("stable", &id.to_string()), Route::Placed(uid(1), address(1)));
    }
}

#[test]
fn a_pod_drains_only_when_the_last_service_of_its_group_drops_it() {
    let mut world = World::release_with("chat");
    world.mint("canary", 2, "a");
    // A promotion, and then the next release takes the canary service.
    world.list(2, &["stable", "canary"]);
    world.list(2, &["stable"]);
    world.wait(2 * 3600);
    assert!(world.fleet.drain_status(&uid(2), world.now).is_none());
    assert_eq!(world.route_via("stable", "a"), pinned(2));

    world.list(2, &[]);
    assert!(!world.is_released_soon(2));
    assert_eq!((world.status(2).sessions, world.route_via("stable", "a")), (1, pinned(2)));
    world.exchange("stable", &[("sid", "a"), (":method", "DELETE")], 2, OK);
    assert!(world.is_released_soon(2));
}

#[test]
fn a_service_keeps_its_sessions_when_it_joins_and_when_it_leaves() {
    let mut world = World::release_with("none");
    world.mint("stable", 1, "a");
    world.mint("canary", 2, "b");
    ["stable", "canary"].iter().for_each(|service| world.join(service, "chat"));
    world.wait(1);
    assert_eq!([world.route_via("canary", "a"), world.route_via("stable", "b")], [pinned(1), pinned(2)]);
    world.join("canary", "none");
    world.wait(10);
    assert_eq!([world.route_via("stable", "a"), world.route_via("canary", "b")], [pinned(1), pinned(2)]);
    assert_eq!(world.fleet.pod(&uid(1)).unwrap().spec().services.len(), 1);
}

#[test]
fn a_deleted_service_leaves_its_sessions_to_the_group() {
    let mut world = World::release_with("chat");
    world.mint("canary", 2, "a");
    world.fleet.delete_service(&name("canary"));
    assert!(!world.is_released_soon(2));
    assert_eq!(world.route_via("stable", "a"), pinned(2));
    world.exchange("stable", &[("sid", "a"), (":method", "DELETE")], 2, OK);
    assert!(world.is_released_soon(2));
    assert_eq!(world.released(2), Some((Reason::SessionsEnded, 0)));
    assert!(world.fleet.service(&name("canary")).is_none());
}

#[test]
fn the_last_service_takes_the_groups_sessions_with_it_and_reports_them() {
    let mut world = World::release_with("chat");
    world.mint("canary", 2, "a");
    world.fleet.delete_service(&name("canary"));
    world.wait(1);
    world.fleet.delete_service(&name("stable"));
    assert!(world.is_released_soon(2));
    assert_eq!((world.released(2).unwrap().1, world.fleet.service(&name("canary")).is_none()), (1, true));
}

#[test]
fn a_second_request_through_another_service_follows_the_first() {
    let mut world = World::release_with("chat");
    let (mut first, mut second) = (world.send("canary", &[("sid", "own")]), world.send("stable", &[("sid", "own")]));
    assert!(second.awaits_first_answer());
    world.answer(&mut first, 2, OK);
    world.fleet.reconsider(&target("stable"), &mut second, world.now);
    assert_eq!((second.awaits_first_answer(), second.route), (false, pinned(2)));
}

#[test]
fn a_request_is_routed_again_when_another_table_learns_its_id() {
    let mut world = World::release_with("chat");
    let mut early = world.send("stable", &[("sid", "a")]);
    world.mint("canary", 2, "a");
    world.fleet.reconsider(&target("stable"), &mut early, world.now);
    assert_eq!(early.route, pinned(2));
    world.fleet.finish(&mut early, world.now);
    assert_eq!(world.fleet.open_requests(), 0);
}

#[test]
fn two_versions_that_mint_one_id_are_a_collision() {
    let mut world = World::release_with("chat");
    world.mint("stable", 1, "1");
    world.mint("canary", 2, "1");
    assert!(world.fleet.faults(world.now).iter().any(|fault| fault.kind == FaultKind::IdCollision));
}

#[test]
fn a_session_that_moves_to_another_services_pod_stays_there() {
    let mut world = World::release_with("chat");
    world.exchange("canary", &[("sid", "own")], 2, OK);
    world.fleet.set_health(&uid(2), Health::Unready, world.now);
    world.wait(61);
    world.exchange("stable", &[("sid", "own")], 1, OK);
    world.fleet.set_health(&uid(2), Health::Ready, world.now);
    assert_eq!([world.route_via("stable", "own"), world.route_via("canary", "own")], [pinned(1), pinned(1)]);
}

#[test]
fn a_service_that_joins_in_mid_drain_reaches_the_draining_pod() {
    let mut world = World::release_with("chat");
    world.mint("stable", 1, "a");
    world.list(1, &[]);
    world.join("third", "chat");
    world.list(3, &["third"]);
    assert!(!world.is_released_soon(1));
    assert_eq!((world.route_via("third", "a"), world.status(1).phase), (pinned(1), Phase::Draining));
}

#[test]
fn a_second_request_through_the_same_service_does_not_wait() {
    let mut world = World::release_with("chat");
    let _first = world.send("stable", &[("sid", "own")]);
    assert!(!world.send("stable", &[("sid", "own")]).awaits_first_answer());
}
