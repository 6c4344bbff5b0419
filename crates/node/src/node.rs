//! A running node: its engine, and the servers in front of its disks.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_engine::files::SystemFiles;
use mica_engine::{Cache, Engine, EngineOptions};
use mica_format::cipher::Secret;
use mica_format::record::Holder;
use mica_format::{Id, Name};
use mica_nbd::{Queues, Server};
use mica_store::host::{Host, Work};
use mica_store::{Store, Subject};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, RwLock, RwLockReadGuard};

use crate::access::Options;
use crate::api::types::{CacheInfo, DiskStatus, Status, StoreInfo};
use crate::config::Limits;
use crate::root::{NodeFile, Root, RootLock};
use crate::stores::{Choice, still_in_use, system_host};
use crate::{ErrorKind, Result, attachment};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Node {
    pub(crate) root: Root,
    lock: RootLock,
    file: Mutex<NodeFile>,
    parts: Parts,
    /// Every operation holds it for reading, so the store changes only while none runs.
    engine: RwLock<Engine>,
    pub(crate) queues: Arc<Queues>,
    /// An error for a disk that is attached but could not be offered.
    pub(crate) servers: Mutex<BTreeMap<Name, Result<Server>>>,
    /// The keys that callers have shown to exist, besides the daemon's own.
    pub(crate) known_keys: Mutex<Vec<Secret>>,
    names: Mutex<HashMap<Subject, Weak<tokio::sync::Mutex<()>>>>,
}

/// What an engine is made of, besides its store.
struct Parts {
    host: Arc<dyn Host>,
    cache: Arc<Cache>,
    cache_dir: PathBuf,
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

/// A tenth of the filesystem at `path`, within reason.
fn default_bytes(path: &std::path::Path, most: u64) -> u64 {
    (Root::filesystem_bytes(path) / 10).clamp(16 << 20, most)
}

impl Node {
    /// Offers the disks that were attached when the last daemon ended.
    pub async fn open(
        root: Root,
        lock: RootLock,
        url: Option<&str>,
        options: Options,
        limits: Limits,
    ) -> Result<Self> {
        let host = system_host()?;
        let (store, known) =
            Choice::new(&root, url, options)?.open(&host, root.has_disks()).await?;
        let mut file = root.identify(&lock, host.new_id().to_string())?;
        file.store = Some(known);
        root.save(&lock, &file)?;

        let cache_dir = limits.cache_dir.unwrap_or_else(|| root.path().join("cache"));
        let cache_bytes = limits.cache_size.unwrap_or_else(|| default_bytes(&cache_dir, 100 << 30));
        let parts = Parts {
            cache: Arc::new(Cache::open(&SystemFiles, &cache_dir, cache_bytes)?),
            cache_dir,
            holder: Holder {
                node: Id::parse(&file.node).unwrap_or_default(),
                host: rustix::system::uname().nodename().to_string_lossy().into(),
            },
            log_limit_bytes: limits
                .log_limit
                .unwrap_or_else(|| default_bytes(root.path(), 16 << 30)),
            checkpoint_interval: limits.checkpoint_interval.unwrap_or(DEFAULT_INTERVAL),
            host,
        };
        let queues = Queues::start(&tokio::runtime::Handle::current());
        let queues = Arc::new(queues.map_err(|error| {
            ErrorKind::Failed.error(format!("cannot start the queue threads: {error}."))
        })?);
        let engine = RwLock::new(parts.engine(&root, store).await?);
        let (servers, known_keys, names) = Default::default();
        let node = Self {
            root,
            lock,
            file: Mutex::new(file),
            parts,
            engine,
            queues,
            servers,
            known_keys,
            names,
        };
        for disk in node.engine().await.disks() {
            node.offer_again(&disk).await;
        }
        Ok(node)
    }

    pub(crate) async fn engine(&self) -> RwLockReadGuard<'_, Engine> {
        self.engine.read().await
    }

