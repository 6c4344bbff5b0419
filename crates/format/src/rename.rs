//! The mark on a disk's new name while a rename is unfinished.

use crate::Name;
use crate::record::{Contents, RecordId};

pub const SETTING: &str = "unfinished-rename";

/// Nobody may write to a disk that has this mark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnfinishedRename {
    pub old_name: Name,
    /// The record that deletes the old name. The rename takes effect once that counts.
    pub tombstone: RecordId,
    pub began_ms: u64,
    /// How many pending records may follow the marked commit.
    pub pending_records: u64,
}

impl UnfinishedRename {
    pub fn of(contents: &Contents) -> Option<Self> {
        let mut words = contents.settings.get(SETTING)?.split(' ');
        Some(Self {
            old_name: words.next()?.parse().ok()?,
            tombstone: RecordId::from_file_name(words.next()?)?,
            began_ms: words.next()?.parse().ok()?,
            pending_records: words.next()?.parse().ok()?,
        })
    }

    pub fn mark(&self, contents: &mut Contents) {
        let Self { old_name, tombstone, began_ms, pending_records } = self;
        let value = format!("{old_name} {} {began_ms} {pending_records}", tombstone.file_name());
        contents.settings.insert(SETTING.into(), value);
    }
}

pub fn is_unfinished(contents: &Contents) -> bool {
    contents.settings.contains_key(SETTING)
}

pub fn without_mark(mut contents: Contents) -> Contents {
    contents.settings.remove(SETTING);
    contents
}
