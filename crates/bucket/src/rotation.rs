//! A bucket whose credentials may be replaced while the daemon runs.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use mica_store::bucket::{BodyStream, Bucket, BucketError, ListRequest, Metadata, Page};
use mica_store::host::Host;
use parking_lot::Mutex;

use crate::signing;

/// A burst of refused requests reads the files once.
const RELOAD_PAUSE: Duration = Duration::from_millis(100);

/// When the store refuses a request, it reads the config and the cloud's own credential files
/// again, and sends the request once more.
pub struct Rotating {
    reload: Reload,
    host: Arc<dyn Host>,
    current: Mutex<Current>,
}

/// Makes a client from the files as they are now, or returns `None` if they cannot be used.
type Reload = Box<dyn Fn() -> Option<Arc<dyn Bucket>> + Send + Sync>;

struct Current {
    client: Arc<dyn Bucket>,
    loaded: Instant,
}

impl Rotating {
    pub fn new(client: Arc<dyn Bucket>, reload: Reload, host: Arc<dyn Host>) -> Self {
        Self { reload, host, current: Mutex::new(Current { client, loaded: Instant::now() }) }
    }

    async fn send<T, F>(&self, request: impl Fn(Arc<dyn Bucket>) -> F) -> Result<T, BucketError>
    where
        F: Future<Output = Result<T, BucketError>>,
    {
        let first = self.current.lock().client.clone();
        match request(first.clone()).await {
            Err(refusal @ (BucketError::Denied(_) | BucketError::Rejected(_))) => {
                match self.replace(&first) {
                    Some(newer) => request(newer).await,
                    None => Err(refusal),
                }
            }
            reply => reply,
        }
    }

    /// Returns a client that is newer than `refused`. A file that is half written changes nothing.
    fn replace(&self, refused: &Arc<dyn Bucket>) -> Option<Arc<dyn Bucket>> {
        let Current { client, loaded } = &mut *self.current.lock();
        if Arc::ptr_eq(client, refused) && loaded.elapsed() >= RELOAD_PAUSE {
            *loaded = Instant::now();
            *client = (self.reload)()?;
        }
        (!Arc::ptr_eq(client, refused)).then(|| client.clone())
    }
}

#[async_trait]
impl Bucket for Rotating {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError> {
        self.send(|client| signing::put(&*self.host, client, key.into(), bytes.clone())).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError> {
        let range = &range;
        self.send(|client| async move { client.get(key, range.clone()).await }).await
    }

    async fn stream(&self, key: &str, range: Range<u64>) -> Result<BodyStream, BucketError> {
        let range = &range;
        self.send(|client| async move { client.stream(key, range.clone()).await }).await
    }

    async fn head(&self, key: &str) -> Result<u64, BucketError> {
        self.send(|client| async move { client.head(key).await }).await
    }

    async fn metadata(&self, key: &str) -> Result<Metadata, BucketError> {
        self.send(|client| async move { client.metadata(key).await }).await
    }

    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError> {
        self.send(|client| async move { client.list(request).await }).await
    }

    async fn list_after(&self, request: &ListRequest, after: &str) -> Result<Page, BucketError> {
        self.send(|client| async move { client.list_after(request, after).await }).await
    }

    async fn delete(&self, key: &str) -> Result<(), BucketError> {
        self.send(|client| async move { client.delete(key).await }).await
    }
}
