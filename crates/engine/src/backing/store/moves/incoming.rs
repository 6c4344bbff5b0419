//! The incoming node's side of a move: staying connected to the owner, and learning how it ends.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use mica_block::IoError;
use mica_format::Id;
use mica_format::moves::{FromOwner, Offer, Progress, Step};
use mica_format::peer::{MAX_MESSAGE_BYTES, Reply};
use mica_format::record::RecordId;
use mica_store::{Arrival, Subject};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::arrival::Arriving;
use super::status::{describe, until_settled};
use super::{
    Forwarder, MoveDirection, MoveError, MoveState, MoveStatus, NODE_PATIENCE, SILENCE_LIMIT, ask,
};
use crate::Result;
use crate::backing::store::checkpointer::Backoff;
use crate::backing::store::mirror::Mirror;
use crate::backing::store::ownership::Ownership;
use crate::backing::store::takeover::{Taken, TakeoverError, TakeoverMode};
use crate::events::MoveEvent;
use crate::local::{LocalDisk, SaveGuard};
use crate::peers::{Channel, PeerError, Receiver, printable};
use crate::replicas::{Kept, Replicas};
use crate::state::{IncomingMove, Move};
use crate::watch;

/// A guest waits while the owner cannot be reached, so the pauses between attempts stay short.
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

pub struct Incoming {
    local: Arc<LocalDisk>,
    ownership: Arc<Ownership>,
    mirror: Arc<Mirror>,
    replicas: Arc<Replicas>,
    pub forwarder: Forwarder,
    owner: watch::Sender<Owner>,
    /// This keeps the session in the disk's state, which no record names.
    kept: Mutex<Option<Kept>>,
}

/// What this node knows of the owner.
#[derive(Clone)]
enum Owner {
    Unreachable(PeerError),
    Connected(Progress),
    /// It has handed the disk over, lost it, or called the move off.
    HasNoMove,
}

/// What the store says of the move.
enum Finding {
    /// The owner still holds the disk, or a rival's claim is open.
    Undecided,
    HandedOver(Box<mica_store::Received>),
    Over,
}

impl Incoming {
    pub fn new(
        local: Arc<LocalDisk>,
        ownership: Arc<Ownership>,
        mirror: Arc<Mirror>,
        replicas: Arc<Replicas>,
    ) -> Self {
        let session = local.state.get().incoming().and_then(|it| it.session);
        let kept = Mutex::new(session.and_then(|id| replicas.keep(id)));
        let owner = watch::Sender::new(Owner::Unreachable(PeerError::Silent));
        let this = Self {
            local,
            ownership,
            mirror,
            replicas,
            forwarder: Forwarder::default(),
            owner,
            kept,
        };
        if this.get().is_none() {
            this.close();
        }
        this
    }

    /// This is `None` once the disk has arrived or stopped.
    pub fn get(&self) -> Option<IncomingMove> {
        let moving = self.local.state.get().incoming().cloned();
        moving.filter(|_| self.local.lifecycle.check_running().is_ok())
    }

    pub fn status(&self) -> Option<MoveStatus> {
        let node = self.get()?.from;
        let (state, cause) = match self.owner.borrow().clone() {
            Owner::Connected(Progress { is_in_sync: true, .. }) => (MoveState::InSync, None),
            Owner::Connected(Progress { cause: None, .. }) => (MoveState::CatchingUp, None),
            Owner::Connected(Progress { cause, .. }) => {
                (MoveState::Waiting, cause.as_deref().map(printable))
            }
            Owner::Unreachable(error) => {
                (MoveState::Waiting, Some(format!("{} {error}", describe(&node))))
            }
            Owner::HasNoMove => {
                (MoveState::Waiting, Some("the store has yet to show how it has ended".into()))
            }
        };
        Some(MoveStatus { direction: MoveDirection::Incoming, node, state, cause })
    }

