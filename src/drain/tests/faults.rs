//! One fault at a time. Replicas here have a real link to the simulation's store.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::simulation::TrueTime;
use super::simulation::replica::Replica;
use super::simulation::valkey::{Data, Valkey};
use super::simulation::wire::{Connection, Trouble};
use super::*;
use crate::drain::faults::FaultKind;
use crate::drain::output::Change;
use crate::drain::tunnels::Tunnel;

const SID: &[(&str, &str)] = &[("sid", "a")];
const STREAM: &[(&str, &str)] = &[(":status", "200"), ("content-type", "text/event-stream")];

/// Replicas whose sources list pods 1 and 2, of a service with an `idle-timeout` of a minute.
struct Cluster {
    time: TrueTime,
    store: Arc<Mutex<Valkey>>,
    replicas: Vec<Replica>,
}

fn target() -> Target {
    Target { service: chat(), port: 80, subset: String::new() }
}

impl Cluster {
    fn new(skews_ms: &[i64]) -> Self {
        let mut cluster = Self { time: TrueTime::start(), store: Arc::default(), replicas: Vec::new() };
        skews_ms.iter().for_each(|skew_ms| cluster.start(*skew_ms));
        cluster.wait(10);
        cluster
    }

    fn start(&mut self, skew_ms: i64) {
        self.start_with(skew_ms, &[1, 2]);
    }

    fn start_with(&mut self, skew_ms: i64, pods: &[u8]) {
        let connection = Connection { store: self.store.clone(), wire: Arc::default(), time: self.time.clone() };
        let seed = self.time.now().0 + self.replicas.len() as u64;
        self.replicas.push(Replica::start(connection, Policy::default(), skew_ms, seed));
        self.on(self.replicas.len() - 1, |fleet, now| {
            fleet.apply_service(service(&[("session", "header:sid"), ("idle-timeout", "60s")]));
            pods.iter().for_each(|n| fleet.apply_pod(pod(*n), now));
        });
    }

    fn on<T>(&self, replica: usize, change: impl FnOnce(&mut Fleet, Time) -> T) -> T {
        self.replicas[replica].keeper.update(change)
    }

    fn wait(&mut self, seconds: u64) {
        self.wait_and(seconds, |_| {});
    }

    fn wait_and(&mut self, seconds: u64, act: impl Fn(&Self)) {
        let end = self.time.now() + Duration::from_secs(seconds);
        while self.time.now() < end {
            let now = self.time.step();
            self.replicas.iter_mut().for_each(|replica| replica.run(now));
            act(self);
        }
    }

    fn trouble(&self, replica: usize, trouble: Option<Trouble>) {
        self.replicas[replica].wire.lock().trouble = trouble;
    }

    /// A request of session `a` that pod `n` answers, and that stays open.
    fn open(&self, replica: usize, n: u8, response: &[(&str, &str)]) -> Exchange {
        self.on(replica, |fleet, now| {
            let mut exchange = fleet.request(&target(), SID.iter().copied().collect(), now).unwrap();
            let upstream = Upstream { pod: Some(address(n)), proxy: None };
            fleet.response(&mut exchange, upstream, &response.iter().copied().collect(), now);
            exchange
        })
    }

    fn call(&self, replica: usize, n: u8) -> Route {
        let mut exchange = self.open(replica, n, OK);
        self.on(replica, |fleet, now| fleet.finish(&mut exchange, now));
        exchange.route
    }

    fn withdraw_everywhere(&self, n: u8) {
        (0..self.replicas.len()).for_each(|replica| self.on(replica, |fleet, now| fleet.withdraw_pod(&uid(n), now)));
    }

    fn released(&self, replica: usize, n: u8) -> Option<Reason> {
        self.on(replica, |fleet, now| Some(fleet.drain_status(&uid(n), now)?.release?.reason))
    }

    fn stored_pins(&self) -> usize {
        self.store.lock().data.records.keys().filter(|key| key[0] == b'3').count()
    }

    /// The first replica holds pod 1 for `seconds`, and has released it a few seconds later.
    #[track_caller]
    fn assert_held_for(&mut self, seconds: u64) {
        self.wait(seconds);
        assert_eq!(self.released(0, 1), None);
        self.wait(10);
        assert_eq!(self.released(0, 1), Some(Reason::SessionsEnded));
    }
}

#[test]
fn a_gap_is_waited_out_in_full_by_a_replica_whose_clock_is_ahead() {
    let mut cluster = Cluster::new(&[30_000, 0]);
    cluster.on(1, |fleet, now| fleet.mark_unseen(&uid(1), now));
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(58);
}

