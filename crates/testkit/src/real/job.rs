//! The loads that benchmarks put on a disk: through fio, or through libblkio, which Debian's fio lacks.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::measure::{Fio, STRIDE, setting};
use super::{Virtio, VirtioQueue};
use crate::{KIB, MIB, noise};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    WriteAndFlush,
}

/// Long requests follow each other, and short ones are random.
#[derive(Clone, Copy)]
pub struct Job {
    pub kind: Kind,
    pub bytes: usize,
    pub depth: usize,
}

/// When a job ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    /// After `RUNTIME` seconds.
    Time,
    /// After `RUNTIME` seconds, or before it would use a block twice.
    TimeOrEnd,
    /// When it has used every block once.
    End,
    /// The same, after a flush.
    Flushed,
}

/// Where a disk is served.
#[derive(Clone)]
pub enum Target {
    /// An NBD address, or the path of a device or a file.
    Fio(String),
    VhostUser(String),
}

impl Job {
    pub fn is_random(self) -> bool {
        self.bytes < 128 * KIB
    }

    pub fn name(self, frontend: &str) -> String {
        let size = match self.bytes {
            MIB.. => format!("{}M", self.bytes / MIB),
            _ => format!("{}K", self.bytes / KIB),
        };
        let (order, depth) = (if self.is_random() { "random" } else { "sequential" }, self.depth);
        match self.kind {
            Kind::Read => format!("{frontend}: {size} {order} read, depth {depth}"),
            Kind::Write => format!("{frontend}: {size} {order} write, depth {depth}"),
            Kind::WriteAndFlush => format!("{frontend}: {size} {order} write plus flush"),
        }
    }

    /// Runs the job on these MiB of the disk, and returns the requests a second.
    pub fn run(self, target: &Target, mib: Range<usize>, until: Until) -> f64 {
        match target {
            Target::Fio(target) => Fio::run(target, &self.fio_options(mib, until)).iops(),
            Target::VhostUser(socket) => {
                let mut client = Virtio::connect(socket, 1, false).unwrap();
                self.run_on_queue(&mut client.queues[0], mib, until)
            }
        }
    }

    pub fn fio_options(self, mib: Range<usize>, until: Until) -> String {
        let order = if self.is_random() { "rand" } else { "" };
        let side = if self.kind == Kind::Read { "read" } else { "write" };
        let end = match until {
            Until::Time => "--time_based=1",
            Until::TimeOrEnd => "--time_based=0",
            Until::End => "--time_based=0 --runtime=0",
            Until::Flushed => "--time_based=0 --runtime=0 --end_fsync=1",
        };
        format!(
            "--rw={order}{side} --bs={} --iodepth={} --fsync={} --offset={}m --size={}m {end}",
            self.bytes,
            self.depth,
            u8::from(self.kind == Kind::WriteAndFlush),
            mib.start,
            mib.len()
        )
    }

    fn run_on_queue(self, queue: &mut VirtioQueue, mib: Range<usize>, until: Until) -> f64 {
        let blocks = (mib.len() * MIB / self.bytes) as u64;
        let (step, mut next) =
            if self.is_random() { (STRIDE, fastrand::u64(..blocks)) } else { (1, 0) };
        queue.fill_buffer(&noise(fastrand::u64(..), self.depth * self.bytes));
        let mut begin = |queue: &mut VirtioQueue, place| {
            let offset = (mib.start * MIB) as u64 + next * self.bytes as u64;
            queue.begin(self.kind != Kind::Read, offset, place, self.bytes);
            next = (next + step) % blocks;
        };
        let (runtime, began) = (Duration::from_secs(setting("RUNTIME", 2)), Instant::now());
        let goes_on = |begun| {
            (until == Until::Time || begun < blocks)
                && (matches!(until, Until::End | Until::Flushed) || began.elapsed() < runtime)
        };
        let (mut begun, mut done) = (self.depth as u64, 0);
        (0..self.depth).for_each(|slot| begin(queue, slot * self.bytes));
        while done < begun {
            for place in queue.reap() {
                done += 1;
                if self.kind == Kind::WriteAndFlush {
                    queue.flush();
                }
                if goes_on(begun) {
                    begun += 1;
                    begin(queue, place);
                }
            }
        }
        if until == Until::Flushed {
            queue.flush();
        }
        done as f64 / began.elapsed().as_secs_f64()
    }
}
