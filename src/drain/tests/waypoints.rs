//! What the core does for a waypoint's requests alone.

use super::*;
use crate::drain::tunnels::Tunnel;
use crate::timing::STAND_IN_REACH;

#[test]
fn a_proxy_that_ignores_the_hash_still_hands_out_its_cookie() {
    let cookie = GeneratedCookie { name: "lb".into(), ttl_seconds: 0, path: String::new(), attributes: vec![] };
    let mut world =
        World::of(ServiceSpec { generated_cookie: Some(cookie), ..service(&[("session", "cookie:lb")]) }, 2);
    let mut added = |response: &[(&str, &str)]| {
        let mut exchange = world.begin(&[]);
        exchange.may_be_unhashed = true;
        world.answer(&mut exchange, 2, response)
    };
    assert_eq!(added(&[(":status", "200"), ("set-cookie", "lb=\"0123456789abcdef\"")]), None);
    let ours = added(OK).unwrap();
    assert_eq!(world.route(&[("cookie", ours.split(';').next().unwrap())]), pinned(2));
}

#[test]
fn a_hash_cookie_that_is_no_carrier_is_never_replaced() {
    let cookie = GeneratedCookie { name: "lb".into(), ttl_seconds: 0, path: String::new(), attributes: vec![] };
    let mut world =
        World::of(ServiceSpec { generated_cookie: Some(cookie), ..service(&[("session", "cookie:sid")]) }, 2);
    let mut exchange = world.begin(&[("cookie", "lb=kept")]);
    exchange.may_be_unhashed = true;
    assert_eq!(world.answer(&mut exchange, 1, OK), None);
}

#[test]
fn requests_wait_for_a_stand_in_that_could_not_be_made_in_advance() {
    let due = |world: &World| world.fleet.stand_in_due(&Target { service: chat(), port: 80, subset: String::new() });
    let mut world = World::new(&[], 2);
    world.delete(pod(1), 3630);
    assert_eq!(due(&world), None);
    world.wait(1);
    world.delete(pod(2), 3630);
    assert_eq!(due(&world), Some(world.now + STAND_IN_REACH));

    for (settings, waits) in [(&[][..], false), (&[("across-subsets", "true")], true)] {
        let mut lone = World::new(settings, 1);
        lone.delete(pod(1), 3630);
        assert_eq!(due(&lone).is_some(), waits);
    }
}

#[test]
fn a_long_response_from_an_ambient_pod_is_followed_even_before_a_drain() {
    for (tunnel, is_followed) in [(Tunnel::Accepted, false), (Tunnel::Required, true)] {
        let mut world = World::new(&[], 2);
        world.fleet.set_tunnel(&uid(1), tunnel);
        let mut exchange = world.begin(&[]);
        world.answer(&mut exchange, 1, OK);
        assert_eq!(world.fleet.must_follow_to_its_end(&exchange), is_followed);
        world.delete(pod(1), 3630);
        assert!(world.fleet.must_follow_to_its_end(&exchange));
    }
}
