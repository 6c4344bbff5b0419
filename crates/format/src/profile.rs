//! Boot profiles: an index, and then copies of the frames that it lists, back to back.

use minicbor::{Decode, Encode};

use crate::Hash;
use crate::envelope::Enveloped;

/// The entries are in the order in which a boot reads them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Index(#[n(0)] pub Vec<Entry>);

impl Enveloped for Index {
    const MAGIC: [u8; 4] = *b"miBP";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub id: Hash,
    #[n(1)]
    pub pages: u8,
    #[n(2)]
    pub len: u32,
    /// How many generations in a row were made from boots that did not read it.
    #[n(3)]
    pub unread: u8,
}
