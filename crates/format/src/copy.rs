//! What a store remembers of the names that were copied into it. None of it is needed to read them.

use minicbor::{Decode, Encode};

use crate::Id;
use crate::envelope::Enveloped;
use crate::node::Root;
use crate::record::RecordId;

/// Says which commit of another store a commit is a copy of.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Provenance {
    /// The id of the source store.
    #[n(0)]
    pub source: Id,
    #[n(1)]
    pub commit: RecordId,
    #[n(2)]
    pub time_ms: u64,
    /// The root in the source.
    #[n(3)]
    pub root: Root,
    /// Names the folder in which the nodes of that root are saved.
    #[n(4)]
    pub saved_map: Id,
}

impl Enveloped for Provenance {
    const MAGIC: [u8; 4] = *b"miCO";
}

/// A root in the destination, and which roots of the source it equals in which pages. It is stored
/// now and then during a copy, so that another run can resume there.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PartialCopy {
    #[n(0)]
    pub source: Id,
    /// The root in the destination.
    #[n(1)]
    pub root: Root,
    /// They are in order, and the last ends with the largest possible disk.
    #[n(2)]
    pub spans: Vec<Span>,
    #[n(3)]
    pub saved_map: Id,
}

impl Enveloped for PartialCopy {
    const MAGIC: [u8; 4] = *b"miPC";
}

/// The pages from the end of the previous span up to `end`, and the source's root that they are from.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Span {
    #[n(0)]
    pub end: u64,
    #[n(1)]
    pub root: Root,
}

/// An encoded node of a map in the source.
#[derive(Clone, Debug, Encode, Decode)]
pub struct SavedNode(#[cbor(n(0), with = "minicbor::bytes")] pub Vec<u8>);

impl Enveloped for SavedNode {
    const MAGIC: [u8; 4] = *b"miSN";
}
