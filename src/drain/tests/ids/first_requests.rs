//! A client's own id is a session before its first request is answered.

use super::*;

const REQUEST: &str = "GET /\ns: own";

fn reconsider(app: &mut App, exchange: &mut Exchange) {
    let target = Target { service: chat(), port: 80, subset: String::new() };
    app.0.fleet.reconsider(&target, exchange, app.0.now);
}

#[test]
fn a_second_request_waits_only_once_the_pods_have_changed() {
    let changes: [fn(&mut App); 2] = [|app| app.drain(1), |app| app.0.apply(pod(3))];
    for change in changes {
        let mut app = App::new("header:s");
        app.0.wait(2);
        let first = app.begin(REQUEST);
        let unhindered = app.begin(REQUEST);
        assert!(!unhindered.awaits_first_answer());
        app.close(unhindered);

        change(&mut app);
        let mut second = app.begin(REQUEST);
        app.0.wait(3);
        reconsider(&mut app, &mut second);
        assert!(second.awaits_first_answer() && !app.begin("GET /\ns: other").awaits_first_answer());
        app.complete(first, 1, "200");
        reconsider(&mut app, &mut second);
        assert_eq!((second.awaits_first_answer(), second.route, app.0.sessions(1)), (false, pinned(1), 1));
    }
}

#[test]
fn a_second_request_waits_if_the_proxy_cannot_have_hashed_both_alike() {
    for (first, second) in [("GET /own/1", "GET /own/1"), ("GET /?q=1", "GET /\ns: 1")] {
        let mut app = App::new("header:s, query:q, path:/own/{id}");
        app.0.wait(2);
        let first = app.begin(first);
        assert_eq!(first.route, Route::Balanced);
        assert!(app.begin(second).awaits_first_answer(), "{second}");
    }
}

#[test]
fn a_wait_that_runs_out_is_counted_and_the_first_pod_keeps_the_session() {
    let mut app = App::new("header:s");
    let first = app.begin(REQUEST);
    app.drain(1);
    app.call_on(2, REQUEST, "200");
    app.0.wait(30);
    assert_eq!((app.0.fleet.counters().first_request_timeouts, app.0.released(1)), (1, None));
    app.complete(first, 1, "200");
    app.assert_one_session(&[REQUEST]);
}

#[test]
fn nobody_waits_for_a_first_request_that_was_cancelled() {
    let mut app = App::new("header:s");
    let first = app.begin(REQUEST);
    app.drain(1);
    let mut second = app.begin(REQUEST);
    app.close(first);
    reconsider(&mut app, &mut second);
    assert_eq!((second.awaits_first_answer(), second.route), (false, Route::Balanced));
}

#[test]
fn a_second_request_follows_a_first_that_we_placed() {
    let spec = ServiceSpec { hashed: Default::default(), ..service(&[("session", "header:s")]) };
    let mut app = App(World::of(spec, 2));
    let first = app.begin(REQUEST);
    app.drain((1..=2).find(|n| first.route == Route::Placed(uid(*n), address(*n))).unwrap());
    let second = app.begin(REQUEST);
    assert_eq!((second.awaits_first_answer(), second.route), (false, first.route));
}
