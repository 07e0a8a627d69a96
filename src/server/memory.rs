//! Treats the session tables as full while the process is near its memory limit, so that the process is not killed.

use std::fs::read_to_string;
use std::path::Path;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::drain::fleet::Memory;
use crate::store::keeper::Keeper;

const CHECK_EVERY: Duration = Duration::from_millis(500);
/// Percentages of the limit. Memory is short from `HIGH`, and plentiful again under `LOW`.
const LOW: u64 = 75;
const HIGH: u64 = 85;
/// At this percentage and above, memory is short for every namespace, however many sessions have ended.
const CEILING: u64 = 95;
/// cgroup v1 spells "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
struct Reading {
    used: u64,
    limit: u64,
    sessions: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Memory becomes short at this percentage of the limit.
    Enough { short_at: u64 },
    /// With the number of sessions when it became short.
    Short { sessions: usize },
}

impl State {
    const PLENTY: Self = Self::Enough { short_at: HIGH };

    /// The allocator seldom gives freed memory back to the system, so waiting for `LOW` alone could keep the tables
    /// full for ever. It does reuse that memory. So a shortage also ends once a fifth of the sessions have ended, and
    /// begins again when the process grows.
    fn next(self, Reading { used, limit, sessions }: Reading) -> Self {
        let percent = used.saturating_mul(100) / limit.max(1);
        match self {
            _ if percent < LOW => Self::PLENTY,
            Self::Enough { short_at } if percent >= short_at => Self::Short { sessions },
            Self::Enough { short_at } => Self::Enough { short_at: short_at.min(percent + 2).max(HIGH) },
            Self::Short { sessions: then } if sessions <= then - then / 5 && percent < CEILING => {
                Self::Enough { short_at: (percent + 2).clamp(HIGH, CEILING) }
            }
            Self::Short { .. } => self,
        }
    }

    fn memory(self, Reading { used, limit, .. }: Reading) -> Memory {
        match self {
            Self::Enough { .. } => Memory::Enough,
            Self::Short { .. } if used.saturating_mul(100) < CEILING.saturating_mul(limit) => Memory::Short,
            Self::Short { .. } => Memory::Exhausted,
        }
    }
}

