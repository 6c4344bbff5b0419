//! A bucket whose credentials may be replaced while the daemon runs.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use mica_store::bucket::{Bucket, BucketError, ListRequest, Metadata, Page, Pieces};
use mica_store::host::Host;
use parking_lot::Mutex;

use super::{Location, Options, signing};
use crate::Result;

/// A burst of refused requests reads the files once.
const RELOAD_PAUSE: Duration = Duration::from_millis(100);

/// When the store refuses a request, it reads the config and the cloud's own credential files
/// again, and sends the request once more.
pub struct Rotating {
    location: Location,
    options: Options,
    host: Arc<dyn Host>,
    current: Mutex<(Arc<dyn Bucket>, Instant)>,
}

impl Rotating {
    pub fn new(location: &Location, options: &Options, host: Arc<dyn Host>) -> Result<Self> {
        let current = Mutex::new((location.client(options, &host)?, Instant::now()));
        Ok(Self { location: location.clone(), options: options.clone(), host, current })
    }

    async fn send<T, F>(&self, request: impl Fn(Arc<dyn Bucket>) -> F) -> Result<T, BucketError>
    where
        F: Future<Output = Result<T, BucketError>>,
    {
        let first = self.current.lock().0.clone();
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

    /// A client that is newer than `refused`. A file that is half written changes nothing.
    fn replace(&self, refused: &Arc<dyn Bucket>) -> Option<Arc<dyn Bucket>> {
        let (client, loaded) = &mut *self.current.lock();
        if Arc::ptr_eq(client, refused) && loaded.elapsed() >= RELOAD_PAUSE {
            *loaded = Instant::now();
            *client = self
                .options
                .reloaded()
                .and_then(|options| self.location.client(&options, &self.host))
                .ok()?;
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

    async fn stream(&self, key: &str, range: Range<u64>) -> Result<Pieces, BucketError> {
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

    async fn delete(&self, key: &str) -> Result<(), BucketError> {
        self.send(|client| async move { client.delete(key).await }).await
    }
}
