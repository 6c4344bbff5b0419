//! Taking a disk from its owner, together with the flushed writes that its mirror holds.

mod folder;
mod group;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use folder::{Fault, Folder, RecoveredLog};
pub use group::{GroupTaker, Presence};
use mica_format::group::Membership;
use mica_format::mirror::Session;
use mica_format::peer::Request;
use mica_format::record::Holder;
use mica_format::{Id, Name};
use mica_store::{Claim, Claimed, Head, Purpose, Subject, Takeover};
use tokio::time::timeout;

use super::StoreCatalog;
use super::gate::Protection;
use crate::Error;
use crate::backing::types::{AttachOptions, PendingAttach};
use crate::journal::Operation;
use crate::peers::{PATIENCE, PeerError};
use crate::replicas::{Replicas, Sealed};
use crate::services::Services;
use crate::state::{IncomingMove, State};

/// How long a takeover waits for an old owner that only a message can stop at once.
const TELL_PATIENCE: Duration = Duration::from_secs(1);

/// Which flushed writes a takeover may lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TakeoverMode {
    /// It loses none.
    Failover,
    /// It may lose those of a disk that is not mirrored.
    Force,
    /// It may also lose those of a mirror whose log cannot be had.
    AcceptLoss,
}

#[derive(Debug, thiserror::Error)]
pub enum TakeoverError {
    #[error(transparent)]
    Failed(#[from] Error),
    #[error("disk \"{name}\" stays with node {} ({}), since taking it over could lose flushed writes: {cause}.", holder.host, holder.node)]
    Refused { name: Name, holder: Box<Holder>, cause: Refusal },
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is not mirrored, and its mode does not wait for the store")]
    Unprotected,
    #[error("its mirror, node {}, {error}", session.node)]
    Mirror { session: Session, error: PeerError },
    #[error("it is ephemeral, so nothing shows whether its owner has gone on without this node")]
    Ephemeral,
    /// The takeover may work once the disk is detached here.
    #[error("it is moving to this node, which lacks some writes that its guest has seen")]
    Incoming,
    #[error(
        "disk \"{0}\" of its group runs on this node, with unsaved writes that the others would lack"
    )]
    MemberIsAhead(Name),
}

impl From<mica_store::Error> for TakeoverError {
    fn from(error: mica_store::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<TakeoverError> for Error {
    fn from(error: TakeoverError) -> Self {
        match error {
            TakeoverError::Failed(error) => error,
            TakeoverError::Refused { name, holder, .. } => {
                let (subject, holder) = (Subject::disk(&name), *holder);
                mica_store::Error::Held { subject, holder, since_ms: 0 }.into()
            }
        }
    }
}

pub struct Taker<'a> {
    pub services: &'a Arc<Services>,
    pub replicas: &'a Replicas,
    pub name: &'a Name,
    pub mode: TakeoverMode,
    /// The disk's folder on this node.
    pub dir: &'a Path,
    /// The node that held the disk before the claim.
    pub owner: Holder,
    /// This is set if the disk is open here already, and keeps its folder and its guest.
    pub incoming: Option<&'a IncomingMove>,
}

/// A takeover that counts.
pub struct Taken {
    pub operation: Operation,
    pub claim: Claim,
    pub head: Head,
    pub log: Option<Recovered>,
    pub old_owner: Id,
}

/// Where the mirror's log is now.
pub enum Recovered {
    InFolder(RecoveredLog),
    /// This node is the mirror, and the disk that is open here has yet to take the log.
    InReplica(Sealed),
}

impl Taken {
    /// Returns what a disk starts from that is not open on this node yet.
    pub fn into_attach(self) -> PendingAttach {
        let Self { operation, claim, head, log, old_owner } = self;
        let mut state = State::new(Some(claim), head);
        if let Some(Recovered::InFolder(RecoveredLog { epoch, covered, size_bytes })) = log {
            (state.log_epoch, state.covered) = (epoch, covered);
            state.description.root.size_bytes = size_bytes.max(state.description.root.size_bytes);
        }
        PendingAttach { operation: Some(operation), last_owner: Some(old_owner), ..state.into() }
    }
}

pub enum Begun<T> {
    Alone(T),
    /// Nothing has been done, because the disk can be taken over only with the rest of this group.
    InGroup(Name),
}

/// Claims the disk whoever holds it. If its commit names a mirror, the log goes into `dir`.
pub async fn begin_takeover(
    catalog: &StoreCatalog,
    replicas: &Replicas,
    name: &Name,
    options: &AttachOptions,
    mode: TakeoverMode,
    dir: &Path,
) -> Result<Begun<PendingAttach>, TakeoverError> {
    let (services, subject) = (&catalog.0, Subject::disk(name));
    let (expected, owner) = (catalog.expected(&subject, options).await?, services.holder.clone());
    let mut taker = Taker { services, replicas, name, mode, dir, owner, incoming: None };
    // A plain forced attach needs to know nothing before its claim.
    if mode == TakeoverMode::Failover || services.peers.own().is_some() {
        let summary = services.store.summary(&subject).await?;
        if let Some(Membership { group, .. }) = Membership::of(&summary.head.contents) {
            return Ok(Begun::InGroup(group));
        }
        let is_abandoned_here =
            |it: &Holder| it.node == services.holder.node && !summary.head.id.kind.keeps_hold();
        taker.owner = match summary.held.clone() {
            None => return Ok(Begun::Alone(catalog.begin_attach(name, options).await?)),
            Some((owner, _)) if !is_abandoned_here(&owner) => owner,
            // This node's abandoned claim may hide that of another node.
            Some(_) => match catalog.begin_attach(name, options).await {
                Err(Error::Store(mica_store::Error::Held { holder, .. })) => holder,
                attached => return Ok(Begun::Alone(attached?)),
            },
        };
        taker.check_before_claim(&summary.head).await?;
    }
    Ok(match taker.take(expected.as_ref()).await? {
        Begun::Alone(taken) => Begun::Alone(taken.into_attach()),
        Begun::InGroup(group) => Begun::InGroup(group),
    })
}

impl Taker<'_> {
    pub fn refuse(&self, cause: Refusal) -> TakeoverError {
        let holder = Box::new(self.owner.clone());
        TakeoverError::Refused { name: self.name.clone(), holder, cause }
    }

