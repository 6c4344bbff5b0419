//! The logs that this node holds as the mirror of other nodes' disks. `docs/design/mirrors.md`
//! states the protocol.
//!
//! A replica is written over one connection. After that has ended, it is kept until the store shows
//! that no taker can need it.

mod receive;
mod replica;
mod sealed;
mod uses;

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
pub use replica::open_bare_log;
use replica::{Replica, ReplicaState};
pub use sealed::Sealed;
use sealed::damaged;
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;
pub use uses::Kept;
use uses::Uses;

use crate::log::{Budget, Log};
use crate::peers::{Channel, PATIENCE, PeerError, Sender};
use crate::services::Services;
use crate::{Error, Result, watch};

const MAX_REPLICAS: usize = 4096;
/// The pauses between two looks at the store double from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After a hand-over, the new owner has this long to continue the session.
const CONTINUE_WITHIN: Duration = Duration::from_secs(10);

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
    uses: Uses,
    /// The node that may still open the connection of a session which a hand-over has made.
    continuer: Mutex<Option<(Id, Kept)>>,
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
        let (session, (is_sealed, may_end, continuer)) =
            (replica.state().session, Default::default());
        let (disk, replica, uses) = (session.disk.parse().ok()?, Arc::new(replica), Uses::new());
        let held = Arc::new(Held { replica, disk, is_sealed, may_end, uses, continuer });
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
        let _ = timeout(CONTINUE_WITHIN, held.uses.until_unused()).await;
        held.continuer.lock().take();
        let mut pause = FIRST_PAUSE;
        loop {
            held.uses.until_unused().await;
            if self.is_needless(&held).await.unwrap_or(false) && held.uses.end() {
                break;
            }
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
        let is_used = self.held.borrow().contains_key(&session.id.0);
        if is_used || session.disk.parse::<Name>().is_err() || session.size_bytes > MAX_DISK_BYTES {
            return Err(PeerError::Malformed("names an invalid or a used session".into()));
        }
        if !self.accepts_sessions() {
            return Err(PeerError::Refused("is full, or is being drained".into()));
        }
        let held = self.create(ReplicaState::new(store, session)).await?;
        let outcome = self.serve(&held, channel).await;
        self.end(held);
        outcome
    }

    /// Makes a session of the paused log of a disk that this node is handing over to the node `to`.
    /// The record number `commit` will name it.
    pub(crate) async fn inherit(
        &self,
        (store, session): (Id, SessionInfo),
        log: Arc<Log>,
        commit: u64,
        to: Id,
    ) -> Result<(), PeerError> {
        let mut state = ReplicaState::new(store, session);
        (state.covered, state.last_commit) = (log.covered(), Some(commit));
        let held = self.create(state).await?;
        let filled = async {
            let own = self.log_of(&held).await?;
            self.services.blocking(move || own.inherit(&log)).await.map_err(cannot_write)
        };
        let outcome = filled.await.map(drop);
        match outcome {
            Ok(()) => *held.continuer.lock() = held.uses.keep().map(|kept| (to, kept)),
            Err(_) => _ = self.discard_held(&held).await,
        }
        self.end(held);
        outcome
    }

    /// Serves the session that [`Self::inherit`] has made, until it fails. That works only once.
    pub(crate) async fn resume_for(
        &self,
        caller: Id,
        session: Id,
        channel: &mut Channel,
    ) -> Result<(), PeerError> {
        let (held, _) = self.find(session).await?;
        let continuer = held.continuer.lock().take_if(|(node, _)| *node == caller);
        let _kept = continuer.ok_or_else(|| PeerError::Refused("has ended the session".into()))?;
        self.serve(&held, channel).await
    }

    async fn serve(&self, held: &Held, channel: &mut Channel) -> Result<(), PeerError> {
        let mut is_draining = self.is_draining.subscribe();
        let receive = async {
            let log = self.log_of(held).await?;
            channel.sender.send(&Reply::Done).await?;
            Err(receive::receive(&self.services, &held.replica, &log, channel).await)
        };
        tokio::select! {
            biased;
            _ = held.is_sealed.wait() => Err(receive::sealed()),
            _ = is_draining.wait_for(|is_draining| *is_draining) => Err(PeerError::Refused("is being drained".into())),
            outcome = receive => outcome,
        }
    }

    /// From now on, the replica is deleted as soon as that is safe.
    fn end(&self, held: Arc<Held>) {
        self.ended.lock().push(held);
        self.has_ended.notify_one();
    }

    async fn create(&self, state: ReplicaState) -> Result<Arc<Held>, PeerError> {
        let (services, budget) = (self.services.clone(), self.budget.clone());
        let dir = self.dir.join(state.session.id.to_string());
        let create = move || {
            let created = Replica::create(&services, &budget, &dir, state);
            created.inspect_err(|_| _ = crate::state::copies::erase(&*services.files, &dir))
        };
        let replica = self.services.blocking(create).await.map_err(cannot_write)?;
        self.insert(replica).ok_or_else(PeerError::unexpected)
    }

    fn get(&self, session: Id) -> Option<Arc<Held>> {
        self.held.borrow().get(&session.0).cloned()
    }

    pub(crate) fn keep(&self, session: Id) -> Option<Kept> {
        self.get(session)?.uses.keep()
    }

    /// Whether this node has the session, a record may name it, and it was not discarded.
    pub(crate) fn is_announced(&self, session: Id) -> bool {
        self.get(session).is_some_and(|held| held.replica.state().last_commit.is_some())
    }

    /// Notes durably that no taker may use the session, which has ended. It is then deleted.
    pub(crate) async fn discard(&self, session: Id) -> Result<(), PeerError> {
        let Some(held) = self.get(session) else { return Ok(()) };
        self.discard_held(&held).await
    }

    async fn discard_held(&self, held: &Held) -> Result<(), PeerError> {
        let replica = held.replica.clone();
        let update = move || replica.update(|state| state.last_commit = None);
        self.services.blocking(update).await.map_err(cannot_write)?;
        held.continuer.lock().take();
        held.may_end.notify_one();
        Ok(())
    }

    async fn log_of(&self, held: &Held) -> Result<Arc<Log>, PeerError> {
        let replica = held.replica.clone();
        self.services.blocking(move || replica.log()).await.map_err(damaged)
    }

    /// Fails unless this node has the session's log, with no entry missing.
    pub(crate) async fn find(&self, session: Id) -> Result<(Arc<Held>, Arc<Log>), PeerError> {
        let held = self
            .get(session)
            .ok_or_else(|| PeerError::Refused("has no usable copy of the log".into()))?;
        self.log_of(&held).await.map(|log| (held, log))
    }

    /// Ends the session, so that its owner has no further write acknowledged. That lasts through a
    /// restart, because no session gets a connection after that.
    pub(crate) async fn seal(&self, session: Id) -> Result<Sealed, PeerError> {
        let (held, log) = self.find(session).await?;
        let _ = held.is_sealed.set(());
        held.may_end.notify_one();
        let closing = log.clone();
        let closed = self.services.blocking(move || closing.close()).await;
        closed.map_err(|_| damaged(log.failure().unwrap_or_default()))?;
        Ok(Sealed { log, state: held.replica.state(), next: Some(0) })
    }

    /// A taker on this node copies nothing, so only this finds corruption while it can still refuse.
    pub(crate) async fn seal_and_verify(&self, session: Id) -> Result<Sealed, PeerError> {
        let mut sealed = self.seal(session).await?;
        sealed.verify(&self.services).await.map(|()| sealed)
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
