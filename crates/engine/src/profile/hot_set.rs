//! Saving a disk's hot set. It is stored and fetched as a profile, under the disk's uuid.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::Hash;
use mica_format::frame::FrameRef;
use mica_format::node::Root;
use mica_format::profile::Entry;
use mica_store::{Profile, Result};

use super::{Image, policy};

impl Image {
    /// Saves the frames of `root` that `reads` need, if the last hot set lacks many of them. What
    /// the profile of the disk's `image` has is left out. It returns how many bytes it uploaded.
    pub async fn save_hot_set(
        &self,
        root: &Root,
        reads: Vec<Range<u64>>,
        image: Option<&Image>,
    ) -> Result<u64> {
        let boot = image.and_then(Image::known);
        let elsewhere = boot.iter().flat_map(|it| &it.entries).map(|entry| entry.id).collect();
        let read = self.newest_frames(root, policy::without_scans(reads), elsewhere).await?;
        let next = |old: Option<&Profile>| {
            let old = old.filter(|_| !self.is_damaged.load(Relaxed));
            policy::next_hot_set(old.map_or(&[][..], |it| &it.entries), &read)
        };
        if next(self.known().as_deref()).is_none() {
            return Ok(0);
        }
        let _saving = self.saving.lock().await;
        let old = self.look_up().await?;
        let Some(entries): Option<Vec<Entry>> = next(old.as_deref()) else { return Ok(0) };
        let generation = old.as_ref().map_or(0, |it| it.generation.saturating_add(1));
        let frames = self.encode(&entries).await;
        let saved = self.store.patient().put_profile(self.id, generation, frames).await?;
        let bytes = saved.entries.iter().map(|entry| u64::from(entry.len)).sum();
        self.adopt(Some(saved.into()));
        if let Some(old) = old {
            // A node may lack the right to delete, and GC does it then.
            let _ = self.store.remove_profile(&old).await;
        }
        Ok(bytes)
    }

    /// Returns the cached frames of as many of the last `reads` as fit, in the order of the reads.
    async fn newest_frames(
        &self,
        root: &Root,
        reads: Vec<Range<u64>>,
        mut excluded: HashSet<Hash>,
    ) -> Result<Vec<FrameRef>> {
        let codec = &self.store.open().await?.codec;
        let (mut by_read, mut seen, mut bytes) = (Vec::new(), HashSet::new(), 0);
        for pages in reads.into_iter().rev() {
            let mut frames = self.reader.frames_of(root, pages).await?;
            frames.retain(|it| !excluded.contains(&it.id) && self.reader.ensure_cached(it, codec));
            let new = frames.iter().filter(|frame| seen.insert(frame.id));
            bytes += new.map(|frame| u64::from(frame.len)).sum::<u64>();
            if bytes > policy::MAX_HOT_BYTES {
                break;
            }
            by_read.push(frames);
            tokio::task::coop::consume_budget().await;
        }
        Ok(by_read.into_iter().rev().flatten().filter(|it| excluded.insert(it.id)).collect())
    }
}
