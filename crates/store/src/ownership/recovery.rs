//! Finding out whether a writer that was replaced may still have the last copy of its flushed writes.

use mica_format::record::{RecordId, RecordKind};

use super::Claim;
use crate::{Result, Store};

/// What the later owners of a disk have of the writes that an earlier one has flushed.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// They may lack some.
    None,
    /// The taker has read them from the mirror. If it is the mirror, its SSD has the only other copy.
    Unsaved,
    /// They are as safe as the later owner's own flushed writes. Only without a mirror is that one SSD.
    Complete,
}

impl Claim {
    #[doc(hidden)]
    pub async fn recovery(&self, store: &Store) -> Result<Recovery> {
        let mut later = self.later_commits(store).await?;
        later.sort_by_key(RecordId::point);
        // These are the session that has the writes, and the first commit that no longer needs it.
        let (mut inherited, mut saved_by) = (None, None::<RecordId>);
        for id in later {
            let is_takeover = id.kind == RecordKind::Takeover;
            if !is_takeover && (inherited.is_none() || saved_by.is_some()) {
                continue;
            }
            let stored = store.stored_record(self.subject(), &id).await?;
            let follows = stored.record.follows;
            if !is_takeover {
                saved_by = Some(id).filter(|_| stored.session != inherited);
            } else if follows.is_some_and(|it| it.writer == self.writer()) {
                (inherited, saved_by) = (stored.session, None);
            } else if follows.zip(saved_by).is_some_and(|(it, saved)| it.point() >= saved.point()) {
                break;
            } else if inherited.is_some() {
                // This takeover has voided any such commit. Without the session, it has lost the writes.
                (inherited, saved_by) = (inherited.filter(|it| stored.session == Some(*it)), None);
            }
        }
        Ok(match (inherited, saved_by) {
            (None, _) => Recovery::None,
            (Some(_), None) => Recovery::Unsaved,
            (Some(_), Some(_)) => Recovery::Complete,
        })
    }
}
