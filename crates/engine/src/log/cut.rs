//! Making a layer of what the log holds, and going back to one. Neither reads nor copies any data.

use std::io;
use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use mica_format::PAGE;
use mica_store::Head;
use tokio::time::Instant;

use super::Log;
use super::index::Index;
use super::layer::{BaseLayer, Layer, LayerSegment, Layers};
use super::pool::SegmentRef;
use super::segment::Segment;
use super::tail::{Slot, Tail, UsedSegment};
use super::view::Writes;

/// The log at one instant, before its segments are durable in the pool.
pub struct LayerCut {
    indexes: [Index; 2],
    base: Option<Arc<Layer>>,
    own: Vec<Own>,
    /// The segment that the cut has ended, and how much of its file is used.
    ended: Option<(Slot, u64)>,
}

struct Own {
    slot: Slot,
    segment: Arc<Segment>,
    part: LayerSegment,
    file_bytes: u64,
    is_synced: bool,
    pooled: Option<SegmentRef>,
}

impl LayerCut {
    pub fn unsaved_bytes(&self) -> u64 {
        self.indexes.iter().map(Index::unsaved_bytes).sum()
    }
}

impl Log {
    /// Cuts the logs at one instant. They must be in the order of their disks' names.
    ///
    /// A log never writes to its cut's segments again, and otherwise goes on as before. So does a
    /// checkpoint that is running.
    pub fn cut_together(logs: &[&Self]) -> Vec<LayerCut> {
        let mut tails: Vec<_> = logs.iter().map(|log| log.tail.lock()).collect();
        logs.iter().zip(&mut tails).map(|(log, tail)| log.cut(tail)).collect()
    }

    fn cut(&self, tail: &mut Tail) -> LayerCut {
        let ended = tail.active.as_ref().map(|active| {
            let seal_bytes = active.entries.len().next_multiple_of(PAGE) as u64;
            (active.slot, u64::from(tail.held[&active.slot].end) + seal_bytes)
        });
        self.seal(tail);
        let covered = tail.covered;
        let describe = |(&slot, held): (&Slot, &UsedSegment)| {
            let (nonce, last) = (held.segment.nonce, held.last_sequence);
            Own {
                slot,
                segment: held.segment.clone(),
                part: LayerSegment {
                    nonce,
                    covered,
                    whole_to: held.recovered_to.unwrap_or(last),
                    last,
                },
                file_bytes: held.file_bytes,
                is_synced: held.synced >= last,
                pooled: held.pooled.clone(),
            }
        };
        let live = tail
            .held
            .iter()
            .filter(|(_, held)| held.live_bytes() > 0 && held.last_sequence > covered);
        let mut own: Vec<_> = live.map(describe).collect();
        own.sort_by_key(|it| it.part.last);
        tail.shared.extend(own.iter().map(|it| it.slot));
        let view = self.view.read();
        let indexes = view.share();
        LayerCut { indexes, base: tail.layer.as_ref().map(|it| it.layer.clone()), own, ended }
    }

