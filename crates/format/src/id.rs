//! Identifiers, and the keys that they have in the bucket.

use std::fmt;

use minicbor::{Decode, Encode};

/// A BLAKE3 hash.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Hash(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 32]);

impl Hash {
    /// The first eight bytes, which are as evenly spread as any.
    pub fn prefix(&self) -> u64 {
        let [a, b, c, d, e, f, g, h, ..] = self.0;
        u64::from_be_bytes([a, b, c, d, e, f, g, h])
    }
}

impl std::hash::Hash for Hash {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u64(self.prefix());
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.prefix())
    }
}

/// The identity of a store, a node or a disk, which is random, or of an image, which is a hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct Id(#[cbor(n(0), with = "minicbor::bytes")] pub [u8; 16]);

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let id = Self(u128::from_str_radix(text, 16).ok()?.to_be_bytes());
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// The random identity of one claim on one name, or of one pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct WriterId(#[n(0)] pub u64);

impl fmt::Display for WriterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// An object that holds frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(flat)]
pub enum ObjectId {
    /// The frames of one whole chunk, named by the hash of the object's bytes.
    #[n(0)]
    Chunk(#[n(0)] Hash),
    /// Scattered pages and map nodes of one writer.
    #[n(1)]
    Pack {
        #[n(0)]
        writer: WriterId,
        #[n(1)]
        number: u64,
    },
}

impl ObjectId {
    pub fn key(&self) -> String {
        match self {
            Self::Chunk(hash) => format!("chunks/{:02x}/{hash}", hash.0[0]),
            Self::Pack { writer, number } => format!("packs/{writer}/{number:016x}"),
        }
    }

    /// The inverse of [`Self::key`]. Any other spelling is not one of ours.
    pub fn from_key(key: &str) -> Option<Self> {
        let (folder, name) = key.rsplit_once('/')?;
        let id = match folder.strip_prefix("packs/") {
            Some(writer) => Self::Pack {
                writer: WriterId(u64::from_str_radix(writer, 16).ok()?),
                number: u64::from_str_radix(name, 16).ok()?,
            },
            None => Self::Chunk(Hash(*blake3::Hash::from_hex(name).ok()?.as_bytes())),
        };
        (id.key() == key).then_some(id)
    }

    /// Returns the object's sort key in a root's table, where a writer's packs are adjacent.
    pub fn position(&self) -> u64 {
        const LOW: u64 = 0xffff_ffff;
        match self {
            Self::Chunk(hash) => hash.prefix(),
            Self::Pack { writer, number } => (writer.0 & !LOW) | (number & LOW),
        }
    }
}
