//! The owner's side of a session's connection: sending the feed, and watching the answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use mica_format::mirror::Session;
use mica_format::peer::{Reply, Update};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::backing::store::feed::Feed;
use crate::backing::store::gate::FlushGate;
use crate::files::Wait;
use crate::local::LocalDisk;
use crate::peers::{Channel, PeerError, Receiver, Sender};

/// A mirror that owes an answer is given up after this long without any sign of life.
const SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// It is also given up if it is alive, but finishes no sync for this long.
const SYNC_LIMIT: Duration = Duration::from_secs(3);
const CHECK_EVERY: Duration = Duration::from_millis(100);
/// An idle session is tested this often, so that a lost mirror is replaced before a flush needs it.
const IDLE_SYNC_EVERY: Duration = Duration::from_secs(5);

pub struct Stream {
    pub local: Arc<LocalDisk>,
    pub gate: Arc<FlushGate>,
    pub session: Session,
    pub feed: Arc<Feed>,
}

impl Stream {
    /// Runs until the session fails, and returns why.
    pub async fn run(self, Channel { mut sender, mut receiver }: Channel) -> PeerError {
        let heard_at = Mutex::new(Instant::now());
        tokio::select! {
            biased;
            () = self.feed.until_ended() => PeerError::Refused("has the log from before a rollback".into()),
            Err(error) = self.receive(&mut receiver, &heard_at) => error,
            Err(error) = self.send(&mut sender) => error,
            error = self.watch(&heard_at) => error,
        }
    }

    async fn send(&self, sender: &mut Sender) -> Result<Infallible, PeerError> {
        loop {
            let (batch, updates) = self.feed.take();
            if batch.is_empty() && updates.is_empty() {
                self.feed.filled.notified().await;
                continue;
            }
            if !batch.is_empty() {
                // This is read after the writes were made, so it covers them.
                let size_bytes = self.local.lifecycle.size_bytes();
                let writes = match batch.read(size_bytes, Wait::No) {
                    Err(_) => {
                        self.local
                            .services
                            .blocking(move || batch.read(size_bytes, Wait::Yes))
                            .await
                    }
                    read => read,
                };
                let unreadable = |cause| {
                    PeerError::Refused(format!(
                        "did not get the log, since this node cannot read it: {cause}"
                    ))
                };
                sender.push(&Update::Writes(writes.map_err(unreadable)?));
            }
            updates.iter().for_each(|update| sender.push(update));
            sender.flush().await?;
        }
    }

    async fn receive(
        &self,
        receiver: &mut Receiver,
        heard_at: &Mutex<Instant>,
    ) -> Result<Infallible, PeerError> {
        loop {
            match receiver.reply().await? {
                Reply::Synced(ticket) => self.gate.mirrored(self.session, self.feed.answer(ticket)),
                Reply::Working => {}
                _ => return Err(PeerError::unexpected()),
            }
            *heard_at.lock() = Instant::now();
        }
    }

    async fn watch(&self, heard_at: &Mutex<Instant>) -> PeerError {
        loop {
            if self.feed.owed_since().is_none()
                && timeout(IDLE_SYNC_EVERY, self.feed.asked.notified()).await.is_err()
            {
                self.feed.request_sync(0, None);
            }
            sleep(CHECK_EVERY).await;
            if self.local.log.failure().is_some() {
                self.gate.close();
            }
            let Some(since) = self.feed.owed_since() else { continue };
            if since.max(*heard_at.lock()).elapsed() > SILENCE_LIMIT {
                return PeerError::Silent;
            }
            if since.elapsed() > SYNC_LIMIT || self.feed.is_overrun() {
                return PeerError::Slow;
            }
        }
    }
}
