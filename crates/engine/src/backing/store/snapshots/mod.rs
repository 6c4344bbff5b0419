//! The snapshots that this node can fork without the store: ephemeral ones, those that are still being
//! uploaded, and pinned templates. `docs/design/snapshots.md` explains them.

mod capture;
mod entry;
mod rollback;
mod save;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

pub use capture::{Capture, capture};
use entry::{Description, Entry, Kind};
use futures::{StreamExt, stream};
use mica_format::Name;
use mica_format::record::Contents;
use mica_store::{Head, Subject};
use parking_lot::Mutex;
pub use rollback::roll_back;
use tokio::sync::{Notify, OwnedMutexGuard, broadcast};
use tokio::time::timeout;

use super::checkpointer::Backoff;
use super::pin::{LONGEST_SLEEP, RETRY_PAUSE};
use crate::services::Services;
use crate::state::State;
use crate::{Error, Result};

const LOCAL_FOLDER: &str = "snapshots";
const TEMPLATE_FOLDER: &str = "templates";
const MAX_SNAPSHOTS: usize = 10_000;
const UPLOADS_AT_ONCE: usize = 4;
const EVENT_BACKLOG: usize = 4096;

/// What a new snapshot is, apart from its bytes.
pub struct NewSnapshot {
    pub labels: BTreeMap<String, String>,
    /// Uploads the snapshot in the background. Otherwise it is ephemeral.
    pub upload: bool,
    pub replace: bool,
}

/// A snapshot that is not uploaded for as long as this lives.
pub struct HeldSnapshot {
    entry: Arc<Entry>,
    _saving: OwnedMutexGuard<()>,
}

/// A snapshot that only this node has.
#[derive(Clone, Debug)]
pub struct LocalSnapshot {
    pub name: Name,
    pub head: Head,
    pub is_uploading: bool,
    /// What it holds on top of its root.
    pub unsaved_bytes: u64,
    /// Why the last attempt to upload it has failed.
    pub error: Option<String>,
}

/// A snapshot of `disk` has reached the store, unless there is an `error`.
#[derive(Clone, Debug)]
pub struct SnapshotEvent {
    pub disk: Name,
    pub snapshot: Name,
    pub error: Option<String>,
}

type Entries = Mutex<BTreeMap<Name, Arc<Entry>>>;

/// The caller runs one operation at a time on each name.
pub struct Snapshots {
    services: Arc<Services>,
    /// The node's root.
    root: PathBuf,
    /// Each hides a stored snapshot of its name.
    local: Entries,
    templates: Entries,
    next_number: AtomicU64,
    /// Whether a folder could not be read, so that nobody knows which segments it needs.
    pub(crate) has_unreadable: bool,
    needs_pins: Notify,
    needs_uploads: Notify,
    events: broadcast::Sender<SnapshotEvent>,
}

impl Snapshots {
    pub(crate) fn open(services: Arc<Services>, root: PathBuf) -> Result<Self> {
        let (mut entries, mut has_unreadable) = (Vec::new(), false);
        for dir in [LOCAL_FOLDER, TEMPLATE_FOLDER].map(|folder| root.join(folder)) {
            for name in services.files.list_if_present(&dir).map_err(Error::file(&dir))? {
                match Entry::load(&services, &dir.join(&name)) {
                    Ok(entry) => entries.extend(entry),
                    Err(cause) => {
                        tracing::error!(
                            "the snapshot in {} is unusable: {cause}",
                            dir.join(name).display()
                        );
                        has_unreadable = true;
                    }
                }
            }
        }
        entries.sort_by_key(|entry| entry.description.number);
        let next_number = entries.last().map_or(0, |it| it.description.number + 1).into();
        let (local, templates, needs_pins, needs_uploads) = Default::default();
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        let this = Self {
            services,
            root,
            local,
            templates,
            next_number,
            has_unreadable,
            needs_pins,
            needs_uploads,
            events,
        };
        for entry in entries {
            let is_foreign = matches!(&entry.description.kind, Kind::Template(url) if url != this.services.store.url());
            let needless = if is_foreign { Some(entry) } else { this.insert(entry) };
            if let Some(entry) = needless
                && entry.erase(&this.services).is_err()
            {
                std::mem::forget(entry);
            }
        }
        Ok(this)
    }

    fn table_of(&self, kind: &Kind) -> &Entries {
        if matches!(kind, Kind::Template(_)) { &self.templates } else { &self.local }
    }

    /// Returns the entry that had its name.
    fn insert(&self, entry: Arc<Entry>) -> Option<Arc<Entry>> {
        let Description { name, kind, .. } = entry.description.clone();
        self.table_of(&kind).lock().insert(name, entry)
    }

    pub fn listen(&self) -> broadcast::Receiver<SnapshotEvent> {
        self.events.subscribe()
    }

    pub fn get(&self, name: &Name) -> Option<LocalSnapshot> {
        self.local.lock().get(name).map(|entry| describe(entry))
    }

