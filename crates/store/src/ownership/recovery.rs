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
    /// They are in the store, or on a later owner and its new mirror.
    Complete,
}

impl Claim {
    #[doc(hidden)]
    pub async fn recovery(&self, store: &Store) -> Result<Recovery> {
        let (subject, folder) = (self.subject(), self.subject().folder());
        let objects = store.client.list_objects(&folder).await?;
        let ids =
            objects.iter().filter_map(|it| RecordId::from_file_name(it.key.strip_prefix(&folder)?));
        let mut later: Vec<_> = ids.filter(|id| self.is_replaced_by(id)).collect();
        later.sort_by_key(RecordId::point);
        let mut inherited = None;
        for id in later {
            let is_takeover = id.kind == RecordKind::Takeover;
            if inherited.is_none() && !is_takeover {
                continue;
            }
            let stored = store.stored_record(subject, &id).await?;
            let follows_this = stored.record.follows.is_some_and(|it| it.writer == self.writer());
            match inherited {
                _ if is_takeover && follows_this => inherited = stored.session,
                None => {}
                _ if stored.session == inherited => {}
                // This taker has gone on without the session, and so has accepted a loss.
                _ if is_takeover => return Ok(Recovery::None),
                _ => return Ok(Recovery::Complete),
            }
        }
        Ok(inherited.map_or(Recovery::None, |_| Recovery::Unsaved))
    }
}
