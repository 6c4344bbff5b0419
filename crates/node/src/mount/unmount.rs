//! Unmounting a disk, and letting go of it.

use std::path::Path;
use std::time::{Duration, Instant};

use mica_format::Name;
use mica_store::Subject;
use mica_store::host::Work;

use super::record::Record;
use super::table::{self, Entry};
use crate::api::types::{Committed, Unmounted};
use crate::device::users;
use crate::helper::Job;
use crate::node::{Node, Turn};
use crate::service::systemd;
use crate::{Error, ErrorKind, Result};

/// For a process that is just ending.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);
/// systemd gives a service 90 s to end before it kills it.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(100);
const BUSY_POLL: Duration = Duration::from_millis(100);

impl Node {
    /// Returns when the store has everything.
    pub async fn unmount(&self, name: &Name) -> Result<Unmounted> {
        let _unit = self.take_turn(Turn::Unit(name.clone())).await;
        let detached = {
            let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
            self.take_down(name, BUSY_PATIENCE).await?;
            let is_here = !matches!(engine.disk(name), Ok(None));
            match self.detach_in_turn(&engine, name, false).await {
                Ok(detached) => Some(detached),
                // It has gone elsewhere since its unit stopped, and is not to come back.
                Err(_) if !is_here && Record::load(&self.root, name).is_some() => None,
                Err(error) => return Err(error),
            }
        };
        let record = self.forget_mount(name).await;
        Ok(Unmounted {
            name: Some(name.to_string()),
            locked: record.as_ref().is_some_and(|record| record.persist),
            dir: record.map(|record| record.dir),
            warning: detached.as_ref().and_then(|it| it.warning.clone()),
            deleted: detached.as_ref().is_some_and(|it| it.deleted),
            on_device: detached.as_ref().is_some_and(|it| it.on_device),
            point: detached.map(|it| it.point),
        })
    }

    /// As [`Self::unmount`], for a disk that is attached here and may have no mount.
    pub(crate) async fn unmount_and_detach(&self, name: &Name) -> Result<Committed> {
        {
            let _turn = self.turn(Subject::disk(name)).await;
            self.take_down(name, BUSY_PATIENCE).await?;
        }
        self.detach(name, false).await
    }

    /// For a disk that was let go of on purpose. The caller has the turn of its unit, and no other.
    pub(crate) async fn forget_mount(&self, name: &Name) -> Option<Record> {
        let record = Record::load(&self.root, name)?;
        Record::remove(&self.root, name);
        if !record.persist {
            let _ = Job::Unguard(record.dir.clone()).run::<()>().await;
        }
        // An engine may still have its path, and would let a container write to the bare folder.
        if record.dir == self.volume_top(name) {
            let _ = std::fs::remove_dir(&record.dir);
        }
        if systemd::serves(&self.root) {
            systemd::disable_mount(name, true).await;
        }
        Some(record)
    }

    /// `dir` is a real path. If nothing is mounted there, there is nothing to do.
    pub async fn unmount_dir(&self, dir: &Path) -> Result<Unmounted> {
        let there: Vec<_> = table::read().into_iter().filter(|entry| entry.dir == dir).collect();
        let mounted =
            self.places().into_iter().find(|(_, it)| there.iter().any(|entry| entry.is_on(it)));
        let recorded = || Record::all(&self.root).into_iter().find(|(_, record)| record.dir == dir);
        match mounted.map(|(name, _)| name).or_else(|| recorded().map(|(name, _)| name)) {
            Some(name) => self.unmount(&name).await,
            None if there.is_empty() => {
                Ok(Unmounted { dir: Some(dir.into()), ..Unmounted::default() })
            }
            None => Err(ErrorKind::NotFound.error(format!(
                "what is mounted on {} is no disk of this node. See `mica status`.",
                dir.display()
            ))),
        }
    }

