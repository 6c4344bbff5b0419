//! The engine's interface: the operations on a node's disks, and on the names in its store.

mod collector;
mod groups;
mod names;
mod registry;
mod rename;
mod sandboxes;
mod server;
mod source;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use collector::Collector;
pub use collector::GcOptions;
use groups::Takeovers;
pub use groups::{GroupError, Groups};
use mica_format::record::{Contents, Holder};
use mica_format::{Name, Space};
use mica_store::gc::Report;
use mica_store::{Error as StoreError, Head, Store, Subject, When};
pub use names::SnapshotOptions;
use registry::Registry;
pub use sandboxes::Sandboxes;
use source::Resolved;
pub use source::Source;
use tokio::sync::broadcast;
use tokio::time::Instant;

use crate::backing::{
    AttachOptions, Begun, Catalog, MoveError, Snapshots, TakeoverError, TakeoverMode,
};
use crate::error::retry_if_collected;
use crate::events::MoveEvent;
use crate::files::Files;
use crate::inherit::{Forked, Heritage, NewFork};
use crate::journal::Target;
use crate::peers::{PeerOptions, Peers};
use crate::replicas::Replicas;
use crate::services::{EngineOptions, Services};
use crate::settings::{Edit, check_unprotected, size_of_fork};
use crate::state::{StateCopies, copies};
use crate::warm::{self, WarmOptions, Warmth};
use crate::{CachePin, Disk, DiskStatus, Error, Event, Export, Import, ImportBase, Result};

/// Which to keep when a device and the log with its unsaved writes may no longer belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Survivor {
    Device,
    Log,
}

/// The caller runs one operation at a time on each name. Dropping the engine stops all its work,
/// as a crash would.
pub struct Engine {
    services: Arc<Services>,
    catalog: Arc<Catalog>,
    registry: Registry,
    replicas: Arc<Replicas>,
    collector: Collector,
    takeovers: Takeovers,
    opened_at: Instant,
}

/// The node as a whole.
impl Engine {
    /// Resumes the disks that were attached. It needs no answer from the store for that.
    pub async fn open(options: EngineOptions) -> Result<Self> {
        Self::open_with_peers(options, None).await
    }

    /// As [`Self::open`]. With `peers`, it registers in the store, and serves other nodes.
    #[doc(hidden)]
    pub async fn open_with_peers(
        options: EngineOptions,
        peers: Option<PeerOptions>,
    ) -> Result<Self> {
        let (dir, opened_at) = (options.dir.clone(), Instant::now());
        options.files.create_dir(&dir).map_err(Error::file(&dir))?;
        let services = Arc::new(Services::open(options, peers)?);
        let replicas = Replicas::open(services.clone(), dir.with_file_name("mirrors"))?;
        let catalog =
            Arc::new(Catalog::open(&services, dir.with_file_name("devices"), replicas.clone())?);
        let registry = Registry::open(services.clone(), catalog.clone(), dir).await?;
        registry.spawn(server::run(services.clone(), replicas.clone(), registry.lookup()));
        Ok(Self {
            collector: Collector::new(services.clone()),
            takeovers: Takeovers::default(),
            services,
            catalog,
            registry,
            replicas,
            opened_at,
        })
    }

    /// Checks that the disk in `dir` could be resumed, as far as that shows while another process
    /// still serves it. It changes nothing.
    pub fn check_folder(files: &dyn Files, dir: &Path) -> Result<()> {
        let check = || match copies::has_only_state(files, dir)? {
            true => Ok(()),
            false => {
                StateCopies::open(files, dir)?.read()?.map(drop).ok_or_else(copies::damaged_state)
            }
        };
        check().map_err(Error::file(dir))
    }

    pub fn store(&self) -> &Store {
        &self.services.store
    }

    pub fn holder(&self) -> &Holder {
        &self.services.holder
    }

    #[doc(hidden)]
    pub fn peers(&self) -> &Peers {
        &self.services.peers
    }

