//! Making an incoming disk this node's own, without closing it.

use mica_format::mirror::{HandOver, Session};
use mica_store::{Received, Subject};

use crate::Result;
use crate::backing::store::mirror::Mirror;
use crate::backing::store::ownership::Ownership;
use crate::backing::store::takeover::{
    Begun, Recovered, Refusal, Taken, TakeoverError, TakeoverMode, Taker,
};
use crate::events::MoveEvent;
use crate::local::{LocalDisk, SaveGuard};
use crate::peers::PeerError;
use crate::replicas::{Replicas, Sealed};
use crate::state::{IncomingMove, Move, State};

/// One exists only while the save lock is held. If this node cannot take the log, the disk fails, and
/// a restart tries again.
pub struct Arriving<'a> {
    local: &'a LocalDisk,
    ownership: &'a Ownership,
    mirror: &'a Mirror,
    replicas: &'a Replicas,
}

impl<'a> Arriving<'a> {
    pub fn new(
        local: &'a LocalDisk,
        ownership: &'a Ownership,
        mirror: &'a Mirror,
        replicas: &'a Replicas,
        _: &'a SaveGuard<'_>,
    ) -> Self {
        Self { local, ownership, mirror, replicas }
    }

    /// The hand-over record must count.
    pub async fn by_record(&self, Received { claim, head, hand_over }: Received) -> Result<()> {
        let HandOver { log, description, run, .. } = hand_over;
        let (sealed, named) = (self.replicas.seal(log).await.map(Some), claim.session());
        let change = move |state: &mut State| {
            (state.claim, state.head, state.description) = (Some(claim), head, description);
            (state.run, state.moving) = (state.run.max(run + 1), None);
        };
        self.save(sealed, change).await?;
        // Once the old owner's session has newer writes, no taker may use this node's copy instead.
        let old_owners = named.filter(|session| session.id != log);
        let is_discarded = old_owners.is_some() && self.replicas.discard(log).await.is_ok();
        self.serve(old_owners.filter(|_| is_discarded));
        Ok(())
    }

    pub async fn ephemeral(&self, HandOver { id, log, description, .. }: HandOver) -> Result<()> {
        let sealed = self.replicas.seal(log).await.map(Some);
        let change = move |state: &mut State| {
            (state.description, state.moving) = (description, Some(Move::Arrived(id)));
        };
        self.save(sealed, change).await.map(|()| self.serve(None))
    }

    pub async fn by_takeover(
        &self,
        moving: &IncomingMove,
        mode: TakeoverMode,
    ) -> Result<(), TakeoverError> {
        let LocalDisk { services, name, state, .. } = self.local;
        let (replicas, owner) = (self.replicas, moving.from.clone());
        let taker = Taker {
            services,
            replicas,
            name,
            mode,
            dir: &state.dir,
            owner,
            incoming: Some(moving),
        };
        if moving.epoch.is_none() {
            return self.continue_from_copy(moving, &taker).await;
        }
        taker.check_before_claim(&services.store.summary(&Subject::disk(name)).await?.head).await?;
        match taker.take(None).await? {
            Begun::Alone(taken) => Ok(self.by_taken(taken).await?),
            Begun::InGroup(_) => Err(taker.refuse(Refusal::Incoming)),
        }
    }

    /// Continues from a takeover that counts.
    pub async fn by_taken(&self, Taken { operation, claim, head, log, .. }: Taken) -> Result<()> {
        let sealed = if let Some(Recovered::InReplica(sealed)) = log { Some(sealed) } else { None };
        let change = move |state: &mut State| {
            let mut description = State::new(None, head.clone()).description;
            description.root.size_bytes = state.description.root.size_bytes;
            (state.claim, state.head, state.description) = (Some(claim), head, description);
            state.moving = None;
        };
        self.save(Ok(sealed), change).await?;
        operation.hand_over();
        self.serve(None);
        Ok(())
    }

    /// Nothing fences the owner of an ephemeral disk, so this always takes force.
    async fn continue_from_copy(
        &self,
        moving: &IncomingMove,
        taker: &Taker<'_>,
    ) -> Result<(), TakeoverError> {
        let id = moving.session.filter(|_| taker.mode != TakeoverMode::Failover);
        let id = id.ok_or_else(|| taker.refuse(Refusal::Ephemeral))?;
        let session = Session { node: self.local.services.holder.node, id };
        let sealed = self.replicas.seal_and_verify(id).await;
        let sealed = sealed.map_err(|error| taker.refuse(Refusal::Mirror { session, error }))?;
        // An owner that has offered the disk, and comes back, may have newer writes than this copy.
        // So the disk does not count as having arrived.
        self.save(Ok(Some(sealed)), |state| state.moving = None).await?;
        self.serve(None);
        Ok(())
    }

    /// Fills the disk's log, and then saves the state in which the disk is this node's.
    async fn save(
        &self,
        sealed: Result<Option<Sealed>, PeerError>,
        change: impl FnOnce(&mut State) + Send + 'static,
    ) -> Result<()> {
        let (local, log) = (self.local, self.local.log.clone());
        let inherit = move || match sealed.map_err(|error| format!("this node {error}"))? {
            Some(sealed) => log.inherit(&sealed.log).map_err(|it| it.to_string()),
            None => Ok(0),
        };
        let saved = async {
            let covered = local.services.blocking(inherit).await?;
            let update = local.state.update(move |state| {
                change(state);
                state.covered = covered;
            });
            update.await.map_err(|it| it.to_string())
        };
        saved.await.or_else(|cause| {
            local.log.fail(format!("it could not take its old owner's log ({cause})"));
            local.check_running()
        })
    }

    /// Lets requests through. `mirror` is a session that has the whole log, and awaits its connection.
    fn serve(&self, mirror: Option<Session>) {
        let Self { local, ownership, .. } = self;
        local.log.rebase(&local.head());
        local.apply_description();
        ownership.mark_confirmed();
        ownership.gate.take_over_log();
        mirror.into_iter().for_each(|session| self.mirror.inherit(session));
        let is_ephemeral = local.state.get().is_ephemeral;
        ownership.adopt_claim();
        local.lifecycle.arrive(is_ephemeral);
        local.quota.recount();
        ownership.gate.settings_changed();
        local.log.dirtied.notify_one();
        local.announce_move(MoveEvent::Arrived);
    }
}
