//! The messages of a move, in which a disk passes from its owner to the incoming node.

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::mirror::HandOver;
use crate::peer::Write;
use crate::record::{Contents, RecordId};
use crate::{Id, Name, Space};

/// The incoming node sends no more operations while this many are unanswered.
pub const MAX_IN_FLIGHT: usize = 64;
/// One operation reads or writes at most this much data.
pub const MAX_DATA_BYTES: u64 = 1 << 20;

/// The reply is [`Reply::NoMove`](crate::peer::Reply::NoMove) if the node knows no such move, and
/// else `Done`, unless the request says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct MoveRequest {
    #[n(0)]
    pub disk: Name,
    /// The incoming node chooses it at random.
    #[n(1)]
    pub id: Id,
    #[n(2)]
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Step {
    /// Asks whether the node has an ephemeral disk of this name.
    #[n(0)]
    FindEphemeral,
    /// Asks the owner for the disk. The reply is a [`MovingDisk`].
    #[n(1)]
    Begin,
    /// Begins an exchange of [`ToOwner`] and [`FromOwner`], which replaces the move's last one.
    #[n(2)]
    Forward,
    /// Asks the owner to call the move off.
    #[n(3)]
    CallOff,
    /// Asks the incoming node whether it still waits for the disk.
    #[n(4)]
    Check,
    /// Tells the incoming node that the disk is its own. An [`Offer`] follows.
    #[n(5)]
    HandOver,
}

/// What the incoming node needs to open the disk.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct MovingDisk {
    /// The epoch of the owner's claim. An ephemeral disk has none.
    #[n(0)]
    pub epoch: Option<u64>,
    /// The epoch that marks the segments of the owner's log.
    #[n(1)]
    pub log_epoch: u64,
    /// The owner's last commit, and its contents.
    #[n(2)]
    pub commit: RecordId,
    #[n(3)]
    pub contents: Contents,
    /// The size, settings and labels as they are on the owner.
    #[n(4)]
    pub description: Contents,
    /// The commit that an ephemeral disk was forked from.
    #[n(5)]
    pub origin: Option<(Space, Name, RecordId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Offer {
    /// The store has the hand-over in this record.
    #[n(0)]
    Record(#[n(0)] RecordId),
    /// An ephemeral disk has no records, so this message is the hand-over.
    #[n(1)]
    Ephemeral(#[n(0)] Box<HandOver>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum ToOwner {
    /// The answer carries the same tag.
    #[n(0)]
    Operation(#[n(0)] u64, #[n(1)] Operation),
    /// Shows that the node is alive, and names the last [`Progress::session`] that it has saved.
    #[n(1)]
    Heartbeat(#[n(0)] Option<Id>),
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Operation {
    #[n(0)]
    Read {
        #[n(0)]
        offset: u64,
        #[n(1)]
        len: u64,
    },
    #[n(1)]
    Write(#[n(0)] Write),
    #[n(2)]
    Flush,
}

impl Operation {
    /// Whether it is within the limit, and a write has as much data as it says.
    pub fn is_valid(&self) -> bool {
        match self {
            Self::Read { len, .. } => *len <= MAX_DATA_BYTES,
            Self::Write(Write { len, data: Some(data), .. }) => {
                *len <= MAX_DATA_BYTES && data.len() as u64 == *len
            }
            Self::Write(_) | Self::Flush => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum FromOwner {
    /// Answers the operation with this tag. `None` stands for an I/O error, and only a read has data.
    #[n(0)]
    Answer(#[n(0)] u64, #[n(1)] Option<ByteVec>),
    /// This is sent at each change, and as a heartbeat.
    #[n(1)]
    Progress(#[n(0)] Progress),
    /// Refuses the write with this tag, because the disk has reached its quota.
    #[n(2)]
    NoSpace(#[n(0)] u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Progress {
    /// Whether the disk would survive the loss of either node.
    #[n(0)]
    pub is_in_sync: bool,
    /// The session that has the whole log of an ephemeral disk. No record can name that.
    #[n(1)]
    pub session: Option<Id>,
    /// Why the move is not in sync, if something has failed. It is a sentence for a person.
    #[n(2)]
    pub cause: Option<String>,
}

#[test]
fn operation_must_fit_the_limit_and_its_own_length() {
    let is_valid = |len, data: Option<usize>| {
        let data = data.map(|len| vec![0; len].into());
        Operation::Write(Write { offset: 0, len, data }).is_valid()
    };
    assert!(is_valid(10, Some(10)) && is_valid(u64::MAX, None) && !is_valid(10, Some(9)));
    assert!(!Operation::Read { offset: 0, len: MAX_DATA_BYTES + 1 }.is_valid());
}
