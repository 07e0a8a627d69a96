//! Publishes an Event on a Service when two of its pods have minted the same session id.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::cluster::events::{Events, PendingEvent};
use crate::cluster::index::SharedIndex;
use crate::cluster::objects::Kind;
use crate::cluster::reasons;
use crate::drain::faults::{Fault, FaultKind};
use crate::drain::fleet::Fleet;
use crate::drain::model::Name;
use crate::store::keeper::Keeper;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const REPEAT_AFTER: Duration = Duration::from_secs(600);

pub async fn announce_collisions(keeper: Keeper, index: SharedIndex, events: Events) -> anyhow::Result<()> {
    // For each Service, the count that was last announced, and when.
    let mut announced: HashMap<Name, (u64, Instant)> = HashMap::new();
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let counts = keeper.read(|fleet, _| harmful_collisions(fleet));
        announced.retain(|name, _| counts.contains_key(name));
        for (name, count) in counts {
            let is_due = announced.get(&name).is_none_or(|(said, at)| count > *said && at.elapsed() >= REPEAT_AFTER);
            let Some(uid) = index.read().service(&name).filter(|_| is_due).map(|service| service.uid.clone()) else {
                continue;
            };
            announced.insert(name.clone(), (count, Instant::now()));
            let note = Fault { kind: FaultKind::IdCollision, service: Some(name.clone()) }.to_string();
            events.say(PendingEvent {
                kind: Kind::Service,
                name,
                uid,
                warning: true,
                reason: reasons::ID_COLLISION,
                note,
            });
        }
    }
}

/// With `sticky-cookie`, a collision misroutes nobody.
fn harmful_collisions(fleet: &Fleet) -> HashMap<Name, u64> {
    let exposed = fleet.services().map(|service| &service.spec).filter(|spec| spec.settings.sticky_cookie().is_none());
    let counts = exposed.map(|spec| (&spec.name, fleet.id_collisions(&spec.name))).filter(|(_, count)| *count > 0);
    counts.map(|(name, count)| (name.clone(), count)).collect()
}
