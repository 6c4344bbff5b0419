//! Filling the cache with a disk or a snapshot before anyone reads it.

use std::collections::HashSet;
use std::time::Duration;

use mica_format::frame::FrameRef;
use mica_format::gc::Prefixes;
use mica_format::node::Root;
use mica_format::record::Contents;
use mica_format::{Id, PAGE_BYTES, Space};
use mica_store::host::Work;
use mica_store::{Profile, Subject, map};
use tokio::task::JoinSet;

use crate::base::window::Window;
use crate::cache::Pinned;
use crate::{CachePin, Engine, Error, Result};

const FRAMES_AT_ONCE: usize = 256;
const EXTENTS_AT_ONCE: usize = 1 << 16;
const PROFILE_DOWNLOADS: usize = 4;
const REPORT_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, Default)]
pub struct WarmOptions {
    /// Only what its image's boot profile holds.
    pub profile: bool,
    pub pin: bool,
}

/// In bytes of pages, those of the map included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Warmth {
    pub total_bytes: u64,
    pub cached_bytes: u64,
}

fn pin_name(subject: &Subject) -> String {
    format!("{}:{}", subject.space, subject.name)
}

impl Engine {
    /// It skips what is here, so after an interruption it goes on where it was.
    pub async fn warm(
        &self,
        subject: &Subject,
        options: WarmOptions,
        report: &(dyn Fn(Warmth) + Sync),
    ) -> Result<Warmth> {
        let contents = self.contents_of(subject).await?;
        let image = self.node.profiles.image(contents.image);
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
            None => self.all_frames(&contents.root).await?,
        };
        let version = if options.profile { contents.image } else { contents.root.image() };
        self.reserve(subject, &frames, options.pin.then_some((version, options.profile))).await?;
        let download = async {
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
                None => self.download(&frames).await,
            }
        };
        let watch = async {
            let mut cached = 0;
            let total_bytes = bytes_of(frames.iter());
            loop {
                cached += frames[cached..]
                    .iter()
                    .take_while(|it| self.node.cache.contains(&it.id))
                    .count();
                report(Warmth { total_bytes, cached_bytes: bytes_of(frames[..cached].iter()) });
                tokio::time::sleep(REPORT_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            outcome = download => outcome?,
            never = watch => never,
        }
        let cached = frames.iter().filter(|frame| self.node.cache.contains(&frame.id));
        Ok(Warmth { total_bytes: bytes_of(frames.iter()), cached_bytes: bytes_of(cached) })
    }

    /// Whether writes, compaction or another import have given the name other frames than the pin
    /// has. `None` if the store does not say.
    pub async fn is_stale(&self, subject: &Subject, pin: &CachePin) -> Option<bool> {
        match self.contents_of(subject).await {
            Ok(contents) if contents.root.image() == pin.version => Some(false),
            Ok(contents) => Some(!pin.is_of_profile || contents.image != pin.version),
            Err(Error::Store(mica_store::Error::NotFound(_))) => Some(true),
            Err(_) => None,
        }
    }

    /// Says whether it was pinned.
    pub async fn unpin(&self, subject: &Subject) -> Result<bool> {
        let (node, name) = (self.node.clone(), pin_name(subject));
        self.store().host().run(Work::Blocking, move || node.cache.unpin(&*node.files, &name)).await
    }

    async fn contents_of(&self, subject: &Subject) -> Result<Contents> {
        let attached = if subject.space == Space::Disk { self.disk(&subject.name)? } else { None };
        Ok(match attached {
            Some(disk) => disk.head().contents,
            None => self.store().summary(subject).await?.head.contents,
        })
    }

    /// Each once. It stops when there are more than the cache could hold.
    async fn all_frames(&self, root: &Root) -> Result<Vec<FrameRef>> {
        let mut frames = map::nodes(&*self.node.base, &root.layers).await?;
        let (mut seen, mut from) = (HashSet::new(), 0);
        while frames.len() as u64 <= self.node.cache.lines() {
            let extents = self.node.base.extents(root, from..u64::MAX, EXTENTS_AT_ONCE).await?;
            let Some(last) = extents.last() else { break };
            from = last.end();
            let found = extents.iter().filter_map(|extent| Some(extent.data?.frame));
            frames.extend(found.filter(|frame| seen.insert(frame.id)));
        }
        Ok(frames)
    }

    /// Sees to it that no part is evicted for another.
    async fn reserve(
        &self,
        subject: &Subject,
        frames: &[FrameRef],
        pin: Option<(Id, bool)>,
    ) -> Result<()> {
        let (node, name) = (self.node.clone(), pin_name(subject));
        let prefixes: Prefixes = frames.iter().map(|frame| frame.id.prefix()).collect();
        let reserve = move || match pin {
            Some((version, is_of_profile)) => node.cache.pin(
                &*node.files,
                &name,
                Pinned { frames: prefixes, version, is_of_profile },
            ),
            None => node.cache.check_room(&name, &prefixes),
        };
        self.store().host().run(Work::Blocking, reserve).await?;
        frames.iter().for_each(|frame| _ = self.node.cache.touch(&frame.id));
        Ok(())
    }

    async fn download(&self, frames: &[FrameRef]) -> Result<()> {
        let (fetcher, mut gets) = (&self.node.base.fetcher, JoinSet::new());
        for batch in frames.chunks(FRAMES_AT_ONCE) {
            fetcher.prefetch(batch, Default::default(), &mut gets).await;
            std::iter::from_fn(|| gets.try_join_next())
                .flatten()
                .collect::<mica_store::Result<()>>()?;
        }
        gets.join_all().await.into_iter().collect::<mica_store::Result<()>>()?;
        // Those that someone else was bringing.
        let lacking: Vec<_> =
            frames.iter().copied().filter(|it| !self.node.cache.contains(&it.id)).collect();
        for batch in lacking.chunks(FRAMES_AT_ONCE) {
            fetcher.frames(batch, &[], Window::default(), Default::default()).await?;
        }
        Ok(())
    }
}

fn bytes_of<'a>(frames: impl Iterator<Item = &'a FrameRef>) -> u64 {
    frames.map(|frame| u64::from(frame.pages) * PAGE_BYTES).sum()
}
