//! A [`Bucket`] over `object_store`: S3, GCS, Azure or a folder.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{GetOptions, ListResult, ObjectStore, ObjectStoreExt};

use mica_store::bucket::{BodyStream, Bucket, BucketError, ListRequest, Listed, Metadata, Page};

use crate::http::{Archived, LastPage, find, root_cause};
use crate::replies::not_an_object_store;

/// An object of this size holds data, of which the node has its own copy.
const LARGE_BYTES: usize = 1 << 20;

pub struct Adapter {
    objects: Arc<dyn ObjectStore>,
    /// The paged listing of a cloud. A folder has none.
    pages: Option<Arc<dyn PaginatedListStore>>,
    /// It is empty, or ends with `/`.
    prefix: String,
    /// For a folder, its `format` subfolder. If that is missing, the store is not there.
    format_dir: Option<PathBuf>,
}

impl Adapter {
    pub fn cloud(client: impl ObjectStore + PaginatedListStore, prefix: &Path) -> Self {
        let client = Arc::new(client);
        Self {
            objects: client.clone(),
            pages: Some(client),
            prefix: with_slash(prefix),
            format_dir: None,
        }
    }

    /// The folder need not exist yet. `path` is absolute.
    pub fn folder(path: &std::path::Path) -> Result<Self, object_store::path::Error> {
        let prefix = with_slash(&Path::from_absolute_path(path)?);
        Ok(Self {
            objects: Arc::new(LocalFileSystem::new().with_fsync(true)),
            pages: None,
            prefix,
            format_dir: Some(path.join("format")),
        })
    }

    /// A folder that is not mounted looks empty, and a PUT would create it anew under the mount point.
    fn path(&self, key: &str) -> Result<Path, BucketError> {
        if !key.starts_with("format/")
            && self.format_dir.as_ref().is_some_and(|format_dir| !format_dir.is_dir())
        {
            return Err(BucketError::NoBucket);
        }
        Path::parse(format!("{}{key}", self.prefix)).map_err(|_| BucketError::NotFound)
    }

    /// Stores differ in how they refuse a range that starts past the end.
    async fn nothing_if_past_the_end(
        &self,
        key: &str,
        start: u64,
        error: BucketError,
    ) -> Result<Bytes, BucketError> {
        let may_be = matches!(error, BucketError::Rejected(_) | BucketError::Unavailable(_));
        if may_be && self.head(key).await.is_ok_and(|size| size <= start) {
            Ok(Bytes::new())
        } else {
            Err(error)
        }
    }

    async fn list_page(
        &self,
        request: &ListRequest,
        after: Option<&str>,
    ) -> Result<Page, BucketError> {
        let prefix = format!("{}{}", self.prefix, request.prefix);
        let offset = after.map(|after| format!("{}{after}", self.prefix));
        let reply = match &self.pages {
            Some(pages) => {
                let options = PaginatedListOptions {
                    delimiter: request.folders.then(|| "/".into()),
                    max_keys: Some(request.limit),
                    page_token: request.token.clone(),
                    offset,
                    ..Default::default()
                };
                let page = pages.list_paginated(Some(&prefix), options).await;
                page.map(|page| (page.result, page.page_token))
            }
            None => self.list_folder(request, &self.path(&request.prefix)?, offset).await,
        };
        let (result, next) = reply.map_err(|error| without_object(classify(&error)))?;
        let next = next.filter(|_| result.extensions.get::<LastPage>().is_none());
        let objects = result.objects.iter().filter_map(|meta| {
            Some(Listed {
                key: meta.location.as_ref().strip_prefix(&self.prefix)?.into(),
                bytes: meta.size,
                modified_ms: meta.last_modified.timestamp_millis().max(0) as u64,
            })
        });
        let folders =
            result.common_prefixes.iter().filter_map(|path| path.filename().map(String::from));
        let mut page = Page { objects: objects.collect(), folders: folders.collect(), next };
        // A folder has no order of its own, and each of its pages holds whole subfolders.
        if self.pages.is_none() {
            page.objects.sort_by(|a, b| a.key.cmp(&b.key));
        }
        Ok(page)
    }

    /// A page ends with a whole subfolder, so that a large store is never in memory at once.
    async fn list_folder(
        &self,
        request: &ListRequest,
        path: &Path,
        offset: Option<String>,
    ) -> object_store::Result<(ListResult, Option<String>)> {
        let mut page = self.objects.list_with_delimiter(Some(path)).await?;
        if request.folders {
            return Ok((page, None));
        }
        let mut subfolders = std::mem::take(&mut page.common_prefixes);
        // Subfolders come whole and in the order of their names, so one that has the offset stays.
        let first = offset.as_deref().and_then(|offset| {
            offset.strip_prefix(path.as_ref())?.strip_prefix('/')?.split('/').next()
        });
        subfolders.retain(|subfolder| {
            request.token.as_deref().is_none_or(|done| subfolder.as_ref() > done)
                && subfolder.filename() >= first
        });
        subfolders.sort();
        if request.token.is_some() {
            page.objects.clear();
        }
        for subfolder in subfolders {
            page.objects.extend(self.objects.list(Some(&subfolder)).try_collect::<Vec<_>>().await?);
            if page.objects.len() >= ListRequest::PAGE_KEYS {
                return Ok((page, Some(subfolder.into())));
            }
        }
        Ok((page, None))
    }
}

