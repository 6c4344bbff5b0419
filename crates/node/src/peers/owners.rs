//! Finding the peer that holds a disk, and asking it to act on that disk or to describe it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::time::Duration;

use futures::{StreamExt, stream};
use mica_api::ErrorKind;
use mica_api::types::{Info, NodeState};
use mica_engine::{Block, CallError, Disk, Engine, PeerError};
use mica_format::record::Holder;
use mica_format::{Id, Name};
use mica_store::Subject;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::calls::{PeerAnswer, PeerCall, UnsavedBytes};
use crate::failure::{Failure, Result};

/// A disk may change hands between the look at the store and the call, and is then looked up again.
const MAX_OWNERS_ASKED: usize = 3;
/// A listing waits this long for all owners together.
const LISTING_PATIENCE: Duration = Duration::from_secs(2);
const OWNERS_AT_ONCE: usize = 256;

/// Whether this node acts on the disk itself, whatever the store says about its name.
///
/// A fenced disk counts. A sync must not report success for writes that are stranded in it.
pub fn is_held_here(engine: &Engine, name: &Name) -> bool {
    match engine.disk(name) {
        Ok(Some(disk)) if !disk.is_read_only() && !disk.is_incoming() => true,
        Ok(_) => engine.is_on_device(name),
        Err(_) => true,
    }
}

/// Returns the other node that holds the disk, if there is one.
pub async fn holding_peer(engine: &Engine, name: &Name) -> Result<Option<Holder>> {
    if is_held_here(engine, name) {
        return Ok(None);
    }
    let held = match engine.store().summary(&Subject::disk(name)).await {
        Err(mica_store::Error::NotFound(_)) => None,
        summary => summary?.held,
    };
    Ok(held.map(|(holder, _)| holder).filter(|holder| holder.node != engine.holder().node))
}

/// Whether this is the store's disk of its name, and this node is to answer calls about it.
pub fn answers_for(engine: &Engine, disk: &Disk) -> bool {
    is_held_here(engine, disk.name()) && !disk.is_ephemeral() && !disk.is_on_device()
}

pub enum Asked<T> {
    /// The peer that holds the disk has carried out the call.
    Done(T),
    /// This node has to do what it can by itself.
    Left(Unanswered),
}

/// Why a peer that holds the disk has not carried out a call. It is empty if no peer holds it.
#[derive(Default)]
pub struct Unanswered(Option<String>);

impl Unanswered {
    fn by(owner: &Holder, cause: impl Display) -> Self {
        Self(Some(format!("Node {} ({}) {cause}.", owner.host, owner.node)))
    }

    pub fn has_cause(&self) -> bool {
        self.0.is_some()
    }

    /// Adds the cause to a failure which says that another node holds the disk.
    pub fn explain(&self, failure: Failure) -> Failure {
        match failure.kind {
            ErrorKind::Held if self.has_cause() => failure.followed_by(self),
            _ => failure,
        }
    }
}

impl Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_deref().unwrap_or_default())
    }
}

/// Sends a call about the disk `name` to the peer that holds it. An error is that peer's own, or
/// the store's. A node without peers asks the store nothing.
pub async fn ask<T: DeserializeOwned>(
    engine: &Engine,
    name: &Name,
    call: &PeerCall,
) -> Result<Asked<T>> {
    if engine.peers().own().is_none() {
        let cause = "This node has no peer address, so it cannot ask the disk's owner.";
        return Ok(Asked::Left(Unanswered(Some(cause.into()))));
    }
    let mut unanswered = Unanswered::default();
    for _ in 0..MAX_OWNERS_ASKED {
        let Some(owner) = holding_peer(engine, name).await? else {
            return Ok(Asked::Left(Unanswered::default()));
        };
        let give_up = |cause: &dyn Display| Ok(Asked::Left(Unanswered::by(&owner, cause)));
        match call.send(engine, owner.node).await {
            Ok(PeerAnswer::Done(answer)) => return Ok(Asked::Done(answer)),
            Ok(PeerAnswer::Failed(failure)) => return Err(with_origin(failure, &owner)),
            Ok(PeerAnswer::NotHeld) => {
                unanswered = Unanswered::by(&owner, "does not have the disk attached at present")
            }
            Ok(PeerAnswer::Refused(cause)) => return give_up(&cause),
            Err(CallError::NotSent(PeerError::NotRegistered)) => {
                return give_up(&"has no peer address, so it cannot be asked");
            }
            Err(error) => return give_up(&error),
        }
    }
    Ok(Asked::Left(unanswered))
}

/// As [`ask`], for a call about several disks that have to be on one node.
pub async fn ask_about_any<T: DeserializeOwned>(
    engine: &Engine,
    names: &[Name],
    call: &PeerCall,
) -> Result<Asked<T>> {
    if !names.iter().any(|name| is_held_here(engine, name)) {
        for name in names {
            match ask(engine, name, call).await? {
                Asked::Left(unanswered) if !unanswered.has_cause() => {}
                asked => return Ok(asked),
            }
        }
    }
    Ok(Asked::Left(Unanswered::default()))
}

/// A message may speak of "this node", and its remedy may work only there. One about the request
/// itself is the same on every node.
fn with_origin(failure: Failure, Holder { host, node }: &Holder) -> Failure {
    match failure.kind {
        ErrorKind::Usage => failure,
        _ => failure.followed_by(format!("This is the answer of node {host} ({node}).")),
    }
}

/// Fills in whether each disk's owner answers, and what it has unsaved. All names start with `prefix`.
pub async fn describe(engine: &Engine, prefix: &str, disks: &mut [Info]) {
    if engine.peers().own().is_none() {
        return;
    }
    let unknown = disks.iter().filter(|disk| disk.owner_state == Some(NodeState::Unknown));
    let owners: BTreeSet<String> = unknown.filter_map(|disk| disk.owner.clone()).collect();
    let deadline = Instant::now() + LISTING_PATIENCE;
    let ask =
        |owner: String| async move { (unsaved(engine, &owner, prefix, deadline).await, owner) };
    let answers: Vec<_> =
        stream::iter(owners).map(ask).buffer_unordered(OWNERS_AT_ONCE).collect().await;
    for ((state, unsaved), owner) in answers {
        for disk in disks.iter_mut().filter(|disk| disk.owner.as_ref() == Some(&owner)) {
            (disk.owner_state, disk.unsaved_bytes) =
                (Some(state), unsaved.get(&disk.name).copied());
        }
    }
}

async fn unsaved(
    engine: &Engine,
    owner: &str,
    prefix: &str,
    deadline: Instant,
) -> (NodeState, UnsavedBytes) {
    let call = PeerCall::Unsaved { prefix: prefix.into() };
    let state = match Id::parse(owner).filter(|_| Instant::now() < deadline) {
        None => NodeState::Unknown,
        Some(node) => match timeout_at(deadline, call.send(engine, node)).await {
            Ok(Ok(PeerAnswer::Done(unsaved))) => return (NodeState::Up, unsaved),
            Ok(Ok(_) | Err(CallError::NotSent(PeerError::Refused(_)))) => NodeState::Up,
            Ok(Err(CallError::NotSent(PeerError::NotRegistered))) => NodeState::Unknown,
            Ok(Err(_)) | Err(_) => NodeState::Down,
        },
    };
    (state, UnsavedBytes::new())
}
