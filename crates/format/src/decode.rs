//! The error and the helpers that all encodings share.

/// Why stored bytes could not be decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is damaged ({0})")]
    Damaged(&'static str),
    #[error("was written by a newer mica ({0}). Upgrade mica on this node")]
    Newer(String),
}

pub fn to_cbor<T: minicbor::Encode<()>>(value: &T) -> Vec<u8> {
    minicbor::to_vec(value).expect("encoding into a Vec cannot fail")
}

pub fn from_cbor<'a, T: minicbor::Decode<'a, ()>>(bytes: &'a [u8]) -> Result<T, Error> {
    minicbor::decode(bytes).map_err(|_| Error::Damaged("its fields do not parse"))
}

/// Reads little-endian fields off the front of a slice.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    const SHORT: Error = Error::Damaged("it is cut short");

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..len).ok_or(Self::SHORT)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.bytes(N)?.try_into().map_err(|_| Self::SHORT)
    }

    pub fn u32(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Error> {
        self.array().map(u64::from_le_bytes)
    }
}