/// The file is synced, and not about to be read. The next upload can then reuse its memory.
async fn drop_from_page_cache(path: PathBuf) {
    if let Ok(file) = tokio::fs::File::open(path).await {
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
    }
}

fn with_slash(prefix: &Path) -> String {
    if prefix.as_ref().is_empty() { String::new() } else { format!("{prefix}/") }
}

#[async_trait]
impl Bucket for Adapter {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError> {
        let is_large = bytes.len() >= LARGE_BYTES;
        let reply = self.objects.put(&self.path(key)?, bytes.into()).await;
        reply.map_err(|error| without_object(classify(&error)))?;
        if let Some(folder) =
            self.format_dir.as_ref().and_then(|it| it.parent()).filter(|_| is_large)
        {
            drop_from_page_cache(folder.join(key)).await;
        }
        Ok(())
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError> {
        let path = self.path(key)?;
        let Some(range) = range else {
            let bytes = async { self.objects.get(&path).await?.bytes().await };
            return bytes.await.map_err(|error| classify(&error));
        };
        match self.objects.get_range(&path, range.clone()).await {
            Ok(bytes) => Ok(bytes),
            Err(error) => self.nothing_if_past_the_end(key, range.start, classify(&error)).await,
        }
    }

    async fn stream(&self, key: &str, range: Range<u64>) -> Result<BodyStream, BucketError> {
        let options = GetOptions::new().with_range(Some(range.clone()));
        let whole = match self.pages {
            // A file is read best in one piece.
            None => self.get(key, Some(range)).await?,
            Some(_) => match self.objects.get_opts(&self.path(key)?, options).await {
                Ok(reply) => {
                    return Ok(reply.into_stream().map_err(|error| classify(&error)).boxed());
                }
                Err(error) => {
                    self.nothing_if_past_the_end(key, range.start, classify(&error)).await?
                }
            },
        };
        Ok(futures::stream::iter([Ok(whole)]).boxed())
    }

    async fn head(&self, key: &str) -> Result<u64, BucketError> {
        Ok(self.metadata(key).await?.bytes)
    }

    async fn metadata(&self, key: &str) -> Result<Metadata, BucketError> {
        let options = GetOptions::new().with_head(true);
        let reply = self.objects.get_opts(&self.path(key)?, options).await;
        let reply = reply.map_err(|error| classify(&error))?;
        Ok(Metadata::new(reply.meta.size, reply.extensions.get::<Archived>().is_some()))
    }

    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError> {
        self.list_page(request, None).await
    }

    async fn list_after(&self, request: &ListRequest, after: &str) -> Result<Page, BucketError> {
        match self.list_page(request, Some(after)).await {
            // Not every store knows the parameter.
            Err(BucketError::Rejected(_)) => self.list(request).await,
            page => page,
        }
    }

    async fn delete(&self, key: &str) -> Result<(), BucketError> {
        match self.objects.delete(&self.path(key)?).await.map_err(|error| classify(&error)) {
            Ok(()) | Err(BucketError::NotFound) => {}
            error => return error,
        }
        // In a folder, a name or a writer would leave its subfolder behind. The kernel removes only
        // one that is empty, and a PUT creates it again.
        if let Some(store) = self.format_dir.as_ref().and_then(|it| it.parent())
            && let Some((subfolder, _)) = key.rsplit_once('/')
            && let Some((
                "disks" | "snapshots" | "packs" | "intents" | "pins" | "profiles" | "copies",
                _,
            )) = subfolder.split_once('/')
        {
            let _ = tokio::fs::remove_dir(store.join(subfolder)).await;
        }
        Ok(())
    }
}

/// A request that needs no object to exist can only have missed the bucket.
fn without_object(error: BucketError) -> BucketError {
    if error == BucketError::NotFound { BucketError::NoBucket } else { error }
}

/// The HTTP client has already judged each reply. What is left are the errors of a folder, of a
/// body that breaks off or cannot be parsed, and of the parts of Azure's batch requests.
fn classify(error: &object_store::Error) -> BucketError {
    match error {
        _ if let Some(judged) = find::<BucketError>(error) => judged.clone(),
        _ if find::<quick_xml::DeError>(error).is_some() => not_an_object_store(),
        object_store::Error::NotFound { .. } => BucketError::NotFound,
        object_store::Error::PermissionDenied { .. } => BucketError::denied("HTTP 403"),
        _ => BucketError::unavailable(&root_cause(error)),
    }
}
