//! Leases, and what a check-in says of them.

use super::*;
use crate::drain::lease_board::{Lease, LeasedPod, Void};
use crate::drain::record::Record;
use crate::session::table::State;

const SID: &[(&str, &str)] = &[("sid", "a")];
const IDLE: u64 = 1000;
const LEASE: u64 = IDLE / 10;

/// Its pods have been ready for longer than an answer looks back.
fn world() -> World {
    let mut world = World::new(&[("idle-timeout", "1000s")], 0);
    world.fleet.policy_mut().cache = true;
    (1..=2).for_each(|n| world.apply(pod(n)));
    world.run(10);
    world
}

impl World {
    /// As the keeper does after each step. Returns the records.
    fn publish(&mut self) -> Vec<Record> {
        self.fleet.update_lease_board(self.now);
        self.fleet.take_outbox().records
    }

    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.publish();
            self.wait(1);
        }
        self.publish();
    }

    fn lease(&mut self, request: &[(&str, &str)], n: u8) -> Option<Lease> {
        let mut exchange = self.begin(request);
        self.answer(&mut exchange, n, OK);
        let (_, lease) = self.fleet.grant_with_lease(&mut exchange, false, self.now).unwrap_or_default();
        self.fleet.finish(&mut exchange, self.now);
        lease
    }

    fn check_in(&self, lease: &Lease, age: u64, renews: bool) -> Option<Void> {
        let (age, renewals) = (Duration::from_secs(age), renews.then(|| lease.clone()).into_iter().collect());
        self.fleet.lease_board().check_in(vec![LeasedPod { pod: lease.pod, age, renewals }], self.now)
    }

    fn is_void(&self, lease: &Lease, age: u64) -> bool {
        let void = self.check_in(lease, age, false).unwrap();
        void.pods.contains(&lease.pod) || void.sessions.contains(&lease.session)
    }
}

#[test]
fn a_session_is_idle_only_an_idle_timeout_after_its_last_lease() {
    let mut world = world();
    let lease = world.lease(SID, 1).unwrap();
    assert_eq!(lease.length.as_secs(), LEASE);
    for _ in 0..20 {
        world.run(LEASE - 1);
        assert_eq!(world.check_in(&lease, 4, true), Some(Void::default()));
    }
    world.run(LEASE + IDLE);
    assert_eq!(world.sessions(1), 1);
    world.run(3);
    assert_eq!(world.sessions(1), 0);
}