    /// Returns once this node has the owner's unsaved writes.
    pub async fn until_in_sync(&self) -> Result<(), MoveError> {
        let name = self.local.name.clone();
        match until_settled(|| self.status()).await {
            Some(MoveStatus { cause: Some(cause), .. }) => Err(MoveError::Stuck { name, cause }),
            None if self.local.lifecycle.check_running().is_err() => Err(MoveError::NoMove(name)),
            _ => Ok(()),
        }
    }

    /// Stops forwarding. The disk must have arrived or stopped by now.
    pub fn close(&self) {
        self.kept.lock().take();
        self.forwarder.close();
    }

    /// Runs until the disk has arrived or stopped.
    pub async fn run(&self) {
        let Some(moving) = self.get() else { return };
        let work =
            async { tokio::join!(biased; self.keep_connected(&moving), self.watch_store(&moving)) };
        tokio::select! {
            biased;
            () = self.forwarder.until_closed() => {}
            _ = Box::pin(work) => {}
        }
    }

    async fn keep_connected(&self, moving: &IncomingMove) {
        let (services, name) = (&self.local.services, &self.local.name);
        loop {
            let error = match ask(
                &services.peers,
                moving.from.node,
                (name, moving.id),
                Step::Forward,
            )
            .await
            {
                Ok((Reply::Done, channel)) => self.forward(channel).await,
                Ok((Reply::NoMove, _)) => break,
                Ok(_) => PeerError::unexpected(),
                Err(error) => error,
            };
            let before = self.owner.send_replace(Owner::Unreachable(error));
            if !matches!(before, Owner::Connected(_)) {
                services.back_off(RECONNECT_PAUSE).await;
            }
        }
        self.owner.send_replace(Owner::HasNoMove);
    }

    async fn forward(&self, Channel { mut sender, mut receiver }: Channel) -> PeerError {
        let noted = watch::Sender::new(None);
        tokio::select! {
            biased;
            Err(error) = self.forwarder.send(&mut sender, noted.subscribe()) => error,
            Err(error) = self.receive(&mut receiver, &noted) => error,
        }
    }

    async fn receive(
        &self,
        receiver: &mut Receiver,
        noted: &watch::Sender<Option<Id>>,
    ) -> Result<Infallible, PeerError> {
        loop {
            let message = timeout(SILENCE_LIMIT, receiver.receive(MAX_MESSAGE_BYTES)).await;
            let progress = match message.unwrap_or(Err(PeerError::Silent))? {
                FromOwner::Answer(tag, data) => {
                    self.forwarder.answer(tag, data.map(Into::into).ok_or(IoError::Failed))?;
                    continue;
                }
                FromOwner::NoSpace(tag) => {
                    self.forwarder.answer(tag, Err(IoError::NO_SPACE))?;
                    continue;
                }
                FromOwner::Progress(progress) => progress,
            };
            if let Some(session) = progress.session.filter(|it| *noted.borrow() != Some(*it))
                && self.note(session).await
            {
                noted.send_replace(Some(session));
            }
            let is_in_sync = progress.is_in_sync;
            let before = self.owner.send_replace(Owner::Connected(progress));
            if is_in_sync && !matches!(before, Owner::Connected(Progress { is_in_sync: true, .. }))
            {
                self.local.announce_move(MoveEvent::InSync);
            }
        }
    }

    /// Saves which session has the log of an ephemeral disk, and returns whether that has worked.
    async fn note(&self, session: Id) -> bool {
        let Some(kept) = self.replicas.keep(session) else { return false };
        let (local, save) = (self.local.clone(), move |state: &mut crate::state::State| {
            if let Some(Move::Incoming(moving)) = &mut state.moving {
                moving.session = Some(session);
            }
        });
        // The connection may end during the update, so both sessions are kept until it has ended.
        let older = self.kept.lock().replace(kept);
        let update = tokio::spawn(async move {
            let saved = local.state.update(save).await;
            saved.map(|()| drop(older)).is_ok()
        });
        update.await.unwrap_or(false)
    }

