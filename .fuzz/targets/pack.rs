//! A pack's directory.
#![no_main]

use mica_format::frame::Codec;
use mica_format::{ObjectId, WriterId, pack};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = pack::directory(
        &Codec::default(),
        ObjectId::Pack { writer: WriterId(1), number: 1 },
        bytes,
    );
});
