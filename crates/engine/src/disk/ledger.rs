//! What a node knows of an attached disk besides its writes, kept on the SSD.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::envelope::{self, Enveloped};
use mica_format::record::{Contents, RecordId, RecordKind};
use mica_store::{Claim, Head, Noted, Origin, Pin};
use minicbor::{Decode, Encode};

use crate::files::{File, Files};
use crate::log::MARKS_FILE;

/// Two copies that are overwritten in place, one after the other. So a power cut leaves one whole,
/// rot cannot bring back an older state, and a full filesystem does not stop a checkpoint.
const COPIES: [&str; 2] = ["state.0", "state.1"];
const RESERVED_BYTES: usize = 16 << 10;
/// Format 1 has no limit on a setting's value, and a state holds each value up to three times.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug, Encode, Decode)]
pub struct State {
    #[n(0)]
    pub generation: u64,
    /// `None` for a read-only or an ephemeral disk.
    #[n(1)]
    pub claim: Option<Claim>,
    /// The commit that the log lies on.
    #[n(2)]
    pub head: Head,
    /// `head` holds the log up to this entry.
    #[n(3)]
    pub covered: u64,
    /// A record that may or may not have reached the store.
    #[n(4)]
    pub noted: Option<Noted>,
    /// Numbers the processes that had this claim, so that each has its own pack numbers.
    #[n(5)]
    pub run: u64,
    /// The size, settings and labels that the next commit gets. Its root is empty.
    #[n(6)]
    pub wanted: Contents,
    /// How the disk is offered to its guest. Only the node reads it.
    #[n(7)]
    pub attachment: String,
    #[n(8)]
    pub fenced: bool,
    /// The disk is detached, and only its files remain.
    #[n(9)]
    pub detached: bool,
    /// For a disk without a claim: the commit that has the root of `head`, and what keeps it from GC.
    #[n(10)]
    pub pin: Option<(Origin, Pin)>,
    /// It takes writes without a claim, and never saves them.
    #[n(11)]
    pub ephemeral: bool,
    /// What the log's segments are marked with: the claim's epoch, or 0 if the log began without one.
    #[n(12)]
    pub log_epoch: u64,
    /// The backing, unless that is the store. Then `head` is empty, and `covered` is what the device has.
    #[n(13)]
    pub device: Option<crate::device::Identity>,
}

impl Enveloped for State {
    const MAGIC: [u8; 4] = *b"miDS";
}

impl State {
    pub fn new(
        claim: Option<Claim>,
        pin: Option<(Origin, Pin)>,
        head: Head,
        attachment: String,
    ) -> Self {
        let wanted = without_data(&head.contents);
        Self {
            generation: 0,
            ephemeral: false,
            device: None,
            log_epoch: claim.as_ref().map_or(0, Claim::epoch),
            claim,
            head,
            covered: 0,
            noted: None,
            run: 0,
            wanted,
            attachment,
            fenced: false,
            detached: false,
            pin,
        }
    }

    /// Of a disk that the store has no record of.
    pub fn local(contents: Contents, attachment: String) -> Self {
        let id = RecordId {
            epoch: 0,
            sequence: 0,
            writer: mica_format::WriterId(0),
            kind: RecordKind::Release,
        };
        Self::new(
            None,
            None,
            Head { id, time_ms: contents.created_ms, contents, same_since: id },
            attachment,
        )
    }

    pub fn is_read_only(&self) -> bool {
        self.device.as_ref().map_or(self.claim.is_none() && !self.ephemeral, |it| it.read_only)
    }

    pub fn has_unsaved_edits(&self) -> bool {
        self.device.is_none() && self.wanted != without_data(&self.head.contents)
    }

    pub fn accounts_for(&self, record: &RecordId) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.accounts_for(record, self.noted.as_ref()))
    }

    /// Once a release is noted the disk may have another owner, so it can never be served again.
    pub fn is_leaving(&self) -> bool {
        self.detached
            || self.noted.as_ref().is_some_and(|noted| noted.id.kind == RecordKind::Release)
    }
}

