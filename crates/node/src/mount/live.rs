//! What a snapshot and a resize do to a disk that the kernel has in use.

use std::process::Stdio;
use std::sync::Arc;

use mica_engine::{Block, Disk};
use mica_format::Name;
use mica_store::{Head, Subject};
use tokio::process::Child;

use super::filesystem::Filesystem;
use super::table;
use crate::Result;
use crate::api::types::Frontend;
use crate::device::Place;
use crate::helper::Job;
use crate::node::Node;

impl Node {
    /// Has the kernel write out what it still holds of the disk.
    pub(crate) async fn flush_device(&self, name: &Name) -> Result<()> {
        let Some(place) = self.place_of(name) else { return Ok(()) };
        table::on(&place).pop().map_or(Job::FlushDevice(place.path), Job::Flush).run().await
    }

    /// Commits the disk while its filesystem is clean. `None` if none is mounted here.
    pub(crate) async fn commit_frozen(&self, disk: Option<Arc<Disk>>) -> Result<Option<Head>> {
        let Some(disk) = disk.filter(|disk| !disk.is_read_only()) else { return Ok(None) };
        disk.check_running()?;
        // So most of what a freeze has to write is written before anyone waits for it.
        let _ = self.flush_device(disk.name()).await;
        let mount = self.place_of(disk.name()).and_then(|place| table::on(&place).pop());
        let Some(entry) = mount else { return Ok(None) };
        let mut helper = None;
        let freeze = async {
            // A commit is one instant even without it, from which the filesystem's journal recovers.
            let frozen = Job::Freeze(entry).start::<()>(Stdio::piped()).await;
            let frozen = frozen.inspect_err(|error| tracing::warn!("{error}"));
            helper = frozen.ok().map(|((), helper)| helper);
            helper.as_mut().and_then(|helper: &mut Child| helper.stdin.take())
        };
        let committed = disk.sync_at(freeze).await;
        if let Some(mut helper) = helper {
            let _ = helper.wait().await;
        }
        Ok(Some(committed?))
    }

    /// Lets the guest see a disk that has grown. Returns what is left for the user to do.
    pub(crate) async fn announce_size(&self, disk: &Arc<Disk>) -> Option<String> {
        let name = disk.name();
        let _turn = self.turn(Subject::disk(name)).await;
        let Some(place) = self.place_of(name) else {
            return Some("NBD clients see the new size when they connect again.".into());
        };
        if place.size_bytes() < disk.size_bytes() {
            if place.frontend == Frontend::Loop {
                if let Err(error) = (Job::GrowLoop { path: place.path.clone() }).run::<()>().await {
                    return Some(format!(
                        "The device keeps its size until it is attached again: {error}"
                    ));
                }
            } else if self.withdraw_offer(name).await.is_ok() {
                self.offer_again(disk).await;
                return None;
            } else {
                return Some(format!(
                    "A ublk device keeps its size while it is in use. Unmount and mount disk \"{name}\", which grows its filesystem too, or detach and attach it."
                ));
            }
        }
        grow_filesystem(name, &place).await
    }
}

/// Returns what is left for the user to do.
pub(super) async fn grow_filesystem(name: &Name, place: &Place) -> Option<String> {
    let entry = table::on(place).into_iter().next()?;
    let Ok(filesystem) = entry.filesystem.parse::<Filesystem>() else {
        return Some(format!("Grow the {} filesystem with its own tool.", entry.filesystem));
    };
    let error = filesystem.grow(&place.path, &entry.dir).await.err()?;
    let device = place.path.display();
    Some(match filesystem {
        Filesystem::Ext4 => format!(
            "The filesystem has not grown: {error} To grow it offline, unmount disk \"{name}\", attach it, and run `e2fsck -f {device}` and `resize2fs {device}`."
        ),
        _ => format!(
            "The filesystem has not grown: {error} Mend that, and run `mica disk resize` again."
        ),
    })
}
