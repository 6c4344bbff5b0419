//! Estimating how long the running save will take, from progress that is seen only now and then.
//!
//! An upload shows its progress only when it ends, and uploads that share a link end together. In
//! between, the bytes that were started and those that have finished are bounds on the true rate.
//! The estimate changes only as far as those bounds force it to.

use std::collections::VecDeque;
use std::time::Duration;

/// A save of unknown speed is assumed to take this long. The first progress corrects a guess that
/// is too long, but one that is too short would use up the room.
const FIRST_GUESS_SECONDS: f64 = 30.0;
/// Over a shorter time, progress says more about latency than about the rate.
const SAMPLE_SECONDS: f64 = 1.0;
const SAMPLES: usize = 64;
/// The estimate is longer than expected by this share of the whole save, and by the time of a commit.
const MARGIN: f64 = 0.1;
const COMMIT_SECONDS: f64 = 0.05;
/// A save that is late is expected to be later still, by this many times as much.
const LATENESS_FACTOR: f64 = 3.0;
/// A device's writes are counted only when they end. At least this much is taken to be in flight.
const MIN_IN_FLIGHT_BYTES: f64 = (4 << 20) as f64;

/// How far a save had come, some seconds after it began.
#[derive(Clone, Copy, Default)]
struct Sample {
    seconds: f64,
    started_bytes: f64,
    finished_bytes: f64,
}

pub struct Forecast {
    total_bytes: f64,
    bytes_per_second: f64,
    /// The last time that anything finished.
    last: Sample,
    /// The oldest comes first.
    samples: VecDeque<Sample>,
}

impl Forecast {
    /// `last_rate` is that of the previous save. Unless it `is_recent`, the link may have become
    /// faster since, or that save may have been too small to fill it.
    pub fn new(total_bytes: u64, last_rate: f64, is_recent: bool) -> Self {
        let total_bytes = total_bytes as f64;
        let is_known = is_recent && last_rate > 0.0;
        let at_least = if is_known { 0.0 } else { total_bytes / FIRST_GUESS_SECONDS };
        Self {
            total_bytes,
            bytes_per_second: last_rate.max(at_least).max(1.0),
            last: Sample::default(),
            samples: [Sample::default()].into(),
        }
    }

    /// Takes the save's progress after `elapsed`, and returns a cautious estimate of the time left.
    pub fn update(&mut self, elapsed: Duration, started: u64, finished: u64) -> Duration {
        let now = Sample {
            seconds: elapsed.as_secs_f64(),
            started_bytes: started.max(finished) as f64,
            finished_bytes: finished as f64,
        };
        if now.finished_bytes > self.last.finished_bytes {
            self.learn(now);
        }
        let rate = self.bytes_per_second;
        let (in_flight, silence) =
            (now.started_bytes - now.finished_bytes, now.seconds - self.last.seconds);
        let late = (silence - in_flight / rate).max(0.0);
        // A long silence shows that the rate has dropped, before anything finishes.
        let highest = in_flight.max(MIN_IN_FLIGHT_BYTES) / (silence - SAMPLE_SECONDS).max(1e-6);
        let unfinished = (self.total_bytes - now.finished_bytes).max(in_flight) / rate.min(highest);
        // What is in flight has probably advanced, but nothing proves it.
        let unseen = (silence - late) / 2.0;
        let margin = MARGIN * self.total_bytes / rate + COMMIT_SECONDS + LATENESS_FACTOR * late;
        Duration::try_from_secs_f64(unfinished - unseen + margin).unwrap_or(Duration::MAX)
    }

    /// Keeps the rate within the bounds since each sample. Those since the newest one prevail.
    fn learn(&mut self, now: Sample) {
        for then in &self.samples {
            let seconds = (now.seconds - then.seconds).max(1e-3);
            let lowest = (now.finished_bytes - then.started_bytes) / seconds;
            let highest = (now.started_bytes - then.finished_bytes) / seconds;
            if seconds >= SAMPLE_SECONDS {
                self.bytes_per_second = self.bytes_per_second.min(highest).max(lowest);
            } else if then.seconds == 0.0 {
                self.bytes_per_second = self.bytes_per_second.max(lowest);
            }
        }
        self.last = now;
        if self.samples.back().is_none_or(|then| now.seconds - then.seconds >= SAMPLE_SECONDS) {
            self.samples.drain(..(self.samples.len() + 1).saturating_sub(SAMPLES));
            self.samples.push_back(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    fn seconds_left(forecast: &mut Forecast, seconds: u64, started: u64, finished: u64) -> f64 {
        forecast.update(Duration::from_secs(seconds), started * MB, finished * MB).as_secs_f64()
    }

    #[test]
    fn uploads_that_end_together_give_a_steady_and_cautious_estimate() {
        let mut forecast = Forecast::new(300 * MB, 0.0, false);
        for seconds in 0..30 {
            let finished = seconds / 6 * 60;
            let left = seconds_left(&mut forecast, seconds, finished + 60, finished);
            let error = left - (30 - seconds) as f64;
            assert!((3.0..6.0).contains(&error), "{left} s left after {seconds} s");
        }
    }

    #[test]
    fn first_progress_corrects_the_guess_for_a_fast_link() {
        let mut forecast = Forecast::new(300 * MB, 0.0, false);
        assert!(seconds_left(&mut forecast, 0, 60, 0) > 30.0);
        assert!(seconds_left(&mut forecast, 1, 210, 150) < 1.5);
    }

    #[test]
    fn silence_shows_that_the_link_has_become_slow() {
        let mut forecast = Forecast::new(300 * MB, 100e6, true);
        assert!(seconds_left(&mut forecast, 0, 60, 0) < 4.0);
        assert!(seconds_left(&mut forecast, 5, 60, 0) > 25.0);
        assert!(seconds_left(&mut forecast, 6, 120, 60) > 12.0);
    }
}
