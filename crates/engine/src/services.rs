//! What all disks of a node share.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use mica_format::Name;
use mica_format::record::{Contents, Holder};
use mica_store::Store;
use mica_store::host::{Host, Work};
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::Instant;

use crate::events::MoveEvent;
use crate::fetch::RootReader;
use crate::files::Files;
use crate::journal::Journal;
use crate::log::{Budget, Layers, SegmentPool};
use crate::peers::{PeerOptions, Peers};
use crate::pins::Pins;
use crate::profile::{Profiles, ReadsByDisk};
use crate::snapshot_times::SnapshotTimes;
use crate::{Cache, Error, Event, Result};

/// A listener may fall this many events behind.
const EVENT_BACKLOG: usize = 4096;
/// Many writes may wait for a full filesystem, and the cache must not shrink once for each.
const SHRINK_PAUSE: Duration = Duration::from_millis(150);
/// This many requests keep an SSD busy. The flushes of guests have threads of their own.
const MAX_THREADS: usize = 128;

pub struct EngineOptions {
    pub store: Store,
    pub files: Arc<dyn Files>,
    pub cache: Arc<Cache>,
    /// Holds a folder for each attached disk. Beside it, `devices` lists the disks on devices, and
    /// `operations` lists what running operations hold in the store.
    pub dir: PathBuf,
    pub holder: Holder,
    pub log_limit_bytes: u64,
    pub checkpoint_interval: Duration,
}

pub(crate) struct Services {
    pub store: Store,
    pub files: Arc<dyn Files>,
    pub cache: Arc<Cache>,
    pub reader: Arc<RootReader>,
    pub budget: Arc<Budget>,
    /// The logs of ephemeral disks never drain, so they must not take room from those that do.
    pub ephemeral_budget: Arc<Budget>,
    /// The quota of each ephemeral disk that has none of its own. With 0, there is none.
    pub ephemeral_quota_bytes: AtomicU64,
    pub layers: Layers,
    pub pins: Pins,
    pub journal: Arc<Journal>,
    pub profiles: Profiles,
    pub reads: ReadsByDisk,
    pub snapshot_times: Arc<SnapshotTimes>,
    pub peers: Arc<Peers>,
    pub holder: Holder,
    pub checkpoint_interval: Duration,
    pub events: broadcast::Sender<(Name, Event)>,
    pub move_events: broadcast::Sender<(Name, MoveEvent)>,
    threads: Arc<dyn Host>,
    cache_shrunk_at: Mutex<Option<Instant>>,
}

impl Services {
    pub fn open(options: EngineOptions, peers: Option<PeerOptions>) -> Result<Self> {
        let EngineOptions { store, files, cache, holder, .. } = options;
        cache.start(&files);
        let peers = Arc::new(Peers::new(&store, &holder, peers));
        let reader = Arc::new(RootReader::new(&store, cache.clone(), peers.clone()));
        let budget = Arc::new(Budget::new(options.log_limit_bytes));
        let journal_dir = options.dir.with_file_name("operations");
        let (ephemeral_budget, pool_dir) =
            (Arc::new(budget.sibling()), options.dir.with_file_name("segments"));
        let pool = SegmentPool::open(files.clone(), pool_dir.clone(), ephemeral_budget.clone());
        Ok(Self {
            ephemeral_quota_bytes: 0.into(),
            ephemeral_budget,
            layers: Layers::new(pool.map_err(Error::file(&pool_dir))?),
            journal: Journal::open(files.clone(), journal_dir.clone(), store.clone())
                .map_err(Error::file(&journal_dir))?,
            peers,
            pins: Pins::new(&store, &holder),
            profiles: Profiles::new(&store, reader.clone(), cache.clone()),
            reads: ReadsByDisk::default(),
            snapshot_times: Arc::default(),
            threads: store.host().clone().limited_to(MAX_THREADS),
            store,
            files,
            cache,
            reader,
            budget,
            holder,
            checkpoint_interval: options.checkpoint_interval,
            events: broadcast::Sender::new(EVENT_BACKLOG),
            move_events: broadcast::Sender::new(EVENT_BACKLOG),
            cache_shrunk_at: Mutex::default(),
        })
    }

    /// Starts `work` on a thread that may wait for the SSD.
    pub fn blocking<T, F>(&self, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        self.threads.run(Work::Blocking, work)
    }

    /// Sleeps for about `pause`, so that nodes which failed together do not retry together.
    pub async fn back_off(&self, pause: Duration) {
        tokio::time::sleep(self.store.host().jitter(pause)).await;
    }

    pub fn announce(&self, disk: &Name, event: Event) {
        let _ = self.events.send((disk.clone(), event));
    }

    /// The description of a disk or a snapshot that is created now.
    pub fn new_contents(&self) -> Contents {
        let host = self.store.host();
        Contents { uuid: host.new_id(), created_ms: host.wall_ms(), ..Contents::default() }
    }

    /// Loads the cache's index, a shard at a time, so that few requests have to.
    pub async fn load_cache(&self) {
        loop {
            let cache = self.cache.clone();
            if !self.blocking(move || cache.load_next()).await {
                return;
            }
        }
    }

    /// Shrinks the cache, because a log has found their filesystem full.
    pub async fn shrink_cache(&self) {
        {
            let mut shrunk_at = self.cache_shrunk_at.lock();
            if shrunk_at.is_some_and(|at| at.elapsed() <= SHRINK_PAUSE) {
                return;
            }
            *shrunk_at = Some(Instant::now());
        }
        let cache = self.cache.clone();
        self.blocking(move || cache.make_room()).await;
    }
}
