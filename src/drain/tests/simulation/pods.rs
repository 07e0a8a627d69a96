//! The application's pods, their hooks, and the watch through which each replica sees them.

use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;
use rand::seq::IteratorRandom;

use super::Sim;
use super::plan::{MAX_DRAIN, Plan, Sabotage, Setup};
use crate::drain::fleet::Fleet;
use crate::drain::model::{Deletion, Hook, Membership, Name, PodSpec, Report};
use crate::drain::tests::{HOOK, chat, pod};
use crate::drain::tunnels::Tunnel;
use crate::session::id::PodUid;
use crate::session::time::Time;

/// How long a new pod takes to reach the proxies of a mesh.
pub const START_UP: Duration = Duration::from_secs(1);

pub struct Pod {
    pub created: Time,
    pub deleted: Option<Time>,
}

pub fn uid(number: u32) -> PodUid {
    number.to_string().as_str().into()
}

pub fn number_of(uid: &PodUid) -> u32 {
    uid.as_str().parse().unwrap()
}

pub fn address(number: u32) -> SocketAddr {
    (std::net::Ipv4Addr::from_bits((10 << 24) + number), 8080).into()
}

impl Pod {
    fn is_listed(&self, setup: Setup) -> bool {
        setup == Setup::Mesh || self.deleted.is_none()
    }

    fn spec(&self, number: u32, plan: &Plan) -> PodSpec {
        let membership = Membership { addresses: [(80, address(number))].into(), ..Membership::default() };
        let (is_mesh, kill_at) = (plan.setup == Setup::Mesh, self.deleted.map(|at| at + MAX_DRAIN + HOOK.own_grace()));
        PodSpec {
            uid: uid(number),
            name: Name::new("shop", format!("chat-{number}")),
            started: is_mesh.then_some(self.created),
            hook: is_mesh.then_some(Hook { sidecar: !plan.is_ambient, ..HOOK }),
            deletion: kill_at.filter(|_| is_mesh).map(|kill_at| Deletion { kill_at }),
            services: [(chat(), membership)].into(),
            ..pod(0)
        }
    }
}

fn show(fleet: &mut Fleet, number: u32, pod: Option<&Pod>, plan: &Plan, now: Time) {
    if plan.is_ambient {
        fleet.set_tunnel(&uid(number), Tunnel::Required);
    }
    match (plan.setup, pod) {
        (Setup::Mesh, None) => fleet.remove_pod(&uid(number), now),
        (Setup::File, None | Some(Pod { deleted: Some(_), .. })) => fleet.withdraw_pod(&uid(number), now),
        (_, Some(pod)) => fleet.apply_pod(pod.spec(number, plan), now),
    }
}

impl Sim {
    pub(super) fn add_pod(&mut self) {
        let number = self.next_number();
        self.pods.insert(number, Pod { created: self.now, deleted: None });
        self.note_pod_changed(number, "is added");
    }

    pub(super) fn delete_pod(&mut self, number: u32) {
        self.pods.get_mut(&number).unwrap().deleted = Some(self.now);
        self.note_pod_changed(number, "is deleted");
    }

    pub(super) fn remove_pod(&mut self, number: u32, why: &str) {
        self.pods.remove(&number);
        self.sessions.retain(|_, session| session.pod != Some(number));
        self.note_pod_changed(number, &format!("exits: {why}"));
    }

    /// A rollout that never ends.
    pub(super) fn replace_pods(&mut self) {
        let serving = || self.pods.iter().filter(|(_, pod)| pod.deleted.is_none());
        let settled = || serving().filter(|(_, pod)| self.now > pod.created + 2 * START_UP);
        if serving().count() < 3 && self.random.random_bool(0.1) {
            self.add_pod();
        } else if settled().count() > 2 && self.random.random_bool(0.012) {
            let number = *settled().choose(&mut self.random).unwrap().0;
            self.delete_pod(number);
        }
    }

    /// What a replica does with the first list of its sources.
    pub(super) fn list_pods(&mut self, replica: u32) {
        let replica = self.replicas.get_mut(&replica).unwrap();
        replica
            .shown
            .extend(self.pods.iter().filter(|(_, pod)| pod.is_listed(self.plan.setup)).map(|(number, _)| *number));
        replica.keeper.update(|fleet, now| {
            fleet.apply_service(self.plan.service());
            let loaded: std::collections::BTreeSet<u32> = fleet.pods().map(|pod| number_of(&pod.spec().uid)).collect();
            replica.shown.extend(&loaded);
            // A pod that the store lacks has been serving unseen.
            for (number, pod) in self.pods.iter().filter(|(number, _)| !loaded.contains(number)) {
                if self.plan.setup == Setup::Mesh {
                    fleet.apply_pod(PodSpec { deletion: None, ..pod.spec(*number, &self.plan) }, now);
                    fleet.mark_unseen(&uid(*number), now);
                }
            }
            for number in loaded.iter().chain(self.pods.keys()) {
                show(fleet, *number, self.pods.get(number), &self.plan, now);
            }
        });
    }

    pub(super) fn show_pods(&mut self) {
        for replica in self.replicas.values_mut().filter(|replica| !replica.is_paused && !replica.has_lagging_watch) {
            for number in std::mem::take(&mut replica.unshown) {
                replica.keeper.update(|fleet, now| show(fleet, number, self.pods.get(&number), &self.plan, now));
                replica
                    .shown
                    .extend(self.pods.get(&number).filter(|pod| pod.is_listed(self.plan.setup)).map(|_| number));
            }
        }
    }

    /// Each deleted pod's hook reports to some replica, twice a second on average.
    pub(super) fn run_hooks(&mut self) {
        for (number, _) in self.pods.iter().filter(|(_, pod)| pod.deleted.is_some()) {
            let running = self.replicas.values().filter(|it| !it.is_paused && !it.unshown.contains(number));
            let Some(replica) = running.choose(&mut self.random) else { continue };
            if self.plan.sabotage == Some(Sabotage::ReleaseAtOnce) {
                replica.keeper.update(|fleet, now| fleet.release_now(&uid(*number), now)).unwrap();
            } else if self.plan.setup == Setup::Mesh && self.random.random_bool(0.5) {
                let seen = self.requests.iter().filter(|request| !(self.plan.is_ambient && request.is_streaming()));
                let in_flight = seen.filter(|request| request.in_flight_on() == Some(*number)).count();
                let report = Report { in_flight: in_flight as u32, ..Report::default() };
                replica.keeper.update(|fleet, now| fleet.report(&uid(*number), report, now));
            }
        }
    }

    fn note_pod_changed(&mut self, number: u32, what: &str) {
        self.record(None, format!("pod {number} {what}"));
        self.replicas.values_mut().for_each(|replica| _ = replica.unshown.insert(number));
    }
}
