//! The snapshots and templates that this node keeps, by name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use mica_format::Name;
use parking_lot::Mutex;

use super::Capture;
use super::entry::{Description, Entry};
use crate::services::Services;
use crate::{Error, Result};

/// Each entry has a folder of its own in `dir`.
pub struct Table {
    services: Arc<Services>,
    dir: PathBuf,
    entries: Mutex<BTreeMap<Name, Arc<Entry>>>,
    next_number: AtomicU64,
    /// Whether a folder could not be read, so that nobody knows which segments it needs.
    pub has_unreadable: bool,
}

impl Table {
    /// It deletes the entries that were replaced, and those that `keeps` refuses.
    pub fn open(
        services: Arc<Services>,
        dir: PathBuf,
        keeps: impl Fn(&Entry) -> bool,
    ) -> Result<Self> {
        let (mut found, mut has_unreadable) = (Vec::new(), false);
        for name in services.files.list_if_present(&dir).map_err(Error::file(&dir))? {
            let folder = dir.join(name);
            match Entry::load(&services, &folder) {
                Ok(entry) => found.extend(entry),
                Err(cause) => {
                    tracing::error!("the snapshot in {} is unusable: {cause}", folder.display());
                    has_unreadable = true;
                }
            }
        }
        found.sort_by_key(|entry| entry.description.number);
        let next_number = found.last().map_or(0, |it| it.description.number + 1).into();
        let mut entries = BTreeMap::new();
        for entry in found {
            let needless = match keeps(&entry) {
                true => entries.insert(entry.description.name.clone(), entry),
                false => Some(entry),
            };
            // The next start finds the folder again, and then needs its layer.
            if let Some(entry) = needless.filter(|it| it.erase(&services).is_err()) {
                std::mem::forget(entry);
            }
        }
        Ok(Self { services, dir, entries: entries.into(), next_number, has_unreadable })
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Entry>> {
        self.entries.lock().get(name).cloned()
    }

    pub fn count(&self) -> usize {
        self.entries.lock().len()
    }

    /// Returns the entries from old to new.
    pub fn all(&self) -> Vec<Arc<Entry>> {
        let mut entries: Vec<_> = self.entries.lock().values().cloned().collect();
        entries.sort_by_key(|entry| entry.description.number);
        entries
    }

    /// Gives the description its number, and replaces any entry of its name. The new one survives a
    /// power cut by the time this returns.
    pub async fn create(
        &self,
        mut description: Description,
        capture: Capture,
    ) -> Result<Arc<Entry>> {
        description.number = self.next_number.fetch_add(1, SeqCst);
        let (services, name) = (self.services.clone(), description.name.clone());
        let dir = self.dir.join(services.store.host().new_id().to_string());
        let create =
            move || Entry::create(&services, &dir, description, capture).map_err(Error::file(&dir));
        let entry = self.services.blocking(create).await?;
        let replaced = self.entries.lock().insert(name.clone(), entry.clone());
        if let Some(replaced) = replaced
            && let Err(error) = self.erase(&replaced).await
        {
            tracing::warn!("the old snapshot \"{name}\" stays until a restart: {error}");
            std::mem::forget(replaced);
        }
        Ok(entry)
    }

    pub async fn erase(&self, entry: &Arc<Entry>) -> Result<()> {
        let (services, erased) = (self.services.clone(), entry.clone());
        let erase = self.services.blocking(move || erased.erase(&services));
        erase.await.map_err(Error::file(&self.dir))?;
        let (mut entries, name) = (self.entries.lock(), &entry.description.name);
        if entries.get(name).is_some_and(|it| Arc::ptr_eq(it, entry)) {
            entries.remove(name);
        }
        Ok(())
    }

    /// Returns whether there was such an entry.
    pub async fn delete(&self, name: &Name) -> Result<bool> {
        let Some(entry) = self.get(name) else { return Ok(false) };
        self.erase(&entry).await.map(|()| true)
    }
}
