//! Bringing a profile's frames into the cache, ahead of the guests that will read them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use mica_format::frame::FrameRef;
use mica_format::peer::Reply;
use mica_format::supply::{Fill, Query};
use mica_store::{Error, Profile, Result};
use parking_lot::Mutex;

use super::image::{Image, Kind, Phase};
use crate::fetch::{Get, Order, PeerSource, Route, Supplier};

/// A profile is fetched in about this many GETs, unless they would be too short.
const PARTS: u64 = 8;
const MIN_PART_BYTES: u64 = 4 << 20;
const MIN_HOT_PART_BYTES: u64 = 8 << 20;
/// Up to this much of frames that are cached already is downloaded too, which saves a GET.
const MAX_GAP_BYTES: u64 = 512 << 10;
/// A guest waits for a frame that is this close to arriving, or two round trips away.
const MIN_HORIZON_BYTES: u64 = 2 << 20;
/// A resumed guest reads its hot set in no set order, so it waits for frames that are this far off.
const HOT_SET_HORIZON: Duration = Duration::from_millis(500);
/// A warm peer's copy of a profile comes in queries for this many frames, a few at a time.
const COPIED_FRAMES: usize = 64;
const COPIES_AT_ONCE: usize = 3;
const ANNOUNCE_EVERY: Duration = Duration::from_millis(5);

impl Image {
    /// Starts to fetch the profile in the background, unless that is under way already.
    pub fn stream(self: &Arc<Self>, downloads: usize) {
        let begin = |phase: &mut Phase| {
            *phase == Phase::Idle && {
                *phase = Phase::LookingUp;
                true
            }
        };
        if downloads == 0 || !self.phase.send_if_modified(begin) {
            return;
        }
        let image = self.clone();
        tokio::spawn(async move {
            if let Err(error) = image.fetch(downloads).await {
                let what = if image.kind == Kind::Boot { "boot profile" } else { "hot set" };
                tracing::warn!("going on without the {what}: {error}");
            }
            image.phase.send_replace(Phase::Idle);
        });
    }

    /// A warm peer answers long before the store has said which profile is the newest.
    async fn fetch(&self, downloads: usize) -> Result<()> {
        let max_frames = self.cache.capacity_frames() as usize / 2;
        let announced = || _ = self.phase.send_replace(Phase::Streaming);
        let mut looking_up = std::pin::pin!(self.look_up());
        let newest = tokio::select! {
            biased;
            newest = &mut looking_up => newest,
            Some((supplier, mut frames)) = self.find_warm_peer() => {
                frames.truncate(max_frames);
                tokio::join!(biased; self.copy_from(&supplier, &frames, &announced), looking_up).1
            }
        };
        let Some(profile) = newest? else { return Ok(()) };
        self.download(&profile, downloads, max_frames, &announced).await
    }

    fn route(&self) -> Route {
        let image = Some(self.id).filter(|_| self.kind == Kind::Boot);
        Route { image, fill: image.map(Fill::Profile), ..Route::default() }
    }

    /// Returns the first peer that has frames of the profile which this node lacks, and those.
    async fn find_warm_peer(&self) -> Option<(Supplier, Vec<FrameRef>)> {
        let peers = &self.reader.fetcher.peers;
        let ask = |supplier: Supplier| async move {
            let reply = peers.query(&supplier, Query::Profile(self.id)).await;
            let Ok(Reply::Profile(mut frames)) = reply else { return None };
            frames.retain(|frame| frame.check().is_ok() && !self.cache.contains(&frame.id));
            (!frames.is_empty()).then_some((supplier, frames))
        };
        let suppliers = peers.suppliers(Route { fill: None, ..self.route() });
        let mut answers: FuturesUnordered<_> = suppliers.into_iter().map(ask).collect();
        while let Some(answer) = answers.next().await {
            if answer.is_some() {
                return answer;
            }
        }
        None
    }

    async fn copy_from(
        &self,
        supplier: &Supplier,
        frames: &[FrameRef],
        announced: &(dyn Fn() + Sync),
    ) {
        let fetcher = &self.reader.fetcher;
        let copy = |frames: Vec<FrameRef>| async move {
            let mut hints = fetcher.hints();
            fetcher.announce(&mut hints, &frames);
            announced();
            let lacking: Vec<_> =
                frames.into_iter().filter(|it| !self.cache.contains(&it.id)).collect();
            let order = Order::new(&lacking, Default::default(), None);
            fetcher.peers.ask_until_late(supplier, &order).await;
            order.missing().is_empty()
        };
        let copies: Vec<_> = frames.chunks(COPIED_FRAMES).map(Vec::from).map(copy).collect();
        let mut copies = stream::iter(copies).buffer_unordered(COPIES_AT_ONCE);
        while copies.next().await == Some(true) {}
    }

