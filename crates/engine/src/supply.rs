//! Serving this node's cache to its peers, within bounds.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mica_format::frame::FrameRef;
use mica_format::peer::Reply;
use mica_format::supply::{Fill, MAX_LISTED, MAX_QUERY_BYTES, PlainFrame, Query};
use mica_format::{Hash, Id, PAGE};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::files::Wait;
use crate::peers::{Channel, PeerError, Sender};
use crate::services::Services;

const MAX_CONNECTIONS: usize = 512;
/// At most this many threads read the SSD for peers.
const MAX_READERS: usize = 4;
/// Downloads for peers hold at most this many pages in memory, which is 128 MiB.
const MAX_DOWNLOADED_PAGES: usize = 1 << 15;
const FRAMES_IN_A_REPLY: usize = 8;
const PROFILE_DOWNLOADS: usize = 4;
const PROFILE_POLL: Duration = Duration::from_millis(5);
/// This is the longest wait for the caller's next query, for it to take a reply, or for a download.
const MAX_WAIT: Duration = Duration::from_secs(10);

pub struct Supply {
    services: Arc<Services>,
    connections: Semaphore,
    readers: Semaphore,
    downloaded_pages: Semaphore,
}

impl Supply {
    pub fn new(services: Arc<Services>) -> Self {
        let [connections, readers, downloaded_pages] =
            [MAX_CONNECTIONS, MAX_READERS, MAX_DOWNLOADED_PAGES].map(Semaphore::new);
        Self { services, connections, readers, downloaded_pages }
    }

    /// Answers queries until the caller leaves or falls silent.
    pub async fn serve(&self, channel: &mut Channel) -> Result<(), PeerError> {
        let busy = |_| PeerError::Refused("serves its cache to too many others".into());
        let _connection = self.connections.try_acquire().map_err(busy)?;
        loop {
            let query = timeout(MAX_WAIT, channel.receiver.receive::<Query>(MAX_QUERY_BYTES)).await;
            let last = match query.unwrap_or(Err(PeerError::Silent))? {
                query if !query.is_valid() => {
                    return Err(PeerError::Malformed("names too many or impossible frames".into()));
                }
                Query::Frames { frames, fill } => {
                    self.send_frames(frames, fill, &mut channel.sender).await?;
                    let bytes_per_second = self.services.store.pace().bytes_per_second as u64;
                    Reply::Supplied { bytes_per_second }
                }
                Query::Reads(disk) => Reply::Reads(self.reads_of(disk)),
                Query::Profile(image) => Reply::Profile(self.cached_profile(image)),
            };
            send(&mut channel.sender, &last).await?;
        }
    }

    fn reads_of(&self, disk: Id) -> Vec<(u64, u32)> {
        let ranges = self.services.reads.find(disk).map_or(Vec::new(), |reads| reads.ranges());
        ranges
            .iter()
            .map(|it| (it.start, (it.end - it.start).try_into().unwrap_or(u32::MAX)))
            .collect()
    }

    fn cached_profile(&self, image: Id) -> Vec<FrameRef> {
        let Some(profile) = self.services.profiles.image(image).known() else { return Vec::new() };
        let cached = profile.frames().filter(|frame| self.services.cache.contains(&frame.id));
        cached.take(MAX_LISTED).collect()
    }

    async fn send_frames(
        &self,
        frames: Vec<FrameRef>,
        fill: Option<Fill>,
        sender: &mut Sender,
    ) -> Result<(), PeerError> {
        let pages = frames.iter().map(|frame| u32::from(frame.pages)).sum();
        match fill {
            Some(Fill::Profile(image)) => self.send_from_profile(frames, image, sender).await,
            Some(Fill::Objects) => match self.downloaded_pages.try_acquire_many(pages) {
                Ok(_room) => self.send_downloaded(&frames, sender).await,
                // The caller downloads the rest by itself.
                Err(_) => self.send_cached(frames, sender).await,
            },
            None => self.send_cached(frames, sender).await,
        }
    }

