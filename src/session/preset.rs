//! The presets: names for settings that a user could have written.

#[derive(Debug, PartialEq, Eq)]
pub struct Preset {
    pub name: &'static str,
    pub session: &'static str,
    pub minted_in: &'static str,
    pub ended_by: &'static str,
    pub idle_timeout: &'static str,
}

pub const PRESETS: [Preset; 11] = [
    Preset {
        name: "servlet",
        session: "cookie:JSESSIONID, path-param:jsessionid",
        minted_in: "location",
        ended_by: "none",
        idle_timeout: "30m",
    },
    Preset {
        name: "php",
        session: "cookie:PHPSESSID, query:PHPSESSID",
        minted_in: "none",
        ended_by: "none",
        idle_timeout: "24m",
    },
    Preset {
        name: "aspnet",
        session: "cookie:ASP.NET_SessionId, cookie:.AspNetCore.Session, path:/**/(S({id})), path:/**/(X(1)S({id}))",
        minted_in: "location",
        ended_by: "none",
        idle_timeout: "20m",
    },
    Preset { name: "express", session: "cookie:connect.sid", minted_in: "none", ended_by: "none", idle_timeout: "30m" },
    // Packet 0 is the handshake. Packet 40 has a `sid` too, which routes nothing. A 400 has too many causes to
    // end a session.
    Preset {
        name: "socket.io",
        session: "query:sid",
        minted_in: "json:/sid after 0 on GET",
        ended_by: "stream-close",
        idle_timeout: "1m",
    },
    // The transport `websocket` is left out: its ids may repeat, and the open socket holds the pod by itself.
    Preset {
        name: "sockjs",
        session: "path:/**/*/{id}/xhr, path:/**/*/{id}/xhr_send, path:/**/*/{id}/xhr_streaming, \
                  path:/**/*/{id}/eventsource, path:/**/*/{id}/htmlfile, path:/**/*/{id}/jsonp, \
                  path:/**/*/{id}/jsonp_send",
        minted_in: "none",
        ended_by: "none",
        idle_timeout: "30s",
    },
    // Version 1 of the negotiation has both fields, and only the token routes.
    Preset {
        name: "signalr",
        session: "query:id",
        minted_in: "json:/connectionToken on POST /**/negotiate, json:/connectionId on POST /**/negotiate",
        ended_by: "DELETE, status 404, stream-close",
        idle_timeout: "1m",
    },
    // A 404 is also the answer for a missing element.
    Preset {
        name: "webdriver",
        session: "path:/**/session/{id}",
        minted_in: "json:/value/sessionId on POST /**/session, json:/sessionId on POST /**/session",
        ended_by: "DELETE /**/session/{id}",
        idle_timeout: "30m",
    },
    // A server without downloads answers 404 to a GET of a live upload.
    Preset {
        name: "tus",
        session: "minted-url",
        minted_in: "location on POST",
        ended_by: "DELETE, status 404 on HEAD, status 404 on PATCH, status 410",
        idle_timeout: "30m",
    },
    // A server that has no route for the optional GET and DELETE answers 404 to them in a live session.
    Preset {
        name: "mcp",
        session: "header:mcp-session-id",
        minted_in: "none",
        ended_by: "DELETE, status 404 on POST",
        idle_timeout: "30m",
    },
    // The TypeScript, Python and Go SDKs each spell the parameter in their own way.
    Preset {
        name: "mcp-sse",
        session: "query:sessionId, query:session_id, query:sessionid",
        minted_in: "sse:endpoint on GET",
        ended_by: "stream-close, status 404 on POST",
        idle_timeout: "30m",
    },
];

