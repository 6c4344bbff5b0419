//! Requests to the bucket, with deadlines and retries.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use mica_format::Id;
use mica_format::cipher::Secret;
use mica_format::frame::{Codec, FrameRef};
use mica_format::node::Node;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use crate::bucket::{Bucket, BucketError, ListRequest, Listed, Metadata, Page};
use crate::gc::lists;
use crate::host::Host;
use crate::link::Link;
use crate::pace::Gauge;
use crate::pages::Pages;
use crate::tally::{Tallied, Tally, VERBS};
use crate::{Error, Opened, Result};

/// For the whole node. It also bounds the memory that checkpoints hold.
const UPLOADS_IN_FLIGHT: usize = 16;
/// On top of those, for writers that have no upload under way. So none waits behind a busy one.
const FIRST_UPLOADS_IN_FLIGHT: usize = 8;

/// A handle to a store. Clones share the link.
#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    patience: Patience,
    /// See [`Self::counting_holds`].
    holds: Option<Arc<AtomicUsize>>,
}

struct Shared {
    url: String,
    bucket: Tallied,
    host: Arc<dyn Host>,
    key: Option<Secret>,
    /// The store that the caller knows, if it knows one.
    expected: Option<Id>,
    opened: OnceCell<Opened>,
    lists: Mutex<lists::Known>,
    up: Link,
    down: Link,
    gauge: Mutex<Gauge>,
    uploads: Arc<Semaphore>,
    first_uploads: Arc<Semaphore>,
}

#[derive(Clone, Copy)]
struct Patience {
    /// No attempt begins this long after the first one began.
    total: Duration,
    /// What the first attempt may take, besides the time for its bytes. Each timeout doubles it.
    round_trip: Duration,
}

impl Patience {
    const BRIEF: Self = Self { total: Duration::from_secs(3), round_trip: Duration::from_secs(8) };
    const LONG: Self = Self { total: Duration::from_secs(20), round_trip: Duration::from_secs(15) };
}

impl Store {
    /// Makes no request. The first one that depends on the store's format checks it, and that the
    /// store is the `expected` one. The handle gives up within seconds, as a person expects.
    pub fn new(
        url: &str,
        bucket: Arc<dyn Bucket>,
        host: Arc<dyn Host>,
        expected: Option<Id>,
        key: Option<Secret>,
    ) -> Self {
        let shared = Shared {
            url: url.into(),
            bucket: Tallied::new(bucket),
            host,
            key,
            expected,
            opened: OnceCell::new(),
            lists: Mutex::default(),
            up: Link::new(),
            down: Link::new(),
            gauge: Mutex::new(Gauge::new()),
            uploads: Arc::new(Semaphore::new(UPLOADS_IN_FLIGHT)),
            first_uploads: Arc::new(Semaphore::new(FIRST_UPLOADS_IN_FLIGHT)),
        };
        Self { shared: Arc::new(shared), patience: Patience::BRIEF, holds: None }
    }

    /// A handle for moving data, which rides out a short outage.
    pub fn patient(&self) -> Self {
        Self { patience: Patience::LONG, ..self.clone() }
    }

    /// A handle that counts in `holds` the claims and GC runs which it may have announced, and is
    /// not known to have ended.
    pub fn counting_holds(&self, holds: &Arc<AtomicUsize>) -> Self {
        Self { holds: Some(holds.clone()), ..self.clone() }
    }

    pub(crate) fn note_hold(&self) {
        self.holds.iter().for_each(|holds| _ = holds.fetch_add(1, Relaxed));
    }

    pub(crate) fn note_release(&self) {
        self.holds.iter().for_each(|holds| _ = holds.fetch_sub(1, Relaxed));
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    pub fn host(&self) -> &Arc<dyn Host> {
        &self.shared.host
    }

    pub fn key(&self) -> Option<&Secret> {
        self.shared.key.as_ref()
    }

    /// For a caller that has seen [`Self::open`] succeed, as every listing of records does.
    pub fn codec(&self) -> &Codec {
        &self.shared.opened.get().expect("the store was opened").codec
    }

    /// Checks, once, that this is a store which this version and this key can read.
    pub async fn open(&self) -> Result<&Opened> {
        self.shared.opened.get_or_try_init(|| self.read_marker(self.shared.expected)).await
    }

    pub(crate) fn error(&self, cause: BucketError) -> Error {
        Error::Bucket { store: self.url().into(), cause }
    }

    pub(crate) fn known_lists(&self) -> MutexGuard<'_, lists::Known> {
        self.shared.lists.lock()
    }

    pub(crate) fn bucket(&self) -> &dyn Bucket {
        &self.shared.bucket
    }

    pub(crate) fn down(&self) -> &Link {
        &self.shared.down
    }

