//! Round-robin scheduling: each disk is served once a round, however many sources it has.

use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

/// A thread counts as contended for this long after it last switched between disks.
const CONTENDED_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Scheduler {
    /// The source that has waited longest comes first.
    ready: Vec<Ready>,
    served: Vec<usize>,
    last_disk: usize,
    last_change: Option<Instant>,
}

struct Ready {
    token: u64,
    disk: usize,
    events: EventFlags,
}

impl Scheduler {
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn mark_ready(&mut self, token: u64, disk: usize, events: EventFlags) {
        match self.ready.iter_mut().find(|it| it.token == token) {
            Some(waiting) => waiting.events = events,
            None => self.ready.push(Ready { token, disk, events }),
        }
    }

    pub fn is_contended(&mut self, now: Instant) -> bool {
        if let Some(other) = self.ready.iter().find(|it| it.disk != self.last_disk) {
            (self.last_disk, self.last_change) = (other.disk, Some(now));
        }
        self.last_change.is_some_and(|at| now - at < CONTENDED_FOR)
    }

    /// Serves one source of each disk.
    pub fn run_round(&mut self, mut serve: impl FnMut(u64, EventFlags)) {
        self.served.clear();
        self.ready.retain(|it| {
            let waits = self.served.contains(&it.disk);
            if !waits {
                self.served.push(it.disk);
                serve(it.token, it.events);
            }
            waits
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_with_many_sources_is_served_once_a_round_and_its_sources_rotate() {
        let (mut scheduler, mut order) = (Scheduler::default(), Vec::new());
        for _ in 0..4 {
            for (token, disk) in [(1, 7), (2, 7), (3, 7), (9, 8)] {
                scheduler.mark_ready(token, disk, EventFlags::IN);
            }
            scheduler.run_round(|token, _| order.push(token));
        }
        assert_eq!(order, [1, 9, 2, 9, 3, 9, 1, 9]);
    }
}
