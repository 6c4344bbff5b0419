//! Operations on a disk that is not attached, each passed on to the backing that has its name.
//!
//! A disk on a device hides any disk of the same name in the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::Name;
use mica_store::{Head, Subject};

use super::device::DeviceCatalog;
use super::store::{
    AttachedGroups, Begun, MoveError, Snapshots, StoreCatalog, TakeoverError, TakeoverMode,
    begin_incoming, begin_takeover,
};
use super::types::{AttachOptions, PendingAttach};
use crate::replicas::Replicas;
use crate::services::Services;
use crate::settings::Edit;
use crate::state::DiscardedMember;
use crate::{Error, Result};

pub struct Catalog {
    pub store: StoreCatalog,
    pub devices: Arc<DeviceCatalog>,
    pub replicas: Arc<Replicas>,
    pub snapshots: Snapshots,
    pub groups: Arc<AttachedGroups>,
}

impl Catalog {
    pub fn open(
        services: &Arc<Services>,
        devices_dir: PathBuf,
        replicas: Arc<Replicas>,
    ) -> Result<Self> {
        let snapshots = Snapshots::open(services.clone(), &devices_dir.with_file_name(""))?;
        let devices = Arc::new(DeviceCatalog::open(services.clone(), devices_dir)?);
        let (store, groups) = (StoreCatalog(services.clone()), Arc::default());
        Ok(Self { store, devices, replicas, snapshots, groups })
    }

    /// Fails for a disk that can have no snapshots, forks or history.
    pub fn check_has_history(&self, name: &Name) -> Result<()> {
        if self.devices.contains(name) { Err(Error::OnDevice(name.clone())) } else { Ok(()) }
    }

    /// Fails if the name is taken in a way that the store cannot know of.
    pub fn check_free_on_node(&self, name: &Name) -> Result<()> {
        self.check_has_history(name)
            .map_err(|_| mica_store::Error::Exists(Subject::disk(name)).into())
    }

    pub async fn begin_attach(
        &self,
        name: &Name,
        options: &AttachOptions,
    ) -> Result<PendingAttach> {
        match self.devices.get(name) {
            Some(state) => self.devices.begin_attach(name, state, options),
            None => self.store.begin_attach(name, options).await,
        }
    }

    /// As [`Self::begin_attach`], whoever holds the disk. A mirror's log goes into the folder `dir`.
    pub async fn begin_takeover(
        &self,
        name: &Name,
        options: &AttachOptions,
        mode: TakeoverMode,
        dir: &Path,
    ) -> Result<Begun<PendingAttach>, TakeoverError> {
        if options.read_only || self.devices.contains(name) {
            return Ok(Begun::Alone(self.begin_attach(name, options).await?));
        }
        Box::pin(begin_takeover(&self.store, &self.replicas, name, options, mode, dir)).await
    }

    /// As [`Self::begin_attach`]. If another node holds the disk, it begins to move here.
    pub async fn begin_incoming(
        &self,
        name: &Name,
        options: &AttachOptions,
    ) -> Result<PendingAttach, MoveError> {
        if self.devices.contains(name) {
            return Ok(self.begin_attach(name, options).await?);
        }
        Box::pin(begin_incoming(&self.store, name, options)).await
    }

    /// Comes before the folder of a disk that could not be opened is deleted.
    pub async fn before_discarding_unopened(&self, name: &Name) -> Result<()> {
        let discarded = DiscardedMember { name: name.clone(), is_released: false };
        Box::pin(super::store::stop_others(&self.groups, discarded)).await.map(drop)
    }

    /// Fails for settings that a disk on a device cannot have.
    pub fn check_for_device(&self, name: &Name, settings: &Edit) -> Result<()> {
        super::device::check_edit(name, settings)
    }

    pub async fn newest_commit(&self, name: &Name) -> Result<Head> {
        match self.devices.get(name) {
            Some(state) => Ok(state.head),
            None => self.store.newest_commit(name).await,
        }
    }

    pub async fn edit(&self, name: &Name, edit: Edit) -> Result<()> {
        match self.devices.get(name) {
            Some(state) => self.devices.edit(name, state, edit).await,
            None => self.store.edit(name, edit).await,
        }
    }

    pub async fn delete(&self, name: &Name) -> Result<()> {
        match self.devices.get(name) {
            Some(state) => self.devices.delete(name, &state).await,
            None => self.store.delete(&Subject::disk(name)).await,
        }
    }
}
