//! The handle through which every other layer reaches one store.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use mica_format::Id;
use mica_format::cipher::Secret;
use mica_format::envelope::Features;
use mica_format::frame::{Codec, FrameRef};
use mica_format::gc::Prefixes;
use mica_format::node::Node;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OnceCell;

use super::marker::{self, Opened};
use super::memo::Memos;
use crate::bucket::Bucket;
use crate::client::{Client, Pace, Tally, VERBS};
use crate::host::Host;
use crate::{Error, Result};

const INIT_ATTEMPTS: u32 = 8;

/// GC's lists by folder and key. A list never changes, so it is downloaded only once.
type ListCache = HashMap<&'static str, HashMap<String, Arc<Prefixes>>>;

/// A handle to a store. Clones share the link.
#[derive(Clone)]
pub struct Store {
    pub(crate) client: Client,
    shared: Arc<Shared>,
    /// See [`Self::counting_holds`].
    holds: Option<Arc<AtomicUsize>>,
}

struct Shared {
    key: Option<Secret>,
    expected: Option<Id>,
    opened: OnceCell<Opened>,
    lists: Mutex<ListCache>,
    memos: Memos,
}

impl Store {
    /// Makes no request. [`Self::open`] later checks that the store has the `expected` id. The
    /// handle gives up on a failing request within seconds, which suits an interactive command.
    pub fn new(
        url: &str,
        bucket: Arc<dyn Bucket>,
        host: Arc<dyn Host>,
        expected: Option<Id>,
        key: Option<Secret>,
    ) -> Self {
        let (opened, lists, memos) = Default::default();
        let shared = Shared { key, expected, opened, lists, memos };
        Self { client: Client::new(url, bucket, host), shared: Arc::new(shared), holds: None }
    }

    /// Returns a handle for moving data, which keeps retrying through a short outage.
    pub fn patient(&self) -> Self {
        Self {
            client: self.client.patient(),
            shared: self.shared.clone(),
            holds: self.holds.clone(),
        }
    }

    /// Returns a handle that counts in `holds` its claims and GC runs that may still be in the
    /// store.
    pub fn counting_holds(&self, holds: &Arc<AtomicUsize>) -> Self {
        Self { holds: Some(holds.clone()), ..self.clone() }
    }

    pub(crate) fn count_hold(&self) {
        self.holds.iter().for_each(|holds| _ = holds.fetch_add(1, Relaxed));
    }

    pub(crate) fn count_release(&self) {
        self.holds.iter().for_each(|holds| _ = holds.fetch_sub(1, Relaxed));
    }

    pub fn url(&self) -> &str {
        self.client.url()
    }

    pub fn host(&self) -> &Arc<dyn Host> {
        self.client.host()
    }

    pub fn pace(&self) -> Pace {
        self.client.pace()
    }

    /// Returns the requests made so far, in the order of [`VERBS`].
    pub fn tallies(&self) -> [Tally; VERBS.len()] {
        self.client.tallies()
    }

    pub async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.client.get(key, range).await
    }

    /// Passes each byte to `sink` once, in order, and stops early if the object does.
    pub async fn download(
        &self,
        key: &str,
        range: Range<u64>,
        sink: &(dyn Fn(Bytes) + Sync),
    ) -> Result<()> {
        self.client.download(key, range, sink).await
    }

    pub fn key(&self) -> Option<&Secret> {
        self.shared.key.as_ref()
    }

    /// Panics unless [`Self::open`] has succeeded. Every listing of records opens the store.
    pub fn codec(&self) -> &Codec {
        &self.shared.opened.get().expect("the store was opened").codec
    }

    pub(crate) fn known_lists(&self) -> MutexGuard<'_, ListCache> {
        self.shared.lists.lock()
    }

    pub(crate) fn memos(&self) -> &Memos {
        &self.shared.memos
    }

    /// Checks, once, that this is a store which this version and this key can read.
    pub async fn open(&self) -> Result<&Opened> {
        self.shared
            .opened
            .get_or_try_init(|| marker::read(&self.client, self.key(), self.shared.expected))
            .await
    }

    /// Creates the store unless it exists, and says whether it did. It is encrypted if this handle
    /// has a key.
    pub async fn init(&self) -> Result<bool> {
        for attempt in 0..INIT_ATTEMPTS {
            match self.open().await {
                Ok(_) => return Ok(false),
                Err(Error::NoStore(_)) if marker::propose(&self.client, self.key()).await? => {
                    return Ok(true);
                }
                Err(Error::NoStore(_)) => {}
                Err(error) => return Err(error),
            }
            tokio::time::sleep(self.host().jitter(Duration::from_millis(20 << attempt))).await;
        }
        Err(Error::InitContended(self.url().into()))
    }

    /// Checks that the store which was opened is still there, and has not been emptied since.
    pub async fn check_present(&self) -> Result<()> {
        let key = marker::key_of(self.open().await?.id);
        self.client.size_of(&key).await?.map(drop).ok_or_else(|| Error::NoStore(self.url().into()))
    }

    /// Checks that `allows` accepts the store's features, and that the store is still there. Since
    /// it was opened, it may have been recreated with encryption.
    pub(crate) async fn check_changeable(
        &self,
        allows: fn(Features) -> Result<(), mica_format::Error>,
    ) -> Result<()> {
        allows(self.open().await?.features)
            .map_err(Error::format(&format!("the store {}", self.url())))?;
        self.check_present().await
    }

    /// Downloads and decodes a frame, bypassing every cache.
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
}
