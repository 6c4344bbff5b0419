//! When each disk last had a snapshot that reached the store.
//!
//! The store is the record, so the times outlive a daemon, follow a disk to another node, and
//! include the snapshots that other nodes take. It is listed only while someone asks for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::{Store, Subject};
use parking_lot::Mutex;
use tokio::time::Instant;

const LIST_EVERY: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// The creation time of each disk's newest snapshot, by the disk's name.
#[derive(Default)]
struct Newest(BTreeMap<String, u64>);

#[derive(Default)]
pub struct SnapshotTimes(Mutex<State>);

#[derive(Default)]
struct State {
    /// It is `None` until the store has been listed.
    newest: Option<Newest>,
    /// While the store is being listed, this has the snapshots that the listing may miss.
    during_listing: Option<Newest>,
    /// When the next listing is due.
    stale_at: Option<Instant>,
}

impl Newest {
    fn add(&mut self, snapshot: &Contents) {
        let Some(source) = snapshot.parent.as_deref().and_then(|it| it.strip_prefix("disk:"))
        else {
            return;
        };
        let disk = source.split_once('@').map_or(source, |(disk, _)| disk);
        let time_ms = self.0.entry(disk.into()).or_default();
        *time_ms = snapshot.created_ms.max(*time_ms);
    }
}

impl SnapshotTimes {
    /// Takes note of a name that this node has just stored.
    pub(crate) fn note(&self, subject: &Subject, contents: &Contents) {
        if subject.space != Space::Snapshot {
            return;
        }
        let State { newest, during_listing, stale_at } = &mut *self.0.lock();
        // Once nobody asks, the table stops growing. The next listing finds what it lacks.
        let is_fresh = stale_at.is_some_and(|at| Instant::now() < at);
        newest
            .iter_mut()
            .filter(|_| is_fresh)
            .chain(during_listing)
            .for_each(|it| it.add(contents));
    }

    /// Lists the store's snapshots, unless that was done lately. It must run to its end.
    pub async fn refresh(self: Arc<Self>, store: Store) {
        {
            let mut state = self.0.lock();
            if state.during_listing.is_some()
                || state.stale_at.is_some_and(|at| Instant::now() < at)
            {
                return;
            }
            state.during_listing = Some(Newest::default());
        }
        let listed = store.summaries(Space::Snapshot, "").await;
        let mut state = self.0.lock();
        let mut newest = state.during_listing.take().unwrap_or_default();
        state.stale_at =
            Some(Instant::now() + if listed.is_ok() { LIST_EVERY } else { RETRY_PAUSE });
        if let Ok(listed) = listed {
            listed.iter().for_each(|it| newest.add(&it.head.contents));
            state.newest = Some(newest);
        }
    }

    pub fn is_known(&self) -> bool {
        self.0.lock().newest.is_some()
    }

    /// A snapshot that is older than the disk is of an earlier disk with its name.
    pub fn newest_ms(&self, name: &Name, disk: &Contents) -> Option<u64> {
        let time_ms = *self.0.lock().newest.as_ref()?.0.get(name.as_str())?;
        (time_ms >= disk.created_ms).then_some(time_ms)
    }
}