#[test]
fn a_drain_voids_the_leases_and_waits_only_for_their_last_five_seconds() {
    let mut world = world();
    let (lease, other) = (world.lease(SID, 1).unwrap(), world.lease(&[("sid", "b")], 2).unwrap());
    let foretold = world.fleet.preview(&uid(1), world.now).unwrap().earliest_end;
    world.fleet.start_drain(&uid(1), world.now);
    assert_eq!([foretold, world.status(1).expected_end].map(|end| end.since(world.now).as_secs()), [5 + IDLE; 2]);
    world.publish();
    assert!(world.is_void(&lease, 0) && !world.is_void(&other, 0));
    world.run(5 + IDLE);
    assert_eq!(world.released(1), None);
    world.run(2);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn a_use_in_a_drain_counts_although_a_lease_had_promised_a_later_one() {
    let mut world = world();
    world.lease(SID, 1).unwrap();
    world.fleet.start_drain(&uid(1), world.now);
    world.run(50);
    assert_eq!(world.lease(SID, 1), None);
    world.run(IDLE - 1);
    assert_eq!(world.released(1), None);
}

#[test]
fn whatever_changes_a_sessions_route_or_hold_voids_its_lease() {
    type Change = fn(&mut World);
    let changes: [(&str, Change); 9] = [
        ("its end", |world| world.call(&[("sid", "a"), (":method", "DELETE")], 1, OK)),
        ("a drain that was cancelled", |world| {
            world.fleet.start_drain(&uid(1), world.now);
            world.publish();
            world.fleet.cancel_drain(&uid(1), world.now).unwrap();
        }),
        ("an unready pod", |world| world.fleet.set_health(&uid(1), Health::Unready, world.now)),
        ("a restart", |world| world.fleet.note_restart(&uid(1), world.now, world.now)),
        ("an exit", |world| world.fleet.remove_pod(&uid(1), world.now)),
        ("a gap", |world| world.fleet.note_gap(Time(0), world.now)),
        ("new settings", |world| world.fleet.apply_service(service(&[("session", "header:sid")]))),
        ("a deleted service", |world| world.fleet.delete_service(&chat())),
        ("a stall", |world| world.now = world.now + Duration::from_secs(2)),
    ];
    for (what, change) in changes {
        let mut world = world();
        let lease = world.lease(SID, 1).unwrap();
        world.run(20);
        assert!(!world.is_void(&lease, 20), "{what}");
        change(&mut world);
        world.run(30);
        assert!(world.is_void(&lease, 33), "{what}");
    }
}

#[test]
fn an_end_or_a_move_at_one_replica_voids_the_lease_at_another() {
    for is_move in [false, true] {
        let [mut here, mut there] = [world(), world()];
        let lease = there.lease(SID, 1).unwrap();
        there.publish().into_iter().for_each(|record| here.fleet.absorb_record(record, here.now));
        let kept = here.lease(&[("sid", "b")], 1).unwrap();
        if is_move {
            there.fleet.set_health(&uid(1), Health::Down, there.now);
            there.call(SID, 2, OK);
        } else {
            there.call(&[("sid", "a"), (":method", "DELETE")], 1, OK);
        }
        let of_sessions = there.publish().into_iter().filter(|record| record.table().is_some());
        of_sessions.for_each(|record| here.fleet.absorb_record(record, here.now));
        here.run(1);
        assert!(here.is_void(&lease, 1) && !here.is_void(&kept, 1), "{is_move}");
    }
}

#[test]
fn a_replica_that_cannot_say_what_a_worker_has_missed_voids_all() {
    let mut world = world();
    let lease = world.lease(SID, 1).unwrap();
    assert!(world.is_void(&lease, 60), "the worker last checked in before this replica began");
    for n in 0..1100 {
        let id = n.to_string();
        world.call(&[("sid", &id)], 1, OK);
        world.call(&[("sid", &id), (":method", "DELETE")], 1, OK);
    }
    world.run(1);
    assert_eq!(world.check_in(&lease, 1, false).unwrap().pods, [lease.pod]);

    world.run(10);
    assert!(!world.is_void(&lease, 1));
    world.fleet.policy_mut().shared = true;
    world.fleet.cut_off(world.now);
    world.publish();
    assert!(world.is_void(&lease, 1) && world.lease(SID, 1).is_none());
}

#[test]
fn a_renewal_of_a_session_that_the_table_lacks_voids_it() {
    let (lease, mut world) = (world().lease(SID, 1).unwrap(), world());
    assert_eq!(world.check_in(&lease, 1, true), Some(Void::default()));
    world.run(1);
    assert!(world.is_void(&lease, 1));
}

#[test]
fn a_replica_that_leaves_records_its_renewals_and_promises_no_more() {
    let mut world = world();
    let lease = world.lease(SID, 1).unwrap();
    world.run(60);
    world.check_in(&lease, 1, true).unwrap();
    world.fleet.leave("a", world.now);
    let pin = world.fleet.service(&chat()).unwrap().table.pin(lease.ids[0]).unwrap();
    assert_eq!(pin.last_used.since(world.now).as_secs(), LEASE);
    assert_eq!(world.check_in(&lease, 1, true), None);
}

#[test]
fn a_replica_that_starts_counts_each_session_as_leased_by_another() {
    let mut first = world();
    first.call(SID, 1, OK);
    let mut second = World::new(&[], 0);
    (second.fleet.policy_mut().cache, second.fleet.policy_mut().shared, second.now) = (true, true, first.now);
    first.fleet.records_of(&chat()).into_iter().for_each(|change| second.fleet.load(change, second.now));
    for (seconds, sessions) in [(LEASE + IDLE - 1, 1), (3, 0)] {
        second.fleet.synced(second.now);
        second.run(seconds);
        assert_eq!(second.sessions(1), sessions);
    }
}

#[test]
fn there_is_no_lease_where_nothing_could_say_what_is_in_flight_or_for_two_sessions() {
    let mut world = world();
    world.apply(PodSpec { hook: Some(Hook { sidecar: false, ..HOOK }), ..pod(2) });
    assert_eq!(world.lease(&[("sid", "b")], 2), None);
    world.fleet.apply_service(service(&[("session", "header:sid, header:other")]));
    let (one, other) = (("sid", "a"), ("other", "c"));
    assert!(world.lease(&[one], 1).is_some() && world.lease(&[other], 1).is_some());
    assert_eq!(world.lease(&[one, other], 1), None);
}

#[test]
fn only_a_first_request_that_every_replica_would_route_alike_need_not_wait_for_the_store() {
    let mut world = world();
    let repeats = |world: &mut World, id, response: &[(&str, &str)], change: fn(&mut World)| {
        let mut exchange = world.begin(&[("sid", id)]);
        change(world);
        world.answer(&mut exchange, 1, response);
        exchange.is_adoption_repeatable()
    };
    assert!(repeats(&mut world, "a", OK, |_| {}));
    assert!(!repeats(&mut world, "a", OK, |_| {}));
    assert!(!repeats(&mut world, "b", &[(":status", "200"), ("sid", "minted")], |_| {}));
    assert!(!repeats(&mut world, "c", OK, |world| world.apply(pod(3))));
}

#[test]
fn a_long_request_of_a_leased_session_is_marked_as_soon_as_any() {
    let mut world = world();
    let lease = world.lease(SID, 1).unwrap();
    let mut long_poll = world.begin(SID);
    world.run(18);
    let state = |world: &World| world.fleet.service(&chat()).unwrap().table.state(lease.ids[0]);
    assert_eq!(state(&world), Some(State::Streaming));
    world.fleet.finish(&mut long_poll, world.now);
    assert_eq!(state(&world), Some(State::Active));
}

#[test]
fn a_lease_counts_before_its_request_has_ended_unless_the_answer_may_yet_reject_the_id() {
    let mut world = world();
    for (id, kind, is_leased) in [("a", "text/html", true), ("b", "application/grpc", false)] {
        let mut exchange = world.begin(&[("sid", id), ("content-type", kind)]);
        world.answer(&mut exchange, 1, &[(":status", "200"), ("content-type", kind)]);
        let (_, lease) = world.fleet.grant_with_lease(&mut exchange, false, world.now).unwrap();
        assert_eq!(lease.is_some(), is_leased);
        if let Some(lease) = lease {
            let pin = world.fleet.service(&chat()).unwrap().table.pin(lease.ids[0]).unwrap();
            assert_eq!(pin.last_used.since(world.now), lease.length);
        } else {
            world.fleet.trailers(&exchange, &Headers::from_iter([("grpc-status", "5")]), world.now);
        }
    }
    assert_eq!(world.sessions(1), 1);
}
