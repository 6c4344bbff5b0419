//! The kernel's table of mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::device::{Place, parse_number};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub dir: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    number: u64,
    /// The folder in `/proc` of the process that sees it.
    pub process: PathBuf,
}

impl Entry {
    /// btrfs shows a number of its own instead of its device's.
    pub fn is_on(&self, place: &Place) -> bool {
        let is_source =
            || self.source == place.path || self.source == Path::new("/dev").join(&place.name);
        self.number == place.number
            || (self.filesystem == "btrfs" && is_source() && has_btrfs(place))
    }

    fn parse(line: &[u8], process: &Path) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let separator = fields.iter().skip(6).position(|field| field == b"-")? + 6;
        let text = |index: usize| std::str::from_utf8(fields.get(index)?).ok();
        Some(Self {
            process: process.into(),
            id: text(0)?.parse().ok()?,
            number: parse_number(text(2)?)?,
            dir: unescape(fields[4]),
            filesystem: text(separator + 1)?.into(),
            source: unescape(fields.get(separator + 2)?),
        })
    }
}

/// A device that has died leaves its path to the next one.
fn has_btrfs(place: &Place) -> bool {
    let mut filesystems = std::fs::read_dir("/sys/fs/btrfs").into_iter().flatten().flatten();
    filesystems.any(|it| it.path().join("devices").join(&place.name).symlink_metadata().is_ok())
}

/// Spaces and the like are written in octal.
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

/// `process` is its folder in `/proc`.
pub fn of_process(process: &Path) -> Vec<Entry> {
    let bytes = std::fs::read(process.join("mountinfo")).unwrap_or_default();
    bytes.split(|&byte| byte == b'\n').filter_map(|line| Entry::parse(line, process)).collect()
}

/// Oldest first.
pub fn on(place: &Place) -> Vec<Entry> {
    read().into_iter().filter(|entry| entry.is_on(place)).collect()
}
