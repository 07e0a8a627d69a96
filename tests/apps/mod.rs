//! Real servers and their own clients, unmodified, through a real Envoy. `install` provides them.
//!
//! Each test takes a pod away while sessions are being opened: first behind Envoy alone, then with drainkeeper.

mod programs;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::programs::{Clients, Process, Server};
use crate::envoy::rig::Rig;
use crate::support::client::Client;
use crate::support::{pause, until};

const PODS: usize = 2;

struct Case {
    server: Server,
    client: &'static str,
    path: &'static str,
    settings: &'static str,
    /// The control's hash policy: on the same id, or on a cookie that Envoy sets.
    hash: Value,
    sessions: usize,
    extra: Extra,
}

/// The sessions that drainkeeper counts beside the one that each client reports.
enum Extra {
    None,
    /// A request without cookies, such as a browser's for the manifest, is offered a cookie that never comes back.
    Unreturned,
    /// Those, the cookie that each client's open stream was offered, and each client's call through a second API.
    Calls,
}

struct Run {
    // In the order in which they must stop.
    clients: Clients,
    _servers: Vec<Process>,
    rig: Rig,
}

impl Case {
    async fn compare(&self) -> [Vec<String>; 2] {
        // Several JVMs and browsers at once would starve the coordinator on a small machine.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let _turn = ONE_AT_A_TIME.lock().await;
        [self.control().await, self.with_drainkeeper().await]
    }

    async fn control(&self) -> Vec<String> {
        let mut run = self.start().await;
        run.rig.launch_control(self.hash.clone(), PODS).await;
        let Run { clients, rig, .. } = &mut run;
        until("an answer", 30, async || matches!(rig.client.get("/").await.status, 200..500).then_some(())).await;
        let halfway = clients.run(&format!("open {}", self.sessions)).await;
        let leaving = halfway.pods.first().map_or("chat-0", String::as_str);
        rig.change_ring((0..PODS).filter(|n| format!("chat-{n}") != leaving)).await;
        clients.next_tally().await;
        let broken = clients.run("use").await.errors.len();
        println!("{}{}: Envoy alone broke {broken} of {} sessions", self.client, self.path, self.sessions);
        assert!(broken > 0, "the control broke no session");
        run.front_pages().await
    }

    async fn with_drainkeeper(&self) -> Vec<String> {
        let mut run = self.start().await;
        let Run { clients, rig, .. } = &mut run;
        rig.launch(self.settings, PODS).await;
        rig.wait_until_asked().await;
        let halfway = clients.run(&format!("open {}", self.sessions)).await;
        let leaving = halfway.pods.first().unwrap_or_else(|| panic!("{halfway:?}"));
        rig.cli(&["drain", leaving]).await;
        let held = clients.next_tally().await.on(leaving);

        // Long enough for the drain to have reached Envoy, and for a pod that nothing held to have been released.
        pause(1.5).await;
        let late = (self.sessions / 10).max(2);
        clients.run(&format!("open {late}")).await;
        clients.next_tally().await;
        let used = clients.run("use").await;
        assert_eq!((&used.errors[..], used.on(leaving)), (&[][..], held));
        let drain = rig.drain_of(leaving).await;
        let [all, unreturned] = ["sessions", "sessionsUnreturned"].map(|field| drain[field].as_u64().unwrap() as usize);
        let is_counted_right = match self.extra {
            Extra::None => all == held && rig.sessions().await == (self.sessions + late) as u64,
            Extra::Unreturned => all - unreturned == held,
            Extra::Calls => (held..=2 * held + self.sessions).contains(&(all - unreturned)),
        };
        assert!(drain["phase"] == "DRAINING" && is_counted_right, "{held} sessions, but {drain}");

        assert_eq!(clients.run("close").await.errors, [""; 0]);
        let closed = std::time::Instant::now();
        let drain = rig.released(leaving).await;
        assert_eq!((&drain["releaseReason"], &drain["sessionsLost"]), (&json!("SESSIONS_ENDED"), &json!(0)));
        println!(
            "{}{}: drainkeeper kept {} sessions, {held} on the draining pod, and released it {:.1?} after they closed",
            self.client,
            self.path,
            used.pods.len(),
            closed.elapsed()
        );
        run.front_pages().await
    }

    async fn start(&self) -> Run {
        let rig = Rig::bare();
        let servers = join_all((0..PODS).map(|n| self.server.start(&rig, n))).await;
        let clients = Clients::start(self.client, &format!("http://{}{}", rig.client.host, self.path), rig.dir.path());
        Run { clients, _servers: servers, rig }
    }
}

