//! The hand-over, on the owner.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mica_format::Id;
use mica_format::mirror::{HandOver, Session};
use mica_format::moves::{Offer, Step};
use mica_format::peer::Reply;
use mica_format::record::{Coverage, Holder};
use tokio::time::{sleep, timeout};

use super::{MoveError, NODE_PATIENCE, Outgoing, request};
use crate::backing::store::committer::Committer;
use crate::backing::store::mirror::Sessions;
use crate::backing::store::ownership::Ownership;
use crate::events::MoveEvent;
use crate::local::{LocalDisk, SaveGuard};
use crate::peers::PeerError;
use crate::replicas::Replicas;
use crate::state::{Move, OutgoingMove, State};
use crate::{Error, Result};

/// A hand-over begins again if the session ends before the disk has stopped.
const ATTEMPTS: u32 = 3;
const TELL_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct HandedOver {
    pub to: Holder,
    /// Whether that node has said that it serves the disk.
    pub is_confirmed: bool,
}

pub struct Departure {
    local: Arc<LocalDisk>,
    ownership: Arc<Ownership>,
    sessions: Sessions,
    replicas: Arc<Replicas>,
    pub outcome: OnceLock<HandedOver>,
}

impl Departure {
    pub fn new(
        local: Arc<LocalDisk>,
        ownership: Arc<Ownership>,
        sessions: Sessions,
        replicas: Arc<Replicas>,
    ) -> Self {
        Self { local, ownership, sessions, replicas, outcome: OnceLock::new() }
    }

    /// Stops the disk, and saves the hand-over on the SSD. A detach then finishes it. This does
    /// nothing if there is no move, or if it has to be called off.
    pub async fn begin(&self, outgoing: &Outgoing) -> Result<(), MoveError> {
        let local = &self.local;
        for _ in 0..ATTEMPTS {
            if local.check_running().is_err() || !outgoing.until_ready().await? {
                return Ok(());
            }
            let guard = local.save_lock.preempt().await;
            let (Some(moving), Ok(())) = (outgoing.get(), local.check_running()) else { continue };
            let has_stopped = self.stop(&guard, moving).await;
            local.resume_writes();
            if has_stopped? {
                return Ok(());
            }
        }
        let cause = "the incoming node keeps losing its copy of the log".into();
        Err(MoveError::Stuck { name: local.name.clone(), cause })
    }

    /// Returns false if the session has ended, or the move was called off.
    async fn stop(&self, guard: &SaveGuard<'_>, moving: OutgoingMove) -> Result<bool> {
        let (local, ownership) = (&self.local, &self.ownership);
        let mut record = None;
        if !local.lifecycle.is_ephemeral() {
            // This finds out whether the store is there while the disk can still go on.
            ownership.mark_unconfirmed();
            ownership
                .record_failure(Committer::new(local, ownership, guard).catch_up().await)
                .await?;
            record = Some(ownership.claim()?.next_sequence());
        }
        let Some((session, feed)) = ownership.gate.incoming_session() else { return Ok(false) };
        // Both SSDs do most of their work before the guest is paused.
        let (_, synced) = tokio::join!(biased; feed.sync(0, record), local.sync_log());
        synced?;
        local.log.set_paused(true);
        // An edit that began before the pause ends first, and so is handed over.
        local.state.until_written().await;
        if !feed.sync(local.log.last_sequence(), None).await {
            return Ok(false);
        }
        let saved = match record {
            Some(record) => self.save_record(moving, session, record).await,
            None => {
                let offered = OutgoingMove { offered: Some(session.id), ..moving };
                self.save(moving.id, |state| state.moving = Some(Move::Outgoing(offered))).await
            }
        };
        if let Err(Error::Leaving(_)) = saved {
            return Ok(false);
        }
        saved?;
        local.lifecycle.begin_leaving();
        local.log.dirtied.notify_one();
        Ok(true)
    }

    /// `session` is on the incoming node, and has the whole log.
    async fn save_record(&self, moving: OutgoingMove, session: Session, record: u64) -> Result<()> {
        let (local, store) = (&self.local, &self.local.services.store);
        let own = Session { node: local.services.holder.node, id: store.host().new_id() };
        let info = (store.open().await?.id, self.sessions.describe(own.id));
        let mirror =
            match self.replicas.inherit(info, local.log.clone(), record, moving.to.node).await {
                Ok(()) => own,
                // A failing SSD is a good reason to move a disk, so this must not prevent it.
                Err(error) => {
                    tracing::warn!(
                        "this node does not become the mirror of disk \"{}\": it {error}",
                        local.name
                    );
                    session
                }
            };
        let state = local.state.get().clone();
        let next_pack = self.ownership.packs()?.next_unused();
        let coverage = Coverage { log_sequence: state.covered, next_pack, maintenance: true };
        let hand_over = (moving.to, hand_over_of(&state, moving.id, session.id));
        let claim = self.ownership.claim()?;
        let prepared =
            claim.prepare_hand_over(store, state.head.contents, coverage, hand_over, mirror);
        let saved = self.save(moving.id, |state| state.prepared = Some(prepared)).await;
        if let Err(Error::Leaving(_)) = saved {
            let _ = self.replicas.discard(own.id).await;
        }
        saved
    }

    /// Fails with [`Error::Leaving`] if the move `id` has been called off. One lock decides both.
    async fn save(&self, id: Id, change: impl FnOnce(&mut State) + Send + 'static) -> Result<()> {
        let name = self.local.name.clone();
        let update = move |state: &mut State| match state.outgoing().is_some_and(|it| it.id == id) {
            true => {
                change(state);
                Ok(())
            }
            false => Err(Error::Leaving(name)),
        };
        self.local.state.try_update(update).await
    }

    /// Tells the incoming node of a hand-over that is saved, and whose record is in the store. Only
    /// an ephemeral disk needs an answer, since its new owner has no other way to find out.
    pub async fn finish(&self, _: &SaveGuard<'_>) -> Result<(), MoveError> {
        let state = self.local.state.get().clone();
        let Some(OutgoingMove { id, to, offered }) = state.outgoing().cloned() else {
            return Ok(());
        };
        let offer = match (offered, state.prepared.as_ref().filter(|it| it.is_hand_over())) {
            (Some(log), _) => Offer::Ephemeral(hand_over_of(&state, id, log).into()),
            (None, Some(prepared)) => Offer::Record(prepared.id),
            (None, None) => return Ok(()),
        };
        let tell = async {
            loop {
                match self.offer(to.node, id, &offer).await {
                    Ok(reply) => return reply == Reply::Done,
                    Err(_) => sleep(TELL_PAUSE).await,
                }
            }
        };
        let is_confirmed = timeout(NODE_PATIENCE, tell).await.unwrap_or(false);
        if !is_confirmed && offered.is_some() {
            return Err(MoveError::Unconfirmed { name: self.local.name.clone(), to });
        }
        if self.outcome.set(HandedOver { to, is_confirmed }).is_ok() {
            self.local.announce_move(MoveEvent::HandedOver);
        }
        Ok(())
    }

    async fn offer(&self, node: Id, id: Id, offer: &Offer) -> Result<Reply, PeerError> {
        let peers = &self.local.services.peers;
        let request = request(&self.local.name, id, Step::HandOver);
        let mut channel = peers.call(&peers.with_id(node).await?, request).await?;
        channel.sender.send(offer).await?;
        channel.receiver.reply().await
    }
}

fn hand_over_of(state: &State, id: Id, log: Id) -> HandOver {
    HandOver { id, log, description: state.description.clone(), run: state.run }
}
