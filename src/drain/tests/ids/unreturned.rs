//! Ids that no client sends back, and values that are no ids.

use std::collections::BTreeSet;

use super::*;

#[test]
fn an_unreturned_session_holds_for_its_timeout_and_routes_until_it_is_idle() {
    let mut app = App::with(&[("session", "header:s"), ("unreturned-timeout", "20s"), ("idle-timeout", "100s")]);
    ["a", "b", "c"].iter().for_each(|id| _ = app.call("GET /", &format!("200\ns: {id}"), ""));
    app.call("GET /\ns: a", "200", "");
    assert_eq!((app.sessions_after(19), app.0.fleet.unreturned_on(&uid(1))), (3, 2));
    assert_eq!((app.sessions_after(2), app.0.fleet.unreturned_on(&uid(1))), (1, 0));
    app.0.wait(70);
    assert_eq!((app.route("GET /\ns: b"), app.sessions_after(30)), (pinned(1), 1));
    assert_eq!(app.route("GET /\ns: c"), Route::Balanced);
}

#[test]
fn by_default_only_our_own_cookie_stops_holding_early() {
    for (session, response, after_a_minute) in [("cookie:s", "200\nset-cookie: s=a", 1), ("sticky-cookie", "200", 0)] {
        let mut app = App::new(session);
        app.call("GET /", response, "");
        assert_eq!([app.sessions_after(59), app.sessions_after(2)], [1, after_a_minute], "{session}");
    }
}

#[test]
fn a_full_table_gives_up_its_oldest_unreturned_session_and_never_a_returned_one() {
    let mut app = App::new("header:s");
    app.0.fleet.policy_mut().max_sessions = 3;
    app.call("GET /\ns: returned", "200", "");
    for id in ["oldest", "older", "new"] {
        app.0.wait(1);
        app.call("GET /", &format!("200\ns: {id}"), "");
    }
    let mut routes = |ids: [&str; 4]| ids.map(|id| app.route(&format!("GET /\ns: {id}")) == pinned(1));
    assert_eq!(routes(["returned", "oldest", "older", "new"]), [true, false, true, true]);
    app.call("GET /", "200\ns: refused", "");
    app.call("GET /\ns: new", "200\ns: rotated", "");
    assert_eq!([app.route("GET /\ns: refused"), app.route("GET /\ns: rotated")], [Route::Balanced, pinned(1)]);
}

#[test]
fn a_placeholder_is_neither_adopted_nor_minted_nor_hashed() {
    for value in ["", "NONE", "null", "Undefined", "\"null\"", "GUEST", "0"] {
        let mut app = App::with(&[("session", "header:s"), ("ignore-ids", "guest, 0")]);
        app.call(&format!("GET /\ns: {value}"), "200", "");
        app.call("GET /", &format!("200\ns: {value}"), "");
        assert_eq!(app.sessions_after(0), 0, "{value}");
        let placed = (0..20).map(|_| match app.route(&format!("GET /\ns: {value}")) {
            Route::Placed(pod, _) => pod,
            other => panic!("{value}: {other:?}"),
        });
        assert_eq!(placed.collect::<BTreeSet<_>>().len(), 2, "{value}");
    }
}

#[test]
fn the_proxy_places_an_unknown_id_beside_a_placeholder() {
    assert_eq!(App::new("header:s, header:t").route("GET /\ns: old\nt: none"), Route::Balanced);
}
