//! The names that users give to disks and snapshots.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

/// A name that is safe as one component of a key or of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode)]
#[cbor(transparent)]
pub struct Name(#[n(0)] String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name. Use 1 to 64 letters, digits, '.', '_' or '-', and start with a letter or digit."
)]
pub struct InvalidName(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let valid = text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if valid {
            Ok(Self(text.into()))
        } else {
            Err(InvalidName(text.chars().take(80).collect()))
        }
    }
}

impl<C> Decode<'_, C> for Name {
    fn decode(d: &mut minicbor::Decoder<'_>, _: &mut C) -> Result<Self, minicbor::decode::Error> {
        d.str()?.parse().map_err(minicbor::decode::Error::message)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Disks and snapshots share one mechanism and have separate names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Space {
    #[n(0)]
    Disk,
    #[n(1)]
    Snapshot,
}

impl Space {
    /// The folder of the bucket that holds this space's records.
    pub fn folder(self) -> &'static str {
        match self {
            Self::Disk => "disks/",
            Self::Snapshot => "snapshots/",
        }
    }
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disk => "disk",
            Self::Snapshot => "snapshot",
        })
    }
}
