//! All shards together: which of them has a line, and reading a frame through them.

use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mica_format::Hash;

use super::counters::Totals;
use super::hit::{Hit, Lease};
use super::segments::Segments;
use super::shape::Shape;
use super::shard::{Shard, page_mask};
use super::shard_files::{ShardFiles, stored_bytes};
use super::table::{Key, Line};
use crate::files::{Files, Wait};
use crate::pages::{ReadFault, Run};

/// A read is repeated if its slot may have changed meanwhile.
const READ_ATTEMPTS: usize = 4;

pub struct Shards {
    all: Vec<Shard>,
    pub shape: Shape,
    pub segments: Arc<Segments>,
    pub totals: Arc<Totals>,
}

/// The share of one line in some bytes of a frame.
pub struct Piece {
    pub part: u8,
    pub in_line: Range<u64>,
    /// Where it is among those bytes.
    pub among: Range<usize>,
}

impl Deref for Shards {
    type Target = [Shard];

    fn deref(&self) -> &[Shard] {
        &self.all
    }
}

impl Shards {
    /// It opens the files, but reads none of them.
    pub fn open(
        files: &dyn Files,
        dir: &Path,
        limit_bytes: u64,
        line_bytes: u64,
    ) -> io::Result<Self> {
        files.create_dir(dir)?;
        let stored = stored_bytes(files, dir)?;
        let shape = Shape::choose(limit_bytes, line_bytes, &stored);
        (shape.shards..stored.len() as u64)
            .for_each(|unused| ShardFiles::remove(files, dir, unused));
        let (segments, totals) =
            (Arc::new(Segments::new(dir, shape)), Arc::new(Totals::new(shape.lines())));
        let open = |number| {
            let files = ShardFiles::open(files, dir, number, line_bytes)?;
            Ok(Shard::new(number as usize, shape, files, segments.clone(), totals.clone()))
        };
        let all = (0..shape.shards).map(open).collect::<io::Result<_>>()?;
        Ok(Self { all, shape, segments, totals })
    }

    /// Loads each shard as the iterator reaches it.
    pub fn loaded(&self) -> impl Iterator<Item = &Shard> {
        self.all.iter().inspect(|shard| shard.load())
    }

    /// Returns the shard for new lines of the frame, loaded.
    pub fn home(&self, id: &Hash) -> &Shard {
        let shard = &self.all[self.shape.home(id.prefix())];
        shard.load();
        shard
    }

    /// Asks each shard that may have lines of the frame. Only [`Wait::Yes`] loads shards.
    fn find<'a, T>(
        &'a self,
        prefix: u64,
        wait: Wait,
        mut ask: impl FnMut(&'a Shard) -> Option<T>,
    ) -> Option<T> {
        let ready = |number: usize| {
            let shard = &self.all[number];
            if wait == Wait::Yes {
                shard.load();
            }
            shard.is_loaded().then_some(shard)
        };
        ready(self.shape.home(prefix)).and_then(&mut ask).or_else(|| {
            let former = self.shape.former_homes(prefix).filter_map(ready);
            former.filter(|shard| shard.has_strays()).find_map(ask)
        })
    }

    pub fn split(&self, bytes: Range<u64>) -> impl Iterator<Item = Piece> + use<> {
        let (size, shift) = (self.shape.line_bytes, self.shape.line_bytes.ilog2());
        (bytes.start >> shift..(bytes.end + size - 1) >> shift).map(move |part| {
            let (start, end) = (bytes.start.max(part * size), bytes.end.min((part + 1) * size));
            let among = (start - bytes.start) as usize..(end - bytes.start) as usize;
            Piece { part: part as u8, in_line: start - part * size..end - part * size, among }
        })
    }

    pub fn used_bytes(&self) -> u64 {
        self.totals.lines.load(Relaxed) * self.shape.line_bytes + self.segments.bytes()
    }

    pub fn peek(&self, key: Key, wait: Wait) -> Option<Line> {
        self.find(key.prefix, wait, |shard| Some(shard.space().lines.peek(key)?.1))
    }

    /// Returns the line, and marks it as recently used. It may have to load shards.
    pub fn touch(&self, key: Key) -> Option<Line> {
        self.find(key.prefix, Wait::Yes, |shard| Some(shard.space().lines.get(key)?.1))
    }

    /// Whether all lines of a frame with this prefix are cached. It may have to load shards.
    pub fn has_frame(&self, prefix: u64) -> bool {
        let line = |part| self.peek(Key { prefix, part }, Wait::Yes);
        (0..).map_while(line).any(Line::ends_frame)
    }

    fn lookup(&self, id: &Hash, piece: &Piece, wait: Wait) -> Option<Hit<'_>> {
        let wanted = page_mask(&piece.in_line);
        self.find(id.prefix(), wait, |shard| shard.lookup(id, piece.part, wanted, wait))
    }

    pub fn is_current(&self, lease: &Lease) -> bool {
        self.all[lease.shard as usize].is_current(lease)
    }

    pub fn locate(&self, id: &Hash, piece: Piece, found: &mut dyn FnMut(Run, Lease)) -> bool {
        let Some(hit) = self.lookup(id, &piece, Wait::No) else { return false };
        let runs = hit.runs(piece.in_line, Wait::No, |_, run| {
            found(run, hit.lease);
            Ok(())
        });
        runs.is_ok()
    }

    pub fn read(&self, id: &Hash, piece: &Piece, buffer: &mut [u8], wait: Wait) -> bool {
        for _ in 0..READ_ATTEMPTS {
            let Some(hit) = self.lookup(id, piece, wait) else { return false };
            let read = hit.read(piece.in_line.start, buffer, wait);
            // A line that was evicted meanwhile may hold another disk's bytes, whatever their CRC.
            if !self.is_current(&hit.lease) {
                continue;
            }
            if wait == Wait::Yes && matches!(read, Err(ReadFault::Damaged | ReadFault::Io(_))) {
                self.all[hit.lease.shard as usize].discard(&hit.lease);
            }
            return read.is_ok();
        }
        false
    }
}