#[test]
fn a_gap_is_not_shortened_by_a_predecessor_whose_clock_was_ahead() {
    let mut cluster = Cluster::new(&[30_000]);
    cluster.replicas.clear();
    cluster.wait(10);
    cluster.start(0);
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(60);
}

#[test]
fn replicas_that_stop_together_leave_a_gap() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.replicas.iter().for_each(|replica| replica.keeper.queue_farewell());
    cluster.replicas.drain(..).for_each(|mut replica| assert!(replica.sync()));
    cluster.wait(20);
    cluster.start(0);
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(60);
}

#[test]
fn sessions_that_a_full_store_lost_with_the_last_replica_are_waited_out() {
    let mut cluster = Cluster::new(&[0]);
    cluster.store.lock().is_full = true;
    cluster.call(0, 1);
    cluster.withdraw_everywhere(1);
    cluster.wait(5);
    cluster.replicas.clear();
    cluster.store.lock().is_full = false;
    cluster.start_with(0, &[2]);
    assert_eq!(cluster.replicas[0].sessions(), 0);
    cluster.assert_held_for(60);
}

#[test]
fn a_replica_that_stops_alone_leaves_none() {
    let mut cluster = Cluster::new(&[0, 0]);
    let mut leaver = cluster.replicas.remove(1);
    leaver.keeper.queue_farewell();
    leaver.sync();
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(0);
}

#[test]
fn an_outage_is_a_gap_while_another_replica_is_missing() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.trouble(1, Some(Trouble::Refused));
    cluster.wait(100);
    cluster.trouble(0, Some(Trouble::Refused));
    cluster.wait(3);
    cluster.call(1, 1);
    cluster.trouble(0, None);
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(58);
}

#[test]
fn a_replica_that_lost_its_place_in_the_log_hears_of_the_pods_that_it_missed() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.trouble(1, Some(Trouble::Refused));
    cluster.on(0, |fleet, now| fleet.apply_pod(pod(3), now));
    cluster.call(0, 3);
    cluster.wait(40);
    cluster.trouble(1, None);
    let mut updates = cluster.replicas[1].keeper.follow();
    cluster.wait(2);
    assert_eq!(cluster.call(1, 3), pinned(3));
    assert_eq!(cluster.on(1, |fleet, _| fleet.peers_members(fleet.service(&chat()).unwrap()).count()), 1);
    assert!(std::iter::from_fn(|| updates.try_recv().ok()).any(|update| update.services.contains(&chat())));
}

#[test]
fn a_pod_that_only_another_replica_lists_is_known_for_as_long_as_that_one_runs() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.on(0, |fleet, now| fleet.apply_pod(pod(3), now));
    cluster.wait(3700);
    cluster.call(0, 3);
    cluster.wait(1);
    assert_eq!(cluster.call(1, 3), pinned(3));
}

#[test]
fn a_replica_that_lost_its_place_in_a_full_stores_log_hears_of_the_sessions_that_it_missed() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.store.lock().is_full = true;
    cluster.wait(1);
    cluster.replicas[1].keeper.beat();
    cluster.replicas[1].sync();
    cluster.call(0, 1);
    // Long enough for the log to drop the session, and too short to count as dead.
    let other = cluster.replicas.remove(1);
    cluster.wait_and(4, |cluster| cluster.replicas[0].keeper.beat());
    assert_eq!(cluster.on(0, |fleet, _| fleet.replicas()), 2);
    cluster.replicas.push(other);
    cluster.wait(3);
    assert_eq!(cluster.replicas[1].sessions(), 1);
}

#[test]
fn a_restored_store_loses_the_sessions_of_a_released_pod() {
    let mut cluster = Cluster::new(&[0, 0]);
    let _stream = cluster.open(0, 1, STREAM);
    cluster.wait(3);
    let snapshot = cluster.store.lock().data.clone();
    cluster.withdraw_everywhere(1);
    cluster.on(0, |fleet, now| fleet.release_now(&uid(1), now)).unwrap();
    cluster.wait(3);
    cluster.store.lock().data = snapshot;
    assert_eq!(cluster.stored_pins(), 1);
    cluster.wait(3);
    assert_eq!((cluster.stored_pins(), cluster.replicas[0].sessions(), cluster.replicas[1].sessions()), (0, 0, 0));
}

