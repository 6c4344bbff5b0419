//! What a node knows of the store's speed while peers do its downloading.

use std::time::Duration;

use mica_store::Pace;
use tokio::time::Instant;

/// The store counts as measured once this much has come from it.
pub const SAMPLE_BYTES: u64 = 128 << 10;
/// The store's own estimate starts from a slow link, and is too low until it has seen this much.
const SETTLED_BYTES: u64 = 8 << 20;
const SAMPLE_LIFE: Duration = Duration::from_secs(300);
/// A store that is not measured is taken to be this fast. Otherwise a slow peer could keep a node from ever
/// finding out that the store is faster.
const ASSUMED_BYTES_PER_SECOND: f64 = 50e6;
const REPORT_LIFE: Duration = Duration::from_secs(5);
const MAX_REPORTED_BYTES_PER_SECOND: f64 = 2e9;

#[derive(Default)]
pub struct Gauge {
    sample: Option<Sample>,
    /// When an image's home last said how fast it downloads, and that rate.
    report: Option<(Instant, f64)>,
}

/// The GETs that have followed each other without a long gap.
#[derive(Clone, Copy)]
struct Sample {
    last_at: Instant,
    bytes: u64,
    /// This leaves out their latency.
    took: Duration,
}

impl Gauge {
    fn sample(&self) -> Option<Sample> {
        self.sample.filter(|it| it.last_at.elapsed() < SAMPLE_LIFE)
    }

    pub fn add_download(&mut self, bytes: u64, took: Duration) {
        let old = self.sample().map_or((0, Duration::ZERO), |it| (it.bytes, it.took));
        let (bytes, took) = (old.0 + bytes, old.1 + took);
        self.sample = Some(Sample { last_at: Instant::now(), bytes, took });
    }

    pub fn add_report(&mut self, bytes_per_second: u64) {
        let rate = (bytes_per_second as f64).min(MAX_REPORTED_BYTES_PER_SECOND);
        self.report = Some((Instant::now(), rate));
    }

    pub fn is_measured(&self) -> bool {
        self.sample().is_some_and(|it| it.bytes >= SAMPLE_BYTES)
    }

    /// The pace that a peer has to keep up with. No peer has a say in it.
    pub fn to_beat(&self, store: Pace) -> Pace {
        let rate = match self.sample().filter(|_| self.is_measured()) {
            None => ASSUMED_BYTES_PER_SECOND,
            Some(Sample { bytes: SETTLED_BYTES.., .. }) => 0.0,
            Some(Sample { bytes, took, .. }) => bytes as f64 / took.as_secs_f64(),
        };
        at_least(store, rate.min(ASSUMED_BYTES_PER_SECOND))
    }

    /// The pace by which downloads are sized.
    pub fn to_plan(&self, store: Pace) -> Pace {
        let recent = self.report.filter(|(at, _)| at.elapsed() < REPORT_LIFE);
        at_least(store, recent.map_or(0.0, |(_, rate)| rate))
    }
}

fn at_least(pace: Pace, bytes_per_second: f64) -> Pace {
    Pace { bytes_per_second: pace.bytes_per_second.max(bytes_per_second), ..pace }
}

#[test]
fn peer_has_to_beat_a_fast_store_until_a_slow_one_is_measured() {
    let store = Pace { latency: Duration::from_millis(30), bytes_per_second: 1e6 };
    let rate_after = |bytes, ms| {
        let mut gauge = Gauge::default();
        gauge.add_download(bytes, Duration::from_millis(ms));
        gauge.add_report(u64::MAX);
        assert_eq!(gauge.to_plan(store).bytes_per_second, MAX_REPORTED_BYTES_PER_SECOND);
        gauge.to_beat(store).bytes_per_second
    };
    assert_eq!([rate_after(4096, 1000), rate_after(1 << 20, 0)], [ASSUMED_BYTES_PER_SECOND; 2]);
    assert_eq!([rate_after(1_000_000, 250), rate_after(SETTLED_BYTES, 250)], [4e6, 1e6]);
}
