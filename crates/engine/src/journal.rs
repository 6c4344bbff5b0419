//! A journal of the operations that hold something in the store only while they run.
//!
//! A resize, a snapshot or an import claims its name, and GC announces its run. If the daemon dies
//! or loses the store in between, other nodes stay locked out. So each operation leaves an empty
//! file while it runs, and whatever a leftover file names is released in the background.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mica_format::Name;
use mica_format::envelope::{self, Enveloped};
use mica_format::record::Holder;
use mica_store::host::Work;
use mica_store::{Claim, Error, Store, Subject};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use crate::files::{File, Files};
use crate::watch;

const RETRY_PAUSE: Duration = Duration::from_secs(2);

const MAX_FILE_BYTES: u64 = 64 << 10;

/// What an operation holds in the store.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    Name(Subject),
    Gc,
}

impl Target {
    fn file_name(&self) -> String {
        match self {
            Self::Name(Subject { space, name }) => format!("{space}:{name}"),
            Self::Gc => "gc".into(),
        }
    }

    fn from_file_name(text: &str) -> Option<Self> {
        match text.split_once(':') {
            Some(("disk", name)) => Some(Self::Name(Subject::disk(&name.parse().ok()?))),
            Some(("snapshot", name)) => Some(Self::Name(Subject::snapshot(&name.parse().ok()?))),
            _ => (text == "gc").then_some(Self::Gc),
        }
    }
}

pub struct Journal {
    files: Arc<dyn Files>,
    dir: PathBuf,
    store: Store,
    /// The targets that an operation which is over may have left held.
    interrupted: watch::Sender<BTreeSet<Target>>,
    /// Operations share a target's lock. Releasing the target takes the lock alone.
    locks: Mutex<HashMap<Target, Weak<RwLock<()>>>>,
}

/// A running operation. If it is dropped while it holds its target, that is released later.
pub struct Operation {
    /// The operation must use this handle, which counts its holds.
    pub store: Store,
    holds: Arc<AtomicUsize>,
    journal: Arc<Journal>,
    target: Target,
    _running: OwnedRwLockReadGuard<()>,
}

impl Journal {
    pub fn open(files: Arc<dyn Files>, dir: PathBuf, store: Store) -> io::Result<Arc<Self>> {
        let names = files.list_if_present(&dir)?;
        let found = names.iter().filter_map(|name| Target::from_file_name(name)).collect();
        let (interrupted, locks) = (watch::Sender::new(found), Mutex::default());
        Ok(Arc::new(Self { files, dir, store, interrupted, locks }))
    }

    pub async fn begin_on(self: &Arc<Self>, subject: &Subject) -> Operation {
        self.begin(Target::Name(subject.clone())).await
    }

    pub async fn begin(self: &Arc<Self>, target: Target) -> Operation {
        let (running, holds) = (self.lock_of(&target).read_owned().await, Arc::default());
        let (journal, name) = (self.clone(), target.file_name());
        // The operation goes on without its file, since a delete has to work on a full SSD.
        if let Err(error) = self.store.host().run(Work::Blocking, move || journal.add(&name)).await
        {
            tracing::warn!("cannot note an operation in {}: {error}", self.dir.display());
        }
        let store = self.store.counting_holds(&holds);
        Operation { store, holds, journal: self.clone(), target, _running: running }
    }

    fn add(&self, name: &str) -> io::Result<()> {
        let path = self.dir.join(name);
        if self.files.open(&path).is_err() {
            self.files.create_dir(&self.dir)?;
            self.dir.parent().map_or(Ok(()), |parent| self.files.sync_dir(parent))?;
            self.files.open(&path)?;
        }
        self.files.sync_dir(&self.dir)
    }

    /// Returns the claim that [`Operation::while_unused`] has left in the target's file.
    fn unused_claim(&self, target: &Target) -> Option<Claim> {
        let file = self.files.open(&self.dir.join(target.file_name())).ok()?;
        Some(envelope::open::<UnusedClaim>(&file.read_start(MAX_FILE_BYTES).ok()?, "").ok()?.0.0)
    }

    /// A file that stays costs the next daemon one listing.
    fn remove(&self, target: &Target) {
        let _ = self.files.remove(&self.dir.join(target.file_name()));
    }

