//! How long a peer may take, and for how long one that has failed is left alone.

use std::time::Duration;

use mica_store::Pace;
use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const PAUSE_AFTER_WRONG_DATA: Duration = Duration::from_secs(600);
/// After this long without a failure, the pauses start again from the first.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// A peer fails if reads take this many times as long with it as with the store alone, on average.
const MAX_SLOWDOWN: f64 = 1.75;
/// One answer counts as at most this slow, so a single pause of a peer is no failure.
const WORST_SLOWDOWN: f64 = 4.0;
const LEARNING_RATE: f64 = 0.125;
/// A guest does not notice this much, however near the store is.
const SLACK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// The peer only has to read its cache, and a guest may be waiting.
    Short,
    /// The peer is an image's home, or the frames are not needed yet. A home downloads first and
    /// serves many nodes, and each that gives up on it downloads the image again.
    Long,
}

impl Patience {
    /// Returns when a peer that has sent `bytes` is behind a store with this `pace`.
    pub fn limit(self, pace: Pace, bytes: u64) -> Duration {
        let (latency, transfer) = (pace.latency, pace.time_for(bytes));
        match self {
            Self::Short => latency + transfer + Duration::from_millis(25),
            Self::Long => 2 * latency + 4 * transfer + Duration::from_millis(150),
        }
    }

    /// Returns what a read may take that the store alone would serve in `alone`.
    pub fn allowance(self, alone: Duration) -> Duration {
        if self == Self::Long { alone * 3 / 2 } else { alone }
    }
}

#[derive(Default)]
pub struct Standing {
    /// When it last failed, and how long it is left alone from then on.
    failure: Option<(Instant, Duration)>,
    slowdown: f64,
}

impl Standing {
    pub fn is_avoided(&self, now: Instant) -> bool {
        self.failure.is_some_and(|(at, pause)| now < at + pause)
    }

    pub fn is_wrong(&self, now: Instant) -> bool {
        self.is_avoided(now) && self.failure.is_some_and(|(_, it)| it == PAUSE_AFTER_WRONG_DATA)
    }

    /// Returns whether it counted. Requests that fail together count once.
    pub fn fail(&mut self, now: Instant) -> bool {
        if self.is_avoided(now) {
            return false;
        }
        let recent = self.failure.filter(|(at, _)| now < *at + FORGET_AFTER);
        let pause = recent.map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
        *self = Self { failure: Some((now, pause)), slowdown: 0.0 };
        true
    }

    /// Returns whether that is news.
    pub fn mark_wrong(&mut self, now: Instant) -> bool {
        let is_news = !self.is_wrong(now);
        self.failure = Some((now, PAUSE_AFTER_WRONG_DATA));
        is_news
    }

    /// Records a read that `took` this long with the peer, and would have taken `alone` without it.
    /// It returns whether the peer is too slow by now.
    pub fn add_read(&mut self, took: Duration, alone: Duration) -> bool {
        let slowdown = took.div_duration_f64(alone + SLACK).min(WORST_SLOWDOWN);
        self.slowdown += LEARNING_RATE * (slowdown - self.slowdown);
        self.slowdown > MAX_SLOWDOWN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_are_forgotten() {
        let (mut standing, mut now) = (Standing::default(), Instant::now());
        for seconds in [1, 2, 4, 8, 16, 32, 64, 120, 120] {
            assert!(standing.fail(now) && !standing.fail(now) && !standing.is_wrong(now));
            now += Duration::from_secs(seconds);
            assert!(standing.is_avoided(now - SLACK) && !standing.is_avoided(now));
        }
        now += FORGET_AFTER;
        assert!(standing.fail(now) && !standing.is_avoided(now + FIRST_PAUSE));
        assert!(standing.mark_wrong(now) && standing.is_wrong(now + 2 * LONGEST_PAUSE));
    }

    #[test]
    fn steady_slowness_is_a_failure_and_one_pause_is_not() {
        let (mut standing, alone) = (Standing::default(), Duration::from_millis(30));
        assert!((0..100).all(|_| !standing.add_read(alone, alone)));
        assert!(!standing.add_read(100 * alone, alone));
        assert!((0..10).any(|_| standing.add_read(3 * alone, alone)));
    }
}
