//! Taking a disk from a node that a scheduler has given up on, before any other node asks for it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mica_api::ErrorKind;
use mica_api::types::{Evict, Evicted};
use mica_engine::{
    AttachOptions, Block, CallError, Disk, Engine, MoveDirection, PeerError, TakeoverMode,
};
use mica_format::{Id, Name, group};
use mica_store::{Subject, Summary, When};
use tokio::time::{Instant, sleep};

use super::Attachments;
use crate::endpoints::Attachment;
use crate::failure::{Failure, Result};
use crate::peers::calls::{PeerAnswer, PeerCall};

/// A node counts as lost once it has not answered for this long. A daemon restarts in less.
const PATIENCE: Duration = Duration::from_secs(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(250);

/// How a node has responded when it was asked to do its part.
enum Response {
    Done,
    Failed(Failure),
    LacksDisk,
    Lost,
    /// One of the two nodes has no peer address, so nothing shows whether it is lost.
    NoPeer,
}

/// If this succeeds without `only_if_lost`, the node neither owns the disk nor has it moving in.
pub async fn evict(attachments: &Attachments, name: &Name, request: &Evict) -> Result<Evicted> {
    let node = Id::parse(request.node.trim()).ok_or_else(|| {
        let message = format!("{:?} is not the id of a node. Give all its digits.", request.node);
        Failure::new(ErrorKind::Usage, message)
    })?;
    let eviction = Eviction { attachments, name, node, only_if_lost: request.only_if_lost };
    match owner_of(&eviction.summary().await?) {
        Some(owner) if owner == node => eviction.evict_owner(request.accept_loss).await?,
        Some(owner) => eviction.end_move_from(owner).await?,
        None => {}
    }
    let owner = owner_of(&eviction.summary().await?).map(|it| it.to_string());
    Ok(Evicted { name: name.to_string(), owner })
}

/// Releases the disks that the previous daemon had taken over for an eviction.
pub async fn finish_interrupted(attachments: Arc<Attachments>) {
    let disks = attachments.storage.engine().await.disks();
    let finish = async |disk: &Arc<Disk>| loop {
        let engine = attachments.storage.lock_disk(disk.name()).await;
        if disk.is_detached() || disk.check_running().is_err() || !Attachment::is_evicted(disk) {
            return;
        }
        let Err(failure) = attachments.detach_locked(&engine, disk.name(), false).await else {
            return;
        };
        drop(engine);
        tracing::warn!("disk \"{}\" is not released yet: {failure}", disk.name());
        sleep(PATIENCE).await;
    };
    let finishing: Vec<_> =
        disks.iter().filter(|it| Attachment::is_evicted(it)).map(finish).collect();
    join_all(finishing).await;
}

fn is_stored_writer(disk: &Disk) -> bool {
    !disk.is_read_only() && !disk.is_ephemeral() && !disk.is_on_device()
}

fn owner_of(summary: &Summary) -> Option<Id> {
    summary.held.as_ref().map(|(holder, _)| holder.node)
}

pub struct Eviction<'a> {
    pub attachments: &'a Attachments,
    pub name: &'a Name,
    /// The node that is to have the disk no longer.
    pub node: Id,
    pub only_if_lost: bool,
}

