//! The errors and the progress that a disk's status shows.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::Name;
use parking_lot::Mutex;

use crate::Error;

pub struct Health {
    name: Name,
    /// Why the last attempt to save failed. It stays until one succeeds.
    pub save_error: Mutex<Option<String>>,
    /// Why reads wait. It stays until one gets through.
    pub read_error: Mutex<Option<String>>,
    /// The last data that was found to be unreadable.
    pub damage: Mutex<Option<String>>,
    /// How much the running checkpoint or round of cleaning has dealt with.
    pub staged_bytes: AtomicU64,
}

impl Health {
    pub fn new(name: &Name) -> Self {
        let (save_error, read_error, damage, staged_bytes) = Default::default();
        Self { name: name.clone(), save_error, read_error, damage, staged_bytes }
    }

    pub fn has_save_error(&self) -> bool {
        self.save_error.lock().is_some()
    }

    /// Records how an attempt to save ended, and returns whether it is the first in a row to fail.
    pub fn record_save(&self, error: Option<&Error>) -> bool {
        let error = error.map(|error| format!("the last checkpoint failed: {error}"));
        self.staged_bytes.store(0, Relaxed);
        let previous = std::mem::replace(&mut *self.save_error.lock(), error.clone());
        match (&previous, &error) {
            (None, Some(error)) => tracing::warn!("disk \"{}\": {error}", self.name),
            (Some(_), None) => tracing::info!("disk \"{}\": checkpoints work again", self.name),
            _ => {}
        }
        previous.is_none() && error.is_some()
    }

    pub fn report_damage(&self, damage: String) {
        if self.damage.lock().replace(damage.clone()).as_ref() != Some(&damage) {
            tracing::error!("disk \"{}\": {damage}", self.name);
        }
    }
}
