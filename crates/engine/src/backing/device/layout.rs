//! Finds the volumes within a device: partitions, LVM's logical volumes, and the payload of LUKS.
//!
//! The result only chooses which pages to fingerprint. A start that is no volume's does no harm,
//! so nothing is validated beyond what keeps the reads small.

use mica_format::SECTOR_BYTES;

use crate::files::Drive;

/// Bounds the size of a disk's state, and the reads at a restart.
const MAX_VOLUMES: usize = 32;
/// Where partitioning tools and LVM put the first volume.
const USUAL_START: u64 = 1 << 20;
pub const BTRFS_SUPERBLOCK_AT: u64 = 64 << 10;
const MAX_METADATA_BYTES: u64 = 4 << 20;

/// The offsets at which the volumes start, other than the device itself. It waits for the device.
pub fn volume_starts(drive: &dyn Drive) -> Vec<u64> {
    let mut starts = vec![0];
    let mut next = 0;
    while let Some(&start) = starts.get(next) {
        let volume = Volume { drive, start };
        for inner in volume.inner_starts().into_iter().filter_map(|at| start.checked_add(at)) {
            if inner < drive.size_bytes() && !starts.contains(&inner) && starts.len() <= MAX_VOLUMES
            {
                starts.push(inner);
            }
        }
        next += 1;
    }
    starts.split_off(1)
}

/// All of its offsets count from its own start.
struct Volume<'a> {
    drive: &'a dyn Drive,
    start: u64,
}

