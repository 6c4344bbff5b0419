//! Disks as volumes of Docker and Podman. `server/volume_plugin.rs` speaks their protocol.
//!
//! A volume is a disk with the label `volume`. It is mounted while a container of this node uses
//! it, and released after the last one, so that a container on any other node can have it next.

mod known;
mod mounted;
mod options;
mod users;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use known::KnownVolumes;
use mica_api::ErrorKind;
use mica_api::types::{Filter, Info, Mount};
use mica_engine::settings::Edit;
use mica_format::{Name, Space};
use mica_linux::accounts::{Caller, Owner};
use mica_store::Subject;
pub use mounted::MountedVolumes;
use options::{FAILOVER_LABEL, FS_LABEL, LABEL, NewVolume, OPTIONS_LABEL, OWNER_LABEL};
use tokio_util::sync::CancellationToken;

use crate::catalog::Catalog;
use crate::failure::{Audience, Failure, Result};
use crate::helper::Job;
use crate::mounts::Mounts;
use crate::reports::Reports;
use crate::root::Root;
use crate::storage::Storage;

/// Docker and Podman show the plugin's messages to a person at a shell.
pub const AUDIENCE: Audience = Audience::CommandLine;
/// A mount waits this long for the node that had the volume, which may still be uploading.
const HELD_PATIENCE: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Volumes {
    pub root: Root,
    pub storage: Arc<Storage>,
    pub catalog: Arc<Catalog>,
    pub mounts: Arc<Mounts>,
    pub reports: Arc<Reports>,
    pub known: KnownVolumes,
    pub mounted: MountedVolumes,
}

pub fn no_volume(name: &Name) -> Failure {
    Failure::new(
        ErrorKind::NotFound,
        format!(
            "there is no volume \"{name}\". Create one, which takes the disk of that name if there is one."
        ),
    )
}

/// A caller that has stopped waiting counts its request as failed, so the request must have no effect.
fn check_awaited(hung_up: &CancellationToken) -> Result<()> {
    if hung_up.is_cancelled() {
        return Err(Failure::new(ErrorKind::Unavailable, "the caller has stopped waiting."));
    }
    Ok(())
}

impl Volumes {
    /// Returns the folder that the volume's containers have, if there are any.
    pub fn folder(&self, name: &Name) -> Option<PathBuf> {
        self.mounted.users(name).folder().map(PathBuf::from)
    }

    /// A disk without the label is a volume only on a node that was asked to create it as one.
    fn is_volume(&self, name: &Name, disk: &Info) -> bool {
        disk.labels.contains_key(LABEL) || self.root.volume_users().has(name)
    }

    pub async fn find(&self, name: &Name) -> Result<Option<Info>> {
        let disk = self.reports.find_disk(name, AUDIENCE).await?;
        let volume = disk.filter(|disk| self.is_volume(name, disk));
        match &volume {
            Some(disk) => self.known.remember(name, disk),
            None => self.known.forget(name),
        }
        Ok(volume)
    }

    pub async fn list(&self) -> Result<Vec<Info>> {
        let mut disks = self.reports.list(Space::Disk, &Filter::default(), AUDIENCE).await?;
        disks.retain(|disk| {
            let name = disk.name.parse().ok().filter(|name| self.is_volume(name, disk));
            name.inspect(|name| self.known.remember(name, disk)).is_some()
        });
        Ok(disks)
    }

    /// An ephemeral disk cannot be a volume, since releasing it would delete it.
    async fn check_not_ephemeral(&self, name: &Name) -> Result<()> {
        let disk = self.storage.engine().await.disk(name).ok().flatten();
        Ok(disk.map_or(Ok(()), |disk| disk.check_persistent())?)
    }

    /// If a disk of that name exists, it becomes the volume as it is.
    pub async fn create(&self, name: &Name, options: BTreeMap<String, String>) -> Result<()> {
        let _lock = self.mounted.lock(name).await;
        let NewVolume { disk, grow_to } = options::parse(options)?;
        if self.reports.find_disk(name, AUDIENCE).await?.is_some() {
            self.check_not_ephemeral(name).await?;
            return self.mounted.save_users(name, &self.mounted.users(name));
        }
        let created = self.catalog.create_disk(name, &disk).await?.fork;
        created.note.iter().for_each(|note| tracing::warn!("volume \"{name}\": {note}"));
        if let Some(size_bytes) = grow_to
            && let Err(error) = self.catalog.edit(name, Edit::Resize(size_bytes)).await
        {
            let _ = self.catalog.delete(&Subject::disk(name)).await;
            return Err(error);
        }
        self.known.remember(name, &self.reports.show_changed(created, AUDIENCE).await);
        Ok(())
    }