    fn is_here(&self, session: Session) -> bool {
        session.node == self.services.holder.node
    }

    /// Refuses what would be refused after the claim, so that the owner notices nothing.
    pub async fn check_before_claim(&self, head: &Head) -> Result<(), TakeoverError> {
        let (store, subject) = (&self.services.store, Subject::disk(self.name));
        let session = match store.head_and_session_at(&subject, head.id).await {
            Err(error) if error.is_collected() => return Ok(()),
            found => found?.1,
        };
        let protection = match Protection::of(&head.contents, session) {
            Protection::Mirror(named) if self.mode != TakeoverMode::AcceptLoss => {
                let session = self.handed_over_log(head, named).await.unwrap_or(named);
                let refuse = |error| self.refuse(Refusal::Mirror { session, error });
                self.inspect(session).await.map(|()| Protection::Mirror(session)).map_err(refuse)?
            }
            protection => protection,
        };
        self.check_protection(head, protection)
    }

    fn check_protection(&self, head: &Head, protection: Protection) -> Result<(), TakeoverError> {
        let has_every_flush = match protection {
            Protection::None if self.mode == TakeoverMode::Failover => {
                return Err(self.refuse(Refusal::Unprotected));
            }
            Protection::None => false,
            Protection::Store => true,
            Protection::Mirror(session) => self.is_here(session),
        };
        match self.incoming {
            Some(moving) if !has_every_flush || moving.is_over_at(head.id) => {
                Err(self.refuse(Refusal::Incoming))
            }
            _ => Ok(()),
        }
    }

    /// If the commit hands the disk to this node, which has never served it, the log that this node
    /// was given is as good as the one that the commit names.
    async fn handed_over_log(&self, head: &Head, named: Session) -> Option<Session> {
        if self.is_here(named) || !self.replicas.disks().contains(self.name) {
            return None;
        }
        let hand_over = self.services.store.hand_over_at(&Subject::disk(self.name), head.id).await;
        let id = hand_over.ok()??.log;
        let is_usable = self.replicas.is_announced(id) && self.replicas.find(id).await.is_ok();
        is_usable.then_some(Session { node: self.services.holder.node, id })
    }

    async fn inspect(&self, session: Session) -> Result<(), PeerError> {
        let peers = &self.services.peers;
        if self.is_here(session) {
            return self.replicas.find(session.id).await.map(drop);
        }
        let node = peers.with_id(session.node).await?;
        peers.open(&node, Request::Inspect(session.id), 2 * PATIENCE).await.map(drop)
    }

