//! The engine and its store, and the locks under which operations use them.

mod choice;
pub mod drained;

use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use choice::{StoreChoice, audit_command, init_store, still_in_use, system_host};
use mica_api::types::StoreInfo;
use mica_bucket::Options;
use mica_engine::files::SystemFiles;
use mica_engine::{Cache, CallHandler, Engine, EngineOptions, PeerOptions};
use mica_format::Name;
use mica_format::record::Holder;
use mica_store::host::Host;
use mica_store::{Store, Subject};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard};

use crate::audit::Audit;
use crate::failure::Result;
use crate::locks::{Guard, LockMap};
use crate::root::{KnownStore, NodeFile, Root, RootLock};

/// How long a change of the store waits for running operations to end.
const SWITCH_PATIENCE: Duration = Duration::from_secs(2);

pub struct Storage {
    root: Root,
    root_lock: RootLock,
    host: Arc<dyn Host>,
    audit: Audit,
    settings: EngineSettings,
    node_file: Mutex<NodeFile>,
    names: LockMap<Subject>,
    /// The engine for another store gets this too.
    call_handler: OnceLock<Arc<dyn CallHandler>>,
    /// Every operation holds this for reading, so the store changes only while none runs.
    engine: RwLock<Engine>,
}

/// What stays the same when the node opens an engine on another store.
pub struct EngineSettings {
    pub cache: Arc<Cache>,
    pub holder: Holder,
    pub log_limit_bytes: u64,
    pub ephemeral_quota_bytes: u64,
    pub checkpoint_interval: Duration,
    pub peers: Option<PeerOptions>,
}

/// The engine, held together with the locks of some names. No other operation on those names runs.
pub struct Locked<'a> {
    engine: RwLockReadGuard<'a, Engine>,
    _names: Vec<Guard>,
}

impl Deref for Locked<'_> {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl EngineSettings {
    async fn open(&self, root: &Root, store: Store) -> Result<Engine> {
        let options = EngineOptions {
            store,
            files: Arc::new(SystemFiles),
            cache: self.cache.clone(),
            dir: root.disks(),
            holder: self.holder.clone(),
            log_limit_bytes: self.log_limit_bytes,
            checkpoint_interval: self.checkpoint_interval,
        };
        let engine = Engine::open_with_peers(options, self.peers.clone()).await?;
        engine.set_ephemeral_quota(self.ephemeral_quota_bytes);
        drained::apply(root, &engine).await;
        Ok(engine)
    }
}

impl Storage {
    /// Opens the engine, which resumes the disks in the root.
    pub async fn open(
        root: Root,
        root_lock: RootLock,
        node_file: NodeFile,
        host: Arc<dyn Host>,
        settings: EngineSettings,
        store: Store,
    ) -> Result<Self> {
        let engine = RwLock::new(settings.open(&root, store).await?);
        let (node_file, names) = (Mutex::new(node_file), LockMap::default());
        let (call_handler, audit) = (OnceLock::new(), Audit::new(&root, host.clone()));
        Ok(Self { root, root_lock, host, audit, settings, node_file, names, call_handler, engine })
    }

    pub fn audit(&self) -> &Audit {
        &self.audit
    }

    /// Passes the calls of other nodes to `handler`.
    pub async fn answer_calls(&self, handler: Arc<dyn CallHandler>) {
        let _ = self.call_handler.set(handler.clone());
        self.engine().await.peers().answer_calls(handler);
    }

    /// Returns the engine without locking any name. See [`crate::locks`] for the order.
    pub async fn engine(&self) -> RwLockReadGuard<'_, Engine> {
        self.engine.read().await
    }

    /// Waits until no other operation runs on any of the names.
    pub async fn lock(&self, subjects: &[Subject]) -> Locked<'_> {
        let mut subjects = subjects.to_vec();
        subjects.sort();
        subjects.dedup();
        let mut names = Vec::new();
        for subject in subjects {
            names.push(self.names.lock(subject).await);
        }
        Locked { engine: self.engine().await, _names: names }
    }

    /// Also locks the other members of its group that are attached here, since they move together.
    pub async fn lock_disk(&self, name: &Name) -> Locked<'_> {
        let others = self.engine().await.groups().others(name);
        let names = others.iter().map(|disk| disk.name()).chain([name]);
        let subjects: Vec<_> = names.map(Subject::disk).collect();
        self.lock(&subjects).await
    }

    /// Returns the present store. It holds no lock, so the node may move to another meanwhile.
    pub async fn store(&self) -> Store {
        self.engine().await.store().clone()
    }

    /// Records that the node is in use again. A failure costs others only a choice of mirror.
    pub fn end_drain(&self, engine: &Engine) {
        if let Err(error) = drained::clear(&self.root, engine) {
            tracing::error!("this node stays drained: {error}");
        }
    }

    pub fn known_store(&self) -> Option<KnownStore> {
        self.node_file.lock().store.clone()
    }

    /// Moves the node to another store, which it may `create`. It fails while a disk is attached or
    /// an operation runs.
    pub async fn switch(&self, url: &str, options: Options, create: bool) -> Result<StoreInfo> {
        let old = self.store().await;
        let is_in_use = || self.root.is_bound_to_store();
        if is_in_use() {
            return Err(if url == old.url() && options.key.is_some() {
                mica_store::Error::NotEncrypted(url.into()).into()
            } else {
                still_in_use(&old.url())
            });
        }
        let choice = StoreChoice::new(&self.root, Some(url), options)?;
        let created = create && choice.init(&choice.store(&self.host, None)?).await?;
        let (store, known) = choice.open(&self.host, false).await?;
        let info = StoreInfo { store: store.url().into(), id: known.id.clone(), created };
        let engine = tokio::time::timeout(SWITCH_PATIENCE, self.engine.write()).await;
        let Some(mut engine) = engine.ok().filter(|_| !is_in_use()) else {
            return Err(still_in_use(&old.url()));
        };
        // The engine opens first, because the node file must never name a store that is not in use.
        let opened = self.settings.open(&self.root, store).await?;
        let mut file = self.node_file.lock().clone();
        file.store = Some(known);
        self.root.save(&self.root_lock, &file)?;
        *self.node_file.lock() = file;
        if let Some(handler) = self.call_handler.get() {
            opened.peers().answer_calls(handler.clone());
        }
        *engine = opened;
        Ok(info)
    }
}
