//! Two replicas, with their changes carried over by hand, and the limits.

use super::*;
use crate::drain::fleet::Memory;
use crate::drain::output::Change;
use crate::drain::replica::DEAD_AFTER;

fn pair() -> [World; 2] {
    let mut pair = [(); 2].map(|()| World::new(&[("idle-timeout", "100s")], 2));
    pair.iter_mut().for_each(|world| world.fleet.policy_mut().shared = true);
    talk(&mut pair, 1);
    pair
}

fn talk(pair: &mut [World; 2], seconds: u64) {
    for _ in 0..seconds * 4 {
        let mut log = Vec::new();
        for (id, world) in pair.iter_mut().enumerate() {
            world.now = world.now + Duration::from_millis(250);
            world.fleet.advance(world.now);
            log.extend(world.fleet.take_output().changes);
            log.push(Change::Replica(id.to_string(), Some(world.fleet.presence(world.now))));
        }
        for (id, world) in pair.iter_mut().enumerate() {
            let others =
                log.iter().filter(|change| !matches!(change, Change::Replica(from, _) if *from == id.to_string()));
            others.for_each(|change| world.fleet.absorb(change.clone(), world.now));
            world.fleet.synced(world.now);
        }
    }
}

const SID: &[(&str, &str)] = &[("sid", "a")];

#[test]
fn a_session_in_use_through_one_replica_stays_live_on_the_other() {
    let mut pair = pair();
    pair[0].call(SID, 1, OK);
    for pause in [20, 20, 95, 45, 60] {
        talk(&mut pair, pause);
        pair[0].call(SID, 1, OK);
    }
    let mut stream = pair[0].begin(SID);
    talk(&mut pair, 400);
    assert_eq!(pair[1].fleet.service(&chat()).unwrap().table.total(), 1);
    pair[0].fleet.finish(&mut stream, pair[0].now);
    talk(&mut pair, 103);
    assert!(pair.iter().all(|world| world.fleet.service(&chat()).unwrap().table.total() == 0));
}

#[test]
fn a_replica_that_is_cut_off_releases_nothing() {
    let mut pair = pair();
    pair[0].fleet.start_drain(&uid(1), pair[0].now);
    pair[0].fleet.cut_off(pair[0].now);
    pair[0].wait(60);
    assert_eq!(pair[0].status(1).holds, [Hold::Replicas]);
    pair[1].now = pair[0].now;
    talk(&mut pair, 3);
    assert!(pair.iter().all(|world| world.released(1) == Some((Reason::SessionsEnded, 0))));
}

#[test]
fn an_order_to_either_replica_reaches_both() {
    let mut pair = pair();
    pair[0].call(SID, 1, OK);
    for (starter, canceller) in [(0, 0), (0, 1), (1, 0)] {
        pair[starter].fleet.start_drain(&uid(1), pair[0].now);
        talk(&mut pair, 1);
        assert!(pair.iter().all(|world| world.status(1).phase == Phase::Draining));
        pair[canceller].fleet.cancel_drain(&uid(1), pair[0].now).unwrap();
        talk(&mut pair, 1);
        assert!(pair.iter().all(|world| world.fleet.drains(world.now).is_empty()));
    }
}

#[test]
fn what_a_dead_replica_had_in_flight_is_waited_out() {
    let mut pair = pair();
    let mut stream = pair[1].begin(&[]);
    pair[1].answer(&mut stream, 1, OK);
    pair[0].fleet.start_drain(&uid(1), pair[0].now);
    talk(&mut pair, 5);
    let [mut survivor, _] = pair;
    survivor.wait(DEAD_AFTER.as_secs());
    survivor.fleet.synced(survivor.now);
    survivor.wait(99);
    assert!(matches!(survivor.status(1).holds[..], [Hold::UnknownSessions(_)]));
    survivor.wait(2);
    assert_eq!((survivor.fleet.replicas(), survivor.released(1)), (1, Some((Reason::SessionsEnded, 0))));
}

