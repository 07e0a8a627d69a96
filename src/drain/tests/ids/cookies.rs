//! Cookies are told apart, and cleared, as in a browser's jar.

use super::*;

const SHOP: &str = "GET /admin/x\n:authority: shop.example.com";

#[test]
fn one_name_in_two_slots_is_one_session_that_ends_with_the_last() {
    for other in ["Path=/admin", "Path=/; Domain=example.com", "Path=/; Secure; Partitioned", "HttpOnly"] {
        let mut app = App::new("cookie:s");
        app.call(SHOP, "200\nset-cookie: s=a; Path=/", "");
        app.call(&format!("{SHOP}\ncookie: s=a"), &format!("200\nset-cookie: s=b; {other}"), "");
        app.call(&format!("{SHOP}\ncookie: s=b; s=a"), &format!("200\nset-cookie: s=; Max-Age=0; {other}"), "");
        app.assert_one_session(&["GET /\ncookie: s=a"]);
        app.call(&format!("{SHOP}\ncookie: s=a"), &format!("200\nset-cookie: s=; Max-Age=0; {other}"), "");
        assert_eq!(app.sessions_after(0), 1, "{other}");
        app.call(&format!("{SHOP}\ncookie: s=a"), "200\nset-cookie: s=; Max-Age=0; Path=/", "");
        assert_eq!(app.sessions_after(0), 0, "{other}");
    }
}

#[test]
fn a_cookie_for_one_host_is_not_cleared_by_another() {
    let mut app = App::new("cookie:s");
    app.call("GET /\n:authority: a.example.com", "200\nset-cookie: s=a", "");
    app.call("GET /\n:authority: b.example.com\ncookie: s=a", "200\nset-cookie: s=", "");
    assert_eq!(app.sessions_after(0), 1);
    app.call("GET /\n:authority: A.example.com:8443\ncookie: s=a", "200\nset-cookie: s=", "");
    assert_eq!(app.sessions_after(0), 0);
}

#[test]
fn all_of_a_responses_fields_count_in_their_order() {
    for (fields, sessions) in [
        ("s=; Max-Age=0\nset-cookie: s=b", 1),
        ("s=b; Path=/new\nset-cookie: s=; Max-Age=0", 1),
        ("s=b\nset-cookie: s=; Max-Age=0", 0),
        ("s=deleted; expires=Thu, 01 Jan 1970 00:00:00 UTC", 0),
        ("s=null", 0),
    ] {
        let mut app = App::new("cookie:s");
        app.call("GET /", "200\nset-cookie: s=a", "");
        app.call("GET /\ncookie: s=a", &format!("200\nset-cookie: {fields}"), "");
        assert_eq!(app.sessions_after(0), sessions, "{fields}");
    }
}

#[test]
fn a_cookie_never_seen_set_is_cleared_only_as_the_only_one_of_its_name() {
    for (sent, sessions) in [("s=old", 0), ("s=old; s=other", 1)] {
        let mut app = App::new("cookie:s");
        app.call("GET /\ncookie: s=old", "200", "");
        app.call(&format!("GET /admin/out\ncookie: {sent}"), "200\nset-cookie: s=; Path=/admin", "");
        assert_eq!(app.sessions_after(0), sessions, "{sent}");
    }
}

#[test]
fn a_cookie_never_seen_set_outlasts_a_visit_to_another_path() {
    let mut app = App::new("cookie:s");
    app.call("GET /\ncookie: s=old", "200", "");
    app.call("GET /admin/in\ncookie: s=old", "200\nset-cookie: s=b; Path=/admin", "");
    app.call("GET /admin/out\ncookie: s=b; s=old", "200\nset-cookie: s=; Path=/admin", "");
    app.assert_one_session(&["GET /\ncookie: s=old"]);
}

#[test]
fn a_cookie_that_expired_in_the_jar_is_set_again_in_the_same_session() {
    let mut app = App::new("cookie:login, cookie:s");
    app.call("GET /", "200\nset-cookie: login=a\nset-cookie: s=1; Max-Age=5", "");
    app.call("GET /\ncookie: login=a; s=1", "200", "");
    app.0.wait(6);
    app.call("GET /\ncookie: login=a", "200\nset-cookie: s=2; Max-Age=5", "");
    app.assert_one_session(&["GET /\ncookie: s=2"]);
}

#[test]
fn a_client_that_keeps_its_first_cookie_is_one_session_until_it_logs_out() {
    let mut app = App::with(&[("session", "cookie:s"), ("idle-timeout", "10s")]);
    app.call("GET /", "200\nset-cookie: s=first", "");
    for n in 0..100 {
        app.0.wait(5);
        app.call("GET /\ncookie: s=first", &format!("200\nset-cookie: s={n}"), "");
    }
    app.assert_one_session(&["GET /\ncookie: s=first"]);
    app.call("GET /\ncookie: s=first", "200\nset-cookie: s=", "");
    assert_eq!(app.sessions_after(0), 0);
}
