//! The operations on a disk's move. Only a disk in the store can have one.

use mica_block::Block;
use mica_format::moves::{MoveRequest, Step};
use mica_format::peer::{MAX_MESSAGE_BYTES, Reply};
use mica_format::record::Holder;
use tokio::time::timeout;

use super::store::{
    Caller, Forwarder, HandedOver, MoveError, MoveStatus, StoreBacking, Taken, TakeoverError,
    TakeoverMode,
};
use crate::Error;
use crate::local::SaveGuard;
use crate::peers::{Channel, PATIENCE, PeerError};

#[derive(Clone, Copy)]
pub struct Moves<'a>(pub(super) &'a StoreBacking);

/// On either node.
impl Moves<'_> {
    /// This is `None` if the disk is not moving.
    pub fn status(self) -> Option<MoveStatus> {
        self.0.outgoing.status().or_else(|| self.0.incoming.status())
    }

    /// On the incoming node, this detaches the disk. `force` is for a hand-over that has begun, and
    /// whose other node is gone.
    pub async fn call_off(self, force: bool) -> Result<(), MoveError> {
        Box::pin(self.0.call_off_move(force)).await
    }

    /// Answers the other node. `disk` serves the requests that it forwards.
    pub(crate) async fn answer(
        self,
        MoveRequest { id, step, .. }: MoveRequest,
        caller: Holder,
        disk: &dyn Block,
        channel: &mut Channel,
    ) -> Result<Reply, PeerError> {
        let StoreBacking { outgoing, incoming, .. } = self.0;
        let leaving = outgoing.get().filter(|it| (it.id, it.to.node) == (id, caller.node));
        let is_known = match (step, leaving) {
            (Step::FindEphemeral, _) => self.0.is_ephemeral(),
            (Step::Begin, _) => return outgoing.begin(id, caller).await,
            (Step::Forward, Some(moving)) => {
                return Err(outgoing.serve(moving, disk, channel).await);
            }
            (Step::CallOff, Some(moving)) => {
                outgoing.call_off(moving, Caller::Incoming).await.map(|()| true).map_err(refusal)?
            }
            (Step::Forward | Step::CallOff, None) => false,
            (Step::Check, _) => incoming.get().is_some_and(|it| it.id == id),
            (Step::HandOver, _) => {
                let offer = timeout(PATIENCE, channel.receiver.receive(MAX_MESSAGE_BYTES)).await;
                incoming
                    .accept(id, offer.unwrap_or(Err(PeerError::Silent))?)
                    .await
                    .map_err(refusal)?
            }
        };
        Ok(if is_known { Reply::Done } else { Reply::NoMove })
    }
}

/// On the owner.
impl Moves<'_> {
    pub fn is_outgoing(self) -> bool {
        self.0.outgoing.get().is_some()
    }

    /// Whether the other node has given up the move of this ephemeral disk. That lasts until the move
    /// is called off here too, or another begins.
    pub fn is_abandoned(self) -> bool {
        self.0.outgoing.is_abandoned()
    }

    /// Waits until a hand-over would be quick, and returns whether there is going to be one.
    pub async fn until_ready(self) -> Result<bool, MoveError> {
        Box::pin(self.0.outgoing.until_ready()).await
    }

    /// Stops the disk for the hand-over, which a detach then finishes.
    pub async fn begin_hand_over(self) -> Result<(), MoveError> {
        Box::pin(self.0.departure.begin(&self.0.outgoing)).await
    }

    /// This is set once a detach has handed the disk over.
    pub fn handed_over(self) -> Option<HandedOver> {
        self.0.departure.outcome.get().cloned()
    }
}

/// On the incoming node.
impl<'a> Moves<'a> {
    /// Returns once this node has the owner's unsaved writes.
    pub async fn until_in_sync(self) -> Result<(), MoveError> {
        self.0.incoming.until_in_sync().await
    }

    /// Fails if calling the move off might delete the last copy of an ephemeral disk.
    pub async fn check_not_last_copy(self) -> Result<(), MoveError> {
        Box::pin(self.0.incoming.check_not_last_copy()).await
    }

    /// Returns once the disk has arrived or stopped.
    pub async fn until_ended(self) {
        self.0.incoming.forwarder.until_closed().await;
    }

    /// Takes the disk from an owner that has not handed it over. The guest goes on.
    pub async fn take_over(self, mode: TakeoverMode) -> Result<(), TakeoverError> {
        Box::pin(self.0.incoming.take_over(mode)).await
    }

    /// The disk arrives if its hand-over is in the store.
    pub(crate) async fn accept_stored_hand_over(self, guard: &SaveGuard<'_>) -> crate::Result<()> {
        Box::pin(self.0.incoming.accept_stored_hand_over(guard)).await
    }

    /// The disk has been taken over with its group.
    pub(crate) async fn arrive(self, taken: Taken, guard: &SaveGuard<'_>) -> crate::Result<()> {
        Box::pin(self.0.incoming.arrive(taken, guard)).await
    }

    pub(crate) fn forwarder(self) -> &'a Forwarder {
        &self.0.incoming.forwarder
    }
}

fn refusal(error: impl Into<Error>) -> PeerError {
    PeerError::Refused(format!("says: {}", error.into().to_string().trim_end_matches('.')))
}
