//! `drainkeeper find`: the session that has an id. The id comes on standard input, which no shell history keeps.

use std::io::{BufRead, IsTerminal, Read};

use anyhow::{Context, ensure};

use super::client::explain;
use super::{Format, View, render, say};
use crate::drain::model::Name;
use crate::server::proto::{FindSessionRequest, ListSessionsResponse, Session};
use crate::session::time::show_duration;
use crate::store::keeper::now;

/// An id of the longest length fits, even percent-encoded.
const MAX_LINE_BYTES: u64 = 16 << 10;

pub async fn run(view: View) -> anyhow::Result<()> {
    if std::io::stdin().is_terminal() {
        eprintln!("Paste the session's id, and press Enter:");
    }
    let mut id = String::new();
    std::io::stdin().lock().take(MAX_LINE_BYTES).read_line(&mut id).context("standard input: is not a line of text")?;
    ensure!(!id.trim().is_empty(), "standard input: is empty; give the session's id there, on one line");

    let request = FindSessionRequest { namespace: view.namespace(), service: String::new(), id };
    let found: ListSessionsResponse =
        view.connection.open_lookup().await?.find_session(request).await.map_err(explain)?.into_inner();
    if view.output == Format::Json {
        say(format_args!("{:#}", render::sessions_json(&found)))?;
    } else if found.total > 0 {
        let ago = |at| show_duration(now().since(render::time(at)));
        let row = |it: &Session| {
            let service: String = Name::new(&it.namespace, &it.service).to_string();
            [service, it.pod.clone(), ago(it.started), ago(it.last_used), it.open_streams.to_string(), it.key.clone()]
        };
        say(render::table(["SERVICE", "POD", "AGE", "IDLE", "OPEN", "KEY"], found.sessions.iter().map(row)))?;
    }
    ensure!(found.total > 0, "no session has that id: it has ended, it has been idle too long, or it was never pinned");
    Ok(())
}
