//! Taking a disk from a node that a scheduler has given up on, before any other node asks for it.

use futures::future::join_all;
use mica_api::ErrorKind;
use mica_api::types::{Evict, Evicted};
use mica_engine::{AttachOptions, Block, Disk, Engine, MoveDirection, TakeoverMode};
use mica_format::{Id, Name, group};
use mica_store::{Subject, Summary, When};

use super::Attachments;
use crate::failure::{Failure, Result};
use crate::peers::calls::{PeerAnswer, PeerCall};

/// Afterwards the node neither owns the disk nor has it moving in.
pub async fn evict(attachments: &Attachments, name: &Name, request: &Evict) -> Result<Evicted> {
    let node = Id::parse(request.node.trim()).ok_or_else(|| {
        let message = format!("{:?} is not the id of a node. Give all its digits.", request.node);
        Failure::new(ErrorKind::Usage, message)
    })?;
    let eviction = Eviction { attachments, name, node };
    if let Some(owner) = owner_of(&eviction.summary().await?) {
        let mode = match eviction.ask(owner).await {
            Ok(true) => None,
            asked if owner != node => asked.map(|_| None)?,
            Ok(false) if request.accept_loss => Some(TakeoverMode::AcceptLoss),
            Ok(false) => Some(TakeoverMode::Failover),
            Err(failure) if owner == attachments.storage.engine().await.holder().node => {
                return Err(failure);
            }
            // The owner answers, and cannot detach the disk because that is still in use there.
            Err(_) => Some(TakeoverMode::Failover),
        };
        if let Some(mode) = mode {
            eviction.offer_to_incoming_node().await?;
            eviction.take_over_and_release(mode).await?;
        }
    }
    let owner = owner_of(&eviction.summary().await?).map(|it| it.to_string());
    Ok(Evicted { name: name.to_string(), owner })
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
}

impl Eviction<'_> {
    /// Does this node's part, and returns whether it has the disk attached for writing.
    pub async fn carry_out_here(&self) -> Result<bool> {
        let Self { attachments, name, node } = *self;
        let engine = attachments.storage.lock_disk(name).await;
        let Some(disk) = engine.disk(name)?.filter(|it| is_stored_writer(it)) else {
            return Ok(false);
        };
        let moving = disk.moves().and_then(|moves| Some((moves.status()?, moves)));
        // An earlier eviction has taken the disk over, and could not release it.
        let is_left =
            disk.attachment().is_empty() && attachments.endpoints.describe(name).is_none();
        match moving {
            Some((status, moves)) if status.node.node == node => match status.direction {
                MoveDirection::Outgoing => moves.call_off(false).await?,
                MoveDirection::Incoming => moves.take_over(TakeoverMode::Failover).await?,
            },
            _ if node == engine.holder().node || is_left => {
                Box::pin(attachments.detach_locked(&engine, name, false)).await?;
            }
            _ => {}
        }
        Ok(true)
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

    /// Has `asked` do its part. It returns false if that node does not answer, or lacks the disk.
    async fn ask(&self, asked: Id) -> Result<bool> {
        let engine = self.attachments.storage.engine().await;
        if asked == engine.holder().node {
            drop(engine);
            return self.carry_out_here().await;
        }
        let call = PeerCall::Evict { disk: self.name.to_string(), node: self.node.to_string() };
        match call.send(&engine, asked).await {
            Ok(PeerAnswer::Done(())) => Ok(true),
            Ok(PeerAnswer::Failed(failure)) => Err(failure),
            _ => Ok(false),
        }
    }

    /// If the disk was moving away from the lost owner, a failover on the incoming node lets the
    /// guest there go on. Only those two nodes know of the move, so all are asked.
    async fn offer_to_incoming_node(&self) -> Result<()> {
        let nodes = self.attachments.storage.engine().await.peers().list().await?;
        let others = nodes.iter().map(|it| it.node).filter(|it| *it != self.node);
        // If that failover is refused, the one that follows decides.
        join_all(others.map(|other| self.ask(other))).await;
        Ok(())
    }

    async fn take_over_and_release(&self, mode: TakeoverMode) -> Result<()> {
        let Self { attachments, name, node } = *self;
        let engine = attachments.storage.lock_disk(name).await;
        let summary = self.summary_in(&engine).await?;
        if owner_of(&summary) != Some(node) {
            return Ok(());
        }
        let expect = Some(When::Point(summary.head.id.point()));
        let options = AttachOptions { expect, ..AttachOptions::default() };
        Box::pin(engine.take_over(name, options, mode)).await?;
        Box::pin(attachments.detach_locked(&engine, name, false)).await.map(drop)
    }
}
