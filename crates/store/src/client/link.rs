//! How long a request may take before it counts as hung.

use std::time::Duration;

use parking_lot::Mutex;

/// One direction of the link to the store. A transfer's progress cannot be seen, so its deadline
/// comes from the bytes that share the link and the rate at which earlier transfers ended.
pub struct Link(Mutex<State>);

struct State {
    in_flight_bytes: u64,
    bytes_per_second: f64,
}

/// A transfer that is under way.
pub struct Transfer<'a> {
    link: &'a Link,
    bytes: u64,
    /// The most bytes that were in flight on the link during this transfer, its own included.
    shared_bytes: u64,
}

impl Link {
    /// With [`Self::SLACK`], the first transfers fit a link of 200 kB/s.
    const FIRST_GUESS: f64 = 600e3;
    const SLOWEST: f64 = 20e3;
    const SLACK: f64 = 4.0;
    /// A shorter transfer measures the latency rather than the rate.
    const MEASURABLE_BYTES: u64 = 256 << 10;

    pub fn new() -> Self {
        Self(Mutex::new(State { in_flight_bytes: 0, bytes_per_second: Self::FIRST_GUESS }))
    }

    pub fn in_flight_bytes(&self) -> u64 {
        self.0.lock().in_flight_bytes
    }

    pub fn begin(&self, bytes: u64) -> Transfer<'_> {
        self.0.lock().in_flight_bytes += bytes;
        Transfer { link: self, bytes, shared_bytes: bytes }
    }
}

impl Transfer<'_> {
    /// Returns the time that the transfer may take beyond a round trip. It grows as others begin.
    pub fn allowance(&mut self) -> Duration {
        let state = self.link.0.lock();
        self.shared_bytes = self.shared_bytes.max(state.in_flight_bytes);
        if self.bytes < Link::MEASURABLE_BYTES {
            return Duration::from_secs_f64(self.bytes as f64 / Link::SLOWEST);
        }
        Duration::from_secs_f64(Link::SLACK * self.shared_bytes as f64 / state.bytes_per_second)
    }

    pub fn ended_after(self, took: Duration) {
        if self.bytes >= Link::MEASURABLE_BYTES {
            let mut state = self.link.0.lock();
            let rate = self.rate(&state, took);
            state.bytes_per_second = rate.min(state.bytes_per_second * 4.0).max(Link::SLOWEST);
        }
    }

    /// A timeout lowers the estimated rate, so the next attempt gets more time.
    pub fn timed_out_after(self, took: Duration) {
        if self.bytes >= Link::MEASURABLE_BYTES {
            let mut state = self.link.0.lock();
            let rate = self.rate(&state, took);
            state.bytes_per_second = rate.min(state.bytes_per_second).max(Link::SLOWEST);
        }
    }

    fn rate(&self, state: &State, took: Duration) -> f64 {
        self.shared_bytes.max(state.in_flight_bytes) as f64 / took.as_secs_f64().max(1e-3)
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.link.0.lock().in_flight_bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadline_grows_with_other_transfers_and_after_a_timeout() {
        let link = Link::new();
        let mut transfer = link.begin(1 << 20);
        let alone = transfer.allowance();
        transfer.timed_out_after(alone);
        let mut retry = link.begin(1 << 20);
        let after_timeout = retry.allowance();
        let _other = link.begin(1 << 20);
        assert!(alone < after_timeout && after_timeout < retry.allowance());
    }
}
