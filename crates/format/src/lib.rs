//! How mica's data is laid out in the bucket and on the SSD. Pure encoding: no I/O, no clock.
//!
//! `docs/reference/format.md` describes each structure and argues why it survives a crash.

pub mod cipher;
#[doc(hidden)]
pub mod copy;
mod crc;
mod decode;
pub mod envelope;
pub mod frame;
pub mod gc;
#[doc(hidden)]
pub mod group;
mod id;
pub mod marker;
#[doc(hidden)]
pub mod mirror;
#[doc(hidden)]
pub mod moves;
mod name;
pub mod node;
pub mod pack;
#[doc(hidden)]
pub mod peer;
pub mod profile;
#[doc(hidden)]
pub mod quota;
pub mod record;
#[doc(hidden)]
pub mod rename;
pub mod segment;
#[doc(hidden)]
pub mod supply;
mod units;

pub use crc::{CRC_GROUP_PAGES, crc32c, page_crcs};
pub use decode::{Error, Fields};
use decode::{from_cbor, to_cbor};
pub use id::{Hash, Id, ObjectId, WriterId};
pub use name::{InvalidName, Name, Space};
pub use units::*;
