//! One user is one session, whatever the application does with its ids.

use std::io::Write;
use std::net::Ipv4Addr;

use axum::body::Body;
use bytes::Bytes;
use flate2::write::GzEncoder;
use futures::FutureExt;
use futures::future::join_all;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};

use super::rig::{PATIENCE, Rig};
use super::routing::header_hash;
use super::site::{User, count_on, count_strays, digest};
use crate::support::client::Client;
use crate::support::{pause, until};

const PODS: usize = 3;
const USERS: usize = 24;
const BY_COOKIE: &str = "session: cookie:sid";
const BY_BODY: &str = "session: body:/chat/id on POST /say";
const BODY_LIMIT: usize = 1 << 20;

async fn start(settings: &str) -> Rig {
    let mut rig = Rig::with_site(PODS).await;
    rig.launch(settings, PODS).await;
    // A preflight that the site refuses starts no session, whatever the settings.
    let is_asked = async || {
        let reply = rig.client.call("OPTIONS", "/api", &[("access-control-request-method", "GET".into())]).await;
        (reply.status == 401 && rig.metric(0, "requests_total").await > Some(0)).then_some(())
    };
    until("Envoy to ask", PATIENCE, is_asked).await;
    rig
}

async fn start_control(hash: Value) -> Rig {
    let mut rig = Rig::with_site(PODS).await;
    rig.launch_control(hash, PODS).await;
    rig.wait_until_served().await;
    rig
}

fn cookie_hash() -> Value {
    json!({ "cookie": { "name": "sid" } })
}

/// Takes a pod off the control's ring, and returns once Envoy sends it nothing.
async fn take_off_ring(control: &Rig, pod: &str) {
    control.change_ring((0..PODS).filter(|n| format!("chat-{n}") != pod)).await;
    let is_gone = async || {
        for n in 0..30 {
            let mut user = User::new(&control.client.calling_from(Ipv4Addr::new(127, 0, 0, 200 + n)));
            if user.visit("/").await.pod == pod {
                return None;
            }
        }
        Some(())
    };
    until("the ring to change", PATIENCE, is_gone).await;
}

/// Users who come in by `enter` and go on visiting `page` lose their pod behind a ring hash, and keep it through a drain
/// behind drainkeeper. Returns while the first user's pod is still draining.
async fn through_a_drain(
    settings: &str,
    hash: Value,
    page: &str,
    enter: impl AsyncFn(&Client, usize) -> User,
) -> (Rig, Vec<User>) {
    let crowd = async |rig: &Rig| {
        let mut users = Vec::new();
        for n in 0..USERS {
            users.push(enter(&rig.client, n).await);
        }
        users
    };
    let control = start_control(hash).await;
    let mut users = crowd(&control).await;
    take_off_ring(&control, &users[0].pod).await;
    assert!(count_strays(&mut users, page).await > 0, "the control broke no session");
    drop(control);

    let rig = start(settings).await;
    let mut users = crowd(&rig).await;
    let pod = users[0].pod.clone();
    assert!(count_on(&users, &pod) < USERS, "every user is on one pod");
    for _ in 0..3 {
        assert_eq!(count_strays(&mut users, page).await, 0, "before the drain");
    }
    rig.cli(&["drain", &pod]).await;
    assert_eq!(count_strays(&mut users, page).await, 0, "as the drain begins");
    rig.held(&pod).await;
    assert_eq!(count_strays(&mut users, page).await, 0, "in the drain");
    assert_eq!(rig.held(&pod).await["sessions"], count_on(&users, &pod));
    assert_eq!(rig.sessions().await, USERS as u64);
    assert!(!rig.log().contains("secret-"), "a raw id was logged");
    (rig, users)
}

