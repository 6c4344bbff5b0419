//! When compaction is worth its cost, and which objects it rewrites.

use std::collections::BTreeSet;

use mica_format::node::{ObjectUse, Root};
use mica_format::{ObjectId, PAGE_BYTES};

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

    /// Returns the emptiest objects among those that are a third dead or more, if they hold enough
    /// waste.
    pub fn victims(self, rows: &[ObjectUse], shared: &BTreeSet<ObjectId>) -> BTreeSet<ObjectId> {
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
            return BTreeSet::new();
        }
        sparse.sort_by_key(|row| row.used_pages * 1000 / u64::from(row.total_pages));
        let mut spent_bytes = 0;
        let within_budget = |row: &&ObjectUse| {
            let has_room = spent_bytes < self.budget_bytes;
            spent_bytes += row.used_pages * PAGE_BYTES;
            has_room
        };
        sparse.into_iter().take_while(within_budget).map(|row| row.object).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
