//! Where the frames come from that neither the cache nor a peer has.

use async_trait::async_trait;
use bytes::Bytes;
use mica_format::ObjectId;
use mica_store::{Pace, Result, Store};

use super::window::Get;

/// The fetcher checks every frame against its id, so a source need not be trusted.
#[async_trait]
pub trait FrameSource: Send + Sync {
    /// Gives `sink` the stored bytes of the range of `get`, each once and in order. It gives fewer
    /// if the object ends early.
    async fn download(&self, get: &Get, sink: &(dyn Fn(Bytes) + Sync)) -> Result<()>;

    /// The latency and the bandwidth of recent downloads.
    fn pace(&self) -> Pace;

    /// Fails if the source as a whole is gone. An object that it lacks is then not lost.
    async fn check_present(&self) -> Result<()>;

    /// Reports that a frame of `object` has failed its check.
    async fn report_damaged(&self, object: ObjectId);
}

#[async_trait]
impl FrameSource for Store {
    async fn download(&self, get: &Get, sink: &(dyn Fn(Bytes) + Sync)) -> Result<()> {
        Store::download(self, &get.key, get.range.clone(), sink).await
    }

    fn pace(&self) -> Pace {
        Store::pace(self)
    }

    async fn check_present(&self) -> Result<()> {
        Store::check_present(self).await
    }

    async fn report_damaged(&self, object: ObjectId) {
        Store::report_damaged(self, object).await;
    }
}
