//! Making a node of a root and a config.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_engine::files::SystemFiles;
use mica_engine::settings::DEFAULT_INTERVAL;
use mica_engine::{Cache, Engine};
use mica_format::Id;
use mica_format::record::Holder;
use mica_queue::Queues;
use mica_store::Store;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};

use super::{CacheLock, ClassFile, Node, Parts};
use crate::bill::Prices;
use crate::caller::Group;
use crate::config::{Config, Limits};
use crate::device::Devices;
use crate::keeper::Keeper;
use crate::root::{KnownStore, Root, RootLock};
use crate::stores::{Choice, still_in_use, system_host};
use crate::{Error, ErrorKind, Result};

const RELEASE_PATIENCE: Duration = Duration::from_secs(2);
const DEFAULT_MOUNT_ROOTS: [&str; 3] = ["/mnt", "/srv", "/media"];

/// All of a node that can be had while another daemon still serves the root.
pub struct Prepared {
    root: Root,
    store: Store,
    known: KnownStore,
    parts: Parts,
    group: Group,
    mount_roots: Vec<PathBuf>,
    prices: Prices,
    /// Whether there is such a daemon to fall back on.
    is_successor: bool,
}

/// A tenth of the filesystem at `path`, within reason.
fn default_bytes(path: &Path, most: u64) -> u64 {
    let stats = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    (stats.map_or(0, |stats| stats.f_blocks * stats.f_frsize) / 10).clamp(16 << 20, most)
}

impl Prepared {
    pub async fn new(
        root: &Root,
        config: Config,
        limits: Limits,
        is_successor: bool,
    ) -> Result<Self> {
        let (host, limits) = (system_host()?, limits.or(config.limits));
        let group = Group::find(config.group.as_deref())?;
        let choice = Choice::new(root, config.store.as_deref(), config.access)?;
        let (store, known) = choice.open(&host, root.has_disks()).await?;
        if is_successor {
            let folders = std::fs::read_dir(root.disks()).and_then(Iterator::collect);
            let folders: Vec<_> = folders.map_err(Error::file("read", &root.disks()))?;
            for folder in folders.iter().map(|entry| entry.path()) {
                // The old daemon may be detaching it.
                Engine::check_folder(&SystemFiles, &folder)
                    .or_else(|error| if folder.is_dir() { Err(error) } else { Ok(()) })?;
            }
        }
        // What the old daemon does to the cache from here on costs only misses.
        let cache_dir = limits.cache_dir.unwrap_or_else(|| root.path().join("cache"));
        let cache_bytes = limits.cache_size.unwrap_or_else(|| default_bytes(&cache_dir, 100 << 30));
        let line_bytes = limits.cache_line.unwrap_or(Cache::DEFAULT_LINE_BYTES);
        let cache_lock = CacheLock::take(root, &cache_dir)?;
        let cache = Arc::new(Cache::open(&SystemFiles, &cache_dir, cache_bytes, line_bytes)?);
        let parts = Parts {
            class_file: Arc::new(ClassFile::new(root, cache.clone())),
            cache,
            _cache_lock: cache_lock,
            cache_dir,
            holder: Holder {
                node: Id::default(),
                host: rustix::system::uname().nodename().to_string_lossy().into(),
            },
            log_limit_bytes: limits
                .log_limit
                .unwrap_or_else(|| default_bytes(root.path(), 16 << 30)),
            checkpoint_interval: limits.checkpoint_interval.unwrap_or(DEFAULT_INTERVAL),
            host,
        };
        let mount_roots =
            config.mount_roots.unwrap_or_else(|| DEFAULT_MOUNT_ROOTS.map(PathBuf::from).into());
        Ok(Self {
            root: root.clone(),
            store,
            known,
            parts,
            group,
            mount_roots,
            prices: config.prices,
            is_successor,
        })
    }
}

impl Node {
    /// Offers the disks that were attached when the last daemon ended.
    pub async fn open(prepared: Prepared, lock: RootLock) -> Result<Self> {
        let Prepared { root, store, known, mut parts, group, mount_roots, prices, is_successor } =
            prepared;
        let mut file = root.identify(&lock, parts.host.new_id().to_string())?;
        // The old daemon may have attached a disk since the store was chosen.
        if root.has_disks() && file.store.as_ref().is_some_and(|old| old.id != known.id) {
            return Err(still_in_use(&"another store"));
        }
        parts.holder.node = file.id()?;
        file.store = Some(known);
        root.save(&lock, &file)?;
        parts.class_file.restore(&lock, &parts.cache_dir);

        let cannot = |what: &'static str| {
            move |error| ErrorKind::Failed.error(format!("cannot {what}: {error}."))
        };
        let queues = Queues::start(&tokio::runtime::Handle::current());
        let queues = Arc::new(queues.map_err(cannot("start the queue threads"))?);
        let (keeper, kept) =
            Keeper::open(&root, &file.node).map_err(cannot("reach the last daemon's keeper"))?;
        let (node, host, rings) = (file.node.clone(), parts.host.clone(), Mutex::default());
        let devices = Devices { node, group, host, queues, keeper, rings };
        let engine = parts.engine(&root, store).await?;
        if is_successor {
            devices.disks_left().iter().try_for_each(|name| engine.disk(name).map(drop))?;
        }
        let (offers, known_keys, departed, turns) = Default::default();
        let (file, engine) = (Mutex::new(file), RwLock::new(engine));
        let node = Self {
            root,
            lock,
            file,
            parts,
            engine,
            devices,
            offers,
            mount_roots,
            prices,
            volume_owed: Notify::new(),
            known_keys,
            departed,
            turns,
        };
        match node.resume_offers(kept, is_successor).await {
            Ok(()) => {
                // Guests are served by now. Whoever started this daemon expects the names to be free.
                node.engine().await.await_interrupted_operations(RELEASE_PATIENCE).await;
                Ok(node)
            }
            Err(error) => {
                // Its threads serve already, so the lock has to last as long as the process.
                std::mem::forget(node);
                Err(error)
            }
        }
    }
}
