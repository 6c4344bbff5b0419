//! How fast a log may grow toward one bound: so that its room lasts until a save frees more.

use std::time::Duration;

use tokio::time::Instant;

use crate::log::Usage;

/// A disk may make up for this much time in which it did not write.
const CREDIT_SECONDS: f64 = 0.1;
/// Past half of a bound, the slowdown comes in gradually, over this share of the bound.
const RAMP: f64 = 1.0 / 32.0;

/// What is known of the time until room is freed, and of who else needs that room.
#[derive(Clone, Copy)]
pub struct Outlook {
    pub time_left: Duration,
    /// How many disks are being slowed, this one included.
    pub sharers: u64,
    /// Whether this disk has been outrunning its backing, and so gets no burst up to the half.
    pub is_slowed: bool,
}

/// A level that rises with time, and that the log's use has to stay below. Only growth counts, so
/// space that the log reuses costs nothing.
#[derive(Clone, Copy, Default)]
pub struct Ceiling(Option<Level>);

#[derive(Clone, Copy)]
struct Level {
    height: f64,
    at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Writes may go ahead until the log has grown by this much.
    Allow(u64),
    Wait(Duration),
}

impl Ceiling {
    pub fn check(&mut self, usage: Usage, outlook: Outlook, now: Instant) -> Verdict {
        let Some(rate) = rate(usage, outlook) else {
            self.0 = None;
            return Verdict::Allow(u64::MAX);
        };
        let own = usage.own as f64;
        let highest = own + (rate * CREDIT_SECONDS).min(usage.room as f64 * RAMP).max(1.0);
        let height = self.0.map_or(highest, |Level { height, at }| {
            (height + rate * (now - at).as_secs_f64()).min(highest).max(height)
        });
        self.0 = Some(Level { height, at: now });
        if height > own {
            return Verdict::Allow((height - own).ceil() as u64);
        }
        Verdict::Wait(Duration::try_from_secs_f64((own - height) / rate).unwrap_or(Duration::MAX))
    }
}

/// Returns the growth that is allowed in a second, or `None` if there is no reason to slow the log.
fn rate(usage: Usage, outlook: Outlook) -> Option<f64> {
    // Together, the logs that have so little new data take at most a sixteenth of the bound.
    let is_quiet = usage.unfrozen < usage.limit / 16 / usage.logs.max(4);
    let past_half = usage.all as f64 / usage.limit as f64 - 0.5;
    let strength = if outlook.is_slowed { 1.0 } else { (past_half / RAMP).min(1.0) };
    let sharers = outlook.sharers.min(usage.logs).max(1) as f64;
    // Without any room, the bound itself stops the writes and reports why.
    (!is_quiet && usage.room > 0 && strength > 0.0)
        .then(|| usage.room as f64 / sharers / outlook.time_left.as_secs_f64() / strength)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 64_000;
    const OUTLOOK: Outlook =
        Outlook { time_left: Duration::from_secs(10), sharers: 1, is_slowed: false };

    fn usage(own: u64) -> Usage {
        Usage { limit: LIMIT, all: own, own, unfrozen: own, room: LIMIT - own, logs: 2 }
    }

    #[test]
    fn rate_falls_gradually_from_half_of_the_bound() {
        let rates = [32_000, 32_500, 33_000, 34_000, 54_000].map(|it| rate(usage(it), OUTLOOK));
        let rates = rates.map(|rate| rate.map(|it| it.round() as u64));
        assert_eq!(rates, [None, Some(12_600), Some(6200), Some(3000), Some(1000)]);
        assert_eq!(rate(usage(54_000), Outlook { sharers: 2, ..OUTLOOK }), Some(500.0));
        assert_eq!(rate(usage(24_000), Outlook { is_slowed: true, ..OUTLOOK }), Some(4000.0));
        assert_eq!(rate(Usage { unfrozen: 999, ..usage(54_000) }, OUTLOOK), None);
    }

    #[test]
    fn room_lasts_until_the_save_ends_and_is_used() {
        let (mut ceiling, began, mut own) = (Ceiling::default(), Instant::now(), 34_000);
        for ms in 0..9900 {
            let elapsed = Duration::from_millis(ms);
            let outlook = Outlook { time_left: OUTLOOK.time_left - elapsed, ..OUTLOOK };
            match ceiling.check(usage(own), outlook, began + elapsed) {
                Verdict::Allow(_) => own += 100,
                Verdict::Wait(pause) => assert!(pause.as_millis() < 50, "{pause:?} at {ms} ms"),
            }
        }
        assert!((63_000..LIMIT).contains(&own), "{own}");
    }

    #[test]
    fn reclaimed_space_is_reused_at_once_but_idle_time_earns_little() {
        let (mut ceiling, now) = (Ceiling::default(), Instant::now());
        assert_eq!(ceiling.check(usage(44_000), OUTLOOK, now), Verdict::Allow(200));
        let later = now + Duration::from_secs(60);
        assert_eq!(ceiling.check(usage(44_000), OUTLOOK, later), Verdict::Allow(200));
        assert_eq!(ceiling.check(usage(40_000), OUTLOOK, later), Verdict::Allow(4200));
    }
}
