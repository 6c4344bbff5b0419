//! No bytes pass for a frame that they are not.
#![no_main]

use mica_format::cipher::Secret;
use mica_format::frame::{Codec, FrameRef};
use mica_format::{Hash, ObjectId};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (id, pages) = (Hash([1; 32]), bytes.get(4).copied().unwrap_or(1));
    let frame =
        FrameRef { id, pages, object: ObjectId::Chunk(id), offset: 0, len: bytes.len() as u32 };
    for codec in [Codec::default(), Codec::encrypting(0, &Secret([1; 32]))] {
        assert!(codec.decode(&frame, bytes).is_err());
    }
});
