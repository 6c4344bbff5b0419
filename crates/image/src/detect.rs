//! Detecting a source's format from its first and last bytes.

use std::path::Path;

use crate::stream::Compression;
use crate::{Error, Result};

pub const SECTOR_BYTES: u64 = 512;
pub const CONVERT: &str = "qemu-img convert -O raw FILE image.raw";
const QCOW2: &[u8] = b"QFI\xfb";
const VHD: &[u8] = b"conectix";
const CPIO: &str = "mkdir tree && cpio -idm -D tree < FILE";
const RAW_HINT: &str = "If it is a raw disk after all, add --raw.";

/// Disk formats that must not be mistaken for raw. Each row has the offset of the magic bytes,
/// those bytes, the format's name, and the command that converts it.
const OTHER_DISKS: &[(usize, &[u8], &str, &str)] = &[
    (0, b"KDMV", "vmdk", CONVERT),
    (0, b"COWD", "vmdk", CONVERT),
    (0, b"# Disk DescriptorFile", "vmdk", CONVERT),
    (0, b"vhdxfile", "vhdx", CONVERT),
    (0, VHD, "dynamic vhd", CONVERT),
    (64, b"\x7f\x10\xda\xbe", "vdi", CONVERT),
    (0, b"WithoutFreeSpace", "parallels", CONVERT),
    (0, b"WithouFreSpacExt", "parallels", CONVERT),
    (0, b"QED\0", "qed", CONVERT),
    (0, b"QFI\xfb\0\0\0\x01", "qcow", CONVERT),
    (0, b"Bochs Virtual HD Image", "bochs", CONVERT),
    (0, b"\x3a\xff\x26\xed", "Android sparse", "simg2img FILE image.raw"),
    (0, b"VMA\0", "vma", "vma extract FILE disks"),
    (0, b"partclone-image", "partclone", "partclone.restore -W -s FILE -o image.raw"),
];

/// Archives and compressed files that mica does not unpack, in the same form.
const OTHER_ARCHIVES: &[(usize, &[u8], &str, &str)] = &[
    (0, b"\x5d\0\0", "lzma", "xz -dc FILE > image"),
    (0, b"\x04\x22\x4d\x18", "lz4", "lz4 -dc FILE > image"),
    (0, b"\x02\x21\x4c\x18", "lz4", "lz4 -dc FILE > image"),
    (0, b"LZIP", "lzip", "lzip -dc FILE > image"),
    (0, b"\x89LZO\0", "lzop", "lzop -dc FILE > image"),
    (0, b"\x1f\x9d\x90", "compress", "gzip -dc FILE > image"),
    (0, b"PK\x03\x04", "zip", "unzip FILE"),
    (0, b"7z\xbc\xaf\x27\x1c", "7z", "7z x FILE"),
    (0, b"Rar!\x1a\x07", "rar", "unrar x FILE"),
    (0, b"MSWIM\0", "wim", "wimapply FILE tree"),
    (0, b"070701", "cpio", CPIO),
    (0, b"070702", "cpio", CPIO),
    (0, b"070707", "cpio", CPIO),
    (0, b"!<arch>\ndebian", "deb", "dpkg-deb -x FILE tree"),
    (0, b"!<arch>\n", "ar", "ar x FILE"),
    (0, b"\xed\xab\xee\xdb", "rpm", "rpm2archive FILE"),
];

/// The first bytes of files that are given by mistake, or that a failed download leaves.
const NO_DISKS: &[(&[u8], &str)] = &[
    (b"\x7fELF", "a program or a kernel"),
    (b"#!/", "a script"),
    (b"%PDF-", "a PDF document"),
    (b"\x89PNG", "a picture"),
    (b"\xff\xd8\xff\xe0", "a picture"),
    (b"\xff\xd8\xff\xe1", "a picture"),
    (b"SQLite format 3\0", "a database"),
    (b"PGDMP", "a database dump"),
    (b"version https://git-lfs", "a Git LFS pointer"),
];

/// What a raw disk may have near its start: a partition table, ext4, XFS, btrfs, LVM, LUKS,
/// SquashFS, EROFS or ISO 9660.
const RAW_DISKS: &[(usize, &[u8])] = &[
    (510, b"\x55\xaa"),
    (1080, b"\x53\xef"),
    (0, b"XFSB"),
    (65600, b"_BHRfS_M"),
    (512, b"LABELONE"),
    (0, b"LUKS\xba\xbe"),
    (0, b"hsqs"),
    (1024, b"\xe2\xe1\xf5\xe0"),
    (32769, b"CD001"),
];
/// This many bytes are enough to detect every format here.
pub const HEAD_BYTES: u64 = 68 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Raw,
    Qcow2,
    Tar,
    Compressed(Compression),
}

fn has(head: &[u8], at: usize, magic: &[u8]) -> bool {
    head.get(at..).is_some_and(|rest| rest.starts_with(magic))
}

impl Format {
    /// Refuses formats that mica cannot read, and files that are obviously not disks.
    pub fn of(head: &[u8], path: &Path) -> Result<Self> {
        let first_sector = head.get(..SECTOR_BYTES as usize);
        // A tar starts with a file's name, which may look like anything.
        if first_sector.and_then(crate::tar::header_of).is_some() {
            return Ok(Self::Tar);
        }
        if let Some(compression) = Compression::of(head) {
            return Ok(Self::Compressed(compression));
        }
        let mut others = OTHER_DISKS.iter().chain(OTHER_ARCHIVES);
        if let Some((.., format, remedy)) = others.find(|(at, magic, ..)| has(head, *at, magic)) {
            return Err(convert_first(path, format, remedy));
        }
        if is_binary_cpio(head) {
            return Err(convert_first(path, "cpio", CPIO));
        }
        if let Some(what) = no_disk(head) {
            return Err(Error::usage(path, format!("is {what}, not a disk. {RAW_HINT}")));
        }
        Ok(match () {
            _ if has(head, 0, QCOW2) => Self::Qcow2,
            // The tar header is damaged, which the tar reader will report.
            _ if has(head, 257, b"ustar") => Self::Tar,
            _ => Self::Raw,
        })
    }
}

