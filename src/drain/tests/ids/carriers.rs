//! An id is found wherever real programs put it.

use super::*;
use crate::session::carrier::{BODY_HEADER, SOURCE_HEADER};

const GRPC: &str = "200\ncontent-type: application/grpc";

fn grpc(app: &mut App, request: &str, response: &str, trailers: &[(&str, &str)]) {
    let call = app.open(request, response, "");
    app.0.fleet.trailers(&call, &trailers.iter().copied().collect(), app.0.now);
    app.close(call);
}

#[test]
fn a_minted_token_is_found_behind_any_scheme_and_may_be_refreshed() {
    let mut app = App::with(&[("session", "header:authorization"), ("minted-in", "json:/t on POST /token")]);
    app.call("POST /token\nauthorization: Basic dTpw", JSON, r#"{"t":"a/b="}"#);
    app.call("POST /token\nauthorization: Bearer a/b=", JSON, r#"{"t":"c"}"#);
    for value in ["Bearer null", "Bearer", "bearer undefined"] {
        app.call(&format!("GET /\nauthorization: {value}"), "200", "");
    }
    for value in ["a/b=", "Bearer a/b=", "bearer  c", "DPoP c"] {
        app.assert_one_session(&[&format!("GET /\nauthorization: {value}")]);
    }
}

#[test]
fn grpc_trailers_mint_rotate_and_end() {
    let mut app = App::with(&[("session", "header:s"), ("ended-by", "POST /Db/Close")]);
    grpc(&mut app, "POST /Db/Open", GRPC, &[("grpc-status", "0"), ("s", "a")]);
    grpc(&mut app, "POST /Db/Get\ns: a", GRPC, &[("grpc-status", "0"), ("s", "b")]);
    grpc(&mut app, "POST /Db/Close\ns: b", GRPC, &[("grpc-status", "9")]);
    app.assert_one_session(&["POST /Db/Get\ns: a", "POST /Db/Get\ns: b"]);
    grpc(&mut app, "POST /Db/Close\ns: b", GRPC, &[("grpc-status", "0")]);
    assert_eq!(app.sessions_after(0), 0);
}

#[test]
fn an_id_in_both_the_headers_and_the_trailers_replaces_an_unknown_one_and_rotates() {
    let mut app = App::new("header:s");
    grpc(&mut app, "POST /Db/Open\ns: stale", &format!("{GRPC}\ns: a"), &[("grpc-status", "0"), ("s", "a")]);
    grpc(&mut app, "POST /Db/Get\ns: a", GRPC, &[("grpc-status", "0"), ("s", "b")]);
    app.assert_one_session(&["POST /Db/Get\ns: b"]);
}

#[test]
fn any_redirect_mints_where_on_names_the_path() {
    for status in ["301", "302", "303", "307", "308"] {
        for (source, sessions) in [("location on POST /new", 1), ("location on POST", 0)] {
            let mut app = App::with(&[("session", "minted-url"), ("minted-in", source)]);
            app.call("POST /new", &format!("{status}\nlocation: /jobs/a"), "");
            assert_eq!(app.sessions_after(0), sessions, "{status} {source}");
            assert_eq!(app.route("GET /jobs/a") == pinned(1), sessions == 1);
        }
    }
}

#[test]
fn an_id_in_a_body_is_placed_by_us_and_is_the_same_id_in_a_url() {
    let mut app = App::new("body:/s on POST /chat, query:s");
    let request = format!("POST /chat\n{BODY_HEADER}: a");
    assert!(matches!(app.route(&request), Route::Placed(..)));
    app.call(&request, "200", "");
    app.assert_one_session(&[&request, "GET /events?s=a"]);
}

#[test]
fn an_unknown_id_in_a_body_that_the_answer_replaces_leaves_no_pin() {
    let mut app = App::with(&[("session", "body:/s on POST /chat"), ("minted-in", "json:/s on POST /chat")]);
    for (sent, answer) in [("expired", r#"{"s":"a"}"#), ("a", r#"{"s":"a"}"#), ("a", r#"{"s":"b"}"#)] {
        app.call(&format!("POST /chat\n{BODY_HEADER}: {sent}"), JSON, answer);
    }
    app.assert_one_session(&[&format!("POST /chat\n{BODY_HEADER}: b")]);
}

#[test]
fn an_address_is_ended_by_idleness_alone() {
    let mut app = App::with(&[("session", "source-ip"), ("ended-by", "DELETE"), ("idle-timeout", "1m")]);
    let request = format!("DELETE /\n{SOURCE_HEADER}: 192.0.2.1");
    (0..2).for_each(|_| _ = app.call(&request, "200\ndrainkeeper-session: end", ""));
    app.assert_one_session(&[&request]);
    assert_eq!(app.sessions_after(61), 0);
}

#[test]
fn users_behind_one_address_stay_separate_and_their_own_ids_come_first() {
    let mut app = App::new("source-ip, cookie:s");
    let request = format!("GET /\n{SOURCE_HEADER}: 192.0.2.1");
    ["ann", "bob"].iter().for_each(|user| _ = app.call(&request, &format!("200\nset-cookie: s={user}"), ""));
    app.call_on(2, "GET /", "200\nset-cookie: s=roaming");
    assert_eq!((app.sessions_after(0), app.route(&format!("{request}\ncookie: s=roaming"))), (3, pinned(2)));
}
