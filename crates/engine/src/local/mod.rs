//! The half of an attached disk that is the same for every backing.

mod appender;
mod cache_policy;
mod flush_queue;
mod health;
mod lifecycle;
mod pruner;
mod quota;
mod reclaimer;
mod save_lock;
mod settings;
mod slowdown;

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use appender::Appender;
use cache_policy::CachePolicy;
pub use cache_policy::Direction;
pub use flush_queue::FlushQueue;
use health::Health;
use lifecycle::Lifecycle;
pub use lifecycle::{Access, Phase};
use mica_block::IoError;
use mica_format::Name;
use mica_format::mirror::is_mirrored;
use mica_store::{Head, Subject};
use pruner::Pruner;
use quota::Quota;
pub use quota::QuotaStatus;
pub use reclaimer::{run as keep_reclaiming, sleep_until_some};
use save_lock::SaveLock;
pub use save_lock::{SaveGuard, SharedLock};
use settings::LiveSettings;

use crate::events::MoveEvent;
use crate::log::{BaseLayer, Log, LogOptions};
use crate::policy::Mode;
use crate::services::Services;
use crate::settings::Settings;
use crate::state::{State, StateCopies, StateFile, copies};
use crate::stats::{Count, Counters};
use crate::throttle::Throttle;
use crate::{Error, Event, Result};

/// A new ephemeral disk that nobody writes to is made durable after this long.
const DURABLE_AFTER: Duration = Duration::from_secs(1);

/// What the local half has to know of its backing.
pub struct BackingProperties {
    pub access: Access,
    pub default_mode: Mode,
    /// Marks the disk's lines in the cache.
    pub cache_owner: u64,
    /// Whether the backing sends more than a read asked for.
    pub reads_ahead: bool,
    /// Whether the disk can go on without its log, if the SSD fails while nothing is dirty.
    pub log_is_optional: bool,
    /// Whether the log opens with what is left, if flushed entries are gone.
    pub accepts_missing_entries: bool,
}

pub struct LocalDisk {
    pub name: Name,
    pub services: Arc<Services>,
    pub log: Arc<Log>,
    pub state: Arc<StateFile>,
    pub lifecycle: Arc<Lifecycle>,
    pub settings: Arc<LiveSettings>,
    pub appender: Appender,
    pub quota: Quota,
    pub cache_policy: CachePolicy,
    pub save_lock: SaveLock,
    pub flushes: FlushQueue,
    pub health: Health,
    pub counters: Counters,
    pub throttle: Throttle,
    pub pruner: Pruner,
}

impl LocalDisk {
    /// Opens the disk whose folder has `copies`. It waits for the SSD.
    pub fn open(
        services: &Arc<Services>,
        name: &Name,
        copies: StateCopies,
        mut state: State,
        backing: BackingProperties,
    ) -> io::Result<Arc<Self>> {
        let host = services.store.host();
        state.begin_run(services.holder.node, &**host);
        // A new ephemeral disk has to start quickly, and has nothing to lose yet.
        let is_durable = !state.is_ephemeral || state.generation > 0 || state.moving.is_some();
        if is_durable {
            copies.write(&mut state)?;
            copies.sync_folder(&*services.files)?;
        } else {
            copies.write_unsynced(&mut state)?;
        }
        if state.incoming().is_some() {
            crate::log::erase_files(&*services.files, &copies.dir)?;
        }

        let budget = if state.is_ephemeral { &services.ephemeral_budget } else { &services.budget };
        let options = LogOptions {
            dir: copies.dir.clone(),
            files: services.files.clone(),
            host: host.clone(),
            first_budget: budget.clone(),
            later_budget: OnceLock::new(),
            pool: Some(services.layers.pool.clone()),
            disk: state.head.contents.uuid,
            epoch: state.log_epoch,
            is_optional: backing.log_is_optional,
            accepts_missing_entries: backing.accepts_missing_entries,
        };
        let prepared = state.prepared.as_ref().map_or(0, |it| it.record.coverage.log_sequence);
        let layer = state.layer.as_ref().map(|it| BaseLayer {
            layer: services.layers.open(&it.segments),
            sequence: it.sequence,
            is_rollback: it.base.is_some(),
        });
        let log = Log::open(options, state.base(), state.covered, prepared, layer)?;
        let lifecycle = Arc::new(Lifecycle::new(name, log.clone(), backing.access, &state));
        let settings = Arc::new(LiveSettings {
            own: Settings::of(&state.description.settings).into(),
            is_mirrored: is_mirrored(&state.description).into(),
            default_mode: backing.default_mode,
            default_interval: services.checkpoint_interval,
            log: log.clone(),
        });
        let throttle = Throttle::new(settings.own.read().limits);
        Ok(Arc::new(Self {
            name: name.clone(),
            services: services.clone(),
            quota: Quota::new(services.clone(), log.clone(), lifecycle.clone(), &state.description),
            state: StateFile::new(services.clone(), log.clone(), copies, state, is_durable),
            appender: Appender::new(
                services.clone(),
                log.clone(),
                lifecycle.clone(),
                settings.clone(),
            ),
            cache_policy: CachePolicy::new(
                name,
                services.cache.clone(),
                settings.clone(),
                backing.cache_owner,
                backing.reads_ahead,
            ),
            log,
            lifecycle,
            settings,
            save_lock: SaveLock::default(),
            flushes: FlushQueue::new(),
            health: Health::new(name),
            counters: Counters::new(),
            throttle,
            pruner: Pruner::default(),
        }))
    }

    /// The background work that every disk has. It never ends.
    pub async fn run(&self) {
        tokio::join!(
            biased;
            reclaimer::run(&self.services, &self.log),
            self.make_durable_soon(),
            self.pruner.run(&self.services, &self.log, &self.state),
            self.quota.run(Subject::disk(&self.name), &self.state),
        );
    }