    /// While the owner does not answer, only the store can tell whether it has handed the disk over.
    async fn watch_store(&self, moving: &IncomingMove) {
        let (mut owner, mut backoff) = (self.owner.subscribe(), Backoff::default());
        loop {
            if matches!(*owner.borrow(), Owner::Connected(_)) {
                backoff = Backoff::default();
            }
            let _ = owner.wait_for(|it| !matches!(it, Owner::Connected(_))).await.map(drop);
            // An owner sends its record before it forgets the move, so this is read first.
            let is_forgotten = matches!(*owner.borrow(), Owner::HasNoMove);
            if let Ok(Finding::HandedOver(_) | Finding::Over) =
                self.check_store(moving, is_forgotten).await
            {
                // A failover here may have claimed the disk since, so only a look under the lock counts.
                let guard = self.local.save_lock.acquire().await;
                if let Ok(finding) = self.check_store(moving, is_forgotten).await {
                    let _ = self.act_on(finding, &guard).await;
                }
            }
            let pause = self.local.services.back_off(backoff.next_pause());
            tokio::select! {
                biased;
                _ = owner.wait_for(|it| matches!(it, Owner::HasNoMove)), if !is_forgotten => {}
                () = pause => {}
            }
        }
    }

    async fn check_store(&self, moving: &IncomingMove, is_forgotten: bool) -> Result<Finding> {
        let otherwise = if is_forgotten { Finding::Over } else { Finding::Undecided };
        let Some(epoch) = moving.epoch else { return Ok(otherwise) };
        match self.local.services.store.listing(&Subject::disk(&self.local.name)).await?.state() {
            Some(state) if moving.is_over_at(state) => Ok(Finding::Over),
            Some(state) if state.epoch == epoch => {
                Ok(self.examine(moving, state).await?.unwrap_or(otherwise))
            }
            _ => Ok(otherwise),
        }
    }

    /// Returns `None` if the owner holds the disk in this commit.
    async fn examine(&self, moving: &IncomingMove, commit: RecordId) -> Result<Option<Finding>> {
        let (services, subject) = (&self.local.services, Subject::disk(&self.local.name));
        Ok(match services.store.accept(&subject, commit, &services.holder).await {
            Ok(Arrival::HandedOver(found)) if found.hand_over.id == moving.id => {
                Some(Finding::HandedOver(found))
            }
            Ok(Arrival::HeldBy(holder)) if holder.node == moving.from.node => None,
            Ok(_) => Some(Finding::Over),
            Err(mica_store::Error::Fenced(_)) => Some(Finding::Undecided),
            Err(error) => return Err(error.into()),
        })
    }

    async fn act_on(&self, finding: Finding, guard: &SaveGuard<'_>) -> Result<()> {
        let outcome = match finding {
            Finding::Undecided => return Ok(()),
            _ if self.get().is_none() => Ok(()),
            Finding::HandedOver(found) => self.arriving(guard).by_record(*found).await,
            Finding::Over => {
                self.local.lifecycle.fence();
                self.local.announce_move(MoveEvent::CalledOff);
                self.local.state.update(|state| state.is_fenced = true).await
            }
        };
        self.close();
        outcome
    }

