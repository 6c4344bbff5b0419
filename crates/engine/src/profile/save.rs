//! Making the next profile from what a fork has read.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, stream};
use mica_format::PAGE;
use mica_format::frame::{Frame, FrameKind};
use mica_format::node::Root;
use mica_format::profile::Entry;
use mica_store::host::Work;
use mica_store::{Profile, Result};

use super::{Image, policy};
use crate::files::Wait;

const ENCODED_AT_ONCE: usize = 64;

impl Image {
    /// `reads` are ranges of pages in `root`, which is the image's root.
    pub async fn learn(self: Arc<Self>, root: Root, reads: Vec<Range<u64>>) {
        if let Err(error) = self.save(&root, policy::without_scans(reads)).await {
            tracing::warn!("a boot profile was not saved: {error}");
        }
    }

    async fn save(&self, root: &Root, reads: Vec<Range<u64>>) -> Result<()> {
        let (mut read, mut seen) = (Vec::new(), HashSet::new());
        for pages in reads {
            let frames = self.reader.frames_of(root, pages).await?.into_iter();
            // What the cache has lost could not be copied, and would look new after every boot.
            let frames =
                frames.filter(|frame| seen.insert(frame.id) && self.cache.contains(&frame.id));
            read.extend(frames.map(|it| policy::entry_of(&it)));
        }
        let _saving = self.saving.lock().await;
        let known = self.known.lock().clone();
        if self.improve(known.as_deref(), &read).is_none() {
            return Ok(());
        }
        // Another node may have learned the same meanwhile.
        let (newest, _) = self.look_up_own().await?;
        let Some(entries) = self.improve(newest.as_deref(), &read) else { return Ok(()) };
        if let Some(old) = newest.as_deref() {
            // The frames that stay are copied from the cache. Any that cannot be fetched are left
            // out.
            self.until_idle().await;
            let _ = self.download(old, 1, usize::MAX, &|| ()).await;
        }
        let generation = newest.map_or(0, |it| it.generation.saturating_add(1));
        let saved = self
            .store
            .patient()
            .put_profile(self.id, generation, self.encode(&entries).await)
            .await?;
        self.adopt(Some(saved.into()));
        Ok(())
    }

    fn improve(&self, old: Option<&Profile>, read: &[Entry]) -> Option<Vec<Entry>> {
        match old.filter(|old| !old.entries.is_empty() && !self.is_damaged.load(Relaxed)) {
            Some(old) if old.age(&self.store) < policy::min_age(old.generation) => None,
            Some(old) => policy::next_generation(&old.entries, read),
            None => policy::next_generation(&[], read),
        }
    }

    /// Encodes those of `entries` that the cache has.
    pub(super) async fn encode(&self, entries: &[Entry]) -> Vec<(Frame, u8)> {
        let start = |entries: Vec<Entry>| {
            let (codec, cache) = (self.store.codec().clone(), self.cache.clone());
            let encode = move |entry: Entry| {
                let mut pages =
                    vec![0; usize::from(entry.pages).clamp(1, mica_format::FRAME_PAGES) * PAGE];
                let is_here = cache.read(&entry.id, 0, &mut pages, Wait::Yes);
                is_here.then(|| (codec.encode(FrameKind::Data, &pages), entry.unread))
            };
            self.store.host().run(Work::Background, move || {
                entries.into_iter().filter_map(encode).collect::<Vec<_>>()
            })
        };
        let batches: Vec<_> = entries.chunks(ENCODED_AT_ONCE).map(Vec::from).collect();
        stream::iter(batches).map(start).buffered(self.store.host().cores()).concat().await
    }
}