    pub fn list(&self) -> Vec<LocalSnapshot> {
        self.local.lock().values().map(|entry| describe(entry)).collect()
    }

    pub(crate) fn capture(&self, name: &Name) -> Option<Capture> {
        self.local.lock().get(name).map(|entry| entry.capture.clone())
    }

    pub(crate) fn template(&self, name: &Name) -> Option<Capture> {
        self.templates.lock().get(name).map(|entry| entry.capture.clone())
    }

    /// Fails for a snapshot that the caller would look for in the store in vain.
    pub(crate) fn check_stored(&self, name: &Name) -> Result<()> {
        match self.local.lock().contains_key(name) {
            true => Err(Error::Invalid(format!(
                "snapshot \"{name}\" is only on this node. Persist it first."
            ))),
            false => Ok(()),
        }
    }

    /// Fails if [`Self::add`] would.
    pub(crate) fn check_free(&self, name: &Name, replace: bool) -> Result<()> {
        let local = self.local.lock();
        match local.contains_key(name) {
            true if !replace => Err(mica_store::Error::Exists(Subject::snapshot(name)).into()),
            false if local.len() >= MAX_SNAPSHOTS => Err(Error::Invalid(format!(
                "this node has {MAX_SNAPSHOTS} ephemeral snapshots, which is the limit. Delete or persist some of them."
            ))),
            _ => Ok(()),
        }
    }

    /// Keeps a capture of `disk` under a name. It survives a power cut by the time this returns.
    pub(crate) async fn add(
        &self,
        disk: &Name,
        name: &Name,
        capture: Capture,
        options: NewSnapshot,
    ) -> Result<LocalSnapshot> {
        let NewSnapshot { labels, upload, replace } = options;
        let Contents { root, image, .. } = capture.contents.clone();
        let parent = Some(format!("disk:{disk}"));
        let contents = Contents { root, image, parent, labels, ..self.services.new_contents() };
        let kind = if upload { Kind::Uploading } else { Kind::Ephemeral };
        let entry = self
            .create(name, (kind, Some(disk.clone()), replace), Capture { contents, ..capture })
            .await?;
        if upload {
            self.needs_uploads.notify_one();
        }
        Ok(describe(&entry))
    }

    /// Keeps the capture of a stored snapshot, in place of an earlier version.
    pub(crate) async fn add_template(&self, name: &Name, capture: Capture) -> Result<()> {
        let kind = Kind::Template(self.services.store.url().into());
        self.create(name, (kind, None, false), capture).await.map(drop)
    }

    async fn create(
        &self,
        name: &Name,
        (kind, disk, replaces): (Kind, Option<Name>, bool),
        capture: Capture,
    ) -> Result<Arc<Entry>> {
        let number = self.next_number.fetch_add(1, SeqCst);
        let folder = if matches!(kind, Kind::Template(_)) { TEMPLATE_FOLDER } else { LOCAL_FOLDER };
        let dir = self.root.join(folder).join(self.services.store.host().new_id().to_string());
        let (services, description) = (
            self.services.clone(),
            Description { name: name.clone(), kind, number, disk, replaces },
        );
        let create =
            move || Entry::create(&services, &dir, description, capture).map_err(Error::file(&dir));
        let entry = self.services.blocking(create).await?;
        if let Some(replaced) = self.insert(entry.clone())
            && let Err(error) = self.erase(&replaced).await
        {
            tracing::warn!("the old snapshot \"{name}\" stays until a restart: {error}");
            std::mem::forget(replaced);
        }
        if entry.capture.pin.is_some() {
            self.needs_pins.notify_one();
        }
        Ok(entry)
    }

    async fn erase(&self, entry: &Arc<Entry>) -> Result<()> {
        let (services, erased) = (self.services.clone(), entry.clone());
        self.services
            .blocking(move || erased.erase(&services))
            .await
            .map_err(Error::file(&self.root))?;
        let Description { name, kind, .. } = &entry.description;
        let mut table = self.table_of(kind).lock();
        if table.get(name).is_some_and(|it| Arc::ptr_eq(it, entry)) {
            table.remove(name);
        }
        Ok(())
    }

    /// Comes before a snapshot is stored in another way. It returns the one that would hide that.
    pub async fn hold(&self, name: &Name, replace: bool) -> Result<Option<HeldSnapshot>> {
        let Some(entry) = self.local.lock().get(name).cloned() else { return Ok(None) };
        self.check_free(name, replace)?;
        Ok(Some(HeldSnapshot { _saving: entry.saving.clone().lock_owned().await, entry }))
    }

    /// Deletes the result of [`Self::hold`], once the store has the snapshot that replaces it.
    pub async fn replace(&self, held: Option<HeldSnapshot>) -> Result<()> {
        let Some(held) = held else { return Ok(()) };
        self.erase(&held.entry).await
    }

    /// Its forks are not affected.
    pub async fn delete(&self, name: &Name) -> Result<()> {
        let Some(entry) = self.local.lock().get(name).cloned() else { return Ok(()) };
        self.erase(&entry).await
    }

