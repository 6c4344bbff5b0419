//! Mounting and unmounting disks, with the attach and the detach that go with it, and the systemd
//! units that mount them again at boot.

pub mod pending;
mod plan;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_api::ErrorKind;
use mica_api::types::{Attach, Committed, Mount, Mounted, Unmounted};
use mica_engine::Block;
use mica_format::Name;
use mica_linux::accounts::{Caller, Owner};
use mica_linux::mount_options::MountOptions;
use mica_linux::mount_point::MountPoint;
use mica_linux::mount_table;
use plan::{Plan, Target};

use crate::attachments::{Attachments, LossWatch, moves};
use crate::endpoints::{Endpoints, FrontendChoice};
use crate::failure::{Failure, Result};
use crate::filesystems::{Filesystems, MountRecord, PendingMount, UnitLock};
use crate::helper::Job;
use crate::root::Root;
use crate::service::systemd;
use crate::storage::Storage;

/// An unmount waits this long for a process that is just exiting.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);
/// At shutdown it waits longer, since systemd gives a service 90 s to end before it kills it.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(100);

pub struct Mounts {
    pub root: Root,
    /// A caller who is not an administrator may mount only below these folders.
    pub allowed_roots: Vec<PathBuf>,
    pub storage: Arc<Storage>,
    pub endpoints: Arc<Endpoints>,
    pub filesystems: Arc<Filesystems>,
    pub attachments: Arc<Attachments>,
}

impl Mounts {
    pub async fn mount(
        self: &Arc<Self>,
        name: &Name,
        request: Mount,
        caller: Caller,
    ) -> Result<Mounted> {
        let unit = self.filesystems.lock_unit(name).await;
        if request.incoming
            && let Some(pending) = pending::begin(self, name, &request, &caller).await?
        {
            return Ok(pending);
        }
        self.mount_now(name, request, caller, &unit).await
    }

    fn plan(&self, request: &Mount, caller: Caller) -> Result<Plan> {
        if !request.dir.is_absolute() {
            let message = "the directory to mount on needs an absolute path.";
            return Err(Failure::new(ErrorKind::Usage, message));
        }
        let options = MountOptions::parse(&request.options)?;
        if caller != Caller::Administrator {
            options.check_unprivileged()?;
        }
        Ok(Plan {
            options,
            owner: request.owner.as_deref().map(Owner::parse).transpose()?,
            at: self.mount_point(request.dir.clone(), caller, false),
            filesystem: request.fs.map(Into::into),
            persist: !request.no_persist,
        })
    }

    async fn mount_now(
        &self,
        name: &Name,
        request: Mount,
        caller: Caller,
        _: &UnitLock,
    ) -> Result<Mounted> {
        let plan = self.plan(&request, caller)?;
        let Mount { force, failover, accept_loss, .. } = request;
        let attach = Attach { force, failover, accept_loss, ..Attach::default() };
        let mut mounted =
            self.attach_and_mount(name, plan, attach, FrontendChoice::BlockDevice).await?;
        self.filesystems.pending_mounts().remove(name);
        if !systemd::serves(&self.root) {
            let note = "No service is installed, so the disk is not mounted again after a reboot. See `mica service setup`.";
            mounted.notes.extend((!request.no_persist).then(|| note.into()));
        } else if request.no_persist {
            systemd::disable_mount(name, false).await;
        } else {
            systemd::enable_mount(name).await.map_err(|error| {
                Failure::new(ErrorKind::Failed, format!(
                    "disk \"{name}\" is mounted, but will not be mounted again after a reboot: {error}"
                ))
            })?;
            mounted.persistent = true;
        }
        Ok(mounted)
    }

    /// Mounts the disk where its record says. The disk's unit asks for this when it starts, so it
    /// must not take the unit's lock.
    pub async fn resume(&self, name: &Name) -> Result<Mounted> {
        let record = self.root.mounts().read(name)?.ok_or_else(|| {
            Failure::worded(ErrorKind::NotFound, |to| {
                let mount = to.on_disk("mount", name);
                format!("disk \"{name}\" has no mount on this node. Use {mount}.")
            })
        })?;
        let MountRecord { dir, persist, caller, read_only, attachment, options } = record;
        let at = self.mount_point(dir, caller, true);
        let plan = Plan { at, filesystem: None, owner: None, options, persist };
        self.attach_and_mount(
            name,
            plan,
            Attach { read_only, ..Attach::default() },
            attachment.into(),
        )
        .await
    }

