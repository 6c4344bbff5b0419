//! GC with no retention and no grace.

use crate::bucket::{
    CHUNK, Key, Kind, Listing, Name, Objects, Record, Request, Value, disk_records, pack, records,
};
use crate::{Actor, Reply, Rule};

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
enum Step {
    PutMarker,
    ListMarkers,
    RemoveRival,
    ListFirst,
    ListSecond,
    CheckBeforeRecords,
    PutDropped(usize),
    DeleteRecord,
    ListObjects,
    /// Both belong to the first marking, or to the second.
    ListIntents(bool),
    ListRecords(bool),
    PutDoomed,
    CheckBeforeObjects,
    DeleteObject,
    RemoveDoomed,
    RemoveMarker,
    Done,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq)]
pub struct Collector {
    step: Step,
    /// Counts down, and names the run.
    run: u8,
    force: bool,
    rival: u8,
    /// The state's epoch in the first listing.
    epoch: u8,
    stale: Vec<Record>,
    candidates: Objects,
    /// What the first listing of a marking has shown, for the second.
    noted: Listing,
    doomed_chunk: bool,
    lost_a_reply: bool,
}

impl Collector {
    const FORCING: u8 = 100;

    pub fn runs(count: u8) -> Actor {
        Actor::Collector(Self::new(count, false))
    }

    pub fn forcing() -> Actor {
        Actor::Collector(Self::new(Self::FORCING, true))
    }

    fn new(run: u8, force: bool) -> Self {
        let (stale, noted) = Default::default();
        let step = if run == 0 { Step::Done } else { Step::PutMarker };
        Self {
            step,
            run,
            force,
            rival: 0,
            epoch: 0,
            stale,
            candidates: 0,
            noted,
            doomed_chunk: false,
            lost_a_reply: false,
        }
    }

    fn next_object(&self) -> Objects {
        1 << self.candidates.trailing_zeros()
    }

    pub fn request(&self) -> Option<Request> {
        let empty = |key| Request::Put(key, Value::default());
        Some(match self.step {
            Step::PutMarker => empty(Key::Run(self.run)),
            Step::ListMarkers => Request::List(|key| matches!(key, Key::Run(_))),
            Step::RemoveRival => Request::Delete(Key::Run(self.rival)),
            Step::ListFirst | Step::ListSecond => Request::List(disk_records),
            Step::CheckBeforeRecords | Step::CheckBeforeObjects => Request::Look,
            Step::PutDropped(index) => empty(Key::Dropped(self.stale[index])),
            Step::DeleteRecord => Request::Delete(Key::Record(self.stale[0])),
            Step::ListObjects => Request::List(|key| matches!(key, Key::Object(_))),
            Step::ListIntents(_) => Request::List(|key| matches!(key, Key::Intent(..))),
            Step::ListRecords(_) => Request::List(records),
            Step::PutDoomed => empty(Key::Doomed(self.run)),
            Step::DeleteObject => Request::Delete(Key::Object(self.next_object())),
            Step::RemoveDoomed => Request::Delete(Key::Doomed(self.run)),
            Step::RemoveMarker => Request::Delete(Key::Run(self.run)),
            Step::Done => return None,
        })
    }

