//! A replica that takes no more writes, from which a taker gets the flushed writes of a disk.

use std::io;
use std::path::Path;
use std::sync::Arc;

use mica_format::peer::Writes;

use super::replica::ReplicaState;
use crate::files::Wait;
use crate::log::Log;
use crate::peers::PeerError;
use crate::peers::writes::Batch;
use crate::services::Services;

const PARTS_AT_ONCE: usize = 1024;

pub struct Sealed {
    pub log: Arc<Log>,
    pub state: ReplicaState,
    /// Where on the disk [`Self::read_next`] goes on. It is `None` after the last writes.
    pub(super) next: Option<u64>,
}

pub fn damaged(cause: impl std::fmt::Display) -> PeerError {
    PeerError::Refused(format!("has a damaged copy of the log ({cause})"))
}

impl Sealed {
    /// Returns the next writes, in the order of their offsets. Even an empty log has one message,
    /// which tells the disk's size.
    pub async fn read_next(&mut self, services: &Services) -> Result<Option<Writes>, PeerError> {
        let Some(from) = self.next.take() else { return Ok(None) };
        let (size_bytes, mut batch) = (self.state.session.size_bytes, Batch::default());
        for part in self.log.plan(from..size_bytes, PARTS_AT_ONCE).0 {
            self.next = Some(part.bytes.end).filter(|&end| end < size_bytes);
            part.extent.into_iter().for_each(|extent| batch.push(part.bytes.start, extent));
            if batch.is_full() {
                break;
            }
        }
        services
            .blocking(move || batch.read(size_bytes, Wait::Yes))
            .await
            .map(Some)
            .map_err(damaged)
    }

    /// Reads and checks the whole log.
    pub async fn verify(&mut self, services: &Services) -> Result<(), PeerError> {
        while self.read_next(services).await?.is_some() {}
        self.next = Some(0);
        Ok(())
    }

    /// Gives the folder `dir` the log's files under second names.
    pub async fn link_into(&self, services: &Services, dir: &Path) -> io::Result<()> {
        let (log, dir) = (self.log.clone(), dir.to_owned());
        services.blocking(move || log.link_into(&dir)).await
    }
}
