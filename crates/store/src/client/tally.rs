//! Counting what is asked of a bucket. Every attempt counts, as it does on the bill.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::bucket::{BodyStream, Bucket, BucketError, ListRequest, Metadata, Page};

pub const VERBS: [&str; 5] = ["put", "get", "head", "list", "delete"];

/// The variants are in the order of [`VERBS`].
#[derive(Clone, Copy)]
enum Verb {
    Put,
    Get,
    Head,
    List,
    Delete,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub requests: u64,
    /// The requests that failed or were abandoned. "Not found" is not an error.
    pub errors: u64,
    pub bytes: u64,
}

pub struct CountingBucket {
    bucket: Arc<dyn Bucket>,
    tallies: Mutex<[Tally; VERBS.len()]>,
}

/// Counts as an error if it is dropped unanswered.
struct Attempt<'a> {
    bucket: &'a CountingBucket,
    verb: Verb,
    is_answered: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.bucket.tallies.lock()[self.verb as usize].errors += u64::from(!self.is_answered);
    }
}

impl CountingBucket {
    pub fn new(bucket: Arc<dyn Bucket>) -> Self {
        Self { bucket, tallies: Mutex::default() }
    }

    pub fn read(&self) -> [Tally; VERBS.len()] {
        *self.tallies.lock()
    }

    async fn count<T>(
        &self,
        verb: Verb,
        reply: impl Future<Output = Result<T, BucketError>>,
        bytes: impl FnOnce(&T) -> u64,
    ) -> Result<T, BucketError> {
        self.tallies.lock()[verb as usize].requests += 1;
        let mut attempt = Attempt { bucket: self, verb, is_answered: false };
        let reply = reply.await;
        attempt.is_answered = matches!(reply, Ok(_) | Err(BucketError::NotFound));
        self.tallies.lock()[verb as usize].bytes += reply.as_ref().map_or(0, bytes);
        reply
    }
}

#[async_trait]
impl Bucket for CountingBucket {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError> {
        let len = bytes.len() as u64;
        self.count(Verb::Put, self.bucket.put(key, bytes), |()| len).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError> {
        self.count(Verb::Get, self.bucket.get(key, range), |bytes| bytes.len() as u64).await
    }

    async fn stream(&self, key: &str, range: Range<u64>) -> Result<BodyStream, BucketError> {
        let len = range.end - range.start;
        self.count(Verb::Get, self.bucket.stream(key, range), |_| len).await
    }

    async fn head(&self, key: &str) -> Result<u64, BucketError> {
        self.count(Verb::Head, self.bucket.head(key), |_| 0).await
    }

    async fn metadata(&self, key: &str) -> Result<Metadata, BucketError> {
        self.count(Verb::Head, self.bucket.metadata(key), |_| 0).await
    }

    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError> {
        self.count(Verb::List, self.bucket.list(request), |_| 0).await
    }

    async fn list_after(&self, request: &ListRequest, after: &str) -> Result<Page, BucketError> {
        self.count(Verb::List, self.bucket.list_after(request, after), |_| 0).await
    }

    async fn delete(&self, key: &str) -> Result<(), BucketError> {
        self.count(Verb::Delete, self.bucket.delete(key), |()| 0).await
    }
}
