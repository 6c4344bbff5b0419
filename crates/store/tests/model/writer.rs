//! A node that claims the disk and checkpoints. Each checkpoint overwrites all that was there.

use crate::bucket::{CHUNK, Key, Kind, Name, Objects, Record, Request, Value, disk_records, pack};
use crate::{Actor, Reply, Rule};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Step {
    ListFirst,
    PutClaim,
    ListAgain,
    Withdraw,
    PutIntent,
    ListDoomed,
    HeadChunk,
    PutChunk,
    PutPack,
    PutCommit,
    Confirm,
    Idle,
    Stopped,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Writer {
    step: Step,
    force: bool,
    /// Its last checkpoint writes what the chunk holds.
    wants_chunk: bool,
    checkpoints_left: u8,
    /// The record that it sends next, or has just sent.
    record: Record,
    value: Value,
    /// The commit that its guest's disk lies on, once it serves one.
    base: Option<Record>,
}

impl Writer {
    pub const FIRST_COMMIT: Record =
        Record { name: Name::Disk, epoch: 1, sequence: 1, writer: 0, kind: Kind::Commit };

    pub fn owner(checkpoints: u8, wants_chunk: bool) -> Actor {
        let (record, value) = (Self::FIRST_COMMIT, Value { next_pack: 1, ..Value::default() });
        let mut owner = Self {
            step: Step::Idle,
            force: false,
            wants_chunk,
            checkpoints_left: checkpoints,
            record,
            value,
            base: None,
        };
        owner.serve(record);
        Actor::Writer(owner)
    }

    pub fn claimant(id: u8, force: bool, checkpoints: u8) -> Actor {
        let record =
            Record { epoch: 0, sequence: 0, writer: id, kind: Kind::Claim, ..Self::FIRST_COMMIT };
        Actor::Writer(Self {
            step: Step::ListFirst,
            force,
            wants_chunk: false,
            checkpoints_left: checkpoints,
            record,
            value: Value::default(),
            base: None,
        })
    }

    /// Its epoch and its base, while it serves a guest.
    pub fn serves(&self) -> Option<(u8, Record)> {
        self.base.filter(|_| self.step != Step::Stopped).map(|base| (self.record.epoch, base))
    }

    /// Whether a lost reply ends its attempt, where others send the request again.
    pub fn gives_up(&self) -> bool {
        self.step == Step::PutCommit && self.record.kind == Kind::Takeover
    }

    fn own_pack(&self) -> Objects {
        pack(self.record.writer, self.value.next_pack - 1)
    }

    fn serve(&mut self, base: Record) {
        self.base = Some(base);
        let Some(left) = self.checkpoints_left.checked_sub(1) else {
            return self.step = Step::Idle;
        };
        self.checkpoints_left = left;
        self.record =
            Record { sequence: self.record.sequence + 1, kind: Kind::Commit, ..self.record };
        self.value = Value { follows: Some(base), next_pack: self.value.next_pack + 1, root: 0 };
        self.value.root = self.own_pack();
        self.step = if self.wants_chunk && left == 0 { Step::PutIntent } else { Step::PutPack };
    }

    pub fn request(&self) -> Option<Request> {
        let empty = |key| Request::Put(key, Value::default());
        Some(match self.step {
            Step::ListFirst | Step::ListAgain | Step::Confirm => Request::List(disk_records),
            Step::PutClaim | Step::PutCommit => Request::Put(Key::Record(self.record), self.value),
            Step::Withdraw => empty(Key::Record(Record {
                sequence: u8::MAX,
                kind: Kind::Withdrawal,
                ..self.record
            })),
            Step::PutIntent => empty(Key::Intent(self.record.writer, self.value.next_pack - 1)),
            Step::ListDoomed => Request::List(|key| matches!(key, Key::Doomed(_))),
            Step::HeadChunk => Request::Look,
            Step::PutChunk => empty(Key::Object(CHUNK)),
            Step::PutPack => empty(Key::Object(self.own_pack())),
            Step::Idle | Step::Stopped => return None,
        })
    }

    pub fn advance(&mut self, reply: Reply) {
        let (seen, state) = (reply.seen, reply.seen.state(Name::Disk));
        let mut rivals =
            seen.holds().map(|(hold, _)| hold).filter(|hold| hold.writer != self.record.writer);
        self.step = match self.step {
            Step::ListFirst if state.is_none() || (rivals.next().is_some() && !self.force) => {
                Step::Stopped
            }
            Step::ListFirst => {
                self.record.epoch =
                    seen.records(Name::Disk).map(|(record, _)| record.epoch).max().unwrap_or(0) + 1;
                self.value.follows = state.map(|(state, _)| state);
                Step::PutClaim
            }
            Step::PutClaim => Step::ListAgain,
            Step::ListAgain => {
                let rivals: Vec<_> = rivals.filter(|_| reply.has(Rule::ClaimLooksAgain)).collect();
                let Some((state, value)) = state else { return self.step = Step::Withdraw };
                if rivals.iter().chain([&state]).any(|other| other.epoch >= self.record.epoch)
                    || !(rivals.is_empty() || self.force)
                {
                    Step::Withdraw
                } else if rivals.is_empty() || !reply.has(Rule::TakeoverCommitsFirst) {
                    return self.serve(state);
                } else {
                    self.record = Record { sequence: 1, kind: Kind::Takeover, ..self.record };
                    self.value = Value { follows: Some(state), root: value.root, next_pack: 0 };
                    Step::PutCommit
                }
            }
            Step::Withdraw => Step::Stopped,
            Step::PutIntent => Step::ListDoomed,
            Step::ListDoomed if !seen.0.is_empty() && reply.has(Rule::WriterAvoidsDoomedChunks) => {
                Step::PutPack
            }
            Step::ListDoomed => {
                self.value.root |= CHUNK;
                Step::HeadChunk
            }
            Step::HeadChunk if !seen.has(Key::Object(CHUNK)) => Step::PutChunk,
            Step::HeadChunk | Step::PutChunk => Step::PutPack,
            Step::PutPack => Step::PutCommit,
            Step::PutCommit if reply.was_lost && self.gives_up() => {
                if reply.has(Rule::TakeoverIsNeverWithdrawn) {
                    Step::Stopped
                } else {
                    Step::Withdraw
                }
            }
            Step::PutCommit => Step::Confirm,
            Step::Confirm => {
                let is_newest = state.is_some_and(|(state, _)| state == self.record)
                    && rivals.all(|rival| rival.epoch <= self.record.epoch);
                if !is_newest && reply.has(Rule::CommitLooks) {
                    return self.step = Step::Stopped;
                }
                reply.counted.insert(self.record);
                return self.serve(self.record);
            }
            Step::Idle | Step::Stopped => unreachable!(),
        };
    }
}
