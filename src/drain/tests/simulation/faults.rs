//! The faults, and their repair some time later.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::Sim;
use super::valkey::Data;
use super::wire::Trouble;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultType {
    Pause,
    PauseAll,
    Kill,
    Stop,
    /// Of every replica at once.
    StopAll,
    /// Between one replica and the store.
    StorePartition,
    StoreAway,
    /// To a copy that lacks the last writes.
    Failover,
    /// From a snapshot of any age.
    Restore,
    StoreEmptied,
    StoreFull,
    /// Between one proxy and some replicas.
    ProxyPartition,
    ClockStep,
    WatchLag,
}

#[derive(Debug)]
pub enum Repair {
    Resume(u32),
    /// The replica has been asked to stop, and now does.
    Exit(u32),
    StartReplica,
    Reconnect(u32),
    /// Writes that were delayed reach the store.
    DeliverLate(u32),
    RestoreSnapshot,
    FreeMemory,
    ReconnectProxy(usize),
    CatchUpWatch(u32),
}

impl FaultType {
    pub const ALL: [Self; 14] = [
        Self::Pause,
        Self::PauseAll,
        Self::Kill,
        Self::Stop,
        Self::StopAll,
        Self::StorePartition,
        Self::StoreAway,
        Self::Failover,
        Self::Restore,
        Self::StoreEmptied,
        Self::StoreFull,
        Self::ProxyPartition,
        Self::ClockStep,
        Self::WatchLag,
    ];
}

impl Sim {
    pub(super) fn cause_faults(&mut self) {
        let untried = self.plan.faults.iter().filter(|fault| !self.counts.contains_key(&format!("fault: {fault:?}")));
        // Each of the seed's types should come up even in a short run.
        if !self.random.random_bool(if untried.clone().next().is_some() { 0.02 } else { 0.01 }) {
            return;
        }
        let fault = untried.choose(&mut self.random).or(self.plan.faults.choose(&mut self.random)).copied();
        let Some((fault, replica)) = fault.zip(self.replicas.keys().copied().choose(&mut self.random)) else { return };
        let longest = *[3000, 10_000, 10_000, 40_000, 100_000].choose(&mut self.random).unwrap();
        let length = Duration::from_millis(self.random.random_range(0..longest));
        self.count(format!("fault: {fault:?}"));
        self.record(None, format!("{fault:?} at replica {replica} for {length:?}"));
        let everyone: Vec<u32> = self.replicas.keys().copied().collect();
        match fault {
            FaultType::Pause => self.pause(replica, length),
            FaultType::PauseAll => everyone.into_iter().for_each(|replica| self.pause(replica, length)),
            FaultType::Kill => {
                // One that was stopping has its replacement on the way.
                if !self.replicas.remove(&replica).unwrap().keeper.stopping().is_cancelled() {
                    self.repair_after(length, Repair::StartReplica);
                }
            }
            FaultType::Stop => self.stop(replica, length),
            FaultType::StopAll => everyone.into_iter().for_each(|replica| self.stop(replica, length / 4)),
            FaultType::StorePartition => self.trouble_wires(&[replica], length),
            FaultType::StoreAway => self.trouble_wires(&everyone, length),
            FaultType::Failover | FaultType::Restore => {
                let snapshot = self.store.lock().data.clone();
                self.store.lock().snapshot = snapshot;
                self.repair_after(
                    if fault == FaultType::Failover { length / 30 } else { length },
                    Repair::RestoreSnapshot,
                );
            }
            FaultType::StoreEmptied => self.replace_data(Data::default()),
            FaultType::StoreFull => {
                self.store.lock().is_full = true;
                self.repair_after(length, Repair::FreeMemory);
            }
            FaultType::ProxyPartition => {
                let (proxy, is_heard) = (self.random.random_range(0..self.proxies.len()), self.random.random());
                let cut = if self.random.random_bool(0.3) { everyone } else { vec![replica] };
                self.record(None, format!("proxy {proxy} is cut from {cut:?}"));
                self.proxies[proxy].cut_from.extend(cut.into_iter().map(|replica| (replica, is_heard)));
                self.proxies[proxy].last_cut = self.now;
                self.repair_after(length, Repair::ReconnectProxy(proxy));
            }
            FaultType::ClockStep => {
                let step_ms = self.random.random_range(-7_200_000..7_200_000);
                self.replicas[&replica].clock.step_ms.store(step_ms, Ordering::Relaxed);
            }
            FaultType::WatchLag => {
                self.replicas.get_mut(&replica).unwrap().has_lagging_watch = true;
                self.repair_after(length, Repair::CatchUpWatch(replica));
            }
        }
    }