fn without_data(contents: &Contents) -> Contents {
    Contents { root: mica_format::node::Root::empty(contents.root.size_bytes), ..contents.clone() }
}

pub struct Ledger {
    copies: [Arc<dyn File>; 2],
}

impl Ledger {
    pub fn open(files: &dyn Files, dir: &Path) -> io::Result<Self> {
        let [first, second] = COPIES.map(|name| files.open(&dir.join(name)));
        Ok(Self { copies: [first?, second?] })
    }

    /// The newest copy that is intact.
    pub fn read(&self) -> io::Result<Option<State>> {
        let mut newest: Option<State> = None;
        for copy in &self.copies {
            match envelope::open::<State>(&copy.read_start(MAX_BYTES)?, "") {
                Ok((state, _))
                    if newest.as_ref().is_none_or(|other| state.generation > other.generation) =>
                {
                    newest = Some(state)
                }
                Err(newer @ mica_format::Error::Newer(_)) => {
                    return Err(io::Error::other(format!("it {newer}")));
                }
                _ => {}
            }
        }
        Ok(newest)
    }

    pub fn write(&self, state: &mut State) -> io::Result<()> {
        let held = |copy: &Arc<dyn File>| {
            let stored = envelope::open::<State>(&copy.read_start(MAX_BYTES).ok()?, "");
            stored.ok().map(|(state, _)| state.generation)
        };
        // If a crash left the copies unequal, the better one must outlast the next tear.
        let mut copies = self.copies.each_ref().map(|copy| (held(copy), copy));
        copies.sort_by_key(|(generation, _)| *generation);
        let bytes = seal(state, copies[1].0.unwrap_or(0));
        copies.iter().try_for_each(|(_, copy)| copy.write(&bytes, 0).and_then(|()| copy.sync()))
    }

    /// Only for the first state. A power cut may lose it, until [`Self::sync`].
    pub fn write_unsynced(&self, state: &mut State) -> io::Result<()> {
        let bytes = seal(state, 0);
        self.copies.iter().try_for_each(|copy| copy.write(&bytes, 0))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.copies.iter().try_for_each(|copy| copy.sync())
    }
}

fn seal(state: &mut State, stored_generation: u64) -> Vec<u8> {
    state.generation = stored_generation.max(state.generation) + 1;
    let mut bytes = envelope::seal(state, "");
    bytes.resize(bytes.len().next_multiple_of(RESERVED_BYTES), 0);
    bytes
}

pub fn damaged_state() -> io::Error {
    io::Error::other("both copies of its state are damaged")
}

/// Makes a disk's folder, and the names in it, survive a power cut.
pub fn sync_folder(files: &dyn Files, dir: &Path) -> io::Result<()> {
    dir.ancestors().take(2).try_for_each(|folder| files.sync_dir(folder))
}

/// Whether the folder shows no trace of a write.
pub fn has_only_state(files: &dyn Files, dir: &Path) -> io::Result<bool> {
    let is_empty =
        |name| files.open(&dir.join(name)).and_then(|it| it.size()).is_ok_and(|it| it == 0);
    let is_harmless = |name: &String| {
        COPIES.contains(&name.as_str()) || (name == MARKS_FILE && is_empty(MARKS_FILE))
    };
    Ok(files.list(dir)?.iter().all(is_harmless))
}

/// Deletes a disk's folder. The state goes last, so that a crash leaves no log without it.
pub fn erase(files: &dyn Files, dir: &Path) -> io::Result<()> {
    let (state, log): (Vec<_>, Vec<_>) =
        files.list(dir)?.into_iter().partition(|name| COPIES.contains(&name.as_str()));
    for names in [log, state] {
        names.iter().try_for_each(|name| files.remove(&dir.join(name)))?;
        files.sync_dir(dir)?;
    }
    files.remove_dir(dir)?;
    files.sync_dir(&dir.parent().map(PathBuf::from).unwrap_or_default())
}
