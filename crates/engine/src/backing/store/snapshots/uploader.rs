//! Uploading the snapshots of a table, on request or in the background.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, stream};
use mica_format::Name;
use mica_store::Subject;
use tokio::sync::{Notify, broadcast};

use super::entry::{Description, Entry, Kind};
use super::save::save;
use super::table::Table;
use crate::backing::store::checkpointer::Backoff;
use crate::services::Services;
use crate::{Error, Result};

const UPLOADS_AT_ONCE: usize = 4;
const EVENT_BACKLOG: usize = 4096;
const NAME_IS_TAKEN: &str = "the store has another snapshot of that name. To overwrite that one, persist this one as a replacement.";

/// A snapshot of `disk` has reached the store, unless there is an `error`.
#[derive(Clone, Debug)]
pub struct SnapshotEvent {
    pub disk: Name,
    pub snapshot: Name,
    pub error: Option<String>,
}

pub struct Uploader {
    services: Arc<Services>,
    table: Arc<Table>,
    /// This is notified when the table gets a snapshot to upload.
    pub has_work: Notify,
    pub events: broadcast::Sender<SnapshotEvent>,
}

fn is_name_taken(error: &Error) -> bool {
    matches!(error, Error::Store(mica_store::Error::Exists(_)))
}

impl Uploader {
    pub fn new(services: Arc<Services>, table: Arc<Table>) -> Self {
        let events = broadcast::Sender::new(EVENT_BACKLOG);
        Self { services, table, has_work: Notify::new(), events }
    }

    /// Returns false if the snapshot was deleted or replaced before it was saved.
    pub async fn upload(&self, entry: &Arc<Entry>, replace: bool) -> Result<bool> {
        let Entry { description: Description { name, disk, replaces, .. }, capture, .. } = &**entry;
        let (_one_at_a_time, subject) = (entry.saving.lock().await, Subject::snapshot(name));
        let new = capture.contents.clone();
        let saved = tokio::select! {
            biased;
            _ = entry.is_deleted.wait() => return Ok(entry.is_saved.load(SeqCst)),
            saved = Box::pin(save(&self.services, capture, &subject, new, replace || *replaces)) => saved,
        };
        entry.is_saved.fetch_or(saved.is_ok(), SeqCst);
        let outcome = async { saved.map(|_| self.table.erase(entry))?.await }.await;
        let describe = |it| if is_name_taken(it) { NAME_IS_TAKEN.into() } else { it.to_string() };
        let error = outcome.as_ref().err().map(describe);
        let had_failed = std::mem::replace(&mut *entry.error.lock(), error.clone()).is_some();
        if let Some(disk) = disk.clone().filter(|_| error.is_none() || !had_failed) {
            error.iter().for_each(|it| tracing::warn!("snapshot \"{name}\" is not saved: {it}"));
            let _ = self.events.send(SnapshotEvent { disk, snapshot: name.clone(), error });
        }
        outcome.map(|()| true)
    }

    /// It never returns.
    pub async fn run(&self) {
        let mut backoff = Backoff::default();
        loop {
            let mut due = self.table.all();
            due.retain(|it| it.description.kind == Kind::Uploading);
            // A name that is taken stays so, until someone deletes one of the two snapshots.
            let needs_retry = |entry: Arc<Entry>| async move {
                let is_final = |it: &Error| is_name_taken(it) || matches!(it, Error::Protected(_));
                self.upload(&entry, false).await.is_err_and(|it| !is_final(&it))
            };
            let uploads = stream::iter(due).map(needs_retry).buffer_unordered(UPLOADS_AT_ONCE);
            if uploads.boxed().collect::<Vec<_>>().await.contains(&true) {
                self.services.back_off(backoff.next_pause()).await;
            } else {
                backoff = Backoff::default();
                self.has_work.notified().await;
            }
        }
    }
}
