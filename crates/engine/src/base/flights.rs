//! The frames that are on their way, and who waits for each. So none is downloaded twice at once.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use mica_format::Hash;
use mica_store::Result;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

/// It is closed if the download was given up, and another has to be made.
pub type Arrival = oneshot::Receiver<Result<Bytes>>;

#[derive(Clone, Default)]
pub struct Flights(Arc<Mutex<Board>>);

/// A frame is in the cache before it leaves the board, so whoever holds this misses none.
#[derive(Default)]
pub struct Board {
    flights: HashMap<Hash, Flight>,
    bookings: u64,
}

struct Flight {
    booking: u64,
    /// It is to come from a profile, which nobody may count on.
    is_hint: bool,
    waiters: Vec<oneshot::Sender<Result<Bytes>>>,
}

/// A promise to bring frames. What has not landed when it is dropped is given up.
pub struct Booking {
    flights: Flights,
    number: u64,
    is_hint: bool,
    ids: Vec<Hash>,
}

impl Flights {
    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.0.lock()
    }

    /// It must not be dropped while the board is held.
    pub fn booking(&self, board: &mut Board, is_hint: bool) -> Booking {
        board.bookings += 1;
        Booking { flights: self.clone(), number: board.bookings, is_hint, ids: Vec::new() }
    }

    pub fn land(&self, id: &Hash, outcome: Result<Bytes>) {
        let flight = self.board().flights.remove(id);
        for waiter in flight.into_iter().flat_map(|flight| flight.waiters) {
            let _ = waiter.send(outcome.clone());
        }
    }
}

impl Board {
    /// Whether the frame's flight is a hint, if it has one.
    pub fn find(&self, id: &Hash) -> Option<bool> {
        self.flights.get(id).map(|flight| flight.is_hint)
    }

    pub fn wait_for(&mut self, id: &Hash) -> Arrival {
        let (sender, arrival) = oneshot::channel();
        if let Some(flight) = self.flights.get_mut(id) {
            flight.waiters.push(sender);
        }
        arrival
    }

    /// For when a profile has not brought what it announced.
    pub fn forget_hints(&mut self) {
        self.flights.retain(|_, flight| !flight.is_hint);
    }

    /// Takes the frame over if it has a flight already.
    pub fn book(&mut self, booking: &mut Booking, id: Hash) {
        let waiters = self.flights.remove(&id).map(|flight| flight.waiters).unwrap_or_default();
        self.flights
            .insert(id, Flight { booking: booking.number, is_hint: booking.is_hint, waiters });
        booking.ids.push(id);
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let flights = &mut self.flights.board().flights;
        for id in &self.ids {
            if flights.get(id).is_some_and(|flight| flight.booking == self.number) {
                flights.remove(id);
            }
        }
    }
}
