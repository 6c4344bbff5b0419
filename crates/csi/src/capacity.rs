//! Choosing a volume's size.

use mica_api::types::Filesystem;
use tonic::Status;

use crate::Result;
use crate::spec::CapacityRange;

const SECTOR_BYTES: u64 = 512;
const MAX_BYTES: u64 = 64 << 40;
const DEFAULT_BYTES: u64 = 1 << 30;

/// The sizes that a request accepts.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    least: u64,
    most: u64,
}

impl Capacity {
    pub fn parse(range: Option<&CapacityRange>) -> Result<Self> {
        let bounds = range.map_or([0, 0], |it| [it.required_bytes, it.limit_bytes]);
        match bounds.map(u64::try_from) {
            [Ok(least), Ok(0)] => Ok(Self { least, most: u64::MAX }),
            [Ok(least), Ok(most)] if least <= most => Ok(Self { least, most }),
            _ => Err(Status::invalid_argument(
                "a capacity range needs bounds that are not negative, and a limit that is at least what it requires.",
            )),
        }
    }

    pub fn allows(self, bytes: u64) -> bool {
        (self.least..=self.most).contains(&bytes)
    }

    /// Returns the size of a new, empty volume, which has room for its filesystem if it gets one.
    pub fn for_new(self, filesystem: Option<Filesystem>) -> Result<u64> {
        let smallest = match filesystem {
            None => SECTOR_BYTES,
            // In less, mkfs.ext4 leaves out the journal.
            Some(Filesystem::Ext4) => 8 << 20,
            Some(Filesystem::Btrfs) => 128 << 20,
            Some(Filesystem::Xfs) => 300 << 20,
        };
        let default = DEFAULT_BYTES.min(self.most - self.most % SECTOR_BYTES);
        self.at_least(if self.least == 0 { default.max(smallest) } else { smallest })
    }

    /// Returns the smallest size that is allowed, and that is not below `bytes`.
    pub fn at_least(self, bytes: u64) -> Result<u64> {
        let size = self.least.max(bytes).next_multiple_of(SECTOR_BYTES);
        let limit = self.most.min(MAX_BYTES);
        if size > limit {
            return Err(Status::out_of_range(format!(
                "the volume would have {size} bytes, and may have at most {limit}. A volume has whole sectors, up to 64 TiB, and is never smaller than its filesystem, its source or its present size."
            )));
        }
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(required_bytes: i64, limit_bytes: i64, filesystem: Option<Filesystem>) -> Option<u64> {
        let range = CapacityRange { required_bytes, limit_bytes };
        Capacity::parse(Some(&range)).and_then(|it| it.for_new(filesystem)).ok()
    }

    #[test]
    fn size_is_within_the_range_and_fits_the_filesystem() {
        assert_eq!([size(0, 0, None), size(1, 0, None)], [Some(1 << 30), Some(512)]);
        assert_eq!([size(0, 1500, None), size(513, 1000, None)], [Some(1024), None]);
        assert_eq!([size(i64::MAX, 0, None), size(-1, 0, None), size(2, 1, None)], [None; 3]);
        let xfs = Some(Filesystem::Xfs);
        assert_eq!([size(1, 0, xfs), size(1, 100 << 20, xfs)], [Some(300 << 20), None]);
    }
}