    fn arriving<'a>(&'a self, guard: &'a SaveGuard<'a>) -> Arriving<'a> {
        let Self { local, ownership, mirror, replicas, .. } = self;
        Arriving::new(local, ownership, mirror, replicas, guard)
    }

    /// Acts on the owner's message, and returns whether the disk of the move `id` is this node's.
    pub async fn accept(&self, id: Id, offer: Offer) -> Result<bool> {
        // The lock may be held for a whole checkpoint once the disk has arrived.
        let awaited = || self.get().filter(|it| it.id == id);
        let guard = tokio::select! {
            biased;
            () = self.forwarder.until_closed() => None,
            guard = self.local.save_lock.acquire() => Some(guard),
        };
        let waiting = guard.as_ref().and_then(|guard| Some((guard, awaited()?)));
        match offer {
            Offer::Record(record) => {
                if let Some((guard, moving)) = waiting
                    && let Some(finding) = self.examine(&moving, record).await?
                {
                    self.act_on(finding, guard).await?;
                }
                Ok(self.ownership.claim().is_ok_and(|claim| claim.writer() == record.writer))
            }
            Offer::Ephemeral(hand_over) => {
                if let Some((guard, IncomingMove { epoch: None, .. })) = waiting {
                    let arrived = self.arriving(guard).ephemeral(*hand_over).await;
                    self.close();
                    arrived?;
                }
                Ok(self.local.state.get().moving == Some(Move::Arrived(id)))
            }
        }
    }

    /// Takes the disk from an owner that has not handed it over. The guest goes on.
    pub async fn take_over(&self, mode: TakeoverMode) -> Result<(), TakeoverError> {
        let guard = self.local.save_lock.acquire().await;
        let Some(moving) = self.get() else { return Ok(self.local.check_running()?) };
        let outcome = match self.check_store(&moving, false).await? {
            found @ Finding::HandedOver(_) => self.act_on(found, &guard).await.map_err(Into::into),
            _ => self.arriving(&guard).by_takeover(&moving, mode).await,
        };
        if self.get().is_none() {
            self.close();
        }
        outcome
    }

    /// Comes before the takeover of the disk's group. The disk arrives if it has been handed over.
    pub async fn accept_stored_hand_over(&self, guard: &SaveGuard<'_>) -> Result<()> {
        let Some(moving) = self.get() else { return Ok(()) };
        match self.check_store(&moving, false).await? {
            found @ Finding::HandedOver(_) => self.act_on(found, guard).await,
            _ => Ok(()),
        }
    }

    /// As [`Self::take_over`], once the disk has been taken over with its group.
    pub async fn arrive(&self, taken: Taken, guard: &SaveGuard<'_>) -> Result<()> {
        let arrived = self.arriving(guard).by_taken(taken).await;
        self.close();
        arrived
    }

    /// Fails for an ephemeral disk whose log is here, and whose owner does not answer.
    pub async fn check_not_last_copy(&self) -> Result<(), MoveError> {
        let (local, name) = (&self.local, self.local.name.clone());
        let Some(IncomingMove { id, from: owner, epoch: None, session: Some(_) }) =
            self.get().filter(|_| local.check_running().is_ok())
        else {
            return Ok(());
        };
        let answer = ask(&local.services.peers, owner.node, (&name, id), Step::FindEphemeral).await;
        answer.map(drop).map_err(|error| MoveError::LastCopy { name, owner, error })
    }

    /// Makes sure that the disk will not arrive. The caller then erases it. With `force`, it gives
    /// up even a disk that is being handed over, which then needs a failover, and what may be the last
    /// copy of an ephemeral disk.
    pub async fn call_off(&self, guard: &SaveGuard<'_>, force: bool) -> Result<(), MoveError> {
        let (local, name) = (&self.local, &self.local.name);
        if !local.lifecycle.is_incoming() {
            return Err(MoveError::NoMove(name.clone()));
        }
        let Some(moving) = self.get() else { return Ok(()) };
        let peers = &local.services.peers;
        if moving.epoch.is_none() {
            if !force {
                self.check_not_last_copy().await?;
            }
            // The owner takes back an ephemeral disk that it has offered, so this must be final first.
            local.state.update(|state| state.is_detached = true).await?;
            local.lifecycle.begin_leaving();
        }
        let answer = ask(peers, moving.from.node, (name, moving.id), Step::CallOff).await;
        if moving.epoch.is_some() && !force && !matches!(answer, Ok((Reply::Done, _))) {
            let is_refused = matches!(answer, Err(PeerError::Refused(_)));
            let check = async {
                loop {
                    match self.check_store(&moving, !is_refused).await {
                        Ok(Finding::Undecided) | Err(_) if is_refused => {
                            sleep(RECONNECT_PAUSE).await
                        }
                        found => return found.ok(),
                    }
                }
            };
            match timeout(NODE_PATIENCE, check).await {
                Ok(Some(found @ Finding::HandedOver(_))) => {
                    self.act_on(found, guard).await?;
                    return Err(MoveError::TooLate(name.clone()));
                }
                Err(_) if is_refused => return Err(MoveError::TooLate(name.clone())),
                _ => {}
            }
        }
        local.announce_move(MoveEvent::CalledOff);
        Ok(())
    }
}