    /// The logs that this node holds as the mirror of other nodes' disks.
    #[doc(hidden)]
    pub fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    /// Gives every ephemeral disk without a `quota` setting this one. With 0, they have none.
    #[doc(hidden)]
    pub fn set_ephemeral_quota(&self, bytes: u64) {
        self.services.ephemeral_quota_bytes.store(bytes, std::sync::atomic::Ordering::Relaxed);
        self.disks().iter().filter(|disk| disk.is_ephemeral()).for_each(|it| it.recount_quota());
    }

    /// The snapshots that only this node has.
    #[doc(hidden)]
    pub fn snapshots(&self) -> &Snapshots {
        &self.catalog.snapshots
    }

    #[doc(hidden)]
    pub fn sandboxes(&self) -> Sandboxes<'_> {
        Sandboxes { services: &self.services, catalog: &self.catalog, registry: &self.registry }
    }

    #[doc(hidden)]
    pub fn snapshot_times(&self) -> &Arc<crate::SnapshotTimes> {
        &self.services.snapshot_times
    }

    #[doc(hidden)]
    pub fn groups(&self) -> Groups<'_> {
        let Self { services, catalog, registry, takeovers, .. } = self;
        Groups { services, catalog, registry, takeovers }
    }

    /// What has come from the caches of other nodes, and gone to them.
    #[doc(hidden)]
    pub fn peer_traffic(&self) -> crate::PeerTraffic {
        *self.services.reader.fetcher.peers.traffic.lock()
    }

    pub fn uptime(&self) -> Duration {
        self.opened_at.elapsed()
    }

    pub fn announce(&self, disk: &Name, event: Event) {
        self.services.announce(disk, event);
    }

    pub fn listen(&self) -> broadcast::Receiver<(Name, Event)> {
        self.services.events.subscribe()
    }

    #[doc(hidden)]
    pub fn listen_to_moves(&self) -> broadcast::Receiver<(Name, MoveEvent)> {
        self.services.move_events.subscribe()
    }

    /// The bytes that the logs of ordinary disks and of ephemeral ones take on the SSD, and the
    /// limit for each of the two.
    pub fn log_usage(&self) -> ([u64; 2], u64) {
        let Services { budget, ephemeral_budget, .. } = &*self.services;
        ([budget.file_bytes(), ephemeral_budget.file_bytes()], budget.limit_bytes())
    }

    /// The names that interrupted operations of this node may still hold in the store, with `None`
    /// for a run of GC. The engine releases them as soon as the store answers.
    pub fn interrupted_operations(&self) -> Vec<Option<Subject>> {
        let subject = |target: &Target| match target {
            Target::Name(subject) => Some(subject.clone()),
            Target::Gc => None,
        };
        self.services.journal.interrupted().borrow().iter().map(subject).collect()
    }

    /// Returns once [`Self::interrupted_operations`] is empty, or after `limit`.
    pub async fn await_interrupted_operations(&self, limit: Duration) {
        let mut interrupted = self.services.journal.interrupted();
        let _ = tokio::time::timeout(limit, interrupted.wait_for(|it| it.is_empty())).await;
    }
}

/// Attached disks.
impl Engine {
    /// The disk if it is attached here, and an error if its folder is here but cannot be opened.
    pub fn disk(&self, name: &Name) -> Result<Option<Arc<Disk>>> {
        self.registry.get(name)
    }

    pub fn disks(&self) -> Vec<Arc<Disk>> {
        self.registry.attached().values().flatten().cloned().collect()
    }

    pub fn statuses(&self) -> Vec<DiskStatus> {
        let status = |(name, disk): (&Name, &Result<Arc<Disk>>)| match disk {
            Ok(disk) => disk.status(),
            Err(error) => DiskStatus::of_unopened(name, error),
        };
        self.registry.attached().iter().map(status).collect()
    }

    /// Fails for a disk that is ephemeral or on a device. Such a disk has no commits, and hides
    /// any disk of its name that the store has.
    pub fn check_has_history(&self, name: &Name) -> Result<()> {
        self.registry.check_has_history(name)
    }

