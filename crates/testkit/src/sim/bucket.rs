//! A bucket in memory, behind a network that delays, refuses and loses.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use mica_store::bucket::{BodyStream, Bucket, BucketError, ListRequest, Listed, Metadata, Page};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Dice;
use super::host::Clock;

const PIECE_BYTES: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Put,
    Get,
    Head,
    List,
    Delete,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub verb: Verb,
    pub key: String,
    pub bytes: usize,
}

/// What one node's network does to its requests.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Every request is refused.
    pub down: bool,
    /// No request is ever answered.
    pub hung: bool,
    pub refused_percent: u64,
    /// The request takes effect, and the caller gets an error.
    pub lost_reply_percent: u64,
    /// The caller gets an error, and the request takes effect up to a minute later.
    pub late_percent: u64,
    pub max_delay_ms: u64,
    /// Every request takes this long on top.
    pub latency_ms: u64,
    /// Shared by all transfers. 0 is no limit.
    pub bytes_per_second: u64,
    /// The body of a GET arrives piece by piece. Otherwise it comes whole, as from a buffering proxy.
    pub streams: bool,
    /// The most keys in a page of a listing. 0 is no limit.
    pub page_keys: usize,
    pub order: Order,
    pub last_token: LastToken,
    /// A listing starts at its first key, wherever it was asked to.
    pub ignores_start: bool,
    /// Such requests wait for as long as this is set.
    pub held: Option<(Verb, &'static str)>,
}

/// The order in which a listing's keys come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Ascending,
    Descending,
    /// By a hash of the key, as in S3 Express.
    Hashed,
    /// Each page is sorted, but a hash decides which keys it has.
    HashedPages,
}

impl Order {
    /// Where a key or a folder comes in the listing.
    fn rank(self, name: &str) -> String {
        match self {
            Self::Ascending => name.into(),
            Self::Descending => name.bytes().map(|byte| format!("{:02x}", !byte)).collect(),
            Self::Hashed | Self::HashedPages => {
                let mut hasher = DefaultHasher::new();
                name.hash(&mut hasher);
                format!("{:016x}", hasher.finish())
            }
        }
    }
}

/// The continuation token on the last page of a listing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LastToken {
    #[default]
    None,
    Empty,
    /// The one that the request had.
    Repeated,
}

/// One node's way to the bucket. Others are made with [`MemBucket::another_link`].
#[derive(Clone)]
pub struct MemBucket {
    objects: Arc<Mutex<Objects>>,
    link: Arc<Mutex<Link>>,
    alive: Arc<AtomicBool>,
    dice: Dice,
    clock: Clock,
}

#[derive(Default)]
struct Objects {
    current: BTreeMap<String, (Bytes, u64)>,
    /// What each key ever held.
    written: HashMap<String, Bytes>,
    rewritten: Option<String>,
    archived: HashSet<String>,
    changes: u64,
}

impl Objects {
    fn check_online(&self, key: &str) -> Result<(), BucketError> {
        match self.archived.contains(key) {
            true => Err(BucketError::rejected("HTTP 409 BlobArchived")),
            false => Ok(()),
        }
    }
}

#[derive(Default)]
struct Link {
    faults: Faults,
    requests: Vec<Request>,
    transfers: u64,
    held: usize,
    /// See [`MemBucket::hold_after`].
    allowance: Option<usize>,
    puts: usize,
    most_puts: usize,
}

impl Link {
    fn admits(&mut self, verb: Verb, key: &str) -> bool {
        let is_held =
            self.faults.held.is_some_and(|(held, text)| held == verb && key.contains(text));
        if is_held || self.allowance == Some(0) {
            return false;
        }
        self.allowance = self.allowance.map(|left| left - 1);
        true
    }
}

/// Undoes a count when a request ends or is dropped.
struct Counted<'a>(&'a Mutex<Link>, fn(&mut Link));

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.1(&mut self.0.lock());
    }
}

impl MemBucket {
    pub(super) fn new(dice: &Dice, clock: Clock) -> Self {
        Self {
            objects: Arc::default(),
            link: Arc::default(),
            alive: Arc::new(true.into()),
            dice: dice.clone(),
            clock,
        }
    }

    pub fn another_link(&self) -> Self {
        Self { link: Arc::default(), ..self.clone() }
    }

    /// This link for a process that sends nothing once `alive` is false.
    pub(super) fn for_process(&self, alive: &Arc<AtomicBool>) -> Self {
        Self { alive: alive.clone(), ..self.clone() }
    }

    pub fn set_faults(&self, faults: Faults) {
        self.link.lock().faults = faults;
    }

