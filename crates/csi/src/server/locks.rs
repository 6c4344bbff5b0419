//! Running one call at a time for each volume or snapshot.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::Result;

/// Most calls end sooner, so a second one seldom has to be refused.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Locks {
    /// `subject` says what is locked, in words that fit into a message.
    pub async fn acquire(&self, subject: String) -> Result<OwnedSemaphorePermit> {
        let waited = tokio::time::timeout(PATIENCE, self.of(&subject).acquire_owned()).await;
        waited.ok().and_then(Result::ok).ok_or_else(|| {
            Status::aborted(format!(
                "an earlier call for {subject} is still running. It may be uploading. See `mica status`."
            ))
        })
    }

    fn of(&self, subject: &str) -> Arc<Semaphore> {
        let mut all = self.0.lock();
        if let Some(held) = all.get(subject).and_then(Weak::upgrade) {
            return held;
        }
        all.retain(|_, it| it.strong_count() > 0);
        let new = Arc::new(Semaphore::new(1));
        all.insert(subject.into(), Arc::downgrade(&new));
        new
    }
}
