//! Taking a disk from its owner, together with the flushed writes that its mirror holds.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mica_format::Name;
use mica_format::mirror::Session;
use mica_format::peer::{Reply, Request, Writes};
use mica_format::record::Holder;
use mica_store::{Claimed, Head, Purpose, Subject, Takeover};
use tokio::time::timeout;

use super::StoreCatalog;
use super::gate::Protection;
use crate::Error;
use crate::backing::types::{AttachOptions, PendingAttach};
use crate::log::{Budget, Log};
use crate::peers::writes::changes;
use crate::peers::{PATIENCE, PeerError};
use crate::replicas::{Replicas, open_bare_log};
use crate::services::Services;
use crate::state::{State, StateCopies, copies};

/// How long a mirror may take for its next message. It may have to open and sync the log first.
const MIRROR_PATIENCE: Duration = Duration::from_secs(10);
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
    Refused { name: Name, holder: Holder, cause: Refusal },
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it is not mirrored, and its mode does not wait for the store")]
    Unprotected,
    #[error("its mirror, node {}, {error}", session.node)]
    Mirror { session: Session, error: PeerError },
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
                mica_store::Error::Held { subject: Subject::disk(&name), holder, since_ms: 0 }
                    .into()
            }
        }
    }
}

/// Why a mirror's log did not reach the disk's folder.
enum Fault {
    Mirror(PeerError),
    Local(io::Error),
}

