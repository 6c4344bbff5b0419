//! Which of a disk's old commits stay.

use std::time::Duration;

const HOUR_MS: u64 = 3_600_000;

/// A commit is kept if any of these rules keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// Every commit is kept for this long after the next one was made.
    pub all: Duration,
    /// The last commit is kept of each of this many hours, days and weeks, counted back in UTC.
    pub hourly: u32,
    pub daily: u32,
    pub weekly: u32,
}

impl Retention {
    pub const DEFAULT: Self =
        Self { all: Duration::from_secs(24 * 3600), hourly: 0, daily: 7, weekly: 0 };

    /// Whether each of the `other` rules is matched by one that is as dense, and reaches as far back.
    #[doc(hidden)]
    pub fn keeps_as_much_as(self, other: Self) -> bool {
        let hour = Duration::from_millis(HOUR_MS);
        let reaches =
            |it: Self| [it.all, hour * it.hourly, hour * 24 * it.daily, hour * 168 * it.weekly];
        let (own, other) = (reaches(self), reaches(other));
        (0..other.len()).all(|rule| own[..=rule].iter().any(|reach| *reach >= other[rule]))
    }

    /// Whether to keep a commit that was the disk's state from `from_ms` until `until_ms`.
    /// `is_last` says that no commit with data came after it, only a deletion.
    pub fn keeps(&self, from_ms: u64, until_ms: u64, is_last: bool, now_ms: u64) -> bool {
        let ends_a_period = |(count, period_ms): (u32, u64)| {
            let (from, until) = (from_ms / period_ms, until_ms / period_ms);
            // The commit represents every period that ended while it was the state.
            let newest =
                if is_last { Some(until) } else { until.checked_sub(1).filter(|_| from < until) };
            count > 0
                && newest.is_some_and(|newest| newest + u64::from(count) >= now_ms / period_ms)
        };
        !has_passed(self.all, until_ms, now_ms)
            || [(self.hourly, HOUR_MS), (self.daily, 24 * HOUR_MS), (self.weekly, 7 * 24 * HOUR_MS)]
                .into_iter()
                .any(ends_a_period)
    }
}

/// Whether a commit is no longer recent, and was replaced within the interval of `spacing` in which
/// it was made.
pub(super) fn is_thinned_out(from_ms: u64, until_ms: u64, spacing: Duration, now_ms: u64) -> bool {
    const RECENT_MS: u64 = 10 * 60_000;
    let spacing_ms = (spacing.as_millis() as u64).max(1);
    from_ms / spacing_ms == until_ms / spacing_ms && now_ms.saturating_sub(until_ms) > RECENT_MS
}

pub fn has_passed(time: Duration, since_ms: u64, now_ms: u64) -> bool {
    u128::from(now_ms.saturating_sub(since_ms)) >= time.as_millis()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_keeps_a_day_of_everything_and_the_end_of_seven_days() {
        let now = 30 * 24 + 12;
        let kept = (0..now).filter(|hour| {
            Retention::DEFAULT.keeps(hour * HOUR_MS, (hour + 1) * HOUR_MS, false, now * HOUR_MS)
        });
        let ends_of_days = (23..29).map(|day| day * 24 + 23);
        assert!(kept.eq(ends_of_days.chain(now - 24..now)));
    }

    #[test]
    fn retention_is_shorter_unless_a_rule_as_dense_reaches_as_far() {
        let keeps = |hours, daily, weekly| {
            let new = Retention { all: Duration::from_hours(hours), hourly: 0, daily, weekly };
            new.keeps_as_much_as(Retention::DEFAULT)
        };
        assert!(keeps(24, 7, 0) && keeps(24, 30, 4) && keeps(24 * 7, 0, 0));
        assert!(!keeps(23, 30, 0) && !keeps(24, 6, 52) && !keeps(0, 0, 0));
    }

    #[test]
    fn deleted_disk_stays_for_a_week_by_default_and_not_at_all_with_no_rules() {
        let keeps = |retention: Retention, days: u64| {
            retention.keeps(0, HOUR_MS, true, days * 24 * HOUR_MS + HOUR_MS)
        };
        assert!(
            keeps(Retention::DEFAULT, 7)
                && !keeps(Retention::DEFAULT, 8)
                && !keeps(Retention::default(), 0)
        );
    }
}
