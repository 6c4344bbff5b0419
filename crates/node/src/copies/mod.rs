//! Copying the node's store to another.

mod opening;
mod report;

use std::collections::HashMap;
use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::{CopyActivity, CopyStore};
use mica_bucket::Options;
use mica_format::record::{Holder, Point};
use mica_format::{Id, Space};
use mica_store::copy::{self, Run, Selector};
use mica_store::host::Host;
use mica_store::{Head, Progress, Store, Subject};
use opening::Opener;
pub use opening::check_destination;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::failure::{Failure, Result};

/// A listener that is this many events behind is cut off.
const EVENTS: usize = 4096;

/// A name has been copied at a point, or could not be.
#[derive(Clone)]
pub struct CopyEvent {
    pub subject: Subject,
    pub outcome: Result<Point>,
}

pub struct Copies {
    opener: Opener,
    runs: Mutex<Runs>,
    events: broadcast::Sender<CopyEvent>,
}

#[derive(Default)]
struct Runs {
    /// The progress of each run that is under way, by the id of its destination.
    running: HashMap<Id, Arc<Progress>>,
    ended: CopyActivity,
}

/// While it exists, no other run of this node copies to the same store.
struct Running<'a> {
    runs: &'a Mutex<Runs>,
    destination: Id,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut runs = self.runs.lock();
        let progress = runs.running.remove(&self.destination);
        runs.ended.bytes += progress.map_or(0, |it| it.finished_bytes());
    }
}

impl Copies {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self {
            opener: Opener::new(host),
            runs: Mutex::default(),
            events: broadcast::Sender::new(EVENTS),
        }
    }

    pub fn listen(&self) -> broadcast::Receiver<CopyEvent> {
        self.events.subscribe()
    }

    pub fn activity(&self) -> CopyActivity {
        let Runs { running, ended } = &*self.runs.lock();
        let bytes = ended.bytes + running.values().map(|it| it.finished_bytes()).sum::<u64>();
        CopyActivity { running: running.len() as u64, bytes, ..*ended }
    }

    /// Copies from `source`, and counts the bytes in `progress`.
    pub async fn run(
        &self,
        source: &Store,
        holder: &Holder,
        request: CopyStore<Options>,
        progress: Arc<Progress>,
    ) -> Result<report::Report> {
        let outcome = self.copy(source, holder, request, progress).await;
        let ended = &mut self.runs.lock().ended;
        match &outcome {
            Ok(report) if report.is_ok() => ended.succeeded += 1,
            _ => ended.failed += 1,
        }
        outcome
    }

    async fn copy(
        &self,
        source: &Store,
        holder: &Holder,
        request: CopyStore<Options>,
        progress: Arc<Progress>,
    ) -> Result<report::Report> {
        let names = request.names.iter().map(|name| parse_selector(name)).collect::<Result<_>>()?;
        let (history, delete) = (request.history, request.delete);
        let retention_of = |it: &mica_format::record::Contents| {
            mica_engine::settings::Settings::of(&it.settings).retain
        };
        let options = copy::Options { names, history, delete, retention_of: Some(retention_of) };
        source.open().await?;
        let (destination, created) = self.opener.open(request, source.key().copied()).await?;
        let store = destination.store();
        let _running = self.begin(store.open().await?.id, store.url(), &progress)?;
        let announce = |subject: &Subject, outcome| {
            let _ = self.events.send(CopyEvent { subject: subject.clone(), outcome });
        };
        let on_copied = |subject: &Subject, head: &Head| announce(subject, Ok(head.id.point()));
        let (destination, on_copied) = (&*destination, &on_copied);
        let run = Run {
            source,
            destination,
            holder,
            options: &options,
            progress: progress.clone(),
            on_copied,
        };
        let outcomes = Box::pin(run.copy()).await.map_err(report::explain_error)?;
        for (subject, outcome) in &outcomes {
            if let Some(failure) = report::explain(subject, outcome) {
                tracing::warn!("{subject} was not copied to {}: {failure}", store.url());
                announce(subject, Err(failure));
            }
        }
        let bytes = progress.finished_bytes();
        Ok(report::Report { store: store.url().into(), created, bytes, outcomes })
    }

    fn begin(&self, destination: Id, url: &str, progress: &Arc<Progress>) -> Result<Running<'_>> {
        let running = &mut self.runs.lock().running;
        if running.contains_key(&destination) {
            return Err(Failure::new(
                ErrorKind::Conflict,
                format!("this node is already copying to {url}. Wait for that copy to end."),
            ));
        }
        running.insert(destination, progress.clone());
        Ok(Running { runs: &self.runs, destination })
    }
}

fn parse_selector(text: &str) -> Result<Selector> {
    let (space, name) = match text.split_once(':') {
        Some(("disk", name)) => (Some(Space::Disk), name),
        Some(("snapshot", name)) => (Some(Space::Snapshot), name),
        _ => (None, text),
    };
    Ok(Selector { space, name: name.parse()? })
}
