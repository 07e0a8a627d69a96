//! The commands that are clients of the API.

use std::time::Duration;

use anyhow::bail;
use tonic::{Code, Streaming};

use super::client::{Client, Connection, explain};
use super::progress::Progress;
use super::{Format, PodArgs, View, render, say, ztunnel};
use crate::server::proto::drain::Phase;
use crate::server::proto::{
    Drain, EndSessionRequest, Fault, ListDrainsRequest, ListDrainsResponse, ListServicesRequest, ListSessionsRequest,
    PodRequest,
};
use crate::store::keeper::now;

const RECONNECT_EVERY: Duration = Duration::from_millis(300);

pub async fn watch(view: View) -> anyhow::Result<()> {
    let filter = ListDrainsRequest { namespace: view.namespace(), ..Default::default() };
    let mut watch = Watch::open(view.connection.open().await?, view.connection, filter).await?;
    let mut progress = Progress::new();
    loop {
        match watch.next().await {
            Seen::Drains(drains) if view.output == Format::Json => say(render::drains_json(&drains))?,
            Seen::Drains(drains) => progress.show(&drains, now())?,
            Seen::Nothing if view.output == Format::Table => progress.refresh(now()),
            Seen::Nothing | Seen::Outage => {}
        }
    }
}

pub async fn services(view: View) -> anyhow::Result<()> {
    let request = ListServicesRequest { namespace: view.namespace() };
    let services = view.connection.open().await?.list_services(request).await.map_err(explain)?.into_inner().services;
    match view.output {
        Format::Json => say(format_args!("{:#}", render::services_json(&services))),
        Format::Table => say(render::services_table(&services)),
    }
}

pub async fn drain(pod: PodArgs, wait: bool) -> anyhow::Result<()> {
    let mut client = pod.connection.open().await?;
    let mut drain = client.start_drain(pod.request()).await.map_err(explain)?.into_inner();
    if let Ok(Some(cluster)) = pod.connection.cluster().await
        && let Some(warning) = ztunnel::warning(&cluster, &drain.namespace, &drain.pod).await
    {
        eprintln!("drainkeeper: {warning}");
    }
    if !wait {
        return say(render::line(&drain, now()));
    }
    let request = PodRequest { namespace: drain.namespace.clone(), ..pod.request() };
    let filter = ListDrainsRequest { namespace: drain.namespace.clone(), pod: drain.pod.clone(), ..Default::default() };
    let mut watch = Watch::open(client, pod.connection, filter).await?;
    let (mut progress, mut after_outage) = (Progress::new(), false);
    loop {
        progress.show(std::slice::from_ref(&drain), now())?;
        if drain.phase() != Phase::Draining {
            return Ok(());
        }
        match watch.next().await {
            Seen::Drains(drains) => {
                match drains.into_iter().find(|other| other.pod_uid == drain.pod_uid) {
                    Some(current) => drain = current,
                    // A coordinator without a store has forgotten the drain.
                    None if after_outage => match watch.client.start_drain(request.clone()).await {
                        Ok(restarted) => drain = restarted.into_inner(),
                        Err(status) if status.code() == Code::NotFound => return Ok(()),
                        Err(_) => continue,
                    },
                    None => bail!("pod {} was returned to service before its drain ended", drain.pod),
                }
                after_outage = false;
            }
            Seen::Outage if now() > render::time(drain.deadline) => {
                bail!("the deadline has passed and no coordinator answers")
            }
            Seen::Outage => after_outage = true,
            Seen::Nothing => {}
        }
    }
}

pub async fn undrain(pod: PodArgs) -> anyhow::Result<()> {
    let reply = pod.connection.open().await?.cancel_drain(pod.request()).await.map_err(explain)?.into_inner();
    say(format_args!(
        "{} {}",
        pod.request().pod,
        if reply.was_draining { "is back in service" } else { "was not draining" }
    ))
}

pub async fn sessions(pod: PodArgs, output: Format) -> anyhow::Result<()> {
    let PodRequest { namespace, pod: name, service } = pod.request();
    let request = ListSessionsRequest { namespace, pod: name, service, limit: u32::MAX };
    let list = pod.connection.open().await?.list_sessions(request).await.map_err(explain)?.into_inner();
    match output {
        Format::Json => say(format_args!("{:#}", render::sessions_json(&list))),
        Format::Table => say(render::sessions_table(&list, now())),
    }
}

pub async fn end_session(pod: PodArgs, key: String) -> anyhow::Result<()> {
    let mut client = pod.connection.open().await?;
    let PodRequest { namespace, pod: name, service } = pod.request();
    // One id may be in use in several services, so the pod says which is meant.
    let listed =
        client.list_sessions(ListSessionsRequest { namespace, pod: name.clone(), service, limit: u32::MAX }).await;
    let sessions = listed.map_err(explain)?.into_inner().sessions;
    let Some(session) = sessions.into_iter().find(|session| session.key.eq_ignore_ascii_case(key.trim())) else {
        bail!("--end: pod {name} has no session with that key; copy one from `drainkeeper sessions {name}`");
    };
    let request = EndSessionRequest { namespace: session.namespace, service: session.service, key: session.key };
    client.end_session(request).await.map_err(explain)?;
    say("Session ended")
}

/// A watch that outlives a restart of the coordinator.
struct Watch {
    client: Client,
    connection: Connection,
    filter: ListDrainsRequest,
    stream: Option<Streaming<ListDrainsResponse>>,
    /// The current faults, which have already been printed.
    faults: Vec<Fault>,
}

enum Seen {
    Drains(Vec<Drain>),
    /// Nothing has changed for a second, or the watch has just reconnected.
    Nothing,
    Outage,
}

impl Watch {
    async fn open(mut client: Client, connection: Connection, filter: ListDrainsRequest) -> anyhow::Result<Self> {
        let stream = Some(client.watch_drains(filter.clone()).await.map_err(explain)?.into_inner());
        Ok(Self { client, connection, filter, stream, faults: Vec::new() })
    }

    async fn next(&mut self) -> Seen {
        let Some(stream) = &mut self.stream else {
            tokio::time::sleep(RECONNECT_EVERY).await;
            if let Ok(client) = self.connection.open().await
                && let Ok(watch) = Self::open(client, self.connection.clone(), self.filter.clone()).await
            {
                *self = watch;
                return Seen::Nothing;
            }
            return Seen::Outage;
        };
        match tokio::time::timeout(Duration::from_secs(1), stream.message()).await {
            Ok(Ok(Some(list))) => {
                for fault in list.faults.iter().filter(|fault| !self.faults.contains(fault)) {
                    eprintln!("drainkeeper: {}", fault.description);
                }
                self.faults = list.faults;
                Seen::Drains(list.drains)
            }
            Ok(_) => {
                eprintln!("drainkeeper: lost the coordinator; reconnecting");
                self.stream = None;
                Seen::Outage
            }
            Err(_) => Seen::Nothing,
        }
    }
}
