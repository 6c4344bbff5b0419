//! Garbage collection as a node runs it: compaction first, so that there is more to delete.

use std::sync::Arc;
use std::time::Duration;

use mica_format::{Name, Space};
use mica_store::gc::{Options, Report, Retention};
use mica_store::{Error as StoreError, Subject, Summary};

use super::registry::Registry;
use crate::compact::{Compactor, ListedNames, Policy};
use crate::journal::Target;
use crate::policy::Mode;
use crate::services::Services;
use crate::settings::{DEFAULT_INTERVAL, Settings};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct GcOptions {
    pub grace: Duration,
    /// Replaces the default retention, but never a disk's own.
    pub keep: Option<Duration>,
    pub dry_run: bool,
    pub force: bool,
}

pub struct Collector {
    services: Arc<Services>,
    running: tokio::sync::Mutex<()>,
}

impl Collector {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, running: Default::default() }
    }

    pub async fn collect(&self, registry: &Registry, options: GcOptions) -> Result<(Report, u64)> {
        let Services { holder, journal, .. } = &*self.services;
        let _running =
            self.running.try_lock().map_err(|_| StoreError::Collecting(holder.clone()))?;
        let compacted = if options.dry_run { 0 } else { self.compact_all(registry).await? };
        let options = Options {
            grace: options.grace,
            retention: options
                .keep
                .map_or(Retention::DEFAULT, |all| Retention { all, ..Retention::default() }),
            retention_of: |contents| Settings::of(&contents.settings).retain,
            spacing_of: |contents| {
                let settings = Settings::of(&contents.settings);
                let waits = settings.caching.mode.is_some_and(Mode::waits);
                waits.then(|| settings.checkpoint_interval.unwrap_or(DEFAULT_INTERVAL))
            },
            dry_run: options.dry_run,
            force: options.force,
        };
        let operation = journal.begin(Target::Gc).await;
        Ok((operation.store.collect(holder, &options).await?, compacted))
    }

    /// Returns how many disks it compacted. A disk that needs no compaction costs no listing.
    async fn compact_all(&self, registry: &Registry) -> Result<u64> {
        let store = &self.services.store;
        let disks = store.summaries(Space::Disk, "").await?;
        let listed = ListedNames { disks, snapshots: store.summaries(Space::Snapshot, "").await? };
        let planner = Compactor::new(&self.services, Policy::THOROUGH).among(&listed);
        let mut compacted = 0;
        for Summary { subject, head, held } in &listed.disks {
            let compact = async {
                let is_due = registry.get(&subject.name)?.is_some_and(|it| it.writer().is_some())
                    || held.is_none() && planner.plan(subject, &head.contents).await?.is_some();
                if is_due { self.compact(registry, &subject.name).await } else { Ok(false) }
            };
            match compact.await {
                Ok(any) => compacted += u64::from(any),
                Err(Error::Store(error)) if error.is_transient() => return Err(error.into()),
                Err(Error::Store(StoreError::NotFound(_) | StoreError::Held { .. })) => {}
                Err(error) => tracing::warn!("{subject} was not compacted: {error}"),
            }
        }
        Ok(compacted)
    }

    pub async fn compact(&self, registry: &Registry, name: &Name) -> Result<bool> {
        let (compactor, mut steps) = (Compactor::new(&self.services, Policy::THOROUGH), 0);
        while match registry.get(name)?.filter(|disk| disk.writer().is_some()) {
            Some(disk) => disk.backing.compact(Policy::THOROUGH).await?,
            None => compactor.compact_detached(&Subject::disk(name)).await?,
        } {
            steps += 1;
        }
        Ok(steps > 0)
    }
}
