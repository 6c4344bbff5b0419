//! The fields of a disk's state, as the SSD stores them.

use mica_format::envelope::Enveloped;
use mica_format::group::Membership;
use mica_format::mirror::is_mirrored;
use mica_format::node::Root;
use mica_format::record::{Contents, Holder, RecordId, RecordKind};
use mica_format::{Id, Name, WriterId};
use mica_store::host::Host;
use mica_store::{Claim, Head, Origin, Pin, PreparedCommit};
use minicbor::{Decode, Encode};

use crate::log::LayerSegment;

#[derive(Clone, Debug, Encode, Decode)]
pub struct State {
    /// Rises with each write, and so tells which of the two copies is newer.
    #[n(0)]
    pub generation: u64,
    /// Only the writer of a disk in the store has a claim.
    #[n(1)]
    pub claim: Option<Claim>,
    /// The disk's last commit, or what a disk without a claim has started from.
    #[n(2)]
    pub head: Head,
    /// The backing has the log's entries up to this sequence number.
    #[n(3)]
    pub covered: u64,
    /// A record that may or may not have reached the store.
    #[n(4)]
    pub prepared: Option<PreparedCommit>,
    /// Numbers the processes that have had this claim, so that each has its own pack numbers.
    #[n(5)]
    pub run: u64,
    /// The size, settings and labels that the next commit gets. Its root is empty.
    #[n(6)]
    pub description: Contents,
    /// The node's own note of how it serves the disk. The engine does not read it.
    #[n(7)]
    pub attachment: String,
    #[n(8)]
    pub is_fenced: bool,
    /// The disk is detached, and its files are yet to be deleted.
    #[n(9)]
    pub is_detached: bool,
    /// A disk without a claim pins the commit that has the root of `head`, to keep it from GC.
    #[n(10)]
    pub pin: Option<(Origin, Pin)>,
    /// The disk takes writes without a claim, and never saves them.
    #[n(11)]
    pub is_ephemeral: bool,
    /// Marks the log's segments. It is the claim's epoch, or 0 if the log began without a claim.
    #[n(12)]
    pub log_epoch: u64,
    /// Set for a disk on a device. Only `backing` reads it.
    #[n(13)]
    pub device: Option<DeviceState>,
    #[n(14)]
    pub moving: Option<Move>,
    /// An ephemeral fork that is read-only has the uuid of its snapshot here.
    #[n(15)]
    pub snapshot_version: Option<Id>,
    /// The writes of an ephemeral snapshot that lie under the log's own, until a commit has them.
    #[n(16)]
    pub layer: Option<LayerState>,
    /// The layer that the disk was forked with. It does not count against the disk's quota.
    #[n(17)]
    pub source_layer: Option<Vec<LayerSegment>>,
    /// If this is set, the log no longer fits the disk's group, and must never be saved.
    #[n(18)]
    pub discarded_member: Option<DiscardedMember>,
}

