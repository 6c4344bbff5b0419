//! When the running saves of a node's disks will free room in the log.
//!
//! Saves that share a link each take long, but they end at different times, and each frees room for
//! all. A disk that spread the room over its own save alone would be slowed far more than it must be.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A disk renews its estimate whenever it writes. An older one may be too hopeful by now.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Release {
    /// This is a cautious estimate of the time until the save ends.
    pub after: Duration,
    pub bytes: u64,
}

/// Each entry has the time of its estimate. The keys only tell the disks apart.
#[derive(Default)]
pub struct Releases(Mutex<BTreeMap<usize, (Instant, Release)>>);

impl Releases {
    /// Records a disk's estimate, and returns the time over which that disk has to spread `room`.
    /// At that rate, the room lasts until each save ends, with what the earlier ones have freed.
    pub fn horizon(&self, disk: usize, own: Release, room: u64, now: Instant) -> Duration {
        let mut all = self.0.lock();
        all.retain(|_, (as_of, _)| now - *as_of < TRUSTED_FOR);
        all.insert(disk, (now, own));
        let mut releases: Vec<_> = all.values().map(|(_, release)| *release).collect();
        drop(all);
        releases.retain(|release| release.after <= own.after);
        releases.sort_by_key(|release| release.after);
        let (room, mut freed, mut horizon) = (room.max(1) as f64, 0.0, 0.0f64);
        for Release { after, bytes } in releases {
            horizon = horizon.max(after.as_secs_f64() * room / (room + freed));
            freed += bytes as f64;
        }
        Duration::try_from_secs_f64(horizon).unwrap_or(Duration::MAX)
    }

    /// The disk's save has ended, or has failed.
    pub fn withdraw(&self, disk: usize) {
        self.0.lock().remove(&disk);
    }
}

#[test]
fn earlier_save_shortens_the_horizon_only_while_its_estimate_is_fresh() {
    let (releases, now) = (Releases::default(), Instant::now());
    let horizon = |disk, seconds, now| {
        let own = Release { after: Duration::from_secs(seconds), bytes: 300 };
        releases.horizon(disk, own, 100, now).as_secs()
    };
    assert_eq!([horizon(1, 80, now), horizon(2, 10, now), horizon(1, 80, now)], [80, 10, 20]);
    // The room still has to last until the earlier save ends.
    assert_eq!([horizon(2, 70, now), horizon(1, 80, now)], [70, 70]);
    assert_eq!(horizon(1, 80, now + TRUSTED_FOR), 80);
}
