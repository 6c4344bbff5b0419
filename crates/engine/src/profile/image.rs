//! The images whose boot profiles this node knows.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use lru::LruCache;
use mica_format::Id;
use mica_store::{Profile, Result, Store};
use parking_lot::Mutex;

use crate::Cache;
use crate::fetch::RootReader;
use crate::watch;

/// An image looks this many bases back for a profile. Each costs a request.
const MAX_BASES: usize = 8;
const REMEMBERED_IMAGES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub struct Profiles {
    store: Store,
    reader: Arc<RootReader>,
    cache: Arc<Cache>,
    images: Mutex<LruCache<Id, Arc<Image>>>,
    /// A profile is in memory while it is saved, so only one is saved at a time.
    saving: Arc<tokio::sync::Mutex<()>>,
}

/// What all forks of an image on this node share. A disk has one of its own for its hot set.
pub struct Image {
    pub(super) id: Id,
    pub(super) kind: Kind,
    pub(super) store: Store,
    pub(super) reader: Arc<RootReader>,
    pub(super) cache: Arc<Cache>,
    pub(super) saving: Arc<tokio::sync::Mutex<()>>,
    /// The newest profile that this node has seen.
    pub(super) known: Mutex<Option<Arc<Profile>>>,
    /// The profile of a base, which serves until the image has its own.
    inherited: Mutex<Option<Arc<Profile>>>,
    /// Whether a frame of the known profile was found damaged.
    pub(super) is_damaged: AtomicBool,
    pub(super) phase: watch::Sender<Phase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Boot,
    HotSet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    LookingUp,
    Streaming,
}

impl Profiles {
    pub fn new(store: &Store, reader: Arc<RootReader>, cache: Arc<Cache>) -> Self {
        let images = Mutex::new(LruCache::new(REMEMBERED_IMAGES));
        Self { store: store.clone(), reader, cache, images, saving: Arc::default() }
    }

    /// Lets `image` start with the profile of `base`. A failure only costs its first boot time.
    pub async fn derive(&self, image: Id, base: Id) {
        let is_derived = image != base && ![image, base].contains(&Id::default());
        if is_derived && let Err(error) = self.store.put_profile_base(image, base).await {
            tracing::warn!("a snapshot starts without the boot profile of its base: {error}");
        }
    }

    pub fn image(&self, id: Id) -> Arc<Image> {
        self.images.lock().get_or_insert(id, || self.new_image(id, Kind::Boot)).clone()
    }

    pub fn hot_set(&self, disk: Id) -> Arc<Image> {
        self.new_image(disk, Kind::HotSet)
    }

    fn new_image(&self, id: Id, kind: Kind) -> Arc<Image> {
        Arc::new(Image {
            id,
            kind,
            store: self.store.clone(),
            reader: self.reader.clone(),
            cache: self.cache.clone(),
            saving: self.saving.clone(),
            known: Mutex::default(),
            inherited: Mutex::default(),
            is_damaged: false.into(),
            phase: watch::Sender::new(Phase::Idle),
        })
    }
}

impl Image {
    pub fn known(&self) -> Option<Arc<Profile>> {
        self.known.lock().clone()
    }

    /// Returns the image's own profile, or else that of its nearest base.
    pub async fn look_up(&self) -> Result<Option<Arc<Profile>>> {
        let (own, mut base) = self.look_up_own().await?;
        let known = self.inherited.lock().clone();
        let mut inherited = None;
        for _ in 0..MAX_BASES {
            let Some(image) = base else { break };
            (inherited, base) = self.store.profile_or_base(image, known.as_deref()).await?;
        }
        let inherited = inherited.map(Arc::new);
        self.inherited.lock().clone_from(&inherited);
        Ok(own.or(inherited))
    }

    /// Without a profile, it returns the image that this one was derived from.
    pub(super) async fn look_up_own(&self) -> Result<(Option<Arc<Profile>>, Option<Id>)> {
        let known = self.known.lock().clone();
        let (newest, base) = self.store.profile_or_base(self.id, known.as_deref()).await?;
        let newest = newest.map(Arc::new);
        if known.as_ref().map(|it| &it.key) != newest.as_ref().map(|it| &it.key) {
            self.adopt(newest.clone());
        }
        Ok((newest, base))
    }

    pub(super) fn adopt(&self, profile: Option<Arc<Profile>>) {
        *self.known.lock() = profile;
        self.is_damaged.store(false, std::sync::atomic::Ordering::Relaxed);
    }
}
