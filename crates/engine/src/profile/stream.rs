//! Bringing a profile's frames into the cache, ahead of the guests that will read them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::frame::FrameRef;
use mica_store::{Error, Profile, Result};
use parking_lot::Mutex;

use super::image::{Image, Phase};
use crate::fetch::Get;

/// A profile is fetched in about this many GETs, unless they would be too short.
const PARTS: u64 = 8;
const MIN_PART_BYTES: u64 = 4 << 20;
/// Up to this much of frames that are cached already is downloaded too, which saves a GET.
const MAX_GAP_BYTES: u64 = 512 << 10;
/// A guest waits for a frame that is this close to arriving, or two round trips away.
const MIN_HORIZON_BYTES: u64 = 2 << 20;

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
            let stream = async {
                let Some(profile) = image.look_up().await? else { return Ok(()) };
                image
                    .download(
                        &profile,
                        downloads,
                        image.cache.capacity_frames() as usize / 2,
                        &|| _ = image.phase.send_replace(Phase::Streaming),
                    )
                    .await
            };
            if let Err(error) = stream.await {
                tracing::warn!("going on without the boot profile: {error}");
            }
            image.phase.send_replace(Phase::Idle);
        });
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
            let horizon =
                frame.range().end + pace.bytes_in(2 * pace.latency).max(MIN_HORIZON_BYTES);
            let rest = &lacking[lacking.partition_point(|it| it.offset < frame.offset)..];
            fetcher.announce(
                &mut hints.lock(),
                &rest[..rest.partition_point(|it| it.range().start < horizon)],
            );
        };
        lacking.first().inspect(|first| announce_after(first));
        announced();
        let transfer = async |part: Get| {
            let permit = fetcher.permit(&part).await;
            announce_after(&part.frames[0]);
            let failure = fetcher
                .transfer(&part, Some(&permit), Default::default(), announce_after)
                .await
                .pop();
            failure.map_or(Ok(()), |(_, error)| Err(error))
        };
        let parts: Vec<_> = parts(&profile.key, &lacking).into_iter().map(transfer).collect();
        let outcome = stream::iter(parts).buffer_unordered(downloads).try_collect().await;
        self.is_damaged.fetch_or(matches!(outcome, Err(Error::Format { .. })), Relaxed);
        outcome
    }
}

fn parts(key: &str, frames: &[FrameRef]) -> Vec<Get> {
    let total_bytes: u64 = frames.iter().map(|frame| u64::from(frame.len)).sum();
    let (max_bytes, mut parts) = ((total_bytes / PARTS).max(MIN_PART_BYTES), Vec::<Get>::new());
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
