//! Continuing a claim that its owner has handed over. `docs/design/moves.md` states the protocol.

use mica_format::mirror::HandOver;
use mica_format::record::{Holder, RecordId};

use super::records::StoredRecord;
use crate::{Claim, Error, Head, Result, Store, Subject};

/// What a commit means to a node that waits for the disk.
pub enum Arrival {
    /// It hands the disk to that node, and it counts.
    HandedOver(Box<Received>),
    HeldBy(Holder),
}

/// What a hand-over record gives the node that it names.
pub struct Received {
    pub claim: Claim,
    pub head: Head,
    pub hand_over: HandOver,
}

impl Store {
    /// Reads the commit `id`, which must have been written already. For a hand-over to `holder`, it
    /// fails with [`Error::Fenced`] unless that is the state, and no other writer has come.
    #[doc(hidden)]
    pub async fn accept(&self, disk: &Subject, id: RecordId, holder: &Holder) -> Result<Arrival> {
        let mut claim = Claim::handed_over(disk, id, holder);
        // A guest waits for this, so the ownership check does not wait for the record.
        let (stored, confirmed) =
            tokio::join!(biased; self.stored_record(disk, &id), claim.confirm(self, None));
        let StoredRecord { record, features, session, hand_over, .. } = stored?;
        let Some(hand_over) = hand_over.filter(|_| record.holder.node == holder.node) else {
            return Ok(Arrival::HeldBy(record.holder));
        };
        confirmed?;
        features.check_write().map_err(Error::format(&disk.to_string()))?;
        let head = Head::of(id, record).ok_or_else(|| Error::NotFound(disk.clone()))?;
        claim.continue_from(&head, session);
        Ok(Arrival::HandedOver(Box::new(Received { claim, head, hand_over })))
    }

    /// Returns the hand-over in the commit `id`, if it has one.
    #[doc(hidden)]
    pub async fn hand_over_at(&self, disk: &Subject, id: RecordId) -> Result<Option<HandOver>> {
        Ok(self.stored_record(disk, &id).await?.hand_over)
    }
}
