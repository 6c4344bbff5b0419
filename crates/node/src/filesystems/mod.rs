//! The filesystems that the kernel has mounted from the node's disks, and the records of them.
//!
//! Whoever commits, resizes or detaches a disk comes here first, since the kernel may hold writes
//! that the engine has not seen. Mounting needs an attach, so it is a layer higher, in `mounts`.

pub mod content;
mod freeze;
mod record;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use content::Content;
pub use freeze::{Freeze, Freezer};
use futures::future::try_join_all;
use mica_api::ErrorKind;
use mica_api::types::Filesystem;
use mica_engine::{Block, Disk};
use mica_format::Name;
use mica_linux::block_device::BlockDevice;
use mica_linux::busy;
use mica_linux::mount_table::{self, Entry};
use mica_store::Head;
use mica_store::host::{Host, Work};
pub use record::{MountRecord, PendingMount};

use crate::endpoints::{Endpoints, NewSize};
use crate::failure::{Failure, Result};
use crate::helper::Job;
use crate::locks::{Guard, LockMap};
use crate::root::{RecordFolder, Root};
use crate::service::systemd;

const BUSY_POLL: Duration = Duration::from_millis(100);

pub struct Filesystems {
    root: Root,
    host: Arc<dyn Host>,
    endpoints: Arc<Endpoints>,
    units: LockMap<Name>,
}

/// Held while a disk's systemd mount unit is enabled or disabled. It is not the lock of the disk's
/// name, because starting or stopping the unit makes a request that needs that one.
pub struct UnitLock {
    _guard: Guard,
}

impl Filesystems {
    pub fn new(root: Root, host: Arc<dyn Host>, endpoints: Arc<Endpoints>) -> Self {
        Self { root, host, endpoints, units: LockMap::default() }
    }

    pub async fn lock_unit(&self, name: &Name) -> UnitLock {
        UnitLock { _guard: self.units.lock(name.clone()).await }
    }

    /// A record that cannot be read is logged, and counts as missing.
    pub fn record(&self, name: &Name) -> Option<MountRecord> {
        self.root.mounts().load(name)
    }

    /// Each of these records is a [`PendingMount`].
    pub fn pending_mounts(&self) -> RecordFolder {
        self.root.pending_mounts()
    }

    /// Deletes the record and the unit of a disk that was unmounted on purpose. The caller must not
    /// hold the lock of the disk's name.
    pub async fn forget(&self, name: &Name, _: &UnitLock) -> Option<MountRecord> {
        let record = self.record(name)?;
        self.root.mounts().remove(name);
        if !record.persist {
            let _ = Job::MakeMutable(record.dir.clone()).run::<()>().await;
        }
        // Docker may still know the path, and would let a container write to the empty folder.
        if record.dir == self.root.volume_dir(name) {
            let _ = std::fs::remove_dir(&record.dir);
        }
        if systemd::serves(&self.root) {
            systemd::disable_mount(name, true).await;
        }
        Some(record)
    }

    /// Lists the disk's mounts in the daemon's namespace, oldest first.
    fn mounts_of(&self, name: &Name) -> Vec<Entry> {
        let live = self.endpoints.device(name).map(|it| mount_table::on(&it)).unwrap_or_default();
        self.dead_mount(name, &mount_table::read()).cloned().into_iter().chain(live).collect()
    }

    /// Lists the device's mounts in other namespaces, such as those of containers.
    pub async fn foreign_mounts(&self, device: &BlockDevice) -> Vec<Entry> {
        let device = device.clone();
        self.host.run(Work::Blocking, move || busy::foreign_mounts(&device)).await
    }

