//! A mirror's side of a session: applying the owner's updates to a replica, and syncing it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mica_format::peer::{MAX_MESSAGE_BYTES, Reply, Update, Writes};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::replica::{Replica, ReplicaState};
use crate::local::keep_reclaiming;
use crate::log::{Log, Refusal};
use crate::peers::writes::changes;
use crate::peers::{Channel, PeerError, Receiver, Sender};
use crate::services::Services;
use crate::watch;

/// A busy mirror shows this often that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// An idle owner sends a sync several times within this.
const OWNER_PATIENCE: Duration = Duration::from_secs(20);
/// Writes up to this size go into the page cache in less time than it takes to wake a thread.
const INLINE_BYTES: u64 = 64 << 10;

struct Receiving<'a> {
    services: &'a Services,
    replica: &'a Arc<Replica>,
    log: &'a Arc<Log>,
    /// The latest sync that the owner has asked for. All writes before it are in the log.
    ticket: watch::Sender<u64>,
    written: Notify,
}

/// Runs until the session fails, and returns why.
pub async fn receive(
    services: &Services,
    replica: &Arc<Replica>,
    log: &Arc<Log>,
    channel: &mut Channel,
) -> PeerError {
    let this =
        Receiving { services, replica, log, ticket: watch::Sender::new(0), written: Notify::new() };
    // This comes first, because the owner's first sync may be waiting to be read already.
    let tickets = this.ticket.subscribe();
    tokio::select! {
        biased;
        Err(error) = this.apply_updates(&mut channel.receiver) => error,
        Err(error) = this.answer_syncs(tickets, &mut channel.sender) => error,
        () = keep_reclaiming(services, log) => unreachable!("reclaiming never ends"),
    }
}

pub fn cannot_write(cause: impl std::fmt::Display) -> PeerError {
    PeerError::Refused(format!("cannot write to its SSD ({cause})"))
}

pub fn sealed() -> PeerError {
    PeerError::Refused("has sealed the log for a node that is taking the disk over".into())
}

impl Receiving<'_> {
    async fn apply_updates(&self, receiver: &mut Receiver) -> Result<Infallible, PeerError> {
        let (mut frozen, mut size_bytes) = (None, self.replica.state().session.size_bytes);
        loop {
            let update = timeout(OWNER_PATIENCE, receiver.receive(MAX_MESSAGE_BYTES)).await;
            match update.unwrap_or(Err(PeerError::Silent))? {
                Update::Writes(writes) if writes.is_valid() => {
                    if writes.size_bytes > size_bytes {
                        size_bytes = writes.size_bytes;
                        self.update(move |state| state.session.size_bytes = size_bytes).await?;
                    }
                    self.append(writes).await?;
                }
                Update::Writes(_) => {
                    return Err(PeerError::Malformed("has an invalid write".into()));
                }
                Update::Freeze(sequence) => {
                    // The owner has given up its last freeze, unless that was released.
                    drop(frozen.take());
                    frozen = Some((sequence, self.log.freeze()));
                }
                Update::Release(sequence) => {
                    if let Some((_, frozen)) =
                        frozen.take_if(|(frozen_at, _)| *frozen_at == sequence)
                    {
                        // Segments go in any order, so a restart must not replay what is left of them.
                        let covered = frozen.sequence();
                        self.update(move |state| state.covered = covered).await?;
                        frozen.release();
                    }
                }
                Update::Sync { ticket, commit } => {
                    if commit.is_some() {
                        self.update(move |state| state.last_commit = commit.max(state.last_commit))
                            .await?;
                    }
                    self.ticket.send_replace(ticket);
                }
            }
        }
    }

    async fn update(
        &self,
        change: impl FnOnce(&mut ReplicaState) + Send + 'static,
    ) -> Result<(), PeerError> {
        let replica = self.replica.clone();
        self.services.blocking(move || replica.update(change)).await.map_err(cannot_write)
    }

    async fn append(&self, writes: Writes) -> Result<(), PeerError> {
        self.written.notify_one();
        let data_bytes: u64 =
            writes.writes.iter().filter(|it| it.data.is_some()).map(|it| it.len).sum();
        let log = self.log.clone();
        let append = move || log.append(&changes(&writes));
        let appended = if data_bytes <= INLINE_BYTES {
            append()
        } else {
            self.services.blocking(append).await
        };
        let Err((_, refusal)) = appended else { return Ok(()) };
        Err(match refusal {
            Refusal::Paused => sealed(),
            Refusal::LogLimit => {
                PeerError::Refused("is full: its mirrors have reached its log-limit".into())
            }
            Refusal::FilesystemFull => {
                self.services.shrink_cache().await;
                cannot_write("it is full")
            }
            Refusal::NoDescriptors => cannot_write("too many files are open"),
            Refusal::Failed => cannot_write(self.log.failure().unwrap_or_default()),
        })
    }

    /// One sync of the SSD serves all that were asked for before it began.
    async fn answer_syncs(
        &self,
        mut tickets: watch::Receiver<u64>,
        sender: &mut Sender,
    ) -> Result<Infallible, PeerError> {
        let mut spoke_at = Instant::now();
        loop {
            let is_asked = tokio::select! {
                biased;
                _ = tickets.changed() => true,
                () = self.written.notified() => false,
            };
            if is_asked {
                let (ticket, log) = (*tickets.borrow_and_update(), self.log.clone());
                let mut syncing = pin!(self.services.blocking(move || log.sync()));
                let synced = loop {
                    match timeout_at(Instant::now() + HEARTBEAT, &mut syncing).await {
                        Ok(synced) => break synced,
                        Err(_) => sender.send(&Reply::Working).await?,
                    }
                };
                synced.map_err(|_| cannot_write(self.log.failure().unwrap_or_default()))?;
                sender.send(&Reply::Synced(ticket)).await?;
            } else if spoke_at.elapsed() >= HEARTBEAT {
                sender.send(&Reply::Working).await?;
            } else {
                continue;
            }
            spoke_at = Instant::now();
        }
    }
}