    pub fn advance(&mut self, reply: Reply) {
        let seen = reply.seen;
        self.step = match self.step {
            Step::PutMarker => Step::ListMarkers,
            Step::ListMarkers => match seen.0.keys().find(|key| **key != Key::Run(self.run)) {
                Some(&Key::Run(rival)) if self.force => {
                    self.rival = rival;
                    Step::RemoveRival
                }
                Some(_) => Step::RemoveMarker,
                None => Step::ListFirst,
            },
            Step::RemoveRival => Step::ListFirst,
            Step::ListFirst => {
                self.choose_stale(seen);
                self.spare_claimed(&reply);
                if self.stale.is_empty() { Step::ListObjects } else { Step::ListSecond }
            }
            Step::ListSecond => {
                if reply.has(Rule::GcListsRecordsTwice) {
                    self.spare_claimed(&reply);
                }
                if self.stale.is_empty() { Step::ListObjects } else { Step::CheckBeforeRecords }
            }
            Step::CheckBeforeRecords | Step::CheckBeforeObjects
                if !seen.has(Key::Run(self.run)) =>
            {
                Step::RemoveMarker
            }
            Step::CheckBeforeRecords if reply.has(Rule::GcNamesDroppedCommits) => {
                Step::PutDropped(0)
            }
            Step::PutDropped(index) if index + 1 < self.stale.len() => Step::PutDropped(index + 1),
            Step::CheckBeforeRecords | Step::PutDropped(_) => Step::DeleteRecord,
            Step::DeleteRecord => {
                self.stale.remove(0);
                if self.stale.is_empty() { Step::ListObjects } else { Step::DeleteRecord }
            }
            Step::ListObjects => {
                self.candidates = seen.objects();
                self.begin_marking(&reply, false)
            }
            Step::ListIntents(again) | Step::ListRecords(again) => {
                self.go_on_marking(&reply, again)
            }
            Step::PutDoomed => self.begin_marking(&reply, true),
            Step::CheckBeforeObjects | Step::DeleteObject => {
                if self.step == Step::DeleteObject {
                    self.candidates &= !self.next_object();
                    self.lost_a_reply |=
                        reply.was_lost && reply.has(Rule::GcKeepsItsListAfterALostReply);
                }
                match self.candidates {
                    0 if self.doomed_chunk && !self.lost_a_reply => Step::RemoveDoomed,
                    0 => Step::RemoveMarker,
                    _ => Step::DeleteObject,
                }
            }
            Step::RemoveDoomed => Step::RemoveMarker,
            Step::RemoveMarker => {
                return *self = Self::new(if self.force { 0 } else { self.run - 1 }, false);
            }
            Step::Done => unreachable!(),
        };
    }

    /// Every commit but the state, a takeover and what that started from.
    fn choose_stale(&mut self, listing: &Listing) {
        let commits: Vec<_> = listing.commits(Name::Disk).collect();
        let fencing = |record: &Record| {
            commits.iter().any(|(other, value)| {
                other.kind == Kind::Takeover && (other == record || value.follows == Some(*record))
            })
        };
        self.stale = commits
            .iter()
            .skip(1)
            .map(|(record, _)| *record)
            .filter(|record| !fencing(record))
            .collect();
        self.epoch = commits.first().map_or(0, |(state, _)| state.epoch);
    }

    fn spare_claimed(&mut self, reply: &Reply) {
        let is_open = |claim: &Record| {
            claim.kind == Kind::Claim
                && claim.epoch > self.epoch
                && !reply.seen.is_withdrawn(claim.writer)
        };
        let named: Vec<_> = reply
            .seen
            .records(Name::Disk)
            .filter(|(claim, _)| is_open(claim))
            .map(|(_, value)| value.follows)
            .collect();
        self.stale.retain(|&commit| {
            !reply.has(Rule::GcKeepsWhatAClaimNames)
                || named.iter().all(|&named| Some(commit) < named)
        });
    }

    fn begin_marking(&self, reply: &Reply, again: bool) -> Step {
        match again && !reply.has(Rule::GcMarksAgain) {
            true => Step::CheckBeforeObjects,
            false => Step::ListIntents(again),
        }
    }

    fn go_on_marking(&mut self, reply: &Reply, again: bool) -> Step {
        self.noted.0.extend(reply.seen.0.clone());
        if self.step == Step::ListIntents(again) {
            return Step::ListRecords(again);
        }
        let seen = std::mem::take(&mut self.noted);
        self.candidates &= !needed(&seen, reply);
        if again {
            return Step::CheckBeforeObjects;
        }
        self.doomed_chunk = self.candidates & CHUNK != 0;
        match self.candidates {
            0 => Step::RemoveMarker,
            _ if self.doomed_chunk => Step::PutDoomed,
            _ => self.begin_marking(reply, true),
        }
    }
}

fn needed(seen: &Listing, reply: &Reply) -> Objects {
    let roots = [Name::Disk, Name::Fork]
        .into_iter()
        .flat_map(|name| seen.records(name))
        .fold(0, |all, (_, value)| all | value.root);
    let in_flight = seen.holds().flat_map(|(hold, value)| {
        (if hold.kind == Kind::Claim { 0 } else { value.next_pack }..3)
            .map(move |number| (hold.writer, number))
    });
    in_flight.fold(roots, |all, (writer, number)| {
        let has_intent =
            seen.has(Key::Intent(writer, number)) && reply.has(Rule::WriterAnnouncesChunks);
        all | if reply.has(Rule::GcSparesPacksInFlight) { pack(writer, number) } else { 0 }
            | if has_intent { CHUNK } else { 0 }
    })
}
