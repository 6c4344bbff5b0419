//! What a node asks of another node's cache, on a connection that began with
//! [`Request::Supply`](crate::peer::Request::Supply).

use minicbor::bytes::ByteVec;
use minicbor::{Decode, Encode};

use crate::frame::FrameRef;
use crate::{Hash, Id};

pub const MAX_QUERY_BYTES: usize = 512 << 10;
/// A reply lists at most this many frames or ranges.
pub const MAX_LISTED: usize = 1 << 14;

/// The caller sends the next query once it has the last reply to this one.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Query {
    /// The replies are `Frames`, with each frame at most once, and then `Supplied`.
    #[n(0)]
    Frames {
        #[n(0)]
        frames: Vec<FrameRef>,
        /// Without this, the node sends only what it has cached.
        #[n(1)]
        fill: Option<Fill>,
    },
    /// Asks what the disk with this uuid has read lately. The reply is `Reads`.
    #[n(1)]
    Reads(#[n(0)] Id),
    /// Asks what the node has cached of this image's boot profile. The reply is `Profile`.
    #[n(2)]
    Profile(#[n(0)] Id),
}

/// Where a node is to download the frames that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Fill {
    /// From the objects that the query names.
    #[n(0)]
    Objects,
    /// From the boot profile of this image.
    #[n(1)]
    Profile(#[n(0)] Id),
}

/// A frame's pages, neither compressed nor encrypted. Its id is their hash.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct PlainFrame {
    #[n(0)]
    pub id: Hash,
    #[n(1)]
    pub pages: ByteVec,
}

impl Fill {
    /// How many frames one query may name. Downloads wait in memory until they are sent.
    pub fn max_frames(fill: Option<Self>) -> usize {
        if fill == Some(Self::Objects) { 256 } else { 4096 }
    }
}

impl Query {
    pub fn is_valid(&self) -> bool {
        let Self::Frames { frames, fill } = self else { return true };
        frames.len() <= Fill::max_frames(*fill) && frames.iter().all(|it| it.check().is_ok())
    }
}

#[test]
fn largest_query_and_list_fit_their_messages() {
    use crate::peer::{MAX_MESSAGE_BYTES, Reply, encode};

    let (id, object) = (Hash([1; 32]), crate::ObjectId::Chunk(Hash([2; 32])));
    let frame = FrameRef { id, pages: 16, object, offset: u32::MAX, len: 65_552 };
    let query = |frames, fill| Query::Frames { frames, fill };
    let (mut asked, mut listed) = (Vec::new(), Vec::new());
    encode(&query(vec![frame; Fill::max_frames(None)], None), &mut asked);
    encode(&Reply::Profile(vec![frame; MAX_LISTED]), &mut listed);
    assert!(asked.len() <= MAX_QUERY_BYTES && listed.len() <= MAX_MESSAGE_BYTES);
    assert!(query(vec![frame; 257], None).is_valid());
    assert!(!query(vec![frame; 257], Some(Fill::Objects)).is_valid());
    assert!(!query(vec![FrameRef { pages: 17, ..frame }], None).is_valid());
}
