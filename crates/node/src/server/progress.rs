//! How far an operation has come.

use std::sync::Arc;

use mica_api::types::Progress;
use mica_engine::Disk;
use mica_store::Store;
use parking_lot::Mutex;

type Reading = Arc<dyn Fn() -> Progress + Send + Sync>;

/// A route tells its meter what to measure, and whoever asks about the operation reads it.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<Option<Reading>>>);

impl Meter {
    fn set(
        &self,
        unit: &'static str,
        total: Option<u64>,
        done: impl Fn() -> u64 + Send + Sync + 'static,
    ) {
        *self.0.lock() =
            Some(Arc::new(move || Progress { done: done(), total, unit: unit.into() }));
    }

    pub fn read(&self) -> Option<Progress> {
        let read = self.0.lock().clone()?;
        Some(read())
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }

    /// Measures how much of what the disks have unsaved now has been uploaded.
    pub fn watch_uploads(&self, disks: &[Arc<Disk>]) {
        let disks: Vec<_> = disks.iter().map(Arc::downgrade).collect();
        let left = move || {
            let statuses = disks.iter().filter_map(|disk| Some(disk.upgrade()?.status()));
            statuses.map(|it| it.unsaved_bytes.saturating_sub(it.staged_bytes)).sum::<u64>()
        };
        let total = left();
        self.set("bytes", Some(total), move || total.saturating_sub(left()));
    }

    /// Counts the node's requests to the store, for work whose size is not known.
    pub fn watch_requests(&self, store: Store) {
        let requests = move || store.tallies().iter().map(|it| it.requests).sum::<u64>();
        let before = requests();
        self.set("requests", None, move || requests() - before);
    }

    pub fn count_bytes(&self, progress: Arc<mica_store::Progress>) {
        self.set("bytes", None, move || progress.finished_bytes());
    }

    pub fn count_names(&self, done: u64, total: u64) {
        self.set("names", Some(total), move || done);
    }
}
