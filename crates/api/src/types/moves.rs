//! Moving a disk between two live nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MoveStatus {
    pub direction: MoveDirection,
    /// The id of the other node.
    pub node: String,
    pub host: String,
    pub state: MoveState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MoveDirection {
    /// This node is the owner.
    Outgoing,
    Incoming,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MoveState {
    /// The other node does not answer, or the log cannot be copied.
    Waiting,
    /// The incoming node is receiving the log.
    CatchingUp,
    /// A detach on the owner would hand the disk over at once.
    InSync,
    /// The owner has stopped serving the disk.
    HandingOver,
}

impl MoveState {
    pub const ALL: [Self; 4] = [Self::Waiting, Self::CatchingUp, Self::InSync, Self::HandingOver];

    pub fn name(self) -> &'static str {
        ["waiting", "catching-up", "in-sync", "handing-over"][self as usize]
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CancelMove {
    /// Calls off a hand-over that has begun, because the other node is gone.
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MoveCancelled {
    pub name: String,
    /// The id of the node that keeps the disk.
    pub stays_on: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Evict {
    /// The id of the node that is to have the disk no longer.
    pub node: String,
    /// If that node owns the disk and does not answer, the disk may go back to its last commit.
    #[serde(default)]
    pub accept_loss: bool,
    /// A node that answers keeps the disk.
    #[serde(default)]
    pub only_if_lost: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Evicted {
    pub name: String,
    /// The id of the node that holds the disk now.
    pub owner: Option<String>,
}