    /// Deletes the volume's disk. A disk that was not created as a volume is only forgotten.
    pub async fn remove(&self, name: &Name, hung_up: &CancellationToken) -> Result<()> {
        let lock = self.mounted.lock(name).await;
        check_awaited(hung_up)?;
        self.mounted.release(name, &lock).await?;
        let volume = self.find(name).await?;
        check_awaited(hung_up)?;
        if volume.is_some_and(|disk| disk.labels.contains_key(LABEL)) {
            self.catalog.delete(&Subject::disk(name)).await?;
        }
        self.root.volume_users().remove(name);
        self.known.forget(name);
        Ok(())
    }

    /// No unmount follows a mount that fails or that its caller has given up on. Such a mount adds
    /// no user, and [`MountedVolumes::keep_releasing`] undoes it.
    pub async fn mount(
        &self,
        name: &Name,
        id: String,
        hung_up: &CancellationToken,
    ) -> Result<PathBuf> {
        let _lock = self.mounted.lock(name).await;
        let Info { labels, used_bytes, attachment, .. } =
            self.find(name).await?.ok_or_else(|| no_volume(name))?;
        check_awaited(hung_up)?;
        self.check_not_ephemeral(name).await?;
        let owner = labels.get(OWNER_LABEL).map(|text| Owner::parse(text)).transpose()?;
        let fs =
            labels.get(FS_LABEL).filter(|_| used_bytes == 0).and_then(|text| text.parse().ok());
        let (dir, failover) =
            (self.root.volume_dir(name), labels.get(FAILOVER_LABEL).is_some_and(|it| it == "true"));
        // A label that has changed since the first container's mount applies to the next mount.
        let is_mounted = attachment.as_ref().is_some_and(|it| it.mountpoint.is_some());
        let list = labels.get(OPTIONS_LABEL).filter(|_| !is_mounted);
        let options = options::mount_options(list.map_or("", String::as_str))?.to_vec();
        let request = Mount { dir, fs, options, no_persist: true, failover, ..Mount::default() };
        // The users are saved first, so that a mount which is cut short is found and undone, and so
        // that stale users do not become valid again with the new mount.
        let mut users = self.mounted.users(name);
        users.is_attaching |= attachment.is_none();
        self.mounted.save_users(name, &users)?;
        self.mounted.may_be_unused.notify_one();

        let deadline = Instant::now() + HELD_PATIENCE;
        let mounted = loop {
            match self.mounts.mount(name, request.clone(), Caller::Administrator).await {
                Err(error) if error.kind == ErrorKind::Held && Instant::now() < deadline => {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    check_awaited(hung_up)?;
                }
                mounted => break mounted?,
            }
        };
        mounted.notes.iter().for_each(|note| tracing::warn!("volume \"{name}\": {note}"));
        let folder = match users.folder() {
            Some(shared) => shared.into(),
            None => Job::VolumeFolder { top: mounted.dir, owner }.run::<PathBuf>().await?,
        };
        check_awaited(hung_up)?;
        users.is_attaching = false;
        users.mount(id, folder.clone());
        self.mounted.save_users(name, &users).map(|()| folder)
    }

    /// After the last user, it returns when the store has everything. A failed upload is only
    /// logged, because an error would make Podman count the volume as mounted for good.
    pub async fn unmount(&self, name: &Name, id: &str) -> Result<()> {
        let lock = self.mounted.lock(name).await;
        let mut users = self.mounted.users(name);
        if users.unmount(id) {
            self.mounted.save_users(name, &users)?;
        }
        if users.is_empty()
            && let Err(error) = self.mounted.release(name, &lock).await
        {
            tracing::warn!("volume \"{name}\" stays on this node for now: {error}");
        }
        self.mounted.may_be_unused.notify_one();
        Ok(())
    }
}