    fn mount_point(&self, dir: PathBuf, caller: Caller, is_remount: bool) -> MountPoint {
        MountPoint { dir, caller, roots: self.allowed_roots.clone(), is_remount }
    }

    /// `request` and `choice` apply only if the disk is not attached yet.
    async fn attach_and_mount(
        &self,
        name: &Name,
        mut plan: Plan,
        request: Attach,
        choice: FrontendChoice,
    ) -> Result<Mounted> {
        let (engine, records) = (self.storage.lock_disk(name).await, self.root.mounts());
        self.filesystems.check_no_dead_mount(name, &mount_table::read())?;
        engine.resume_device_disk(name, None).await?;
        let attached = engine.disk(name)?;
        let (read_only, choice) = match &attached {
            Some(disk) => (disk.is_read_only(), FrontendChoice::BlockDevice),
            None => (request.read_only, choice),
        };
        if read_only && plan.owner.is_some() {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                format!("disk \"{name}\" is attached read-only. Leave out {}.", to.option("owner"))
            }));
        }
        if plan.options.is_read_only() && plan.owner.is_some() {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                format!("the mount option ro does not go with {}.", to.option("owner"))
            }));
        }
        if let Some(target) = attached.as_ref().and_then(|it| Target::find(it, &self.endpoints))
            && let Some(mounted) = plan.adopt(&target, &records).await?
        {
            return Ok(mounted);
        }
        plan.at.dir = self.check_mount_point(name, &plan.at).await?;
        let request = Attach { read_only, ..request };
        self.attachments.attach_locked(&engine, name, &request, &choice).await?;
        let disk = engine.disk(name)?;
        let target =
            disk.as_ref().and_then(|it| Target::find(it, &self.endpoints)).ok_or_else(|| {
                Failure::new(ErrorKind::Failed, format!("disk \"{name}\" went away. Try again."))
            })?;
        let mounted = plan.mount(&target, &records).await;
        if mounted.is_err() && attached.is_none() {
            // If the store is down, the disk stays attached, and its status shows that.
            let _ = Box::pin(self.attachments.detach_locked(&engine, name, false)).await;
        }
        mounted
    }

    /// Returns the folder's path without symbolic links, if the disk may be mounted there.
    async fn check_mount_point(&self, name: &Name, at: &MountPoint) -> Result<PathBuf> {
        let dir: PathBuf = Job::InspectMountPoint(at.clone()).run().await?;
        let Some(other) = self.recorded_on(&dir).find(|other| other != name) else {
            return Ok(dir);
        };
        Err(Failure::worded(ErrorKind::Conflict, |to| {
            let (dir, unmount) = (dir.display(), to.on_disk("unmount", &other));
            format!("disk \"{other}\" is to return to {dir}. Use {unmount} first.")
        }))
    }

    /// Lists the disks whose records put them on `dir`.
    fn recorded_on(&self, dir: &Path) -> impl Iterator<Item = Name> {
        let records = self.root.mounts().all::<MountRecord>().into_iter();
        let pending = self.filesystems.pending_mounts().all::<PendingMount>().into_iter();
        let dirs = records
            .map(|(name, it)| (name, it.dir))
            .chain(pending.map(|(name, it)| (name, it.request.dir)));
        dirs.filter_map(move |(name, recorded)| (recorded == dir).then_some(name))
    }

    /// Unmounts and detaches the disk, and returns when the backing has everything.
    pub async fn unmount(&self, name: &Name) -> Result<Unmounted> {
        let unit = self.filesystems.lock_unit(name).await;
        let engine = self.storage.lock_disk(name).await;
        let losses = LossWatch::begin(&engine, name);
        self.filesystems.unmount(name, BUSY_PATIENCE).await?;
        let is_attached = !matches!(engine.disk(name), Ok(None));
        let detached = match Box::pin(self.attachments.detach_locked(&engine, name, false)).await {
            Ok(mut detached) => {
                moves::await_mount(&engine, &mut detached).await;
                Some(detached)
            }
            // The disk has gone to another node since its unit stopped. Only its record is left.
            Err(_) if !is_attached && self.filesystems.record(name).is_some() => None,
            Err(error) => return Err(error),
        };
        drop(engine);
        let record = self.filesystems.forget(name, &unit).await;
        losses.check()?;
        Ok(Unmounted {
            name: Some(name.to_string()),
            locked: record.as_ref().is_some_and(|record| record.persist),
            dir: record.map(|record| record.dir),
            warning: detached.as_ref().and_then(|it| it.warning.clone()),
            deleted: detached.as_ref().is_some_and(|it| it.deleted),
            on_device: detached.as_ref().is_some_and(|it| it.on_device),
            handed_to: detached.as_ref().and_then(|it| it.handed_to.clone()),
            stays_on: detached.as_ref().and_then(|it| it.stays_on.clone()),
            waits_for: detached.as_ref().map(|it| it.waits_for.clone()).unwrap_or_default(),
            point: detached.map(|it| it.point),
        })
    }

    /// Detaches a disk that may or may not be mounted.
    pub async fn unmount_and_detach(&self, name: &Name) -> Result<Committed> {
        let locked = self.storage.lock_disk(name).await;
        self.filesystems.unmount(name, BUSY_PATIENCE).await?;
        drop(locked);
        self.attachments.detach(name, false).await
    }

    /// `dir` has no symbolic link. If nothing is mounted there, there is nothing to do.
    pub async fn unmount_dir(&self, dir: &Path) -> Result<Unmounted> {
        let there: Vec<_> = mount_table::read().into_iter().filter(|it| it.dir == dir).collect();
        let mut devices = self.endpoints.devices().into_iter();
        let mounted = devices.find(|(_, device)| there.iter().any(|entry| entry.is_on(device)));
        match mounted.map(|(name, _)| name).or_else(|| self.recorded_on(dir).next()) {
            Some(name) => self.unmount(&name).await,
            None if there.is_empty() => {
                Ok(Unmounted { dir: Some(dir.into()), ..Unmounted::default() })
            }
            None => Err(Failure::worded(ErrorKind::NotFound, |to| {
                let (dir, status) = (dir.display(), to.status());
                format!("what is mounted on {dir} is not a disk of this node. See {status}.")
            })),
        }
    }

    /// Unmounts the disk, and keeps its record. The disk's unit asks for this when it stops.
    pub async fn suspend(&self, name: &Name) -> Result<()> {
        if !systemd::is_parent() || !systemd::is_shutting_down().await {
            return self.unmount_keeping_record(name).await;
        }
        // This daemon's own unit stops next, and uploads all disks together. An upload here would
        // have its own 25 minutes before those, and systemd cuts a shutdown off after 30.
        let unmount = async {
            let _locked = self.storage.lock_disk(name).await;
            match self.filesystems.record(name) {
                Some(_) => self.filesystems.unmount(name, SHUTDOWN_PATIENCE).await,
                None => Ok(()),
            }
        };
        if let Ok(Err(error)) = tokio::time::timeout(SHUTDOWN_PATIENCE, unmount).await {
            tracing::warn!("disk \"{name}\" stays mounted until the daemon stops: {error}");
        }
        Ok(())
    }

    /// Unmounts and detaches the disk, but keeps its record, so that it is mounted at the next boot.
    /// An ephemeral disk stays attached, since a detach would delete it.
    pub async fn unmount_keeping_record(&self, name: &Name) -> Result<()> {
        let engine = self.storage.lock_disk(name).await;
        if self.filesystems.record(name).is_none() || engine.disk(name)?.is_none() {
            return Ok(());
        }
        let patience =
            if systemd::is_shutting_down().await { SHUTDOWN_PATIENCE } else { BUSY_PATIENCE };
        let losses = LossWatch::begin(&engine, name);
        self.filesystems.unmount(name, patience).await?;
        if engine.disk(name)?.is_some_and(|disk| disk.is_ephemeral()) {
            return Ok(());
        }
        Box::pin(self.attachments.detach_locked(&engine, name, false)).await?;
        losses.check()
    }
}