impl Volume<'_> {
    /// Returns fewer bytes at the end of the device.
    fn read(&self, at: u64, len: u64) -> Option<Vec<u8>> {
        let at = self.start.checked_add(at)?;
        let left = self.drive.size_bytes().checked_sub(at)?;
        let mut bytes = vec![0; len.min(left).min(MAX_METADATA_BYTES) as usize];
        self.drive.read(&mut bytes, at).ok().map(|()| bytes)
    }

    fn inner_starts(&self) -> Vec<u64> {
        let head = self.read(0, 8192).unwrap_or_default();
        let tables = [self.gpt(&head), self.mbr(&head), self.lvm(&head), self.luks(&head)];
        tables.into_iter().flatten().flatten().chain(self.unlisted_filesystem()).collect()
    }

    fn gpt(&self, head: &[u8]) -> Option<Vec<u64>> {
        let sector = [512, 4096].into_iter().find(|&at| has(head, at, b"EFI PART"))?;
        let (header, sector) = (&head[sector..], sector as u64);
        let (count, entry_bytes) = (le32(header, 80)?, le32(header, 84)?.max(128));
        let entries = self.read(le64(header, 72)?.checked_mul(sector)?, count * entry_bytes)?;
        let used = entries.chunks_exact(entry_bytes as usize).filter(|it| it[..16] != [0; 16]);
        Some(used.filter_map(|entry| le64(entry, 32)?.checked_mul(sector)).collect())
    }

    fn mbr(&self, head: &[u8]) -> Option<Vec<u64>> {
        let sector = self.drive.sector_bytes();
        let (mut sectors, extended) = mbr_entries(head)?;
        // Each table in the chain of an extended partition names one partition, and the next table.
        let mut table = extended;
        while let Some(at) = table.filter(|_| sectors.len() < MAX_VOLUMES)
            && let Some((logical, next)) = mbr_entries(&self.read(at * sector, 512)?)
            && !logical.is_empty()
        {
            sectors.extend(logical.iter().map(|first| at + first));
            table = extended.zip(next).map(|(extended, next)| extended + next);
        }
        Some(sectors.iter().map(|first| first * sector).collect())
    }

    fn lvm(&self, head: &[u8]) -> Option<Vec<u64>> {
        let label = head.chunks(512).take(4).find(|sector| has(sector, 0, b"LABELONE"))?;
        // Pairs of offset and size: one data area, an empty pair, and then the metadata areas.
        let areas = label.get(le32(label, 20)? as usize + 40..)?;
        let data_at = le64(areas, 0)?;
        let logical = le64(areas, 32).and_then(|at| self.logical_volumes(at)).unwrap_or_default();
        Some(logical.into_iter().chain([0]).filter_map(|at| data_at.checked_add(at)).collect())
    }

    /// The segments that the metadata area at `area_at` lists, as offsets in the data area.
    fn logical_volumes(&self, area_at: u64) -> Option<Vec<u64>> {
        let header = self.read(area_at, 512)?;
        let text = self.read(area_at.checked_add(le64(&header, 40)?)?, le64(&header, 48)?)?;
        let text = String::from_utf8_lossy(&text);
        let lines = || text.lines().map(str::trim);
        let extent_sectors = lines().find_map(|line| line.strip_prefix("extent_size = "))?;
        let extent_bytes = extent_sectors.parse::<u64>().ok()?.checked_mul(SECTOR_BYTES)?;
        // Such a line reads `"pv0", 25`.
        let segment = |line: &str| {
            let (_, extent) = line.strip_prefix("\"pv")?.split_once(", ")?;
            extent.trim_end_matches(',').parse::<u64>().ok()?.checked_mul(extent_bytes)
        };
        Some(lines().filter_map(segment).collect())
    }

    /// The payload is encrypted, so a logical volume within it can only be guessed at.
    fn luks(&self, head: &[u8]) -> Option<Vec<u64>> {
        let payload_at = if has(head, 0, b"LUKS\xba\xbe\0\x01") {
            u64::from(u32::from_be_bytes(field(head, 104)?)) * SECTOR_BYTES
        } else if has(head, 0, b"LUKS\xba\xbe\0\x02") {
            let json = self.read(4096, u64::from_be_bytes(field(head, 8)?).checked_sub(4096)?)?;
            let json = json.split(|&byte| byte == 0).next()?;
            let metadata: serde_json::Value = serde_json::from_slice(json).ok()?;
            metadata["segments"]["0"]["offset"].as_str()?.parse().ok()?
        } else {
            return None;
        };
        Some(vec![payload_at, payload_at.checked_add(USUAL_START)?])
    }

    /// A filesystem that no table lists can still be mounted, by its offset.
    fn unlisted_filesystem(&self) -> Option<u64> {
        const SIGNATURES: [(usize, &[u8]); 4] = [
            (1080, b"\x53\xef"),
            (0, b"XFSB"),
            (BTRFS_SUPERBLOCK_AT as usize + 64, b"_BHRfS_M"),
            (510, b"\x55\xaa"),
        ];
        let head = (self.start == 0).then(|| self.read(USUAL_START, 68 << 10))??;
        SIGNATURES.iter().any(|(at, magic)| has(&head, *at, magic)).then_some(USUAL_START)
    }
}

/// The first sectors of a table's ordinary partitions, and of its extended one.
fn mbr_entries(table: &[u8]) -> Option<(Vec<u64>, Option<u64>)> {
    let entries = table.get(446..510).filter(|_| has(table, 510, b"\x55\xaa"))?;
    let (mut ordinary, mut extended) = (Vec::new(), None);
    for entry in entries.chunks(16).filter(|entry| matches!(entry[0], 0 | 0x80)) {
        match entry[4] {
            // It is unused, or only protects a GPT.
            0 | 0xee => {}
            0x05 | 0x0f | 0x85 => extended = le32(entry, 8),
            _ => ordinary.extend(le32(entry, 8)),
        }
    }
    Some((ordinary, extended))
}

fn has(bytes: &[u8], at: usize, magic: &[u8]) -> bool {
    bytes.get(at..).is_some_and(|rest| rest.starts_with(magic))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn le32(bytes: &[u8], at: usize) -> Option<u64> {
    field(bytes, at).map(u32::from_le_bytes).map(u64::from)
}

fn le64(bytes: &[u8], at: usize) -> Option<u64> {
    field(bytes, at).map(u64::from_le_bytes)
}
