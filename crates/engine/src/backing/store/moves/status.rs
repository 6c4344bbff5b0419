//! How a move is doing, and why one fails.

use std::time::Duration;

use mica_format::Name;
use mica_format::record::Holder;
use tokio::time::{Instant, sleep};

use super::NODE_PATIENCE;
use crate::Error;
use crate::peers::PeerError;

const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveDirection {
    Outgoing,
    Incoming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveState {
    /// The other node does not answer, or the log cannot be copied. Both keep trying.
    Waiting,
    CatchingUp,
    /// The incoming node has the log, so the owner can hand the disk over at once.
    InSync,
    /// The owner has stopped serving the disk.
    HandingOver,
}

#[derive(Clone, Debug)]
pub struct MoveStatus {
    pub direction: MoveDirection,
    /// The other node.
    pub node: Holder,
    pub state: MoveState,
    /// Why the move is waiting.
    pub cause: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    #[error(transparent)]
    Failed(#[from] Error),
    #[error(
        "disk \"{name}\" cannot move to this node, because its owner, {}, {error}.",
        describe(owner)
    )]
    Owner { name: Name, owner: Holder, error: PeerError },
    #[error(
        "{count} nodes have an ephemeral disk \"{name}\". Only one of them may, for it to move."
    )]
    Ambiguous { name: Name, count: usize },
    #[error("the move of disk \"{name}\" is stuck: {cause}. The disk stays with its owner.")]
    Stuck { name: Name, cause: String },
    #[error("disk \"{0}\" is not moving to or from this node. Its move may have just ended.")]
    NoMove(Name),
    #[error(
        "the owner of disk \"{0}\" has begun to hand it over, so the move cannot be called off."
    )]
    TooLate(Name),
    #[error(
        "disk \"{name}\" has stopped here, and {} has not confirmed that it has the disk. This node keeps its copy, and goes on asking.",
        describe(to)
    )]
    Unconfirmed { name: Name, to: Holder },
    #[error(
        "this node may have the last copy of the ephemeral disk \"{name}\", because its owner, {}, {error}.",
        describe(owner)
    )]
    LastCopy { name: Name, owner: Holder, error: PeerError },
    #[error(
        "the other node has called off the move of the ephemeral disk \"{0}\", so a detach would delete it."
    )]
    Abandoned(Name),
    #[error(
        "the store has no disk \"{0}\", and this node has no peers to ask for an ephemeral one."
    )]
    NoPeers(Name),
}

impl From<mica_store::Error> for MoveError {
    fn from(error: mica_store::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<MoveError> for Error {
    fn from(error: MoveError) -> Self {
        match error {
            MoveError::Failed(error) => error,
            error => Self::Invalid(error.to_string()),
        }
    }
}

pub fn describe(node: &Holder) -> String {
    format!("node {} ({})", node.host, node.node)
}

/// Returns the status once the move is in sync, has ended, or has waited for too long. Catching up
/// may take any time.
pub async fn until_settled(status: impl Fn() -> Option<MoveStatus>) -> Option<MoveStatus> {
    let mut waiting_since = None;
    loop {
        let status = status()?;
        match status.state {
            MoveState::InSync | MoveState::HandingOver => return Some(status),
            MoveState::CatchingUp => waiting_since = None,
            MoveState::Waiting => {
                if waiting_since.get_or_insert_with(Instant::now).elapsed() >= NODE_PATIENCE {
                    return Some(status);
                }
            }
        }
        sleep(POLL).await;
    }
}
