//! Flask, Django, Rails, Laravel, Streamlit, Gradio and Trino, on exchanges as those programs write them.

use super::*;
use crate::session::carrier::BODY_HEADER;

#[test]
fn flask_and_django_change_their_cookie_and_clear_it_at_the_logout() {
    for (preset, name, cleared) in [
        ("flask", "session", "; Expires=Thu, 01 Jan 1970 00:00:00 GMT; Max-Age=0; HttpOnly; Path=/"),
        ("django", "sessionid", "\"\"; expires=Thu, 01 Jan 1970 00:00:00 GMT; Max-Age=0; Path=/; SameSite=Lax"),
    ] {
        let mut app = App::new(preset);
        app.call("GET /", &format!("200\nset-cookie: csrftoken=x\nset-cookie: {name}=a; HttpOnly; Path=/"), "");
        app.call(&format!("POST /auth/in\ncookie: {name}=a"), &format!("302\nset-cookie: {name}=b; Path=/"), "");
        app.assert_one_session(&[&format!("GET /\ncookie: {name}=a"), &format!("GET /\ncookie: {name}=b")]);
        app.call(&format!("POST /auth/out\ncookie: {name}=b"), &format!("302\nset-cookie: {name}={cleared}"), "");
        assert_eq!(app.sessions_after(0), 0, "{preset}");
    }
}

#[test]
fn rails_and_laravel_are_followed_by_our_cookie_whatever_theirs_is_called() {
    for (preset, idle) in [("rails", 1800), ("laravel", 7200)] {
        let mut app = App::new(preset);
        let ours = app.call_on(1, "GET /", "200\nset-cookie: shop_session=a").unwrap();
        app.call(&format!("GET /\ncookie: shop_session=a; {ours}"), "200\nset-cookie: shop_session=b", "");
        app.assert_one_session(&[&format!("GET /\ncookie: shop_session=b; {ours}")]);
        assert_eq!([app.sessions_after(idle - 1), app.sessions_after(2)], [1, 0], "{preset}");
    }
}

#[test]
fn streamlit_lasts_until_two_minutes_after_its_last_tab() {
    let mut app = App::new("streamlit");
    let ours = app.call_on(1, "GET /", "200").unwrap();
    let tabs = [(); 2].map(|()| app.open(&format!("GET /_stcore/stream\ncookie: {ours}"), "101", ""));
    for tab in tabs {
        app.0.wait(600);
        app.assert_one_session(&[&format!("PUT /_stcore/upload_file/a/b\ncookie: {ours}")]);
        app.close(tab);
    }
    assert_eq!([app.sessions_after(119), app.sessions_after(2)], [1, 0]);
}

#[test]
fn gradio_finds_a_caller_that_keeps_no_cookie() {
    let mut app = App::new("gradio");
    app.call(&format!("POST /gradio_api/queue/join\n{BODY_HEADER}: h"), JSON, r#"{"event_id":"unused"}"#);
    app.call(&format!("POST /gradio_api/call/greet\n{BODY_HEADER}: i"), JSON, r#"{"event_id":"e"}"#);
    for path in ["queue/data?session_hash=h", "heartbeat/h", "heartbeat/i", "call/greet/e"] {
        assert_eq!(app.route(&format!("GET /gradio_api/{path}")), pinned(1), "{path}");
    }
    assert_eq!(app.route("POST /gradio_api/call/v2/greet"), Route::Balanced);
}

#[test]
fn a_trino_transaction_and_its_queries_are_one_session() {
    let mut app = App::new("trino");
    let statement = |transaction: &str| format!("POST /v1/statement\nx-trino-transaction-id: {transaction}");
    app.call(&statement("NONE"), JSON, r#"{"id":"begin"}"#);
    app.call("GET /v1/statement/executing/begin/y/1", "200\nx-trino-started-transaction-id: t", "");
    for n in 0..100 {
        app.0.wait(10);
        app.call(&statement("t"), JSON, &format!(r#"{{"id":"q{n}"}}"#));
        app.assert_one_session(&[&format!("GET /v1/statement/queued/q{n}/y/1")]);
    }
    app.call("DELETE /v1/query/q99", "204", "");
    app.assert_one_session(&[&statement("t"), "DELETE /v1/statement/executing/partialCancel/q98/1/y/1"]);
    assert!(matches!(app.route(&statement("NONE")), Route::Placed(..)));
    assert_eq!(app.sessions_after(301), 0);
}
