//! The two files that hold a disk's state, and the folder that they are in.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::envelope;

use super::stored::State;
use crate::files::{File, Files};
use crate::log::MARKS_FILE;

/// The two copies are overwritten in place, one after the other. So a power cut leaves one whole,
/// corruption cannot bring back an older state, and a full filesystem does not stop a checkpoint.
const COPIES: [&str; 2] = ["state.0", "state.1"];
const RESERVED_BYTES: usize = 16 << 10;
/// Format 1 has no limit on a setting's value, and a state holds each value up to three times.
const MAX_BYTES: u64 = 256 << 20;

pub struct StateCopies {
    pub dir: PathBuf,
    copies: [Arc<dyn File>; 2],
}

impl StateCopies {
    pub fn open(files: &dyn Files, dir: &Path) -> io::Result<Self> {
        let [first, second] = COPIES.map(|name| files.open(&dir.join(name)));
        Ok(Self { dir: dir.into(), copies: [first?, second?] })
    }

    /// Returns the newest copy that is intact.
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
        // If a crash left the copies unequal, the newer one is written last, so that it survives a
        // tear.
        let mut copies = self.copies.each_ref().map(|copy| (held(copy), copy));
        copies.sort_by_key(|(generation, _)| *generation);
        let bytes = seal(state, copies[1].0.unwrap_or(0));
        copies.iter().try_for_each(|(_, copy)| copy.write(&bytes, 0).and_then(|()| copy.sync()))
    }

    /// This is only for the first state. A power cut may lose it, until [`Self::sync`].
    pub fn write_unsynced(&self, state: &mut State) -> io::Result<()> {
        let bytes = seal(state, 0);
        self.copies.iter().try_for_each(|copy| copy.write(&bytes, 0))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.copies.iter().try_for_each(|copy| copy.sync())
    }

    /// Makes the folder, and the names in it, survive a power cut.
    pub fn sync_folder(&self, files: &dyn Files) -> io::Result<()> {
        self.dir.ancestors().take(2).try_for_each(|folder| files.sync_dir(folder))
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
