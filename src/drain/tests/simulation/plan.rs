//! What a seed chooses before its simulation begins.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::SEEDS;
use super::faults::FaultType;
use crate::drain::fleet::Policy;
use crate::drain::model::ServiceSpec;
use crate::drain::tests::service;
use crate::timing::LEASES_PER_IDLE_TIMEOUT;

/// The shortest with which proxies use their cache.
pub const IDLE: Duration = Duration::from_secs(60);
pub const MAX_DRAIN: Duration = Duration::from_secs(240);

#[derive(Debug)]
pub struct Plan {
    pub setup: Setup,
    /// The mesh's pods are in ambient mode. Their hooks go by sockets, and so miss a silent stream.
    pub is_ambient: bool,
    pub ids: Ids,
    pub replicas: usize,
    pub has_cache: bool,
    /// With the real figure, a lease is barely longer than a grant at this `idle-timeout`.
    pub leases_per_idle_timeout: u32,
    pub max_sessions: usize,
    /// The most by which a replica's clock is ahead or behind.
    pub skew: Duration,
    /// A seed has only some types, so that those meet often.
    pub faults: Vec<FaultType>,
    pub sabotage: Option<Sabotage>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    /// Pods are deleted, their hooks report what is in flight, and proxies get their endpoints from istiod.
    Mesh,
    /// Pods are taken out of a file, and each proxy gets its endpoints from a replica and reports its load to it.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ids {
    /// A header that the pod mints.
    Minted,
    /// A cookie that the pod mints, and often replaces.
    Rotating,
    /// A header that the client chooses, and that any pod accepts.
    Chosen,
}

/// A mistake that the simulation makes on purpose, to show that its checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    IgnorePins,
    ReleaseAtOnce,
    SkipCheckIns,
}

impl Plan {
    pub fn draw(seed: u64, random: &mut StdRng) -> Self {
        let share = random.random_range(0.0..0.6);
        let setup = *[Setup::Mesh, Setup::File].choose(random).unwrap();
        Self {
            setup,
            is_ambient: setup == Setup::Mesh && seed.is_multiple_of(2),
            ids: *[Ids::Minted, Ids::Rotating, Ids::Chosen].choose(random).unwrap(),
            replicas: *[1, 2, 2, 2, 3].choose(random).unwrap(),
            has_cache: random.random_bool(0.8),
            leases_per_idle_timeout: if seed % 4 == 3 { LEASES_PER_IDLE_TIMEOUT } else { 2 },
            max_sessions: if random.random_bool(0.15) { 8 } else { 1000 },
            skew: Duration::from_secs(if random.random_bool(0.25) { 20 } else { 0 }),
            faults: (0..)
                .zip(FaultType::ALL)
                .filter(|(n, _)| random.random_bool(share) || n % SEEDS == seed % SEEDS)
                .map(|(_, fault)| fault)
                .collect(),
            sabotage: None,
        }
    }

    pub fn policy(&self) -> Policy {
        Policy { cache: self.has_cache, max_sessions: self.max_sessions, ..Policy::default() }
    }

    pub fn service(&self) -> ServiceSpec {
        let session = if self.ids == Ids::Rotating { "cookie:sid" } else { "header:sid" };
        let (idle, max_drain) = (IDLE.as_secs().to_string(), MAX_DRAIN.as_secs().to_string());
        service(&[("session", session), ("ended-by", "DELETE"), ("idle-timeout", &idle), ("max-drain", &max_drain)])
    }
}
