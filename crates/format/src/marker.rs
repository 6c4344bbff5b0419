//! The object under `format/` that makes a prefix a store.

use minicbor::{Decode, Encode};

use crate::Id;
use crate::envelope::Enveloped;

/// The marker's envelope carries the store's features.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Marker {
    #[n(0)]
    pub store: Id,
    #[n(1)]
    pub created_ms: u64,
    /// The id of the master key, if the store is encrypted.
    #[n(2)]
    pub key_id: Option<u32>,
}

impl Enveloped for Marker {
    const MAGIC: [u8; 4] = *b"miST";
}
