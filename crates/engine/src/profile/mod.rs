//! Boot profiles: copies of what an image's forks read at first, in the order in which they do.

mod policy;
mod save;
mod stream;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lru::LruCache;
use mica_format::Id;
use mica_store::{Profile, Result, Store};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Cache;
use crate::base::Base;

const REMEMBERED_IMAGES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub struct Profiles {
    store: Store,
    base: Arc<Base>,
    cache: Arc<Cache>,
    images: Mutex<LruCache<Id, Arc<Image>>>,
    /// A profile is in memory while it is saved, so they take turns.
    saving: Arc<tokio::sync::Mutex<()>>,
}

/// What all forks of an image on this node share.
pub struct Image {
    id: Id,
    store: Store,
    base: Arc<Base>,
    cache: Arc<Cache>,
    saving: Arc<tokio::sync::Mutex<()>>,
    /// The newest profile that this node has seen.
    known: Mutex<Option<Arc<Profile>>>,
    /// A frame of that one was found damaged.
    is_damaged: AtomicBool,
    phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    LookingUp,
    Streaming,
}

impl Profiles {
    pub fn new(store: &Store, base: Arc<Base>, cache: Arc<Cache>) -> Self {
        let images = Mutex::new(LruCache::new(REMEMBERED_IMAGES));
        Self { store: store.clone(), base, cache, images, saving: Arc::default() }
    }

    pub fn image(&self, id: Id) -> Arc<Image> {
        let new = || Image {
            id,
            store: self.store.clone(),
            base: self.base.clone(),
            cache: self.cache.clone(),
            saving: self.saving.clone(),
            known: Mutex::default(),
            is_damaged: false.into(),
            phase: watch::Sender::new(Phase::Idle),
        };
        self.images.lock().get_or_insert(id, || Arc::new(new())).clone()
    }
}

impl Image {
    pub async fn look_up(&self) -> Result<Option<Arc<Profile>>> {
        let known = self.known.lock().clone();
        let newest = self.store.newest_profile(self.id, known.as_deref()).await?.map(Arc::new);
        if known.as_ref().map(|it| &it.key) != newest.as_ref().map(|it| &it.key) {
            self.adopt(newest.clone());
        }
        Ok(newest)
    }

    fn adopt(&self, profile: Option<Arc<Profile>>) {
        *self.known.lock() = profile;
        self.is_damaged.store(false, std::sync::atomic::Ordering::Relaxed);
    }
}