    /// What the disk's unit does when it stops.
    pub async fn suspend_mount(&self, name: &Name) -> Result<()> {
        if !systemd::is_parent() || !systemd::is_shutting_down().await {
            return self.unmount_keeping_record(name).await;
        }
        // This daemon's own unit stops next, and uploads all disks together. An upload here would
        // have its own 25 minutes before those, and systemd cuts a shutdown off after 30.
        let unmount = async {
            let _turn = self.turn(Subject::disk(name)).await;
            match Record::load(&self.root, name) {
                Some(_) => self.take_down(name, SHUTDOWN_PATIENCE).await,
                None => Ok(()),
            }
        };
        if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_PATIENCE, unmount).await {
            tracing::warn!("disk \"{name}\" stays mounted until the daemon stops: {error}");
        }
        Ok(())
    }

    /// As [`Self::unmount`], but the record stays, so that the mount returns at the next boot.
    pub(crate) async fn unmount_keeping_record(&self, name: &Name) -> Result<()> {
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        if Record::load(&self.root, name).is_none() || engine.disk(name)?.is_none() {
            return Ok(());
        }
        let patience =
            if systemd::is_shutting_down().await { SHUTDOWN_PATIENCE } else { BUSY_PATIENCE };
        self.take_down(name, patience).await?;
        if engine.disk(name)?.is_some_and(|disk| disk.is_ephemeral()) {
            return Ok(());
        }
        self.detach_in_turn(&engine, name, false).await.map(drop)
    }

    /// Unmounts the disk wherever this namespace has it.
    pub(crate) async fn take_down(&self, name: &Name, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        while let Some(entry) = self.mounts_of(name).pop() {
            let busy = match self.unmount_unless_busy(name, &entry).await {
                Err(_) if self.mounts_of(name).iter().all(|other| other.id != entry.id) => None,
                outcome => outcome?,
            };
            match busy {
                Some(error) if Instant::now() >= deadline => return Err(error),
                Some(_) => tokio::time::sleep(BUSY_POLL).await,
                None => {}
            }
        }
        Ok(())
    }

    /// A bind mount stays while any mount of the disk is in use, or writes would land under it.
    async fn unmount_unless_busy(&self, name: &Name, entry: &Entry) -> Result<Option<Error>> {
        let dirs: Vec<_> = self.mounts_of(name).into_iter().map(|it| it.dir).collect();
        let users_of = |dir: &Path| {
            let (dir, own) = (dir.to_owned(), dirs.clone());
            self.devices.host.run(Work::Blocking, move || users::of_mount(&dir, &own))
        };
        let busy = |dir: &Path, users: &[String]| {
            let (dir, users) = (dir.display(), users::list(users));
            Some(
                ErrorKind::Conflict
                    .error(format!("{dir} is in use by {users}. End that, and unmount it again.")),
            )
        };
        for dir in dirs.iter().filter(|_| dirs.len() > 1) {
            let users = users_of(dir).await;
            if !users.is_empty() {
                return Ok(busy(dir, &users));
            }
        }
        match Job::Unmount(entry.clone()).run().await {
            Err(error) if error.kind == ErrorKind::Conflict => {
                Ok(busy(&entry.dir, &users_of(&entry.dir).await))
            }
            outcome => outcome.map(|()| None),
        }
    }

    fn mounts_of(&self, name: &Name) -> Vec<Entry> {
        let live = self.place_of(name).map(|place| table::on(&place)).unwrap_or_default();
        self.dead_mount(name, &table::read()).cloned().into_iter().chain(live).collect()
    }

    /// One whose device has died, as when the daemon and its keeper were killed together.
    fn dead_mount<'a>(&self, name: &Name, mounts: &'a [Entry]) -> Option<&'a Entry> {
        let (place, paths) = (self.place_of(name), self.devices.paths_of(name));
        mounts.iter().find(|entry| {
            paths.contains(&entry.source)
                && !place.as_ref().is_some_and(|place| entry.is_on(place))
                && Record::load(&self.root, name).is_some_and(|record| record.dir == entry.dir)
        })
    }

    pub(crate) fn check_no_dead_mount(&self, name: &Name, mounts: &[Entry]) -> Result<()> {
        self.dead_mount(name, mounts).map_or(Ok(()), |entry| {
            Err(ErrorKind::Failed.error(format!(
                "the device under {} has died, and what the kernel had not written to it is lost. Run `mica disk unmount {name}`, and mount it again.",
                entry.dir.display()
            )))
        })
    }
}