#[test]
fn a_restored_store_takes_back_no_use() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.call(0, 1);
    cluster.wait(1);
    let snapshot = cluster.store.lock().data.clone();
    cluster.wait(50);
    cluster.call(0, 1);
    let last_used = |cluster: &Cluster| {
        cluster.on(0, |fleet, _| fleet.service(&chat()).unwrap().table.all().map(|(_, pin)| pin.last_used).max())
    };
    let before = last_used(&cluster);
    cluster.store.lock().data = snapshot;
    cluster.wait(50);
    assert_eq!((last_used(&cluster), cluster.call(1, 1)), (before, pinned(1)));
}

#[test]
fn a_replica_that_hears_late_of_a_removal_finishes_it_too() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.on(1, |fleet, now| fleet.withdraw_pod(&uid(1), now));
    cluster.on(1, |fleet, now| fleet.release_now(&uid(1), now)).unwrap();
    cluster.wait(5);
    cluster.on(0, |fleet, now| fleet.withdraw_pod(&uid(1), now));
    cluster.assert_held_for(0);
}

#[test]
fn a_stream_stays_on_record_while_its_proxy_looks_for_another_replica() {
    let report = |cluster: &Cluster, replica: usize, proxy: u64, streams: u32| {
        cluster.on(replica, |fleet, now| fleet.note_load_report(proxy, [(chat(), address(1), streams)], now));
    };
    let mut cluster = Cluster::new(&[0, 0]);
    let _stream = cluster.open(1, 1, STREAM);
    cluster.withdraw_everywhere(1);
    cluster.wait_and(5, |cluster| report(cluster, 1, 1, 1));
    let mut leaver = cluster.replicas.remove(1);
    leaver.keeper.queue_farewell();
    leaver.sync();
    cluster.wait_and(2, |cluster| report(cluster, 0, 2, 0));
    cluster.wait_and(100, |cluster| report(cluster, 0, 1, 1));
    cluster.wait_and(58, |cluster| report(cluster, 0, 1, 0));
    assert_eq!(cluster.released(0, 1), None);
    cluster.wait_and(5, |cluster| report(cluster, 0, 1, 0));
    assert_eq!(cluster.released(0, 1), Some(Reason::SessionsEnded));
}

#[test]
fn a_plain_envoys_report_says_nothing_of_a_stream_that_may_pass_a_waypoint() {
    for (tunnel, released) in [(Tunnel::Refused, Some(Reason::SessionsEnded)), (Tunnel::Required, None)] {
        let mut cluster = Cluster::new(&[0, 0]);
        let _stream = cluster.open(1, 1, STREAM);
        cluster.on(0, |fleet, _| fleet.set_tunnel(&uid(1), tunnel));
        cluster.wait(3);
        let mut leaver = cluster.replicas.remove(1);
        leaver.keeper.queue_farewell();
        leaver.sync();
        cluster.withdraw_everywhere(1);
        cluster.wait_and(100, |cluster| cluster.on(0, |fleet, now| fleet.note_load_report(1, [], now)));
        assert_eq!(cluster.released(0, 1), released);
    }
}

#[test]
fn a_replica_that_finds_a_session_before_its_service_deletes_nothing() {
    let mut cluster = Cluster::new(&[0]);
    cluster.call(0, 1);
    cluster.wait(1);
    cluster.replicas.clear();
    cluster.store.lock().data.records.retain(|key, _| key[0] == b'3');
    cluster.start(0);
    cluster.wait(2);
    assert_eq!((cluster.stored_pins(), cluster.call(0, 1)), (1, pinned(1)));
}

#[test]
fn a_step_of_the_clock_is_no_gap_and_moves_no_timeout() {
    for step_ms in [-3_600_000, 3_600_000] {
        let mut cluster = Cluster::new(&[0]);
        cluster.call(0, 1);
        cluster.withdraw_everywhere(1);
        cluster.replicas[0].clock.step_ms.store(step_ms, Ordering::Relaxed);
        cluster.assert_held_for(58);
        let (gaps, faults) = cluster.on(0, |fleet, now| (fleet.counters().gaps, fleet.faults(now)));
        assert_eq!((gaps, faults), (0, vec![FaultKind::ClockStepped.into()]));
    }
}

#[test]
fn a_pod_that_started_during_a_gap_is_exposed_to_it_and_a_later_one_is_not() {
    let mut world = World::new(&[], 1);
    let since = world.now;
    world.wait(10);
    world.fleet.note_gap(since, world.now);
    world.wait(5);
    world.apply(PodSpec { started: Some(since), ..pod(2) });
    world.apply(PodSpec { started: Some(world.now), ..pod(3) });
    (2..=3).for_each(|n| world.fleet.start_drain(&uid(n), world.now));
    world.wait(5);
    assert_eq!((world.released(2), world.released(3)), (None, Some((Reason::SessionsEnded, 0))));
}

