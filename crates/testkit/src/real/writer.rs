//! A program that writes and syncs without pause, as a database does.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::wait_until;
use crate::{assert_same, noise};

const RECORD_BYTES: usize = 4096;
/// After this many, it starts at the top of the file again.
const SLOTS: u64 = 4096;

pub struct Writer {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Shared {
    synced: AtomicU64,
    longest_us: AtomicU64,
    stop: AtomicBool,
}

impl Writer {
    pub fn start(path: &Path) -> Self {
        let file = File::options().write(true).create(true).truncate(false).open(path).unwrap();
        let shared = Arc::new(Shared::default());
        let writing = shared.clone();
        let thread = std::thread::spawn(move || {
            while !writing.stop.load(SeqCst) {
                let (number, began) = (writing.synced.load(SeqCst), Instant::now());
                let at = number % SLOTS * RECORD_BYTES as u64;
                file.write_all_at(&noise(number, RECORD_BYTES), at).unwrap();
                file.sync_all().unwrap();
                writing.longest_us.fetch_max(began.elapsed().as_micros() as u64, SeqCst);
                writing.synced.store(number + 1, SeqCst);
            }
        });
        Self { shared, thread }
    }

    #[track_caller]
    pub fn wait_for_progress(&self) {
        let goal = self.shared.synced.load(SeqCst) + 10;
        wait_until("the writer goes on", || {
            assert!(!self.thread.is_finished(), "the writer got an error");
            self.shared.synced.load(SeqCst) >= goal
        });
    }

    /// The longest write and sync since the last call.
    pub fn take_longest(&self) -> Duration {
        Duration::from_micros(self.shared.longest_us.swap(0, SeqCst))
    }

    /// Returns how many records it has written.
    pub fn finish(self) -> u64 {
        self.shared.stop.store(true, SeqCst);
        self.thread.join().unwrap();
        self.shared.synced.load(SeqCst)
    }

    #[track_caller]
    pub fn check(path: &Path, records: u64) {
        let bytes = std::fs::read(path).unwrap();
        for number in records.saturating_sub(SLOTS)..records {
            let found = &bytes[(number % SLOTS) as usize * RECORD_BYTES..][..RECORD_BYTES];
            assert_same(found, &noise(number, RECORD_BYTES));
        }
    }
}
