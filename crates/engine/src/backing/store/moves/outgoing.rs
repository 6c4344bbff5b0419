//! The owner's side of a move, up to the hand-over.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use mica_block::Block;
use mica_format::Id;
use mica_format::moves::{MovingDisk, Step};
use mica_format::peer::Reply;
use mica_format::record::Holder;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Link};
use super::status::{describe, until_settled};
use super::{MoveDirection, MoveError, MoveState, MoveStatus, NODE_PATIENCE, ask};
use crate::Error;
use crate::backing::store::gate::FlushGate;
use crate::backing::store::mirror::Sessions;
use crate::events::MoveEvent;
use crate::local::{Access, LocalDisk, Phase};
use crate::peers::{Channel, PeerError};
use crate::state::{Move, OutgoingMove};
use crate::watch;

/// Flushes wait this long for an incoming node that has lost its session to begin another.
const AWAIT_INCOMING_FOR: Duration = Duration::from_secs(5);

/// Who calls a move off.
#[derive(Clone, Copy)]
pub enum Caller {
    /// With `force`, the user vouches that an ephemeral disk which was offered has not arrived.
    User {
        force: bool,
    },
    Incoming,
    /// The owner has found that the incoming node knows nothing of the move.
    Check,
}

pub struct Outgoing {
    local: Arc<LocalDisk>,
    gate: Arc<FlushGate>,
    sessions: Sessions,
    /// The id of the move in the disk's state.
    current: watch::Sender<Option<Id>>,
    link: watch::Sender<Link>,
    /// This is held while a forwarding connection is served.
    serving: Mutex<()>,
}

impl Outgoing {
    pub fn new(local: Arc<LocalDisk>, gate: Arc<FlushGate>, sessions: Sessions) -> Self {
        let current = watch::Sender::new(local.state.get().outgoing().map(|it| it.id));
        Self {
            local,
            gate,
            sessions,
            current,
            link: watch::Sender::default(),
            serving: Mutex::default(),
        }
    }

    pub fn get(&self) -> Option<OutgoingMove> {
        self.local.state.get().outgoing().cloned()
    }

    pub fn is_abandoned(&self) -> bool {
        let state = self.local.state.get();
        state.is_ephemeral && state.moving == Some(Move::Abandoned)
    }

    pub fn status(&self) -> Option<MoveStatus> {
        let (moving, link) = (self.get()?, self.link.borrow().clone());
        let cause = match link.is_connected {
            true => link.cause.or_else(|| self.local.health.save_error.lock().clone()),
            false => Some(format!("{} is not connected", describe(&moving.to))),
        };
        let is_leaving = self.local.lifecycle.phase() == Phase::Leaving;
        let (state, cause) = match cause {
            _ if is_leaving => (MoveState::HandingOver, None),
            _ if self.local.lifecycle.check_running().is_err() => return None,
            _ if link.is_connected && self.gate.incoming_session().is_some() => {
                (MoveState::InSync, None)
            }
            None => (MoveState::CatchingUp, None),
            cause => (MoveState::Waiting, cause),
        };
        Some(MoveStatus { direction: MoveDirection::Outgoing, node: moving.to, state, cause })
    }

    /// Makes the gate and the tasks follow the disk's state.
    fn reload(&self) {
        // This lock keeps two reloads in order.
        self.current.send_modify(|current| {
            let moving = self.get();
            *current = moving.as_ref().map(|it| it.id);
            self.gate.set_incoming(moving.map(|it| it.to.node));
        });
    }

    /// Answers a node that asks for the disk. That replaces a move which the same node has given up.
    pub async fn begin(&self, id: Id, to: Holder) -> Result<Reply, PeerError> {
        let (local, log) = (&self.local, self.local.log.clone());
        // A persist must not change what kind of disk it is meanwhile.
        let _guard = match local.lifecycle.access() {
            Access::Reader => return Ok(Reply::NoMove),
            Access::Incoming => {
                return Err(PeerError::Refused("is still waiting for the disk".into()));
            }
            Access::Ephemeral => Some(local.save_lock.acquire().await),
            Access::Writer => None,
        };
        local.check_running().map_err(refusal)?;
        if log.is_rolled_back() {
            return Err(PeerError::Refused("has rolled it back, and has to sync it first".into()));
        }
        let (name, node) = (local.name.clone(), to.node);
        let change = local.state.try_update(move |state| {
            if log.is_paused() || state.is_leaving() {
                return Err(Error::Leaving(name));
            }
            if state.outgoing().is_none_or(|it| it.to.node == to.node) {
                state.moving = Some(Move::Outgoing(OutgoingMove { id, to, offered: None }));
            }
            Ok(())
        });
        change.await.map_err(refusal)?;
        self.reload();
        let state = local.state.get();
        if let Some(other) = state.outgoing().filter(|it| it.to.node != node) {
            return Err(PeerError::Refused(format!("is moving it to {}", describe(&other.to))));
        }
        Ok(Reply::Moving(Box::new(MovingDisk {
            epoch: state.claim.as_ref().map(|claim| claim.epoch()),
            log_epoch: state.log_epoch,
            commit: state.head.id,
            contents: state.head.contents.clone(),
            description: state.description.clone(),
            origin: state
                .pin
                .as_ref()
                .map(|(it, _)| (it.subject.space, it.subject.name.clone(), it.id)),
        })))
    }

