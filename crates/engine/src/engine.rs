//! A node's attached disks, and what they share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_format::Name;
use mica_format::record::Holder;
use mica_store::host::Work;
use mica_store::{Store, Subject};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::base::Base;
use crate::budget::Budget;
use crate::disk::ledger::{self, Ledger, damaged_state};
use crate::files::Files;
use crate::journal::{Journal, Target};
use crate::pins::Pins;
use crate::profile::Profiles;
use crate::{Cache, Condition, Disk, DiskStatus, Error, Event, Result};

pub struct EngineOptions {
    pub store: Store,
    pub files: Arc<dyn Files>,
    pub cache: Arc<Cache>,
    /// Holds a folder for each attached disk. Beside it, `devices` names the disks on devices, and
    /// `operations` what running operations hold in the store.
    pub dir: PathBuf,
    pub holder: Holder,
    pub log_limit_bytes: u64,
    pub checkpoint_interval: Duration,
}

/// The caller runs one operation at a time on each name. Dropping the engine stops all its work,
/// as a crash would.
pub struct Engine {
    pub(crate) node: Arc<Shared>,
    dir: PathBuf,
    disks: Arc<Mutex<Disks>>,
    tasks: Mutex<JoinSet<()>>,
    pub(crate) collecting: tokio::sync::Mutex<()>,
    opened: Instant,
}

/// An error stands for a folder that could not be opened, and is left as it is.
type Disks = BTreeMap<Name, Result<Arc<Disk>>>;

pub(crate) struct Shared {
    pub store: Store,
    pub files: Arc<dyn Files>,
    pub cache: Arc<Cache>,
    pub base: Arc<Base>,
    pub budget: Arc<Budget>,
    /// Apart, since these logs never drain, and must not starve those that do.
    pub ephemeral_budget: Arc<Budget>,
    pub pins: Pins,
    pub devices: crate::device::Catalog,
    pub journal: Arc<Journal>,
    pub profiles: Profiles,
    pub holder: Holder,
    pub checkpoint_interval: Duration,
    pub events: broadcast::Sender<(Name, Event)>,
    made_room: Mutex<Option<Instant>>,
}

impl Shared {
    /// Shrinks the cache for the sake of a full filesystem, but not for every write that waits.
    pub async fn make_room(&self) {
        let is_due = |last: &mut Option<Instant>| {
            last.is_none_or(|last| last.elapsed() > Duration::from_millis(150)) && {
                *last = Some(Instant::now());
                true
            }
        };
        if is_due(&mut self.made_room.lock()) {
            let cache = self.cache.clone();
            self.store.host().run(Work::Blocking, move || cache.make_room()).await;
        }
    }
}

impl Engine {
    /// Resumes the disks that were attached. It needs no answer from the store for that.
    pub async fn open(options: EngineOptions) -> Result<Self> {
        let EngineOptions {
            store,
            files,
            cache,
            dir,
            holder,
            log_limit_bytes,
            checkpoint_interval,
        } = options;
        let names =
            files.create_dir(&dir).and_then(|()| files.list(&dir)).map_err(Error::file(&dir))?;
        let (base, budget) =
            (Arc::new(Base::new(&store, cache.clone())), Arc::new(Budget::new(log_limit_bytes)));
        let journal_dir = dir.with_file_name("operations");
        let node = Arc::new(Shared {
            ephemeral_budget: Arc::new(budget.sibling()),
            devices: crate::device::Catalog::open(files.clone(), dir.with_file_name("devices"))?,
            journal: Journal::open(files.clone(), journal_dir.clone(), store.clone())
                .map_err(Error::file(&journal_dir))?,
            pins: Pins::new(&store, &holder),
            profiles: Profiles::new(&store, base.clone(), cache.clone()),
            store,
            files,
            cache,
            base,
            budget,
            holder,
            checkpoint_interval,
            events: broadcast::Sender::new(crate::events::BACKLOG),
            made_room: Mutex::default(),
        });
        let engine = Self {
            node,
            dir,
            disks: Arc::default(),
            tasks: Mutex::default(),
            collecting: Default::default(),
            opened: Instant::now(),
        };

        let names = names.iter().filter_map(|name| name.parse::<Name>().ok());
        let resuming: Vec<_> = names.map(|name| (engine.on_ssd(&name, resume), name)).collect();
        for (resumed, name) in resuming {
            let _ = engine.take_up(&name, resumed.await);
        }
        let (node, disks) = (engine.node.clone(), engine.disks.clone());
        let is_claimed_here = move |name: &Name| match disks.lock().get(name) {
            Some(Ok(disk)) => disk.writer().is_some() && !disk.is_detached(),
            unopened => unopened.is_some(),
        };
        let release =
            async move { node.journal.keep_releasing(&node.holder, is_claimed_here).await };
        engine.tasks.lock().spawn(release);
        Ok(engine)
    }

    /// The names that interrupted operations of this node may still hold in the store, with `None`
    /// for a run of GC. The engine releases them as soon as the store answers.
    pub fn interrupted_operations(&self) -> Vec<Option<Subject>> {
        let subject = |target: &Target| match target {
            Target::Name(subject) => Some(subject.clone()),
            Target::Gc => None,
        };
        self.node.journal.interrupted().borrow().iter().map(subject).collect()
    }

    /// Returns once [`Self::interrupted_operations`] is empty, or after `patience`.
    pub async fn await_interrupted_operations(&self, patience: Duration) {
        let mut interrupted = self.node.journal.interrupted();
        let _ = tokio::time::timeout(patience, interrupted.wait_for(|it| it.is_empty())).await;
    }