#[test]
fn a_gap_prolongs_the_wait_for_untracked_sessions() {
    let mut world = World::new(&[("idle-timeout", "60s")], 2);
    world.fleet.mark_unseen(&uid(1), world.now);
    world.fleet.start_drain(&uid(1), world.now);
    world.wait(50);
    world.fleet.note_gap(world.now - Duration::from_secs(10), world.now);
    world.wait(59);
    assert_eq!(world.released(1), None);
}

#[test]
fn a_pause_of_two_seconds_is_a_gap() {
    let mut cluster = Cluster::new(&[0]);
    let end = cluster.time.now() + Duration::from_secs(2);
    while cluster.time.step() < end {}
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(58);
}

#[test]
fn a_request_that_is_routed_again_is_counted_once() {
    let mut world = World::new(&[], 2);
    let counts = |world: &World| (world.fleet.totals().balanced, world.fleet.totals().pinned);
    let mut second = world.begin(SID);
    let before = counts(&world);
    world.call(SID, 1, OK);
    world.fleet.reconsider(&target(), &mut second, world.now);
    world.answer(&mut second, 1, OK);
    world.fleet.finish(&mut second, world.now);
    assert_eq!((before, counts(&world)), ((0, 0), (1, 1)));
}

#[test]
fn the_pod_that_loses_a_race_of_first_requests_is_held() {
    let mut world = World::new(&[], 2);
    let (mut first, mut second) = (world.begin(SID), world.begin(SID));
    for (exchange, n) in [(&mut first, 1), (&mut second, 2)] {
        world.answer(exchange, n, OK);
        world.fleet.finish(exchange, world.now);
    }
    world.fleet.start_drain(&uid(2), world.now);
    world.wait(5);
    assert!(matches!(world.status(2).holds[..], [Hold::UnknownSessions(_)]));
}

#[test]
fn a_session_that_a_route_moves_out_of_its_subset_holds_the_pod_that_serves_it() {
    let mut world = World::new(&[], 1);
    let mut canary = pod(2);
    canary.services.get_mut(&chat()).unwrap().subsets.insert("v2".into());
    world.apply(canary);
    world.call(SID, 1, OK);
    let v2 = Target { subset: "v2".into(), ..target() };
    let mut exchange = world.fleet.request(&v2, SID.iter().copied().collect(), world.now).unwrap();
    world.answer(&mut exchange, 2, OK);
    world.fleet.finish(&mut exchange, world.now);
    assert_eq!((world.sessions(1), world.sessions(2), world.route(SID)), (0, 1, pinned(2)));
}

#[test]
fn a_session_is_pinned_through_a_subset_that_only_its_caller_defines() {
    let mut world = World::new(&[], 2);
    world.call(SID, 1, OK);
    let theirs = Target { subset: "theirs".into(), ..target() };
    assert_eq!(world.fleet.request(&theirs, SID.iter().copied().collect(), world.now).unwrap().route, pinned(1));
}

fn other() -> Name {
    Name::new("shop", "other")
}

/// Pod 1 is in two services, and has left `chat` with session `a` there.
fn departure() -> World {
    let mut world = World::new(&[("idle-timeout", "60s"), ("max-drain", "5m")], 2);
    world.fleet.apply_service(ServiceSpec { name: other(), ..service(&[("session", "header:sid")]) });
    let membership = pod(1).services[&chat()].clone();
    world.apply(PodSpec { services: [(chat(), membership.clone()), (other(), membership.clone())].into(), ..pod(1) });
    world.call(SID, 1, OK);
    world.apply(PodSpec { services: [(other(), membership)].into(), ..pod(1) });
    world
}

#[test]
fn a_pod_that_leaves_one_of_its_services_is_held_there_as_in_a_drain() {
    let mut world = departure();
    let mut slow = world.begin(SID);
    world.call(&[("sid", "a"), (":method", "DELETE")], 1, OK);
    world.wait(100);
    assert_eq!(world.status(1).holds, [Hold::InFlight(1)]);
    world.fleet.mark_unseen(&uid(1), world.now);
    world.fleet.finish(&mut slow, world.now);
    world.wait(59);
    assert!(matches!(world.status(1).holds[..], [Hold::UnknownSessions(_)]));
    world.wait(2);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
    assert!(world.fleet.pod(&uid(1)).unwrap().takes_new_sessions(&other()));
}

