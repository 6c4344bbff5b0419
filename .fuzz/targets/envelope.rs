//! Envelopes, and the bodies that a valid checksum lets through to each structure's decoder.
#![no_main]

use mica_format::cipher::{Secret, Slot};
use mica_format::copy::{PartialCopy, Provenance, SavedNode};
use mica_format::envelope::{self, Enveloped};
use mica_format::frame::Codec;
use mica_format::gc::{Prefixes, RunMarker};
use mica_format::marker::Marker;
use mica_format::profile::Index;
use mica_format::record::Record;
use mica_format::segment::{SealPointer, SegmentHeader};

fn decode<T: Enveloped>(bytes: &[u8]) -> Option<T> {
    let _ = envelope::open::<T>(&[&T::MAGIC, bytes].concat(), "");
    minicbor::decode(bytes).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(contents) = decode::<Record>(bytes).and_then(|record| record.contents) {
        let _ = (contents.root.check(), contents.root.used_bytes());
    }
    let _ = decode::<Prefixes>(bytes).map(|list| list.contains(7));
    let _ = (decode::<Marker>(bytes), decode::<Slot>(bytes), decode::<RunMarker>(bytes));
    let _ = (decode::<SegmentHeader>(bytes), decode::<SealPointer>(bytes), decode::<Index>(bytes));
    let _ = (decode::<Provenance>(bytes), decode::<PartialCopy>(bytes), decode::<SavedNode>(bytes));
    let _ = (
        minicbor::decode::<mica_store::Claim>(bytes),
        minicbor::decode::<mica_store::PreparedCommit>(bytes),
    );
    assert!(Codec::encrypting(1, &Secret([1; 32])).open::<Record>(bytes, "").is_err());
});