    pub(crate) fn gauge(&self) -> MutexGuard<'_, Gauge> {
        self.shared.gauge.lock()
    }

    /// A frame's pages, straight from the bucket.
    pub(crate) async fn frame(&self, frame: &FrameRef) -> Result<Vec<u8>> {
        let key = frame.object.key();
        let bytes = self.get(&key, Some(frame.range())).await?;
        self.codec().decode(frame, &bytes).map_err(Error::format(&key))
    }

    pub(crate) async fn node(&self, frame: &FrameRef) -> Result<Arc<Node>> {
        Node::decode(&self.frame(frame).await?)
            .map(Arc::new)
            .map_err(Error::format(&frame.object.key()))
    }

    pub(crate) async fn upload_slot(&self, is_first: bool) -> OwnedSemaphorePermit {
        let slot = tokio::select! {
            biased;
            slot = self.shared.uploads.clone().acquire_owned() => slot,
            slot = self.shared.first_uploads.clone().acquire_owned(), if is_first => slot,
        };
        slot.expect("the semaphores are never closed")
    }

    /// What was asked of the bucket since this handle was made, in the order of [`VERBS`].
    pub fn tallies(&self) -> [Tally; VERBS.len()] {
        self.shared.bucket.read()
    }

    /// No key is ever written with two contents, so an attempt that lands late does no harm.
    pub(crate) async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let Shared { bucket, up, .. } = &*self.shared;
        self.request(key, up, bytes.len() as u64, || bucket.put(key, bytes.clone())).await
    }

    pub async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let Shared { bucket, down, .. } = &*self.shared;
        let bytes = range.as_ref().map_or(0, |range| range.end - range.start);
        self.request(key, down, bytes, || bucket.get(key, range.clone())).await
    }

    /// The size of the object, if it exists.
    pub(crate) async fn size_of(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.metadata(key).await?.map(|metadata| metadata.bytes))
    }

    /// `None` if the object does not exist.
    pub(crate) async fn metadata(&self, key: &str) -> Result<Option<Metadata>> {
        match self.request(key, &self.shared.down, 0, || self.shared.bucket.metadata(key)).await {
            Err(Error::Missing(_)) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Says whether its first attempt was answered. If not, that one may still land.
    pub(crate) async fn remove(&self, key: &str) -> Result<bool> {
        let attempts = AtomicU32::new(0);
        let delete = || {
            attempts.fetch_add(1, Relaxed);
            self.shared.bucket.delete(key)
        };
        self.request(key, &self.shared.down, 0, delete).await.map(|()| attempts.into_inner() == 1)
    }

    pub(crate) async fn list_objects(&self, prefix: &str) -> Result<Vec<Listed>> {
        Ok(self.list_all(prefix, false).await?.objects)
    }

    pub(crate) async fn list_folders(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.list_all(prefix, true).await?.folders)
    }

    async fn list_all(&self, prefix: &str, folders: bool) -> Result<Page> {
        let mut pages = Pages::new(ListRequest { folders, ..ListRequest::all(prefix) });
        let mut all = Page::default();
        while let Some(page) = pages.next(self).await? {
            all.objects.extend(page.objects);
            all.folders.extend(page.folders);
        }
        Ok(all)
    }

    pub(crate) async fn request<T, F>(
        &self,
        key: &str,
        link: &Link,
        bytes: u64,
        send: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, BucketError>>,
    {
        let began = Instant::now();
        let mut pause = Duration::from_millis(50);
        let mut round_trip = self.patience.round_trip;
        loop {
            let sent = Instant::now();
            let cause = match attempt(link, bytes, round_trip, send()).await {
                Some(Ok(reply)) => {
                    if bytes == 0 {
                        self.gauge().note_answer(0, sent.elapsed());
                    }
                    return Ok(reply);
                }
                Some(Err(BucketError::NotFound)) => return Err(Error::Missing(key.into())),
                Some(Err(cause)) => cause,
                None => {
                    round_trip *= 2;
                    BucketError::Unavailable(format!(
                        "no answer in {} s",
                        began.elapsed().as_secs()
                    ))
                }
            };
            if !matches!(cause, BucketError::Unavailable(_))
                || began.elapsed() >= self.patience.total
            {
                return Err(self.error(cause));
            }
            sleep(self.host().jitter(pause)).await;
            pause = (pause * 2).min(self.patience.total / 6);
        }
    }
}

/// `None` if the reply did not come in time.
async fn attempt<T>(
    link: &Link,
    bytes: u64,
    round_trip: Duration,
    reply: impl Future<Output = Result<T, BucketError>>,
) -> Option<Result<T, BucketError>> {
    let began = Instant::now();
    let mut transfer = link.begin(bytes);
    let mut reply = pin!(reply);
    loop {
        let deadline = began + round_trip + transfer.allowance();
        if deadline <= Instant::now() {
            transfer.timed_out_after(began.elapsed());
            return None;
        }
        let look_again = deadline.min(Instant::now() + Duration::from_secs(5));
        if let Ok(reply) = timeout_at(look_again, &mut reply).await {
            if reply.is_ok() {
                transfer.ended_after(began.elapsed());
            }
            return Some(reply);
        }
    }
}
