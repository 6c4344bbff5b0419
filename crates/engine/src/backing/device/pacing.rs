//! The cleaning policies, which decide when to clean and how much at a time.

use std::time::Duration;

use crate::policy::{Caching, Cleaning};

const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, PartialEq, Eq)]
pub enum Pace {
    /// Clean this much now.
    Clean(Step),
    /// Ask again after this long, or when something changes.
    Wait(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub lines: u64,
    pub pause_after: Duration,
}

impl Step {
    pub const FULL_SPEED: Self = Self { lines: u64::MAX, pause_after: Duration::ZERO };
}

impl Pace {
    pub const NEVER: Self = Self::Wait(FOREVER);
}

/// What the policies know of a disk that has dirty data.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub dirty_bytes: u64,
    pub log_limit_bytes: u64,
    /// The age of the oldest dirty write.
    pub dirty_for: Duration,
    pub idle_for: Duration,
    /// What is left of the pause after the last step.
    pub pause_left: Duration,
}

pub fn pace(caching: &Caching, load: Load) -> Pace {
    let is_overdue = load.dirty_for >= caching.alru_max_age
        || load.dirty_bytes >= load.log_limit_bytes / 100 * caching.alru_dirty_percent;
    let is_stale = load.dirty_for >= caching.alru_staleness && load.idle_for >= caching.alru_idle;
    match caching.cleaning {
        Cleaning::Nop => Pace::NEVER,
        Cleaning::Acp if !load.pause_left.is_zero() => Pace::Wait(load.pause_left),
        Cleaning::Acp => {
            Pace::Clean(Step { lines: caching.acp_lines, pause_after: caching.acp_wake })
        }
        Cleaning::Alru if is_overdue || is_stale => {
            Pace::Clean(Step { lines: caching.alru_lines, pause_after: Duration::ZERO })
        }
        Cleaning::Alru => Pace::Wait(caching.alru_wake.min(caching.alru_max_age - load.dirty_for)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alru_waits_for_an_idle_disk_unless_the_data_is_too_old_or_too_much() {
        for (dirty_bytes, dirty_s, idle_s, cleans) in [
            (1, 119, 10, false),
            (1, 120, 9, false),
            (1, 120, 10, true),
            (1, 3600, 0, true),
            (250, 0, 0, true),
        ] {
            let [dirty_for, idle_for] = [dirty_s, idle_s].map(Duration::from_secs);
            let load =
                Load { dirty_bytes, log_limit_bytes: 1000, dirty_for, idle_for, ..Load::default() };
            assert_eq!(matches!(pace(&Caching::default(), load), Pace::Clean(_)), cleans);
        }
    }

    #[test]
    fn acp_cleans_at_once_but_keeps_its_pause() {
        let caching = Caching { cleaning: Cleaning::Acp, ..Caching::default() };
        assert!(matches!(pace(&caching, Load::default()), Pace::Clean(Step { lines: 128, .. })));
        let pause_left = Duration::from_millis(3);
        assert_eq!(pace(&caching, Load { pause_left, ..Load::default() }), Pace::Wait(pause_left));
    }
}
