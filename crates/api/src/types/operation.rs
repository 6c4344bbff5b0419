//! Requests that run in the background, and the events that the daemon streams.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Operation {
    pub id: String,
    /// The request's method and path.
    pub request: String,
    pub began: String,
    pub state: OperationState,
    /// Set while it runs, if it is of a kind that takes long.
    pub progress: Option<Progress>,
    /// What the request would have been answered with.
    pub result: Option<Value>,
    pub error: Option<Error>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OperationState {
    Running,
    Done,
    Failed,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub done: u64,
    /// The total is missing if it is not known, and may change.
    pub total: Option<u64>,
    /// `bytes`, `names` or `requests`.
    pub unit: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wait {
    /// How long to wait for the operation to end, up to ten minutes.
    pub wait_ms: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub event: EventKind,
    pub disk: String,
    pub time: String,
    /// Whether the event only describes the state in which the stream found the disk.
    pub initial: bool,
    /// The restore point that a commit to the store made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub point: Option<String>,
    /// The snapshot of the disk that the event is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Attached,
    Committed,
    Behind,
    CaughtUp,
    Fenced,
    Failed,
    Detached,
    MirrorInSync,
    MirrorLost,
    MoveInSync,
    MoveCalledOff,
    HandedOver,
    Arrived,
    SnapshotSaved,
    SnapshotFailed,
    Copied,
    CopyFailed,
}