    /// Sends those of `frames` that the cache has.
    async fn send_cached(
        &self,
        frames: Vec<FrameRef>,
        sender: &mut Sender,
    ) -> Result<(), PeerError> {
        let Services { cache, reader, store, .. } = &*self.services;
        let mut left = frames.into_iter();
        while left.len() > 0 {
            let (cache, reader, codec) = (cache.clone(), reader.clone(), store.codec().clone());
            let read = move |frame: FrameRef| {
                reader.ensure_cached(&frame, &codec).then_some(())?;
                let mut pages = vec![0; usize::from(frame.pages) * PAGE];
                cache.read(&frame.id, 0, &mut pages, Wait::Yes).then(|| (frame.id, pages.into()))
            };
            let read_some =
                move || (left.by_ref().filter_map(read).take(FRAMES_IN_A_REPLY).collect(), left);
            let reader = self.readers.acquire().await;
            let found: Vec<_>;
            (found, left) = self.services.blocking(read_some).await;
            drop(reader);
            self.send_pages(found, sender).await?;
        }
        Ok(())
    }

    /// Sends each frame as soon as it is there. One that cannot be had is left out.
    async fn send_downloaded(
        &self,
        frames: &[FrameRef],
        sender: &mut Sender,
    ) -> Result<(), PeerError> {
        let (cached, arrivals) = self.services.reader.fetcher.start_for_peer(frames);
        self.send_cached(cached, sender).await?;
        let arrivals: FuturesUnordered<_> = arrivals
            .into_iter()
            .map(|(id, arrival)| async move { Some((id, arrival.await.ok()?.ok()?)) })
            .collect();
        let mut batches = arrivals.ready_chunks(FRAMES_IN_A_REPLY);
        while let Ok(Some(batch)) = timeout(MAX_WAIT, batches.next()).await {
            self.send_pages(batch.into_iter().flatten().collect(), sender).await?;
        }
        Ok(())
    }

    /// Sends the frames as this node's own download of the profile brings them into the cache.
    async fn send_from_profile(
        &self,
        mut left: Vec<FrameRef>,
        image: Id,
        sender: &mut Sender,
    ) -> Result<(), PeerError> {
        let (image, cache) = (self.services.profiles.image(image), &self.services.cache);
        if left.iter().any(|frame| !cache.contains(&frame.id)) {
            image.stream(PROFILE_DOWNLOADS);
        }
        let mut sent_at = Instant::now();
        loop {
            let is_over = image.is_idle() || sent_at.elapsed() > MAX_WAIT;
            let ready: Vec<_> = left.extract_if(.., |frame| cache.contains(&frame.id)).collect();
            let has_progress = !ready.is_empty();
            self.send_cached(ready, sender).await?;
            match has_progress {
                _ if is_over || left.is_empty() => return Ok(()),
                true => sent_at = Instant::now(),
                false => sleep(PROFILE_POLL).await,
            }
        }
    }

    async fn send_pages(
        &self,
        frames: Vec<(Hash, Bytes)>,
        sender: &mut Sender,
    ) -> Result<(), PeerError> {
        if frames.is_empty() {
            return Ok(());
        }
        let bytes: usize = frames.iter().map(|(_, pages)| pages.len()).sum();
        self.services.reader.fetcher.peers.traffic.lock().sent_bytes += bytes as u64;
        let plain = |(id, pages): (Hash, Bytes)| PlainFrame { id, pages: Vec::from(pages).into() };
        send(sender, &Reply::Frames(frames.into_iter().map(plain).collect())).await
    }
}

async fn send(sender: &mut Sender, reply: &Reply) -> Result<(), PeerError> {
    timeout(MAX_WAIT, sender.send(reply)).await.unwrap_or(Err(PeerError::Silent))
}