    /// Finds a mount whose device has died, as when the daemon and its keeper were killed together.
    fn dead_mount<'a>(&self, name: &Name, mounts: &'a [Entry]) -> Option<&'a Entry> {
        let (device, paths) = (self.endpoints.device(name), self.endpoints.device_paths(name));
        mounts.iter().find(|entry| {
            paths.contains(&entry.source)
                && !device.as_ref().is_some_and(|device| entry.is_on(device))
                && self.record(name).is_some_and(|record| record.dir == entry.dir)
        })
    }

    pub fn check_no_dead_mount(&self, name: &Name, mounts: &[Entry]) -> Result<()> {
        let Some(entry) = self.dead_mount(name, mounts) else { return Ok(()) };
        Err(Failure::worded(ErrorKind::Failed, |to| {
            let (dir, unmount) = (entry.dir.display(), to.on_disk("unmount", name));
            format!(
                "the device under {dir} has died, and what the kernel had not written to it is lost. Use {unmount}, and mount it again."
            )
        }))
    }

    pub fn check_unmounted(&self, name: &Name) -> Result<()> {
        self.check_no_dead_mount(name, &mount_table::read())?;
        let mount = self.endpoints.device(name).and_then(|device| mount_table::on(&device).pop());
        let Some(entry) = mount else { return Ok(()) };
        Err(Failure::worded(ErrorKind::Conflict, |to| {
            let (dir, unmount) = (entry.dir.display(), to.on_disk("unmount", name));
            format!("disk \"{name}\" is mounted on {dir}. Use {unmount}.")
        }))
    }

    /// Closes the disk's endpoint, unless the disk is mounted or otherwise in use.
    pub async fn close_endpoint(&self, name: &Name) -> Result<()> {
        self.check_unmounted(name)?;
        self.endpoints.close(name).await
    }

    /// Has the kernel write out what it still holds of the disk. Returns the disk's mounts in the
    /// daemon's namespace, or else those in others.
    pub async fn flush(&self, name: &Name) -> Result<Vec<Entry>> {
        self.check_no_dead_mount(name, &mount_table::read())?;
        let Some(device) = self.endpoints.device(name) else { return Ok(Vec::new()) };
        let own = mount_table::on(&device);
        let mounts = if own.is_empty() { self.foreign_mounts(&device).await } else { own };
        let job = if mounts.is_empty() {
            Job::FlushDevice(device.path)
        } else {
            Job::FlushFilesystem(mounts.clone())
        };
        job.run().await.map(|()| mounts)
    }

    /// Keeps the disk's filesystem clean until the result is thawed or dropped, if it is mounted here.
    pub async fn freeze(&self, disk: Option<Arc<Disk>>) -> Result<Freeze> {
        Ok(self.prepare_freeze(disk.as_slice()).await?.begin().await)
    }

    /// Flushes the disks. That keeps a freeze short, since it then has little left to write.
    pub async fn prepare_freeze(&self, disks: &[Arc<Disk>]) -> Result<Freezer> {
        let flush = async |disk: &Arc<Disk>| {
            disk.check_running()?;
            self.flush(disk.name()).await
        };
        let flushes: Vec<_> = disks.iter().filter(|it| !it.is_read_only()).map(flush).collect();
        Ok(Freezer::new(try_join_all(flushes).await?))
    }

    /// Commits the disk while its filesystem is frozen, and so clean. Returns `None`, and commits
    /// nothing, unless the disk is mounted here for writing.
    pub async fn commit_frozen(&self, disk: Option<Arc<Disk>>) -> Result<Option<Head>> {
        let freezer = self.prepare_freeze(disk.as_slice()).await?;
        let Some(disk) = disk.filter(|_| freezer.has_mounts()) else { return Ok(None) };
        let committed = disk.sync_at(|| freezer.hold()).await;
        freezer.until_thawed().await;
        Ok(Some(committed?))
    }

    /// As [`Self::check_unmounted`], and looks into the other mount namespaces too.
    pub async fn check_unmounted_anywhere(&self, name: &Name) -> Result<()> {
        self.check_unmounted(name)?;
        let Some(device) = self.endpoints.device(name) else { return Ok(()) };
        let Some(Entry { dir, .. }) = self.foreign_mounts(&device).await.pop() else {
            return Ok(());
        };
        let dir = dir.display();
        let message =
            format!("disk \"{name}\" is mounted on {dir} in a container. Unmount it first.");
        Err(Failure::new(ErrorKind::Conflict, message))
    }

    /// Has the kernel write out and forget what it holds of the disk's block device, if it has one.
    pub async fn drop_device_cache(&self, name: &Name) -> Result<()> {
        let Some(device) = self.endpoints.device(name) else { return Ok(()) };
        Job::DropDeviceCache(device.path).run().await
    }

    /// Lets the guest and the mounted filesystem use a disk that has grown. Returns what is left
    /// for the user to do. The caller holds the lock of the disk's name.
    pub async fn grow(&self, disk: &Arc<Disk>) -> Option<String> {
        let name = disk.name();
        match self.endpoints.announce_size(disk).await {
            NewSize::Visible => {}
            NewSize::Pending(note) => return Some(note),
            NewSize::NeedsReopen if self.close_endpoint(name).await.is_ok() => {
                self.endpoints.reopen(disk).await;
                return None;
            }
            NewSize::NeedsReopen => {
                return Some(format!(
                    "Before Linux 6.16, a ublk device keeps its size while it is in use. Unmount and mount disk \"{name}\", which grows its filesystem too, or detach and attach it."
                ));
            }
        }
        let device = self.endpoints.device(name)?;
        let mounts = mount_table::on(&device);
        let mounted = &mounts.first()?.filesystem;
        if mounted.parse::<Filesystem>().is_err() {
            return Some(format!("Grow the {mounted} filesystem with its own tool."));
        }
        // A freeze brings the size in the superblock up to date.
        let _ = Job::Freeze(mounts).run::<()>().await;
        match content::examine(disk).await {
            Ok(Content::Filesystem(found)) => content::grow(disk, &device, found).await,
            _ => Some(
                "The filesystem has not grown, because it cannot be read. See the disk's status."
                    .into(),
            ),
        }
    }

    /// Unmounts the disk everywhere in the daemon's namespace, and waits up to `patience` for a
    /// mount that is busy. The caller holds the lock of the disk's name.
    pub async fn unmount(&self, name: &Name, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        while let Some(entry) = self.mounts_of(name).pop() {
            match self.unmount_one(name, &entry).await {
                Ok(()) => {}
                // Someone else has unmounted it meanwhile.
                Err(_) if self.mounts_of(name).iter().all(|other| other.id != entry.id) => {}
                Err(error) if error.kind == ErrorKind::Conflict && Instant::now() < deadline => {
                    tokio::time::sleep(BUSY_POLL).await
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails with a conflict while any mount of the disk is busy. If an idle bind mount went while
    /// another mount stayed, later writes would land in the folder under it.
    async fn unmount_one(&self, name: &Name, entry: &Entry) -> Result<()> {
        let dirs: Vec<PathBuf> = self.mounts_of(name).into_iter().map(|it| it.dir).collect();
        let users_of = |dir: &Path| {
            let (dir, own) = (dir.to_owned(), dirs.clone());
            self.host.run(Work::Blocking, move || busy::of_mount(&dir, &own))
        };
        for dir in dirs.iter().filter(|_| dirs.len() > 1) {
            let users = users_of(dir).await;
            if !users.is_empty() {
                return Err(in_use(dir, &users));
            }
        }
        match Job::Unmount(entry.clone()).run().await {
            Err(error) if error.kind == ErrorKind::Conflict => {
                Err(in_use(&entry.dir, &users_of(&entry.dir).await))
            }
            outcome => outcome,
        }
    }
}

fn in_use(dir: &Path, users: &[String]) -> Failure {
    let (dir, users) = (dir.display(), busy::list(users));
    let message = format!("{dir} is in use by {users}. End that, and unmount it again.");
    Failure::new(ErrorKind::Conflict, message)
}