    /// Claims the disk, gets its mirror's log, and commits the takeover.
    pub async fn take(&self, expected: Option<&Head>) -> Result<Begun<Taken>, TakeoverError> {
        let (services, subject) = (self.services, Subject::disk(self.name));
        let operation = services.journal.begin_on(&subject).await;
        let store = &operation.store;
        let mut takeover =
            store.begin_claim(&subject, &services.holder, Purpose::Force, expected).await?;
        if let Some(membership) = takeover.head.as_ref().and_then(|it| Membership::of(&it.contents))
        {
            takeover.claim.withdraw(store).await?;
            return Ok(Begun::InGroup(membership.group));
        }
        let recover = async {
            // A copy takes time. If this node dies meanwhile, its claim must not stop a healthy owner.
            let unused = operation.while_unused(takeover.session.map(|_| &takeover.claim)).await;
            let recovered = self.recover(&mut takeover).await?;
            if let Err(cause) = unused.end().await {
                let _ = self.erase_folder().await;
                return Err(Error::file(self.dir)(cause).into());
            }
            Ok(recovered)
        };
        let log = match recover.await {
            Ok(recovered) => recovered,
            Err(mut error) => {
                takeover.claim.abandon(store, ()).await;
                if let TakeoverError::Refused { holder, .. } = &mut error
                    && let Some((owner, _)) =
                        store.summary(&subject).await.ok().and_then(|it| it.held)
                {
                    **holder = owner;
                }
                return Err(error);
            }
        };
        let Claimed { claim, head } = match takeover.commit(store).await {
            Ok(claimed) => claimed,
            Err(error) => {
                let _ = self.erase_folder().await;
                return Err(error.into());
            }
        };
        self.tell_old_owner(log.is_some()).await;
        let head = head.ok_or(mica_store::Error::NotFound(subject))?;
        Ok(Begun::Alone(Taken { operation, claim, head, log, old_owner: self.owner.node }))
    }

    /// Gets the log of the mirror that the claim has found. The takeover then names the session that
    /// has supplied it, or none if the log is lost and may be.
    async fn recover(&self, takeover: &mut Takeover) -> Result<Option<Recovered>, TakeoverError> {
        let Some(head) = takeover.head.clone().filter(|_| takeover.replaces()) else {
            return self.incoming.map_or(Ok(None), |_| Err(self.refuse(Refusal::Incoming)));
        };
        let protection = Protection::of(&head.contents, takeover.session);
        let Protection::Mirror(session) = protection else {
            return self.check_protection(&head, protection).map(|()| None);
        };
        let epoch = takeover.claim.epoch();
        if let Some(own) = self.handed_over_log(&head, session).await
            && let Ok(recovered) = self.fetch(own, &head, epoch).await?
        {
            takeover.session = Some(own);
            return Ok(Some(recovered));
        }
        let cause = match self.fetch(session, &head, epoch).await? {
            Ok(recovered) => return Ok(Some(recovered)),
            Err(error) => Refusal::Mirror { session, error },
        };
        if self.mode != TakeoverMode::AcceptLoss {
            return Err(self.refuse(cause));
        }
        self.check_protection(&head, Protection::None)?;
        tracing::error!("disk \"{}\" goes back to its last commit, because {cause}", self.name);
        takeover.session = None;
        Ok(None)
    }

    /// Seals the session, and gets its log. The inner error is the mirror's fault.
    async fn fetch(
        &self,
        session: Session,
        head: &Head,
        epoch: u64,
    ) -> Result<Result<Recovered, PeerError>, TakeoverError> {
        self.check_protection(head, Protection::Mirror(session))?;
        if self.incoming.is_some() {
            let sealed = self.replicas.seal_and_verify(session.id).await;
            return Ok(sealed.map(Recovered::InReplica));
        }
        let fault = match self.folder().fill(session, head, epoch).await {
            Ok(recovered) => return Ok(Ok(Recovered::InFolder(recovered))),
            Err(fault) => fault,
        };
        self.erase_folder().await.map_err(Error::file(self.dir))?;
        match fault {
            Fault::Local(cause) => Err(Error::file(self.dir)(cause).into()),
            Fault::Mirror(error) => Ok(Err(error)),
        }
    }

    fn folder(&self) -> Folder<'_> {
        Folder { services: self.services, replicas: self.replicas, dir: self.dir }
    }

    async fn erase_folder(&self) -> std::io::Result<()> {
        if self.incoming.is_some() { Ok(()) } else { self.folder().erase().await }
    }

    /// Without a seal, the old owner may go on acknowledging flushes until it hears of the takeover.
    async fn tell_old_owner(&self, is_sealed: bool) {
        let (peers, owner) = (self.services.peers.clone(), self.owner.node);
        if owner == self.services.holder.node {
            return;
        }
        let request = Request::TakenOver(self.name.to_string());
        let telling =
            tokio::spawn(async move { peers.ask(&peers.with_id(owner).await?, request).await });
        if !is_sealed {
            let _ = timeout(TELL_PATIENCE, telling).await;
        }
    }
}
