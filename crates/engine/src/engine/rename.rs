//! Renaming a disk, and what has to hold for that.

use mica_format::Name;
use mica_format::record::Contents;
use mica_store::{Rename, Renamed, Subject};

use super::Engine;
use crate::settings::check_not_member;
use crate::{Error, Result};

impl Engine {
    /// Moves a detached disk and its history to another name. After a failure one of the two names
    /// has the disk, and repeating the call finishes the rename.
    #[doc(hidden)]
    pub async fn rename(&self, old: &Name, new: &Name) -> Result<Renamed> {
        self.check_renamable(old, new, None)?;
        let (from, to, journal) = (Subject::disk(old), Subject::disk(new), &self.services.journal);
        let (leaving, arriving) = (journal.begin_on(&from).await, journal.begin_on(&to).await);
        let rename = Rename {
            old: &from,
            old_store: &leaving.store,
            new: &to,
            new_store: &arriving.store,
            holder: self.holder(),
        };
        let allow = |contents: &Contents| self.check_renamable(old, new, Some(contents));
        let renamed = Box::pin(rename.run(allow)).await?;
        crate::warm::unpin(&self.services, &from).await?;
        Ok(renamed)
    }

    /// This runs before the first request, and again with the disk's contents once it is claimed.
    fn check_renamable(&self, old: &Name, new: &Name, contents: Option<&Contents>) -> Result<()> {
        if old == new {
            return Err(Error::Invalid(format!("disk \"{old}\" has that name. Choose another.")));
        }
        if self.is_on_device(old) {
            return Err(Error::Invalid(format!(
                "disk \"{old}\" is on a local device, and cannot be renamed. Delete it, which leaves the device as it is, and create it under the new name."
            )));
        }
        contents.map_or(Ok(()), |contents| check_not_member(old, contents, "renamed"))?;
        self.check_detached(old)?;
        self.check_free_on_node(new)
    }
}
