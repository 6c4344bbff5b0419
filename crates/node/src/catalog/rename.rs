//! Renaming a disk.

use mica_api::ErrorKind;
use mica_format::Name;
use mica_store::{Renamed, Subject};

use super::{Catalog, Changed};
use crate::failure::{Failure, Result};

pub async fn rename(catalog: &Catalog, old: &Name, new: &Name) -> Result<Changed> {
    let engine = catalog.storage.lock(&[Subject::disk(old), Subject::disk(new)]).await;
    // A mount that is suspended, or waits for the next boot, would look for the old name.
    if let Some(record) = catalog.filesystems.record(old) {
        return Err(Failure::worded(ErrorKind::Conflict, |to| {
            let (dir, unmount) = (record.dir.display(), to.on_disk("unmount", old));
            format!("this node mounts disk \"{old}\" on {dir}. Use {unmount} first.")
        }));
    }
    let Renamed { head, epoch_shift, has_left_history } = match engine.rename(old, new).await {
        Err(mica_engine::Error::Store(error)) if error.is_transient() => {
            let remedy = "One of the two names has the disk. Repeat the rename to finish it.";
            return Err(Failure::from(error).followed_by(remedy));
        }
        renamed => renamed?,
    };
    let renumbered = (epoch_shift > 0).then(|| {
        format!(
            "The name \"{new}\" was used before, so the first number of each restore point has grown by {epoch_shift}. Their times are the same."
        )
    });
    let left = has_left_history.then(|| {
        format!(
            "The name \"{old}\" keeps the history too, as a deleted disk, because of a takeover in the last 7 days or a damaged commit."
        )
    });
    let note =
        renumbered.into_iter().chain(left).reduce(|first, second| format!("{first} {second}"));
    Ok(Changed { note, ..Changed::unheld(Subject::disk(new), head) })
}