impl From<PeerError> for Fault {
    fn from(error: PeerError) -> Self {
        Self::Mirror(error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

struct Taker<'a> {
    services: &'a Arc<Services>,
    replicas: &'a Replicas,
    name: &'a Name,
    mode: TakeoverMode,
    /// The disk's folder on this node.
    dir: &'a Path,
    /// The node that held the disk before the claim.
    owner: Holder,
}

/// Claims the disk whoever holds it. If its commit names a mirror, the log goes into `dir`.
pub async fn begin_takeover(
    catalog: &StoreCatalog,
    replicas: &Replicas,
    name: &Name,
    options: &AttachOptions,
    mode: TakeoverMode,
    dir: &Path,
) -> Result<PendingAttach, TakeoverError> {
    let (services, subject) = (&catalog.0, Subject::disk(name));
    let expected = catalog.expected(&subject, options).await?;
    let mut taker = Taker { services, replicas, name, mode, dir, owner: services.holder.clone() };
    // A plain forced attach needs to know nothing before its claim.
    if mode == TakeoverMode::Failover || services.peers.own().is_some() {
        let summary = services.store.summary(&subject).await?;
        let is_abandoned_here =
            |it: &Holder| it.node == services.holder.node && !summary.head.id.kind.keeps_hold();
        taker.owner = match summary.held.clone() {
            None => return Ok(catalog.begin_attach(name, options).await?),
            Some((owner, _)) if !is_abandoned_here(&owner) => owner,
            // This node's abandoned claim may hide that of another node.
            Some(_) => match catalog.begin_attach(name, options).await {
                Err(Error::Store(mica_store::Error::Held { holder, .. })) => holder,
                attached => return Ok(attached?),
            },
        };
        taker.check_before_claim(&subject, &summary.head).await?;
    }
    let operation = services.journal.begin_on(&subject).await;
    let store = &operation.store;
    let mut takeover =
        store.begin_claim(&subject, &services.holder, Purpose::Force, expected.as_ref()).await?;
    let recover = async {
        // A copy takes time. If this node dies meanwhile, its claim must not stop a healthy owner.
        let unused = operation.while_unused(takeover.session.map(|_| &takeover.claim)).await;
        let recovered = taker.recover(&mut takeover).await?;
        if let Err(cause) = unused.end().await {
            let _ = taker.erase_folder().await;
            return Err(Error::file(dir)(cause).into());
        }
        Ok(recovered)
    };
    let recovered = match recover.await {
        Ok(recovered) => recovered,
        Err(mut error) => {
            takeover.claim.abandon(store, ()).await;
            if let TakeoverError::Refused { holder, .. } = &mut error
                && let Some((owner, _)) = store.summary(&subject).await.ok().and_then(|it| it.held)
            {
                *holder = owner;
            }
            return Err(error);
        }
    };
    let Claimed { claim, head } = match takeover.commit(store).await {
        Ok(claimed) => claimed,
        Err(error) => {
            let _ = taker.erase_folder().await;
            return Err(error.into());
        }
    };
    taker.tell_old_owner(recovered.is_some()).await;
    let mut state = State::new(Some(claim), head.ok_or(mica_store::Error::NotFound(subject))?);
    if let Some(RecoveredLog { epoch, covered, size_bytes }) = recovered {
        (state.log_epoch, state.covered) = (epoch, covered);
        state.description.root.size_bytes = size_bytes.max(state.description.root.size_bytes);
    }
    Ok(PendingAttach { operation: Some(operation), ..state.into() })
}

/// What it takes to open the log that a mirror has supplied.
struct RecoveredLog {
    epoch: u64,
    covered: u64,
    size_bytes: u64,
}

impl Taker<'_> {
    fn refuse(&self, cause: Refusal) -> TakeoverError {
        TakeoverError::Refused { name: self.name.clone(), holder: self.owner.clone(), cause }
    }

    /// Refuses what would be refused after the claim, so that the owner notices nothing.
    async fn check_before_claim(
        &self,
        subject: &Subject,
        head: &Head,
    ) -> Result<(), TakeoverError> {
        let session = match self.services.store.head_and_session_at(subject, head.id).await {
            Err(error) if error.is_collected() => return Ok(()),
            found => found?.1,
        };
        match Protection::of(&head.contents, session) {
            Protection::None if self.mode == TakeoverMode::Failover => {
                Err(self.refuse(Refusal::Unprotected))
            }
            Protection::Mirror(session) if self.mode != TakeoverMode::AcceptLoss => self
                .inspect(session)
                .await
                .map_err(|error| self.refuse(Refusal::Mirror { session, error })),
            _ => Ok(()),
        }
    }

    async fn inspect(&self, session: Session) -> Result<(), PeerError> {
        let peers = &self.services.peers;
        if session.node == self.services.holder.node {
            return self.replicas.find(session.id).await.map(drop);
        }
        let node = peers.with_id(session.node).await?;
        peers.open(&node, Request::Inspect(session.id), 2 * PATIENCE).await.map(drop)
    }

    /// Gets the log of the mirror that the claim has found. If that is lost, and may be, the takeover
    /// no longer names it.
    async fn recover(
        &self,
        takeover: &mut Takeover,
    ) -> Result<Option<RecoveredLog>, TakeoverError> {
        let Some(head) = takeover.head.as_ref().filter(|_| takeover.replaces()) else {
            return Ok(None);
        };
        let session = match Protection::of(&head.contents, takeover.session) {
            Protection::None if self.mode == TakeoverMode::Failover => {
                return Err(self.refuse(Refusal::Unprotected));
            }
            Protection::None | Protection::Store => return Ok(None),
            Protection::Mirror(session) => session,
        };
        let fault = match self.fill_folder(session, head, takeover.claim.epoch()).await {
            Ok(recovered) => return Ok(Some(recovered)),
            Err(fault) => fault,
        };
        self.erase_folder().await.map_err(Error::file(self.dir))?;
        match fault {
            Fault::Local(cause) => Err(Error::file(self.dir)(cause).into()),
            Fault::Mirror(error) if self.mode == TakeoverMode::AcceptLoss => {
                let cause = Refusal::Mirror { session, error };
                tracing::error!(
                    "disk \"{}\" goes back to its last commit, because {cause}",
                    self.name
                );
                takeover.session = None;
                Ok(None)
            }
            Fault::Mirror(error) => Err(self.refuse(Refusal::Mirror { session, error })),
        }
    }

    /// Seals the session, and then puts its log durably into the disk's folder.
    async fn fill_folder(
        &self,
        session: Session,
        head: &Head,
        epoch: u64,
    ) -> Result<RecoveredLog, Fault> {
        let services = self.services;
        if session.node != services.holder.node {
            let node = services.peers.with_id(session.node).await?;
            let (first, mut channel) = services
                .peers
                .open(&node, Request::SealAndRead(session.id), MIRROR_PATIENCE)
                .await?;
            let (mut copy, mut reply) = (self.begin_copy(head, epoch).await?, first);
            while let Reply::Writes(writes) = reply {
                let next = timeout(MIRROR_PATIENCE, channel.receiver.reply());
                let (added, next) = tokio::join!(biased; copy.add(writes), next);
                added?;
                reply = next.unwrap_or(Err(PeerError::Silent))?;
            }
            return if reply == Reply::Done {
                copy.finish().await
            } else {
                Err(PeerError::unexpected().into())
            };
        }
        let mut sealed = self.replicas.seal(session.id).await?;
        // The links copy nothing, so only this finds corruption while the failover can be refused.
        sealed.verify(services).await?;
        self.create_folder(head).await?;
        if sealed.link_into(services, self.dir).await.is_ok() {
            let (info, covered) = (sealed.state.session, sealed.state.covered);
            return Ok(RecoveredLog { epoch: info.epoch, covered, size_bytes: info.size_bytes });
        }
        // The filesystem has no hard links.
        self.erase_folder().await?;
        let mut copy = self.begin_copy(head, epoch).await?;
        while let Some(writes) = sealed.read_next(services).await? {
            copy.add(writes).await?;
        }
        copy.finish().await
    }

    /// Until the attach writes its own state there, a restart deletes the folder.
    async fn create_folder(&self, head: &Head) -> io::Result<()> {
        let (files, dir) = (self.services.files.clone(), self.dir.to_owned());
        let mut state = State { is_detached: true, ..State::new(None, head.clone()) };
        let create = move || {
            files.create_dir(&dir)?;
            let copies = StateCopies::open(&*files, &dir)?;
            copies.write(&mut state).and_then(|()| copies.sync_folder(&*files))
        };
        self.services.blocking(create).await
    }

    async fn erase_folder(&self) -> io::Result<()> {
        let (files, dir) = (self.services.files.clone(), self.dir.to_owned());
        let erase = move || match copies::erase(&*files, &dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            erased => erased,
        };
        self.services.blocking(erase).await
    }

    async fn begin_copy(&self, head: &Head, epoch: u64) -> io::Result<LogCopy<'_>> {
        self.create_folder(head).await?;
        let (services, dir, uuid) =
            (self.services.clone(), self.dir.to_owned(), head.contents.uuid);
        let budget = Arc::new(Budget::new(services.budget.limit_bytes()));
        let log = self
            .services
            .blocking(move || open_bare_log(&services, budget, &dir, uuid, epoch, 0))
            .await?;
        Ok(LogCopy {
            services: self.services,
            log,
            recovered: RecoveredLog { epoch, covered: 0, size_bytes: 0 },
        })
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

/// A new log that is being filled from a mirror's.
struct LogCopy<'a> {
    services: &'a Services,
    log: Arc<Log>,
    recovered: RecoveredLog,
}

impl LogCopy<'_> {
    async fn add(&mut self, writes: Writes) -> Result<(), Fault> {
        if !writes.is_valid() {
            return Err(PeerError::Malformed("has an invalid write".into()).into());
        }
        self.recovered.size_bytes = writes.size_bytes.max(self.recovered.size_bytes);
        let log = self.log.clone();
        let appended =
            self.services.blocking(move || log.append_past_limit(&changes(&writes))).await;
        appended.map_err(|_| self.fault())
    }

    async fn finish(self) -> Result<RecoveredLog, Fault> {
        let log = self.log.clone();
        self.services.blocking(move || log.close()).await.map_err(|_| self.fault())?;
        Ok(self.recovered)
    }

    fn fault(&self) -> Fault {
        io::Error::other(self.log.failure().unwrap_or("there is no room for the mirror's log"))
            .into()
    }
}
