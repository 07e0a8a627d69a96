//! drainkeeper's own cookie, and the ids that two pods both mint.

use super::*;
use crate::drain::faults::FaultKind;

fn shows_collision(app: &App) -> bool {
    app.0.fleet.faults(app.0.now).iter().any(|fault| fault.kind == FaultKind::IdCollision)
}

#[test]
fn each_client_gets_one_cookie_of_its_own() {
    let mut app = App::new("sticky-cookie:lb");
    let [first, second] = [1, 2].map(|n| app.call_on(n, "GET /", "200").unwrap());
    assert!(first.starts_with("lb=") && first != second);
    assert_eq!(app.call_on(1, &format!("GET /\ncookie: {first}"), "200"), None);
    assert_eq!((app.sessions_after(600), app.route(&format!("GET /\ncookie: {second}"))), (1, pinned(2)));
}

#[test]
fn the_cookie_and_the_applications_id_are_one_session_at_each_login() {
    let mut app = App::with(&[("session", "sticky-cookie, cookie:s"), ("ended-by", "POST /logout")]);
    let ours = app.call_on(1, "POST /login", "200\nset-cookie: s=a").unwrap();
    app.assert_one_session(&["GET /\ncookie: s=a"]);
    app.call(&format!("POST /logout\ncookie: {ours}; s=a"), "200", "");
    assert_eq!(app.sessions_after(0), 0);
    app.call(&format!("POST /login\ncookie: {ours}; s=a"), "200\nset-cookie: s=b", "");
    app.assert_one_session(&["GET /\ncookie: s=b", &format!("GET /\ncookie: {ours}")]);
}

#[test]
fn a_collision_is_counted_and_shown_and_the_first_pod_keeps_the_id() {
    let mut app = App::new("cookie:s");
    (0..2).for_each(|_| _ = app.call_on(1, "GET /", "200\nset-cookie: s=1"));
    assert_eq!((app.0.fleet.id_collisions(&chat()), shows_collision(&app)), (0, false));
    app.call_on(2, "GET /", "200\nset-cookie: s=1");
    assert_eq!((app.0.fleet.id_collisions(&chat()), shows_collision(&app)), (1, true));
    app.assert_one_session(&["GET /\ncookie: s=1"]);
}

#[test]
fn with_the_cookie_a_collision_misroutes_nobody_and_each_logout_frees_its_pod() {
    for session in ["cookie:JSESSIONID, sticky-cookie", "servlet, sticky-cookie"] {
        let mut app = App::with(&[("session", session), ("ended-by", "POST /logout")]);
        let ours = [1, 2].map(|n| (n, app.call_on(n, "GET /", "200\nset-cookie: JSESSIONID=1").unwrap()));
        for (n, cookie) in ours.into_iter().rev() {
            let logout = format!("POST /logout\ncookie: JSESSIONID=1; {cookie}");
            assert_eq!(app.route(&logout), pinned(n), "{session}");
            app.call_on(n, &logout, "200");
            assert_eq!(app.0.sessions(n), 0, "{session}");
        }
        assert!(!shows_collision(&app));
    }
}

#[test]
fn the_cookie_also_routes_an_end_that_names_its_id() {
    let mut app = App::with(&[
        ("session", "sticky-cookie, path:/jobs/{id}"),
        ("minted-in", "location on POST /jobs"),
        ("ended-by", "DELETE /jobs/{id}"),
    ]);
    let [_, second] = [1, 2].map(|n| app.call_on(n, "POST /jobs", "201\nlocation: /jobs/1").unwrap());
    assert_eq!(app.route(&format!("DELETE /jobs/1\ncookie: {second}")), pinned(2));
}

#[test]
fn one_tabs_logout_does_not_end_another_tab_that_has_the_same_cookie() {
    for (closed, kept) in [("first", "second"), ("second", "first")] {
        let mut app = App::with(&[("session", "sticky-cookie, header:tab"), ("ended-by", "DELETE /session")]);
        let ours = app.call_on(1, "POST /session", "200\ntab: first").unwrap();
        app.call(&format!("POST /session\ncookie: {ours}"), "200\ntab: second", "");
        for _ in 0..2 {
            app.call(&format!("DELETE /session\ncookie: {ours}\ntab: {closed}"), "200", "");
        }
        assert_eq!(app.route(&format!("GET /\ntab: {kept}")), pinned(1), "{closed}");
        app.assert_one_session(&[&format!("GET /\ncookie: {ours}\ntab: {kept}")]);
    }
}