#[tokio::test]
async fn a_cookie_that_changes_on_every_answer_is_one_session() {
    let enter = async |client: &Client, _| User::new(client).entering_at("/login").await;
    let (rig, mut users) = through_a_drain(BY_COOKIE, cookie_hash(), "/page", enter).await;
    // More changes than a session keeps ids, and then a tab that is a few behind.
    let mut jars = Vec::new();
    for _ in 0..80 {
        assert!(users[0].is_served("/page").await);
        jars.push(users[0].jar.clone());
    }
    users[0].jar = jars[70].clone();
    assert!(users[0].is_served("/page").await);
    assert_eq!(rig.sessions().await, USERS as u64);

    assert_eq!(count_strays(&mut users, "/logout").await, 0);
    rig.emptied(&users[0].pod).await;
    assert_eq!(rig.sessions().await, 0);
}

#[tokio::test]
async fn a_logout_under_one_path_leaves_the_cookie_of_that_name_under_another() {
    let enter =
        async |client: &Client, _| User::new(client).entering_at("/login").await.entering_at("/admin/login").await;
    let (rig, mut users) = through_a_drain(BY_COOKIE, cookie_hash(), "/admin/page", enter).await;
    let pod = users[0].pod.clone();
    assert_eq!(count_strays(&mut users, "/admin/logout").await, 0);
    assert_eq!(rig.held(&pod).await["sessions"], count_on(&users, &pod));
    assert_eq!(count_strays(&mut users, "/page").await, 0);
    assert_eq!(count_strays(&mut users, "/logout").await, 0);
    rig.emptied(&pod).await;
}

#[tokio::test]
async fn a_token_from_json_is_found_behind_bearer() {
    let settings =
        "session: header:authorization\nminted-in: json:/access_token on POST /token\nended-by: POST /revoke";
    let enter = async |client: &Client, _| {
        let mut user = User::new(client);
        let answer: Value = serde_json::from_str(&user.visit("/token").await.body).unwrap();
        user.fields.push(("authorization", format!("Bearer {}", answer["access_token"].as_str().unwrap())));
        user
    };
    let hash = json!({ "header": { "header_name": "authorization" } });
    let (rig, mut users) = through_a_drain(settings, hash, "/api", enter).await;
    assert_eq!(count_strays(&mut users, "/revoke").await, 0);
    rig.emptied(&users[0].pod).await;
}

