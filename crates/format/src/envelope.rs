//! The wrapper around every small structure: what it is, its version, its features and a checksum.

use minicbor::{Decode, Encode};

use crate::cipher::{AES_GCM_SIV, Slot};
use crate::frame::Codec;
use crate::{Error, Fields, from_cbor, to_cbor};

const VERSION: u32 = 1;
const HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 16;

/// Bits that a program must know before it reads a structure, writes beside it, or collects
/// garbage around it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub read: u32,
    pub write: u32,
    pub gc: u32,
}

impl Features {
    /// In a store's marker, this bit says that everything else in the store is encrypted.
    pub const ENCRYPTED: u32 = 1;

    /// For writing, this bit marks the commits of a mirrored disk. For reading, it marks such a
    /// disk's state on its owner.
    pub const MIRRORED: u32 = 1 << 8;

    /// For reading, this bit marks the state of a disk whose log starts from an ephemeral snapshot,
    /// or whose pin may not be in the store yet.
    #[doc(hidden)]
    pub const LAYERED: u32 = 1 << 9;

    /// For writing, this bit marks the commits of a consistency group's member. For reading, it marks
    /// such a disk's state on its owner.
    #[doc(hidden)]
    pub const GROUPED: u32 = 1 << 10;

    /// For writing, this bit marks a record that is followed by its [`Cut`](crate::group::Cut).
    #[doc(hidden)]
    pub const CUT: u32 = 1 << 11;

    /// For writing, this bit marks a commit under the new name of a disk whose rename is unfinished.
    #[doc(hidden)]
    pub const RENAMING: u32 = 1 << 12;

    const KNOWN_FOR_READING: u32 = Self::ENCRYPTED | Self::MIRRORED | Self::LAYERED | Self::GROUPED;

    pub fn check_write(self) -> Result<(), Error> {
        known("write", self.write & !(Self::MIRRORED | Self::GROUPED | Self::CUT | Self::RENAMING))
    }

    pub fn check_gc(self) -> Result<(), Error> {
        known("GC", self.gc)
    }
}

fn known(purpose: &str, bits: u32) -> Result<(), Error> {
    if bits == 0 { Ok(()) } else { Err(Error::Newer(format!("{purpose} features {bits:#x}"))) }
}

/// A structure that is stored in an envelope.
pub trait Enveloped: Encode<()> + for<'a> Decode<'a, ()> {
    const MAGIC: [u8; 4];
}

impl Enveloped for Slot {
    const MAGIC: [u8; 4] = *b"miKY";
}

/// Wraps `value` without encryption. The envelope can be opened only under the same `name`.
pub fn seal<T: Enveloped>(value: &T, name: &str) -> Vec<u8> {
    seal_with(value, name, Features::default())
}

pub fn seal_with<T: Enveloped>(value: &T, name: &str, features: Features) -> Vec<u8> {
    wrap(value, name, features, &Codec::default())
}

/// Opens the clear envelope at the start of `bytes`. What follows it is ignored.
pub fn open<T: Enveloped>(bytes: &[u8], name: &str) -> Result<(T, Features), Error> {
    Codec::default().open(bytes, name)
}

/// Returns what follows the envelope at the start of `bytes`, which must have been opened.
#[doc(hidden)]
pub fn after(bytes: &[u8]) -> &[u8] {
    let len = bytes.get(HEADER_BYTES - size_of::<u32>()..).and_then(|it| Fields(it).u32().ok());
    bytes.get(HEADER_BYTES + len.unwrap_or(0) as usize + CHECKSUM_BYTES..).unwrap_or_default()
}

impl Codec {
    /// As [`seal`], but encrypted if the store is.
    pub fn seal<T: Enveloped>(&self, value: &T, name: &str) -> Vec<u8> {
        self.seal_with(value, name, Features::default())
    }

    #[doc(hidden)]
    pub fn seal_with<T: Enveloped>(&self, value: &T, name: &str, features: Features) -> Vec<u8> {
        wrap(value, name, features, self)
    }

    /// As [`open`]. In an encrypted store, a clear envelope is a forgery.
    pub fn open<T: Enveloped>(&self, bytes: &[u8], name: &str) -> Result<(T, Features), Error> {
        let mut fields = Fields(bytes);
        if fields.array()? != T::MAGIC {
            return Err(Error::Damaged("it does not start as it should"));
        }
        let version = fields.u32()?;
        let features = Features { read: fields.u32()?, write: fields.u32()?, gc: fields.u32()? };
        let (cipher, key_id, len) = (fields.u32()?, fields.u32()?, fields.u32()?);
        let body = fields.bytes(len as usize)?;
        // Every version keeps this outer layout, so that damage is never taken for a newer format.
        if fields.array()? != checksum(&bytes[..HEADER_BYTES + body.len()], name) {
            return Err(Error::Damaged("its checksum is wrong"));
        }
        if version != VERSION {
            return Err(Error::Newer(format!("format version {version}")));
        }
        known("read", features.read & !Features::KNOWN_FOR_READING)?;
        let value = match self.keys() {
            None if cipher == 0 => from_cbor(body)?,
            Some(keys) if (cipher, key_id) == (AES_GCM_SIV.into(), keys.id) => {
                let header = [&bytes[..HEADER_BYTES], name.as_bytes()].concat();
                from_cbor(&keys.open(&keys.hash(name.as_bytes()), &header, body)?)?
            }
            _ => return Err(Error::Damaged("it is not under the store's key")),
        };
        Ok((value, features))
    }
}

fn wrap<T: Enveloped>(value: &T, name: &str, features: Features, codec: &Codec) -> Vec<u8> {
    let mut body = to_cbor(value);
    let (cipher, key_id, tag_bytes) = codec.cipher();
    let mut bytes = T::MAGIC.to_vec();
    let len = (body.len() + tag_bytes) as u32;
    for field in [VERSION, features.read, features.write, features.gc, cipher.into(), key_id, len] {
        bytes.extend(field.to_le_bytes());
    }
    if let Some(keys) = codec.keys() {
        keys.seal(&keys.hash(name.as_bytes()), &[&bytes, name.as_bytes()].concat(), &mut body);
    }
    bytes.extend(body);
    bytes.extend(checksum(&bytes, name));
    bytes
}

fn checksum(bytes: &[u8], name: &str) -> [u8; CHECKSUM_BYTES] {
    let mut sum = [0; CHECKSUM_BYTES];
    blake3::Hasher::new().update(bytes).update(name.as_bytes()).finalize_xof().fill(&mut sum);
    sum
}