impl Run {
    /// What each server says at `/`, asked directly.
    async fn front_pages(&self) -> Vec<String> {
        let page = async |n| Client::new(None, self.rig.backend(n), "localhost").get("/").await.body;
        join_all((0..PODS).map(page)).await
    }
}

#[tokio::test]
#[ignore = "needs Tomcat and Node.js; `make test` runs it"]
async fn tomcat_keeps_a_form_login_until_its_logout() {
    let case = Case {
        server: Server::Tomcat,
        client: "form-login",
        path: "/shop/",
        settings: "session: servlet\nended-by: POST /shop/logout.jsp",
        hash: json!({ "cookie": { "name": "JSESSIONID" } }),
        sessions: 100,
        extra: Extra::None,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs Node.js and socket.io; `make test` runs it"]
async fn socket_io_polls_and_upgrades_through_a_drain_without_a_400() {
    let case = Case {
        server: Server::Node("socket-io"),
        client: "socket-io",
        path: "/",
        settings: "session: socket.io",
        hash: json!({ "query_parameter": { "name": "sid" } }),
        sessions: 500,
        extra: Extra::None,
    };
    let refused = |counts: Vec<String>| counts.iter().map(|count| count.parse::<u32>().unwrap()).sum::<u32>();
    let [alone, kept] = case.compare().await.map(refused);
    println!("socket-io/: {alone} answers of 400 behind Envoy alone, {kept} with drainkeeper");
    assert!(alone > 0 && kept == 0);
}

#[tokio::test]
#[ignore = "needs Node.js and the MCP SDK; `make test` runs it"]
async fn mcp_keeps_its_sessions_over_streamable_http() {
    let case = Case {
        server: Server::Node("mcp"),
        client: "mcp",
        path: "/v1/mcp",
        settings: "session: mcp",
        hash: json!({ "header": { "header_name": "mcp-session-id" } }),
        sessions: 100,
        extra: Extra::None,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs Node.js and the MCP SDK; `make test` runs it"]
async fn mcp_keeps_its_sessions_over_sse() {
    let case = Case {
        server: Server::Node("mcp"),
        client: "mcp",
        path: "/v1/sse",
        settings: "session: mcp-sse",
        hash: json!({ "query_parameter": { "name": "sessionId" } }),
        sessions: 100,
        extra: Extra::None,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs chromedriver, Chromium and Node.js; `make test` runs it"]
async fn chromedriver_keeps_its_browsers_until_they_quit() {
    let rewrite = json!({ "pattern": { "regex": "^/session/([^/]+).*" }, "substitution": "\\1" });
    let case = Case {
        server: Server::Chromedriver,
        client: "webdriver",
        path: "",
        settings: "session: webdriver",
        hash: json!({ "header": { "header_name": ":path", "regex_rewrite": rewrite } }),
        sessions: 4,
        extra: Extra::None,
    };
    case.compare().await;
}

/// The usual way to get affinity from Envoy alone. It works until the set of pods changes.
fn envoys_own_cookie() -> Value {
    json!({ "cookie": { "name": "affinity", "ttl": "0s", "path": "/" } })
}

#[tokio::test]
#[ignore = "needs Flask and Node.js; `make test` runs it"]
async fn flask_keeps_busy_users_whose_cookie_changes_on_every_answer() {
    let case = Case {
        server: Server::Flask,
        client: "flask",
        path: "/",
        settings: "session: flask",
        hash: envoys_own_cookie(),
        sessions: 12,
        extra: Extra::None,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs Streamlit, chromedriver, Chromium and Node.js; `make test` runs it"]
async fn streamlit_takes_uploads_from_two_tabs_through_a_drain() {
    let case = Case {
        server: Server::Streamlit,
        client: "streamlit",
        path: "/",
        settings: "session: streamlit\nidle-timeout: 10s",
        hash: envoys_own_cookie(),
        sessions: 2,
        extra: Extra::None,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs Gradio, chromedriver, Chromium and Node.js; `make test` runs it"]
async fn gradio_takes_a_browsers_upload_through_a_drain() {
    let case = Case {
        server: Server::Gradio,
        client: "gradio-browser",
        path: "/",
        settings: "session: gradio\nidle-timeout: 10s",
        hash: envoys_own_cookie(),
        sessions: 2,
        extra: Extra::Unreturned,
    };
    case.compare().await;
}

#[tokio::test]
#[ignore = "needs Gradio and Node.js; `make test` runs it"]
async fn gradio_keeps_the_state_of_callers_without_cookies() {
    let case = Case {
        server: Server::Gradio,
        client: "gradio-api",
        path: "/",
        settings: "session: gradio\nidle-timeout: 10s",
        hash: json!({ "query_parameter": { "name": "session_hash" } }),
        sessions: 20,
        extra: Extra::Calls,
    };
    case.compare().await;
}
