//! What an owner has yet to send to its mirror, and the syncs that the mirror has yet to answer.

use std::collections::VecDeque;

use mica_format::peer::Update;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::log::{LogExtent, Observer};
use crate::peers::writes::{Batch, data_bytes};
use crate::watch;

/// The mirror syncs after this much data, so that no single sync takes long.
const SYNC_EVERY_BYTES: u64 = 8 << 20;
/// A mirror that lags by this many writes is too slow.
const MAX_ITEMS: usize = 1 << 20;

#[derive(Default)]
pub struct Feed {
    state: Mutex<State>,
    /// This is notified when there is something to send.
    pub filled: Notify,
    /// This is notified when the mirror comes to owe an answer.
    pub asked: Notify,
    answers: watch::Sender<Answers>,
}

#[derive(Default)]
struct State {
    items: VecDeque<Item>,
    /// Each ticket comes with the sequence number up to which its answer proves the log durable.
    unanswered: VecDeque<(u64, u64)>,
    last_ticket: u64,
    /// Since when the mirror has owed an answer without giving any.
    owed_since: Option<Instant>,
    bytes_since_sync: u64,
}

enum Item {
    Write(u64, LogExtent),
    Other(Update),
}

#[derive(Clone, Copy, Default)]
struct Answers {
    ticket: u64,
    has_ended: bool,
}

impl State {
    fn push_sync(&mut self, sequence: u64, commit: Option<u64>) -> u64 {
        (self.last_ticket, self.bytes_since_sync) = (self.last_ticket + 1, 0);
        self.unanswered.push_back((self.last_ticket, sequence));
        self.items.push_back(Item::Other(Update::Sync { ticket: self.last_ticket, commit }));
        self.owed_since.get_or_insert_with(Instant::now);
        self.last_ticket
    }
}

impl Feed {
    /// Asks the mirror to sync all that is in the feed, which must reach the log's `sequence`. See
    /// [`Update::Sync`] for `commit`. It returns the ticket.
    pub fn request_sync(&self, sequence: u64, commit: Option<u64>) -> u64 {
        let ticket = self.state.lock().push_sync(sequence, commit);
        self.filled.notify_one();
        self.asked.notify_one();
        ticket
    }

    /// As [`Self::request_sync`], and waits for the answer. It returns false if the session ends first.
    pub async fn sync(&self, sequence: u64, commit: Option<u64>) -> bool {
        let (ticket, mut answers) = (self.request_sync(sequence, commit), self.answers.subscribe());
        let answered = answers.wait_for(|it| it.ticket >= ticket || it.has_ended).await;
        answered.is_ok_and(|it| it.ticket >= ticket)
    }

    /// Takes the next writes, and then the other updates that come before any further write.
    pub fn take(&self) -> (Batch, Vec<Update>) {
        let (items, mut batch, mut updates) =
            (&mut self.state.lock().items, Batch::default(), Vec::new());
        // An answer to a sync would pass for proof of writes that the mirror never gets.
        if self.answers.borrow().has_ended {
            items.clear();
        }
        while let Some(item) = items.pop_front() {
            match item {
                Item::Other(update) => updates.push(update),
                Item::Write(offset, extent) if updates.is_empty() && !batch.is_full() => {
                    batch.push(offset, extent)
                }
                later => {
                    items.push_front(later);
                    break;
                }
            }
        }
        (batch, updates)
    }

    /// Records the mirror's answer, and returns how far that proves the log durable there.
    pub fn answer(&self, ticket: u64) -> u64 {
        let mut state = self.state.lock();
        let (ticket, count) =
            (ticket.min(state.last_ticket), state.unanswered.partition_point(|it| it.0 <= ticket));
        let sequence = state.unanswered.drain(..count).map(|(_, sequence)| sequence).max();
        if count > 0 {
            state.owed_since = (!state.unanswered.is_empty()).then(Instant::now);
        }
        drop(state);
        self.answers.send_modify(|it| it.ticket = it.ticket.max(ticket));
        sequence.unwrap_or(0)
    }

    pub fn owed_since(&self) -> Option<Instant> {
        self.state.lock().owed_since
    }

    pub fn is_overrun(&self) -> bool {
        self.state.lock().items.len() > MAX_ITEMS
    }

    /// Fails the syncs that wait, and lets the log reclaim what was still to be sent.
    pub fn end(&self) {
        self.answers.send_modify(|it| it.has_ended = true);
        let _unsent = std::mem::take(&mut self.state.lock().items);
    }

    pub async fn until_ended(&self) {
        let _ = self.answers.subscribe().wait_for(|it| it.has_ended).await;
    }

    fn push(&self, update: Update) {
        self.state.lock().items.push_back(Item::Other(update));
        self.filled.notify_one();
    }
}

impl Observer for Feed {
    fn written(&self, offset: u64, extent: LogExtent) {
        let mut state = self.state.lock();
        state.bytes_since_sync += data_bytes(&extent);
        state.items.push_back(Item::Write(offset, extent));
        if state.bytes_since_sync >= SYNC_EVERY_BYTES {
            state.push_sync(0, None);
            self.asked.notify_one();
        }
        self.filled.notify_one();
    }

    fn frozen(&self, sequence: u64) {
        self.push(Update::Freeze(sequence));
    }

    fn released(&self, sequence: u64) {
        self.push(Update::Release(sequence));
    }

    fn rolled_back(&self) {
        self.end();
    }
}
