//! The disks that are attached to this node, each with its folder and its background task.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::Name;
use parking_lot::{Mutex, MutexGuard};
use tokio::task::JoinSet;

use crate::backing::{AttachOptions, Catalog, PendingAttach, Snapshots};
use crate::files::Files;
use crate::services::Services;
use crate::state::{State, StateCopies, copies};
use crate::{Disk, Error, Result};

/// An error stands for a folder that could not be opened, and is left as it is.
type Disks = BTreeMap<Name, Result<Arc<Disk>>>;

/// Dropping it stops all background work, as a crash would.
pub struct Registry {
    services: Arc<Services>,
    catalog: Arc<Catalog>,
    dir: PathBuf,
    disks: Arc<Mutex<Disks>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Registry {
    /// Resumes the disks in `dir`. It needs no answer from the store for that.
    pub async fn open(
        services: Arc<Services>,
        catalog: Arc<Catalog>,
        dir: PathBuf,
    ) -> Result<Self> {
        let names = services.files.list(&dir).map_err(Error::file(&dir))?;
        let registry =
            Self { services, catalog, dir, disks: Arc::default(), tasks: Mutex::default() };
        let names = names.iter().filter_map(|name| name.parse::<Name>().ok());
        let resuming: Vec<_> =
            names.map(|name| (registry.open_folder(&name, None), name)).collect();
        // No disk may commit before all have opened, since it has to store their deferred pins first.
        let mut opened = Vec::new();
        for (resumed, name) in resuming {
            opened.push((resumed.await, name));
        }
        for (_, name) in opened.iter().filter(|(resumed, _)| resumed.is_err()) {
            registry.catalog.groups.set_unopened(name, true);
        }
        registry.catalog.groups.forget_partial_cuts().await;
        for (resumed, name) in opened {
            let _ = registry.insert_resumed(&name, resumed);
        }
        registry.spawn(look_after_snapshots(
            registry.services.clone(),
            registry.catalog.clone(),
            registry.disks.clone(),
        ));
        let (services, disks) = (registry.services.clone(), registry.disks.clone());
        let is_claimed_here = move |name: &Name| match disks.lock().get(name) {
            Some(Ok(disk)) => disk.writer().is_some() && !disk.is_detached(),
            unopened => unopened.is_some(),
        };
        let release = async move { services.journal.run(&services.holder, is_claimed_here).await };
        registry.tasks.lock().spawn(release);
        let services = registry.services.clone();
        registry.tasks.lock().spawn(async move { services.load_cache().await });
        Ok(registry)
    }

    /// The task ends with the registry.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.lock().spawn(task);
    }

    /// Returns a function that finds an attached disk, for a task that must not keep the registry.
    pub fn lookup(&self) -> impl Fn(&Name) -> Result<Option<Arc<Disk>>> + Send + Sync + use<> {
        let disks = self.disks.clone();
        move |name| disks.lock().get(name).cloned().transpose()
    }

