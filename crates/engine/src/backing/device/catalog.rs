//! The disks that have a device of this node as their backing. The store knows nothing of them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::Name;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_store::Head;
use parking_lot::Mutex;

use super::fault::Fault;
use crate::backing::types::{AttachOptions, PendingAttach};
use crate::services::Services;
use crate::settings::{Edit, check_size, check_unprotected};
use crate::state::{DeviceState, State, StateCopies, copies};
use crate::{Error, Result};

/// Each disk has a folder in `dir`, with the state that an attach starts from.
pub struct DeviceCatalog {
    services: Arc<Services>,
    dir: PathBuf,
    entries: Mutex<BTreeMap<Name, State>>,
}

/// A disk on a device has the device's size.
pub fn check_edit(name: &Name, edit: &Edit) -> Result<()> {
    if matches!(edit, Edit::Resize(_)) {
        return Err(Error::OnDevice(name.clone()));
    }
    let mut edited = Contents::default();
    edit.apply(&mut edited)?;
    if mica_format::mirror::is_mirrored(&edited) {
        return Err(Error::Invalid(format!(
            "disk \"{name}\" is on a local device, which no other node could take over. Leave out the `mirror` setting."
        )));
    }
    if crate::settings::quota_of(&edited).is_some_and(|bytes| bytes > 0) {
        return Err(Error::Invalid(format!(
            "disk \"{name}\" is on a local device, and so can hold no more than that. Leave out the `quota` setting."
        )));
    }
    Ok(())
}

impl DeviceCatalog {
    pub fn open(services: Arc<Services>, dir: PathBuf) -> Result<Self> {
        let read = |name: String| {
            let state = StateCopies::open(&*services.files, &dir.join(&name))
                .and_then(|copies| copies.read()?.ok_or_else(copies::damaged_state))
                .inspect_err(|cause| tracing::error!("disk \"{name}\" cannot be read: {cause}"));
            Some((name.parse().ok()?, state.ok()?))
        };
        let names = services.files.list_if_present(&dir).map_err(Error::file(&dir))?;
        let entries = Mutex::new(names.into_iter().filter_map(read).collect());
        Ok(Self { services, dir, entries })
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.entries.lock().contains_key(name)
    }

    pub fn get(&self, name: &Name) -> Option<State> {
        self.entries.lock().get(name).cloned()
    }

    /// Each disk comes with the path of its device.
    pub fn list(&self) -> BTreeMap<Name, (Head, String)> {
        let describe = |(name, state): (&Name, &State)| {
            Some((name.clone(), (state.head.clone(), state.device.clone()?.path)))
        };
        self.entries.lock().iter().filter_map(describe).collect()
    }

    /// Whether the disk is on `device`. With `None`, whether it is on no device.
    pub fn has_device(&self, name: &Name, device: Option<&Path>) -> bool {
        match (self.get(name).and_then(|state| state.device), device) {
            (Some(own), Some(device)) => {
                self.services.files.is_same_drive(own.path.as_ref(), device)
            }
            (own, device) => own.is_none() && device.is_none(),
        }
    }

    /// It waits for the SSD.
    fn put(&self, name: &Name, mut state: State) -> Result<()> {
        let (files, dir) = (&*self.services.files, self.dir.join(name.as_str()));
        let mut write = || {
            [&self.dir, &dir].into_iter().try_for_each(|dir| files.create_dir(dir))?;
            StateCopies::open(files, &dir)?.write(&mut state)?;
            dir.ancestors().take(3).try_for_each(|dir| files.sync_dir(dir))
        };
        write().map_err(Error::file(&dir))?;
        self.entries.lock().insert(name.clone(), state);
        Ok(())
    }

    /// Changes the settings and labels. It waits for the SSD.
    pub fn set_description(&self, name: &Name, description: &Contents) -> Result<()> {
        let Some(mut state) = self.get(name) else { return Ok(()) };
        (state.description, state.head.contents) = (description.clone(), description.clone());
        self.put(name, state)
    }

    /// It waits for the SSD and for the device, and writes nothing to the device.
    pub fn create(&self, name: &Name, given: &Path, mut contents: Contents) -> Result<Head> {
        let files = &self.services.files;
        let refused = |fault: Fault| fault.of(name, &given.to_string_lossy());
        let path = files.lasting_path(given).map_err(|cause| refused(cause.into()))?;
        let path =
            path.into_os_string().into_string().map_err(|_| refused(Fault::PathNotUnicode))?;
        for (other, (_, taken)) in self.list() {
            if files.is_same_drive(taken.as_ref(), path.as_ref()) {
                return Err(refused(Fault::Taken(other)));
            }
        }
        let drive = files.open_drive(path.as_ref()).map_err(|cause| refused(cause.into()))?;
        contents.root = Root::empty(check_size(drive.size_bytes())?);
        let sector_bytes = Some(drive.sector_bytes());
        let device = Some(DeviceState { path, sector_bytes, ..DeviceState::default() });
        let state = State { device, ..State::without_record(contents) };
        self.put(name, state.clone()).map(|()| state.head)
    }

    pub fn begin_attach(
        &self,
        name: &Name,
        mut state: State,
        options: &AttachOptions,
    ) -> Result<PendingAttach> {
        if options.expect.is_some() {
            return Err(Error::OnDevice(name.clone()));
        }
        state.device.iter_mut().for_each(|device| device.read_only = options.read_only);
        // With a new epoch, no segment of an earlier attachment can pass for one of this.
        Ok(State { log_epoch: self.services.store.host().random(), ..state }.into())
    }

    /// Makes the disk whose folder is `dir` accept its device and its log as they are.
    pub fn accept_changes(&self, dir: &Path) -> io::Result<()> {
        let copies = StateCopies::open(&*self.services.files, dir)?;
        let Some(mut state) = copies.read()? else { return Ok(()) };
        state.device.iter_mut().for_each(|device| device.fingerprints.clear());
        copies.write(&mut state)
    }

    pub async fn edit(self: &Arc<Self>, name: &Name, mut state: State, edit: Edit) -> Result<()> {
        check_edit(name, &edit)?;
        edit.apply(&mut state.description)?;
        let (this, name) = (self.clone(), name.clone());
        self.services.blocking(move || this.set_description(&name, &state.description)).await
    }

    /// Leaves the device as it is.
    pub async fn delete(&self, name: &Name, state: &State) -> Result<()> {
        check_unprotected(name, &state.description)?;
        let (files, dir) = (self.services.files.clone(), self.dir.join(name.as_str()));
        let erase = move || copies::erase(&*files, &dir).map_err(Error::file(&dir));
        self.services.blocking(erase).await?;
        self.entries.lock().remove(name);
        Ok(())
    }
}