    fn check_detached(&self, name: &Name) -> Result<()> {
        match self.disk(name)? {
            Some(disk) if disk.is_ephemeral() => Err(Error::AttachedEphemeral(name.clone())),
            Some(_) => Err(Error::Attached(name.clone())),
            None => Ok(()),
        }
    }

    /// This costs the same few requests whatever the size of the disk.
    pub async fn attach(&self, name: &Name, options: AttachOptions) -> Result<Arc<Disk>> {
        if options.force {
            return Ok(self.take_over(name, options, TakeoverMode::Force).await?);
        }
        self.check_detached(name)?;
        self.groups().check_none_has_stopped(name)?;
        let pending = self.catalog.begin_attach(name, &options).await?;
        self.registry.attach(name, pending, options).await
    }

    /// Attaches the disk whoever holds it, unless that would lose more than `mode` allows. The other
    /// members of its group that somebody holds are attached too.
    #[doc(hidden)]
    pub async fn take_over(
        &self,
        name: &Name,
        options: AttachOptions,
        mode: TakeoverMode,
    ) -> Result<Arc<Disk>, TakeoverError> {
        self.check_detached(name)?;
        let dir = self.registry.folder_of(name);
        match self.catalog.begin_takeover(name, &options, mode, &dir).await? {
            Begun::Alone(pending) => Ok(self.registry.attach(name, pending, options).await?),
            Begun::InGroup(group) => self.groups().take_over(&group, name, options, mode).await,
        }
    }

    /// Begins to move the disk here, and returns once this node has its owner's unsaved writes. For a
    /// disk that no other node has, it is an ordinary attach.
    #[doc(hidden)]
    pub async fn attach_incoming(
        &self,
        name: &Name,
        options: AttachOptions,
    ) -> Result<Arc<Disk>, MoveError> {
        self.check_detached(name)?;
        let pending = self.catalog.begin_incoming(name, &options).await?;
        let disk = self.registry.attach(name, pending, options).await?;
        if let Some(moves) = disk.moves()
            && let Err(error) = moves.until_in_sync().await
        {
            match moves.call_off(false).await {
                Err(_) if !disk.is_incoming() => {}
                _ => return Err(error),
            }
        }
        Ok(disk)
    }

    /// Creates a disk that exists on this node only, until it is detached or persisted. It ignores
    /// all `options` that concern a claim, and only the fork of a snapshot can be read-only.
    pub async fn attach_ephemeral(
        &self,
        name: &Name,
        source: &Source,
        settings: &Edit,
        options: AttachOptions,
    ) -> Result<Arc<Disk>> {
        Ok(self.attach_fork(source, NewFork::new(name, settings), options).await?.fork)
    }

    /// As [`Self::attach_ephemeral`].
    #[doc(hidden)]
    pub async fn attach_fork(
        &self,
        source: &Source,
        fork: NewFork<'_>,
        options: AttachOptions,
    ) -> Result<Forked<Arc<Disk>>> {
        self.check_detached(fork.name)?;
        let new = self.new_contents(fork.settings)?;
        fork.settings.check_for_ephemeral()?;
        self.catalog.check_free_on_node(fork.name)?;
        if let Some(capture) = self.sandboxes().capture(source).await? {
            return self.sandboxes().attach(source.space(), capture, fork, options).await;
        }
        let begin = || async {
            let from = self.resolve(source).await?;
            let size_bytes = size_of_fork(&from.contents, fork.size_bytes)?;
            let is_shared = options.read_only && matches!(source, Source::Snapshot(_));
            let version = is_shared.then_some(from.contents.uuid);
            let Forked { fork: new, not_inherited } =
                Heritage::of(source.space(), &from.contents).pass_on(new.clone(), fork, true)?;
            let Resolved { contents, origin } =
                from.fork(&self.services, Space::Disk, new, options.prefetch);
            let mut pending = self.catalog.store.begin_ephemeral(contents, origin).await?;
            // The root stays as it is, because all forks of the commit share a pin of it.
            pending.state.description.root.size_bytes = size_bytes;
            pending.state.snapshot_version = version;
            Ok((pending, not_inherited))
        };
        let (pending, not_inherited) = retry_if_collected(begin).await?;
        Ok(Forked { fork: self.registry.attach(fork.name, pending, options).await?, not_inherited })
    }

