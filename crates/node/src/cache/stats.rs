//! Adding up the statistics of several disks or IO classes.

use mica_api::types::Figures;
use mica_engine::stats::{COUNTERS, ClassStats};

/// `clean_bytes`, if it is given, replaces the sum of the parts' clean bytes.
pub fn sum<'a>(
    parts: impl Iterator<Item = &'a ClassStats> + Clone,
    clean_bytes: Option<u64>,
) -> Figures {
    let sum = |field: &dyn Fn(&ClassStats) -> u64| parts.clone().map(field).sum::<u64>();
    let clean_bytes = clean_bytes.unwrap_or_else(|| sum(&|it| it.clean_bytes));
    let dirty_bytes = sum(&|it| it.dirty_bytes);
    let count = |(index, name): (usize, &str)| (name.into(), sum(&|it| it.counts[index]));
    Figures {
        occupancy_bytes: clean_bytes + dirty_bytes,
        clean_bytes,
        dirty_bytes,
        counts: COUNTERS.into_iter().enumerate().map(count).collect(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn api_has_the_engines_counters_and_limit() {
        assert_eq!(mica_api::types::COUNTERS, mica_engine::stats::COUNTERS);
        assert_eq!(mica_api::types::MAX_RULES_BYTES, mica_engine::policy::Classes::MAX_BYTES);
    }
}
