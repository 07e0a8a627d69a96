//! Which session a minted id belongs to, and which ids keep routing.

use super::*;
use crate::session::table::KEPT_IDS;

fn token_app() -> App {
    App::with(&[("session", "header:authorization"), ("minted-in", "json:/t on POST /login"), ("ended-by", "DELETE")])
}

#[test]
fn parallel_answers_to_one_minted_id_are_one_session() {
    let mut app = App::new("cookie:s");
    app.call("GET /", "200\nset-cookie: s=0", "");
    let page = [1, 2, 3].map(|n| (n, app.begin("GET /\ncookie: s=0")));
    for (n, exchange) in page.into_iter().rev() {
        app.complete(exchange, 1, &format!("200\nset-cookie: s={n}"));
    }
    app.assert_one_session(&["GET /\ncookie: s=0", "GET /\ncookie: s=1", "GET /\ncookie: s=3"]);
}

#[test]
fn a_full_set_keeps_the_last_minted_and_the_last_used() {
    let mut app = App::new("header:s");
    app.call("GET /", "200\ns: first", "");
    app.call("GET /\ns: first", "200\ns: kept", "");
    for n in 0..300 {
        app.call("GET /\ns: kept", &format!("200\ns: {n}"), "");
    }
    app.assert_one_session(&["GET /\ns: kept", "GET /\ns: 299", &format!("GET /\ns: {}", 300 - KEPT_IDS)]);
    assert_eq!(app.route("GET /\ns: 0"), Route::Balanced);
}

#[test]
fn a_slow_request_stays_in_its_session_when_its_id_has_made_room() {
    for (set, send) in [("set-cookie: s=", "cookie: s="), ("s: ", "s: ")] {
        let mut app = App::with(&[("session", "cookie:s, header:s"), ("ended-by", "DELETE")]);
        app.call("GET /", &format!("200\n{set}first"), "");
        app.call(&format!("GET /\n{send}first"), &format!("200\n{set}0"), "");
        app.call(&format!("GET /\n{send}0"), &format!("200\n{set}1"), "");
        let [poll, logout] = ["GET", "DELETE"].map(|method| app.begin(&format!("{method} /\n{send}0")));
        let echo = app.begin(&format!("GET /\n{send}1"));
        for n in 1..200 {
            app.0.wait(1);
            app.call(&format!("GET /\n{send}{n}"), &format!("200\n{set}{}", n + 1), "");
        }
        app.call(&format!("GET /\n{send}200"), "200", "");
        app.complete(poll, 1, &format!("200\n{set}late"));
        app.call(&format!("GET /\n{send}late"), "200", "");
        assert_eq!((app.sessions_after(0), app.route(&format!("GET /\n{send}1"))), (1, Route::Balanced), "{send}");
        app.complete(echo, 1, &format!("200\n{set}1"));
        app.assert_one_session(&[&format!("GET /\n{send}1")]);
        app.complete(logout, 1, "200");
        assert_eq!(app.sessions_after(0), 0, "{send}");
    }
}

#[test]
fn users_who_share_a_stale_cookie_stay_separate() {
    for is_parallel in [false, true] {
        let mut app = App::new("cookie:s");
        app.call("GET /\ncookie: s=stale", "200", "");
        let early = is_parallel.then(|| app.begin("POST /login\ncookie: s=stale"));
        app.call("POST /login\ncookie: s=stale", "200\nset-cookie: s=ann", "");
        app.assert_one_session(&["GET /\ncookie: s=ann"]);
        app.call("GET /\ncookie: s=stale", "200\nset-cookie: s=stale", "");
        app.call("GET /\ncookie: s=stale", "200\nset-cookie: s=; Max-Age=0", "");
        let login = early.unwrap_or_else(|| app.begin("POST /login\ncookie: s=stale"));
        app.complete(login, 1, "200\nset-cookie: s=bob");
        assert_eq!(app.sessions_after(0), 2);
        app.call("GET /\ncookie: s=ann", "200\nset-cookie: s=; Max-Age=0", "");
        app.assert_one_session(&["GET /\ncookie: s=bob"]);
    }
}

