//! Measuring the latency and the bandwidth of downloads.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const LATENCY_SAMPLES: usize = 32;
/// Only replies up to this size measure latency, since a proxy may buffer a longer one.
const SMALL_BYTES: u64 = 16 << 10;
/// The rate is averaged over about this many bytes, seconds or GETs, whichever pass first.
const MEMORY_BYTES: f64 = 8e6;
const MEMORY_SECONDS: f64 = 2.0;
const MEMORY_GETS: f64 = 16.0;
/// The share of GETs that may be sent twice.
const HEDGES_PER_GET: f64 = 0.2;
const MAX_HEDGES_IN_A_ROW: f64 = 8.0;

/// The link's recent performance.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub latency: Duration,
    /// The rate of all downloads together.
    pub bytes_per_second: f64,
}

impl Pace {
    pub fn bytes_in(self, time: Duration) -> u64 {
        (self.bytes_per_second * time.as_secs_f64()) as u64
    }

    pub fn time_for(self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.bytes_per_second)
    }
}

pub struct PaceEstimator {
    latencies: VecDeque<Duration>,
    latency: Duration,
    /// The bytes received, and the time during which any were in transit. Both decay exponentially.
    bytes: f64,
    seconds: f64,
    last_arrival: Option<Instant>,
    hedges: f64,
}

impl PaceEstimator {
    /// The first estimate is a slow link, which a few measurements outweigh.
    pub fn new() -> Self {
        Self {
            latencies: VecDeque::new(),
            latency: Duration::from_millis(30),
            bytes: 32e3,
            seconds: 0.008,
            last_arrival: None,
            hedges: MAX_HEDGES_IN_A_ROW / 2.0,
        }
    }

    pub fn pace(&self) -> Pace {
        Pace {
            latency: self.latency,
            bytes_per_second: (self.bytes / self.seconds).clamp(20e3, 20e9),
        }
    }

    /// Records that the reply to a request for `bytes` began after `wait`.
    pub fn record_reply(&mut self, bytes: u64, wait: Duration) {
        if bytes <= SMALL_BYTES || wait < self.latency {
            self.latencies.truncate(LATENCY_SAMPLES - 1);
            self.latencies.push_front(wait);
            let mut sorted = Vec::from(self.latencies.clone());
            sorted.sort_unstable();
            // Queueing only ever adds to the latency, so the lower quartile is used.
            self.latency = sorted[sorted.len() / 4];
        }
        if bytes > 0 {
            self.decay(1.0 / MEMORY_GETS);
            self.hedges = (self.hedges + HEDGES_PER_GET).min(MAX_HEDGES_IN_A_ROW);
        }
    }

    /// Records the arrival of `bytes` of a reply that began at `since`, while `shared_bytes` were
    /// in flight.
    pub fn record_arrival(&mut self, bytes: u64, since: Instant, shared_bytes: u64) {
        let (now, pace) = (Instant::now(), self.pace());
        let busy =
            now.saturating_duration_since(self.last_arrival.map_or(since, |last| last.max(since)));
        // One reply that hangs says little about the link.
        let seconds = busy.min(8 * pace.time_for(shared_bytes) + pace.latency).as_secs_f64();
        self.decay(bytes as f64 / MEMORY_BYTES + seconds / MEMORY_SECONDS);
        (self.bytes, self.seconds) =
            (self.bytes + bytes as f64, (self.seconds + seconds).max(1e-6));
        self.last_arrival = Some(now);
    }

    fn decay(&mut self, amount: f64) {
        let factor = (-amount).exp().max(0.1);
        (self.bytes, self.seconds) = ((self.bytes * factor).max(1.0), self.seconds * factor);
    }

    /// Hedged requests are rationed, since a store that is slow for everyone must not get twice as
    /// many.
    pub fn take_hedge(&mut self) -> bool {
        let is_allowed = self.hedges >= 1.0;
        self.hedges -= f64::from(is_allowed);
        is_allowed
    }
}
