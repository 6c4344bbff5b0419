//! Finding a volume's mounts in the kernel's table. That needs no answer from the volume itself.

use std::path::{Path, PathBuf};

use mica_api::Name;
use mica_api::types::DiskStatus;
use tonic::Status;

use crate::Result;

pub struct Mount {
    id: String,
    parent_id: String,
    /// The number of the filesystem's device, as `MAJOR:MINOR`.
    device: String,
    /// The file or folder of the filesystem that is mounted.
    root: PathBuf,
    pub path: PathBuf,
    source: PathBuf,
    pub is_read_only: bool,
}

impl Mount {
    fn parse(line: &str) -> Option<Self> {
        let (own, filesystem) = line.split_once(" - ")?;
        let [id, parent_id, device, root, path, options, ..] =
            own.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            id: id.into(),
            parent_id: parent_id.into(),
            device: device.into(),
            root: unescape(root),
            path: unescape(path),
            source: unescape(filesystem.split(' ').nth(1)?),
            is_read_only: options.split(',').any(|it| it == "ro"),
        })
    }

    /// Whether this is the disk's present device node, bound to another path.
    pub fn is_device_of(&self, disk: &DiskStatus) -> bool {
        let node = disk.path.as_deref().and_then(|path| path.strip_prefix("/dev").ok());
        node.is_some_and(|node| self.root == Path::new("/").join(node))
    }

    /// Whether this is a filesystem or a device node of the disk. It may be of a device that has
    /// died, whose node the kernel marks as deleted.
    pub fn has_name(&self, disk: &Name) -> bool {
        let node = self.source.strip_prefix("/dev/mica").or(self.root.strip_prefix("/mica"));
        let node = node.ok().and_then(|it| it.iter().next()?.to_str());
        node.is_some_and(|node| node.split('@').next() == Some(disk.as_str()))
    }

    /// Whether both show the same part of the same filesystem.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (&self.device, &self.root) == (&other.device, &other.root)
    }
}

/// The kernel writes these four characters as octal escapes.
fn unescape(field: &str) -> PathBuf {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    escapes.iter().fold(field.to_owned(), |text, (from, to)| text.replace(from, to)).into()
}

pub struct MountTable(Vec<Mount>);

impl MountTable {
    pub fn read() -> Result<Self> {
        let bytes = std::fs::read("/proc/self/mountinfo")
            .map_err(|cause| Status::internal(format!("cannot read the mounts: {cause}.")))?;
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    fn parse(text: &str) -> Self {
        Self(text.lines().filter_map(Mount::parse).collect())
    }

    /// Returns the topmost mount on the path.
    pub fn at(&self, path: &Path) -> Option<&Mount> {
        self.0.iter().rfind(|mount| mount.path == path)
    }

    /// Returns the mount on the path, if it is the disk's filesystem, and that is alive.
    pub fn filesystem_at(&self, path: &Path, disk: &DiskStatus) -> Option<&Mount> {
        let first = Path::new(disk.mountpoint.as_ref()?);
        self.at(path).filter(|mount| match self.at(first) {
            Some(first) => first.device == mount.device,
            None => Some(&mount.source) == disk.path.as_ref(),
        })
    }

    /// Returns a path that the disk is published on, if there is one.
    pub fn published(&self, disk: &DiskStatus, staging: &Path) -> Option<&Path> {
        let staged = self.filesystem_at(staging, disk);
        let staging = staged.map(|mount| self.covered_by(mount));
        let is_of_disk = |mount: &&Mount| {
            mount.is_device_of(disk) || staged.is_some_and(|it| it.device == mount.device)
        };
        let mut mounts = self.0.iter().filter(is_of_disk);
        mounts.find(|mount| staging != Some(self.covered_by(mount))).map(|it| it.path.as_path())
    }

    /// Returns the filesystem and the file that a mount covers. If a shared folder is visible on two
    /// paths, each mount in it appears twice, and both cover the same.
    fn covered_by<'a>(&'a self, mount: &'a Mount) -> (&'a str, PathBuf) {
        let parent = self.0.iter().find(|it| it.id == mount.parent_id).unwrap_or(mount);
        let below = mount.path.strip_prefix(&parent.path).unwrap_or(&mount.path);
        (&parent.device, parent.root.join(below))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAGED: &str = r"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 8:1 /data/k /k rw shared:1 - ext4 /dev/sda1 rw
3 2 7:0 / /k/a\040b rw shared:2 - ext4 /dev/mica/d rw
4 1 7:0 / /data/k/a\040b rw shared:2 - ext4 /dev/mica/d rw
5 1 0:6 /mica/d//deleted /old rw - devtmpfs udev rw";

    #[test]
    fn propagated_copy_and_dead_device_are_not_taken_for_a_publish() {
        let disk = serde_json::json!({
            "name": "d", "state": "attached", "size": 0, "unsaved_bytes": 0, "staged_bytes": 0,
            "unsaved_age_seconds": 0, "unsaved_age_ms": 0, "ephemeral": false,
            "path": "/dev/mica/d", "mountpoint": "/data/k/a b",
        });
        let (disk, staging) = (serde_json::from_value(disk).unwrap(), Path::new("/k/a b"));
        let table = MountTable::parse(STAGED);
        assert!(table.filesystem_at(staging, &disk).is_some());
        assert_eq!(table.published(&disk, staging), None);
        let old = table.at("/old".as_ref()).unwrap();
        assert!(old.has_name(&"d".parse().unwrap()) && !old.has_name(&"e".parse().unwrap()));

        let table =
            MountTable::parse(&format!("{STAGED}\n6 2 7:0 / /k/t ro - ext4 /dev/mica/d rw"));
        assert_eq!(table.published(&disk, staging), Some("/k/t".as_ref()));
    }
}
