//! Filling the cache with a disk or a snapshot before anyone reads it.

use std::collections::HashSet;
use std::time::Duration;

use mica_format::frame::FrameRef;
use mica_format::gc::Prefixes;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Id, PAGE_BYTES};
use mica_store::{Profile, Subject, map};
use tokio::task::JoinSet;

use crate::cache::Pinned;
use crate::fetch::{Route, Window};
use crate::services::Services;
use crate::{Error, Result};

const FRAMES_AT_ONCE: usize = 256;
const EXTENTS_AT_ONCE: usize = 1 << 16;
const PROFILE_DOWNLOADS: usize = 4;
const REPORT_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default)]
pub struct WarmOptions {
    /// Fetches only what the boot profile of its image holds.
    pub profile: bool,
    pub pin: bool,
}

/// The sizes are uncompressed, and include the map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Warmth {
    pub total_bytes: u64,
    pub cached_bytes: u64,
}

fn pin_name(subject: &Subject) -> String {
    format!("{}:{}", subject.space, subject.name)
}

pub async fn warm(
    services: &Services,
    subject: &Subject,
    contents: &Contents,
    options: WarmOptions,
    report: &(dyn Fn(Warmth) + Sync),
) -> Result<Warmth> {
    let image = services.profiles.image(contents.image);
    let profile = match options.profile {
        true => Some(
            image
                .look_up()
                .await?
                .filter(|it| !it.entries.is_empty())
                .ok_or(Error::NoProfile(subject.clone()))?,
        ),
        false => None,
    };
    let frames = match profile.as_deref().map(Profile::frames) {
        Some(frames) => frames.collect(),
        None => all_frames(services, &contents.root).await?,
    };
    let version = if options.profile { contents.image } else { contents.root.image() };
    reserve(services, subject, &frames, options.pin.then_some((version, options.profile))).await?;
    // Whoever warms many nodes wants the data on those, and not on the image's home as well.
    let route =
        Route { image: Some(contents.image).filter(|&id| id != Id::default()), ..Route::default() };
    let downloading = async {
        match &profile {
            Some(profile) => image
                .download(profile, PROFILE_DOWNLOADS, usize::MAX, &|| ())
                .await
                .map_err(|error| {
                    if error.is_transient() {
                        error.into()
                    } else {
                        Error::NoProfile(subject.clone())
                    }
                }),
            None => download(services, &frames, route).await,
        }
    };
    let watch = async {
        let mut cached = 0;
        let total_bytes = bytes_of(frames.iter());
        loop {
            cached +=
                frames[cached..].iter().take_while(|it| services.cache.contains(&it.id)).count();
            report(Warmth { total_bytes, cached_bytes: bytes_of(frames[..cached].iter()) });
            tokio::time::sleep(REPORT_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        outcome = downloading => outcome?,
        never = watch => never,
    }
    let cached = frames.iter().filter(|frame| services.cache.contains(&frame.id));
    Ok(Warmth { total_bytes: bytes_of(frames.iter()), cached_bytes: bytes_of(cached) })
}

/// Returns whether it was pinned.
pub async fn unpin(services: &Services, subject: &Subject) -> Result<bool> {
    let (cache, files, name) = (services.cache.clone(), services.files.clone(), pin_name(subject));
    services.blocking(move || cache.unpin(&*files, &name)).await
}

/// Returns each frame of `root` once. It stops when there are more than the cache could hold.
async fn all_frames(services: &Services, root: &Root) -> Result<Vec<FrameRef>> {
    let mut frames = map::nodes(&*services.reader, &root.layers).await?;
    let (mut seen, mut from) = (HashSet::new(), 0);
    while frames.len() as u64 <= services.cache.capacity_frames() {
        let extents = services.reader.extents(root, from..u64::MAX, EXTENTS_AT_ONCE).await?;
        let Some(last) = extents.last() else { break };
        from = last.end();
        let found = extents.iter().filter_map(|extent| Some(extent.data?.frame));
        frames.extend(found.filter(|frame| seen.insert(frame.id)));
    }
    Ok(frames)
}

/// Checks that all `frames` fit, and marks those that are cached, so that none evicts another.
async fn reserve(
    services: &Services,
    subject: &Subject,
    frames: &[FrameRef],
    pin: Option<(Id, bool)>,
) -> Result<()> {
    let (cache, name) = (services.cache.clone(), pin_name(subject));
    let files = services.files.clone();
    let prefixes: Prefixes = frames.iter().map(|frame| frame.id.prefix()).collect();
    let reserve = move || match pin {
        Some((version, is_of_profile)) => {
            cache.pin(&*files, &name, Pinned { frames: prefixes, version, is_of_profile })
        }
        None => cache.check_room(&name, &prefixes),
    };
    services.blocking(reserve).await?;
    frames.iter().for_each(|frame| _ = services.cache.touch(&frame.id));
    Ok(())
}

async fn download(services: &Services, frames: &[FrameRef], route: Route) -> Result<()> {
    let (fetcher, mut gets) = (&services.reader.fetcher, JoinSet::new());
    for batch in frames.chunks(FRAMES_AT_ONCE) {
        fetcher.prefetch(batch, |_| Vec::new(), Default::default(), route, &mut gets).await;
        std::iter::from_fn(|| gets.try_join_next())
            .flatten()
            .collect::<mica_store::Result<()>>()?;
    }
    gets.join_all().await.into_iter().collect::<mica_store::Result<()>>()?;
    // The prefetch has skipped the frames that someone else was downloading.
    let lacking: Vec<_> =
        frames.iter().copied().filter(|it| !services.cache.contains(&it.id)).collect();
    for batch in lacking.chunks(FRAMES_AT_ONCE) {
        fetcher.frames(batch, &[], Window::default(), Default::default(), route).await?;
    }
    Ok(())
}

fn bytes_of<'a>(frames: impl Iterator<Item = &'a FrameRef>) -> u64 {
    frames.map(|frame| u64::from(frame.pages) * PAGE_BYTES).sum()
}
