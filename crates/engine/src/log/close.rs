//! Closing a log for good, and opening it as another folder's without copying its data.

use std::io;
use std::path::Path;

use mica_block::IoError;
use mica_format::segment::Mark;

use super::recover::MAX_SLOTS;
use super::shared::SEGMENT_PREFIX;
use super::{Log, MARKS_FILE};

impl Log {
    /// Once this has returned, the log's files are synced and never change again. It can still be
    /// read. It waits for the SSD.
    pub fn close(&self) -> Result<(), IoError> {
        *self.is_closed.write() = true;
        self.set_paused(true);
        self.seal_active();
        self.sync()
    }

    /// Gives the folder `dir` the files of this log, which must be closed. A log that opens them
    /// there only reads them, as it does with all that it recovers.
    pub fn link_into(&self, dir: &Path) -> io::Result<()> {
        let (files, slots) =
            (&self.options.files, self.tail.lock().held.keys().copied().collect::<Vec<_>>());
        for slot in slots {
            let name = format!("{SEGMENT_PREFIX}{slot}");
            files.link(&self.options.dir.join(&name), &dir.join(&name))?;
        }
        let marks = files.open(&dir.join(MARKS_FILE))?;
        marks.write(&self.marks.read_start(MAX_SLOTS * Mark::BYTES as u64)?, 0)?;
        marks.sync().and_then(|()| files.sync_dir(dir))
    }
}

#[tokio::test]
async fn log_is_forgotten_only_after_the_deletions_under_way() {
    use std::sync::Arc;

    use crate::files::{Files, SystemFiles};

    let (dir, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Handle::current());
    let options = super::LogOptions {
        dir: dir.path().into(),
        files: Arc::new(SystemFiles),
        host: Arc::new(mica_store::host::SystemHost::new(runtime).unwrap()),
        first_budget: Arc::new(super::Budget::new(64 << 20)),
        later_budget: Default::default(),
        pool: None,
        disk: Default::default(),
        epoch: 0,
        is_optional: false,
        accepts_missing_entries: false,
    };
    let state = crate::state::State::without_record(Default::default());
    let log = Log::open(options, &state.head, 0, 0, None).unwrap();
    for _ in 0..200 {
        log.take_spare(&dir.path().join("spare"), 0).unwrap();
    }
    std::thread::scope(|scope| {
        scope.spawn(|| log.reclaim(true));
        while !log.tail.lock().spare.is_empty() {
            std::hint::spin_loop();
        }
        log.forget();
        assert_eq!(SystemFiles.list(dir.path()).unwrap(), [MARKS_FILE]);
    });
}
