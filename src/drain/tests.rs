//! Scenarios for the whole core, on a virtual clock.

mod app;
mod applications;
mod browser;
mod faults;
mod groups;
mod ids;
mod leases;
mod merging;
mod replicas;
mod simulation;
mod waypoints;

use std::net::SocketAddr;
use std::time::Duration;

use super::exchange::{Exchange, Upstream};
use super::fleet::{Fleet, Policy};
use super::model::*;
use super::output::NoticeKind;
use super::placement::{Route, Target};
use super::state::{Hold, Phase, Reason};
use super::status::DrainStatus;
use crate::session::id::{HashKey, PodUid};
use crate::session::message::Headers;
use crate::session::settings::settings;
use crate::session::time::Time;

const HOOK: Hook = Hook { own_grace_seconds: 30, sidecar: true, own_pre_stop: true };
const OK: &[(&str, &str)] = &[(":status", "200")];

struct World {
    fleet: Fleet,
    now: Time,
}

fn uid(n: u8) -> PodUid {
    format!("uid-{n}").as_str().into()
}

fn address(n: u8) -> SocketAddr {
    ([10, 0, 0, n], 8080).into()
}

fn chat() -> Name {
    Name::new("shop", "chat")
}

fn service(pairs: &[(&str, &str)]) -> ServiceSpec {
    ServiceSpec { name: chat(), settings: settings(pairs), hashed: [(80, String::new())].into(), ..Default::default() }
}

fn pod(n: u8) -> PodSpec {
    PodSpec {
        uid: uid(n),
        name: Name::new("shop", format!("chat-{n}")),
        health: Health::Ready,
        started: Some(Time(n.into())),
        stateful: false,
        hook: Some(HOOK),
        deletion: None,
        services: [(chat(), Membership { addresses: [(80, address(n))].into(), ..Default::default() })].into(),
    }
}

impl World {
    fn of(spec: ServiceSpec, pods: u8) -> Self {
        let mut world = Self { fleet: Fleet::new(Policy::default(), HashKey([7; 32])), now: Time(1_800_000_000_000) };
        world.fleet.apply_service(spec);
        (1..=pods).for_each(|n| world.apply(pod(n)));
        world.wait(1);
        world
    }

    fn new(extra: &[(&str, &str)], pods: u8) -> Self {
        Self::of(service(&[&[("session", "header:sid"), ("ended-by", "DELETE")], extra].concat()), pods)
    }

    fn apply(&mut self, spec: PodSpec) {
        self.fleet.apply_pod(spec, self.now);
    }

    fn delete(&mut self, spec: PodSpec, grace: u64) {
        self.apply(PodSpec { deletion: Some(Deletion { kill_at: self.now + Duration::from_secs(grace) }), ..spec });
    }

    fn wait(&mut self, seconds: u64) {
        for _ in 0..seconds * 2 {
            self.now = self.now + Duration::from_millis(500);
            self.fleet.advance(self.now);
        }
    }

    fn wait_reporting(&mut self, n: u8, report: Report, seconds: u64) {
        for _ in 0..seconds {
            self.fleet.report(&uid(n), report, self.now);
            self.wait(1);
        }
    }

    fn begin(&mut self, fields: &[(&str, &str)]) -> Exchange {
        let target = Target { service: chat(), port: 80, subset: String::new() };
        self.fleet.request(&target, fields.iter().copied().collect(), self.now).unwrap()
    }

    fn answer(&mut self, exchange: &mut Exchange, n: u8, fields: &[(&str, &str)]) -> Option<String> {
        let upstream = Upstream { pod: Some(address(n)), proxy: None };
        self.fleet.response(exchange, upstream, &fields.iter().copied().collect(), self.now)
    }

    fn call(&mut self, request: &[(&str, &str)], n: u8, response: &[(&str, &str)]) {
        let mut exchange = self.begin(request);
        self.answer(&mut exchange, n, response);
        self.fleet.finish(&mut exchange, self.now);
    }

    fn route(&mut self, fields: &[(&str, &str)]) -> Route {
        let mut exchange = self.begin(fields);
        self.fleet.finish(&mut exchange, self.now);
        exchange.route
    }

    fn status(&self, n: u8) -> DrainStatus {
        self.fleet.drain_status(&uid(n), self.now).unwrap()
    }

    fn released(&self, n: u8) -> Option<(Reason, u64)> {
        self.status(n).release.map(|release| (release.reason, release.sessions_lost))
    }

