//! The requests of an incoming disk's guest, until the owner has answered them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use mica_block::{Change, IoError};
use mica_format::Id;
use mica_format::moves::{MAX_DATA_BYTES, MAX_IN_FLIGHT, Operation, ToOwner};
use mica_format::peer::Write;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, oneshot};
use tokio::time::{Instant, sleep_until};

use super::HEARTBEAT;
use crate::peers::{PeerError, Sender};
use crate::watch;

/// `None` means that the forwarder is closed, so the request is this node's own to serve or to fail.
pub type Forwarded<T> = Option<Result<T, IoError>>;

#[derive(Default)]
pub struct Forwarder {
    queue: Mutex<Queue>,
    /// This is notified when another operation may be sent.
    changed: Notify,
    closed: SetOnce<()>,
}

#[derive(Default)]
struct Queue {
    /// An operation stays until it is answered, and is sent again on each new connection.
    pending: BTreeMap<u64, Pending>,
    next_tag: u64,
    /// How many the present connection has sent without an answer.
    in_flight: usize,
}

struct Pending {
    message: Arc<ToOwner>,
    /// The length of the data that answers it.
    len: u64,
    done: Box<dyn FnOnce(Forwarded<Vec<u8>>) + Send>,
}

/// Withdraws an operation whose caller has gone away, so that it is not sent again.
struct Waiting<'a>(&'a Forwarder, Option<u64>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.1.and_then(|tag| self.0.queue.lock().pending.remove(&tag));
    }
}

impl Forwarder {
    pub async fn read(&self, offset: u64, len: u64) -> Forwarded<Vec<u8>> {
        let mut data = Vec::with_capacity(len as usize);
        for at in (0..len).step_by(MAX_DATA_BYTES as usize) {
            let read = Operation::Read { offset: offset + at, len: MAX_DATA_BYTES.min(len - at) };
            match self.call(read).await? {
                Ok(part) => data.extend(part),
                failed => return Some(failed),
            }
        }
        Some(Ok(data))
    }

    pub async fn write(&self, mut change: Change<'_>) -> Forwarded<()> {
        while change.len > 0 {
            let len = change.data.map_or(change.len, |_| change.len.min(MAX_DATA_BYTES));
            let (Change { offset, data, .. }, rest) = change.split_at(len);
            let write = Write { offset, len, data: data.map(|it| it.to_vec().into()) };
            if let Err(error) = self.call(Operation::Write(write)).await? {
                return Some(Err(error));
            }
            change = rest;
        }
        Some(Ok(()))
    }

    pub fn flush(&self, done: impl FnOnce(Forwarded<()>) + Send + 'static) {
        self.push(Operation::Flush, |outcome| done(outcome.map(|it| it.map(drop))));
    }

    async fn call(&self, operation: Operation) -> Forwarded<Vec<u8>> {
        let (done, outcome) = oneshot::channel();
        let _waiting = Waiting(self, self.push(operation, |it| _ = done.send(it)));
        outcome.await.ok()?
    }

    /// Returns the operation's tag, unless the forwarder is closed.
    fn push(
        &self,
        operation: Operation,
        done: impl FnOnce(Forwarded<Vec<u8>>) + Send + 'static,
    ) -> Option<u64> {
        let mut queue = self.queue.lock();
        if self.closed.initialized() {
            drop(queue);
            done(None);
            return None;
        }
        let (tag, len) =
            (queue.next_tag, if let Operation::Read { len, .. } = operation { len } else { 0 });
        let message = Arc::new(ToOwner::Operation(tag, operation));
        queue.pending.insert(tag, Pending { message, len, done: Box::new(done) });
        queue.next_tag += 1;
        self.changed.notify_one();
        Some(tag)
    }

    /// Sends all operations in order, and a heartbeat with the value of `noted`, until that fails.
    pub async fn send(
        &self,
        sender: &mut Sender,
        mut noted: watch::Receiver<Option<Id>>,
    ) -> Result<Infallible, PeerError> {
        let (mut unsent, mut next_beat) = (0, Instant::now());
        self.queue.lock().in_flight = 0;
        loop {
            if Instant::now() >= next_beat {
                sender.push(&ToOwner::Heartbeat(*noted.borrow_and_update()));
                next_beat = Instant::now() + HEARTBEAT;
            }
            let next = self.take(&mut unsent);
            next.iter().for_each(|message| sender.push(&**message));
            sender.flush().await?;
            if next.is_none() {
                tokio::select! {
                    biased;
                    () = self.changed.notified() => {}
                    Ok(()) = noted.changed() => next_beat = Instant::now(),
                    () = sleep_until(next_beat) => {}
                }
            }
        }
    }

    /// Returns the first operation from the tag `unsent` on, if it may be sent now.
    fn take(&self, unsent: &mut u64) -> Option<Arc<ToOwner>> {
        let Queue { pending, in_flight, .. } = &mut *self.queue.lock();
        let (tag, next) = pending.range(*unsent..).next().filter(|_| *in_flight < MAX_IN_FLIGHT)?;
        (*unsent, *in_flight) = (tag + 1, *in_flight + 1);
        Some(next.message.clone())
    }

    pub fn answer(&self, tag: u64, data: Result<Vec<u8>, IoError>) -> Result<(), PeerError> {
        let mut queue = self.queue.lock();
        let len = data.as_ref().ok().map(|data| data.len() as u64);
        if queue.pending.get(&tag).zip(len).is_some_and(|(pending, len)| pending.len != len) {
            return Err(PeerError::Malformed("has too much or too little data".into()));
        }
        queue.in_flight = queue.in_flight.saturating_sub(1);
        let answered = queue.pending.remove(&tag);
        drop(queue);
        self.changed.notify_one();
        if let Some(Pending { done, .. }) = answered {
            done(Some(data));
        }
        Ok(())
    }

    /// Gives the operations that wait, and all later ones, back to their callers.
    pub fn close(&self) {
        let mut queue = self.queue.lock();
        let _ = self.closed.set(());
        let pending = std::mem::take(&mut queue.pending);
        drop(queue);
        pending.into_values().for_each(|it| (it.done)(None));
    }

    pub async fn until_closed(&self) {
        self.closed.wait().await;
    }
}