#[test]
fn sessions_that_a_departure_loses_at_its_deadline_are_reported() {
    let mut world = departure();
    for _ in 0..6 {
        assert_eq!(world.route(SID), pinned(1));
        world.wait(50);
    }
    assert_eq!((world.released(1), world.fleet.totals().sessions_lost), (Some((Reason::Deadline, 1)), 1));
}

#[test]
fn a_backend_that_has_restarted_is_held_only_for_the_sessions_that_it_still_accepts() {
    let mut world = World::new(&[], 2);
    world.call(SID, 1, OK);
    world.call(&[("sid", "b")], 1, OK);
    for health in [Health::Down, Health::Ready] {
        world.fleet.set_health(&uid(1), health, world.now);
        world.wait(1);
    }
    assert_eq!((world.sessions(1), world.route(SID)), (0, pinned(1)));
    world.call(SID, 1, OK);
    assert_eq!(world.sessions(1), 1);
}

#[test]
fn deleting_a_service_in_mid_drain_ends_the_drain_and_reports_its_sessions() {
    let mut world = World::new(&[], 2);
    world.call(SID, 1, OK);
    let mut open = world.begin(SID);
    world.delete(pod(1), 3630);
    world.wait(5);
    world.fleet.delete_service(&chat());
    world.fleet.finish(&mut open, world.now);
    world.wait_reporting(1, Report::default(), 3);
    assert_eq!(world.released(1).map(|(_, lost)| lost), Some(1));
    assert!(world.fleet.take_output().changes.iter().any(|change| matches!(change, Change::Unpin(..))));
}

#[test]
fn a_cut_off_replicas_old_record_of_a_pod_does_not_erase_its_gap_from_the_store() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.trouble(1, Some(Trouble::RepliesLost));
    cluster.on(0, |fleet, now| fleet.mark_unseen(&uid(1), now));
    cluster.wait(1);
    cluster.on(1, |fleet, now| fleet.set_health(&uid(1), Health::Unready, now));
    cluster.wait(3);
    cluster.trouble(1, Some(Trouble::Refused));
    cluster.wait(2);
    cluster.start(0);
    assert!(cluster.on(2, |fleet, _| fleet.pod(&uid(1)).unwrap().record.unseen_until.is_some()));
}

#[test]
fn a_replica_that_stops_in_the_middle_of_a_refill_leaves_a_gap_and_pods_that_route() {
    let mut cluster = Cluster::new(&[0]);
    cluster.call(0, 1);
    cluster.withdraw_everywhere(1);
    cluster.wait(10);
    cluster.store.lock().data = Data::default();
    cluster.on(0, |fleet, now| fleet.mark_unseen(&uid(1), now - Duration::from_secs(100)));
    // The first step finds the store empty, and the second writes the pod's record, but no service and no session.
    (0..2).for_each(|_| _ = cluster.replicas[0].sync());
    cluster.replicas.clear();
    cluster.start_with(0, &[2]);
    let members = cluster.on(0, |fleet, _| fleet.service(&chat()).unwrap().members.clone());
    assert_eq!(members, [uid(1), uid(2)].into());
    cluster.assert_held_for(60);
}

#[test]
fn a_replica_that_gives_up_its_own_table_takes_none_of_the_others_sessions_for_expired() {
    let mut cluster = Cluster::new(&[0]);
    cluster.call(0, 1);
    cluster.trouble(0, Some(Trouble::Refused));
    cluster.store.lock().data = Data::default();
    cluster.wait(1);
    cluster.start(0);
    cluster.wait(100);
    cluster.trouble(0, None);
    cluster.wait(3);
    assert_eq!((cluster.replicas[0].sessions(), cluster.replicas[1].sessions()), (1, 1));
}

#[test]
fn a_late_record_of_a_stream_on_a_pod_that_has_exited_is_not_kept() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.on(0, |fleet, now| {
        fleet.start_drain(&uid(1), now);
        fleet.remove_pod(&uid(1), now);
    });
    cluster.trouble(1, Some(Trouble::Refused));
    let _stream = cluster.open(1, 1, STREAM);
    cluster.wait(3);
    cluster.trouble(1, None);
    cluster.wait(120);
    assert_eq!(cluster.replicas[0].sessions(), 0);
}

