//! Putting a mirror's log into the new folder of a disk that is being taken over.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mica_format::mirror::Session;
use mica_format::peer::{Reply, Request, Writes};
use mica_store::Head;
use tokio::time::timeout;

use crate::log::{Budget, Log};
use crate::peers::PeerError;
use crate::peers::writes::changes;
use crate::replicas::{Replicas, open_bare_log};
use crate::services::Services;
use crate::state::{State, StateCopies, copies};

/// How long a mirror may take for its next message. It may have to open and sync the log first.
const MIRROR_PATIENCE: Duration = Duration::from_secs(10);

/// Why a mirror's log did not reach the disk's folder.
pub enum Fault {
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

/// What it takes to open the log that a mirror has supplied.
pub struct RecoveredLog {
    pub epoch: u64,
    pub covered: u64,
    pub size_bytes: u64,
}

pub struct Folder<'a> {
    pub services: &'a Arc<Services>,
    pub replicas: &'a Replicas,
    pub dir: &'a Path,
}

impl Folder<'_> {
    /// Seals the session, and then puts its log durably into the disk's folder.
    pub async fn fill(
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
        let mut sealed = self.replicas.seal_and_verify(session.id).await?;
        self.create(head).await?;
        if sealed.link_into(services, self.dir).await.is_ok() {
            let (info, covered) = (sealed.state.session, sealed.state.covered);
            return Ok(RecoveredLog {
                epoch: info.log_epoch,
                covered,
                size_bytes: info.size_bytes,
            });
        }
        // The filesystem has no hard links.
        self.erase().await?;
        let mut copy = self.begin_copy(head, epoch).await?;
        while let Some(writes) = sealed.read_next(services).await? {
            copy.add(writes).await?;
        }
        copy.finish().await
    }

    /// Until the attach writes its own state there, a restart deletes the folder.
    async fn create(&self, head: &Head) -> io::Result<()> {
        let (files, dir) = (self.services.files.clone(), self.dir.to_owned());
        let mut state = State { is_detached: true, ..State::new(None, head.clone()) };
        let create = move || {
            files.create_dir(&dir)?;
            let copies = StateCopies::open(&*files, &dir)?;
            copies.write(&mut state).and_then(|()| copies.sync_folder(&*files))
        };
        self.services.blocking(create).await
    }

    pub async fn erase(&self) -> io::Result<()> {
        let (files, dir) = (self.services.files.clone(), self.dir.to_owned());
        let erase = move || match copies::erase(&*files, &dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            erased => erased,
        };
        self.services.blocking(erase).await
    }

    async fn begin_copy(&self, head: &Head, epoch: u64) -> io::Result<LogCopy<'_>> {
        self.create(head).await?;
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
