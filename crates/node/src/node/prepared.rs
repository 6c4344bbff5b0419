//! The first half of a node's start: all that can be done while another daemon still serves the
//! root. Whatever fails here leaves that daemon undisturbed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mica_api::types::{Limits, PeerSettings, Prices};
use mica_api::{Error, ErrorKind};
use mica_engine::files::SystemFiles;
use mica_engine::settings::DEFAULT_INTERVAL;
use mica_engine::{Cache, Engine};
use mica_linux::accounts::Group;
use mica_store::Store;
use mica_store::host::Host;

use crate::cache::CacheAdmin;
use crate::config::Config;
use crate::failure::Result;
use crate::filesystems::MountRecord;
use crate::root::{KnownStore, Root};
use crate::storage::{StoreChoice, system_host};

const DEFAULT_MOUNT_ROOTS: [&str; 3] = ["/mnt", "/srv", "/media"];

pub struct Prepared {
    pub root: Root,
    pub host: Arc<dyn Host>,
    pub group: Group,
    pub store: Store,
    pub known_store: KnownStore,
    pub cache: CacheAdmin,
    pub log_limit_bytes: u64,
    /// With 0, ephemeral disks have no quota but their own.
    pub ephemeral_quota_bytes: u64,
    pub checkpoint_interval: Duration,
    pub mount_roots: Vec<PathBuf>,
    pub prices: Prices,
    pub peers: PeerSettings,
    /// Whether another daemon serves the root, and goes on if this one fails.
    pub is_successor: bool,
}

impl Prepared {
    pub async fn new(
        root: &Root,
        config: Config,
        limits: Limits,
        peers: PeerSettings,
        is_successor: bool,
    ) -> Result<Self> {
        let (host, limits) = (system_host()?, limits.or(config.limits));
        if peers.listen.is_none() && peers.address.is_some() {
            let message = "a peer address is of no use to a node that does not listen. Give --peer-listen too.";
            return Err(ErrorKind::Usage.error(message).into());
        }
        let group = Group::find(config.group.as_deref())?;
        let choice = StoreChoice::new(root, config.store.as_deref(), config.access)?;
        let (store, known_store) = match choice.open(&host, root.is_bound_to_store()).await {
            // At boot no disk is attached yet, but the mounts' units need a daemon to wait with, and
            // a pinned template needs no store.
            Err(error)
                if error.kind == ErrorKind::Unavailable
                    && choice.is_last_store()
                    && (has_mounts(root) || root.has_templates()) =>
            {
                choice.open(&host, true).await?
            }
            opened => opened?,
        };
        if is_successor {
            check_disk_folders(root)?;
        }
        // The old daemon goes on changing the cache, whose index is read only after it has ended.
        let cache_dir = limits.cache_dir.unwrap_or_else(|| root.path().join("cache"));
        let cache_bytes = limits.cache_size.unwrap_or_else(|| default_bytes(&cache_dir, 2 << 40));
        let line_bytes = limits.cache_line.unwrap_or(Cache::DEFAULT_LINE_BYTES);
        let default_roots = || DEFAULT_MOUNT_ROOTS.map(PathBuf::from).into();
        Ok(Self {
            cache: CacheAdmin::open(root, host.clone(), cache_dir, cache_bytes, line_bytes)?,
            root: root.clone(),
            host,
            group,
            store,
            known_store,
            log_limit_bytes: limits
                .log_limit
                .unwrap_or_else(|| default_bytes(root.path(), 16 << 30)),
            ephemeral_quota_bytes: 0,
            checkpoint_interval: limits.checkpoint_interval.unwrap_or(DEFAULT_INTERVAL),
            mount_roots: config.mount_roots.unwrap_or_else(default_roots),
            prices: config.prices,
            peers,
            is_successor,
        })
    }
}

fn has_mounts(root: &Root) -> bool {
    !root.mounts().all::<MountRecord>().is_empty()
}

/// Checks that this release can read the state of every attached disk.
fn check_disk_folders(root: &Root) -> Result<()> {
    let folders = std::fs::read_dir(root.disks()).and_then(Iterator::collect);
    let folders: Vec<_> = folders.map_err(Error::file("read", &root.disks()))?;
    for folder in folders.iter().map(|entry| entry.path()) {
        // A folder that has vanished is of a disk that the old daemon has just detached.
        Engine::check_folder(&SystemFiles, &folder)
            .or_else(|error| if folder.is_dir() { Err(error) } else { Ok(()) })?;
    }
    Ok(())
}

/// Returns a tenth of the filesystem at `path`, but at least 16 MiB and at most `most`.
fn default_bytes(path: &Path, most: u64) -> u64 {
    let stats = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    (stats.map_or(0, |stats| stats.f_blocks * stats.f_frsize) / 10).clamp(16 << 20, most)
}