#[test]
fn an_answer_that_a_sidecar_saw_leave_holds_the_pod_until_a_lost_proxy_would_be_noticed() {
    let mut world = World::new(&[], 2);
    let _unanswered = world.begin(&[]);
    world.delete(pod(1), 3600);
    world.wait_reporting(1, Report { in_flight: 1, ..Report::default() }, 100);
    world.wait_reporting(1, Report::default(), 20);
    world.wait_reporting(1, Report { in_flight: 1, ..Report::default() }, 1);
    world.wait_reporting(1, Report::default(), 29);
    assert_eq!(world.status(1).holds, [Hold::Unanswered(1)]);
    assert!(world.status(1).expected_end < world.now + Duration::from_secs(5));
    world.wait_reporting(1, Report::default(), 5);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn a_second_restore_in_the_middle_of_a_refill_leaves_no_replica_deaf_to_the_others() {
    let mut cluster = Cluster::new(&[0, 0]);
    let snapshot = cluster.store.lock().data.clone();
    cluster.wait(2);
    cluster.trouble(0, Some(Trouble::Slow));
    for _ in 0..2 {
        cluster.store.lock().data = snapshot.clone();
        cluster.wait(2);
    }
    cluster.trouble(0, None);
    cluster.wait(20);
    assert_eq!(cluster.on(0, |fleet, _| fleet.replicas()), 2);
}

#[test]
fn a_store_with_no_replica_on_record_is_a_gap_for_the_next() {
    let mut cluster = Cluster::new(&[0]);
    cluster.replicas.clear();
    // Replicas that leave together can each count on the other to stay on record.
    cluster.store.lock().data.records.retain(|key, _| key[0] != b'4');
    cluster.wait(100);
    cluster.start(0);
    cluster.withdraw_everywhere(1);
    cluster.assert_held_for(55);
}

#[test]
fn a_stream_on_a_pod_that_no_replica_knows_is_not_kept_for_ever() {
    let mut cluster = Cluster::new(&[0]);
    let _stream = cluster.open(0, 1, STREAM);
    cluster.wait(3);
    cluster.replicas.clear();
    cluster.store.lock().data.records.retain(|key, _| key[0] != b'2');
    cluster.start_with(0, &[2]);
    cluster.wait(250);
    assert_eq!(cluster.replicas[0].sessions(), 1);
    cluster.wait(100);
    assert_eq!((cluster.replicas[0].sessions(), cluster.stored_pins()), (0, 0));
}

#[test]
fn a_replica_rejoins_although_the_others_keep_trimming_the_logs_start() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.trouble(0, Some(Trouble::Refused));
    cluster.wait(60);
    cluster.trouble(0, Some(Trouble::Slow));
    cluster.wait_and(20, |cluster| cluster.replicas[1].keeper.beat());
    assert!(!cluster.replicas[0].keeper.store_failed());
}

#[test]
fn a_replica_that_leaves_before_the_store_has_its_sessions_again_leaves_the_others_a_gap() {
    let mut cluster = Cluster::new(&[0]);
    cluster.call(0, 1);
    cluster.store.lock().data = Data::default();
    cluster.replicas[0].keeper.beat();
    (0..2).for_each(|_| _ = cluster.replicas[0].sync());
    cluster.start(0);
    let hello = cluster.on(1, |fleet, now| fleet.heartbeat("newcomer", now));
    cluster.on(0, |fleet, now| fleet.absorb_record(hello, now));
    cluster.replicas[0].keeper.queue_farewell();
    cluster.replicas.remove(0).sync();
    cluster.withdraw_everywhere(1);
    cluster.wait(10);
    assert!(cluster.on(0, |fleet, _| fleet.pod(&uid(1)).unwrap().record.unseen_until.is_some()));
}

#[test]
fn a_pod_that_one_replica_has_listed_again_keeps_its_sessions_on_the_other() {
    let mut cluster = Cluster::new(&[0, 0]);
    cluster.withdraw_everywhere(1);
    cluster.wait(10);
    cluster.on(0, |fleet, now| fleet.apply_pod(pod(1), now));
    cluster.call(0, 1);
    cluster.wait(1);
    assert_eq!(cluster.call(1, 1), pinned(1));
}

#[test]
fn an_unanswered_request_that_can_start_no_session_does_not_hold_a_pod_with_a_sidecar() {
    let mut world = World::of(service(&[("session", "none")]), 2);
    let _unanswered = world.begin(&[]);
    world.delete(pod(1), 3600);
    world.wait_reporting(1, Report::default(), 5);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}