    /// Makes the cut survive a power cut and the deletion of this log. It waits for the SSD.
    pub fn make_layer(
        &self,
        LayerCut { indexes, base, own, ended }: LayerCut,
        layers: &Layers,
    ) -> io::Result<Arc<Layer>> {
        // Linux reports a failed write to only one sync of a descriptor.
        let one_at_a_time = self.syncing.lock();
        let mut added = Vec::new();
        for own in own
            .iter()
            .filter(|it| it.pooled.as_ref().is_none_or(|it| !it.file.is_durable.load(SeqCst)))
        {
            let mut file_bytes = own.file_bytes;
            if let Some((_, used)) =
                ended.filter(|&(slot, used)| slot == own.slot && used < file_bytes)
            {
                own.segment.file.truncate(used)?;
                file_bytes = used;
            }
            if !own.is_synced {
                let fail =
                    |error: &io::Error| self.fail(format!("a sync of the SSD failed ({error})"));
                own.segment.file.sync().inspect_err(fail)?;
            }
            let path = self.options.segment_path(own.slot);
            added.push((own, layers.pool.add(own.part.nonce, &path, file_bytes)?));
        }
        if !added.is_empty() {
            layers.pool.sync()?;
        }
        drop(one_at_a_time);

        let mut tail = self.tail.lock();
        if let Some(cause) = self.failure() {
            return Err(io::Error::other(cause));
        }
        for (own, pooled) in &added {
            // The name that was linked may be another log's by now.
            let held =
                tail.held.get_mut(&own.slot).filter(|it| Arc::ptr_eq(&it.segment, &own.segment));
            match held {
                Some(held) => self.count_in_pool(held, pooled.clone()),
                None if own.pooled.is_some() || pooled.file.is_durable.load(SeqCst) => {}
                None => return Err(io::Error::other("it was detached meanwhile")),
            }
            pooled.file.is_durable.store(true, SeqCst);
        }
        drop(tail);
        let older = base.iter().flat_map(|it| it.segments.iter().copied());
        let segments: Vec<_> = older.chain(own.iter().map(|it| it.part)).collect();
        Ok(layers.open_with(&segments, Some(indexes)))
    }

    fn count_in_pool(&self, held: &mut UsedSegment, pooled: SegmentRef) {
        self.budget().held_bytes.change(take(&mut held.file_bytes), 0);
        held.pooled = Some(pooled);
    }

    /// Replaces all writes so far with those of `base` on top of `head`. The log must be paused, and
    /// not frozen. The result holds the old writes, and takes long to drop.
    pub fn roll_back(&self, base: BaseLayer, index: &Index, head: &Head) -> impl Send + use<> {
        let mut tail = self.tail.lock();
        assert!(
            tail.frozen.is_none() && tail.last_sequence < base.sequence,
            "nothing has been written since"
        );
        self.seal(&mut tail);
        tail.observers.drain(..).for_each(|observer| observer.rolled_back());
        (tail.covered, tail.last_frozen) = (base.sequence - 1, base.sequence - 1);
        (tail.last_sequence, tail.synced, tail.base) = (base.sequence, base.sequence, head.id);
        let writes = self.change_view(&tail, |view| {
            view.base = Arc::new(head.contents.root.clone());
            // The store is as far behind as it was.
            let since = view.active.since.or(Some(Instant::now()));
            replace(&mut view.active, Writes { index: index.fork(), since })
        });
        (writes, tail.layer.replace(base))
    }

    /// Whether the log lies on another root than the last commit, so that no copy of it is of use.
    pub fn is_rolled_back(&self) -> bool {
        self.tail.lock().is_rolled_back()
    }

    pub fn has_layer(&self) -> bool {
        self.tail.lock().layer.is_some()
    }

    /// Returns the log's layer without the segments that durable writes have replaced, if there are
    /// any. Unless `is_urgent`, it leaves a layer that others share as it is. It waits for the SSD.
    pub fn pruned_layer(&self, layers: &Layers, is_urgent: bool) -> Option<BaseLayer> {
        let tail = self.tail.lock();
        let base = tail
            .layer
            .as_ref()
            .filter(|it| is_urgent || Arc::strong_count(&it.layer) == 1)?
            .clone();
        let view = self.view.read();
        let indexes = view.share();
        drop((view, tail));
        let layer = layers.pruned(&base.layer, &indexes)?;
        self.sync().ok().map(|()| BaseLayer { layer, ..base })
    }

    /// The disk's state must name the result of [`Self::pruned_layer`] by now.
    pub fn replace_layer(&self, pruned: BaseLayer) {
        let mut tail = self.tail.lock();
        let old = tail
            .layer
            .as_mut()
            .filter(|it| it.sequence == pruned.sequence)
            .map(|it| replace(it, pruned));
        drop(tail);
        drop(old);
    }
}