/// The rest of the presets. The length of [`PRESETS`] is part of its public type, so new ones go here.
pub(crate) const MORE_PRESETS: &[Preset] = &[
    // Flask's and Django's cookies last for weeks, which says nothing about how long a user is active.
    Preset { name: "flask", session: "cookie:session", minted_in: "none", ended_by: "none", idle_timeout: "30m" },
    Preset { name: "django", session: "cookie:sessionid", minted_in: "none", ended_by: "none", idle_timeout: "30m" },
    // Rails and Laravel name their cookie after the application, so no fixed name would find it.
    Preset { name: "rails", session: "sticky-cookie", minted_in: "none", ended_by: "none", idle_timeout: "30m" },
    Preset { name: "laravel", session: "sticky-cookie", minted_in: "none", ended_by: "none", idle_timeout: "2h" },
    // Streamlit mints its session id inside the WebSocket, where no proxy sees it. A tab may reconnect to its session
    // for two minutes (`server.disconnectedSessionTTL`).
    Preset { name: "streamlit", session: "sticky-cookie", minted_in: "none", ended_by: "none", idle_timeout: "2m" },
    // Uploads and downloads carry no id of Gradio's, so they need the cookie. A caller that keeps no cookie sends its
    // `session_hash`, or fetches the result of `/call/NAME` from a path that ends in the event's id. That path is a
    // `minted-url`, because `/call/*/{id}` would take the name in `/call/v2/NAME` for an id that all callers share.
    Preset {
        name: "gradio",
        session: "sticky-cookie, query:session_hash, path:/**/heartbeat/{id}, minted-url, \
                  body:/session_hash on POST /**/queue/join, body:/session_hash on POST /**/run/*, \
                  body:/session_hash on POST /**/call/*, body:/session_hash on POST /**/cancel",
        minted_in: "json:/event_id on POST /**/call/*, json:/event_id on POST /**/call/v2/*",
        ended_by: "none",
        idle_timeout: "30m",
    },
    // A `DELETE` cancels one query, but not the transaction that shares its session. Trino itself abandons both after
    // five idle minutes. `partialCancel` comes before `executing/{id}`, which would take that word for the id.
    Preset {
        name: "trino",
        session: "path:/**/v1/statement/queued/{id}, path:/**/v1/statement/executing/partialCancel/{id}, \
                  path:/**/v1/statement/executing/{id}, path:/**/v1/query/{id}, header:x-trino-transaction-id",
        minted_in: "json:/id on POST /**/v1/statement, header:x-trino-started-transaction-id",
        ended_by: "none",
        idle_timeout: "5m",
    },
];

impl Preset {
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    /// [`PRESETS`], and then [`MORE_PRESETS`].
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        PRESETS.iter().chain(MORE_PRESETS)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::session::settings::{Settings, settings};
    use crate::session::verdict::fields_needed;

    #[test]
    fn a_preset_is_what_a_user_could_have_written_and_the_docs_say_what() {
        let docs = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/applications.md"));
        for &Preset { name, session, minted_in, ended_by, idle_timeout } in Preset::all() {
            let named = settings(&[("session", &name.to_uppercase())]);
            let spelled = settings(&[
                ("session", session),
                ("minted-in", minted_in),
                ("ended-by", ended_by),
                ("idle-timeout", idle_timeout),
            ]);
            assert_eq!((named.schemes(), named.idle_timeout()), (spelled.schemes(), spelled.idle_timeout()));
            let row = format!("| `{name}` | `{session}` | `{minted_in}` | `{ended_by}` | `{idle_timeout}` |");
            assert!(docs.contains(&row), "docs/applications.md lacks {row}");
        }
    }

    #[test]
    fn the_users_own_settings_win_in_any_order() {
        let mut pairs =
            [("session", "signalr"), ("ended-by", "none"), ("minted-in", "location"), ("idle-timeout", "7")];
        let expected = settings(&[("session", "query:id"), ("minted-in", "location")]);
        for _ in 0..pairs.len() {
            pairs.rotate_left(1);
            let own = settings(&pairs);
            assert_eq!((own.schemes(), own.idle_timeout()), (expected.schemes(), Duration::from_secs(7)));
            let stored = serde_json::to_string(&own).unwrap();
            assert!(stored.contains("\"signalr\"") && serde_json::from_str::<Settings>(&stored).unwrap() == own);
        }
    }

    #[test]
    fn a_mix_takes_the_longest_idle_timeout() {
        let minutes = |session| settings(&[("session", session)]).idle_timeout().as_secs() / 60;
        assert_eq!([minutes("socket.io"), minutes("php, socket.io"), minutes("socket.io, header:a")], [1, 24, 30]);
    }

    #[test]
    fn a_near_miss_gets_a_suggestion() {
        let error = |value| Settings::default().set("session", value).unwrap_err().to_string();
        assert!(error("php, SocketIO").ends_with("did you mean socket.io?"));
        assert!(error("asp.net").ends_with("did you mean aspnet?"));
        assert!(error("x-user").contains("header:NAME") && error("x-user").contains("servlet"));
    }

    #[test]
    fn a_preset_asks_the_proxy_for_no_more_than_it_reads() {
        let fields = |session| Vec::from_iter(fields_needed(&settings(&[("session", session)])));
        assert_eq!(fields("mcp"), ["mcp-session-id"]);
        assert_eq!(fields("tus"), [":path", "location"]);
        assert_eq!(fields("socket.io"), [":path", "content-encoding"]);
    }
}
