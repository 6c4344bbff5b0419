//! Encryption: a store's master key, the key files that wrap it, and sealing under it.
//!
//! Sealing is deterministic, so that equal chunks still get equal names. AES-256-GCM-SIV is made
//! for that: a repeated nonce shows only that a message was repeated.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use minicbor::{Decode, Encode};

use crate::{Error, Hash, Id};

/// The value of a `cipher` field.
pub(crate) const AES_GCM_SIV: u8 = 1;
pub(crate) const TAG_BYTES: usize = 16;
const MIN_KEY_BYTES: usize = 32;
/// Even random hex has more distinct bytes. This only catches obviously weak keys.
const MIN_DISTINCT_BYTES: usize = 8;

/// 256 bits that are never printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 32]);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

impl Secret {
    /// Derives a key from a key file, unless that is too short or too uniform. In a text file, a
    /// byte order mark and surrounding white space are ignored.
    pub fn from_key_file(bytes: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(bytes)
            .map(|text| text.trim_start_matches('\u{feff}').trim_ascii().replace("\r\n", "\n"));
        let bytes = text.as_ref().map_or(bytes, String::as_bytes);
        let distinct = bytes.iter().collect::<std::collections::BTreeSet<_>>().len();
        let repeats = || {
            (1..MIN_KEY_BYTES.min(bytes.len() / 2 + 1))
                .any(|period| bytes[period..] == bytes[..bytes.len() - period])
        };
        (bytes.len() >= MIN_KEY_BYTES && distinct >= MIN_DISTINCT_BYTES && !repeats())
            .then(|| Self(blake3::derive_key("mica 1 key file", bytes)))
    }

    /// Returns a name for this key within one store, which reveals nothing about the key.
    pub fn slot_name(&self, store: Id) -> String {
        Keys::new(0, self).hash(&store.0).to_string()[..16].to_owned()
    }
}

/// A store's master key under one key file. Its envelope is sealed with that file's key.
#[derive(Encode, Decode)]
pub struct Slot {
    #[cbor(n(0), with = "minicbor::bytes")]
    pub master: [u8; 32],
}

/// The separate keys for hashing and for sealing that one secret yields.
pub(crate) struct Keys {
    pub id: u32,
    hashing: [u8; 32],
    sealing: LessSafeKey,
}

impl Keys {
    pub fn new(id: u32, secret: &Secret) -> Self {
        let sealing =
            UnboundKey::new(&AES_256_GCM_SIV, &blake3::derive_key("mica 1 sealing", &secret.0));
        let sealing = LessSafeKey::new(sealing.expect("the key has the cipher's length"));
        Self { id, hashing: blake3::derive_key("mica 1 hashing", &secret.0), sealing }
    }

    pub fn hash(&self, bytes: &[u8]) -> Hash {
        Hash(*blake3::keyed_hash(&self.hashing, bytes).as_bytes())
    }

    /// Encrypts `bytes` and appends a tag that covers `header` too. `name` gives the nonce.
    pub fn seal(&self, name: &Hash, header: &[u8], bytes: &mut Vec<u8>) {
        self.sealing
            .seal_in_place_append_tag(nonce(name), Aad::from(header), bytes)
            .expect("the message is not too long");
    }

    pub fn open(&self, name: &Hash, header: &[u8], sealed: &[u8]) -> Result<Vec<u8>, Error> {
        let mut bytes = sealed.to_vec();
        let opened = self.sealing.open_in_place(nonce(name), Aad::from(header), &mut bytes);
        let len =
            opened.map_err(|_| Error::Damaged("it does not open under the store's key"))?.len();
        bytes.truncate(len);
        Ok(bytes)
    }
}

fn nonce(name: &Hash) -> Nonce {
    Nonce::assume_unique_for_key(std::array::from_fn(|index| name.0[index]))
}