    fn lock_of(&self, target: &Target) -> Arc<RwLock<()>> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(target).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(target.clone(), Arc::downgrade(&lock));
        lock
    }

    pub fn interrupted(&self) -> watch::Receiver<BTreeSet<Target>> {
        self.interrupted.subscribe()
    }

    /// Runs for good. `is_claimed_here` tells whether an attached disk needs the claim on its name.
    pub async fn run(&self, holder: &Holder, is_claimed_here: impl Fn(&Name) -> bool) {
        let mut interrupted = self.interrupted();
        loop {
            let targets = interrupted.borrow_and_update().clone();
            for target in targets {
                let Ok(_alone) = self.lock_of(&target).try_write_owned() else { continue };
                match self.release(&target, holder, &is_claimed_here).await {
                    Err(error) if may_pass(&error) => continue,
                    Err(error) => tracing::error!("{} stays held: {error}", target.file_name()),
                    Ok(()) => {}
                }
                self.remove(&target);
                self.interrupted.send_modify(|targets| _ = targets.remove(&target));
            }
            if interrupted.borrow_and_update().is_empty() {
                let _ = interrupted.changed().await;
            } else {
                tokio::time::sleep(self.store.host().jitter(RETRY_PAUSE)).await;
            }
        }
    }

    async fn release(
        &self,
        target: &Target,
        holder: &Holder,
        is_claimed_here: impl Fn(&Name) -> bool,
    ) -> Result<(), Error> {
        if let Some(claim) = self.unused_claim(target) {
            claim.withdraw(&self.store).await?;
        }
        match target {
            Target::Name(it) if *it == Subject::disk(&it.name) && is_claimed_here(&it.name) => {
                Ok(())
            }
            Target::Name(subject) => self.store.release_abandoned(subject, holder).await,
            Target::Gc => self.store.end_abandoned_collection(holder).await,
        }
    }
}

/// Whether the store was away, or the name changed during the attempt.
fn may_pass(error: &Error) -> bool {
    error.is_transient()
        || error.is_collected()
        || matches!(
            error,
            Error::Exists(_) | Error::NotFound(_) | Error::Contended(_) | Error::Fenced(_)
        )
}

#[derive(Encode, Decode)]
struct UnusedClaim(#[n(0)] Claim);

impl Enveloped for UnusedClaim {
    const MAGIC: [u8; 4] = *b"miUC";
}

/// While the journal has such a note, nothing may be committed under its claim.
pub struct UnusedNote<'a> {
    journal: &'a Journal,
    file: Option<Arc<dyn File>>,
}

impl UnusedNote<'_> {
    pub async fn end(self) -> io::Result<()> {
        let Some(file) = self.file else { return Ok(()) };
        let erase = move || file.truncate(0).and_then(|()| file.sync());
        self.journal.store.host().run(Work::Blocking, erase).await
    }
}

impl Operation {
    /// Notes that nothing has been sent under `claim` but the claim itself. If the operation is
    /// interrupted before the note ends, the claim is withdrawn, even above another node's hold.
    pub async fn while_unused(&self, claim: Option<&Claim>) -> UnusedNote<'_> {
        let journal = &*self.journal;
        let Some(claim) = claim else { return UnusedNote { journal, file: None } };
        let (files, path) = (journal.files.clone(), journal.dir.join(self.target.file_name()));
        let bytes = envelope::seal(&UnusedClaim(claim.clone()), "");
        // Without the note, an interruption only leaves the claim open.
        let write = move || {
            files
                .open(&path)
                .ok()
                .inspect(|file| _ = file.write(&bytes, 0).and_then(|()| file.sync()))
        };
        UnusedNote { journal, file: journal.store.host().run(Work::Blocking, write).await }
    }

    /// An attached disk has taken the claim over, and keeps it in its own state.
    pub fn hand_over(self) {
        self.holds.store(0, SeqCst);
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let Self { journal, target, .. } = &*self;
        if self.holds.load(SeqCst) > 0 {
            journal.interrupted.send_modify(|targets| _ = targets.insert(target.clone()));
        } else if !journal.interrupted.borrow().contains(target) {
            journal.remove(target);
        }
    }
}
