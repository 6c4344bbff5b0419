//! The log's entries and marks. A valid CRC is appended, so that every field gets through.
#![no_main]

use mica_format::crc32c;
use mica_format::segment::{Entry, Mark};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut entry = [&[0; 16], bytes].concat();
    entry.extend(crc32c(&entry).to_le_bytes());
    if let Some((entry, crcs)) = Entry::decode(&mut &entry[..], 0, 0) {
        assert_eq!(crcs.count(), entry.payload_pages());
    }
    let _ = Mark::decode(bytes);
});