    pub(super) fn make_repairs(&mut self) {
        for (_, repair) in self.repairs.extract_if(.., |(at, _)| self.now >= *at).collect::<Vec<_>>() {
            self.record(None, format!("{repair:?}"));
            match repair {
                Repair::Resume(number) => _ = self.replicas.entry(number).and_modify(|it| it.is_paused = false),
                Repair::Exit(number) => {
                    if let Some(mut replica) = self.replicas.remove(&number).filter(|replica| !replica.is_paused) {
                        replica.keeper.queue_farewell();
                        replica.sync();
                    }
                }
                Repair::StartReplica => self.start_replica(),
                Repair::Reconnect(number) => {
                    _ = self.replicas.entry(number).and_modify(|it| it.wire.lock().trouble = None)
                }
                Repair::DeliverLate(number) => {
                    let late =
                        self.replicas.get(&number).map(|replica| std::mem::take(&mut replica.wire.lock().delayed));
                    for (cursor, tag, writes) in late.into_iter().flatten() {
                        self.store.lock().commit(&cursor, &tag, &writes, self.now);
                    }
                }
                Repair::RestoreSnapshot => {
                    let snapshot = self.store.lock().snapshot.clone();
                    self.replace_data(snapshot);
                }
                Repair::FreeMemory => self.store.lock().is_full = false,
                Repair::ReconnectProxy(proxy) => self.proxies[proxy].cut_from.clear(),
                Repair::CatchUpWatch(number) => {
                    _ = self.replicas.entry(number).and_modify(|it| it.has_lagging_watch = false)
                }
            }
        }
    }

    fn repair_after(&mut self, delay: Duration, repair: Repair) {
        self.repairs.push((self.now + delay, repair));
    }

    fn pause(&mut self, number: u32, length: Duration) {
        self.replicas.get_mut(&number).unwrap().is_paused = true;
        self.repair_after(length, Repair::Resume(number));
    }

    fn stop(&mut self, number: u32, replaced_after: Duration) {
        let stopping = self.replicas[&number].keeper.stopping();
        if !stopping.is_cancelled() {
            stopping.cancel();
            self.repair_after(Duration::from_secs(1), Repair::Exit(number));
            self.repair_after(replaced_after, Repair::StartReplica);
        }
    }

    fn trouble_wires(&mut self, replicas: &[u32], length: Duration) {
        let troubles = [Trouble::Refused, Trouble::RequestsLost, Trouble::RepliesLost, Trouble::Delayed, Trouble::Slow];
        let trouble = *troubles.choose(&mut self.random).unwrap();
        self.record(None, format!("{trouble:?} on the wires of {replicas:?}"));
        for number in replicas {
            self.replicas[number].wire.lock().trouble = Some(trouble);
            self.repair_after(length, Repair::Reconnect(*number));
            if trouble == Trouble::Delayed {
                self.repair_after(length + Duration::from_secs(3), Repair::DeliverLate(*number));
            }
        }
    }

    fn replace_data(&mut self, data: Data) {
        self.store.lock().data = data;
        self.replicas.values_mut().for_each(|replica| replica.last_trouble = self.now);
        self.requests.iter_mut().for_each(|request| request.stream_record = Default::default());
    }
}
