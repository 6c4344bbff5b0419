//! The messages between nodes.
#![no_main]

use mica_format::peer::{Opening, Reply, Update, decode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = decode::<Opening>(bytes);
    if let Ok(Update::Writes(writes)) = decode(bytes) {
        writes.is_valid();
    }
    let _ = decode::<Reply>(bytes);
});
