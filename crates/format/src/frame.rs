//! Frames: up to 16 pages that are hashed, compressed and encrypted together.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use minicbor::{Decode, Encode};
use zstd::bulk::{Compressor, Decompressor};

use crate::cipher::{AES_GCM_SIV, Keys, Secret, TAG_BYTES};
use crate::{Error, FRAME_PAGES, Fields, Hash, ObjectId, PAGE};

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 16;
const MAX_FRAME_BYTES: usize = HEADER_BYTES + FRAME_PAGES * PAGE + TAG_BYTES;
const STORED: u8 = 0;
const ZSTD: u8 = 1;
/// The level is part of the format: another level or encoder would give every chunk a new name.
const ZSTD_LEVEL: i32 = 3;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> =
        RefCell::new(Compressor::new(ZSTD_LEVEL).expect("the level is valid"));
    static COMPRESSED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Data = 0,
    Node = 1,
}

/// An encoded frame that has no place in an object yet.
pub struct Frame {
    pub id: Hash,
    pub pages: u8,
    pub bytes: Vec<u8>,
}

impl Frame {
    pub fn placed(&self, object: ObjectId, offset: usize) -> FrameRef {
        let (offset, len) = (offset as u32, self.bytes.len() as u32);
        FrameRef { id: self.id, pages: self.pages, object, offset, len }
    }
}

/// What a frame holds, and where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct FrameRef {
    /// The hash of the plaintext.
    #[n(0)]
    pub id: Hash,
    #[n(1)]
    pub pages: u8,
    #[n(2)]
    pub object: ObjectId,
    #[n(3)]
    pub offset: u32,
    #[n(4)]
    pub len: u32,
}

impl FrameRef {
    /// The frame's bytes within its object.
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.len)
    }

    pub fn check(&self) -> Result<(), Error> {
        let is_valid = (1..=FRAME_PAGES).contains(&self.pages.into())
            && (HEADER_BYTES..=MAX_FRAME_BYTES).contains(&(self.len as usize));
        if is_valid {
            Ok(())
        } else {
            Err(Error::Damaged("it names a frame of an impossible size"))
        }
    }
}

/// Turns pages into frames and back. Equal pages give equal bytes.
#[derive(Clone, Default)]
pub struct Codec(Option<Arc<Keys>>);

impl Codec {
    pub fn encrypting(key_id: u32, secret: &Secret) -> Self {
        Self(Some(Arc::new(Keys::new(key_id, secret))))
    }

    pub(crate) fn keys(&self) -> Option<&Keys> {
        self.0.as_deref()
    }

    /// In an encrypted store the hash is keyed, so that nobody can test for data that they know.
    pub fn hash(&self, bytes: &[u8]) -> Hash {
        self.keys().map_or_else(|| Hash(*blake3::hash(bytes).as_bytes()), |keys| keys.hash(bytes))
    }

    /// Returns the cipher, the key id and the length of the tag.
    pub(crate) fn cipher(&self) -> (u8, u32, usize) {
        self.keys().map_or((0, 0, 0), |keys| (AES_GCM_SIV, keys.id, TAG_BYTES))
    }

    /// Encodes 1 to 16 whole pages.
    pub fn encode(&self, kind: FrameKind, plain: &[u8]) -> Frame {
        let mut bytes = Vec::new();
        let id = self.encode_into(kind, plain, &mut bytes);
        Frame { id, pages: (plain.len() / PAGE) as u8, bytes }
    }

    /// The size of the frames for so many pages, if they do not compress.
    pub fn max_encoded_bytes(&self, pages: usize) -> usize {
        pages * PAGE + pages.div_ceil(FRAME_PAGES) * (HEADER_BYTES + self.cipher().2)
    }

    /// Appends the frame of 1 to 16 whole pages to `out`, and returns its id.
    pub fn encode_into(&self, kind: FrameKind, plain: &[u8], out: &mut Vec<u8>) -> Hash {
        assert!(
            plain.len().is_multiple_of(PAGE) && (PAGE..=FRAME_PAGES * PAGE).contains(&plain.len())
        );
        let (id, pages) = (self.hash(plain), (plain.len() / PAGE) as u8);
        let (cipher, key_id, tag_bytes) = self.cipher();
        COMPRESSED.with_borrow_mut(|compressed| {
            // With less room than this, the encoder could give other bytes.
            compressed.clear();
            compressed.reserve(zstd::zstd_safe::compress_bound(plain.len()));
            let outcome = COMPRESSOR.with_borrow_mut(|it| it.compress_to_buffer(plain, compressed));
            let (codec, mut payload) = match outcome {
                Ok(len) if len < plain.len() => (ZSTD, Cow::Borrowed(&compressed[..])),
                _ => (STORED, Cow::Borrowed(plain)),
            };
            let start = out.len();
            out.reserve(HEADER_BYTES + payload.len() + tag_bytes);
            out.extend([VERSION, kind as u8, codec, cipher, pages, 0, 0, 0]);
            out.extend(key_id.to_le_bytes());
            out.extend(((payload.len() + tag_bytes) as u32).to_le_bytes());
            if let Some(keys) = self.keys() {
                keys.seal(&id, &out[start..], payload.to_mut());
            }
            out.extend_from_slice(&payload);
        });
        id
    }

    /// Returns the pages of `frame`, after checking them against its id.
    pub fn decode(&self, frame: &FrameRef, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        frame.check()?;
        let mut fields = Fields(bytes);
        let [version, _kind, codec, cipher, pages, ..] = fields.array::<8>()?;
        let (_key_id, len) = (fields.u32()?, fields.u32()?);
        // A newer frame is announced by a feature bit of its record, so here it can only be damage.
        if (version, cipher, pages) != (VERSION, self.cipher().0, frame.pages) {
            return Err(Error::Damaged("a frame's header is wrong"));
        }
        let mut payload = Cow::Borrowed(fields.bytes(len as usize)?);
        if let Some(keys) = self.keys() {
            payload = keys.open(&frame.id, &bytes[..HEADER_BYTES], &payload)?.into();
        }
        let plain_bytes = usize::from(pages) * PAGE;
        let plain = match codec {
            STORED => Some(payload.into_owned()),
            ZSTD => {
                DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(&payload, plain_bytes)).ok()
            }
            _ => None,
        };
        plain
            .filter(|plain| plain.len() == plain_bytes && self.hash(plain) == frame.id)
            .ok_or(Error::Damaged("a frame does not match its hash"))
    }
}
