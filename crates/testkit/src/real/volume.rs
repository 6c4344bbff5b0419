//! A new filesystem on a loop device.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::script;

/// It is unmounted when it is dropped.
pub struct Volume {
    pub path: PathBuf,
    _dir: TempDir,
}

impl Volume {
    pub fn new(filesystem: &str, size: &str) -> Self {
        let dir = TempDir::with_prefix("mica-volume-").unwrap();
        let eager =
            if filesystem == "ext4" { "-E lazy_itable_init=0,lazy_journal_init=0" } else { "" };
        script(
            dir.path(),
            &format!(
                "truncate -s {size} image; mkfs.{filesystem} -q {eager} image; mkdir mnt; mount -o loop image mnt"
            ),
        );
        Self { path: dir.path().join("mnt"), _dir: dir }
    }

    /// As `df` has it, once all is written.
    pub fn used_bytes(&self) -> i64 {
        script(&self.path, "sync -f .; df -B1 --output=used . | tail -n1").parse().unwrap()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.path).status();
    }
}
