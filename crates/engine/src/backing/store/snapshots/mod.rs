//! The snapshots that this node can fork without the store: ephemeral ones, those that are still being
//! uploaded, and pinned templates. `docs/design/snapshots.md` explains them.

mod capture;
mod entry;
mod renewer;
mod rollback;
mod save;
mod table;
mod uploader;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use capture::{Capture, capture};
use entry::{Description, Entry, Kind};
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{Head, Subject};
use renewer::Renewer;
pub use rollback::roll_back;
use table::Table;
use tokio::sync::{OwnedMutexGuard, broadcast};
pub use uploader::SnapshotEvent;
use uploader::Uploader;

use crate::inherit::Heritage;
use crate::services::Services;
use crate::state::State;
use crate::{Error, Result};

const MAX_SNAPSHOTS: usize = 10_000;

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
    /// Whether it has taken the place of any stored snapshot of its name.
    pub replaces: bool,
    /// What it holds on top of its root.
    pub unsaved_bytes: u64,
    /// Why the last attempt to upload it has failed.
    pub error: Option<String>,
}

/// The caller runs one operation at a time on each name.
pub struct Snapshots {
    services: Arc<Services>,
    /// Each hides a stored snapshot of its name.
    local: Arc<Table>,
    templates: Table,
    uploader: Uploader,
    renewer: Renewer,
}

impl Snapshots {
    /// `dir` is the node's state directory.
    pub(crate) fn open(services: Arc<Services>, dir: &Path) -> Result<Self> {
        let local = Arc::new(Table::open(services.clone(), dir.join("snapshots"), |_| true)?);
        let of_this_store = Kind::Template(services.store.url().into());
        let keeps = |entry: &Entry| entry.description.kind == of_this_store;
        let templates = Table::open(services.clone(), dir.join("templates"), keeps)?;
        let uploader = Uploader::new(services.clone(), local.clone());
        Ok(Self { services, local, templates, uploader, renewer: Renewer::default() })
    }

    /// Whether a snapshot could not be read, so that nobody knows which segments it needs.
    pub(crate) fn has_unreadable(&self) -> bool {
        self.local.has_unreadable
    }

    /// Renews pins, and uploads snapshots. It never returns.
    pub(crate) async fn run(&self) {
        let renew = self.renewer.run(&self.services, [&self.local, &self.templates]);
        tokio::join!(biased; renew, self.uploader.run());
    }

    pub fn listen(&self) -> broadcast::Receiver<SnapshotEvent> {
        self.uploader.events.subscribe()
    }

    pub fn get(&self, name: &Name) -> Option<LocalSnapshot> {
        self.local.get(name).map(|entry| describe(&entry))
    }

    /// Returns them from old to new.
    pub fn list(&self) -> Vec<LocalSnapshot> {
        self.local.all().iter().map(|entry| describe(entry)).collect()
    }

    pub(crate) fn capture(&self, name: &Name) -> Option<Capture> {
        self.local.get(name).map(|entry| entry.capture.clone())
    }

    pub(crate) fn template(&self, name: &Name) -> Option<Capture> {
        self.templates.get(name).map(|entry| entry.capture.clone())
    }

    /// Fails for a snapshot that the caller would look for in the store in vain.
    pub(crate) fn check_stored(&self, name: &Name) -> Result<()> {
        let message = || format!("snapshot \"{name}\" is only on this node. Persist it first.");
        self.local.get(name).map_or(Ok(()), |_| Err(Error::Invalid(message())))
    }

    /// This has to pass before [`Self::add`].
    pub(crate) fn check_free(&self, name: &Name, replace: bool) -> Result<()> {
        match self.local.get(name) {
            Some(_) if !replace => Err(mica_store::Error::Exists(Subject::snapshot(name)).into()),
            None if self.local.count() >= MAX_SNAPSHOTS => Err(Error::Invalid(format!(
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
        NewSnapshot { labels, upload, replace }: NewSnapshot,
    ) -> Result<LocalSnapshot> {
        let Contents { root, image, .. } = capture.contents.clone();
        let parent = Some(format!("disk:{disk}"));
        let settings = Heritage::of(Space::Disk, &capture.contents).for_snapshot();
        let contents =
            Contents { root, image, parent, settings, labels, ..self.services.new_contents() };
        let kind = if upload { Kind::Uploading } else { Kind::Ephemeral };
        let description = Description {
            disk: Some(disk.clone()),
            replaces: replace,
            ..Description::new(name, kind)
        };
        let entry = self.local.create(description, Capture { contents, ..capture }).await?;
        self.renewer.has_work.notify_one();
        if upload {
            self.uploader.has_work.notify_one();
        }
        Ok(describe(&entry))
    }

    /// Keeps the capture of a stored snapshot, in place of an earlier version.
    pub(crate) async fn add_template(&self, name: &Name, capture: Capture) -> Result<()> {
        let kind = Kind::Template(self.services.store.url().into());
        self.templates.create(Description::new(name, kind), capture).await?;
        self.renewer.has_work.notify_one();
        Ok(())
    }

    /// Comes before a snapshot is stored in another way. It returns the one that would hide that.
    pub async fn hold(&self, name: &Name, replace: bool) -> Result<Option<HeldSnapshot>> {
        let Some(entry) = self.local.get(name) else { return Ok(None) };
        self.check_free(name, replace)?;
        Ok(Some(HeldSnapshot { _saving: entry.saving.clone().lock_owned().await, entry }))
    }

    /// Deletes the result of [`Self::hold`], once the store has the snapshot that replaces it.
    pub async fn replace(&self, held: Option<HeldSnapshot>) -> Result<()> {
        let Some(held) = held else { return Ok(()) };
        self.local.erase(&held.entry).await
    }

    /// Its forks are not affected.
    pub async fn delete(&self, name: &Name) -> Result<()> {
        self.local.delete(name).await.map(drop)
    }

    /// Returns whether there was such a template.
    pub(crate) async fn delete_template(&self, name: &Name) -> Result<bool> {
        self.templates.delete(name).await
    }

    /// Uploads the snapshot if only this node has it. With `replace`, the store may have the name. It
    /// returns false if the snapshot was deleted or replaced before it was saved.
    pub async fn persist(&self, name: &Name, replace: bool) -> Result<bool> {
        let Some(entry) = self.local.get(name) else { return Ok(true) };
        self.uploader.upload(&entry, replace).await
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
}

fn describe(entry: &Entry) -> LocalSnapshot {
    LocalSnapshot {
        name: entry.description.name.clone(),
        head: State::without_record(entry.capture.contents.clone()).head,
        is_uploading: entry.description.kind == Kind::Uploading,
        replaces: entry.description.replaces,
        unsaved_bytes: entry.capture.unsaved_bytes,
        error: entry.error.lock().clone(),
    }
}