    async fn make_durable_soon(&self) {
        if !self.state.is_durable() {
            tokio::time::sleep(DURABLE_AFTER).await;
            // The lock keeps a detach from erasing the folder. A failure shows in the status.
            let _guard = self.save_lock.acquire().await;
            if self.lifecycle.phase() == Phase::Serving {
                let _ = self.state.make_durable().await;
            }
        }
    }

    pub fn head(&self) -> Head {
        self.state.get().head.clone()
    }

    /// Makes the size and the settings in the state take effect.
    pub fn apply_description(&self) {
        // The state stays locked, so that of two edits the later one is applied last.
        let description = &self.state.get().description;
        let settings = Settings::of(&description.settings);
        self.lifecycle.resize(description.root.size_bytes);
        *self.settings.own.write() = settings;
        self.settings.is_mirrored.store(is_mirrored(description), SeqCst);
        self.throttle.set(settings.limits);
        self.quota.apply(description);
        self.log.dirtied.notify_one();
        self.log.budget().room.notify_waiters();
    }

    /// Lets writes go on after a detach that has not stopped the disk.
    pub fn resume_writes(&self) {
        if self.lifecycle.phase() == Phase::Serving {
            self.log.set_paused(false);
            self.log.budget().room.notify_waiters();
        }
    }

    /// Fails for an incoming disk, since only its owner can save or change it.
    pub fn check_owned(&self) -> Result<()> {
        let Some(holder) = self.state.get().incoming().map(|it| it.from.clone()) else {
            return Ok(());
        };
        let subject = Subject::disk(&self.name);
        Err(mica_store::Error::Held { subject, holder, since_ms: 0 }.into())
    }

    /// Whether the last commit names a mirror, which has the flushed writes too.
    pub fn has_mirrored_log(&self) -> bool {
        self.state.get().claim.as_ref().is_some_and(|claim| claim.session().is_some())
    }

    /// The error says why the disk serves no I/O, and whether its mirror can help.
    pub fn check_running(&self) -> Result<()> {
        self.lifecycle.check_running().map_err(|error| match error {
            Error::Failed { name, cause } if self.has_mirrored_log() => {
                let cause = format!("{cause}. Its mirror has a copy of the flushed writes, so first try a failover on another node");
                Error::Failed { name, cause }
            }
            error => error,
        })
    }

    pub fn announce(&self, event: Event) {
        self.services.announce(&self.name, event);
    }

    pub fn announce_move(&self, event: MoveEvent) {
        let _ = self.services.move_events.send((self.name.clone(), event));
    }

    /// Makes every write so far survive a power cut of this node.
    pub async fn sync_log(&self) -> Result<()> {
        let log = self.log.clone();
        self.services.blocking(move || log.sync()).await.or_else(|_| self.lifecycle.check_running())
    }

    /// Runs `work` for the holder of the save lock. If a hand-over or a rollback needs that lock, it
    /// fails with [`Error::Leaving`]. The caller may try again if the disk still runs.
    pub async fn preemptible<T, E: Into<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T> {
        match self.save_lock.unless_preempted(work).await {
            Some(done) => done.map_err(Into::into),
            None => Err(Error::Leaving(self.name.clone())),
        }
    }

    /// Whether the log is so full that it should be saved early.
    pub fn is_under_pressure(&self) -> bool {
        let (unsaved, max_bytes) = (self.log.unsaved(), self.settings.own.read().max_unsaved_bytes);
        unsaved.bytes >= max_bytes.unwrap_or(u64::MAX) / 2
            || self.appender.slowdown.is_slowed()
            || self.log.budget().is_under_pressure(self.log.held_bytes(), unsaved.extents)
    }

    /// Whether the cache mode makes a flush wait until the backing has what is in the log.
    pub fn flush_needs_save(&self) -> bool {
        self.settings.mode().waits() && !self.lifecycle.is_ephemeral() && self.log.is_dirty()
    }

    /// Answers the next batch of queued flushes with the outcome of `flush`.
    pub async fn serve_flushes(&self, flush: impl Future<Output = Result<()>>) {
        self.flushes.serve(async { flush.await.map_err(|it| self.report_failed_flush(&it)) }).await;
    }

    pub fn report_failed_flush(&self, error: &Error) -> IoError {
        // The status names corrupt pages already, for as long as they last.
        if !matches!(error, Error::Unreadable { .. }) {
            self.health.report_damage(format!("a flush failed: {error}"));
        }
        self.counters.add(0, Count::WriteErrors, 1);
        IoError::Failed
    }

    /// Shows the outcome of a save in the status, and returns it.
    pub fn record_save(&self, outcome: Result<()>) -> Result<()> {
        self.appender.slowdown.set_failing(outcome.is_err());
        if self.health.record_save(outcome.as_ref().err()) {
            // The background task takes over the retries.
            self.log.dirtied.notify_one();
        }
        outcome
    }

    /// Stops the disk for good, and deletes its folder with all that is unsaved.
    pub async fn erase(&self, _: &SaveGuard<'_>) -> Result<()> {
        self.lifecycle.begin_leaving();
        // If the SSD cannot take this, erasing still leaves no log without its state.
        let _ = self.state.update(|state| state.is_detached = true).await;
        let (log, files, dir) =
            (self.log.clone(), self.services.files.clone(), self.state.dir.clone());
        let erase = move || {
            log.forget();
            copies::erase(&*files, &dir).map_err(Error::file(&dir))
        };
        self.services.blocking(erase).await
    }

    pub fn finish_detach(&self) {
        self.lifecycle.finish_leaving();
        self.announce(Event::Detached);
    }
}