    /// Ends the move, unless the incoming node may have the disk.
    pub async fn call_off(
        &self,
        OutgoingMove { id, to, .. }: OutgoingMove,
        caller: Caller,
    ) -> Result<(), MoveError> {
        let (local, name) = (&self.local, self.local.name.clone());
        // The incoming node gives a move up only when the disk can no longer arrive there.
        let has_not_arrived = matches!(caller, Caller::User { force: true } | Caller::Incoming);
        // An offer is made under this lock.
        let _guard = match local.lifecycle.is_ephemeral() {
            true => Some(local.save_lock.acquire().await),
            false => None,
        };
        let change = local.state.try_update(move |state| {
            let is_offered = state.outgoing().is_some_and(|it| it.offered.is_some());
            if state.is_detached || (state.is_leaving() && !(is_offered && has_not_arrived)) {
                return Err(Error::Leaving(name));
            }
            if state.outgoing().is_some_and(|it| it.id == id) {
                let is_news = state.is_ephemeral && !matches!(caller, Caller::User { .. });
                state.moving = is_news.then_some(Move::Abandoned);
            }
            Ok(())
        });
        match change.await {
            Err(Error::Leaving(name))
                if local.lifecycle.is_ephemeral() && !local.state.get().is_detached =>
            {
                return Err(MoveError::Unconfirmed { name, to });
            }
            Err(Error::Leaving(name)) => return Err(MoveError::TooLate(name)),
            changed => changed?,
        }
        if local.lifecycle.is_ephemeral() {
            local.lifecycle.stay();
            local.resume_writes();
        }
        self.reload();
        local.announce_move(MoveEvent::CalledOff);
        Ok(())
    }

    /// Waits until the disk can be handed over, and returns whether it can. If the incoming node is
    /// gone, this calls the move off, unless the detach would then delete the disk.
    pub async fn until_ready(&self) -> Result<bool, MoveError> {
        let (name, is_ephemeral) = (self.local.name.clone(), self.local.lifecycle.is_ephemeral());
        let cause = match until_settled(|| self.status()).await {
            Some(MoveStatus { cause: Some(cause), .. }) => cause,
            Some(_) => return Ok(true),
            None if is_ephemeral => return Err(MoveError::NoMove(name)),
            None => return Ok(false),
        };
        // A node that is connected may be running the guest.
        if is_ephemeral || self.link.borrow().is_connected {
            return Err(MoveError::Stuck { name, cause });
        }
        if let Some(moving) = self.get() {
            self.call_off(moving, Caller::User { force: false }).await?;
        }
        Ok(false)
    }

    /// Serves the incoming node's requests to `disk`, until the connection ends.
    pub async fn serve(
        &self,
        moving: OutgoingMove,
        disk: &dyn Block,
        channel: &mut Channel,
    ) -> PeerError {
        let Self { local, gate, sessions, link, .. } = self;
        if let Err(error @ (Error::Fenced { .. } | Error::Failed { .. })) = local.check_running() {
            return refusal(error);
        }
        let mut number = 0;
        link.send_modify(|it| (it.number, number) = (it.number + 1, it.number + 1));
        // Nothing of an earlier connection runs after this, so a write that is sent again is the last.
        let _only = self.serving.lock().await;
        let (mut links, mut current) = (link.subscribe(), self.current.subscribe());
        let connection = Connection::new(local, gate, sessions, link, disk, &moving.to);
        tokio::select! {
            biased;
            _ = links.wait_for(|it| it.number != number) => PeerError::Silent,
            _ = current.wait_for(|it| *it != Some(moving.id)) => PeerError::Silent,
            () = local.lifecycle.until_detached() => PeerError::Silent,
            error = connection.run(channel) => error,
        }
    }

    /// Watches the incoming node of each move. It never returns.
    pub async fn run(&self) {
        let mut current = self.current.subscribe();
        loop {
            current.mark_unchanged();
            let watch = async {
                let Some(moving) = self.get() else { return pending().await };
                let lapse = self.lapse_when_lost(moving.to.node);
                Box::pin(async {
                    tokio::join!(biased; lapse, self.call_off_when_forgotten(&moving))
                })
                .await
            };
            tokio::select! {
                biased;
                _ = current.changed() => {}
                _ = watch => {}
            }
        }
    }

    /// A flush waits for a node that restarts, and not for one that is gone.
    async fn lapse_when_lost(&self, node: Id) {
        let until_in_sync = || self.gate.until(|gate| gate.incoming_session().is_some());
        loop {
            let lapse = async {
                sleep(AWAIT_INCOMING_FOR).await;
                // The guest may be on that node. Its copy of the log counts while it hinders nobody.
                self.gate.until(FlushGate::has_waiting_flush).await;
                self.sessions.until_none(|it| it == node).await;
                self.gate.stop_awaiting_incoming();
                pending().await
            };
            tokio::select! {
                biased;
                () = until_in_sync() => {}
                () = lapse => {}
            }
            self.local.announce_move(MoveEvent::InSync);
            self.gate.until(|gate| gate.incoming_session().is_none()).await;
        }
    }

    /// The incoming node may have given the move up while this one could not be told.
    async fn call_off_when_forgotten(&self, moving: &OutgoingMove) {
        let (local, mut link) = (&self.local, self.link.subscribe());
        loop {
            let _ = link.wait_for(|it| !it.is_connected).await.map(drop);
            let is_back = timeout(NODE_PATIENCE, link.wait_for(|it| it.is_connected)).await.is_ok();
            if is_back || local.check_running().is_err() {
                continue;
            }
            let check =
                ask(&local.services.peers, moving.to.node, (&local.name, moving.id), Step::Check);
            if let Ok((Reply::NoMove, _)) = check.await {
                let _ = self.call_off(moving.clone(), Caller::Check).await;
            }
        }
    }
}

fn refusal(error: Error) -> PeerError {
    PeerError::Refused(match error {
        Error::Leaving(_) => "is detaching it".into(),
        Error::Fenced { .. } => "has lost it to another node".into(),
        Error::Failed { cause, .. } => format!("has stopped it: {cause}"),
        error => format!("says: {}", error.to_string().trim_end_matches('.')),
    })
}
