//! A running node: its engine, the servers in front of its disks, and the turns that operations take.

mod cache_lock;
mod class_file;
mod open;
mod status;
mod store;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cache_lock::CacheLock;
use class_file::ClassFile;
use mica_engine::files::SystemFiles;
use mica_engine::{Cache, Engine, EngineOptions};
use mica_format::Name;
use mica_format::cipher::Secret;
use mica_format::record::Holder;
use mica_store::host::Host;
use mica_store::{Store, Subject};
pub use open::Prepared;
use parking_lot::Mutex;
pub(crate) use status::describe_interrupted;
use tokio::sync::{Notify, OwnedMutexGuard, RwLock, RwLockReadGuard};

use crate::Result;
use crate::api::types::Committed;
use crate::bill::Prices;
use crate::device::Devices;
use crate::offers::Offer;
use crate::root::{NodeFile, Root, RootLock};

pub struct Node {
    pub(crate) root: Root,
    lock: RootLock,
    file: Mutex<NodeFile>,
    parts: Parts,
    /// Every operation holds it for reading, so the store changes only while none runs.
    engine: RwLock<Engine>,
    pub(crate) devices: Devices,
    /// An error for a disk that is attached but could not be offered.
    pub(crate) offers: Mutex<BTreeMap<Name, Result<Offer>>>,
    pub(crate) mount_roots: Vec<PathBuf>,
    pub(crate) prices: Prices,
    /// Told when a volume could not be let go of.
    pub(crate) volume_owed: Notify,
    /// The keys that callers have shown to exist, besides the daemon's own.
    pub(crate) known_keys: Mutex<Vec<Secret>>,
    /// The last ephemeral disks that were detached, so that a repeated detach succeeds.
    pub(crate) departed: Mutex<VecDeque<Committed>>,
    turns: Mutex<HashMap<Turn, Weak<tokio::sync::Mutex<()>>>>,
}

/// What operations take turns for. Whoever needs several takes them in this order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Turn {
    Volume(Name),
    /// A disk's mount unit.
    Unit(Name),
    Name(Subject),
}

/// What an engine is made of, besides its store.
struct Parts {
    host: Arc<dyn Host>,
    cache: Arc<Cache>,
    cache_dir: PathBuf,
    _cache_lock: CacheLock,
    class_file: Arc<ClassFile>,
    holder: Holder,
    log_limit_bytes: u64,
    checkpoint_interval: Duration,
}

impl Parts {
    async fn engine(&self, root: &Root, store: Store) -> Result<Engine> {
        let options = EngineOptions {
            store,
            files: Arc::new(SystemFiles),
            cache: self.cache.clone(),
            dir: root.disks(),
            holder: self.holder.clone(),
            log_limit_bytes: self.log_limit_bytes,
            checkpoint_interval: self.checkpoint_interval,
        };
        Ok(Engine::open(options).await?)
    }
}

impl Node {
    pub(crate) async fn engine(&self) -> RwLockReadGuard<'_, Engine> {
        self.engine.read().await
    }

    /// Operations on one name take turns.
    pub(crate) async fn turn(&self, subject: Subject) -> OwnedMutexGuard<()> {
        self.take_turn(Turn::Name(subject)).await
    }

    pub(crate) async fn take_turn(&self, wanted: Turn) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&wanted).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(wanted, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub(crate) fn cache(&self) -> Arc<Cache> {
        self.parts.cache.clone()
    }

    pub(crate) fn class_file(&self) -> Arc<ClassFile> {
        self.parts.class_file.clone()
    }

    pub(crate) fn cache_dir(&self) -> &Path {
        &self.parts.cache_dir
    }
}
