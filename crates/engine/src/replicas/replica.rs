//! One copy of another node's log, in a folder like that of an attached disk.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use mica_format::Id;
use mica_format::envelope::Enveloped;
use mica_format::peer::SessionInfo;
use mica_format::record::Contents;
use minicbor::{Decode, Encode};
use parking_lot::Mutex;

use crate::files::Files;
use crate::log::{Budget, Log, LogOptions, MARKS_FILE};
use crate::services::Services;
use crate::state::State;
use crate::state::copies::{self, Copies, Stored};

#[derive(Clone, Debug, Encode, Decode)]
pub struct ReplicaState {
    #[n(0)]
    generation: u64,
    #[n(1)]
    pub store: Id,
    /// Its size is the largest that the owner has sent.
    #[n(2)]
    pub session: SessionInfo,
    /// A commit has the replica's entries up to this sequence number, which is its own log's.
    #[n(3)]
    pub covered: u64,
    /// The sequence number of the owner's latest record that may name the session.
    #[n(4)]
    pub last_commit: Option<u64>,
}

impl ReplicaState {
    pub fn new(store: Id, session: SessionInfo) -> Self {
        Self { generation: 0, store, session, covered: 0, last_commit: None }
    }
}

impl Enveloped for ReplicaState {
    const MAGIC: [u8; 4] = *b"miMS";
}

impl Stored for ReplicaState {
    fn generation(&mut self) -> &mut u64 {
        &mut self.generation
    }
}

/// Its methods wait for the SSD, but for [`Self::state`].
pub struct Replica {
    services: Arc<Services>,
    budget: Arc<Budget>,
    /// This is held while the state is changed and written.
    copies: Mutex<Copies<ReplicaState>>,
    state: Mutex<ReplicaState>,
    /// It is opened at its first use, so that a restart does not wait for that.
    log: OnceLock<Result<Arc<Log>, String>>,
}

impl Replica {
    pub fn create(
        services: &Arc<Services>,
        budget: &Arc<Budget>,
        dir: &Path,
        mut state: ReplicaState,
    ) -> io::Result<Self> {
        let files = &*services.files;
        files.create_dir(dir)?;
        files.open(&dir.join(MARKS_FILE))?;
        let copies = Copies::open(files, dir)?;
        copies.write(&mut state)?;
        // The folder of all replicas may be new as well.
        dir.ancestors().take(3).try_for_each(|folder| files.sync_dir(folder))?;
        Ok(Self::new(services, budget, copies, state))
    }

    /// Returns `None` for a folder whose creation or deletion was interrupted, and deletes that.
    pub fn load(
        services: &Arc<Services>,
        budget: &Arc<Budget>,
        dir: &Path,
    ) -> io::Result<Option<Self>> {
        let (files, copies) = (&*services.files, Copies::open(&*services.files, dir)?);
        match copies.read()? {
            Some(state) => Ok(Some(Self::new(services, budget, copies, state))),
            None if copies::has_only_state(files, dir)? => copies::erase(files, dir).map(|()| None),
            None => Err(copies::damaged_state()),
        }
    }

    fn new(
        services: &Arc<Services>,
        budget: &Arc<Budget>,
        copies: Copies<ReplicaState>,
        state: ReplicaState,
    ) -> Self {
        let (services, budget) = (services.clone(), budget.clone());
        Self { services, budget, copies: copies.into(), state: state.into(), log: OnceLock::new() }
    }

    pub fn state(&self) -> ReplicaState {
        self.state.lock().clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut ReplicaState)) -> io::Result<()> {
        let (copies, mut state) = (self.copies.lock(), self.state());
        change(&mut state);
        copies.write(&mut state).map(|()| *self.state.lock() = state)
    }

    /// The error says why the log cannot be trusted to have all that was synced.
    pub fn log(&self) -> Result<Arc<Log>, String> {
        let log = self.log.get_or_init(|| self.open_log().map_err(|it| it.to_string())).clone()?;
        log.failure().map(str::to_owned).map_or(Ok(log), Err)
    }

    fn open_log(&self) -> io::Result<Arc<Log>> {
        let (dir, state) = (self.copies.lock().dir.clone(), self.state());
        // Only the marks tell a log that has lost all of its segments from an empty one.
        if !self.services.files.list(&dir)?.iter().any(|name| name == MARKS_FILE) {
            return Err(io::Error::other("its files are missing"));
        }
        let SessionInfo { uuid, log_epoch, .. } = state.session;
        open_bare_log(&self.services, self.budget.clone(), &dir, uuid, log_epoch, state.covered)
    }

    pub fn erase(&self, files: &dyn Files) -> io::Result<()> {
        let copies = self.copies.lock();
        self.log.get().into_iter().flatten().for_each(|log| _ = log.close());
        copies::erase(files, &copies.dir)
    }
}

/// Opens a log that no root lies under, so that it is only written and copied.
pub fn open_bare_log(
    services: &Services,
    budget: Arc<Budget>,
    dir: &Path,
    disk: Id,
    epoch: u64,
    covered: u64,
) -> io::Result<Arc<Log>> {
    let options = LogOptions {
        dir: dir.into(),
        files: services.files.clone(),
        host: services.store.host().clone(),
        first_budget: budget,
        later_budget: OnceLock::new(),
        pool: None,
        disk,
        epoch,
        is_optional: false,
        accepts_missing_entries: false,
    };
    Log::open(options, &State::without_record(Contents::default()).head, covered, 0, None)
}
