//! The files through which the hooks of one pod share their state.
//!
//! A process shows that it is running by holding a file lock, which the kernel drops however the process ends.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::session::time::Time;

/// The time in the markers: since the node's boot. Every container reads the same, and nobody can step it.
pub(super) fn now() -> Time {
    let since_boot = clock_gettime(ClockId::Boottime);
    Time(since_boot.tv_sec as u64 * 1000 + since_boot.tv_nsec as u64 / 1_000_000)
}

#[derive(Clone)]
pub struct Markers(PathBuf);

/// What the hook that talks to the coordinator has learnt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// True if a coordinator said that the pod is being deleted. False if none answered and the hook assumes so.
    pub confirmed: bool,
    pub by_app_hook: bool,
    pub deadline: Time,
}

#[derive(Clone, Copy)]
pub enum Sign<'a> {
    /// This container's preStop is running.
    Hook(&'a str),
    /// This container has not exited.
    Alive(&'a str),
    /// An application's hook is talking to the coordinator.
    Speaker,
}

impl Markers {
    pub fn new(dir: PathBuf) -> Self {
        Self(dir)
    }

    /// Shows `sign` for as long as the file is open.
    pub fn show(&self, sign: Sign<'_>) -> io::Result<File> {
        let file = self.open(sign)?;
        file.lock_shared()?;
        Ok(file)
    }

    /// Like `show`, but returns `None` if another process already shows `sign`.
    pub fn claim(&self, sign: Sign<'_>) -> Option<File> {
        self.open(sign).ok().filter(|file| file.try_lock().is_ok())
    }

    pub fn is_shown(&self, sign: Sign<'_>) -> bool {
        self.open(sign).is_ok_and(|file| file.try_lock().is_err())
    }

    pub fn hold(&self) -> Option<Hold> {
        self.read("hold")
    }

    pub fn set_hold(&self, hold: Hold) -> io::Result<()> {
        self.write("hold", &hold)
    }

    pub fn released(&self) -> Option<Time> {
        self.read("released")
    }

    pub fn release(&self, now: Time) -> io::Result<()> {
        if self.released().is_none() { self.write("released", &now) } else { Ok(()) }
    }

    /// Whether the container's watchdog has been started. If so, a missing `Sign::Alive` means that the container
    /// exited.
    pub fn is_watched(&self, container: &str) -> bool {
        self.read::<bool>(&format!("watched.{container}")).is_some()
    }

    pub fn set_watched(&self, container: &str) -> io::Result<()> {
        self.write(&format!("watched.{container}"), &true)
    }

    /// When the container's own preStop ended.
    pub fn done(&self, container: &str) -> Option<Time> {
        self.read(&format!("done.{container}"))
    }

    pub fn set_done(&self, container: &str, now: Time) -> io::Result<()> {
        self.write(&format!("done.{container}"), &now)
    }

    /// Clears the markers if the hold was never confirmed. Called when an assumed deletion was only a container's
    /// restart.
    pub fn reset(&self) {
        if self.hold().is_none_or(|hold| hold.confirmed) {
            return;
        }
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.path().extension().is_some_and(|end| end == "json"))
            .for_each(|entry| _ = fs::remove_file(entry.path()));
    }

    fn open(&self, sign: Sign<'_>) -> io::Result<File> {
        let path = self.0.join(match sign {
            Sign::Hook(container) => format!("hook.{container}.lock"),
            Sign::Alive(container) => format!("alive.{container}.lock"),
            Sign::Speaker => "speaker.lock".into(),
        });
        // Containers run as different users, and a lock needs only the right to read.
        File::open(&path).or_else(|_| match File::create_new(&path) {
            Ok(file) => file.set_permissions(Permissions::from_mode(0o644)).map(|()| file),
            Err(_) => File::open(&path),
        })
    }

    fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.0.join(format!("{name}.json"))).ok()?).ok()
    }

    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = tempfile::Builder::new().tempfile_in(&self.0)?;
        serde_json::to_writer(&draft, value)?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.persist(self.0.join(format!("{name}.json"))).map(drop).map_err(|error| error.error)
    }
}
