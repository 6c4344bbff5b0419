//! Getting whole frames from the cache or the store. Many misses on one frame share one GET.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared, try_join_all};
use mica_format::frame::FrameRef;
use mica_format::{Hash, PAGE};
use mica_store::host::Work;
use mica_store::{Error, Result, Store};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::window::{self, Get};
use crate::Cache;
use crate::files::Wait;

const DOWNLOADS_IN_FLIGHT: usize = 64;

/// What a GET brought. A damaged frame fails alone.
type Landed = Arc<HashMap<Hash, Result<Bytes>>>;
/// A GET that runs for as long as anyone waits for it.
type Flight = Shared<BoxFuture<'static, Landed>>;

pub struct Fetcher {
    store: Store,
    cache: Arc<Cache>,
    flights: Mutex<HashMap<Hash, WeakShared<BoxFuture<'static, Landed>>>>,
    downloads: Semaphore,
}

impl Fetcher {
    pub fn new(store: &Store, cache: Arc<Cache>) -> Arc<Self> {
        let (flights, downloads) = (Mutex::default(), Semaphore::new(DOWNLOADS_IN_FLIGHT));
        Arc::new(Self { store: store.patient(), cache, flights, downloads })
    }

    /// The pages of each `wanted` frame, by its id.
    pub async fn frames(
        self: &Arc<Self>,
        wanted: &[FrameRef],
        nearby: &[FrameRef],
    ) -> Result<HashMap<Hash, Bytes>> {
        let mut seen = HashSet::new();
        let mut lacking: Vec<_> =
            wanted.iter().copied().filter(|frame| seen.insert(frame.id)).collect();
        let mut found = HashMap::new();
        // A frame that the cache turns out to have lost takes a second round.
        for trust_cache in [true, false] {
            let (cached, flights) = self.join_or_start(&lacking, nearby, trust_cache);
            let downloads = flights
                .into_iter()
                .map(async |(id, flight)| Ok::<_, Error>((id, flight.await[&id].clone()?)));
            let (cached, downloaded) =
                tokio::join!(biased; self.read_cached(cached), try_join_all(downloads));
            found.extend(cached.into_iter().chain(downloaded?));
            lacking.retain(|frame| !found.contains_key(&frame.id));
        }
        Ok(found)
    }

    /// A frame is in the cache before its flight is forgotten, so under this lock none is missed.
    fn join_or_start(
        self: &Arc<Self>,
        wanted: &[FrameRef],
        nearby: &[FrameRef],
        trust_cache: bool,
    ) -> (Vec<FrameRef>, Vec<(Hash, Flight)>) {
        let (mut cached, mut joined, mut absent) = (Vec::new(), Vec::new(), Vec::new());
        let mut flights = self.flights.lock();
        for frame in wanted {
            match flights.get(&frame.id).and_then(WeakShared::upgrade) {
                Some(flight) => joined.push((frame.id, flight)),
                None if trust_cache && self.cache.contains(&frame.id) => cached.push(*frame),
                None => absent.push(*frame),
            }
        }
        if absent.is_empty() {
            return (cached, joined);
        }
        let mut seen: HashSet<_> = wanted.iter().map(|frame| frame.id).collect();
        let is_new = |frame: &FrameRef| {
            seen.insert(frame.id)
                && !flights.contains_key(&frame.id)
                && !self.cache.contains(&frame.id)
        };
        let nearby: Vec<_> = nearby.iter().copied().filter(is_new).collect();
        let absent_ids: HashSet<_> = absent.iter().map(|frame| frame.id).collect();
        for get in window::plan(&absent, &nearby) {
            let ids: Vec<_> = get.frames.iter().map(|frame| frame.id).collect();
            let registration = Registration { fetcher: self.clone(), ids: ids.clone() };
            // A task of its own, or a waiter that is not being polled would sit on a download slot.
            let mut task = JoinSet::new();
            let fetcher = self.clone();
            task.spawn(async move { Arc::new(fetcher.download(get).await) });
            let land = async move {
                let _registration = registration;
                match task.join_next().await {
                    Some(Ok(landed)) => landed,
                    // Only a runtime that is shutting down ends the task otherwise.
                    _ => std::future::pending().await,
                }
            };
            let flight = land.boxed().shared();
            for id in ids {
                flights.extend(flight.downgrade().map(|weak| (id, weak)));
                joined.extend(absent_ids.contains(&id).then(|| (id, flight.clone())));
            }
        }
        (cached, joined)
    }

    async fn read_cached(&self, frames: Vec<FrameRef>) -> Vec<(Hash, Bytes)> {
        if frames.is_empty() {
            return Vec::new();
        }
        let cache = self.cache.clone();
        let read = move |frame: FrameRef| {
            let mut pages = vec![0; usize::from(frame.pages) * PAGE];
            cache.read(&frame.id, 0, &mut pages, Wait::Yes).then(|| (frame.id, pages.into()))
        };
        self.store
            .host()
            .run(Work::Blocking, move || frames.into_iter().filter_map(read).collect())
            .await
    }

    async fn download(&self, get: Get) -> HashMap<Hash, Result<Bytes>> {
        let (object, key) = (get.object, get.object.key());
        let _slot = self.downloads.acquire().await;
        let reply = async {
            Ok((
                self.store.open().await?.codec.clone(),
                self.store.get(&key, Some(get.range.clone())).await?,
            ))
        };
        let reply = match reply.await {
            // An object is lost only if the store around it is still there.
            Err(missing @ Error::Missing(_)) => self.store.check_present().await.and(Err(missing)),
            reply => reply,
        };
        let cache = self.cache.clone();
        let decode = move |frame: &FrameRef| {
            let start = (frame.range().start - get.range.start) as usize;
            let (codec, bytes) = reply.as_ref().map_err(Error::clone)?;
            let bytes = bytes.get(start..start + frame.len as usize);
            let pages =
                codec.decode(frame, bytes.unwrap_or_default()).map_err(Error::format(&key))?;
            cache.insert(&frame.id, &pages);
            Ok(pages.into())
        };
        let decode_all = move || get.frames.iter().map(|frame| (frame.id, decode(frame))).collect();
        let landed: HashMap<_, _> = self.store.host().run(Work::Blocking, decode_all).await;
        if landed.values().any(|frame| matches!(frame, Err(Error::Format { .. }))) {
            self.store.report_damaged(object).await;
        }
        landed
    }
}

/// Forgets a flight when it lands or is abandoned.
struct Registration {
    fetcher: Arc<Fetcher>,
    ids: Vec<Hash>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut flights = self.fetcher.flights.lock();
        self.ids.iter().for_each(|id| _ = flights.remove(id));
    }
}
