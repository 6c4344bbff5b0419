//! The NBD handshake, and the headers of requests.
#![no_main]

use mica_nbd::handshake::{ExportInfo, negotiate};
use mica_nbd::wire::{MAX_PAYLOAD_BYTES, Request, Terms};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = [&[0, 0, 0, 3][..], b"IHAVEOPT", bytes].concat();
    let mut stream = tokio::io::join(&input[..], tokio::io::sink());
    let export = ExportInfo { name: "disk", size_bytes: 1 << 30, read_only: false };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let _ = runtime.block_on(negotiate(&mut stream, export));

    let terms = Terms { structured_replies: bytes.len() % 2 == 0, block_status: true };
    if let Some(request) = bytes.first_chunk().and_then(|header| Request::parse(header, terms)) {
        assert!(request.payload_bytes <= MAX_PAYLOAD_BYTES as usize);
        let _ = (request.reply(Err(mica_engine::IoError::OutOfRange)), request.spans_reply(&[]));
    }
});
