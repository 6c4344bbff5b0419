//! The two files that hold a disk's state, and the folder that they are in.

use std::io;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mica_format::envelope::{self, Enveloped, Features};

use super::stored::State;
use crate::files::{File, Files};
use crate::log::MARKS_FILE;

/// The two copies are overwritten in place, one after the other. So a power cut leaves one whole,
/// corruption cannot bring back an older state, and a full filesystem does not stop a checkpoint.
const COPIES: [&str; 2] = ["state.0", "state.1"];
const RESERVED_BYTES: usize = 16 << 10;
/// Format 1 has no limit on a setting's value, and a state holds each value up to three times.
const MAX_BYTES: u64 = 256 << 20;

/// What is kept in two copies.
pub trait Stored: Enveloped {
    /// It rises with each write, and so tells which of the two copies is newer.
    fn generation(&mut self) -> &mut u64;

    /// What a program has to know to use it.
    fn features(&self) -> Features {
        Features::default()
    }
}

impl Stored for State {
    fn generation(&mut self) -> &mut u64 {
        &mut self.generation
    }

    fn features(&self) -> Features {
        let read = if self.needs_mirrors() { Features::MIRRORED } else { 0 };
        let read = read | if self.needs_layers() { Features::LAYERED } else { 0 };
        let read = read | if self.group().is_some() { Features::GROUPED } else { 0 };
        Features { read, ..Features::default() }
    }
}

pub type StateCopies = Copies<State>;

pub struct Copies<T> {
    pub dir: PathBuf,
    copies: [Arc<dyn File>; 2],
    stored: PhantomData<T>,
}

impl<T: Stored> Copies<T> {
    pub fn open(files: &dyn Files, dir: &Path) -> io::Result<Self> {
        let [first, second] = COPIES.map(|name| files.open(&dir.join(name)));
        Ok(Self { dir: dir.into(), copies: [first?, second?], stored: PhantomData })
    }

    /// Returns the newest copy that is intact.
    pub fn read(&self) -> io::Result<Option<T>> {
        let mut intact = Vec::new();
        for copy in &self.copies {
            match envelope::open::<T>(&copy.read_start(MAX_BYTES)?, "") {
                Ok((mut state, _)) => intact.push((*state.generation(), state)),
                Err(newer @ mica_format::Error::Newer(_)) => {
                    return Err(io::Error::other(format!("it {newer}")));
                }
                _ => {}
            }
        }
        Ok(intact.into_iter().max_by_key(|(generation, _)| *generation).map(|(_, state)| state))
    }

    pub fn write(&self, state: &mut T) -> io::Result<()> {
        let held = |copy: &Arc<dyn File>| {
            let stored = envelope::open::<T>(&copy.read_start(MAX_BYTES).ok()?, "");
            stored.ok().map(|(mut state, _)| *state.generation())
        };
        // If a crash left the copies unequal, the newer one is written last, so that it survives a
        // tear.
        let mut copies = self.copies.each_ref().map(|copy| (held(copy), copy));
        copies.sort_by_key(|(generation, _)| *generation);
        let bytes = seal(state, copies[1].0.unwrap_or(0));
        copies.iter().try_for_each(|(_, copy)| copy.write(&bytes, 0).and_then(|()| copy.sync()))
    }

    /// Whether the first write of the state has reached both copies.
    pub fn were_both_written(&self) -> bool {
        self.copies.iter().all(|copy| copy.size().is_ok_and(|bytes| bytes > 0))
    }

    /// This is only for the first state. A power cut may lose it, until [`Self::sync`].
    pub fn write_unsynced(&self, state: &mut T) -> io::Result<()> {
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

fn seal(state: &mut impl Stored, stored_generation: u64) -> Vec<u8> {
    *state.generation() = stored_generation.max(*state.generation()) + 1;
    let mut bytes = envelope::seal_with(state, "", state.features());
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