#[test]
fn a_release_reaches_a_replica_whose_watch_is_behind() {
    let mut pair = pair();
    pair[0].call(SID, 1, OK);
    pair[0].delete(pod(1), 3600);
    pair[0].fleet.release_now(&uid(1), pair[0].now).unwrap();
    talk(&mut pair, 5);
    pair[1].delete(pod(1), 3600);
    assert_eq!(pair[1].released(1), Some((Reason::Operator, 1)));
}

/// Asks pod `n` of the service for a session with each id. Returns how many sessions the service has then.
fn open_sessions(world: &mut World, name: &str, n: u8, ids: &[&str]) -> usize {
    let name = Name::from(name);
    world.fleet.apply_service(ServiceSpec { name: name.clone(), ..service(&[("session", "header:sid")]) });
    world.apply(PodSpec { services: [(name.clone(), pod(n).services[&chat()].clone())].into(), ..pod(n) });
    world.wait(1);
    for id in ids {
        let target = Target { service: name.clone(), port: 80, subset: String::new() };
        let mut exchange = world.fleet.request(&target, Headers::from_iter([("sid", *id)]), world.now).unwrap();
        world.answer(&mut exchange, n, OK);
    }
    world.fleet.service(&name).unwrap().table.total()
}

#[test]
fn a_namespace_that_is_full_leaves_room_for_the_others() {
    let mut world = World::new(&[], 0);
    world.fleet.policy_mut().max_sessions = 2;
    let mut open = |name: &str, n: u8| open_sessions(&mut world, name, n, &["a", "b", "c"]);
    let greedy = [1, 2, 3, 4, 5].map(|n| open(&format!("greedy/s{n}"), n));
    assert_eq!((greedy, open("modest/s", 6)), ([2, 2, 2, 2, 0], 2));
}

#[test]
fn the_namespace_that_made_memory_short_is_the_first_to_go_without() {
    let mut world = World::new(&[], 0);
    open_sessions(&mut world, "greedy/s", 1, &["a", "b", "c", "d"]);
    open_sessions(&mut world, "modest/s", 2, &["a"]);
    let mut add_one = |memory: Memory, id: &str| {
        world.fleet.set_memory(memory);
        (open_sessions(&mut world, "greedy/s", 1, &[id]), open_sessions(&mut world, "modest/s", 2, &[id]))
    };
    assert_eq!(add_one(Memory::Short, "x"), (4, 2));
    assert_eq!(add_one(Memory::Exhausted, "y"), (4, 2));
    assert_eq!(add_one(Memory::Enough, "z"), (5, 3));
}

#[test]
fn a_replica_that_is_cut_off_takes_the_proxys_word_for_a_session_on_a_draining_pod() {
    for (is_cut_off, expected) in [(false, Route::Balanced), (true, Route::Placed(uid(1), address(1)))] {
        let mut pair = pair();
        pair[0].call(SID, 1, OK);
        pair[0].fleet.start_drain(&uid(1), pair[0].now);
        talk(&mut pair, 2);
        let [world, _] = &mut pair;
        if is_cut_off {
            world.fleet.cut_off(world.now);
        }
        let mut exchange = world.begin(&[("sid", "minted-through-the-other")]);
        let target = Target { service: chat(), port: 80, subset: String::new() };
        world.fleet.heed_cache(&target, &mut exchange, address(1), world.now);
        assert_eq!(exchange.route, expected);
    }
}

#[test]
fn a_gap_in_one_service_holds_no_pod_of_another() {
    let mut world = World::new(&[], 1);
    let other = Name::from("other/chat");
    world.fleet.apply_service(ServiceSpec { name: other.clone(), ..service(&[("session", "header:sid")]) });
    world.apply(PodSpec { services: [(other.clone(), pod(2).services[&chat()].clone())].into(), ..pod(2) });
    world.fleet.note_gap_in(&other, world.now);
    [1, 2].iter().for_each(|n| world.fleet.start_drain(&uid(*n), world.now));
    world.wait(5);
    assert_eq!((world.released(1), world.released(2)), (Some((Reason::SessionsEnded, 0)), None));
}
