//! What writers and the collector tell each other.

use minicbor::{Decode, Encode};

use crate::envelope::Enveloped;
use crate::record::Holder;

/// Says that a collection is running.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct RunMarker {
    #[n(0)]
    pub holder: Holder,
}

impl Enveloped for RunMarker {
    const MAGIC: [u8; 4] = *b"miGR";
}

/// A set of chunks, records or frames, each given by the first eight bytes of a hash. Every use of
/// such a set stays safe if two prefixes collide.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Prefixes(#[n(0)] Vec<u64>);

impl Enveloped for Prefixes {
    const MAGIC: [u8; 4] = *b"miGL";
}

impl Prefixes {
    pub fn contains(&self, prefix: u64) -> bool {
        self.0.binary_search(&prefix).is_ok()
    }

    pub fn as_slice(&self) -> &[u64] {
        &self.0
    }
}

impl FromIterator<u64> for Prefixes {
    fn from_iter<I: IntoIterator<Item = u64>>(prefixes: I) -> Self {
        let mut prefixes: Vec<_> = prefixes.into_iter().collect();
        prefixes.sort_unstable();
        prefixes.dedup();
        Self(prefixes)
    }
}
