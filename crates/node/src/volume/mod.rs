//! Disks as volumes of Docker and Podman.
//!
//! A volume is a disk with the label `volume`. It is mounted while a container of this node uses
//! it, and let go of after the last, so that a container on any other node can have it next.

mod folder;
mod known;
mod options;
pub(crate) mod plugin;
mod release;
mod users;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub(crate) use folder::folder_in;
pub(crate) use known::KnownVolumes;
use mica_engine::settings::Edit;
use mica_format::{Name, Space};
use mica_store::Subject;
use release::release;
pub(crate) use release::{check_no_container, keep_releasing};
use tokio_util::sync::CancellationToken;
use users::Users;

use crate::api::types::{Filter, Info, Mount};
use crate::caller::{Caller, parse_owner};
use crate::helper::Job;
use crate::mount::record::Record;
use crate::node::{Node, Turn};
use crate::{Error, ErrorKind, Result};

const LABEL: &str = "volume";
const FS_LABEL: &str = "volume.fs";
const OWNER_LABEL: &str = "volume.owner";
/// The node that had the volume may still be uploading.
const HELD_PATIENCE: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

fn this_boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn no_volume(name: &Name) -> Error {
    ErrorKind::NotFound.error(format!(
        "there is no volume \"{name}\". Create one, which takes the disk of that name if there is one."
    ))
}

/// An engine that has stopped waiting for a request takes it for failed, so it must have no effect.
fn check_awaited(hung_up: &CancellationToken) -> Result<()> {
    if hung_up.is_cancelled() {
        return Err(ErrorKind::Unavailable.error("the engine has stopped waiting."));
    }
    Ok(())
}

impl Node {
    pub(crate) fn volume_top(&self, name: &Name) -> PathBuf {
        let root = self.root.path();
        root.canonicalize().unwrap_or(root.into()).join("volumes").join(name.as_str())
    }

    fn has_volume_mount(&self, name: &Name) -> bool {
        Record::load(&self.root, name).is_some_and(|record| record.dir == self.volume_top(name))
    }

    /// Nobody, after a reboot or a `disk unmount`.
    fn users_of_volume(&self, name: &Name) -> Users {
        let stored = self.root.volume_users().load::<Users>(name).unwrap_or_default();
        stored.still_valid(this_boot(), self.has_volume_mount(name))
    }

    fn volume_folder(&self, name: &Name) -> Option<PathBuf> {
        self.users_of_volume(name).folder().map(PathBuf::from)
    }

    /// A disk without the label counts only on a node that was told to create it.
    fn is_volume(&self, name: &Name, disk: &Info) -> bool {
        disk.labels.contains_key(LABEL) || self.root.volume_users().path_of(name).exists()
    }

    /// `None` only if the store says that there is no such disk. A store or a bucket that is itself
    /// missing is an error. It needs no store while the disk is here.
    async fn find_disk(&self, name: &Name) -> Result<Option<Info>> {
        if let Some(disk) = self.show_attached(name).await {
            return Ok(Some(disk));
        }
        let (engine, subject) = (self.engine().await, Subject::disk(name));
        if engine.is_on_device(name) {
            drop(engine);
            return self.show(&subject).await.map(Some);
        }
        match engine.store().summary(&subject).await {
            Err(mica_store::Error::NotFound(_)) => Ok(None),
            summary => Ok(Some(self.info(&engine, summary?))),
        }
    }

    async fn find_volume(&self, name: &Name) -> Result<Option<Info>> {
        let volume = self.find_disk(name).await?.filter(|disk| self.is_volume(name, disk));
        match &volume {
            Some(disk) => KnownVolumes(&self.root).remember(name, disk),
            None => KnownVolumes(&self.root).forget(name),
        }
        Ok(volume)
    }

    /// An ephemeral disk can be no volume, since letting go of it would delete it.
    async fn check_not_ephemeral(&self, name: &Name) -> Result<()> {
        let disk = self.engine().await.disk(name).ok().flatten();
        Ok(disk.map_or(Ok(()), |disk| disk.check_lasting())?)
    }