    /// Asks the image's peers for those of `frames` that are not cached, each until it is late. It keeps
    /// calling `announce_after` with the first frame that has yet to come.
    async fn ask_peers(&self, frames: &[FrameRef], announce_after: &(dyn Fn(&FrameRef) + Sync)) {
        let peers = &self.reader.fetcher.peers;
        for supplier in peers.suppliers(self.route()) {
            let lacking = self.lacking(frames);
            let order = Order::new(&lacking, Default::default(), None);
            let announce = async {
                for frame in &lacking {
                    while !order.has(&frame.id) {
                        announce_after(frame);
                        tokio::time::sleep(ANNOUNCE_EVERY).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = peers.ask_until_late(&supplier, &order) => {}
                () = announce.then(|()| std::future::pending()) => {}
            }
        }
    }

    fn lacking(&self, frames: &[FrameRef]) -> Vec<FrameRef> {
        frames.iter().copied().filter(|frame| !self.cache.contains(&frame.id)).collect()
    }

    pub fn is_idle(&self) -> bool {
        *self.phase.borrow() == Phase::Idle
    }

    pub fn is_streaming(&self) -> bool {
        *self.phase.borrow() == Phase::Streaming
    }

    pub async fn until_looked_up(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| *phase != Phase::LookingUp).await;
    }

    pub(super) async fn until_idle(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| *phase == Phase::Idle).await;
    }

    /// `announced` is called once readers know to wait for the first frames.
    pub async fn download(
        &self,
        profile: &Profile,
        downloads: usize,
        max_frames: usize,
        announced: &(dyn Fn() + Sync),
    ) -> Result<()> {
        let lacking: Vec<_> = profile
            .frames()
            .take(max_frames)
            .filter(|frame| !self.cache.touch(&frame.id))
            .collect();
        let (fetcher, hints) = (&self.reader.fetcher, Mutex::new(self.reader.fetcher.hints()));
        let announce_after = |frame: &FrameRef| {
            let pace = self.store.pace();
            let time = if self.kind == Kind::Boot { 2 * pace.latency } else { HOT_SET_HORIZON };
            let horizon = frame.range().end + pace.bytes_in(time).max(MIN_HORIZON_BYTES);
            let rest = &lacking[lacking.partition_point(|it| it.offset < frame.offset)..];
            fetcher.announce(
                &mut hints.lock(),
                &rest[..rest.partition_point(|it| it.range().start < horizon)],
            );
        };
        lacking.first().inspect(|first| announce_after(first));
        announced();
        let announce_after = &announce_after;
        let transfer = |part: Get| async move {
            let permit = fetcher.permit(&part).await;
            announce_after(&part.frames[0]);
            let failure = fetcher
                .transfer(&part, Some(&permit), Default::default(), announce_after)
                .await
                .pop();
            failure.map_or(Ok(()), |(_, error)| Err(error))
        };
        let download = async {
            self.ask_peers(&lacking, announce_after).await;
            if fetcher.peers.needs_sample(self.route()) {
                let rest = self.lacking(&lacking);
                if let Some(sample) =
                    parts(&profile.key, &rest, PeerSource::SAMPLE_BYTES).into_iter().next()
                {
                    transfer(sample).await?;
                    self.ask_peers(&rest, announce_after).await;
                }
            }
            let rest = self.lacking(&lacking);
            let total_bytes: u64 = rest.iter().map(|frame| u64::from(frame.len)).sum();
            let min_bytes =
                if self.kind == Kind::Boot { MIN_PART_BYTES } else { MIN_HOT_PART_BYTES };
            let parts = parts(&profile.key, &rest, (total_bytes / PARTS).max(min_bytes));
            let parts: Vec<_> = parts.into_iter().map(&transfer).collect();
            stream::iter(parts).buffer_unordered(downloads).try_collect().await
        };
        let outcome: Result<()> = download.await;
        self.is_damaged.fetch_or(matches!(outcome, Err(Error::Format { .. })), Relaxed);
        outcome
    }
}

fn parts(key: &str, frames: &[FrameRef], max_bytes: u64) -> Vec<Get> {
    let mut parts = Vec::<Get>::new();
    for frame in frames {
        let range = frame.range();
        match parts.last_mut() {
            Some(part)
                if range.start <= part.range.end + MAX_GAP_BYTES
                    && range.start < part.range.start + max_bytes =>
            {
                part.range.end = range.end;
                part.frames.push(*frame);
            }
            _ => parts.push(Get { key: key.into(), range, frames: vec![*frame] }),
        }
    }
    parts
}
