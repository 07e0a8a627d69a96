//! The presets, on exchanges written from each protocol's specification.

use super::Route;
use super::app::{App, EVENTS, JSON, TEXT};

const HANDSHAKE: &str = "GET /socket.io/?EIO=4&transport=polling";
const OPEN: &str = r#"0{"sid":"lv_VI97","upgrades":["websocket"],"pingInterval":25000,"pingTimeout":20000}"#;
const POLL: &str = "GET /socket.io/?EIO=4&transport=polling&sid=lv_VI97";
const UPGRADE: &str = "GET /socket.io/?EIO=4&transport=websocket&sid=lv_VI97";

#[test]
fn servlet_follows_a_login_by_cookie_and_by_url() {
    let mut app = App::new("servlet");
    app.call("GET /shop/", "200\nSet-Cookie: JSESSIONID=A1.node1; Path=/shop; HttpOnly", "");
    app.call("POST /shop/login;jsessionid=A1.node1", "303\nSet-Cookie: JSESSIONID=B2; Path=/shop", "");
    app.assert_one_session(&["GET /shop/\ncookie: JSESSIONID=stale; JSESSIONID=B2", "GET /shop/;jsessionid=B2?a=b"]);
    app.call("GET /shop/out\ncookie: JSESSIONID=B2", "302\nSet-Cookie: JSESSIONID=; Max-Age=0; Path=/shop", "");
    assert_eq!(app.sessions_after(0), 0);

    app.call("GET /shop/;jsessionid=expired", "302\nlocation: cart;jsessionid=C3", "");
    app.assert_one_session(&["GET /shop/cart;jsessionid=C3"]);
}

#[test]
fn php_adopts_a_clients_id_and_follows_its_regeneration() {
    let mut app = App::new("php");
    app.call("GET /?PHPSESSID=a,b-c", "200", "");
    app.assert_one_session(&["GET /\ncookie: PHPSESSID=a%2Cb-c"]);
    app.call("POST /login\ncookie: PHPSESSID=a%2Cb-c", "302\nset-cookie: PHPSESSID=fresh; path=/", "");
    app.assert_one_session(&["GET /\ncookie: PHPSESSID=fresh"]);
    assert_eq!([app.sessions_after(1439), app.sessions_after(2)], [1, 0]);
}

#[test]
fn aspnet_has_two_cookies_and_a_cookieless_mode() {
    for (response, request) in [
        ("200\nset-cookie: ASP.NET_SessionId=lit3py55; path=/", "GET /\ncookie: ASP.NET_SessionId=lit3py55"),
        ("200\nset-cookie: .AspNetCore.Session=CfDJ8%2Bx; path=/", "GET /\ncookie: .AspNetCore.Session=CfDJ8%2Bx"),
        ("302\nlocation: /app/(S(lit3py55))/order.aspx", "GET /app/(S(lit3py55))/pay.aspx"),
        ("302\nlocation: /(X(1)S(lit3py55))/order.aspx", "GET /(X(1)S(lit3py55))/pay.aspx"),
    ] {
        let mut app = App::new("aspnet");
        app.call("GET /app/order.aspx", response, "");
        app.assert_one_session(&[request]);
    }
}

#[test]
fn express_repeats_its_cookie_without_starting_a_session() {
    let mut app = App::new("express");
    let (request, response) =
        ("GET /\ncookie: connect.sid=s:a.b/c", "200\nset-cookie: connect.sid=s%3Aa.b%2Fc; Path=/");
    app.call("GET /", response, "");
    app.call(request, response, "");
    app.assert_one_session(&[request]);
    assert_eq!(app.0.fleet.totals().sessions_started, 1);
}