/// Another member of the disk's group, whose unsaved writes were discarded.
#[derive(Clone, Debug, Encode, Decode)]
pub struct DiscardedMember {
    #[n(0)]
    pub name: Name,
    /// Whether it was released too. If not, a failover may still recover its mirror's log.
    #[n(1)]
    pub is_released: bool,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct LayerState {
    #[n(0)]
    pub segments: Vec<LayerSegment>,
    /// Its writes count as the log's entry with this sequence number.
    #[n(1)]
    pub sequence: u64,
    /// After a writer's rollback, the log applies to this commit instead of the disk's last one.
    #[n(2)]
    pub base: Option<Head>,
}

/// This node's side of a move.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Move {
    #[n(0)]
    Outgoing(#[n(0)] OutgoingMove),
    #[n(1)]
    Incoming(#[n(0)] IncomingMove),
    /// The ephemeral disk has arrived, but its old owner may not know that.
    #[n(2)]
    Arrived(#[n(0)] Id),
    /// The other node has given up the move of this ephemeral disk. The user may not know that, and
    /// expect a detach to hand it over.
    #[n(3)]
    Abandoned,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct OutgoingMove {
    #[n(0)]
    pub id: Id,
    #[n(1)]
    pub to: Holder,
    /// An ephemeral disk has been offered with the log of this session, and may have arrived.
    #[n(2)]
    pub offered: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct IncomingMove {
    #[n(0)]
    pub id: Id,
    #[n(1)]
    pub from: Holder,
    /// The epoch of the owner's claim. An ephemeral disk has none.
    #[n(2)]
    pub epoch: Option<u64>,
    /// The last session that had the whole log of an ephemeral disk.
    #[n(3)]
    pub session: Option<Id>,
}

#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct DeviceState {
    #[n(0)]
    pub path: String,
    /// There is one at rest. During cleaning there are two, from before and from after the round.
    #[n(1)]
    pub fingerprints: Vec<Vec<u32>>,
    #[cbor(n(2), default)]
    pub read_only: bool,
    /// The node that last opened the device. A copy of that node's root may have a stale log.
    #[n(3)]
    pub node: Option<Id>,
    /// Whether the last round of cleaning left only corrupt pages in the log.
    #[cbor(n(4), default)]
    pub has_corruption: bool,
    /// Where the device's partitions and other volumes start. Their superblocks are fingerprinted.
    #[cbor(n(5), default)]
    pub volumes: Vec<u64>,
    /// The offsets of fingerprinted pages that the log would overwrite.
    #[cbor(n(6), default)]
    pub samples: Vec<u64>,
    /// Whether a failed flush may have lost writes, and no guest has been told yet.
    #[cbor(n(7), default)]
    pub has_unreported_loss: bool,
    /// The device's sector size when the disk was created. `None` stands for 512.
    #[n(8)]
    pub sector_bytes: Option<u64>,
}

impl Enveloped for State {
    const MAGIC: [u8; 4] = *b"miDS";
}

impl State {
    pub fn new(claim: Option<Claim>, head: Head) -> Self {
        Self {
            generation: 0,
            log_epoch: claim.as_ref().map_or(0, Claim::epoch),
            claim,
            description: without_data(&head.contents),
            head,
            covered: 0,
            prepared: None,
            run: 0,
            attachment: String::new(),
            is_fenced: false,
            is_detached: false,
            pin: None,
            is_ephemeral: false,
            device: None,
            moving: None,
            snapshot_version: None,
            layer: None,
            source_layer: None,
            discarded_member: None,
        }
    }

    /// The state of a disk that has no record in the store. The format requires a commit, so it
    /// gets one with the point 0-0.
    pub fn without_record(contents: Contents) -> Self {
        let id = RecordId { epoch: 0, sequence: 0, writer: WriterId(0), kind: RecordKind::Release };
        Self::new(None, Head { id, time_ms: contents.created_ms, contents, same_since: id })
    }

    /// Prepares the state for a process of `node` that is opening the disk.
    pub fn begin_run(&mut self, node: Id, host: &dyn Host) {
        // The clock keeps a root that was restored from a backup from using its numbers again.
        self.run = (self.run + 1).max(host.wall_ms() / 1000);
        // A root that was copied to another machine is another node, and holds no claim.
        self.is_fenced |= self.claim.as_ref().is_some_and(|claim| claim.holder().node != node);
        if let Some((_, pin)) = &mut self.pin {
            pin.adopt(node, host.random());
        }
    }

    /// Whether the disk was rolled back since its last commit, so that the log applies to neither that
    /// nor a prepared one.
    pub fn is_rolled_back(&self) -> bool {
        self.layer.as_ref().is_some_and(|it| it.base.is_some())
    }

    /// The commit that the log applies to.
    pub fn base(&self) -> &Head {
        self.layer.as_ref().and_then(|it| it.base.as_ref()).unwrap_or(&self.head)
    }

    /// Whether a program that knows no ephemeral snapshots would misread the disk, or lose its root.
    pub fn needs_layers(&self) -> bool {
        self.layer.is_some() || self.pin.as_ref().is_some_and(|(_, pin)| pin.is_deferred())
    }

    /// Whether the size, the settings or the labels have changed since the last commit.
    pub fn has_uncommitted_edits(&self) -> bool {
        self.description != without_data(&self.head.contents)
    }

    /// Whether a program that knows no mirrors would break a promise by serving the disk.
    pub fn needs_mirrors(&self) -> bool {
        let prepared = self.prepared.as_ref().and_then(|it| it.record.contents.as_ref());
        let mut contents = [&self.description, &self.head.contents].into_iter().chain(prepared);
        self.claim.as_ref().is_some_and(|it| it.session().is_some() || contents.any(is_mirrored))
            || matches!(self.moving, Some(Move::Outgoing(_) | Move::Incoming(_)))
    }

    /// The group that the last commit names. Only a disk that is or will be a writer has one.
    pub fn membership(&self) -> Option<Membership> {
        let is_writer = self.claim.is_some() || self.incoming().is_some();
        Membership::of(&self.head.contents).filter(|_| is_writer)
    }

    /// The group that the disk is in, or that a prepared commit would put it in.
    pub fn group(&self) -> Option<Name> {
        let prepared = || Membership::of(self.prepared.as_ref()?.record.contents.as_ref()?);
        self.membership().or_else(prepared).map(|it| it.group)
    }

    pub fn outgoing(&self) -> Option<&OutgoingMove> {
        if let Some(Move::Outgoing(it)) = &self.moving { Some(it) } else { None }
    }

    /// `verb` says what cannot be done to the disk during a move.
    pub fn check_not_outgoing(&self, name: &Name, verb: &str) -> crate::Result<()> {
        let Some(OutgoingMove { to, .. }) = self.outgoing() else { return Ok(()) };
        Err(crate::Error::Invalid(format!(
            "disk \"{name}\" cannot be {verb} while it is moving to node {} ({}). Finish the move, or call it off.",
            to.host, to.node
        )))
    }

    pub fn incoming(&self) -> Option<&IncomingMove> {
        if let Some(Move::Incoming(it)) = &self.moving { Some(it) } else { None }
    }

    /// Once a release or a hand-over is prepared, the disk may have another owner, so it is not served.
    pub fn is_leaving(&self) -> bool {
        let is_last = |it: &PreparedCommit| it.id.kind == RecordKind::Release || it.is_hand_over();
        self.is_detached
            || self.prepared.as_ref().is_some_and(is_last)
            || self.outgoing().is_some_and(|it| it.offered.is_some())
    }
}

impl IncomingMove {
    /// Whether the owner's claim has ended by this commit, so that it can hand nothing over.
    pub fn is_over_at(&self, commit: RecordId) -> bool {
        let epoch = self.epoch.unwrap_or(0);
        commit.epoch > epoch || (commit.epoch == epoch && !commit.kind.keeps_hold())
    }
}

impl DeviceState {
    /// Without a fingerprint, the device and the log are accepted as they are found.
    pub fn accepts_anything(&self) -> bool {
        self.fingerprints.is_empty()
    }
}

fn without_data(contents: &Contents) -> Contents {
    Contents { root: Root::empty(contents.root.size_bytes), ..contents.clone() }
}
