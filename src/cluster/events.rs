//! Events on pods and Services. One that cannot be published is only logged.

use std::collections::VecDeque;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::lease::Leadership;
use super::objects::Kind;
use super::{US, unless_gone};
use crate::cluster::reasons;
use crate::drain::model::Name;
use crate::drain::output::{Notice, NoticeKind};
use crate::drain::state::Reason;

/// The API's limit is 1 KiB.
const MAX_NOTE_BYTES: usize = 1000;
const QUEUE: usize = 4096;

/// The name that this crate uses for [`Remark`].
pub(crate) use self::Remark as PendingEvent;

/// An Event that is yet to be published.
#[derive(Clone, Debug, PartialEq)]
pub struct Remark {
    pub kind: Kind,
    pub name: Name,
    pub uid: String,
    pub warning: bool,
    pub reason: &'static str,
    pub note: String,
}

impl From<&Notice> for PendingEvent {
    fn from(notice: &Notice) -> Self {
        let release = notice.drain.release;
        let (warning, reason) = match notice.kind {
            NoticeKind::Started => (false, reasons::DRAIN_STARTED),
            NoticeKind::Cancelled => (false, reasons::DRAIN_CANCELLED),
            NoticeKind::Held => (false, reasons::DRAIN_HELD),
            NoticeKind::Overdue => (true, reasons::SHUTDOWN_OVERDUE),
            NoticeKind::Released if release.is_some_and(|release| release.sessions_lost > 0) => {
                (true, reasons::SESSIONS_LOST)
            }
            NoticeKind::Released => {
                (release.is_some_and(|release| release.reason == Reason::Unprotected), reasons::DRAIN_RELEASED)
            }
        };
        let (name, uid) = (notice.drain.pod.clone(), notice.drain.uid.as_str().into());
        Self { kind: Kind::Pod, name, uid, warning, reason, note: notice.to_string() }
    }
}

/// The queue of Events to publish. It never blocks: if it fills while the API server is down, new Events are dropped.
#[derive(Clone)]
pub struct Events(mpsc::Sender<Queued>);

struct Queued {
    object: ObjectReference,
    event: Event,
    /// When the Event was queued, if every replica queues the same one and only the leader should publish it.
    common: Option<Instant>,
}

impl Events {
    /// Returns the queue, and the task that publishes from it.
    pub fn new(client: Client, mut leadership: Leadership) -> (Self, impl Future<Output = anyhow::Result<()>>) {
        let (sender, mut queue) = mpsc::channel::<Queued>(QUEUE);
        let publisher = async move {
            // Events that were left to the leader. They are kept in case the leader has died and this replica takes
            // over.
            let mut withheld: VecDeque<Queued> = VecDeque::new();
            loop {
                tokio::select! {
                    Some(queued) = queue.recv() => match queued.common.filter(|_| leadership.since().is_none()) {
                        Some(_) => withheld.push_back(queued),
                        None => queued.publish(&client).await,
                    },
                    () = leadership.until(true), if !withheld.is_empty() => {
                        let since = leadership.since();
                        for queued in withheld.drain(..).filter(|queued| queued.common >= since) {
                            queued.publish(&client).await;
                        }
                    }
                    else => return Ok(()),
                }
                withheld.drain(..withheld.len().saturating_sub(QUEUE));
            }
        };
        (Self(sender), publisher)
    }

    /// Queues an Event that every replica sees. Only the leader publishes it.
    pub fn say(&self, remark: PendingEvent) {
        let object = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(remark.kind.resource().kind),
            namespace: Some(remark.name.namespace),
            name: Some(remark.name.name),
            uid: Some(remark.uid),
            ..Default::default()
        };
        let action = if remark.kind == Kind::Pod { "Drain" } else { "Configure" };
        let kind = if remark.warning { EventType::Warning } else { EventType::Normal };
        let _ = self.0.try_send(Queued::new(object, kind, action, remark.reason, &remark.note, Some(Instant::now())));
    }

    pub fn publish(&self, object: ObjectReference, kind: EventType, action: &str, reason: &str, note: &str) {
        let _ = self.0.try_send(Queued::new(object, kind, action, reason, note, None));
    }
}

impl Queued {
    fn new(
        object: ObjectReference,
        kind: EventType,
        action: &str,
        reason: &str,
        note: &str,
        common: Option<Instant>,
    ) -> Self {
        let note = Some(note[..note.floor_char_boundary(MAX_NOTE_BYTES)].into());
        Self {
            object,
            event: Event { type_: kind, reason: reason.into(), note, action: action.into(), secondary: None },
            common,
        }
    }

    async fn publish(self, client: &Client) {
        // Use a new recorder each time, since a recorder folds Events of one reason into a series and keeps only the
        // first note.
        if let Err(error) =
            unless_gone(Recorder::new(client.clone(), US.into()).publish(&self.event, &self.object).await)
        {
            let name = self.object.name.unwrap_or_default();
            tracing::warn!("cannot publish the Event {} on {name}: {error}", self.event.reason);
        }
    }
}