    /// Deletes the folder of a disk that could not be opened. The disk stays held in the store.
    pub async fn discard_unopened(&self, name: &Name) -> Result<()> {
        self.registry.discard_unopened(name).await
    }

    /// Makes a new disk of what a fenced, failed or ephemeral disk has on this node.
    pub async fn rescue(&self, name: &Name, new: &Name) -> Result<Head> {
        self.catalog.check_has_history(name)?;
        let disk = self.disk(name)?.ok_or_else(|| Error::NotFenced(name.clone()))?;
        self.check_detached(new).map_err(|_| StoreError::Exists(Subject::disk(new)))?;
        disk.backing.rescue(&Subject::disk(new)).await
    }
}

/// Creating, changing and deleting disks and snapshots.
impl Engine {
    /// A fork copies nothing. `settings` gives the disk its settings and labels.
    pub async fn create_disk(&self, name: &Name, source: &Source, settings: &Edit) -> Result<Head> {
        self.create_disk_to_attach(name, source, settings, 0).await
    }

    /// As [`Self::create_disk`], and starts to fetch the boot profile. See [`AttachOptions::prefetch`].
    pub async fn create_disk_to_attach(
        &self,
        name: &Name,
        source: &Source,
        settings: &Edit,
        prefetch: usize,
    ) -> Result<Head> {
        Ok(self.create_fork(source, NewFork::new(name, settings), prefetch).await?.fork)
    }

    /// As [`Self::create_disk_to_attach`].
    #[doc(hidden)]
    pub async fn create_fork(
        &self,
        source: &Source,
        fork: NewFork<'_>,
        prefetch: usize,
    ) -> Result<Forked<Head>> {
        let (subject, mut new) = (Subject::disk(fork.name), self.new_contents(fork.settings)?);
        fork.size_bytes.map(|bytes| Edit::Resize(bytes).apply(&mut new)).transpose()?;
        self.check_free_on_node(fork.name)?;
        if let Source::Snapshot(_) = source
            && let Some(capture) = self.sandboxes().capture(source).await?
        {
            let new = self.sandboxes().fork_of(&capture, fork.size_bytes)?;
            let Forked { fork: new, not_inherited } =
                Heritage::of(Space::Snapshot, &capture.contents).pass_on(new, fork, false)?;
            let fork = self.snapshots().save_as(&capture, &subject, new).await?;
            return Ok(Forked { fork, not_inherited });
        }
        retry_if_collected(|| self.create(source, fork, new.clone(), prefetch)).await
    }

    /// With `last_commit` it takes what the store has, which is the only way to a snapshot of a
    /// disk that another node holds.
    pub async fn create_snapshot(
        &self,
        disk: &Name,
        name: &Name,
        last_commit: bool,
    ) -> Result<Head> {
        let source = match last_commit {
            true => Source::LastCommit(disk.clone()),
            false => Source::Disk(disk.clone(), None),
        };
        self.publish_snapshot(name, &source, &SnapshotOptions::default()).await
    }

    pub async fn create_snapshot_at(&self, disk: &Name, name: &Name, when: When) -> Result<Head> {
        let source = Source::Disk(disk.clone(), Some(when));
        self.publish_snapshot(name, &source, &SnapshotOptions::default()).await
    }