    fn sessions(&self, n: u8) -> usize {
        self.fleet.service(&chat()).unwrap().table.count(&uid(n))
    }
}

fn pinned(n: u8) -> Route {
    Route::Pinned(uid(n), address(n))
}

#[test]
fn the_first_writer_wins_and_landing_elsewhere_moves_nothing() {
    let mut world = World::new(&[], 2);
    let (mut first, mut second) = (world.begin(&[("sid", "a")]), world.begin(&[("sid", "a")]));
    assert_eq!(first.route, Route::Balanced);
    world.answer(&mut first, 1, OK);
    world.answer(&mut second, 2, OK);
    world.call(&[("sid", "a"), (":method", "DELETE")], 2, OK);
    assert_eq!(world.route(&[("sid", "a")]), pinned(1));
    assert_eq!(world.fleet.totals().landed_elsewhere, 1);
}

#[test]
fn a_rejected_or_replaced_unknown_id_makes_no_pin() {
    let mut world = World::new(&[], 1);
    world.call(&[("sid", "a")], 1, &[(":status", "404"), ("sid", "a")]);
    world.call(&[("sid", "b")], 1, &[(":status", "200"), ("sid", "fresh")]);
    let mut grpc = world.begin(&[("sid", "c")]);
    world.answer(&mut grpc, 1, &[(":status", "200"), ("content-type", "application/grpc")]);
    world.fleet.trailers(&grpc, &Headers::from_iter([("grpc-status", "5")]), world.now);
    assert_eq!(world.sessions(1), 1);
    assert_eq!(world.route(&[("sid", "fresh")]), pinned(1));
}

#[test]
fn a_rotated_id_is_one_session_and_the_old_id_keeps_it_alive() {
    let mut world = World::new(&[("idle-timeout", "100s")], 2);
    world.call(&[], 1, &[(":status", "200"), ("sid", "old")]);
    world.call(&[("sid", "old")], 1, &[(":status", "302"), ("sid", "new")]);
    for _ in 0..5 {
        world.wait(90);
        assert_eq!((world.sessions(1), world.route(&[("sid", "old")])), (1, pinned(1)));
    }
    assert_eq!(world.route(&[("sid", "new")]), pinned(1));
    world.wait(101);
    assert_eq!((world.route(&[("sid", "old")]), world.route(&[("sid", "new")])), (Route::Balanced, Route::Balanced));
}

#[test]
fn only_a_successful_end_ends_a_session_and_a_late_answer_does_not_revive_it() {
    let mut world = World::new(&[], 1);
    world.call(&[("sid", "a")], 1, OK);
    world.call(&[("sid", "a"), (":method", "DELETE")], 1, &[(":status", "405")]);
    assert_eq!(world.sessions(1), 1);
    let mut slow = world.begin(&[("sid", "a")]);
    world.call(&[("sid", "a"), (":method", "DELETE")], 1, OK);
    world.answer(&mut slow, 1, &[(":status", "200"), ("sid", "a")]);
    assert_eq!(world.sessions(1), 0);
}

#[test]
fn a_generated_cookie_that_nobody_returns_lapses_in_a_minute() {
    let cookie = GeneratedCookie { name: "lb".into(), ttl_seconds: 60, path: "/".into(), attributes: vec![] };
    let mut world =
        World::of(ServiceSpec { generated_cookie: Some(cookie), ..service(&[("session", "cookie:lb")]) }, 1);
    world.call(&[], 1, &[(":status", "200"), ("set-cookie", "lb=\"a\"")]);
    world.call(&[], 1, &[(":status", "200"), ("set-cookie", "lb=\"b\"")]);
    world.call(&[("cookie", "lb=\"b\"")], 1, OK);
    world.wait(61);
    assert_eq!(world.sessions(1), 1);

    world.delete(pod(1), 3630);
    let mut alone = world.begin(&[]);
    let field = world.answer(&mut alone, 1, OK).unwrap();
    let (pair, attributes) = field.split_once("; ").unwrap();
    assert_eq!((world.route(&[("cookie", pair)]), attributes), (pinned(1), "Max-Age=60; Path=/; HttpOnly"));
}