    /// Operations on one name take turns.
    pub(crate) async fn turn(&self, subject: Subject) -> OwnedMutexGuard<()> {
        let turn = {
            let mut names = self.names.lock();
            names.retain(|_, turn| turn.strong_count() > 0);
            let turn = names.get(&subject).and_then(Weak::upgrade).unwrap_or_default();
            names.insert(subject, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    /// Moves to another store, if nothing is attached or running. For the store that it has, it
    /// only checks the caller's key.
    pub async fn use_store(&self, url: &str, options: Options) -> Result<StoreInfo> {
        let in_use = async || still_in_use(&self.engine().await.store().url());
        let store = self.engine().await.store().clone();
        if let Some(key) = options.key.filter(|_| url == store.url() && store.key().is_some()) {
            let id = store.open().await?.id;
            if store.keys().await?.iter().any(|known| known.id == Secret(key).slot_name(id)) {
                self.note_key(Secret(key));
                return Ok(StoreInfo { store: url.into(), id: id.to_string(), created: false });
            }
            if self.root.has_disks() || options.variables.is_empty() {
                return Err(mica_store::Error::WrongKey(url.into()).into());
            }
        }
        if self.root.has_disks() {
            let has_other_key = url == store.url() && options.key.is_some();
            return Err(if has_other_key {
                mica_store::Error::NotEncrypted(url.into()).into()
            } else {
                in_use().await
            });
        }
        let (store, known) =
            Choice::new(&self.root, Some(url), options)?.open(&self.parts.host, false).await?;
        let info = StoreInfo { store: store.url().into(), id: known.id.clone(), created: false };
        let engine = tokio::time::timeout(Duration::from_secs(2), self.engine.write()).await;
        let Some(mut engine) = engine.ok().filter(|_| !self.root.has_disks()) else {
            return Err(in_use().await);
        };
        let mut file = self.file.lock().clone();
        file.store = Some(known);
        self.root.save(&self.lock, &file)?;
        *self.file.lock() = file;
        *engine = self.parts.engine(&self.root, store).await?;
        Ok(info)
    }

    /// Makes no request to the store.
    pub async fn status(&self) -> Status {
        let engine = self.engine().await;
        let known = self.file.lock().store.clone();
        let (log_bytes, log_limit) = engine.log_usage();
        let embedded = known.as_ref().is_some_and(|known| known.url.is_none());
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            node: self.parts.holder.node.to_string(),
            host: self.parts.holder.host.clone(),
            root: self.root.path().into(),
            store: engine.store().url().into(),
            key_id: engine.store().key().zip(known.as_ref().and_then(|known| Id::parse(&known.id))).map(|(key, id)| key.slot_name(id)),
            store_id: known.map(|known| known.id).unwrap_or_default(),
            warning: embedded.then(|| "The store is a folder inside the root, so it is no backup. Choose a bucket with --store.".into()),
            log_bytes,
            log_limit,
            disks: engine.statuses().into_iter().map(|status| self.disk_status(status)).collect(),
        }
    }

    pub(crate) fn disk_status(&self, status: mica_engine::DiskStatus) -> DiskStatus {
        let servers = self.servers.lock();
        let server = servers.get(&status.name);
        let attached = server
            .and_then(|server| server.as_ref().ok())
            .map(|server| attachment::describe(&status.name, server.address()));
        let unoffered = server.and_then(|server| server.as_ref().err()).map(ToString::to_string);
        DiskStatus::new(status, attached, unoffered)
    }

    pub fn cache_info(&self) -> CacheInfo {
        let usage = self.parts.cache.usage();
        CacheInfo {
            path: self.parts.cache_dir.clone(),
            limit_bytes: usage.limit_bytes,
            used_bytes: usage.used_bytes,
            freed_bytes: None,
        }
    }

    pub async fn prune_cache(&self) -> CacheInfo {
        let (before, cache) = (self.cache_info().used_bytes, self.parts.cache.clone());
        self.parts.host.run(Work::Blocking, move || cache.prune()).await;
        CacheInfo { freed_bytes: Some(before), ..self.cache_info() }
    }

    /// Hangs up on all clients, and leaves every log synced for the next daemon.
    pub async fn stop(&self) {
        let servers = std::mem::take(&mut *self.servers.lock());
        futures::future::join_all(servers.into_values().flatten().map(Server::close)).await;
        futures::future::join_all(self.engine().await.disks().iter().map(|disk| disk.shut_down()))
            .await;
    }
}
