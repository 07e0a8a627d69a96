//! Keeps the fleet in step with the services file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::parse::{MAX_FILE_BYTES, Services, parse};
use crate::drain::fleet::Fleet;
use crate::drain::model::PodSpec;
use crate::session::time::Time;
use crate::store::keeper::Keeper;

/// Polled, since change notifications miss a swapped symlink and a network file system.
const POLL_EVERY: Duration = Duration::from_millis(200);

/// Loads the file, and returns the task that follows it.
pub fn start(path: PathBuf, keeper: Keeper) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let mut handled = read(&path);
    if let Err(error) = load(&path, &handled, &keeper) {
        // Carry on with the stored services, if there are any, so that a restart does not turn a typo into an outage.
        ensure!(keeper.read(|fleet, _| fleet.services().next().is_some()), error);
        complain(&error);
    }
    Ok(async move {
        let mut seen = handled.clone();
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            let current = tokio::task::block_in_place(|| read(&path));
            // Load the file only once two reads agree. A half-written file may be valid, and would drain the endpoints
            // that it lacks.
            if current == seen && current != handled {
                match tokio::task::block_in_place(|| load(&path, &current, &keeper)) {
                    Ok(()) => tracing::info!("{}: loaded", path.display()),
                    Err(error) => complain(&error),
                }
                handled = current.clone();
            }
            seen = current;
        }
    })
}

fn complain(error: &anyhow::Error) {
    tracing::error!("{error:#}. The last good settings stay in force");
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 > MAX_FILE_BYTES => {
            Err(format!("is larger than {} MiB; shorten it", MAX_FILE_BYTES >> 20))
        }
        Ok(_) => Ok(bytes),
        Err(error) => Err(format!("cannot be read ({error}); give --file the path of a services file")),
    }
}

fn load(path: &Path, contents: &Result<Vec<u8>, String>, keeper: &Keeper) -> anyhow::Result<()> {
    let parsed = contents.clone().map_err(anyhow::Error::msg).and_then(|bytes| Ok(parse(&bytes)?));
    let file = parsed.with_context(|| path.display().to_string())?;
    keeper.update(|fleet, now| apply(fleet, file, now));
    Ok(())
}

fn apply(fleet: &mut Fleet, file: Services, now: Time) {
    let names = fleet.services().map(|service| service.spec.name.clone());
    let retired: Vec<_> = names.filter(|name| !file.services.iter().any(|spec| spec.name == *name)).collect();
    let withdrawn: Vec<_> =
        fleet.pods().map(|pod| pod.spec().uid.clone()).filter(|uid| !file.pods.contains_key(uid)).collect();
    for name in &retired {
        let ports = fleet.service(name).map(|service| service.spec.ports.clone()).unwrap_or_default();
        // If another service takes over a removed one's listener, it gets all the traffic. The removed service's
        // sessions are then unreachable, so it is deleted without a drain.
        if file.services.iter().any(|spec| spec.ports == ports) {
            fleet.delete_service(name);
        }
    }
    file.services.into_iter().for_each(|spec| fleet.apply_service(spec));
    withdrawn.iter().for_each(|uid| fleet.withdraw_pod(uid, now));
    for spec in file.pods.into_values() {
        let health = fleet.pod(&spec.uid).map_or(spec.health, |pod| pod.spec().health);
        fleet.apply_pod(PodSpec { health, ..spec }, now);
    }
    retired.iter().for_each(|name| fleet.retire_service(name, now));
}
