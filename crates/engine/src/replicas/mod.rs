//! The logs that this node holds as the mirror of other nodes' disks. `docs/design/mirrors.md`
//! states the protocol.
//!
//! A replica is written over one connection. After that has ended, it is kept until the store shows
//! that no taker can need it.

mod receive;
mod replica;
mod sealed;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mica_format::peer::{Reply, SessionInfo};
use mica_format::record::Point;
use mica_format::{Id, MAX_DISK_BYTES, Name};
use mica_store::Subject;
use parking_lot::Mutex;
use receive::cannot_write;
use replica::Replica;
pub use replica::open_bare_log;
pub use sealed::Sealed;
use sealed::damaged;
use tokio::sync::{Notify, SetOnce, watch};
use tokio::time::timeout;

use crate::log::{Budget, Log};
use crate::peers::{Channel, PATIENCE, PeerError, Sender};
use crate::services::Services;
use crate::{Error, Result};

const MAX_REPLICAS: usize = 4096;
/// The pauses between two looks at the store double from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Replicas {
    services: Arc<Services>,
    dir: PathBuf,
    /// What a node holds for others never takes room from its own disks' logs.
    budget: Arc<Budget>,
    /// The keys are the ids of the sessions.
    held: watch::Sender<BTreeMap<[u8; 16], Arc<Held>>>,
    /// The replicas whose connection has ended, until [`Self::run`] takes them.
    ended: Mutex<Vec<Arc<Held>>>,
    has_ended: Notify,
    is_draining: watch::Sender<bool>,
}

pub(crate) struct Held {
    replica: Arc<Replica>,
    disk: Name,
    is_sealed: SetOnce<()>,
    /// This is notified when a commit may soon make the replica needless.
    may_end: Notify,
}

impl Replicas {
    pub(crate) fn open(services: Arc<Services>, dir: PathBuf) -> Result<Arc<Self>> {
        let budget = Arc::new(Budget::new(services.budget.limit_bytes()));
        let names = services.files.list_if_present(&dir).map_err(Error::file(&dir))?;
        let (held, ended, has_ended, is_draining) = Default::default();
        let this = Self { services, dir, budget, held, ended, has_ended, is_draining };
        for dir in names.iter().map(|name| this.dir.join(name)) {
            match Replica::load(&this.services, &this.budget, &dir) {
                Ok(replica) => this.ended.lock().extend(replica.and_then(|it| this.insert(it))),
                Err(cause) => {
                    tracing::error!("the mirrored log in {} is unusable: {cause}", dir.display())
                }
            }
        }
        Ok(Arc::new(this))
    }

    fn insert(&self, replica: Replica) -> Option<Arc<Held>> {
        let (session, (is_sealed, may_end)) = (replica.state().session, Default::default());
        let disk = session.disk.parse().ok()?;
        let held = Arc::new(Held { replica: Arc::new(replica), disk, is_sealed, may_end });
        self.held.send_modify(|all| _ = all.insert(session.id.0, held.clone()));
        Some(held)
    }

    pub fn count(&self) -> u64 {
        self.held.borrow().len() as u64
    }

    /// What they take on the SSD.
    pub fn bytes(&self) -> u64 {
        self.budget.file_bytes()
    }

    /// The disks that they belong to, in order.
    pub fn disks(&self) -> Vec<Name> {
        let mut disks: Vec<_> = self.held.borrow().values().map(|it| it.disk.clone()).collect();
        disks.sort();
        disks.dedup();
        disks
    }

    pub(crate) fn accepts_sessions(&self) -> bool {
        !*self.is_draining.borrow()
            && self.held.borrow().len() < MAX_REPLICAS
            && !self.budget.is_exhausted()
    }

    /// Ends every session and accepts no more, so that the owners choose other mirrors. It returns
    /// once no replica is left, or after `limit`.
    pub async fn drain(&self, limit: Duration) {
        self.is_draining.send_replace(true);
        self.held.borrow().values().for_each(|held| held.may_end.notify_one());
        let _ = timeout(limit, self.held.subscribe().wait_for(BTreeMap::is_empty)).await;
    }

    /// Accepts sessions again after [`Self::drain`].
    pub fn resume(&self) {
        self.is_draining.send_replace(false);
    }

    /// Deletes each replica whose session has ended, once that is safe. It never returns.
    pub(crate) async fn run(&self) {
        let mut deletions = FuturesUnordered::new();
        loop {
            let ended = std::mem::take(&mut *self.ended.lock());
            deletions.extend(ended.into_iter().map(|held| self.delete_when_needless(held)));
            tokio::select! {
                biased;
                Some(()) = deletions.next() => {}
                () = self.has_ended.notified() => {}
            }
        }
    }

