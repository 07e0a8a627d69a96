//! What ends a session of several ids, and what becomes of the ids that are minted around its end.

use super::*;

fn logged_in() -> App {
    let mut app = App::with(&[("session", "cookie:s"), ("ended-by", "POST /logout, status 410")]);
    app.call("GET /", "200\nset-cookie: s=old", "");
    app.call("GET /\ncookie: s=old", "200\nset-cookie: s=new", "");
    app
}

#[test]
fn a_logout_with_any_id_ends_them_all_and_its_own_id_starts_anew() {
    for (request, response) in
        [("POST /logout\ncookie: s=old", "302"), ("GET /\ncookie: s=new", "200\ndrainkeeper-session: end")]
    {
        let mut app = logged_in();
        app.call(request, &format!("{response}\nset-cookie: s=anonymous"), "");
        app.assert_one_session(&["GET /\ncookie: s=anonymous"]);
        assert_eq!(app.route("GET /\ncookie: s=old; s=new"), Route::Balanced);
    }
}

#[test]
fn what_a_logout_mints_on_a_draining_pod_is_not_pinned() {
    let mut app = logged_in();
    app.drain(1);
    assert_eq!(app.0.released(1), None);
    app.call("POST /logout\ncookie: s=new", "200\nset-cookie: s=anonymous", "");
    assert_eq!(app.route("POST /login\ncookie: s=anonymous"), Route::Balanced);
    app.0.wait(1);
    assert_eq!(app.0.released(1), Some((Reason::SessionsEnded, 0)));
}

#[test]
fn a_pod_that_lacks_a_replaced_id_still_has_the_session() {
    let mut app = logged_in();
    app.call("GET /\ncookie: s=old", "410", "");
    assert_eq!(app.sessions_after(0), 1);
    app.call("GET /\ncookie: s=new", "410", "");
    assert_eq!(app.sessions_after(0), 0);
}

#[test]
fn an_id_minted_after_the_logout_holds_nothing_until_its_pod_accepts_it() {
    let mut app = logged_in();
    let slow = app.begin("GET /\ncookie: s=new");
    app.call("POST /logout\ncookie: s=new", "200", "");
    app.complete(slow, 1, "200\nset-cookie: s=late");
    app.call("GET /\ncookie: s=late", "401", "");
    assert_eq!((app.sessions_after(0), app.route("GET /\ncookie: s=late")), (0, pinned(1)));
    app.call("GET /\ncookie: s=late", "200", "");
    assert_eq!(app.sessions_after(0), 1);
}

#[test]
fn a_cookie_left_over_from_the_last_login_does_not_misroute_the_next() {
    let mut app = logged_in();
    let slow = app.begin("GET /admin/x\ncookie: s=new");
    app.call("POST /logout\ncookie: s=new", "200", "");
    app.complete(slow, 1, "200\nset-cookie: s=late; Path=/admin");
    app.call_on(2, "POST /login", "200\nset-cookie: s=next");
    assert_eq!(app.route("GET /admin/x\ncookie: s=late; s=next"), pinned(2));
}

#[test]
fn an_id_that_many_were_given_can_be_ended() {
    let mut app = App::with(&[
        ("session", "query:room"),
        ("minted-in", "json:/id on POST /join"),
        ("ended-by", "DELETE /rooms/{id}"),
    ]);
    (0..2).for_each(|_| _ = app.call("POST /join", JSON, r#"{"id":"a"}"#));
    app.assert_one_session(&["GET /?room=a"]);
    app.call("DELETE /rooms/a", "204", "");
    assert_eq!(app.sessions_after(0), 0);
}

#[test]
fn a_logout_with_an_unknown_id_does_not_end_the_credential_beside_it() {
    let mut app = App::with(&[("session", "header:s, header:tenant"), ("ended-by", "DELETE")]);
    app.call("GET /\ns: own\ntenant: acme", "200", "");
    app.call("GET /\ntenant: acme", "200", "");
    for _ in 0..2 {
        app.call("DELETE /\ns: own\ntenant: acme", "200", "");
        app.assert_one_session(&["GET /\ntenant: acme"]);
    }
}

#[test]
fn deleting_a_job_ends_neither_its_users_login_nor_the_other_jobs() {
    let mut app = App::with(&[
        ("session", "cookie:s, path:/jobs/{id}"),
        ("minted-in", "location on POST /jobs"),
        ("ended-by", "DELETE /jobs/{id}"),
    ]);
    app.call("POST /login", "200\nset-cookie: s=ann", "");
    for job in [1, 2] {
        app.call("POST /jobs\ncookie: s=ann", &format!("201\nlocation: /jobs/{job}"), "");
    }
    app.call("DELETE /jobs/1\ncookie: s=ann", "200", "");
    let routes = ["GET /\ncookie: s=ann", "GET /jobs/2", "GET /jobs/1"].map(|request| app.route(request));
    assert_eq!(routes, [pinned(1), pinned(1), Route::Balanced]);
}