fn convert_first(path: &Path, format: &str, remedy: &str) -> Error {
    let remedy = command(remedy, path);
    Error::usage(
        path,
        format!("is in {format} format. Convert it first, with `{remedy}`. {RAW_HINT}"),
    )
}

/// Its magic number has only two bytes, so the first name must also end where the header says.
fn is_binary_cpio(head: &[u8]) -> bool {
    const HEADER_BYTES: usize = 26;
    let name_len = match (head.get(..2), head.get(20..22)) {
        (Some(b"\xc7\x71"), Some(&[low, high])) | (Some(b"\x71\xc7"), Some(&[high, low])) => {
            usize::from(u16::from_le_bytes([low, high]))
        }
        _ => return false,
    };
    name_len > 1 && head.iter().skip(HEADER_BYTES).position(|&it| it == 0) == Some(name_len - 1)
}

/// Describes the file if it is obviously not a disk.
fn no_disk(head: &[u8]) -> Option<&'static str> {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    let is_text = || text.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    // The head may end within a character.
    let is_utf8 = || std::str::from_utf8(text).err().is_none_or(|it| it.error_len().is_none());
    match text {
        _ if let Some((_, what)) = NO_DISKS.iter().find(|it| head.starts_with(it.0)) => Some(what),
        _ if has(head, 510, b"\x55\xaa") && has(head, 514, b"HdrS") => Some("a Linux kernel"),
        [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..] if is_text() => {
            Some("a web page or an XML document")
        }
        [b'{', b'"' | b' ' | b'\r' | b'\n', ..] if is_text() => Some("a JSON document"),
        // This includes a compressed file that is cut within its magic number.
        _ if head.len() < SECTOR_BYTES as usize => Some("shorter than one sector"),
        _ if is_text() && is_utf8() => Some("a text file"),
        _ => None,
    }
}

/// Whether these first bytes certainly belong to a disk, in any format.
pub fn is_disk(head: &[u8]) -> bool {
    let others = OTHER_DISKS.iter().map(|&(at, magic, ..)| (at, magic));
    let mut magics = RAW_DISKS.iter().copied().chain(others).chain([(0, QCOW2)]);
    magics.any(|(at, magic)| has(head, at, magic)) && no_disk(head).is_none()
}

/// Returns the size of the disk in a file of `len` bytes that starts like a raw disk, and ends with
/// `tail`. Some formats show only there: a fixed VHD is a raw disk and a footer.
pub fn disk_bytes(tail: &[u8], len: u64, path: &Path) -> Result<u64> {
    const FIXED: &[u8] = &[0, 0, 0, 2];
    if has(tail, 0, b"koly\0\0\0\x04") {
        return Err(convert_first(path, "dmg", "qemu-img convert -f dmg -O raw FILE image.raw"));
    }
    // Virtual PC wrote footers of 511 bytes before 2004.
    let footer = (0..2).find(|&at| has(tail, at, VHD)).map(|at| &tail[at..]);
    let Some(footer) = footer.filter(|footer| footer.len() >= 511) else {
        let is_named_so = |extension| Compression::EXTENSIONS.iter().any(|it| extension == *it);
        if !len.is_multiple_of(SECTOR_BYTES) && path.extension().is_some_and(is_named_so) {
            let cause = "it is named as a compressed file, and is neither that nor whole sectors";
            return Err(Error::damaged(path.display(), cause));
        }
        return Ok(len);
    };
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>();
    let checksum = !(sum(footer) - sum(&footer[64..68]));
    let disk_bytes = len - footer.len() as u64;
    if has(footer, 64, &checksum.to_be_bytes())
        && has(footer, 60, FIXED)
        && has(footer, 48, &disk_bytes.to_be_bytes())
    {
        return Ok(disk_bytes);
    }
    let mut error = Error::damaged(path.display(), "it ends in a VHD footer that does not fit it");
    error.message += &format!(" {RAW_HINT}");
    Err(error)
}

/// Returns the size that an ext2, ext3 or ext4 filesystem states, if the disk starts with one.
pub fn ext4_bytes(head: &[u8]) -> Option<u64> {
    const INCOMPAT_64BIT: u64 = 0x80;
    let superblock = head.get(1024..2048).filter(|it| has(it, 0x38, b"\x53\xef"))?;
    let field = |at: usize| u64::from(u32::from_le_bytes(superblock.as_chunks().0[at / 4]));
    let (blocks, log_block_size, incompat) = (field(0x04), field(0x18), field(0x60));
    let blocks_high = if incompat & INCOMPAT_64BIT != 0 { field(0x150) } else { 0 };
    (log_block_size <= 6)
        .then(|| (blocks_high << 32 | blocks).saturating_mul(1024 << log_block_size))
}

/// Replaces `FILE` in `template` with `path`, quoted for a shell.
pub fn command(template: &str, path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    let quoted = if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) };
    template.replace("FILE", &quoted)
}
