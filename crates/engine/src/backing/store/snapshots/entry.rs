//! One snapshot that this node keeps, with its folder.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use mica_format::Name;
use mica_format::envelope::Enveloped;
use mica_format::record::Contents;
use mica_store::{Origin, Pin};
use minicbor::{Decode, Encode};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::Capture;
use crate::log::LayerSegment;
use crate::services::Services;
use crate::state::copies::{self, Copies, Stored};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Kind {
    /// It stays on this node until it is persisted.
    #[n(0)]
    Ephemeral,
    /// It is uploaded in the background.
    #[n(1)]
    Uploading,
    /// It is the version of a stored snapshot that is pinned here, from the store with this URL.
    #[n(2)]
    Template(#[n(0)] String),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Description {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub kind: Kind,
    /// A crash in a replacement leaves two of one name. The greater number wins.
    #[n(2)]
    pub number: u64,
    /// The disk that it was taken of.
    #[n(3)]
    pub disk: Option<Name>,
    /// Whether saving it replaces a stored snapshot of its name.
    #[n(4)]
    pub replaces: bool,
}

impl Description {
    pub fn new(name: &Name, kind: Kind) -> Self {
        Self { name: name.clone(), kind, number: 0, disk: None, replaces: false }
    }
}

#[derive(Encode, Decode)]
struct SnapshotState {
    #[n(0)]
    generation: u64,
    #[n(1)]
    description: Description,
    #[n(2)]
    contents: Contents,
    #[n(3)]
    pin: Option<(Origin, Pin)>,
    #[n(4)]
    segments: Vec<LayerSegment>,
    #[n(5)]
    unsaved_bytes: u64,
}

impl Enveloped for SnapshotState {
    const MAGIC: [u8; 4] = *b"miSS";
}

impl Stored for SnapshotState {
    fn generation(&mut self) -> &mut u64 {
        &mut self.generation
    }
}

/// Its methods wait for the SSD. It keeps no descriptor open, since a node may have thousands.
pub struct Entry {
    pub description: Description,
    pub capture: Capture,
    dir: Box<Path>,
    /// The pin that the SSD has. This is held while the folder changes.
    stored_pin: Mutex<Option<(Origin, Pin)>>,
    pub is_deleted: SetOnce<()>,
    /// Whether the store has it. This is set before it is deleted for that reason.
    pub is_saved: AtomicBool,
    /// This is held while it is uploaded.
    pub saving: Arc<tokio::sync::Mutex<()>>,
    /// Why the last attempt to upload it has failed.
    pub error: Mutex<Option<String>>,
}

impl Entry {
    fn new(description: Description, capture: Capture, dir: &Path) -> Arc<Self> {
        let (stored_pin, (is_deleted, is_saved, saving, error)) =
            (capture.stored_pin().into(), Default::default());
        Arc::new(Self {
            description,
            capture,
            dir: dir.into(),
            stored_pin,
            is_deleted,
            is_saved,
            saving,
            error,
        })
    }

    pub fn create(
        services: &Services,
        dir: &Path,
        description: Description,
        capture: Capture,
    ) -> io::Result<Arc<Self>> {
        let (files, entry) = (&*services.files, Self::new(description, capture, dir));
        let create = || {
            files.create_dir(dir)?;
            entry.write(services, entry.stored_pin.lock().clone())?;
            // The folder of all snapshots may be new as well.
            dir.ancestors().take(3).try_for_each(|folder| files.sync_dir(folder))
        };
        if let Err(error) = create() {
            if copies::erase(files, dir).is_err_and(|it| it.kind() != io::ErrorKind::NotFound) {
                // A restart may find the snapshot, and then needs its layer.
                std::mem::forget(entry);
            }
            return Err(error);
        }
        Ok(entry)
    }

    /// Returns `None` for a folder whose creation or deletion was interrupted, and deletes that.
    pub fn load(services: &Services, dir: &Path) -> io::Result<Option<Arc<Self>>> {
        let copies = Copies::<SnapshotState>::open(&*services.files, dir)?;
        let SnapshotState { description, contents, pin, segments, unsaved_bytes, .. } =
            match copies.read()? {
                Some(state) => state,
                None if copies.were_both_written() => return Err(copies::damaged_state()),
                None => return copies::erase(&*services.files, dir).map(|()| None),
            };
        let pins = &services.pins;
        let share = |(origin, mut pin): (Origin, Pin)| {
            pin.adopt(services.holder.node, services.store.host().random());
            pins.release_on_drop(pins.share(&origin, &contents.root, Some(&pin)))
        };
        let (pin, layer) =
            (pin.map(share), (!segments.is_empty()).then(|| services.layers.open(&segments)));
        Ok(Some(Self::new(description, Capture { contents, pin, layer, unsaved_bytes }, dir)))
    }

    fn write(&self, services: &Services, pin: Option<(Origin, Pin)>) -> io::Result<()> {
        let Capture { contents, unsaved_bytes, .. } = &self.capture;
        let (description, segments) = (self.description.clone(), self.capture.segments());
        let (contents, unsaved_bytes) = (contents.clone(), *unsaved_bytes);
        let mut state =
            SnapshotState { generation: 0, description, contents, pin, segments, unsaved_bytes };
        Copies::open(&*services.files, &self.dir)?.write(&mut state)
    }

    pub fn has_stale_pin(&self) -> bool {
        self.stored_pin.try_lock().is_some_and(|stored| *stored != self.capture.stored_pin())
    }

    /// Saves the pin, which has been renewed.
    pub fn save_pin(&self, services: &Services) -> io::Result<()> {
        let (mut stored, pin) = (self.stored_pin.lock(), self.capture.stored_pin());
        if !self.is_deleted.initialized() {
            self.write(services, pin.clone())?;
        }
        *stored = pin;
        Ok(())
    }

    pub fn erase(&self, services: &Services) -> io::Result<()> {
        let _unchanged = self.stored_pin.lock();
        if !self.is_deleted.initialized() {
            copies::erase(&*services.files, &self.dir)?;
        }
        let _ = self.is_deleted.set(());
        Ok(())
    }
}
