//! The node's folder of log segments that layers use. Each file is there once, under its nonce, and
//! counts once against the limit for ephemeral disks.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Budget;
use super::segment::Segment;
use crate::files::Files;

pub struct SegmentPool {
    pub(super) files: Arc<dyn Files>,
    dir: PathBuf,
    budget: Arc<Budget>,
    by_nonce: Mutex<BTreeMap<u64, Arc<Pooled>>>,
    /// This is notified when a file may have lost its last user.
    pub released: Arc<Notify>,
}

pub(super) struct Pooled {
    bytes: u64,
    /// Whether this process has synced the file and its name.
    pub is_durable: AtomicBool,
    /// All layers that are read from the SSD share one descriptor for the file.
    pub opened: Mutex<Weak<Segment>>,
}

/// The file stays in the pool for as long as one of these lives.
#[derive(Clone)]
pub struct SegmentRef {
    pub(super) file: Arc<Pooled>,
    /// Fields are dropped in order, so this notifies after the count has gone down.
    _released: NotifyOnDrop,
}

#[derive(Clone)]
struct NotifyOnDrop(Arc<Notify>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl SegmentRef {
    /// Whether nothing else uses the file.
    pub fn is_last(&self) -> bool {
        Arc::strong_count(&self.file) <= 2
    }
}

impl SegmentPool {
    pub fn open(files: Arc<dyn Files>, dir: PathBuf, budget: Arc<Budget>) -> io::Result<Self> {
        let names = files.list_if_present(&dir)?;
        let pool =
            Self { files, dir, budget, by_nonce: Mutex::default(), released: Arc::default() };
        for nonce in names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()) {
            let bytes = pool.files.open(&pool.path(nonce))?.size()?;
            pool.insert(&mut pool.by_nonce.lock(), nonce, bytes);
        }
        pool.released.notify_one();
        Ok(pool)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn path(&self, nonce: u64) -> PathBuf {
        self.dir.join(format!("{nonce:016x}"))
    }

    fn insert(&self, all: &mut BTreeMap<u64, Arc<Pooled>>, nonce: u64, bytes: u64) {
        let (is_durable, opened) = Default::default();
        all.insert(nonce, Arc::new(Pooled { bytes, is_durable, opened }));
        self.budget.held_bytes.change(0, bytes);
    }

    fn refer_to(&self, file: &Arc<Pooled>) -> SegmentRef {
        SegmentRef { file: file.clone(), _released: NotifyOnDrop(self.released.clone()) }
    }

    pub(super) fn get(&self, nonce: u64) -> Option<SegmentRef> {
        self.by_nonce.lock().get(&nonce).map(|file| self.refer_to(file))
    }

    /// Gives the file at `from` a name in the pool, unless it has one. [`Self::sync`] has to follow.
    pub(super) fn add(&self, nonce: u64, from: &Path, bytes: u64) -> io::Result<SegmentRef> {
        let mut all = self.by_nonce.lock();
        if all.is_empty() {
            self.files.create_dir(&self.dir)?;
            self.dir.parent().map_or(Ok(()), |root| self.files.sync_dir(root))?;
        }
        if !all.contains_key(&nonce) {
            // The deletion of an earlier name may not have finished.
            let _ = self.files.remove(&self.path(nonce));
            self.files.link(from, &self.path(nonce))?;
            self.insert(&mut all, nonce, bytes);
        }
        Ok(self.refer_to(&all[&nonce]))
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.files.sync_dir(&self.dir)
    }

    /// Returns the work of deleting the files that have no user now. Every snapshot and disk of the
    /// node must be open during this call.
    pub fn take_unused(self: &Arc<Self>) -> impl FnOnce() + use<> {
        let mut all = self.by_nonce.lock();
        let unused: Vec<_> = all.extract_if(.., |_, file| Arc::strong_count(file) == 1).collect();
        let this = self.clone();
        move || {
            for (nonce, file) in unused {
                let all = this.by_nonce.lock();
                if !all.contains_key(&nonce)
                    && let Err(error) = this.files.remove(&this.path(nonce))
                {
                    tracing::warn!("cannot delete {}: {error}", this.path(nonce).display());
                }
                this.budget.held_bytes.change(file.bytes, 0);
                this.budget.room.notify_waiters();
            }
        }
    }
}
