//! What one daemon can ask of another. Calls and answers travel as JSON.
//!
//! To add a call, give [`PeerCall`] a variant, and answer it in `server/peer_calls.rs`.

use std::collections::BTreeMap;

use mica_api::types::SnapshotDisks;
use mica_engine::{CallError, Engine, PeerError};
use mica_format::Id;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// A node answers each of these from what it has itself, and never passes one on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum PeerCall {
    /// Saves the disk. The answer is a `Committed`.
    Sync { disk: String },
    /// Commits the disk for a snapshot or a fork, with its filesystem frozen if it is mounted. The
    /// answer is a `Committed`.
    Commit { disk: String },
    /// The answer is an `Info`.
    Resize { disk: String, size: u64 },
    /// Changes settings and labels. The answer is an `Info`.
    Set { disk: String, pairs: Vec<(String, String)> },
    /// Asks about the node's disks whose names start with `prefix`. The answer is [`UnsavedBytes`].
    Unsaved { prefix: String },
    /// Waits until a disk that was handed over is mounted, if it is going to be. The answer is null.
    AwaitMount { disk: String },
    /// Asks with which options the disk is mounted. The answer is a list of strings.
    MountOptions { disk: String },
    /// Ends the part that `node` has in the disk, as far as this node can. The answer is null.
    Evict { disk: String, node: String, only_if_lost: bool },
    /// The answer is a `GroupInfo`.
    EditGroup { group: String, edit: GroupEdit },
    /// The answer is a list of `Info`.
    SnapshotDisks { request: SnapshotDisks },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupEdit {
    Create(Vec<String>),
    Add(String),
    Remove(String),
    Delete,
    /// Changes the settings that the members share.
    Set(Vec<(String, String)>),
}

/// The keys are the names of disks.
pub type UnsavedBytes = BTreeMap<String, u64>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerAnswer<T> {
    Done(T),
    Failed(Failure),
    /// The node does not hold the disk, and has done nothing.
    NotHeld,
    /// The node has done nothing. The text continues a sentence that begins with its name.
    Refused(String),
}

impl PeerCall {
    pub fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(bytes)
    }

    /// `T` is the type of the answer, as the variant states it.
    pub(crate) async fn send<T: DeserializeOwned>(
        &self,
        engine: &Engine,
        node: Id,
    ) -> Result<PeerAnswer<T>, CallError> {
        let call = serde_json::to_vec(self).expect("a call has only strings and numbers");
        PeerAnswer::decode(&engine.peers().send_call(node, call).await?).map_err(|cause| {
            CallError::Interrupted(PeerError::Malformed(format!("cannot be read ({cause})")))
        })
    }
}

impl<T: DeserializeOwned> PeerAnswer<T> {
    pub fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_of_a_newer_node_is_never_taken_for_another() {
        let decode = |text: &str| PeerCall::decode(text.as_bytes()).ok();
        assert_eq!(decode(r#"{"sync": {"disk": "d"}}"#), Some(PeerCall::Sync { disk: "d".into() }));
        assert_eq!(decode(r#"{"sync": {"disk": "d", "no_wait": true}}"#), None);
        assert_eq!(decode(r#"{"delete": {"disk": "d"}}"#), None);
    }
}
