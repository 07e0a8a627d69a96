//! Two services of one group, each on a port of its own, behind whatever splits the traffic between them.

use serde_json::json;

use super::rig::Rig;
use crate::support::client::Client;
use crate::support::sessions::{Kind, Session, close_all, count_broken};
use crate::support::{pause, until};

/// Each service is its port and its backends.
async fn write(rig: &Rig, group: &str, services: &[(u16, &[usize])]) {
    let service = |(port, pods): &(u16, &[usize])| {
        let endpoints = pods.iter().map(|n| json!({ "name": format!("chat-{n}"), "address": rig.backend(*n) }));
        json!({
            "name": if *port == 10000 { "chat" } else { "canary" }, "listen": format!("{}:{port}", rig.ip), "group": group,
            "session": "header:x-session-id", "ended-by": "DELETE /close", "endpoints": endpoints.collect::<Vec<_>>(),
        })
    };
    let loads = rig.log().matches(": loaded").count();
    let file = json!({ "services": services.iter().map(service).collect::<Vec<_>>() });
    std::fs::write(rig.path(rig.services_file), file.to_string()).unwrap();
    until("the file to be loaded", 30, async || (rig.log().matches(": loaded").count() > loads).then_some(())).await;
    pause(1.5).await;
}

#[tokio::test]
async fn sessions_stay_on_their_pod_through_either_service_from_the_join_to_the_promotion() {
    let mut rig = Rig::start("session: header:x-session-id", 2).await;
    rig.add_backend().await;
    let address = format!("{}:10001", rig.ip);
    let (stable, canary) = (rig.client.clone(), Client::new(None, &address, &address));
    let mut sessions = Session::open_many(&stable, Kind::MintedHeader, 20).await;

    write(&rig, "none", &[(10000, &[0, 1]), (10001, &[2])]).await;
    sessions.extend(Session::open_many(&canary, Kind::MintedHeader, 20).await);
    assert_eq!([count_broken(&stable, &sessions).await, count_broken(&canary, &sessions).await], [20, 20]);

    write(&rig, " Chat ", &[(10000, &[0, 1]), (10001, &[2])]).await;
    for (client, is_canary) in [(&stable, false), (&canary, true)] {
        assert_eq!(count_broken(client, &sessions).await, 0);
        let new = Session::open_many(client, Kind::Header, 20).await;
        assert!(new.iter().all(|session| (session.pod == "chat-2") == is_canary));
        sessions.extend(new);
    }

    write(&rig, "chat", &[(10000, &[2])]).await;
    rig.kill_coordinator().await;
    rig.start_coordinator().await;
    rig.wait_until_asked().await;
    assert_eq!(count_broken(&stable, &sessions).await, 0);
    assert!(rig.drain_of("chat-2").await.is_null() && rig.drain_of("chat-0").await["phase"] == "DRAINING");
    let by_service =
        async |labels: &str| rig.metric(0, &format!("sessions_by_service{{namespace=\"\",{labels}}}")).await;
    assert_eq!(by_service(r#"service="chat",draining="true""#).await, Some(40));
    assert_eq!(by_service(r#"service="canary",draining="false""#).await, Some(40));
    close_all(&stable, &sessions).await;
    until("the removed service to go", 30, async || (rig.metric(0, "services").await == Some(1)).then_some(())).await;
}