#[test]
fn a_drain_of_hours_ends_with_its_last_session() {
    let mut world = World::new(&[("max-drain", "10h")], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.delete(pod(1), 36_030);
    for _ in 0..9 {
        world.wait_reporting(1, Report::default(), 1200);
        assert_eq!(world.route(&[("sid", "a")]), pinned(1));
    }
    assert_eq!(world.status(1).expected_end, world.now + Duration::from_secs(1800));
    world.wait_reporting(1, Report::default(), 1799);
    assert_eq!(world.status(1).holds, [Hold::Sessions(1)]);
    world.wait_reporting(1, Report::default(), 2);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
    world.fleet.remove_pod(&uid(1), world.now);
    assert_eq!(world.status(1).phase, Phase::Exited);
    world.wait(601);
    assert_eq!(world.fleet.drains(world.now), []);
}

#[test]
fn a_deleted_pod_needs_a_fresh_word_from_its_hook() {
    let mut world = World::new(&[], 2);
    world.delete(pod(1), 3630);
    world.fleet.report(&uid(1), Report::default(), world.now);
    world.wait(5);
    assert_eq!(world.status(1).holds, [Hold::HookReport]);
    world.wait_reporting(1, Report { in_flight: 2, ..Report::default() }, 5);
    assert_eq!(world.status(1).holds, [Hold::InFlight(2)]);
    world.wait_reporting(1, Report::default(), 1);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn a_shortened_grace_leaves_the_application_its_own() {
    let mut world = World::new(&[], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.delete(pod(1), 3630);
    world.delete(pod(1), 50);
    world.wait(19);
    assert_eq!(world.released(1), None);
    world.wait(1);
    assert_eq!(world.released(1), Some((Reason::Deadline, 1)));
    assert_eq!(world.route(&[("sid", "a")]), Route::Balanced);
    world.wait(41);
    let kinds: Vec<_> = world.fleet.take_output().notices.iter().map(|notice| notice.kind).collect();
    assert_eq!(kinds, [NoticeKind::Started, NoticeKind::Held, NoticeKind::Released, NoticeKind::Overdue]);
}

#[test]
fn nothing_is_held_that_cannot_be_saved() {
    let mut world = World::new(&[], 3);
    (1..=3).for_each(|n| world.call(&[("sid", &n.to_string())], n, OK));
    world.delete(PodSpec { health: Health::Down, ..pod(1) }, 3630);
    world.delete(PodSpec { hook: None, ..pod(2) }, 30);
    world.delete(pod(3), 3630);
    world.wait_reporting(3, Report { app_exited: true, ..Report::default() }, 1);
    let reasons = [Reason::AppNotRunning, Reason::Unprotected, Reason::AppNotRunning];
    assert_eq!([1, 2, 3].map(|n| world.released(n)), reasons.map(|reason| Some((reason, 1))));
}

#[test]
fn the_applications_own_hook_decides_when_asked_to() {
    let mut world = World::new(&[("drain-until", "app-hook-returns")], 2);
    world.delete(pod(1), 3630);
    world.wait_reporting(1, Report::default(), 60);
    assert_eq!(world.status(1).holds, [Hold::AppHook]);
    world.call(&[("sid", "a")], 1, OK);
    world.wait_reporting(1, Report { app_hook_returned: true, in_flight: 1, ..Report::default() }, 2);
    assert_eq!(world.released(1), Some((Reason::AppHookReturned, 0)));
}

#[test]
fn a_lone_draining_pod_takes_new_sessions_until_another_is_ready() {
    let mut world = World::new(&[], 1);
    world.delete(pod(1), 3630);
    assert_eq!(world.route(&[]), Route::Placed(uid(1), address(1)));
    world.apply(pod(2));
    assert_eq!(world.route(&[]), Route::BalancedAfter(world.now + super::placement::REACH));
    world.wait(1);
    assert_eq!(world.route(&[]), Route::Balanced);
}

#[test]
fn a_stateful_or_released_pod_takes_no_new_session() {
    let mut world = World::new(&[], 1);
    world.call(&[("sid", "a")], 1, OK);
    world.delete(PodSpec { stateful: true, ..pod(1) }, 3630);
    assert_eq!((world.route(&[("sid", "b")]), world.route(&[("sid", "a")])), (Route::Refused, pinned(1)));

    let mut world = World::new(&[], 1);
    world.delete(pod(1), 3630);
    world.fleet.release_now(&uid(1), world.now).unwrap();
    assert_eq!(world.route(&[]), Route::Balanced);
}

#[test]
fn without_a_hash_concurrent_first_requests_agree_and_spread() {
    let mut world = World::of(ServiceSpec { hashed: Default::default(), ..service(&[("session", "header:sid")]) }, 4);
    world.delete(pod(4), 3630);
    let mut shares = std::collections::BTreeMap::new();
    for id in (0..900).map(|n| n.to_string()) {
        let Route::Placed(owner, at) = world.route(&[("sid", &id)]) else { panic!("not placed") };
        assert_eq!(world.route(&[("sid", &id)]), Route::Placed(owner.clone(), at));
        *shares.entry(owner).or_insert(0) += 1;
    }
    assert!(shares.len() == 3 && shares.values().all(|share| (250..350).contains(share)), "{shares:?}");
}

#[test]
fn a_pin_is_set_aside_only_when_its_owner_cannot_serve() {
    let mut world = World::new(&[], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.apply(PodSpec { health: Health::Unready, ..pod(1) });
    world.wait(59);
    assert_eq!(world.route(&[("sid", "a")]), pinned(1));
    world.wait(1);
    world.call(&[("sid", "a")], 2, &[(":status", "404")]);
    assert_eq!((world.sessions(1), world.route(&[("sid", "a")])), (1, Route::Balanced));
    world.call(&[("sid", "a")], 2, OK);
    world.apply(pod(1));
    assert_eq!(world.route(&[("sid", "a")]), pinned(2));
}

#[test]
fn a_pod_that_takes_over_a_name_or_an_address_inherits_nothing() {
    let mut world = World::new(&[], 1);
    world.call(&[("sid", "a")], 1, OK);
    world.apply(PodSpec { uid: uid(9), started: Some(world.now), ..pod(1) });
    world.apply(pod(1));
    assert_eq!((world.route(&[("sid", "a")]), world.sessions(9)), (Route::Balanced, 0));
    assert!(world.fleet.pod(&uid(1)).is_none());
}

#[test]
fn an_unknown_count_is_not_zero() {
    let mut world = World::new(&[("idle-timeout", "5m")], 3);
    world.call(&[("sid", "a")], 2, OK);
    world.delete(pod(2), 3630);
    world.wait(5);
    let since = world.now;
    world.now = since + Duration::from_secs(600);
    world.fleet.note_gap(since, world.now);
    world.delete(pod(1), 3630);
    world.wait_reporting(1, Report::default(), 299);
    assert!(matches!(world.status(1).holds[..], [Hold::UnknownSessions(_)]));
    assert_eq!(world.status(2).holds, [Hold::Sessions(1)]);
    world.wait_reporting(1, Report::default(), 2);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn without_a_hook_a_request_from_before_the_drain_holds_until_it_is_answered() {
    let mut world = World::new(&[], 2);
    let mut slow = world.begin(&[]);
    world.fleet.start_drain(&uid(1), world.now);
    world.wait(10);
    assert_eq!(world.status(1).holds, [Hold::Unanswered(1)]);
    world.answer(&mut slow, 2, OK);
    world.wait(1);
    assert_eq!(world.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn a_proxy_that_has_not_heard_yet_keeps_the_pod() {
    let mut world = World::new(&[], 2);
    world.fleet.start_drain(&uid(1), world.now);
    for _ in 0..20 {
        world.now = world.now + Duration::from_millis(900);
        world.call(&[], 1, OK);
        world.fleet.advance(world.now);
    }
    assert_eq!(world.released(1), None);
}

#[test]
fn a_removed_pod_drains_and_may_come_back() {
    let mut world = World::new(&[], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.fleet.withdraw_pod(&uid(1), world.now);
    world.wait(5);
    assert_eq!((world.status(1).phase, world.route(&[("sid", "a")])), (Phase::Draining, pinned(1)));
    world.apply(pod(1));
    assert_eq!((world.fleet.drains(world.now), world.sessions(1)), (vec![], 1));
}

#[test]
fn removing_the_label_lets_running_drains_finish_and_starts_no_hold() {
    let mut world = World::new(&[], 3);
    world.call(&[("sid", "a")], 1, OK);
    world.call(&[("sid", "b")], 2, OK);
    world.delete(pod(1), 3630);
    world.fleet.retire_service(&chat(), world.now);
    world.wait(5);
    world.delete(pod(2), 3630);
    assert_eq!((world.route(&[("sid", "a")]), world.status(2).phase), (pinned(1), Phase::Released));
    world.call(&[("sid", "a"), (":method", "DELETE")], 1, OK);
    world.wait_reporting(1, Report::default(), 3);
    assert!(world.fleet.service(&chat()).is_none());
}

#[test]
fn a_relist_that_changes_nothing_has_no_output() {
    let mut world = World::new(&[], 2);
    world.fleet.take_output();
    world.fleet.apply_service(service(&[("session", "header:sid"), ("ended-by", "DELETE")]));
    world.apply(pod(1));
    let output = world.fleet.take_output();
    assert!(output.changes.is_empty() && output.services.is_empty());
}

#[test]
fn past_a_limit_a_new_session_is_unpinned_and_counted() {
    let mut world = World::new(&[], 1);
    world.fleet.policy_mut().max_sessions = 1;
    world.call(&[("sid", &"x".repeat(4097))], 1, OK);
    world.call(&[("sid", "a")], 1, OK);
    world.call(&[("sid", "b")], 1, OK);
    assert_eq!((world.sessions(1), world.fleet.totals().over_limit), (1, 2));
    assert_eq!(world.route(&[("sid", "a")]), pinned(1));
}

#[test]
fn a_drain_that_waits_only_for_a_silent_hook_says_so() {
    let mut world = World::new(&[("idle-timeout", "1m")], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.delete(pod(1), 3630);
    for (seconds, expected) in [(65, vec![vec![Hold::Sessions(1)]]), (30, vec![vec![Hold::HookReport]])] {
        world.wait(seconds);
        let held = world.fleet.take_output().notices.into_iter().filter(|notice| notice.kind == NoticeKind::Held);
        assert_eq!(held.map(|notice| notice.drain.holds).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_long_drain_says_what_holds_it_and_until_when_but_not_often() {
    let mut world = World::new(&[], 2);
    world.call(&[("sid", "a")], 1, OK);
    world.delete(pod(1), 3630);
    world.wait_reporting(1, Report::default(), 700);
    let notices = world.fleet.take_output().notices;
    let held: Vec<String> =
        notices.iter().filter(|notice| notice.kind == NoticeKind::Held).map(ToString::to_string).collect();
    assert_eq!(
        held,
        ["Held by 1 live session; should end at 2027-01-15T08:30:01Z, and at 2027-01-15T09:00:01Z at the latest"; 2]
    );
}

#[test]
fn a_cookie_that_envoy_makes_twice_does_not_join_two_clients_into_one_session() {
    let cookie = GeneratedCookie { name: "lb".into(), ttl_seconds: 0, path: String::new(), attributes: vec![] };
    let mut world =
        World::of(ServiceSpec { generated_cookie: Some(cookie), ..service(&[("session", "cookie:lb")]) }, 2);
    let response = [(":status", "200"), ("set-cookie", "lb=\"0123456789abcdef\"; HttpOnly")];
    let [first, second] = [1, 2].map(|n| {
        let mut exchange = world.begin(&[]);
        world.answer(&mut exchange, n, &response)
    });
    let second = second.unwrap();
    assert_eq!((first, world.route(&[("cookie", "lb=0123456789abcdef")])), (None, Route::Pinned(uid(1), address(1))));
    assert_eq!(world.route(&[("cookie", second.split(';').next().unwrap())]), Route::Pinned(uid(2), address(2)));
}

#[test]
fn a_preview_gives_the_times_of_the_drain_that_follows() {
    let mut world = World::new(&[("idle-timeout", "10m"), ("max-drain", "25m")], 3);
    world.call(&[("sid", "a")], 1, OK);
    world.fleet.mark_unseen(&uid(2), world.now);
    world.wait(60);
    for n in 1..=3 {
        let preview = world.fleet.preview(&uid(n), world.now).unwrap();
        assert!(world.fleet.drain_status(&uid(n), world.now).is_none());
        world.delete(pod(n), 7200);
        let DrainStatus { sessions, expected_end, deadline, .. } = world.status(n);
        assert_eq!((preview.sessions, preview.earliest_end, preview.deadline), (sessions, expected_end, deadline));
    }
    world.apply(PodSpec { hook: None, ..pod(4) });
    assert_eq!(world.fleet.preview(&uid(4), world.now).unwrap().deadline, world.now);
}

#[test]
fn a_preview_counts_a_recent_use_of_an_older_session() {
    let mut world = World::new(&[("idle-timeout", "10m")], 1);
    for (session, pause) in [("older", 10), ("newer", 300), ("older", 60)] {
        world.call(&[("sid", session)], 1, OK);
        world.wait(pause);
    }
    let foretold = world.fleet.preview(&uid(1), world.now).unwrap().earliest_end;
    world.delete(pod(1), 7200);
    assert_eq!([foretold, world.status(1).expected_end].map(|end| end.since(world.now).as_secs()), [540; 2]);
}
