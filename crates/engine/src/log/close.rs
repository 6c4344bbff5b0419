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
        *self.is_closed.lock() = true;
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
