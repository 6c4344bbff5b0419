//! The messages between nodes.
#![no_main]

use mica_format::moves::{FromOwner, Offer, ToOwner};
use mica_format::peer::{Opening, Reply, Update, decode};
use mica_format::supply::Query;
use mica_node::api::types::Info;
use mica_node::{PeerAnswer, PeerCall};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = decode::<Opening>(bytes);
    if let Ok(Update::Writes(writes)) = decode(bytes) {
        writes.is_valid();
    }
    let _ = decode::<Reply>(bytes);
    let _ = decode::<Query>(bytes).map(|query| query.is_valid());
    let _ = decode::<minicbor::bytes::ByteVec>(bytes);
    let _ = PeerCall::decode(bytes);
    let _ = PeerAnswer::<Info>::decode(bytes);
    if let Ok(ToOwner::Operation(_, operation)) = decode(bytes) {
        operation.is_valid();
    }
    let _ = (decode::<FromOwner>(bytes), decode::<Offer>(bytes));
});