    async fn create(
        &self,
        source: &Source,
        fork: NewFork<'_>,
        new: Contents,
        prefetch: usize,
    ) -> Result<Forked<Head>> {
        let (subject, from) = (Subject::disk(fork.name), self.resolve(source).await?);
        let size_bytes = size_of_fork(&from.contents, fork.size_bytes)?;
        let Forked { fork: new, not_inherited } =
            Heritage::of(source.space(), &from.contents).pass_on(new, fork, false)?;
        let Resolved { mut contents, origin } =
            from.fork(&self.services, Space::Disk, new, prefetch);
        contents.root.size_bytes = size_bytes;
        let fork = self.catalog.store.create(&subject, contents, origin.as_ref()).await?;
        Ok(Forked { fork, not_inherited })
    }

    async fn resolve(&self, source: &Source) -> Result<Resolved> {
        source::resolve(&self.services, &self.registry, source).await
    }

    fn new_contents(&self, settings: &Edit) -> Result<Contents> {
        let mut contents = self.services.new_contents();
        settings.apply(&mut contents).map(|()| contents)
    }

    fn check_free_on_node(&self, name: &Name) -> Result<()> {
        self.registry.check_free_on_node(name)
    }

    /// The commit with all that was written to a disk. It fails if a node holds the disk.
    pub async fn newest_commit(&self, name: &Name) -> Result<Head> {
        self.catalog.newest_commit(name).await
    }

    /// As [`Self::newest_commit`], but first releases a claim that this node left in a crash.
    pub async fn release_abandoned_claim(&self, name: &Name) -> Result<Head> {
        self.check_detached(name)?;
        match self.newest_commit(name).await {
            Err(Error::Store(StoreError::Held { holder, .. }))
                if holder.node == self.holder().node =>
            {
                self.catalog.store.amend(name, None, |_| Ok(())).await
            }
            outcome => outcome,
        }
    }

    /// A disk that is attached here commits the edit in the background.
    pub async fn edit_disk(&self, name: &Name, edit: Edit) -> Result<()> {
        match self.disk(name)? {
            Some(disk) => disk.edit(edit).await,
            None => self.catalog.edit(name, edit).await,
        }
    }

    /// Gives the disk the bytes and the size of `source`, in a new commit. Its settings stay, and
    /// its old state stays in its history.
    pub async fn roll_back(&self, name: &Name, source: &Source) -> Result<Head> {
        self.check_detached(name).and_then(|()| self.check_has_history(name))?;
        let Resolved { contents: from, origin } =
            retry_if_collected(|| self.resolve(source)).await?;
        let change = |contents: &mut Contents| {
            check_unprotected(name, contents)
                .map(|()| (contents.root, contents.image) = (from.root, from.image))
        };
        self.catalog.store.amend(name, origin.as_ref(), change).await
    }

    /// Its forks and snapshots are not affected.
    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        if subject.space == Space::Snapshot {
            return self.remove(subject, false, |_| Ok(())).await;
        }
        self.check_detached(&subject.name)?;
        self.catalog.delete(&subject.name).await
    }

    /// This works until GC has collected the disk's last commit.
    pub async fn undelete(&self, name: &Name) -> Result<Head> {
        self.check_detached(name).and_then(|()| self.check_has_history(name))?;
        self.restore(&Subject::disk(name)).await
    }

    pub async fn import(&self, name: &Name, base: Option<&ImportBase>) -> Result<Import> {
        self.import_with(name, base, &SnapshotOptions::default()).await
    }

    pub async fn export(&self, name: &Name) -> Result<Export> {
        self.snapshots().check_stored(name)?;
        let head = self.store().summary(&Subject::snapshot(name)).await?.head;
        Ok(Export::of(self.services.reader.clone(), head.contents.root))
    }
}

/// Disks on devices.
impl Engine {
    /// Each disk comes with the path of its device.
    pub fn device_disks(&self) -> BTreeMap<Name, (Head, String)> {
        self.catalog.devices.list()
    }

    pub fn is_on_device(&self, name: &Name) -> bool {
        self.catalog.devices.contains(name)
    }

    /// Whether the disk is on `device`. With `None`, whether it is on no device.
    pub fn has_backing(&self, name: &Name, device: Option<&Path>) -> bool {
        self.catalog.devices.has_device(name, device)
    }

