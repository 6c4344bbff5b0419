//! Administering the node's cache: its folder, its pins and its IO classes.

mod class_file;
mod folder_lock;
mod stats;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use class_file::ClassFile;
use folder_lock::FolderLock;
use futures::future::join_all;
use mica_api::ErrorKind;
use mica_api::types::{CacheInfo, Class, ClassFigures, ListedClass, Pin, Stats};
use mica_engine::files::SystemFiles;
use mica_engine::{Cache, CachePin, Engine};
use mica_format::{Name, Space};
use mica_store::Subject;
use mica_store::host::{Host, Work};

use crate::failure::{Failure, Result};
use crate::root::{Root, RootLock};

/// How long a listing of pins waits for the store to say whether they are stale.
const STORE_PATIENCE: Duration = Duration::from_secs(2);

pub struct CacheAdmin {
    cache: Arc<Cache>,
    dir: PathBuf,
    host: Arc<dyn Host>,
    class_file: Arc<ClassFile>,
    _folder_lock: FolderLock,
}

impl CacheAdmin {
    pub fn open(
        root: &Root,
        host: Arc<dyn Host>,
        dir: PathBuf,
        limit_bytes: u64,
        line_bytes: u64,
    ) -> Result<Self> {
        let _folder_lock = FolderLock::take(root, &dir)?;
        let cache = Arc::new(Cache::open(&SystemFiles, &dir, limit_bytes, line_bytes)?);
        let class_file = Arc::new(ClassFile::new(root, cache.clone()));
        Ok(Self { cache, dir, host, class_file, _folder_lock })
    }

    pub fn cache(&self) -> Arc<Cache> {
        self.cache.clone()
    }

    pub async fn info(&self, engine: &Engine) -> CacheInfo {
        let cache = self.cache();
        let (usage, pins) =
            self.host.run(Work::Blocking, move || (cache.exact_usage(), cache.pins())).await;
        let pins = join_all(pins.into_iter().map(|pin| describe_pin(engine, pin))).await;
        CacheInfo {
            path: self.dir.clone(),
            limit_bytes: usage.limit_bytes,
            used_bytes: usage.used_bytes,
            line_bytes: usage.line_bytes,
            pins: pins.into_iter().flatten().collect(),
            freed_bytes: None,
        }
    }

    pub async fn prune(&self, engine: &Engine) -> CacheInfo {
        let cache = self.cache();
        let prune = move || {
            let before = cache.exact_usage().used_bytes;
            cache.prune();
            before
        };
        let before = self.host.run(Work::Blocking, prune).await;
        let after = self.info(engine).await;
        CacheInfo { freed_bytes: Some(before.saturating_sub(after.used_bytes)), ..after }
    }

    /// `target` is `disk:NAME`, `snapshot:NAME`, or a name that stands for both.
    pub async fn unpin(&self, engine: &Engine, target: &str) -> Result<CacheInfo> {
        let (kind, name) =
            target.split_once(':').map_or((None, target), |(kind, name)| (Some(kind), name));
        let mut found = false;
        for space in [Space::Disk, Space::Snapshot] {
            if kind.is_none_or(|kind| kind == space.to_string()) {
                found |= engine.unpin(&Subject { space, name: name.parse()? }).await?;
            }
        }
        if !found {
            return Err(Failure::worded(ErrorKind::NotFound, |to| {
                let pins = to.operation("cache status", "GET /v1/cache");
                format!("{target:?} is not pinned on this node. See {pins}.")
            }));
        }
        Ok(self.info(engine).await)
    }

    /// Gives the cache the IO classes that the root has stored.
    pub fn restore_classes(&self, lock: &RootLock) {
        self.class_file.restore(lock, &self.dir);
    }

    pub async fn replace_classes(&self, text: String) -> Result<Vec<ListedClass>> {
        let file = self.class_file.clone();
        self.host.run(Work::Blocking, move || file.replace(&text)).await?;
        Ok(self.classes())
    }

    pub fn classes(&self) -> Vec<ListedClass> {
        let describe = |it: &mica_engine::policy::Class| ListedClass {
            class: Class {
                id: it.id,
                rule: it.rule.clone(),
                priority: it.priority,
                max_share_percent: it.share_percent,
            },
            warnings: it.warnings().into(),
        };
        self.cache.classes().all().iter().map(describe).collect()
    }

    /// Returns the statistics of one disk, or of the whole node.
    pub async fn stats(&self, engine: &Engine, name: Option<&Name>, reset: bool) -> Result<Stats> {
        let disks = match name {
            None => engine.disks(),
            Some(name) => vec![engine.disk(name)?.ok_or_else(|| {
                Failure::worded(ErrorKind::NotFound, |to| format!(
                    "disk \"{name}\" is not attached on this node, so it has no statistics. See {}.",
                    to.status()
                ))
            })?],
        };
        let by_disk = join_all(disks.iter().map(|disk| disk.stats(reset))).await;
        let (cache, usage, is_of_node) = (self.cache(), self.cache.usage(), name.is_none());
        // The node's figure comes from the cache itself, which also holds data of detached disks.
        let count_clean = move || is_of_node.then(|| cache.bytes_by_class(None));
        let clean = self.host.run(Work::Blocking, count_clean).await;
        let describe = |ListedClass { class: Class { id, rule, .. }, .. }| {
            let index = usize::from(id);
            let figures =
                stats::sum(by_disk.iter().map(|disk| &disk[index]), clean.map(|it| it[index]));
            ClassFigures { id, rule, figures }
        };
        Ok(Stats {
            name: name.map(Name::to_string),
            mode: name.map(|_| disks[0].mode().name().into()),
            free_bytes: usage.limit_bytes.saturating_sub(usage.used_bytes),
            total: stats::sum(by_disk.iter().flatten(), clean.map(|it| it.iter().sum())),
            classes: self.classes().into_iter().map(describe).collect(),
        })
    }
}

async fn describe_pin(engine: &Engine, pin: CachePin) -> Option<Pin> {
    let (kind, name) = pin.name.split_once(':')?;
    let space = if kind == "disk" { Space::Disk } else { Space::Snapshot };
    let subject = Subject { space, name: name.parse().ok()? };
    let stale = tokio::time::timeout(STORE_PATIENCE, engine.is_stale(&subject, &pin)).await;
    Some(Pin {
        kind: kind.into(),
        name: name.into(),
        bytes: pin.bytes,
        cached_bytes: pin.cached_bytes,
        stale: stale.ok().flatten(),
    })
}
