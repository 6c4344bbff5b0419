//! The disks that have a device of this node as their backing. The store knows nothing of them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::Name;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_store::{Head, Subject};
use parking_lot::Mutex;

use super::{Identity, refusal};
use crate::disk::ledger::{self, Ledger, State};
use crate::files::Files;
use crate::settings::{Edit, check_size};
use crate::{AttachOptions, Disk, Engine, Error, Result};

/// A folder for each, with the state that an attach starts from.
pub(crate) struct Catalog {
    dir: PathBuf,
    files: Arc<dyn Files>,
    entries: Mutex<BTreeMap<Name, State>>,
}

/// What counts when a device and the log with its unsaved writes may no longer belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Survivor {
    Device,
    Log,
}

impl Catalog {
    pub fn open(files: Arc<dyn Files>, dir: PathBuf) -> Result<Self> {
        let read = |name: String| {
            let state = Ledger::open(&*files, &dir.join(&name))
                .and_then(|ledger| ledger.read()?.ok_or_else(ledger::damaged_state))
                .inspect_err(|cause| tracing::error!("disk \"{name}\" cannot be read: {cause}"));
            Some((name.parse().ok()?, state.ok()?))
        };
        let names = files.list_if_present(&dir).map_err(Error::file(&dir))?;
        let entries = Mutex::new(names.into_iter().filter_map(read).collect());
        Ok(Self { dir, files, entries })
    }

    fn get(&self, name: &Name) -> Option<State> {
        self.entries.lock().get(name).cloned()
    }

    /// It waits for the SSD.
    fn put(&self, name: &Name, mut state: State) -> io::Result<()> {
        let dir = self.dir.join(name.as_str());
        [&self.dir, &dir].into_iter().try_for_each(|dir| self.files.create_dir(dir))?;
        Ledger::open(&*self.files, &dir)?.write(&mut state)?;
        dir.ancestors().take(3).try_for_each(|dir| self.files.sync_dir(dir))?;
        self.entries.lock().insert(name.clone(), state);
        Ok(())
    }

    /// Changes the settings and labels. It waits for the SSD.
    pub fn describe(&self, name: &Name, wanted: &Contents) -> io::Result<()> {
        let Some(mut state) = self.get(name) else { return Ok(()) };
        (state.wanted, state.head.contents) = (wanted.clone(), wanted.clone());
        self.put(name, state)
    }
}

impl Engine {
    /// Each with the path of its device.
    pub fn device_disks(&self) -> BTreeMap<Name, (Head, String)> {
        let describe = |(name, state): (&Name, &State)| {
            Some((name.clone(), (state.head.clone(), state.device.clone()?.path)))
        };
        self.node.devices.entries.lock().iter().filter_map(describe).collect()
    }

    pub fn is_on_device(&self, name: &Name) -> bool {
        self.node.devices.entries.lock().contains_key(name)
    }

    /// Whether the disk is on this device, or with `None` on none.
    pub fn has_backing(&self, name: &Name, device: Option<&Path>) -> bool {
        match (self.node.devices.get(name).and_then(|state| state.device), device) {
            (Some(own), Some(device)) => self.node.files.is_same_drive(own.path.as_ref(), device),
            (own, device) => own.is_none() && device.is_none(),
        }
    }

    /// Writes nothing to the device.
    pub async fn create_device_disk(
        &self,
        name: &Name,
        path: &Path,
        traits: &Edit,
    ) -> Result<Head> {
        let (subject, mut contents) = (Subject::disk(name), self.described(traits)?);
        if self.is_on_device(name)
            || self.disk(name)?.is_some()
            || self.store().listing(&subject).await?.live_state().is_some()
        {
            return Err(mica_store::Error::Exists(subject).into());
        }
        let (given, others) = (path.to_owned(), self.device_disks());
        self.on_ssd(name, move |node, name, _| {
            let refused = |cause| io::Error::other(refusal(name, &given.to_string_lossy(), cause));
            let path =
                node.files.lasting_path(&given).map_err(refused)?.into_os_string().into_string();
            let path =
                path.map_err(|_| refused(io::Error::other("its path is not valid Unicode")))?;
            if let Some((other, _)) = others
                .iter()
                .find(|(_, (_, taken))| node.files.is_same_drive(taken.as_ref(), path.as_ref()))
            {
                return Err(refused(io::Error::other(format!(
                    "it is the device of disk \"{other}\". Use that disk, or delete it"
                ))));
            }
            let drive = node.files.open_drive(path.as_ref()).map_err(refused)?;
            contents.root = Root::empty(check_size(drive.size_bytes()).map_err(io::Error::other)?);
            let sector_bytes = Some(drive.sector_bytes());
            let device = Some(Identity { path, sector_bytes, ..Identity::default() });
            let state = State { device, ..State::local(contents, String::new()) };
            node.devices.put(name, state.clone()).map(|()| state.head)
        })
        .await
    }

    /// `None` if the disk is not on a device.
    pub(crate) async fn attach_device(
        &self,
        name: &Name,
        options: &AttachOptions,
    ) -> Result<Option<Arc<Disk>>> {
        let Some(mut state) = self.node.devices.get(name) else { return Ok(None) };
        if options.expect.is_some() {
            return Err(Error::OnDevice(name.clone()));
        }
        state.device.iter_mut().for_each(|device| device.read_only = options.read_only);
        // No segment of an earlier attachment can pass for one of this.
        let log_epoch = self.store().host().random();
        self.begin(name, State { attachment: options.attachment.clone(), log_epoch, ..state }, 0)
            .await
            .map(Some)
    }

    /// Tries again to open a disk whose device was missing, busy or changed at the last start.
    pub async fn resume_device_disk(&self, name: &Name, survivor: Option<Survivor>) -> Result<()> {
        if !matches!(self.disk(name), Err(Error::Device { .. } | Error::Diverged { .. })) {
            return Ok(());
        }
        let mut outcome = self.resume_again(name).await;
        if let (Err(Error::Diverged { .. }), Some(survivor)) = (&outcome, survivor) {
            if survivor == Survivor::Device {
                return self.discard_unopened(name).await;
            }
            self.on_ssd(name, |node, _, dir| {
                let ledger = Ledger::open(&*node.files, &dir)?;
                let Some(mut state) = ledger.read()? else { return Ok(()) };
                state.device.iter_mut().for_each(|device| device.fingerprints.clear());
                ledger.write(&mut state)
            })
            .await?;
            outcome = self.resume_again(name).await;
        }
        outcome
    }

    pub(crate) async fn edit_device_disk(&self, name: &Name, edit: Edit) -> Result<()> {
        let Some(mut state) = self.node.devices.get(name).filter(|_| matches!(edit, Edit::Set(_)))
        else {
            return Err(Error::OnDevice(name.clone()));
        };
        edit.apply(&mut state.wanted)?;
        self.on_ssd(name, move |node, name, _| node.devices.describe(name, &state.wanted)).await
    }

    /// Leaves the device as it is.
    pub(crate) async fn delete_device_disk(&self, name: &Name) -> Result<()> {
        self.node
            .devices
            .get(name)
            .map_or(Ok(()), |state| crate::catalog::check_unprotected(name, &state.wanted))?;
        self.on_ssd(name, |node, name, _| {
            ledger::erase(&*node.files, &node.devices.dir.join(name.as_str()))?;
            node.devices.entries.lock().remove(name);
            Ok(())
        })
        .await
    }
}
