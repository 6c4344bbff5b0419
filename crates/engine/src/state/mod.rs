//! What a node knows of an attached disk besides its writes.

pub mod copies;
mod stored;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use copies::StateCopies;
use parking_lot::{Mutex, MutexGuard};
pub use stored::{
    DeviceState, DiscardedMember, IncomingMove, LayerState, Move, OutgoingMove, State,
};

use crate::files::is_full;
use crate::log::Log;
use crate::services::Services;
use crate::{Error, Result};

/// Keeps a disk's state in memory, and writes each change to the SSD before it takes effect.
pub struct StateFile {
    pub dir: PathBuf,
    services: Arc<Services>,
    /// A state that cannot be written stops the log.
    log: Arc<Log>,
    /// This is held while the state is changed and written.
    copies: Mutex<StateCopies>,
    current: Mutex<State>,
    /// Whether the folder and the state survive a power cut. A new ephemeral disk's do not yet.
    is_durable: AtomicBool,
}

impl StateFile {
    /// `copies` must hold `state` already.
    pub fn new(
        services: Arc<Services>,
        log: Arc<Log>,
        copies: StateCopies,
        state: State,
        is_durable: bool,
    ) -> Arc<Self> {
        let (dir, copies, current) = (copies.dir.clone(), copies.into(), state.into());
        Arc::new(Self { dir, services, log, copies, current, is_durable: is_durable.into() })
    }

    /// A change through this guard does not reach the SSD.
    pub fn get(&self) -> MutexGuard<'_, State> {
        self.current.lock()
    }

    pub async fn update(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State) + Send + 'static,
    ) -> Result<()> {
        self.try_update(|state| {
            change(state);
            Ok(())
        })
        .await
    }

    /// If `change` fails, the state stays as it was.
    pub async fn try_update(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.make_durable().await?;
        let this = self.clone();
        self.services.blocking(move || this.update_blocking(change)).await
    }

    pub fn update_blocking(&self, change: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let copies = self.copies.lock();
        let mut state = self.get().clone();
        change(&mut state)?;
        match copies.write(&mut state) {
            Ok(()) => *self.get() = state,
            // Either copy may hold the new state now. A full copy-on-write filesystem must not stop
            // the disk, and only a release makes it unsafe to go on from the old state.
            Err(error) if is_full(&error) && !state.is_leaving() => {
                return Err(Error::file(&self.dir)(error));
            }
            Err(error) => return Err(self.fail(error)),
        }
        Ok(())
    }

    /// Waits for an update that is under way.
    pub async fn until_written(self: &Arc<Self>) {
        let this = self.clone();
        self.services.blocking(move || drop(this.copies.lock())).await;
    }

    pub fn is_durable(&self) -> bool {
        self.is_durable.load(Relaxed)
    }

    /// Makes a new ephemeral disk survive a power cut. This has to precede its first change.
    pub async fn make_durable(self: &Arc<Self>) -> Result<()> {
        if !self.is_durable() {
            let this = self.clone();
            let sync = move || {
                let copies = this.copies.lock();
                let synced = copies.sync().and_then(|()| copies.sync_folder(&*this.services.files));
                synced.map_err(|error| this.fail(error))
            };
            self.services.blocking(sync).await?;
            self.is_durable.store(true, Relaxed);
        }
        Ok(())
    }

    fn fail(&self, error: io::Error) -> Error {
        self.log.fail(format!("its state could not be written ({error})"));
        Error::file(&self.dir)(error)
    }
}