    /// This writes nothing to the device.
    pub async fn create_device_disk(
        &self,
        name: &Name,
        path: &Path,
        settings: &Edit,
    ) -> Result<Head> {
        let (subject, new) = (Subject::disk(name), self.new_contents(settings)?);
        self.check_free_on_node(name)?;
        self.catalog.check_for_device(name, settings)?;
        if self.store().listing(&subject).await?.live_state().is_some() {
            return Err(StoreError::Exists(subject).into());
        }
        let (devices, path) = (self.catalog.devices.clone(), path.to_owned());
        self.services.blocking(move || devices.create(&subject.name, &path, new)).await
    }

    /// Tries again to open a disk whose device was missing, busy or changed at the last start.
    pub async fn resume_device_disk(&self, name: &Name, survivor: Option<Survivor>) -> Result<()> {
        if !matches!(self.disk(name), Err(Error::Device { .. } | Error::Diverged { .. })) {
            return Ok(());
        }
        match (self.registry.resume(name).await, survivor) {
            (Err(Error::Diverged { .. }), Some(Survivor::Device)) => {
                self.discard_unopened(name).await
            }
            (Err(Error::Diverged { .. }), Some(Survivor::Log)) => {
                let (devices, dir) = (self.catalog.devices.clone(), self.registry.folder_of(name));
                let accept = move || devices.accept_changes(&dir).map_err(Error::file(&dir));
                self.services.blocking(accept).await?;
                self.registry.resume(name).await
            }
            (outcome, _) => outcome,
        }
    }
}

/// Garbage collection, and warming the cache.
impl Engine {
    /// Returns what it deleted, and how many disks it compacted.
    pub async fn collect(&self, options: GcOptions) -> Result<(Report, u64)> {
        self.collector.collect(&self.registry, options).await
    }

    /// Compacts the disk for as long as that is worth it, and returns whether it did anything.
    /// It leaves a disk that another node holds to that node.
    pub async fn compact(&self, name: &Name) -> Result<bool> {
        self.collector.compact(&self.registry, name).await
    }

    /// It skips what is cached already, so after an interruption it goes on where it was.
    pub async fn warm(
        &self,
        subject: &Subject,
        options: WarmOptions,
        report: &(dyn Fn(Warmth) + Sync),
    ) -> Result<Warmth> {
        if subject.space == Space::Snapshot {
            self.snapshots().check_stored(&subject.name)?;
        }
        let contents = self.contents_of(subject).await?;
        let warmth = warm::warm(&self.services, subject, &contents, options, report).await?;
        if options.pin && subject.space == Space::Snapshot {
            // The cache's pin works even for a node that may only read the store.
            if let Err(error) = Box::pin(self.sandboxes().pin_template(&subject.name)).await {
                tracing::warn!("{subject} is pinned in the cache, but not in the store: {error}");
            }
        }
        Ok(warmth)
    }

    /// Whether writes, compaction or another import have given the name other frames than the pin
    /// has. It is `None` if the store does not answer.
    pub async fn is_stale(&self, subject: &Subject, pin: &CachePin) -> Option<bool> {
        match self.contents_of(subject).await {
            Ok(contents) if contents.root.image() == pin.version => Some(false),
            Ok(contents) => Some(!pin.is_of_profile || contents.image != pin.version),
            Err(Error::Store(StoreError::NotFound(_))) => Some(true),
            Err(_) => None,
        }
    }

    /// Returns whether it was pinned.
    pub async fn unpin(&self, subject: &Subject) -> Result<bool> {
        let was_template = subject.space == Space::Snapshot
            && self.snapshots().delete_template(&subject.name).await?;
        Ok(warm::unpin(&self.services, subject).await? || was_template)
    }

    async fn contents_of(&self, subject: &Subject) -> Result<Contents> {
        let attached = if subject.space == Space::Disk { self.disk(&subject.name)? } else { None };
        Ok(match attached {
            Some(disk) => disk.head().contents,
            None => self.store().summary(subject).await?.head.contents,
        })
    }
}