#[test]
fn users_who_share_a_known_credential_stay_separate() {
    let mut app = token_app();
    app.call("GET /info\nauthorization: Basic team", "200", "");
    for token in ["ann", "bob"] {
        app.call("POST /login\nauthorization: Basic team", JSON, &format!(r#"{{"t":"{token}"}}"#));
    }
    assert_eq!(app.sessions_after(0), 3);
    app.call("DELETE /\nauthorization: Bearer ann", "200", "");
    assert_eq!((app.sessions_after(0), app.route("GET /\nauthorization: Bearer bob")), (2, pinned(1)));
}

#[test]
fn a_password_that_has_been_pinned_draws_no_login_to_a_draining_pod() {
    let mut app = token_app();
    app.call("GET /info\nauthorization: Basic team", "200", "");
    app.call("GET /info\nauthorization: Bearer older", "200", "");
    app.drain(1);
    assert_eq!(app.route("POST /login\nauthorization: Basic team"), Route::Balanced);
    assert_eq!(app.route("POST /login\nauthorization: Bearer older"), pinned(1));
}

#[test]
fn parallel_logins_leave_their_credential_unpinned() {
    let mut app = token_app();
    let mut logins = ["ann", "bob"].map(|token| (token, app.begin("POST /login\nauthorization: Basic team")));
    logins.iter_mut().for_each(|(_, login)| _ = app.answer(login, 1, JSON));
    for (token, mut login) in logins {
        app.feed(&mut login, &format!(r#"{{"t":"{token}"}}"#));
        app.close(login);
    }
    assert_eq!((app.sessions_after(0), app.route("POST /login\nauthorization: Basic team")), (2, Route::Balanced));
}

#[test]
fn users_who_share_a_tenant_header_stay_separate() {
    for first_answer in [("GET /\ntenant: acme", "200"), ("GET /", "200\ntenant: acme")] {
        let mut app = App::with(&[("session", "cookie:s, header:tenant"), ("ended-by", "DELETE")]);
        app.call(first_answer.0, first_answer.1, "");
        for user in ["ann", "bob"] {
            app.call("POST /login\ntenant: acme", &format!("200\nset-cookie: s={user}"), "");
            app.call(&format!("GET /\ntenant: acme\ncookie: s={user}"), "200", "");
        }
        app.call("DELETE /\ntenant: acme\ncookie: s=ann", "200", "");
        assert_eq!(
            [app.route("GET /\ncookie: s=ann"), app.route("GET /\ncookie: s=bob")],
            [Route::Balanced, pinned(1)]
        );
    }
}

#[test]
fn an_id_that_two_clients_were_given_joins_neither() {
    let mut app = App::new("cookie:s");
    (0..2).for_each(|_| _ = app.call("GET /", "200\nset-cookie: s=english", ""));
    for user in ["ann", "bob"] {
        app.call("POST /login\ncookie: s=english", &format!("200\nset-cookie: s={user}"), "");
    }
    app.call("GET /\ncookie: s=ann", "200\nset-cookie: s=", "");
    assert_eq!((app.sessions_after(0), app.route("GET /\ncookie: s=bob")), (2, pinned(1)));
}

#[test]
fn an_id_in_both_the_headers_and_the_body_was_given_to_one_client() {
    let mut app = App::with(&[("session", "cookie:s, header:s"), ("minted-in", "json:/s on POST /login")]);
    app.call("POST /login", &format!("{JSON}\nset-cookie: s=a"), r#"{"s":"a"}"#);
    app.call("GET /\ncookie: s=a", "200\nset-cookie: s=b", "");
    app.assert_one_session(&["GET /\ns: a", "GET /\ns: b"]);
}

#[test]
fn a_clients_own_id_is_not_replaced_by_that_of_its_query() {
    let mut app = App::with(&[("session", "header:s, path:/q/{id}"), ("minted-in", "json:/id on POST /q")]);
    app.call("POST /q\ns: own", JSON, r#"{"id":"1"}"#);
    assert_eq!([app.route("POST /q\ns: own"), app.route("GET /q/1")], [pinned(1), pinned(1)]);
}

#[test]
fn ids_carried_together_stay_alive_together_and_stay_apart() {
    let mut app = App::with(&[("session", "header:a, header:b"), ("idle-timeout", "100s")]);
    app.call("GET /\na: 1", "200", "");
    app.call("GET /\nb: 2", "200", "");
    app.call_on(2, "GET /\nb: elsewhere", "200");
    for _ in 0..3 {
        app.0.wait(60);
        app.call("GET /\na: 1\nb: 2\nb: unknown\nb: elsewhere", "200", "");
    }
    assert_eq!((app.sessions_after(0), app.0.sessions(2), app.route("GET /\nb: 2")), (2, 0, pinned(1)));
    assert_eq!(app.route("GET /\nb: unknown"), Route::Balanced);
}

#[test]
fn a_preflight_mints_nothing() {
    let mut app = App::new("cookie:s, sticky-cookie");
    assert_eq!(app.call_on(1, "OPTIONS /\naccess-control-request-method: PUT", "204\nset-cookie: s=a"), None);
    assert_eq!(app.sessions_after(0), 0);
    app.call("OPTIONS /", "204\nset-cookie: s=a", "");
    assert_eq!(app.sessions_after(0), 1);
}