    async fn delete_when_needless(&self, held: Arc<Held>) {
        // A log counts against the budget only once it is open.
        let _ = self.log_of(&held).await;
        let mut pause = FIRST_PAUSE;
        while !self.is_needless(&held).await.unwrap_or(false) {
            let may_end = timeout(pause, held.may_end.notified()).await.is_ok();
            pause = if may_end { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
        }
        let (replica, files) = (held.replica.clone(), self.services.files.clone());
        if let Err(cause) = self.services.blocking(move || replica.erase(&*files)).await {
            tracing::error!("cannot delete the mirrored log of disk \"{}\": {cause}", held.disk);
        }
        self.held.send_modify(|all| _ = all.remove(&held.replica.state().session.id.0));
    }

    async fn is_needless(&self, held: &Held) -> mica_store::Result<bool> {
        let (store, state) = (&self.services.store, held.replica.state());
        let Some(sequence) = state.last_commit else { return Ok(true) };
        let (disk, last) =
            (Subject::disk(&held.disk), Point { epoch: state.session.epoch, sequence });
        Ok(store.open().await?.id == state.store
            && store.is_session_over(&disk, state.session.id, last).await?)
    }

    /// Serves a new session until it fails.
    pub(crate) async fn receive(
        &self,
        store: Id,
        session: SessionInfo,
        channel: &mut Channel,
    ) -> Result<(), PeerError> {
        let held = self.create(store, session).await?;
        let mut is_draining = self.is_draining.subscribe();
        let receive = async {
            let log = self.log_of(&held).await?;
            channel.sender.send(&Reply::Done).await?;
            Err(receive::receive(&self.services, &held.replica, &log, channel).await)
        };
        let outcome = tokio::select! {
            biased;
            _ = held.is_sealed.wait() => Err(receive::sealed()),
            _ = is_draining.wait_for(|is_draining| *is_draining) => Err(PeerError::Refused("is being drained".into())),
            outcome = receive => outcome,
        };
        self.ended.lock().push(held);
        self.has_ended.notify_one();
        outcome
    }

    async fn create(&self, store: Id, session: SessionInfo) -> Result<Arc<Held>, PeerError> {
        let invalid = || PeerError::Malformed("names an invalid or a used session".into());
        let is_used = self.held.borrow().contains_key(&session.id.0);
        if is_used || session.disk.parse::<Name>().is_err() || session.size_bytes > MAX_DISK_BYTES {
            return Err(invalid());
        }
        if !self.accepts_sessions() {
            return Err(PeerError::Refused("is full, or is being drained".into()));
        }
        let (services, budget) = (self.services.clone(), self.budget.clone());
        let dir = self.dir.join(session.id.to_string());
        let create = move || {
            let created = Replica::create(&services, &budget, &dir, store, session);
            created.inspect_err(|_| _ = crate::state::copies::erase(&*services.files, &dir))
        };
        self.insert(self.services.blocking(create).await.map_err(cannot_write)?).ok_or_else(invalid)
    }

    async fn log_of(&self, held: &Held) -> Result<Arc<Log>, PeerError> {
        let replica = held.replica.clone();
        self.services.blocking(move || replica.log()).await.map_err(damaged)
    }

    /// Fails unless this node has the session's log, with no entry missing.
    pub(crate) async fn find(&self, session: Id) -> Result<(Arc<Held>, Arc<Log>), PeerError> {
        let held = self.held.borrow().get(&session.0).cloned();
        let held =
            held.ok_or_else(|| PeerError::Refused("has no usable copy of the log".into()))?;
        self.log_of(&held).await.map(|log| (held, log))
    }

    /// Ends the session, so that its owner has no further write acknowledged. That lasts through a
    /// restart, because no session is ever continued.
    pub(crate) async fn seal(&self, session: Id) -> Result<Sealed, PeerError> {
        let (held, log) = self.find(session).await?;
        let _ = held.is_sealed.set(());
        held.may_end.notify_one();
        let closing = log.clone();
        let closed = self.services.blocking(move || closing.close()).await;
        closed.map_err(|_| damaged(log.failure().unwrap_or_default()))?;
        Ok(Sealed { log, state: held.replica.state(), next: Some(0) })
    }

    /// Seals a session, and sends its log to a taker.
    pub(crate) async fn send(&self, session: Id, sender: &mut Sender) -> Result<(), PeerError> {
        let mut sealed = self.seal(session).await?;
        while let Some(writes) = sealed.read_next(&self.services).await? {
            let sent = timeout(10 * PATIENCE, sender.send(&Reply::Writes(writes))).await;
            sent.unwrap_or(Err(PeerError::Silent))?;
        }
        Ok(())
    }
}
