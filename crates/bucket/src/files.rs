//! Reading the small files that people write by hand: configs, certificates and keys.

use std::fmt;
use std::io::Read;
use std::path::Path;

use mica_api::{ErrorKind, Result};
use mica_format::cipher::Secret;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads one byte more than such a file may have, so that the caller can tell that it is too large.
pub fn read_small_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Derives a store's key from the file at `path`.
pub fn read_key_file(path: &Path) -> Result<[u8; 32]> {
    let refuse = |why: &dyn fmt::Display| {
        let path = path.display();
        ErrorKind::Failed.error(format!(
            "the key file {path} {why}. A key is made with `head -c 32 /dev/urandom > FILE`."
        ))
    };
    match read_small_file(path) {
        Err(cause) => Err(refuse(&format!("cannot be read: {cause}"))),
        Ok(bytes) if bytes.len() as u64 > MAX_FILE_BYTES => Err(refuse(&"is larger than 1 MiB")),
        Ok(bytes) => Secret::from_key_file(&bytes).map(|secret| secret.0).ok_or_else(|| {
            refuse(&"is too short or too uniform: it needs 32 random bytes or more")
        }),
    }
}

/// Decodes text as editors save it: UTF-8 or UTF-16, with or without a byte order mark, and any line ends.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is larger than 1 MiB, so it is hardly a config file.".into());
    }
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let text = text.ok_or("it is not Unicode text. Save it as UTF-8.")?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
