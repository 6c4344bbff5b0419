//! Finding out what a disk holds, and growing its filesystem.
//!
//! The disk is read through the engine and not through its device, so that a failed read cannot be
//! mistaken for zeros.

use std::time::Duration;

use mica_api::ErrorKind;
use mica_engine::{Block, Disk, IoError};
use mica_linux::block_device::BlockDevice;
use mica_linux::filesystem::{Filesystem, Superblock};
use mica_linux::mount_table;
use tokio::time::timeout;

use crate::failure::{Failure, Result};

/// A read waits for the store without limit, but a command must not.
const READ_PATIENCE: Duration = Duration::from_secs(20);

#[derive(PartialEq, Eq)]
pub enum Content {
    /// Every byte is known to be zero.
    Blank,
    Filesystem(Superblock),
    Other,
}

pub async fn examine(disk: &Disk) -> Result<Content> {
    let read = async {
        if is_unwritten_from(disk, 0).await? {
            return Ok::<_, IoError>(Content::Blank);
        }
        let head = disk.read(0, disk.size_bytes().min(Superblock::HEAD_BYTES) as usize).await?;
        Ok(Superblock::parse(head).map_or(Content::Other, Content::Filesystem))
    };
    let kind = match timeout(READ_PATIENCE, read).await {
        Ok(Ok(content)) => return Ok(content),
        Ok(Err(_)) => ErrorKind::Failed,
        Err(_) => ErrorKind::Unavailable,
    };
    let name = disk.name();
    let cause = disk.status().last_error.unwrap_or("the store does not answer.".into());
    Err(Failure::new(
        kind,
        format!("disk \"{name}\" cannot be read, so it was left as it is: {cause}"),
    ))
}

async fn is_unwritten_from(disk: &Disk, mut offset: u64) -> Result<bool, IoError> {
    while offset < disk.size_bytes() {
        let spans = disk.spans(offset, disk.size_bytes() - offset).await?;
        if spans.iter().any(|span| span.has_data) {
            return Ok(false);
        }
        offset += spans.iter().map(|span| span.len).sum::<u64>();
    }
    Ok(true)
}

/// Grows a mounted filesystem to the size of its device, unless there is data behind its end.
/// Returns what is left for the user to do.
pub async fn grow(disk: &Disk, device: &BlockDevice, found: Superblock) -> Option<String> {
    let (name, entry) = (disk.name(), mount_table::on(device).into_iter().next()?);
    let is_free = timeout(READ_PATIENCE, is_unwritten_from(disk, found.size_bytes)).await;
    if !matches!(is_free, Ok(Ok(true))) {
        return Some("The filesystem has not grown, since there may be data behind it. If that data is not needed, grow the filesystem with its own tool.".into());
    }
    let error = found.filesystem.grow(&device.path, &entry.dir).await.err()?;
    let path = device.path.display();
    Some(match found.filesystem {
        Filesystem::Ext4 => format!(
            "The filesystem has not grown: {error} To grow it offline, unmount disk \"{name}\", attach it, and run `e2fsck -f {path}` and `resize2fs {path}`."
        ),
        _ => format!("The filesystem has not grown: {error} Fix that, and resize the disk again."),
    })
}
