//! Requests to the bucket, with deadlines and retries.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use super::link::Link;
use super::pace::PaceEstimator;
use super::tally::{CountingBucket, Tally, VERBS};
use crate::bucket::{Bucket, BucketError, Metadata};
use crate::host::Host;
use crate::{Error, Result};

/// This limit is for the whole node. It also bounds the memory that checkpoints hold.
const UPLOADS_IN_FLIGHT: usize = 16;
/// These extra slots are for writers with no upload under way, so that none waits behind a busy
/// one.
const FIRST_UPLOADS_IN_FLIGHT: usize = 8;

/// A connection to one bucket. It knows nothing of what the objects hold. Clones share the link.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    retry: RetryPolicy,
}

struct Shared {
    url: String,
    bucket: CountingBucket,
    host: Arc<dyn Host>,
    up: Link,
    down: Link,
    estimator: Mutex<PaceEstimator>,
    uploads: Arc<Semaphore>,
    first_uploads: Arc<Semaphore>,
}

#[derive(Clone, Copy)]
struct RetryPolicy {
    /// No attempt starts later than this after the first one.
    total: Duration,
    /// What the first attempt may take, besides the time for its bytes. Each timeout doubles it.
    round_trip: Duration,
}

impl RetryPolicy {
    const BRIEF: Self = Self { total: Duration::from_secs(3), round_trip: Duration::from_secs(8) };
    const LONG: Self = Self { total: Duration::from_secs(20), round_trip: Duration::from_secs(15) };
}

impl Client {
    pub fn new(url: &str, bucket: Arc<dyn Bucket>, host: Arc<dyn Host>) -> Self {
        let shared = Shared {
            url: url.into(),
            bucket: CountingBucket::new(bucket),
            host,
            up: Link::new(),
            down: Link::new(),
            estimator: Mutex::new(PaceEstimator::new()),
            uploads: Arc::new(Semaphore::new(UPLOADS_IN_FLIGHT)),
            first_uploads: Arc::new(Semaphore::new(FIRST_UPLOADS_IN_FLIGHT)),
        };
        Self { shared: Arc::new(shared), retry: RetryPolicy::BRIEF }
    }

    /// Returns a client that keeps retrying through a short outage.
    pub fn patient(&self) -> Self {
        Self { retry: RetryPolicy::LONG, ..self.clone() }
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    pub fn host(&self) -> &Arc<dyn Host> {
        &self.shared.host
    }

    pub fn error(&self, cause: BucketError) -> Error {
        Error::Bucket { store: self.url().into(), cause }
    }

    pub(super) fn bucket(&self) -> &dyn Bucket {
        &self.shared.bucket
    }

    pub(super) fn down(&self) -> &Link {
        &self.shared.down
    }

    pub(super) fn estimator(&self) -> MutexGuard<'_, PaceEstimator> {
        self.shared.estimator.lock()
    }

    pub async fn upload_slot(&self, is_first: bool) -> OwnedSemaphorePermit {
        let slot = tokio::select! {
            biased;
            slot = self.shared.uploads.clone().acquire_owned() => slot,
            slot = self.shared.first_uploads.clone().acquire_owned(), if is_first => slot,
        };
        slot.expect("the semaphores are never closed")
    }

    /// Returns the requests made so far, in the order of [`VERBS`].
    pub fn tallies(&self) -> [Tally; VERBS.len()] {
        self.shared.bucket.read()
    }

    /// No key is ever written with two contents, so an attempt that lands late does no harm.
    pub async fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let Shared { bucket, up, .. } = &*self.shared;
        self.request(key, up, bytes.len() as u64, || bucket.put(key, bytes.clone())).await
    }

    pub async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let Shared { bucket, down, .. } = &*self.shared;
        let bytes = range.as_ref().map_or(0, |range| range.end - range.start);
        self.request(key, down, bytes, || bucket.get(key, range.clone())).await
    }

    /// Returns the size of the object, if it exists.
    pub async fn size_of(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.metadata(key).await?.map(|metadata| metadata.bytes))
    }

    /// Returns `None` if the object does not exist.
    pub async fn metadata(&self, key: &str) -> Result<Option<Metadata>> {
        match self.request(key, &self.shared.down, 0, || self.shared.bucket.metadata(key)).await {
            Err(Error::Missing(_)) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Returns whether the first attempt was answered. If not, that DELETE may still take effect
    /// later.
    pub async fn remove(&self, key: &str) -> Result<bool> {
        let attempts = AtomicU32::new(0);
        let delete = || {
            attempts.fetch_add(1, Relaxed);
            self.shared.bucket.delete(key)
        };
        self.request(key, &self.shared.down, 0, delete).await.map(|()| attempts.into_inner() == 1)
    }

    pub(super) async fn request<T, F>(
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
        let mut round_trip = self.retry.round_trip;
        loop {
            let sent = Instant::now();
            let cause = match attempt(link, bytes, round_trip, send()).await {
                Some(Ok(reply)) => {
                    if bytes == 0 {
                        self.estimator().record_reply(0, sent.elapsed());
                    }
                    return Ok(reply);
                }
                Some(Err(BucketError::NotFound)) => return Err(Error::Missing(key.into())),
                Some(Err(cause)) => cause,
                None => {
                    round_trip *= 2;
                    BucketError::unavailable(&format!(
                        "no answer in {} s",
                        began.elapsed().as_secs()
                    ))
                }
            };
            if !matches!(cause, BucketError::Unavailable(_)) || began.elapsed() >= self.retry.total
            {
                return Err(self.error(cause));
            }
            sleep(self.host().jitter(pause)).await;
            pause = (pause * 2).min(self.retry.total / 6);
        }
    }
}

/// Returns `None` if the reply did not come in time.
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
        let next_check = deadline.min(Instant::now() + Duration::from_secs(5));
        if let Ok(reply) = timeout_at(next_check, &mut reply).await {
            if reply.is_ok() {
                transfer.ended_after(began.elapsed());
            }
            return Some(reply);
        }
    }
}
