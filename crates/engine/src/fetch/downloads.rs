//! The frames that are being downloaded, and who waits for each, so that none is fetched twice.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use mica_format::Hash;
use mica_store::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

/// The channel is closed if the download was given up, and another has to be made.
pub type Arrival = oneshot::Receiver<Result<Bytes>>;

#[derive(Clone, Default)]
pub struct Downloads(Arc<Mutex<Table>>);

/// A frame is in the cache before it leaves this table, so whoever locks the table misses none.
#[derive(Default)]
pub struct Table {
    downloads: HashMap<Hash, Pending>,
    reservations: u64,
}

struct Pending {
    reservation: u64,
    /// A hint says that a boot profile should bring the frame, which nobody may count on.
    is_hint: bool,
    waiters: Vec<oneshot::Sender<Result<Bytes>>>,
}

/// The frames that one download is to deliver. Those that it has not delivered when this is dropped
/// are given up.
pub struct Reservation {
    downloads: Downloads,
    number: u64,
    is_hint: bool,
    ids: Vec<Hash>,
}

impl Downloads {
    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock()
    }

    /// The result must not be dropped while the table is locked.
    pub fn reservation(&self, table: &mut Table, is_hint: bool) -> Reservation {
        table.reservations += 1;
        Reservation {
            downloads: self.clone(),
            number: table.reservations,
            is_hint,
            ids: Vec::new(),
        }
    }

    pub fn deliver(&self, id: &Hash, outcome: Result<Bytes>) {
        let pending = self.table().downloads.remove(id);
        for waiter in pending.into_iter().flat_map(|pending| pending.waiters) {
            let _ = waiter.send(outcome.clone());
        }
    }
}

impl Table {
    /// If the frame is pending, returns whether that is only a hint.
    pub fn find(&self, id: &Hash) -> Option<bool> {
        self.downloads.get(id).map(|pending| pending.is_hint)
    }

    pub fn wait_for(&mut self, id: &Hash) -> Arrival {
        let (sender, arrival) = oneshot::channel();
        if let Some(pending) = self.downloads.get_mut(id) {
            pending.waiters.push(sender);
        }
        arrival
    }

    pub fn has_waiters(&self, id: &Hash) -> bool {
        self.downloads.get(id).is_some_and(|pending| !pending.waiters.is_empty())
    }

    /// This is called when a boot profile has not brought what it announced.
    pub fn forget_hints(&mut self) {
        self.downloads.retain(|_, pending| !pending.is_hint);
    }

    /// If the frame is pending already, this reservation takes it over with its waiters.
    pub fn reserve(&mut self, reservation: &mut Reservation, id: Hash) {
        let waiters = self.downloads.remove(&id).map(|pending| pending.waiters).unwrap_or_default();
        self.downloads.insert(
            id,
            Pending { reservation: reservation.number, is_hint: reservation.is_hint, waiters },
        );
        reservation.ids.push(id);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let downloads = &mut self.downloads.table().downloads;
        for id in &self.ids {
            if downloads.get(id).is_some_and(|pending| pending.reservation == self.number) {
                downloads.remove(id);
            }
        }
    }
}
