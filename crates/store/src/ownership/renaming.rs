//! The last step of a rename, which any node may take: removing the mark from the new name.

use std::time::Duration;

use mica_format::Id;
use mica_format::record::{Record, RecordId, RecordKind};
use mica_format::rename::{UnfinishedRename, without_mark};

use super::origin::has_lost;
use crate::gc_lists::WEEK;
use crate::{Claim, Error, Head, Result, Store, Subject};

impl Store {
    /// Lets the disk be written under its new name, whose state is the `marked` commit. It returns
    /// `None` if the old name has not given the disk up.
    ///
    /// It needs no claim, so a node that dies here holds nothing. The record depends only on the
    /// marked one, so all who send it send the same bytes.
    pub(crate) async fn finish_rename(
        &self,
        subject: &Subject,
        marked: RecordId,
    ) -> Result<Option<Head>> {
        let (record, _) = self.record(subject, &marked).await?;
        let Some(contents) = record.contents.clone() else { return Ok(None) };
        let Some(rename) = UnfinishedRename::of(&contents) else { return Ok(None) };
        if !self.has_given_up(&rename, contents.uuid).await? {
            return Ok(None);
        }
        // A writer that still holds the name would number its next record itself.
        if marked.kind != RecordKind::Release {
            return Err(Error::Contended(subject.clone()));
        }
        let sequence = marked.sequence.saturating_add(rename.pending_records).saturating_add(1);
        let id = RecordId { sequence, ..marked };
        // It follows what the marked commit follows, and so takes that one's place in the history.
        let record = Record { contents: Some(without_mark(contents)), ..record };
        Claim::put_record(&self.patient(), subject, id, record.clone()).await?;
        Ok(Head::of(id, record))
    }

    /// Whether the old name has stopped being the disk `uuid` for good.
    async fn has_given_up(&self, rename: &UnfinishedRename, uuid: Id) -> Result<bool> {
        let old = Subject::disk(&rename.old_name);
        let listing = self.listing(&old).await?;
        if let Some(state) = listing.live_state() {
            let contents = self.record(&old, &state).await?.0.contents;
            if contents.is_some_and(|contents| contents.uuid == uuid) {
                return Ok(false);
            }
        } else {
            // A node that has claimed the name without seeing the tombstone may still void it.
            for claim in listing.open_claims().collect::<Vec<_>>() {
                let follows = self.record(&old, &claim).await?.0.follows;
                if follows.is_some_and(|base| base.kind != RecordKind::Tombstone) {
                    return Err(Error::Contended(old));
                }
            }
        }
        // The disk may have left in another way, after the rename had failed. Once the store can no
        // longer tell, the marked disk is kept, since it may be the only one.
        let age = Duration::from_millis(self.host().wall_ms().saturating_sub(rename.began_ms));
        Ok(age >= WEEK / 2 || !has_lost(self, &old, &rename.tombstone).await?)
    }
}
