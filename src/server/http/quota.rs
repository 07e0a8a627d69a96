//! Shares a fixed amount of something, such as connections or bytes, among a port's peers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub total: usize,
    /// The most that one address may hold. It shrinks in proportion to what the other addresses leave free, so it takes
    /// far more than `total / per_peer` greedy peers to leave a newcomer nothing.
    pub per_peer: usize,
}

/// Which part of a [`Limit`] was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    Total,
    Peer,
}

impl Limit {
    /// Whether a peer may hold `wanted` while all the others together hold `others`.
    fn check(self, others: usize, wanted: usize) -> Result<(), Excess> {
        let left = self.total.saturating_sub(others);
        if wanted > left {
            return Err(Excess::Total);
        }
        let share = (self.per_peer as u64 * left as u64).div_ceil(self.total.max(1) as u64);
        if wanted as u64 > share { Err(Excess::Peer) } else { Ok(()) }
    }
}

#[derive(Clone)]
pub struct Quota(Arc<Mutex<Usage>>);

struct Usage {
    limit: Limit,
    total: usize,
    by_peer: HashMap<IpAddr, usize>,
}

/// A peer's part of a quota. Dropping it gives that back.
pub struct Permit {
    quota: Quota,
    peer: IpAddr,
    amount: usize,
}

impl Quota {
    pub fn new(limit: Limit) -> Self {
        Self(Arc::new(Mutex::new(Usage { limit, total: 0, by_peer: HashMap::new() })))
    }

    pub fn take_one(&self, peer: IpAddr) -> Result<Permit, Excess> {
        let mut permit = self.empty_permit(peer);
        permit.grow(1).map(|()| permit)
    }

    pub fn empty_permit(&self, peer: IpAddr) -> Permit {
        Permit { quota: self.clone(), peer, amount: 0 }
    }
}

impl Permit {
    pub fn grow(&mut self, amount: usize) -> Result<(), Excess> {
        let mut usage = self.quota.0.lock();
        let held = usage.by_peer.get(&self.peer).copied().unwrap_or(0);
        usage.limit.check(usage.total - held, held + amount)?;
        if amount > 0 {
            usage.by_peer.insert(self.peer, held + amount);
        }
        usage.total += amount;
        self.amount += amount;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount == 0 {
            return;
        }
        let mut usage = self.quota.0.lock();
        usage.total -= self.amount;
        match usage.by_peer.get_mut(&self.peer) {
            Some(held) if *held > self.amount => *held -= self.amount,
            _ => drop(usage.by_peer.remove(&self.peer)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(n: u8) -> IpAddr {
        [127, 0, 0, n].into()
    }

    fn take_all(quota: &Quota, n: u8) -> Vec<Permit> {
        std::iter::from_fn(|| quota.take_one(peer(n)).ok()).collect()
    }

    #[test]
    fn greedy_peers_get_less_and_less_and_leave_room_for_a_newcomer() {
        let quota = Quota::new(Limit { total: 1000, per_peer: 100 });
        let greedy: Vec<_> = (1..=20).map(|n| take_all(&quota, n)).collect();
        assert_eq!([greedy[0].len(), greedy[1].len(), greedy[2].len()], [100, 90, 81]);
        assert_eq!(quota.take_one(peer(1)).err(), Some(Excess::Peer));
        assert!(take_all(&quota, 99).len() > 10);
    }

    #[test]
    fn the_total_holds_and_everything_comes_back() {
        let quota = Quota::new(Limit { total: 10, per_peer: 5 });
        let permits: Vec<_> = (1..=20).flat_map(|n| take_all(&quota, n)).collect();
        assert_eq!((permits.len(), quota.take_one(peer(99)).err()), (10, Some(Excess::Total)));
        drop(permits);
        let mut permit = quota.empty_permit(peer(1));
        assert_eq!([permit.grow(4), permit.grow(2), permit.grow(1)], [Ok(()), Err(Excess::Peer), Ok(())]);
        drop(permit);
        let usage = quota.0.lock();
        assert_eq!((usage.total, usage.by_peer.len()), (0, 0));
    }
}
