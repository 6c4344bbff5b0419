//! All that mica asks of an object store. None of it is conditional.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};

/// Each message continues "the store URL ...", and holds nothing of the request or the reply but
/// the status, since either may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    #[error("has no such object.")]
    NotFound,
    #[error(
        "names a folder or bucket that does not exist. Check its name and the endpoint, or create or mount it."
    )]
    NoBucket,
    #[error(
        "refused the credentials ({0}). Check the access key, the secret and their permissions."
    )]
    Denied(String),
    #[error("rejected the request ({0}). Check the endpoint, the region and the credentials.")]
    Rejected(String),
    #[error("is not available ({0}). Check the endpoint and the network.")]
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub bytes: u64,
    pub modified_ms: u64,
}

#[derive(Clone, Debug, Default)]
pub struct ListRequest {
    /// Ends with `/`.
    pub prefix: String,
    /// Lists the folders directly under the prefix, instead of all objects below it.
    pub folders: bool,
    /// A wish: a page may be shorter or longer.
    pub limit: usize,
    pub token: Option<String>,
}

impl ListRequest {
    pub const PAGE_KEYS: usize = 1000;

    /// The first page of all objects below `prefix`.
    pub fn all(prefix: &str) -> Self {
        Self { prefix: prefix.into(), folders: false, limit: Self::PAGE_KEYS, token: None }
    }
}

/// A page of a listing, in the order of its keys.
#[derive(Clone, Debug, Default)]
pub struct Page {
    pub objects: Vec<Listed>,
    /// Without the prefix and the closing `/`.
    pub folders: Vec<String>,
    pub next: Option<String>,
}

/// A reply's body, as it arrives.
pub type Pieces = BoxStream<'static, Result<Bytes, BucketError>>;

/// Each call is one attempt. A call that failed, or was dropped, may still take effect.
#[async_trait]
pub trait Bucket: Send + Sync + 'static {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError>;
    /// Gives fewer bytes than asked for if the object ends early.
    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError>;
    /// As `get`, for a caller that can use the start before the end is there.
    async fn stream(&self, key: &str, range: Range<u64>) -> Result<Pieces, BucketError> {
        Ok(stream::iter([Ok(self.get(key, Some(range)).await?)]).boxed())
    }
    /// The size of the object.
    async fn head(&self, key: &str) -> Result<u64, BucketError>;
    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError>;
    /// Succeeds if there is no such object.
    async fn delete(&self, key: &str) -> Result<(), BucketError>;
}