    async fn volumes(&self) -> Result<Vec<Info>> {
        let mut disks = self.list(Space::Disk, &Filter::default()).await?;
        disks.retain(|disk| {
            let name = disk.name.parse().ok().filter(|name| self.is_volume(name, disk));
            name.inspect(|name| KnownVolumes(&self.root).remember(name, disk)).is_some()
        });
        Ok(disks)
    }

    /// A disk of that name is taken as it is.
    async fn create_volume(&self, name: &Name, options: BTreeMap<String, String>) -> Result<()> {
        let (_turn, (request, grown)) =
            (self.take_turn(Turn::Volume(name.clone())).await, options::parse(options)?);
        if self.find_disk(name).await?.is_some() {
            self.check_not_ephemeral(name).await?;
            return self.root.volume_users().save(name, &self.users_of_volume(name));
        }
        let disk = self.create_disk(name, &request).await?;
        if let Some(size_bytes) = grown
            && let Err(error) = self.edit(name, Edit::Resize(size_bytes)).await
        {
            let _ = self.delete(&Subject::disk(name)).await;
            return Err(error);
        }
        KnownVolumes(&self.root).remember(name, &disk);
        Ok(())
    }

    /// A disk that was not made as a volume is only forgotten.
    async fn remove_volume(&self, name: &Name, hung_up: &CancellationToken) -> Result<()> {
        let _turn = self.take_turn(Turn::Volume(name.clone())).await;
        check_awaited(hung_up)?;
        release(self, name).await?;
        let volume = self.find_volume(name).await?;
        check_awaited(hung_up)?;
        if volume.is_some_and(|disk| disk.labels.contains_key(LABEL)) {
            self.delete(&Subject::disk(name)).await?;
        }
        self.root.volume_users().remove(name);
        KnownVolumes(&self.root).forget(name);
        Ok(())
    }

    /// No unmount follows a mount that fails or that its engine has given up on. Such a mount adds no
    /// user, and [`keep_releasing`] undoes it.
    async fn mount_volume(
        &self,
        name: &Name,
        id: String,
        hung_up: &CancellationToken,
    ) -> Result<PathBuf> {
        let _turn = self.take_turn(Turn::Volume(name.clone())).await;
        let Info { labels, used_bytes, attachment, .. } =
            self.find_volume(name).await?.ok_or_else(|| no_volume(name))?;
        check_awaited(hung_up)?;
        self.check_not_ephemeral(name).await?;
        let owner = labels.get(OWNER_LABEL).map(|text| parse_owner(text)).transpose()?;
        let fs =
            labels.get(FS_LABEL).filter(|_| used_bytes == 0).and_then(|text| text.parse().ok());
        let request = Mount { dir: self.volume_top(name), fs, owner: None, no_persist: true };
        // This is saved first, so that a mount which is cut short is found, without earlier users.
        let mut users = self.users_of_volume(name);
        users.is_attaching |= attachment.is_none();
        self.root.volume_users().save(name, &users)?;
        self.volume_owed.notify_one();

        let deadline = Instant::now() + HELD_PATIENCE;
        let mounted = loop {
            match self.mount(name, request.clone(), Caller::Administrator).await {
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
            None => Job::VolumeFolder(mounted.dir, owner).run::<PathBuf>().await?,
        };
        check_awaited(hung_up)?;
        users.is_attaching = false;
        users.mount(id, folder.clone());
        self.root.volume_users().save(name, &users).map(|()| folder)
    }

    /// After the last user, it returns when the store has everything, or has failed to take it. An
    /// error would make Podman count the volume as mounted for good.
    async fn unmount_volume(&self, name: &Name, id: &str) -> Result<()> {
        let (_turn, mut users) =
            (self.take_turn(Turn::Volume(name.clone())).await, self.users_of_volume(name));
        if users.unmount(id) {
            self.root.volume_users().save(name, &users)?;
        }
        if users.is_empty()
            && let Err(error) = release(self, name).await
        {
            tracing::warn!("volume \"{name}\" stays on this node for now: {error}");
        }
        self.volume_owed.notify_one();
        Ok(())
    }
}