/// Returns the pod that answered, and its trailers.
async fn grpc_call(client: &Client, method: &str, id: Option<&str>) -> (String, http::HeaderMap) {
    let socket = TokioIo::new(client.connect().await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::post(format!("http://{}/site.Site/{method}", client.host));
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let request = id.into_iter().fold(request, |request, id| request.header("x-session-id", id));
    let (head, body) = sender.send_request(request.body(Body::from(vec![0; 5])).unwrap()).await.unwrap().into_parts();
    (head.headers["x-pod"].to_str().unwrap().into(), body.collect().await.unwrap().trailers().unwrap().clone())
}

#[tokio::test]
async fn an_id_in_grpc_trailers_routes_the_next_call() {
    let open = async |rig: &Rig| {
        let mut sessions = Vec::new();
        for _ in 0..USERS {
            let (pod, trailers) = grpc_call(&rig.client, "Open", None).await;
            sessions.push((pod, trailers["x-session-id"].to_str().unwrap().to_owned()));
        }
        sessions
    };
    let failures = async |rig: &Rig, sessions: &[(String, String)], method: &str| {
        let answers = join_all(sessions.iter().map(|(_, id)| grpc_call(&rig.client, method, Some(id)))).await;
        answers.iter().filter(|(_, trailers)| trailers["grpc-status"] != "0").count()
    };
    // The control reads another field, and so never sees the ids.
    let rig = start("session: header:x-other").await;
    assert!(failures(&rig, &open(&rig).await, "Use").await > 0, "the control broke no session");
    drop(rig);

    let rig = start("session: header:x-session-id\nended-by: POST /site.Site/Close").await;
    let sessions = open(&rig).await;
    let pod = &sessions[0].0;
    rig.cli(&["drain", pod]).await;
    assert_eq!(rig.held(pod).await["sessions"], sessions.iter().filter(|(owner, _)| owner == pod).count());
    assert_eq!(failures(&rig, &sessions, "Use").await, 0);
    assert_eq!(failures(&rig, &sessions, "Close").await, 0);
    rig.emptied(pod).await;
}

/// A document of exactly `length` bytes, whose id comes last.
fn message(n: usize, length: usize) -> String {
    let end = format!(r#"","chat":{{"id":"secret-{n}"}}}}"#);
    format!(r#"{{"text":"{}{end}"#, "x".repeat(length - end.len() - 9))
}

async fn talker(client: &Client, n: usize) -> User {
    let mut user = User::new(client);
    user.body = message(n, 100);
    user.entering_at("/say").await
}

#[derive(Clone, Copy, Debug)]
enum Wrapping {
    Plain,
    Chunked,
    Gzip,
}

/// Returns the pod that got the body, which must have arrived whole.
async fn say(client: &Client, path: &str, text: &str, wrapping: Wrapping) -> String {
    say_with(client, path, Vec::new(), text, wrapping).await
}

async fn say_with(
    client: &Client,
    path: &str,
    mut fields: Vec<(&str, String)>,
    text: &str,
    wrapping: Wrapping,
) -> String {
    let mut bytes = Bytes::from(text.to_owned());
    if let Wrapping::Gzip = wrapping {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&bytes).unwrap();
        bytes = encoder.finish().unwrap().into();
        fields.push(("content-encoding", "gzip".into()));
    }
    let body = match wrapping {
        Wrapping::Chunked => {
            let chunks: Vec<Result<Vec<u8>, String>> = bytes.chunks(30_000).map(|chunk| Ok(chunk.into())).collect();
            // Envoy takes another path if the body begins only after the coordinator has asked for it.
            Body::from_stream(
                async {
                    pause(0.2).await;
                    futures::stream::iter(chunks)
                }
                .flatten_stream(),
            )
        }
        Wrapping::Plain | Wrapping::Gzip => bytes.clone().into(),
    };
    let reply = client.call_with_body("POST", path, &fields, body).await;
    assert_eq!((reply.status, &reply.body), (200, &digest(&bytes)), "{wrapping:?}, {} bytes", text.len());
    reply.pod
}

#[tokio::test]
async fn an_id_in_a_request_body_is_read_up_to_the_limit() {
    let (rig, users) = through_a_drain(BY_BODY, header_hash(), "/say", talker).await;
    // Only its id can lead a request to the draining pod.
    for wrapping in [Wrapping::Plain, Wrapping::Chunked, Wrapping::Gzip] {
        for length in [100, 200_000, BODY_LIMIT] {
            let pod = say(&rig.client, "/say", &message(0, length), wrapping).await;
            assert_eq!(pod, users[0].pod, "{wrapping:?}, {length} bytes");
        }
    }
    assert_ne!(say(&rig.client, "/elsewhere", &message(0, 100), Wrapping::Plain).await, users[0].pod);
    assert_eq!(rig.metric(0, "request_bodies_unreadable_total").await, Some(0));
}

#[tokio::test]
async fn a_larger_or_malformed_request_body_is_delivered_whole_and_counted() {
    let rig = start(&format!("{BY_BODY}, header:x-room")).await;
    let mut user = talker(&rig.client, 0).await;
    user.fields = vec![("x-room", "lobby".into())];
    let room = user.visit("/").await.pod;
    rig.cli(&["drain", &room]).await;
    rig.held(&room).await;
    let mut count = 0;
    // Another id of such a request still counts.
    for wrapping in [Wrapping::Plain, Wrapping::Chunked] {
        assert_eq!(
            say_with(&rig.client, "/say", user.fields.clone(), &message(0, BODY_LIMIT + 1), wrapping).await,
            room
        );
        count += 1;
    }
    user.fields.clear();
    rig.cli(&["drain", &user.pod]).await;
    rig.held(&user.pod).await;
    for wrapping in [Wrapping::Plain, Wrapping::Chunked, Wrapping::Gzip] {
        for text in [message(0, BODY_LIMIT + 1), message(0, 5 * BODY_LIMIT), message(0, 100)[..99].into()] {
            let case = format!("{wrapping:?}, {} bytes", text.len());
            assert_ne!(say(&rig.client, "/say", &text, wrapping).await, user.pod, "{case}");
            count += 1;
            assert_eq!(rig.metric(0, "request_bodies_unreadable_total").await, Some(count), "{case}");
        }
    }
    // Neither a body that is not read nor one with no id is unreadable.
    say(&rig.client, "/elsewhere", "{", Wrapping::Plain).await;
    say(&rig.client, "/say", "{}", Wrapping::Plain).await;
    say(&rig.client, "/say", "", Wrapping::Plain).await;
    assert_eq!(rig.metric(0, "request_bodies_unreadable_total").await, Some(count));
    assert!(user.is_served("/say").await);
    assert_eq!(rig.sessions().await, 2);
}

#[tokio::test]
async fn a_sticky_cookie_gives_sessions_to_an_application_with_no_id() {
    let enter = async |client: &Client, _| User::new(client).entering_at("/").await;
    let hash = json!({ "cookie": { "name": "lb", "ttl": "3600s", "path": "/" } });
    let (rig, mut users) = through_a_drain("session: sticky-cookie:stay", hash, "/", enter).await;
    let cookies: std::collections::HashSet<&String> =
        users.iter().map(|user| &user.jar[&("/".into(), "stay".into())]).collect();
    assert_eq!(cookies.len(), USERS);
    assert!(cookies.iter().all(|value| !value.contains("chat-")));
    assert_eq!(users[0].visit("/").await.header("set-cookie"), None);

    // The application's own cookie arrives beside ours.
    let newcomer = User::new(&rig.client).entering_at("/login").await;
    assert!(newcomer.pod != users[0].pod && newcomer.jar.len() == 2, "{:?}", newcomer.jar);
}

#[tokio::test]
async fn a_source_address_is_a_session() {
    let address = |n: usize| Ipv4Addr::new(127, 0, 0, 2 + n as u8);
    let enter = async |client: &Client, n| User::new(&client.calling_from(address(n))).entering_at("/").await;
    let hash = json!({ "connection_properties": { "source_ip": true } });
    let (rig, users) = through_a_drain("session: source-ip", hash, "/", enter).await;
    let pod = &users[0].pod;
    assert_eq!(enter(&rig.client, 0).await.pod, *pod, "on a new connection");

    // Envoy believes X-Forwarded-For, as it does for its own hash, and nothing else that a caller says.
    let mut newcomer = User::new(&rig.client.calling_from(address(USERS)));
    newcomer.fields = vec![("x-dk-source", address(0).to_string())];
    assert_ne!(newcomer.visit("/").await.pod, *pod);
    newcomer.fields = vec![("x-forwarded-for", address(0).to_string())];
    assert_eq!(newcomer.visit("/").await.pod, *pod);
    assert_eq!(rig.sessions().await, USERS as u64 + 1);

    rig.change_services("session: source-ip\nidle-timeout: 1s", 0..PODS).await;
    rig.emptied(pod).await;
}

/// Each id's first request is answered only once the pods have changed and its second has been sent. Returns how many of
/// the second requests reached another pod than the first.
async fn strays_after_slow_first_requests(
    rig: &Rig,
    remove: impl AsyncFn(&str),
    await_second: impl AsyncFn(),
) -> usize {
    let send = |path: &'static str| {
        let call = |n| {
            let client = rig.client.fresh();
            tokio::spawn(async move { client.call("POST", path, &[("x-session-id", format!("room-{n}"))]).await })
        };
        join_all((0..USERS).map(call).collect::<Vec<_>>())
    };
    let pods: Vec<Client> = (0..PODS).map(|n| Client::new(None, rig.backend(n), "site")).collect();
    let first = send("/wait");
    let all_arrived = async || {
        let replies = join_all(pods.iter().map(|pod| pod.get("/waiting"))).await;
        let counts: Vec<usize> = replies.iter().map(|reply| reply.body.parse().unwrap()).collect();
        (0..PODS).max_by_key(|n| counts[*n]).filter(|_| counts.iter().sum::<usize>() == USERS)
    };
    remove(&format!("chat-{}", until("the first requests", PATIENCE, all_arrived).await)).await;
    let second = send("/");
    await_second().await;
    join_all(pods.iter().map(|pod| pod.get("/proceed"))).await;
    let replies = first.await.into_iter().flatten().zip(second.await.into_iter().flatten());
    replies.inspect(|(a, b)| assert_eq!((a.status, b.status), (200, 200))).filter(|(a, b)| a.pod != b.pod).count()
}

#[tokio::test]
async fn a_session_exists_before_its_first_request_is_answered() {
    let control = start_control(header_hash()).await;
    let remove = async |pod: &str| take_off_ring(&control, pod).await;
    assert!(strays_after_slow_first_requests(&control, remove, async || ()).await > 0, "the control broke no session");
    drop(control);

    let rig = start("session: header:x-session-id").await;
    let drain = async |pod: &str| {
        rig.cli(&["drain", pod]).await;
        assert_eq!(rig.held(pod).await["sessions"], 0);
    };
    let all_open = async || (rig.metric(0, "requests_open").await == Some(2 * USERS as u64)).then_some(());
    let await_second = async || until("the second requests", PATIENCE, &all_open).await;
    assert_eq!(strays_after_slow_first_requests(&rig, drain, await_second).await, 0);
    assert_eq!((rig.sessions().await, rig.metric(0, "first_request_timeouts").await), (USERS as u64, Some(0)));
}

#[tokio::test]
async fn an_id_that_never_comes_back_holds_its_pod_only_for_the_unreturned_timeout() {
    let rig = start(BY_COOKIE).await;
    let mut users = User::log_in_many(&rig.client, 2 * USERS).await;
    let pod = users[0].pod.clone();
    let (regular, passers_by) = users.split_first_mut().unwrap();
    let unreturned = count_on(passers_by, &pod);
    assert!(unreturned > 0 && regular.is_served("/page").await);
    rig.cli(&["drain", &pod]).await;
    let drain = rig.held(&pod).await;
    assert!(drain["sessions"] == unreturned + 1 && drain["sessionsUnreturned"] == unreturned, "{drain}");
    assert!(rig.cli(&["status"]).await.contains("never returned"));

    rig.change_services(&format!("{BY_COOKIE}\nunreturned-timeout: 1s"), 0..PODS).await;
    let lapsed = async || Some(rig.held(&pod).await).filter(|drain| drain["sessionsUnreturned"] == 0);
    assert_eq!(until("the unreturned sessions to lapse", PATIENCE, lapsed).await["sessions"], 1);
    // They hold nothing, but still route.
    let latecomer = passers_by.iter_mut().find(|user| user.pod == pod).unwrap();
    assert!(latecomer.is_served("/page").await);
    assert_eq!(rig.held(&pod).await["sessions"], 2);
    assert!(latecomer.is_served("/logout").await && regular.is_served("/logout").await);
    rig.emptied(&pod).await;
}

#[tokio::test]
async fn ids_that_two_pods_mint_are_reported_and_a_sticky_cookie_is_the_way_out() {
    let strays = async |rig: &Rig| {
        let mut users = Vec::new();
        for _ in 0..USERS {
            let mut user = User::new(&rig.client);
            let id = user.visit("/number").await.header("x-session-id").unwrap().to_owned();
            user.fields.push(("x-session-id", id));
            users.push(user);
        }
        count_strays(&mut users, "/").await
    };
    let rig = start("session: header:x-session-id").await;
    let broken = strays(&rig).await as u64;
    assert!(broken > 0, "the control broke no session");
    assert_eq!(rig.metric(0, "id_collisions_total").await, Some(broken));
    rig.wait_for_fault(0, "id_collision", true).await;
    let doctor = rig.command(&["doctor"]).output().await.unwrap();
    let report = String::from_utf8(doctor.stdout).unwrap();
    assert!(!doctor.status.success() && report.contains("[id-collision]"), "{report}");
    assert!(report.contains("sticky-cookie, header:x-session-id"), "{report}");
    drop(rig);

    let rig = start("session: sticky-cookie, header:x-session-id").await;
    assert_eq!(strays(&rig).await, 0);
    assert_eq!(rig.metric(0, "fault{kind=\"id_collision\"}").await, Some(0));
    assert!(!rig.cli(&["doctor"]).await.contains("id-collision"));
}
