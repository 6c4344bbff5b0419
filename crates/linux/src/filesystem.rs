//! The filesystems that mica makes, recognises and grows.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Result, programs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filesystem {
    Ext4,
    Xfs,
    Btrfs,
}

impl Filesystem {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Xfs, Self::Btrfs];

    /// Returns the name by which the kernel knows it.
    pub fn name(self) -> &'static str {
        ["ext4", "xfs", "btrfs"][self as usize]
    }

    /// Formats a blank device. That needs no discard, and the store's redundancy makes a second
    /// copy of the metadata needless.
    pub async fn make(self, device: &Path) -> Result<()> {
        let options: &[&str] = match self {
            Self::Ext4 => &["-q", "-b", "4096", "-E", "nodiscard,lazy_journal_init=1"],
            Self::Xfs => &["-q", "-K", "-s", "size=4096"],
            Self::Btrfs => &["-q", "-K", "-m", "single"],
        };
        let arguments = options.iter().map(Path::new).chain([device]);
        programs::run(&format!("mkfs.{}", self.name()), arguments).await.map(drop)
    }

    /// Grows the filesystem to the size of its device, while it is mounted on `dir`.
    pub async fn grow(self, device: &Path, dir: &Path) -> Result<()> {
        let grown = match self {
            Self::Ext4 => programs::run("resize2fs", [device]).await,
            Self::Xfs => programs::run("xfs_growfs", [dir]).await,
            Self::Btrfs => {
                let words = ["filesystem", "resize", "max"].map(Path::new);
                programs::run("btrfs", words.into_iter().chain([dir])).await
            }
        };
        grown.map(drop)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub filesystem: Filesystem,
    /// How much of the device the filesystem takes.
    pub size_bytes: u64,
}

impl Superblock {
    /// The superblocks of all three filesystems lie within this many bytes from the start.
    pub const HEAD_BYTES: u64 = 68 << 10;

    /// Looks for a superblock in the first bytes of a device.
    pub fn parse(mut head: Vec<u8>) -> Option<Self> {
        head.resize(Self::HEAD_BYTES as usize, 0);
        let big = |at: usize, len| {
            head[at..][..len].iter().fold(0, |it, &byte| it << 8 | u64::from(byte))
        };
        let little = |at: usize, len| big(at, len).swap_bytes() >> (64 - 8 * len);
        let (filesystem, size_bytes) = if head.starts_with(b"XFSB") {
            (Filesystem::Xfs, big(4, 4).saturating_mul(big(8, 8)))
        } else if head[0x10040..].starts_with(b"_BHRfS_M") {
            (Filesystem::Btrfs, little(0x100d1, 8))
        } else if little(0x438, 2) == 0xef53 {
            let has_64_bits = little(0x460, 4) & 0x80 != 0;
            let blocks = little(0x404, 4) | if has_64_bits { little(0x550, 4) << 32 } else { 0 };
            (Filesystem::Ext4, blocks.saturating_mul(1024 << little(0x418, 4).min(6)))
        } else {
            return None;
        };
        Some(Self { filesystem, size_bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &[(usize, &[u8])]) -> Option<(Filesystem, u64)> {
        let mut head = vec![0; Superblock::HEAD_BYTES as usize];
        fields.iter().for_each(|(at, bytes)| head[*at..][..bytes.len()].copy_from_slice(bytes));
        Superblock::parse(head).map(|found| (found.filesystem, found.size_bytes))
    }

    #[test]
    fn superblock_gives_the_filesystem_and_its_size() {
        let xfs = parse(&[(0, b"XFSB"), (6, &[0x10]), (15, &[3])]);
        assert_eq!(xfs, Some((Filesystem::Xfs, 3 * 4096)));
        let btrfs = parse(&[(0x10040, b"_BHRfS_M"), (0x100d4, &[1])]);
        assert_eq!(btrfs, Some((Filesystem::Btrfs, 1 << 24)));
        let ext4 = |features| {
            let magic = (0x438, &[0x53, 0xef][..]);
            parse(&[magic, (0x404, &[5]), (0x418, &[2]), (0x550, &[1]), (0x460, &[features])])
        };
        assert_eq!(ext4(0), Some((Filesystem::Ext4, 5 * 4096)));
        assert_eq!(ext4(0x80), Some((Filesystem::Ext4, ((1 << 32) + 5) * 4096)));
        assert_eq!(Superblock::parse(b"short".into()), None);
    }
}
