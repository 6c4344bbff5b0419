//! What a disk's quota means for its commits.

use crate::record::Contents;

pub const SETTING: &str = "quota";

/// Whether the disk's first commit has to stay. That has the root of a fork's source, and the quota
/// applies to what differs from it.
pub fn needs_first_commit(contents: &Contents) -> bool {
    contents.parent.is_some() && contents.settings.contains_key(SETTING)
}
