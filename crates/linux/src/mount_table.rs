//! The kernel's table of mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::block_device::{BlockDevice, parse_number};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub dir: PathBuf,
    /// The file or folder of the filesystem that is mounted.
    pub root: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    number: u64,
    /// The folder in `/proc` of the process that sees it.
    pub process: PathBuf,
}

impl Entry {
    /// btrfs shows a number of its own instead of its device's, so it is recognised by its source.
    pub fn is_on(&self, device: &BlockDevice) -> bool {
        let is_source = || {
            self.source == device.path || self.source == Path::new("/dev").join(&device.kernel_name)
        };
        self.number == device.number
            || (self.filesystem == "btrfs" && is_source() && has_btrfs(device))
    }

    fn parse(line: &[u8], process: &Path) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let separator = fields.iter().skip(6).position(|field| field == b"-")? + 6;
        let text = |index: usize| std::str::from_utf8(fields.get(index)?).ok();
        Some(Self {
            process: process.into(),
            id: text(0)?.parse().ok()?,
            number: parse_number(text(2)?)?,
            root: unescape(fields[3]),
            dir: unescape(fields[4]),
            filesystem: text(separator + 1)?.into(),
            source: unescape(fields.get(separator + 2)?),
        })
    }
}

/// Whether the device itself carries a mounted btrfs. Its path alone does not tell, because a device
/// that has died leaves its path to the next one.
fn has_btrfs(device: &BlockDevice) -> bool {
    let mut filesystems = std::fs::read_dir("/sys/fs/btrfs").into_iter().flatten().flatten();
    filesystems
        .any(|it| it.path().join("devices").join(&device.kernel_name).symlink_metadata().is_ok())
}

/// The kernel writes spaces, newlines and backslashes in a path as octal escapes.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let octal = || u8::from_str_radix(std::str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        let escaped = if byte == b'\\' { octal() } else { None };
        bytes.push(escaped.unwrap_or(byte));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

pub fn read() -> Vec<Entry> {
    of_process("/proc/self".as_ref())
}

/// Reads the mounts that a process sees. `process` is its folder in `/proc`.
pub(crate) fn of_process(process: &Path) -> Vec<Entry> {
    let bytes = std::fs::read(process.join("mountinfo")).unwrap_or_default();
    bytes.split(|&byte| byte == b'\n').filter_map(|line| Entry::parse(line, process)).collect()
}

/// Returns the device's mounts in this namespace, oldest first.
pub fn on(device: &BlockDevice) -> Vec<Entry> {
    read().into_iter().filter(|entry| entry.is_on(device)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_is_parsed_past_its_optional_fields_and_escapes() {
        let parse = |line: &[u8]| Entry::parse(line, "/proc/1".as_ref());
        let entry = parse(br"36 35 7:3 / /mnt/a\040b\x rw shared:1 - ext4 /dev/mica/d rw").unwrap();
        assert_eq!((entry.id, entry.number), (36, rustix::fs::makedev(7, 3)));
        assert_eq!((entry.dir, entry.source), (r"/mnt/a b\x".into(), "/dev/mica/d".into()));
        assert_eq!(entry.filesystem, "ext4");
        assert!(parse(b"").is_none() && parse(b"36 35 7:3 / /mnt rw -").is_none());
    }
}
