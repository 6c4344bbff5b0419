//! When compaction is worth its cost, and which objects it rewrites.

use std::collections::BTreeSet;

use mica_format::node::{ObjectUse, Root};
use mica_format::{ObjectId, PAGE_BYTES};

/// A scan spends more time on the request for a pack with fewer used pages than on its bytes.
const SMALL_PACK_PAGES: u64 = 256;
/// Merging this many small packs is worth a commit.
pub const MIN_SMALL_PACKS: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// A smaller gain is not worth a commit.
    pub min_gain_bytes: u64,
    pub budget_bytes: u64,
}

impl Policy {
    /// Beside a running guest, compaction takes small steps, and only for a clear gain.
    pub const BACKGROUND: Self = Self { min_gain_bytes: 16 << 20, budget_bytes: 256 << 20 };
    /// This applies when GC asks for compaction.
    pub const THOROUGH: Self = Self { min_gain_bytes: 64 << 10, budget_bytes: 1 << 30 };

    /// Until the layers are merged, the table counts pages as used that a newer layer hides.
    pub fn should_fold(self, root: &Root) -> bool {
        let Some((oldest, newer)) = root.layers.split_first() else { return false };
        let hiding: u64 = newer.iter().map(|layer| layer.data_pages + layer.zero_pages).sum();
        !newer.is_empty()
            && hiding >= oldest.data_pages / 8
            && hiding * PAGE_BYTES >= self.min_gain_bytes
    }

    /// Returns the objects to rewrite in one step. None of them is `shared`.
    pub fn victims(self, rows: &[ObjectUse], shared: &BTreeSet<ObjectId>) -> BTreeSet<ObjectId> {
        let mut victims = Self::small_packs(rows, shared);
        victims.extend(self.sparse_objects(rows, shared));
        let mut spent_bytes = 0;
        let within_budget = |row: &&ObjectUse| {
            let has_room = spent_bytes < self.budget_bytes;
            spent_bytes += row.used_pages * PAGE_BYTES;
            has_room
        };
        victims.into_iter().take_while(within_budget).map(|row| row.object).collect()
    }

    /// Many small checkpoints scatter a disk over small packs. They are merged once they are most
    /// of its objects, and so most of the GETs of a scan. That copies little, and the result is not
    /// small.
    fn small_packs<'a>(rows: &'a [ObjectUse], shared: &BTreeSet<ObjectId>) -> Vec<&'a ObjectUse> {
        let is_small = |row: &&ObjectUse| {
            matches!(row.object, ObjectId::Pack { .. })
                && row.used_pages < SMALL_PACK_PAGES
                && !shared.contains(&row.object)
        };
        let small: Vec<_> = rows.iter().filter(is_small).collect();
        if small.len() >= MIN_SMALL_PACKS.max(rows.len() / 2) { small } else { Vec::new() }
    }

    /// Returns the objects that are a third dead or more, the emptiest first, if they hold enough
    /// waste.
    fn sparse_objects<'a>(
        self,
        rows: &'a [ObjectUse],
        shared: &BTreeSet<ObjectId>,
    ) -> Vec<&'a ObjectUse> {
        let used_bytes = |row: &ObjectUse| {
            u64::from(row.total_bytes) * row.used_pages.min(row.total_pages.into())
                / u64::from(row.total_pages.max(1))
        };
        let is_sparse = |row: &&ObjectUse| {
            row.used_pages * 3 < u64::from(row.total_pages) * 2 && !shared.contains(&row.object)
        };
        let mut sparse: Vec<_> = rows.iter().filter(is_sparse).collect();
        let gain_bytes: u64 =
            sparse.iter().map(|row| u64::from(row.total_bytes) - used_bytes(row)).sum();
        if gain_bytes < self.min_gain_bytes.max(rows.iter().map(used_bytes).sum::<u64>() / 8) {
            return Vec::new();
        }
        sparse.sort_by_key(|row| row.used_pages * 1000 / u64::from(row.total_pages));
        sparse
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_packs_are_merged_once_they_are_many_and_most_of_the_objects() {
        let row = |number: u64, pages: u32| ObjectUse {
            object: ObjectId::Pack { writer: mica_format::WriterId(1), number },
            used_pages: pages.into(),
            total_pages: pages,
            total_bytes: pages * 4096,
        };
        let victims = |small: u64, large: u64, shared: u64| {
            let rows: Vec<_> =
                (0..small + large).map(|it| row(it, if it < small { 10 } else { 4096 })).collect();
            let shared = (0..shared).map(|it| row(it, 0).object).collect();
            Policy::BACKGROUND.victims(&rows, &shared).len()
        };
        assert_eq!([victims(127, 0, 0), victims(128, 100, 0), victims(128, 200, 0)], [0, 128, 0]);
        assert_eq!([victims(200, 0, 50), victims(200, 0, 100)], [150, 0]);
    }

    #[test]
    fn only_unshared_objects_that_are_a_third_dead_are_rewritten() {
        let row = |number: u8, used_pages| ObjectUse {
            object: ObjectId::Chunk(mica_format::Hash([number; 32])),
            used_pages,
            total_pages: 900,
            total_bytes: 900 * 4096,
        };
        let rows = [row(0, 600), row(1, 599), row(2, 1)];
        let victims = Policy::THOROUGH.victims(&rows, &[rows[2].object].into());
        assert_eq!(victims, [rows[1].object].into());
        assert!(Policy::BACKGROUND.victims(&rows, &BTreeSet::new()).is_empty());
    }
}