    fn take_up(&self, name: &Name, resumed: Result<Option<Arc<Disk>>>) -> Result<()> {
        self.disks.lock().remove(name);
        resumed.map(|disk| disk.into_iter().for_each(|disk| self.adopt(disk))).inspect_err(
            |error| {
                tracing::error!("disk \"{name}\" cannot be resumed: {error}");
                let kept = match error {
                    Error::Device { .. } | Error::Diverged { .. } => error.clone(),
                    _ => Error::Failed {
                        name: name.clone(),
                        cause: error.to_string().trim_end_matches('.').into(),
                    },
                };
                self.disks.lock().insert(name.clone(), Err(kept));
            },
        )
    }

    pub(crate) async fn resume_again(&self, name: &Name) -> Result<()> {
        self.take_up(name, self.on_ssd(name, resume).await)
    }

    /// Why the disk whose folder is `dir` could not be resumed, as far as that shows while another
    /// process still serves it. It changes nothing.
    pub fn check_folder(files: &dyn Files, dir: &Path) -> Result<()> {
        let check = || match ledger::has_only_state(files, dir)? {
            true => Ok(()),
            false => Ledger::open(files, dir)?.read()?.map(drop).ok_or_else(damaged_state),
        };
        check().map_err(Error::file(dir))
    }

    pub fn store(&self) -> &Store {
        &self.node.store
    }

    pub fn uptime(&self) -> Duration {
        self.opened.elapsed()
    }

    pub fn holder(&self) -> &Holder {
        &self.node.holder
    }

    /// The bytes that the logs of ordinary disks and of ephemeral ones take on the SSD, and the
    /// limit for each.
    pub fn log_usage(&self) -> ([u64; 2], u64) {
        let budgets = [&self.node.budget, &self.node.ephemeral_budget];
        (
            budgets.map(|it| it.held_bytes.get() + it.spare_bytes.get()),
            self.node.budget.limit_bytes(),
        )
    }

    /// The disk if it is attached here, and an error if its folder is here but cannot be opened.
    pub fn disk(&self, name: &Name) -> Result<Option<Arc<Disk>>> {
        self.attached().get(name).cloned().transpose()
    }

    pub fn disks(&self) -> Vec<Arc<Disk>> {
        self.attached().values().flatten().cloned().collect()
    }

    pub fn statuses(&self) -> Vec<DiskStatus> {
        let status = |(name, disk): (&Name, &Result<Arc<Disk>>)| match disk {
            Ok(disk) => disk.status(),
            Err(error) => DiskStatus {
                name: name.clone(),
                condition: Condition::Failed,
                is_ephemeral: false,
                attachment: String::new(),
                size_bytes: 0,
                unsaved_bytes: error.unsaved_bytes(),
                unsaved_age: Duration::ZERO,
                staged_bytes: 0,
                last_error: Some(error.to_string()),
            },
        };
        self.attached().iter().map(status).collect()
    }

    fn attached(&self) -> parking_lot::MutexGuard<'_, Disks> {
        let mut disks = self.disks.lock();
        disks.retain(|_, disk| !disk.as_ref().is_ok_and(|disk| disk.is_detached()));
        disks
    }

    pub(crate) fn check_detached(&self, name: &Name) -> Result<()> {
        match self.disk(name)? {
            Some(disk) if disk.is_ephemeral() => Err(Error::AttachedEphemeral(name.clone())),
            Some(_) => Err(Error::Attached(name.clone())),
            None => Ok(()),
        }
    }

    /// An ephemeral disk, or one on a device, hides any disk of its name that the store has.
    pub fn check_lasting(&self, name: &Name) -> Result<()> {
        if self.is_on_device(name) {
            return Err(Error::OnDevice(name.clone()));
        }
        self.disk(name).ok().flatten().map_or(Ok(()), |disk| disk.check_lasting())
    }

    /// Deletes the folder of a disk that could not be opened. The disk stays held in the store.
    pub async fn discard_unopened(&self, name: &Name) -> Result<()> {
        if self.disk(name).is_err() {
            self.on_ssd(name, |node, _, dir| ledger::erase(&*node.files, &dir)).await?;
            self.disks.lock().remove(name);
        }
        Ok(())
    }

    pub(crate) fn adopt(&self, disk: Arc<Disk>) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(disk.clone().run(disk.has_unsaved()));
        self.disks.lock().insert(disk.name().clone(), Ok(disk));
    }

    /// Starts `work` on the folder of the disk `name`. It may wrap an [`Error`] in its own.
    pub(crate) fn on_ssd<T, F>(
        &self,
        name: &Name,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Shared>, &Name, PathBuf) -> std::io::Result<T> + Send + 'static,
    {
        let (node, name, dir) = (self.node.clone(), name.clone(), self.dir.join(name.as_str()));
        self.store().host().run(Work::Blocking, move || {
            work(&node, &name, dir.clone())
                .map_err(|error| error.downcast().unwrap_or_else(Error::file(&dir)))
        })
    }
}

/// `None` if the folder is what an attach or a detach left behind when it was cut short.
fn resume(node: &Arc<Shared>, name: &Name, dir: PathBuf) -> std::io::Result<Option<Arc<Disk>>> {
    let ledger = Ledger::open(&*node.files, &dir)?;
    match ledger.read()? {
        Some(state) if !state.detached => Disk::open(node, name, dir, ledger, state).map(Some),
        None if !ledger::has_only_state(&*node.files, &dir)? => Err(damaged_state()),
        _ => ledger::erase(&*node.files, &dir).map(|()| None),
    }
}
