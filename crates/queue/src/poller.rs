//! Whether a thread polls or sleeps while it has nothing to do.
//!
//! Waking a thread takes longer than serving a request. So a thread polls for as long as its last
//! wait of the same kind was short.

use std::time::Duration;

#[derive(Clone, Copy)]
pub enum WaitingFor {
    Client,
    Ssd,
}

/// How long polling may last, indexed by [`WaitingFor`].
const LIMITS: [Duration; 2] = [Duration::from_micros(50), Duration::from_micros(200)];

pub struct Poller {
    /// On one core, polling would only keep the client from running.
    is_allowed: bool,
    was_short: [bool; 2],
}

impl Poller {
    pub fn new(cores: usize) -> Self {
        Self { is_allowed: cores > 1, was_short: [false; 2] }
    }

    pub fn should_poll(&self, kind: WaitingFor, waited: impl FnOnce() -> Duration) -> bool {
        self.was_short[kind as usize] && waited() < LIMITS[kind as usize]
    }

    pub fn end_wait(&mut self, kind: WaitingFor, waited: Duration) {
        self.was_short[kind as usize] = self.is_allowed && waited < LIMITS[kind as usize];
    }
}

#[test]
fn slow_client_does_not_stop_polling_for_a_fast_ssd() {
    let micros = Duration::from_micros;
    for (cores, polls) in [(1, false), (2, true)] {
        let mut poller = Poller::new(cores);
        poller.end_wait(WaitingFor::Ssd, micros(100));
        poller.end_wait(WaitingFor::Client, micros(100));
        assert_eq!(poller.should_poll(WaitingFor::Ssd, || micros(90)), polls);
        assert!(!poller.should_poll(WaitingFor::Ssd, || micros(900)));
        assert!(!poller.should_poll(WaitingFor::Client, || micros(1)));
    }
}
