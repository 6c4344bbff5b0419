//! Garbage collection as a node runs it: compaction first, so that there is more to delete.

use std::time::Duration;

use mica_format::Space;
use mica_store::gc::{Options, Report, Retention};

use crate::journal::Target;
use crate::policy::Mode;
use crate::settings::{DEFAULT_INTERVAL, Settings};
use crate::{Engine, Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct GcOptions {
    pub grace: Duration,
    /// Replaces the default retention, never a disk's own.
    pub keep: Option<Duration>,
    pub dry_run: bool,
    pub force: bool,
}

impl Engine {
    /// Returns what it deleted, and how many disks it compacted.
    pub async fn collect(&self, options: GcOptions) -> Result<(Report, u64)> {
        let busy = |_| mica_store::Error::Collecting(self.holder().clone());
        let _only_run = self.collecting.try_lock().map_err(busy)?;
        let mut compacted = 0;
        for subject in
            if options.dry_run { Vec::new() } else { self.store().subjects(Space::Disk).await? }
        {
            match self.compact(&subject.name).await {
                Ok(any) => compacted += u64::from(any),
                Err(Error::Store(error)) if error.is_transient() => return Err(error.into()),
                Err(Error::Store(
                    mica_store::Error::NotFound(_) | mica_store::Error::Held { .. },
                )) => {}
                // That is no reason not to collect.
                Err(error) => tracing::warn!("{subject} was not compacted: {error}"),
            }
        }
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
        let operation = self.node.journal.begin(Target::Gc).await;
        Ok((operation.store.collect(self.holder(), &options).await?, compacted))
    }
}