    pub fn attached(&self) -> MutexGuard<'_, Disks> {
        let mut disks = self.disks.lock();
        disks.retain(|_, disk| !disk.as_ref().is_ok_and(|disk| disk.is_detached()));
        disks
    }

    pub fn get(&self, name: &Name) -> Result<Option<Arc<Disk>>> {
        self.attached().get(name).cloned().transpose()
    }

    pub fn check_has_history(&self, name: &Name) -> Result<()> {
        self.catalog.check_has_history(name)?;
        self.get(name).ok().flatten().map_or(Ok(()), |disk| disk.check_persistent())
    }

    /// Fails if the name is attached here, or is that of a disk on a device.
    pub fn check_free_on_node(&self, name: &Name) -> Result<()> {
        self.catalog.check_free_on_node(name)?;
        let exists = || mica_store::Error::Exists(mica_store::Subject::disk(name));
        self.get(name)?.map_or(Ok(()), |_| Err(exists().into()))
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.catalog.snapshots
    }

    pub fn folder_of(&self, name: &Name) -> PathBuf {
        self.dir.join(name.as_str())
    }

    /// Gives a disk its folder, and starts it. If that fails, its claim or pin is given up.
    pub async fn attach(
        &self,
        name: &Name,
        pending: PendingAttach,
        options: AttachOptions,
    ) -> Result<Arc<Disk>> {
        let PendingAttach { state, operation, pin, capture, last_owner } = pending;
        let claim = state.claim.clone();
        let state = State { attachment: options.attachment, ..state };
        let attached = match self.open_folder(name, Some(state)).await {
            Ok(disk) => {
                let disk = disk.expect("a new folder has a disk");
                if capture.is_none() {
                    disk.backing.after_attach(options.prefetch, last_owner);
                }
                self.insert(disk.clone());
                operation.into_iter().for_each(|operation| operation.hand_over());
                Ok(disk)
            }
            Err(error) => {
                // While the folder remains, a restart could resume the claim.
                let erased = self.erase_folder(name).await;
                if let Some(claim) = claim.filter(|_| erased.is_ok()) {
                    claim.withdraw(&self.services.store).await?;
                }
                Err(error)
            }
        };
        if let Some(pin) = pin {
            pin.release().await;
        }
        attached
    }

    /// Tries again to open a folder that could not be opened.
    pub async fn resume(&self, name: &Name) -> Result<()> {
        self.insert_resumed(name, self.open_folder(name, None).await)
    }

    pub async fn discard_unopened(&self, name: &Name) -> Result<()> {
        if self.get(name).is_err() {
            self.catalog.before_discarding_unopened(name).await?;
            self.erase_folder(name).await?;
            self.disks.lock().remove(name);
            self.catalog.groups.set_unopened(name, false);
            self.services.layers.pool.released.notify_one();
        }
        Ok(())
    }

    fn insert(&self, disk: Arc<Disk>) {
        self.catalog.groups.set_unopened(disk.name(), false);
        {
            let mut tasks = self.tasks.lock();
            while tasks.try_join_next().is_some() {}
            tasks.spawn(disk.clone().run());
        }
        self.disks.lock().insert(disk.name().clone(), Ok(disk));
    }

    fn insert_resumed(&self, name: &Name, resumed: Result<Option<Arc<Disk>>>) -> Result<()> {
        match &resumed {
            Ok(Some(disk)) => self.insert(disk.clone()),
            Ok(None) => _ = self.disks.lock().remove(name),
            Err(error) => {
                tracing::error!("disk \"{name}\" cannot be resumed: {error}");
                let cause = error.to_string().trim_end_matches('.').into();
                let kept = match error {
                    Error::Device { .. } | Error::Diverged { .. } => error.clone(),
                    _ => Error::Failed { name: name.clone(), cause },
                };
                self.disks.lock().insert(name.clone(), Err(kept));
            }
        }
        resumed.map(drop)
    }

    /// Starts to open a disk: with a `new` state in a new folder, or else from its folder. The
    /// result is `None` if that folder was left by an interrupted attach or detach.
    fn open_folder(
        &self,
        name: &Name,
        new: Option<State>,
    ) -> impl Future<Output = Result<Option<Arc<Disk>>>> + use<> {
        let (services, catalog) = (self.services.clone(), self.catalog.clone());
        let (name, dir) = (name.clone(), self.folder_of(name));
        self.services.blocking(move || {
            let found = load_state(&*services.files, &dir, new).map_err(Error::file(&dir))?;
            found
                .map(|(copies, state)| Disk::open(&services, &catalog, &name, copies, state))
                .transpose()
        })
    }

    async fn erase_folder(&self, name: &Name) -> Result<()> {
        let (files, dir) = (self.services.files.clone(), self.folder_of(name));
        self.services
            .blocking(move || copies::erase(&*files, &dir).map_err(Error::file(&dir)))
            .await
    }
}

/// This task keeps every disk and snapshot alive. Otherwise their segments and pins would look unused
/// while the engine is being dropped.
async fn look_after_snapshots(
    services: Arc<Services>,
    catalog: Arc<Catalog>,
    disks: Arc<Mutex<Disks>>,
) {
    let (pool, snapshots) = (&services.layers.pool, &catalog.snapshots);
    let delete_segments = async {
        loop {
            pool.released.notified().await;
            // Nobody knows which segments a folder needs that could not be opened.
            let is_unopened = |it: &Result<_>| matches!(it, Err(Error::Failed { .. }));
            if !snapshots.has_unreadable() && !disks.lock().values().any(is_unopened) {
                services.blocking(pool.take_unused()).await;
            }
        }
    };
    tokio::join!(biased; snapshots.run(), services.pins.run(), delete_segments);
}

fn load_state(
    files: &dyn Files,
    dir: &Path,
    new: Option<State>,
) -> io::Result<Option<(StateCopies, State)>> {
    if let Some(state) = new {
        files.create_dir(dir)?;
        return Ok(Some((StateCopies::open(files, dir)?, state)));
    }
    let copies = StateCopies::open(files, dir)?;
    match copies.read()? {
        Some(state) if !state.is_detached => Ok(Some((copies, state))),
        None if !copies::has_only_state(files, dir)? => Err(copies::damaged_state()),
        _ => copies::erase(files, dir).map(|()| None),
    }
}
