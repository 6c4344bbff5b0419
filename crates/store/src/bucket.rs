//! The operations that mica needs from an object store. None of them is conditional.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};

/// Each message continues "the store URL ...", and holds nothing of the request or the reply but
/// the status, since either may hold a secret.
///
/// A variant's text is the whole message, with its advice. The functions that are named after the
/// variants make the usual message from a short detail, such as `HTTP 503`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    #[error("has no such object.")]
    NotFound,
    #[error(
        "names a folder or bucket that does not exist. Check its name and the endpoint, or create or mount it."
    )]
    NoBucket,
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Rejected(String),
    #[error("{0}")]
    Unavailable(String),
}

impl BucketError {
    pub fn denied(detail: &str) -> Self {
        Self::Denied(format!(
            "refused the credentials ({detail}). Check the access key, the secret and their permissions."
        ))
    }

    pub fn rejected(detail: &str) -> Self {
        Self::Rejected(format!(
            "rejected the request ({detail}). Check the endpoint, the region and the credentials."
        ))
    }

    pub fn unavailable(detail: &str) -> Self {
        Self::Unavailable(format!(
            "is not available ({detail}). Check the endpoint and the network."
        ))
    }
}

/// What a HEAD request tells of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    pub bytes: u64,
    /// It is in a storage class that has to be restored before it can be read. That includes an
    /// object which is restored for now, since the restored copy expires.
    pub is_archived: bool,
}

impl Metadata {
    pub fn new(bytes: u64, is_archived: bool) -> Self {
        Self { bytes, is_archived }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub bytes: u64,
    pub modified_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ListRequest {
    /// The prefix ends with `/`.
    pub prefix: String,
    /// Lists the folders directly under the prefix, instead of all objects below it.
    pub folders: bool,
    /// This is only a hint: a page may be shorter or longer.
    pub limit: usize,
    pub token: Option<String>,
}

impl ListRequest {
    pub const PAGE_KEYS: usize = 1000;

    /// Requests the first page of all objects below `prefix`.
    pub fn all(prefix: &str) -> Self {
        Self { prefix: prefix.into(), folders: false, limit: Self::PAGE_KEYS, token: None }
    }
}

/// A page of a listing, in the order in which the store sent it. An implementation must not sort
/// it, since that would hide a store whose pages are out of order.
#[derive(Clone, Debug, Default)]
pub struct Page {
    pub objects: Vec<Listed>,
    /// These names have neither the prefix nor the closing `/`.
    pub folders: Vec<String>,
    pub next: Option<String>,
}

/// A reply's body, as it arrives.
pub type BodyStream = BoxStream<'static, Result<Bytes, BucketError>>;
#[deprecated = "use `BodyStream`"]
pub type Pieces = BodyStream;

/// Each call is one attempt. A call that failed, or was dropped, may still take effect.
#[async_trait]
pub trait Bucket: Send + Sync + 'static {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError>;
    /// Gives fewer bytes than asked for if the object ends early.
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError>;
    /// As `get`, for a caller that can use the start before the end is there.
    async fn stream(&self, key: &str, range: Range<u64>) -> Result<BodyStream, BucketError> {
        Ok(stream::iter([Ok(self.get(key, Some(range)).await?)]).boxed())
    }
    /// Returns the size of the object.
    async fn head(&self, key: &str) -> Result<u64, BucketError>;
    /// As `head`, for a caller that will rely on reading the object later.
    async fn metadata(&self, key: &str) -> Result<Metadata, BucketError> {
        Ok(Metadata::new(self.head(key).await?, false))
    }
    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError>;
    /// As `list`, for a caller that needs no key up to `after`. That is only a hint: a store may
    /// send those keys too. The pages that follow are requested with `list`.
    async fn list_after(&self, request: &ListRequest, _after: &str) -> Result<Page, BucketError> {
        self.list(request).await
    }
    /// Succeeds if there is no such object.
    async fn delete(&self, key: &str) -> Result<(), BucketError>;
}