    /// The requests on this link since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.link.lock().requests)
    }

    pub fn take_uploaded_bytes(&self) -> usize {
        self.take_requests()
            .iter()
            .filter(|request| request.verb == Verb::Put)
            .map(|request| request.bytes)
            .sum()
    }

    pub fn most_puts_in_flight(&self) -> usize {
        self.link.lock().most_puts
    }

    /// Lets so many more requests through, and makes the others wait. `None` lifts that.
    pub fn hold_after(&self, requests: Option<usize>) {
        self.link.lock().allowance = requests;
    }

    /// Returns once a request waits for [`Faults::held`] to be lifted.
    pub async fn until_one_is_held(&self) {
        while self.link.lock().held == 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        self.objects.lock().current.keys().filter(|key| key.starts_with(prefix)).cloned().collect()
    }

    pub fn stored_bytes(&self) -> usize {
        self.objects.lock().current.values().map(|(bytes, _)| bytes.len()).sum()
    }

    pub fn object(&self, key: &str) -> Option<Vec<u8>> {
        self.objects.lock().current.get(key).map(|(bytes, _)| bytes.to_vec())
    }

    /// Replaces or removes an object behind mica's back.
    pub fn tamper(&self, key: &str, bytes: Option<Vec<u8>>) {
        let current = &mut self.objects.lock().current;
        match bytes {
            Some(bytes) => current.insert(key.into(), (bytes.into(), self.clock.wall_ms())),
            None => current.remove(key),
        };
    }

    /// Moves an object to an archive storage class. As on Azure, it is still listed and has its
    /// size, but can be neither read nor overwritten.
    pub fn archive(&self, key: &str) {
        self.objects.lock().archived.insert(key.into());
    }

    /// Counts PUTs and DELETEs.
    pub fn changes(&self) -> u64 {
        self.objects.lock().changes
    }

    pub fn has(&self, key: &str) -> bool {
        self.objects.lock().current.contains_key(key)
    }

    /// A key that was written with two different contents.
    pub fn rewritten_key(&self) -> Option<String> {
        self.objects.lock().rewritten.clone()
    }

    /// Carries a request with `sent` bytes to the bucket, and the reply with `received` bytes back.
    async fn exchange<T: Send + 'static>(
        &self,
        (verb, key, sent): (Verb, &str, usize),
        effect: impl FnOnce(&mut Objects) -> Result<(T, usize), BucketError> + Send + 'static,
    ) -> Result<T, BucketError> {
        let faults = self.link.lock().faults.clone();
        if faults.hung || !self.alive.load(Relaxed) {
            self.link.lock().requests.push(Request { verb, key: key.into(), bytes: 0 });
            std::future::pending::<()>().await;
        }
        let delay = || sleep(Duration::from_millis(self.dice.below(faults.max_delay_ms + 1)));
        let unavailable = || Err(BucketError::unavailable("HTTP 503"));
        self.wait_while_held(verb, key).await;
        if faults.latency_ms > 0 {
            sleep(Duration::from_millis(faults.latency_ms)).await;
        }
        delay().await;
        if faults.down || self.dice.percent(faults.refused_percent) {
            self.link.lock().requests.push(Request { verb, key: key.into(), bytes: 0 });
            return unavailable();
        }
        if self.dice.percent(faults.late_percent) {
            let (objects, late) =
                (self.objects.clone(), Duration::from_millis(self.dice.below(60_000)));
            tokio::spawn(async move {
                sleep(late).await;
                let _ = effect(&mut objects.lock());
            });
            return unavailable();
        }
        self.transfer(sent).await;
        let outcome = effect(&mut self.objects.lock());
        let received = outcome.as_ref().map_or(0, |(_, received)| *received);
        self.link.lock().requests.push(Request { verb, key: key.into(), bytes: sent + received });
        if !(faults.streams && verb == Verb::Get) {
            self.transfer(received).await;
        }
        delay().await;
        if self.dice.percent(faults.lost_reply_percent) {
            unavailable()
        } else {
            outcome.map(|(reply, _)| reply)
        }
    }

    async fn list_page(&self, request: &ListRequest, after: &str) -> Result<Page, BucketError> {
        let ListRequest { prefix, folders, limit, token } = request.clone();
        let Faults { page_keys, order, last_token, ignores_start, .. } = self.link.lock().faults;
        let start = if ignores_start { String::new() } else { after.to_owned() };
        let limit = if page_keys > 0 { page_keys.min(limit) } else { limit };
        let list = move |objects: &mut Objects| {
            // Each entry is a key, or a folder with its closing slash.
            let mut entries: Vec<_> = (objects.current.range(prefix.clone()..))
                .map_while(|(key, _)| Some((key, key.strip_prefix(&prefix)?)))
                .map(|(key, rest)| match rest.find('/').filter(|_| folders) {
                    Some(slash) => &key[..=prefix.len() + slash],
                    None => key,
                })
                .collect();
            entries.dedup();
            entries.retain(|entry| **entry > *start);
            if order != Order::Ascending {
                entries.sort_by_cached_key(|entry| order.rank(entry));
            }
            if let Some(after) = token.as_deref().map(|token| order.rank(token)) {
                entries.drain(..entries.partition_point(|entry| order.rank(entry) <= after));
            }
            let next = match last_token {
                _ if entries.len() > limit => Some(entries[limit - 1].to_owned()),
                LastToken::None => None,
                LastToken::Empty => Some(String::new()),
                LastToken::Repeated => token,
            };
            entries.truncate(limit);
            if order == Order::HashedPages {
                entries.sort();
            }
            let mut page = Page { next, ..Page::default() };
            for entry in entries {
                match objects.current.get(entry) {
                    Some((bytes, modified_ms)) => page.objects.push(Listed {
                        key: entry.into(),
                        bytes: bytes.len() as u64,
                        modified_ms: *modified_ms,
                    }),
                    None => page.folders.push(entry[prefix.len()..entry.len() - 1].into()),
                }
            }
            let bytes = 300 * (1 + page.objects.len() + page.folders.len());
            Ok((page, bytes))
        };
        self.exchange((Verb::List, &request.prefix, 0), list).await
    }

    fn streams(&self) -> bool {
        self.link.lock().faults.streams
    }

    /// If the link streams, the body has yet to be transferred.
    async fn begin_get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError> {
        let name = key.to_owned();
        let get = move |objects: &mut Objects| {
            objects.check_online(&name)?;
            let (bytes, _) = objects.current.get(&name).ok_or(BucketError::NotFound)?;
            let within = |at: u64| (at as usize).min(bytes.len());
            let part = range
                .map_or(bytes.clone(), |range| bytes.slice(within(range.start)..within(range.end)));
            Ok((part.clone(), part.len()))
        };
        self.exchange((Verb::Get, key, 0), get).await
    }

    async fn wait_while_held(&self, verb: Verb, key: &str) {
        self.link.lock().held += 1;
        let _held = Counted(&self.link, |link| link.held -= 1);
        while !self.link.lock().admits(verb, key) {
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn transfer(&self, bytes: usize) {
        self.link.lock().transfers += 1;
        let _transfer = Counted(&self.link, |link| link.transfers -= 1);
        let mut left = bytes as u64;
        while left > 0 {
            let (rate, transfers) = {
                let link = self.link.lock();
                (link.faults.bytes_per_second, link.transfers)
            };
            if rate == 0 {
                return;
            }
            let step_ms = (left.min(64_000) * 1000).div_ceil(rate).min(100);
            sleep(Duration::from_millis(step_ms)).await;
            left = left.saturating_sub((rate * step_ms / 1000).div_ceil(transfers));
        }
    }
}

#[async_trait]
impl Bucket for MemBucket {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), BucketError> {
        {
            let mut link = self.link.lock();
            link.puts += 1;
            link.most_puts = link.most_puts.max(link.puts);
        }
        let _put = Counted(&self.link, |link| link.puts -= 1);
        let (name, clock) = (key.to_owned(), self.clock);
        let request = (Verb::Put, key, bytes.len());
        let put = move |objects: &mut Objects| {
            objects.check_online(&name)?;
            if objects
                .written
                .insert(name.clone(), bytes.clone())
                .is_some_and(|before| before != bytes)
            {
                objects.rewritten = Some(name.clone());
            }
            objects.changes += 1;
            objects.current.insert(name, (bytes, clock.wall_ms()));
            Ok(((), 0))
        };
        self.exchange(request, put).await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes, BucketError> {
        let (streams, body) = (self.streams(), self.begin_get(key, range).await?);
        if streams {
            self.transfer(body.len()).await;
        }
        Ok(body)
    }

    async fn stream(&self, key: &str, range: Range<u64>) -> Result<BodyStream, BucketError> {
        let (streams, body) = (self.streams(), self.begin_get(key, Some(range)).await?);
        if !streams {
            return Ok(stream::iter([Ok(body)]).boxed());
        }
        let next = |(bucket, mut left): (Self, Bytes)| async move {
            let piece =
                Some(left.split_to(left.len().min(PIECE_BYTES))).filter(|it| !it.is_empty())?;
            bucket.transfer(piece.len()).await;
            Some((Ok(piece), (bucket, left)))
        };
        Ok(stream::unfold((self.clone(), body), next).boxed())
    }

    async fn head(&self, key: &str) -> Result<u64, BucketError> {
        Ok(self.metadata(key).await?.bytes)
    }

    async fn metadata(&self, key: &str) -> Result<Metadata, BucketError> {
        let name = key.to_owned();
        let head = move |objects: &mut Objects| {
            let (bytes, _) = objects.current.get(&name).ok_or(BucketError::NotFound)?;
            Ok((Metadata::new(bytes.len() as u64, objects.archived.contains(&name)), 0))
        };
        self.exchange((Verb::Head, key, 0), head).await
    }

    async fn list(&self, request: &ListRequest) -> Result<Page, BucketError> {
        self.list_page(request, "").await
    }

    async fn list_after(&self, request: &ListRequest, after: &str) -> Result<Page, BucketError> {
        self.list_page(request, after).await
    }

    async fn delete(&self, key: &str) -> Result<(), BucketError> {
        let name = key.to_owned();
        self.exchange((Verb::Delete, key, 0), move |objects: &mut Objects| {
            objects.changes += 1;
            objects.current.remove(&name);
            objects.archived.remove(&name);
            Ok(((), 0))
        })
        .await
    }
}