/// Registers the memory metrics, and returns the task that watches memory. Without a limit, memory is never short.
pub fn watch(keeper: Keeper, registry: &mut Registry) -> impl Future<Output = anyhow::Result<()>> + use<> {
    let [used_bytes, limit_bytes, short]: [Gauge; 3] = Default::default();
    registry.register("memory_used_bytes", "Resident memory that is not a copy of a file", used_bytes.clone());
    registry.register("memory_limit_bytes", "The cgroup's limit on memory, or 0", limit_bytes.clone());
    registry.register("memory_short", "1 while memory is short and new sessions are served unpinned", short.clone());
    async move {
        let (mut state, mut memory) = (State::PLENTY, Memory::Enough);
        loop {
            let own = |file| read_to_string(Path::new("/proc/self").join(file)).unwrap_or_default();
            // Read each time, since a pod can be resized in place.
            let (used, limit) = (anonymous_bytes(&own("status")), limit_of(&own("cgroup"), "/sys/fs/cgroup".as_ref()));
            let (used, before) = (used.unwrap_or(0), memory);
            (state, memory) = limit.map_or((State::PLENTY, Memory::Enough), |limit| {
                let sessions = keeper.read(|fleet, _| fleet.services().map(|service| service.table.total()).sum());
                let reading = Reading { used, limit, sessions };
                let state = state.next(reading);
                (state, state.memory(reading))
            });
            let limit = limit.unwrap_or(0);
            if memory != before {
                keeper.update(|fleet, _| fleet.set_memory(memory));
                log_change(memory, used >> 20, limit >> 20);
            }
            used_bytes.set(used as i64);
            limit_bytes.set(limit as i64);
            short.set((memory != Memory::Enough).into());
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

fn log_change(memory: Memory, used_mib: u64, limit_mib: u64) {
    let tables = match memory {
        Memory::Enough => return tracing::info!(used_mib, limit_mib, "memory is no longer short"),
        Memory::Short => "the session tables of the largest namespaces",
        Memory::Exhausted => "all session tables",
    };
    tracing::warn!(
        used_mib,
        limit_mib,
        "memory is short, so {tables} count as full; raise the limit (resources.limits.memory in the chart)"
    );
}

/// The anonymous memory in `/proc/self/status`. The cgroup's own count is not used, since it includes cached files,
/// which the kernel drops before it kills a process.
fn anonymous_bytes(status: &str) -> Option<u64> {
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.trim().strip_suffix("kB")?;
    kib.trim().parse::<u64>().ok()?.checked_mul(1024)
}

/// The lowest limit of the process's cgroup and of those above it. `cgroups` is the text of `/proc/self/cgroup`.
fn limit_of(cgroups: &str, mount: &Path) -> Option<u64> {
    let hierarchies = cgroups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", path] => Some((mount.to_owned(), path, "memory.max")),
        [_, "memory", path] => Some((mount.join("memory"), path, "memory.limit_in_bytes")),
        _ => None,
    });
    // A container without a cgroup namespace sees its own cgroup at the mount's root, which is the last ancestor.
    let files = hierarchies.flat_map(|(root, path, file)| {
        Path::new(path.trim_start_matches('/')).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).filter(|limit| *limit < UNLIMITED).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether memory is short after each reading of a percentage and a number of sessions.
    fn shortages<const N: usize>(readings: [(u64, usize); N]) -> [bool; N] {
        let mut state = State::PLENTY;
        readings.map(|(used, sessions)| {
            state = state.next(Reading { used, limit: 100, sessions });
            matches!(state, State::Short { .. })
        })
    }

    #[test]
    fn a_shortage_reaches_every_namespace_only_at_the_ceiling() {
        let at = |used| Reading { used, limit: 100, sessions: 1000 };
        let memory = [84, 85, 94, 95].map(|used| State::PLENTY.next(at(used)).memory(at(used)));
        assert_eq!(memory, [Memory::Enough, Memory::Short, Memory::Short, Memory::Exhausted]);
    }

    #[test]
    fn a_shortage_begins_high_and_ends_low() {
        let readings = [84, 85, 84, 75, 74, 84, 85].map(|used| (used, 1000));
        assert_eq!(shortages(readings), [false, true, true, true, false, false, true]);
    }

    #[test]
    fn memory_that_was_freed_but_not_given_back_is_used_again() {
        let readings = [(86, 1000), (86, 801), (86, 800), (87, 1000), (88, 1020)];
        assert_eq!(shortages(readings), [true, true, false, false, true]);
        // Something other than sessions took the memory.
        assert_eq!(shortages([(90, 0), (90, 0), (90, 50), (80, 50), (85, 50)]), [true, false, false, false, true]);
    }

    #[test]
    fn no_number_of_ended_sessions_lifts_the_ceiling() {
        assert_eq!(shortages([(94, 1000), (94, 0), (95, 10), (95, 0), (200, 0)]), [true, false, true, true, true]);
    }

    #[test]
    fn the_limit_is_the_lowest_on_the_way_to_the_root_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "3000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/small/memory.max", "2000\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/pod/memory.limit_in_bytes", "1000\n"),
        ] {
            let file = mount.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let limit = |cgroups| limit_of(cgroups, mount.path());
        assert_eq!([limit("0::/pod/app"), limit("0::/pod/small"), limit("0::/")], [Some(3000), Some(2000), None]);
        assert_eq!([limit("5:cpu:/\n4:memory:/pod\n0::/"), limit("4:memory:/"), limit("")], [Some(1000), None, None]);
        for own in ["0::/", "0::/as/the/host/names/it"] {
            assert_eq!(limit_of(own, &mount.path().join("pod")), Some(3000));
        }
    }

    #[test]
    fn usage_is_read_in_bytes() {
        assert_eq!(anonymous_bytes("VmRSS:\t 900 kB\nRssAnon:\t     12 kB\n"), Some(12 * 1024));
    }
}