#[test]
fn socket_io_reads_the_handshake_and_no_poll() {
    for open in [OPEN.to_owned(), format!("{}:{OPEN}2:40", OPEN.len())] {
        let mut app = App::new("socket.io");
        assert!(app.call(HANDSHAKE, TEXT, &open));
        assert!(!app.call(POLL, TEXT, r#"40{"sid":"second"}"#));
        app.assert_one_session(&[POLL, UPGRADE]);
    }
}

#[test]
fn socket_ios_second_sid_does_not_replace_an_adopted_one() {
    let mut app = App::new("socket.io");
    app.call(POLL, TEXT, r#"40{"sid":"second"}"#);
    app.0.wait(50);
    app.assert_one_session(&[POLL]);
    assert_eq!(app.route("GET /socket.io/?sid=second"), Route::Balanced);
}

#[test]
fn socket_io_ends_with_its_websocket_unless_the_polls_go_on() {
    let mut app = App::new("socket.io");
    app.call(HANDSHAKE, TEXT, OPEN);
    app.call(UPGRADE, "101", "");
    app.0.wait(3);
    app.call(POLL, TEXT, "2");
    assert_eq!(app.sessions_after(30), 1);
    let socket = app.open(UPGRADE, "101", "");
    assert_eq!(app.sessions_after(600), 1);
    app.close(socket);
    assert_eq!(app.sessions_after(6), 0);
}

#[test]
fn a_socket_and_a_login_do_not_end_each_other() {
    let mut app = App::new("express, socket.io");
    let with_cookie = |request: &str| format!("{request}\ncookie: connect.sid=a");
    app.call("GET /", "200\nset-cookie: connect.sid=a", "");
    app.call(&with_cookie(HANDSHAKE), TEXT, OPEN);
    assert!(!app.call(&with_cookie(POLL), &format!("{TEXT}\nset-cookie: connect.sid=a"), "2"));
    let socket = app.open(&with_cookie(UPGRADE), "101", "");
    assert_eq!(app.sessions_after(3600), 2);
    app.close(socket);
    app.0.wait(6);
    app.assert_one_session(&[&with_cookie("GET /")]);
}

#[test]
fn sockjs_takes_the_clients_id_from_any_transport_but_the_websocket() {
    let mut app = App::new("sockjs");
    app.call("GET /api/echo/info", JSON, "{}");
    app.call("GET /api/echo/000/shared/websocket", "101", "");
    app.call("POST /api/echo/000/unknown/xhr_send", "404", "");
    app.call("POST /api/echo/000/abc/xhr?t=1", "200", "o\n");
    app.assert_one_session(&["POST /api/echo/999/abc/xhr_send", "GET /api/echo/1/abc/eventsource"]);
    assert_eq!(app.sessions_after(31), 0);
}

#[test]
fn signalr_routes_by_the_token_where_there_is_one() {
    for (body, sessions) in [
        (r#"{"negotiateVersion":1,"connectionId":"other","connectionToken":"a+b","availableTransports":[]}"#, 1),
        (r#"{"connectionId":"a+b","availableTransports":[]}"#, 1),
        (r#"{"url":"https://elsewhere.example/chat","accessToken":"t"}"#, 0),
    ] {
        let mut app = App::new("signalr");
        app.call("POST /hubs/chat/negotiate?negotiateVersion=1", JSON, body);
        app.call("GET /hubs/chat?id=a%2Bb", "409", "");
        assert_eq!(app.sessions_after(0), sessions, "{body}");
        app.call("DELETE /hubs/chat?id=a%2Bb", "202", "");
        assert_eq!(app.sessions_after(0), 0);
    }
}

#[test]
fn webdriver_ends_on_its_own_delete_alone() {
    let mut app = App::new("webdriver");
    app.call("POST /wd/hub/session", JSON, r#"{"value":{"capabilities":{"sessionId":"no"},"sessionId":"abc"}}"#);
    assert!(!app.call("POST /wd/hub/session/abc/execute/sync", JSON, r#"{"value":{"sessionId":"no"}}"#));
    app.call("POST /wd/hub/session/abc/element", "404", "");
    app.call("DELETE /wd/hub/session/abc/cookie", JSON, "{}");
    app.call("DELETE /wd/hub/session/abc", "500", "");
    app.assert_one_session(&["GET /wd/hub/session/abc/title"]);
    app.call("DELETE /wd/hub/session/abc", JSON, "{}");
    assert_eq!(app.sessions_after(0), 0);
}

#[test]
fn tus_pins_the_url_that_it_handed_out_and_no_other() {
    for (location, end, status) in [
        ("https://tus.example/api/up/24e5", "DELETE", "204"),
        ("/api/up/24e5", "HEAD", "404"),
        ("up/24e5", "PATCH", "410"),
    ] {
        let mut app = App::new("tus");
        app.call("OPTIONS /api/up", "204", "");
        app.call("POST /api/up", "302\nlocation: /login", "");
        app.call("POST /api/up", &format!("201\nlocation: {location}"), "");
        app.call("PATCH /api/up/24e5", "409", "");
        app.call("GET /api/up/24e5", "404", "");
        app.assert_one_session(&["HEAD /api/up/24e5", "POST /api/up/24e5\nx-http-method-override: PATCH"]);
        assert_eq!(app.route("POST /api/up"), Route::Balanced);
        app.call(&format!("{end} /api/up/24e5"), status, "");
        assert_eq!(app.sessions_after(0), 0, "{end}");
    }
}

#[test]
fn mcp_outlives_a_refused_or_redirected_delete() {
    for (end, status) in [("DELETE", "200"), ("POST", "404")] {
        let mut app = App::new("mcp, mcp-sse");
        app.call("POST /mcp", "200\nMcp-Session-Id: a", "");
        for (method, status) in [("DELETE", "405"), ("DELETE", "307"), ("GET", "404")] {
            app.call(&format!("{method} /mcp\nMCP-Session-Id: a"), status, "");
        }
        assert!(!app.call("GET /mcp\nmcp-session-id: a", EVENTS, ""));
        app.0.wait(60);
        app.assert_one_session(&["POST /mcp\nmcp-session-id: a"]);
        app.call(&format!("{end} /mcp\nmcp-session-id: a"), status, "");
        assert_eq!(app.sessions_after(0), 0, "{end}");
    }
}

#[test]
fn a_404_from_another_pod_ends_nothing() {
    let mut app = App::new("mcp");
    app.call("POST /mcp", "200\nmcp-session-id: a", "");
    app.0.call(&[(":method", "POST"), ("mcp-session-id", "a")], 2, &[(":status", "404")]);
    app.assert_one_session(&["POST /mcp\nmcp-session-id: a"]);
}

#[test]
fn mcp_sse_lasts_as_long_as_its_stream() {
    for endpoint in ["/messages/?session_id=0f3a", "/base/messages?sessionId=0f3a", "/sse?sessionid=0F3A"] {
        let mut app = App::new("mcp-sse");
        let stream = app.open("GET /sse", EVENTS, &format!("event: endpoint\r\ndata: {endpoint}\r\n\r\n"));
        app.0.wait(3600);
        app.assert_one_session(&[&format!("POST {endpoint}")]);
        app.close(stream);
        assert_eq!(app.sessions_after(6), 0);
    }
}

#[test]
fn a_stream_lost_from_sight_in_a_gap_has_not_closed() {
    let mut app = App::new("mcp-sse");
    let stream = app.open("GET /sse", EVENTS, "event: endpoint\ndata: /m?sessionId=a\n\n");
    let since = app.0.now;
    app.0.wait(4);
    app.0.fleet.note_gap(since, app.0.now);
    app.close(stream);
    assert_eq!(app.sessions_after(600), 1);
}

#[test]
fn a_token_rotated_in_a_body_or_another_header_is_one_session() {
    let mut app = App::with(&[("session", "header:t"), ("minted-in", "json:/t on POST /login, header:new-t")]);
    app.call("GET /", "200\nnew-t: a", "");
    app.call("POST /login\nt: a", JSON, r#"{"t":"b"}"#);
    app.assert_one_session(&["GET /\nt: a", "GET /\nt: b"]);
    app.call("GET /\nt: b", "200\nnew-t: c", "");
    assert!(!app.call("POST /login\nt: c", "401", r#"{"t":"d"}"#));
    app.assert_one_session(&["GET /\nt: c"]);
}

#[test]
fn a_url_minted_from_a_live_session_is_a_second_one_but_replaces_an_unknown_id() {
    let mut app = App::with(&[("session", "query:s"), ("minted-in", "json:/s on POST /fork")]);
    app.call("POST /fork?s=expired", JSON, r#"{"s":"a"}"#);
    app.assert_one_session(&["GET /?s=a"]);
    app.call("POST /fork?s=a", JSON, r#"{"s":"b"}"#);
    assert_eq!(app.sessions_after(0), 2);
}