impl Eviction<'_> {
    /// Does this node's part, and returns whether it has the disk attached for writing.
    pub async fn carry_out_here(&self) -> Result<bool> {
        let Self { attachments, name, node, only_if_lost } = *self;
        let engine = attachments.storage.lock_disk(name).await;
        let Some(disk) = engine.disk(name)?.filter(|it| is_stored_writer(it)) else {
            return Ok(false);
        };
        let moving = disk.moves().and_then(|moves| Some((moves.status()?, moves)));
        match moving {
            Some((status, moves)) if status.node.node == node => match status.direction {
                MoveDirection::Outgoing if only_if_lost => {}
                MoveDirection::Outgoing => moves.call_off(false).await?,
                MoveDirection::Incoming => moves.take_over(TakeoverMode::Failover).await?,
            },
            _ if Attachment::is_evicted(&disk) || node == engine.holder().node && !only_if_lost => {
                Box::pin(attachments.detach_locked(&engine, name, false)).await?;
            }
            _ => {}
        }
        Ok(true)
    }

    async fn evict_owner(&self, accept_loss: bool) -> Result<()> {
        let is_here = self.node == self.attachments.storage.engine().await.holder().node;
        let mode = match self.ask(self.node).await {
            Response::Done => return Ok(()),
            Response::Failed(failure) if is_here || self.only_if_lost => return Err(failure),
            Response::LacksDisk | Response::NoPeer if self.only_if_lost => return Ok(()),
            Response::Lost | Response::NoPeer if accept_loss => TakeoverMode::AcceptLoss,
            _ => TakeoverMode::Failover,
        };
        self.offer_to_incoming_node().await?;
        self.take_over_and_release(mode).await
    }

    async fn end_move_from(&self, owner: Id) -> Result<()> {
        match self.ask(owner).await {
            Response::Failed(failure) => Err(failure),
            Response::Lost => Err(Failure::new(
                ErrorKind::Unavailable,
                format!(
                    "node {owner} owns disk \"{}\" and does not answer, so no move of it can be called off. Try again, or evict that node too.",
                    self.name
                ),
            )),
            Response::Done | Response::LacksDisk | Response::NoPeer => Ok(()),
        }
    }

    async fn summary(&self) -> Result<Summary> {
        self.summary_in(&*self.attachments.storage.engine().await).await
    }

    async fn summary_in(&self, engine: &Engine) -> Result<Summary> {
        let name = self.name;
        engine.check_has_history(name)?;
        let summary = engine.store().summary(&Subject::disk(name)).await?;
        if group::is_member(&summary.head.contents) {
            let message = format!(
                "disk \"{name}\" is in a group, whose members stay on one node. Fail the group over instead."
            );
            return Err(Failure::new(ErrorKind::Refused, message));
        }
        Ok(summary)
    }

    async fn ask(&self, asked: Id) -> Response {
        let Self { attachments, name, node, only_if_lost } = *self;
        if asked == attachments.storage.engine().await.holder().node {
            return match self.carry_out_here().await {
                Ok(true) => Response::Done,
                Ok(false) => Response::LacksDisk,
                Err(failure) => Response::Failed(failure),
            };
        }
        let call = PeerCall::Evict { disk: name.to_string(), node: node.to_string(), only_if_lost };
        let deadline = Instant::now() + PATIENCE;
        loop {
            let is_last_try = Instant::now() >= deadline;
            match call.send(&*attachments.storage.engine().await, asked).await {
                Ok(PeerAnswer::Done(())) => return Response::Done,
                Ok(PeerAnswer::Failed(failure)) => return Response::Failed(failure),
                Ok(PeerAnswer::NotHeld) => return Response::LacksDisk,
                Err(CallError::NotSent(PeerError::NoPeers | PeerError::NotRegistered)) => {
                    return Response::NoPeer;
                }
                _ if !is_last_try => sleep(ASK_AGAIN_AFTER).await,
                Ok(PeerAnswer::Refused(cause))
                | Err(CallError::NotSent(PeerError::Refused(cause))) => {
                    let message = format!("node {asked} {cause}.");
                    return Response::Failed(Failure::new(ErrorKind::Unavailable, message));
                }
                Err(_) => return Response::Lost,
            }
        }
    }

    /// If the disk was moving away from its owner, a failover on the incoming node lets the guest
    /// there go on. Only those two nodes know of the move, so all are asked.
    async fn offer_to_incoming_node(&self) -> Result<()> {
        let nodes = self.attachments.storage.engine().await.peers().list().await?;
        let others = nodes.iter().map(|it| it.node).filter(|it| *it != self.node);
        // If that failover is refused, the one that follows decides.
        join_all(others.map(|other| self.ask(other))).await;
        Ok(())
    }

    async fn take_over_and_release(&self, mode: TakeoverMode) -> Result<()> {
        let Self { attachments, name, node, .. } = *self;
        let engine = attachments.storage.lock_disk(name).await;
        let summary = self.summary_in(&engine).await?;
        if owner_of(&summary) != Some(node) {
            return Ok(());
        }
        let detach = || Box::pin(attachments.detach_locked(&engine, name, false));
        // The disk was moving here, but this node lacks some writes, and cannot go on with it.
        if engine.disk(name)?.is_some_and(|disk| disk.is_incoming()) {
            detach().await?;
        }
        let options = AttachOptions {
            expect: Some(When::Point(summary.head.id.point())),
            attachment: Attachment::EVICTED.into(),
            ..AttachOptions::default()
        };
        Box::pin(engine.take_over(name, options, mode)).await?;
        detach().await.map(drop)
    }
}
