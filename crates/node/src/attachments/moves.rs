//! What a move changes about an attach and a detach.

use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::{Attach, Committed};
use mica_engine::{
    Disk, Engine, MoveDirection, MoveError, MoveEvent, MoveStatus, Moves, Refusal, TakeoverError,
    TakeoverMode,
};
use mica_format::Id;
use mica_format::group::Membership;
use mica_format::record::{Holder, RecordId};

use crate::failure::{Failure, Result};
use crate::filesystems::Filesystems;
use crate::peers::calls::{PeerAnswer, PeerCall};
use crate::storage::Storage;

/// Returns the node that owns a disk which is moving to this one.
pub fn owner_of(disk: &Disk) -> Option<Holder> {
    let status = disk.moves()?.status()?;
    (status.direction == MoveDirection::Incoming).then_some(status.node)
}

/// Answers an attach of a disk that is incoming already. It returns false if the disk has to be
/// detached first, and then attached afresh.
pub async fn attach_again(
    engine: &Engine,
    disk: &Disk,
    request: &Attach,
    takeover: Option<TakeoverMode>,
) -> Result<bool> {
    let Some((moves, Holder { node, host })) = disk.moves().zip(owner_of(disk)) else {
        return Ok(!disk.is_incoming());
    };
    let take_over = async |mode| match disk.membership() {
        Some(Membership { group, .. }) => {
            engine.groups().take_over(&group, disk.name(), Default::default(), mode).await.map(drop)
        }
        None => moves.take_over(mode).await,
    };
    match takeover {
        Some(mode) => match take_over(mode).await {
            Err(TakeoverError::Refused { cause: Refusal::Incoming, .. }) => return Ok(false),
            taken => taken?,
        },
        None if request.incoming => moves.until_in_sync().await?,
        None => {
            return Err(Failure::worded(ErrorKind::Held, |to| {
                let (name, failover) = (disk.name(), to.switch("failover"));
                format!(
                    "disk \"{name}\" is moving here from node {host} ({node}), which still owns it. Detach it there, or use {failover} if that node is gone."
                )
            }));
        }
    }
    Ok(true)
}

/// How a detach will end. It is decided first, so that a move which ends meanwhile cannot turn a
/// hand-over into the deletion of an ephemeral disk.
pub enum DetachPlan<'a> {
    /// The disk is released, or deleted. The node is one whose move had to be called off.
    Plain(Option<Holder>),
    HandOver(Moves<'a>, Holder),
    /// The node is the owner, unless the move has ended already.
    CallOff(Moves<'a>, Option<Holder>),
}

impl<'a> DetachPlan<'a> {
    /// For a hand-over, this waits until the incoming node has the log.
    pub async fn make(disk: &'a Disk, discard: bool) -> Result<Self> {
        let Some(moves) = disk.moves() else { return Ok(Self::Plain(None)) };
        Ok(match moves.status() {
            status if disk.is_incoming() => Self::CallOff(moves, status.map(|it| it.node)),
            Some(MoveStatus { node, .. }) if !discard => match moves.until_ready().await? {
                true => Self::HandOver(moves, node),
                false => Self::Plain(Some(node)),
            },
            None if !discard && moves.is_abandoned() => {
                return Err(MoveError::Abandoned(disk.name().clone()).into());
            }
            _ => Self::Plain(None),
        })
    }

    /// The disk's endpoint must be closed.
    pub async fn carry_out(self, disk: &Disk, discard: bool) -> Result<Committed> {
        let describe = |record: RecordId| Committed {
            warning: disk.damage(),
            on_device: disk.is_on_device(),
            ..Committed::new(disk.name(), record)
        };
        let (record, given_up) = match self {
            Self::CallOff(moves, owner) => {
                moves.call_off(discard).await?;
                let stays_on = owner.map(|it| it.node.to_string());
                return Ok(Committed { stays_on, ..describe(disk.head().id) });
            }
            Self::Plain(given_up) => (disk.detach(discard).await?, given_up),
            Self::HandOver(moves, to) => {
                moves.begin_hand_over().await?;
                match disk.detach(false).await {
                    Err(_) if disk.is_ephemeral() && moves.status().is_some() => {
                        return Err(MoveError::Unconfirmed { name: disk.name().clone(), to }.into());
                    }
                    Err(error) if disk.check_running().is_err() && !disk.is_ephemeral() => {
                        return Err(unfinished(error.into(), &to));
                    }
                    detached => (detached?, Some(to)),
                }
            }
        };
        let (mut done, name) = (describe(record), disk.name());
        match (disk.moves().and_then(Moves::handed_over), given_up) {
            (Some(handed), _) => {
                let Holder { node, host } = handed.to;
                done.handed_to = Some(node.to_string());
                if !handed.is_confirmed {
                    done.warning = Some(format!(
                        "node {host} ({node}) has not confirmed that it serves disk \"{name}\". If it does not, fail the disk over. This node keeps a copy of the log until then."
                    ));
                }
            }
            (None, Some(Holder { node, host })) => {
                done.warning = Some(format!(
                    "disk \"{name}\" was not handed over, because node {host} ({node}) has gone away. It is saved and released instead."
                ));
            }
            (None, None) => done.deleted = disk.is_ephemeral(),
        }
        Ok(done)
    }
}

fn unfinished(failure: Failure, Holder { node, host }: &Holder) -> Failure {
    Failure::worded(failure.kind, |to| {
        let cause = failure.message(to);
        format!(
            "the disk has stopped here, and its hand-over to node {host} ({node}) is not finished: {cause}"
        )
    })
}

/// Has the kernel forget what it has read of each disk that arrives, since the old owner may have
/// overwritten that. It never returns.
pub async fn drop_caches_on_arrival(storage: Arc<Storage>, filesystems: Arc<Filesystems>) {
    loop {
        let mut moves = storage.engine().await.listen_to_moves();
        while let Ok((name, event)) = moves.recv().await {
            if !matches!(event, MoveEvent::Arrived) {
                continue;
            }
            let _no_detach = storage.lock_disk(&name).await;
            if let Err(failure) = filesystems.drop_device_cache(&name).await {
                tracing::warn!("the page cache of disk \"{name}\" may be stale: {failure}");
            }
        }
    }
}

/// If the new owner is to mount the disk, this waits for that. Whoever then starts a program there
/// finds its files.
pub async fn await_mount(engine: &Engine, done: &mut Committed) {
    let Some(node) =
        done.handed_to.as_deref().and_then(Id::parse).filter(|_| done.warning.is_none())
    else {
        return;
    };
    let answer = PeerCall::AwaitMount { disk: done.name.clone() }.send::<()>(engine, node).await;
    if let Ok(PeerAnswer::Failed(failure)) = answer {
        done.warning = Some(format!("node {node} has the disk, but has not mounted it: {failure}"));
    }
}