    pub(crate) async fn delete_template(&self, name: &Name) -> Result<bool> {
        let Some(entry) = self.templates.lock().get(name).cloned() else { return Ok(false) };
        self.erase(&entry).await.map(|()| true)
    }

    /// Uploads the snapshot, which is then an ordinary one. It does nothing if this node has none.
    pub async fn persist(&self, name: &Name) -> Result<()> {
        let Some(entry) = self.local.lock().get(name).cloned() else { return Ok(()) };
        Box::pin(self.upload(&entry)).await
    }

    /// Uploads a capture as the new disk `subject`.
    pub(crate) async fn save_as(
        &self,
        capture: &Capture,
        subject: &Subject,
        new: Contents,
    ) -> Result<Head> {
        Box::pin(save::save(&self.services, capture, subject, new, false)).await
    }

    async fn upload(&self, entry: &Arc<Entry>) -> Result<()> {
        let Entry { description: Description { name, disk, replaces, .. }, capture, .. } = &**entry;
        let (_one_at_a_time, subject) = (entry.saving.lock().await, Subject::snapshot(name));
        let saved = tokio::select! {
            biased;
            _ = entry.is_deleted.wait() => return Ok(()),
            saved = save::save(&self.services, capture, &subject, capture.contents.clone(), *replaces) => saved,
        };
        let outcome = async { saved.map(|_| self.erase(entry))?.await }.await;
        let error = outcome.as_ref().err().map(Error::to_string);
        let had_failed = std::mem::replace(&mut *entry.error.lock(), error.clone()).is_some();
        if let Some(disk) = disk.clone().filter(|_| error.is_none() || !had_failed) {
            error
                .iter()
                .for_each(|error| tracing::warn!("snapshot \"{name}\" is not saved: {error}"));
            let _ = self.events.send(SnapshotEvent { disk, snapshot: name.clone(), error });
        }
        outcome
    }

    /// Renews pins, and uploads snapshots. It never returns.
    pub(crate) async fn run(&self) {
        tokio::join!(biased; self.keep_pinned(), self.keep_uploading());
    }

    fn entries(&self, table: &Entries, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        let mut entries: Vec<_> =
            table.lock().values().filter(|it| is_wanted(it)).cloned().collect();
        entries.sort_by_key(|entry| entry.description.number);
        entries
    }

    async fn keep_uploading(&self) {
        let mut backoff = Backoff::default();
        loop {
            let due = self.entries(&self.local, |it| it.description.kind == Kind::Uploading);
            // A name that is taken stays so, until someone deletes one of the two snapshots.
            let upload = |entry: Arc<Entry>| async move {
                let outcome = Box::pin(self.upload(&entry)).await;
                outcome.is_err_and(|it| !matches!(it, Error::Store(mica_store::Error::Exists(_))))
            };
            let failures: Vec<bool> = stream::iter(due)
                .map(upload)
                .buffer_unordered(UPLOADS_AT_ONCE)
                .boxed()
                .collect()
                .await;
            if failures.contains(&true) {
                self.services.back_off(backoff.next_pause()).await;
            } else {
                backoff = Backoff::default();
                self.needs_uploads.notified().await;
            }
        }
    }

    async fn keep_pinned(&self) {
        loop {
            let (mut next, mut has_failed) = (LONGEST_SLEEP, false);
            let entries = [&self.local, &self.templates]
                .map(|it| self.entries(it, |it| it.capture.pin.is_some()));
            // An entry that is deleted meanwhile must not stay for as long as the store is down.
            let entries: Vec<_> =
                entries.into_iter().flatten().map(|it| Arc::downgrade(&it)).collect();
            for entry in entries {
                let share =
                    entry.upgrade().and_then(|it| Some(it.capture.pin.as_ref()?.share.clone()));
                let Some(share) = share else { continue };
                match share.renew_when_due().await {
                    Ok((_, left)) => next = next.min(left),
                    Err(error) => {
                        tracing::warn!("the pin of a snapshot could not be renewed: {error}");
                        has_failed = true;
                        if error.is_transient() {
                            break;
                        }
                    }
                }
                if let Some(entry) = entry.upgrade().filter(|it| it.has_stale_pin()) {
                    let services = self.services.clone();
                    has_failed |=
                        self.services.blocking(move || entry.save_pin(&services)).await.is_err();
                }
            }
            // A new pin needs nothing for at least this long.
            tokio::time::sleep(next.min(RETRY_PAUSE)).await;
            if !has_failed {
                let _ = timeout(next.saturating_sub(RETRY_PAUSE), self.needs_pins.notified()).await;
            }
        }
    }
}

fn describe(entry: &Entry) -> LocalSnapshot {
    LocalSnapshot {
        name: entry.description.name.clone(),
        head: State::without_record(entry.capture.contents.clone()).head,
        is_uploading: entry.description.kind == Kind::Uploading,
        unsaved_bytes: entry.capture.unsaved_bytes,
        error: entry.error.lock().clone(),
    }
}
