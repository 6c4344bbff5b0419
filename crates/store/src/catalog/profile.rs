//! Boot profiles in the bucket. They are only hints, so a missing or damaged one does no harm.
//!
//! A disk's hot set is stored as a profile, with the disk's uuid in place of an image's id.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use mica_format::frame::{Frame, FrameRef};
use mica_format::profile::{Entry, Index};
use mica_format::{Id, ObjectId, Space};

use crate::bucket::{ListRequest, Listed};
use crate::client::Paginator;
use crate::{Error, Result, Store};

const FOLDER: &str = "profiles/";
/// An empty object with this name and an id says that the image was derived from that one. It sorts
/// after the image's own profiles.
const BASE: &str = "of-";
const MAX_INDEX_BYTES: u32 = 4 << 20;

/// The newest profile of an image.
#[derive(Clone, Debug)]
pub struct Profile {
    pub key: String,
    /// An image's first profile is generation 0.
    pub generation: u32,
    /// This is empty if the index is damaged.
    pub entries: Vec<Entry>,
    index_bytes: u32,
    saved_ms: u64,
}

/// Returns the image, the generation, and the length of the index. The newest generation sorts
/// first.
fn parse_key(key: &str) -> Option<(Id, u32, u32)> {
    let (image, name) = key.strip_prefix(FOLDER)?.split_once('/')?;
    let mut numbers =
        name.split('-').map(|hex| u32::from_str_radix(hex, 16).ok().filter(|_| hex.len() == 8));
    Some((Id::parse(image)?, !numbers.next()??, numbers.next()??))
}

/// Returns the image, and the one that it was derived from.
fn parse_base_key(key: &str) -> Option<(Id, Id)> {
    let (image, name) = key.strip_prefix(FOLDER)?.split_once('/')?;
    Id::parse(image).zip(Id::parse(name.strip_prefix(BASE)?))
}

impl Profile {
    /// Returns the frames with their offsets in the profile. Their `object` field is meaningless.
    pub fn frames(&self) -> impl Iterator<Item = FrameRef> {
        self.entries.iter().scan(self.index_bytes, |end, &Entry { id, pages, len, .. }| {
            let frame = FrameRef { id, pages, object: ObjectId::Chunk(id), offset: *end, len };
            *end = end.checked_add(len)?;
            frame.check().ok().map(|()| frame)
        })
    }

    pub fn age(&self, store: &Store) -> Duration {
        Duration::from_millis(store.host().wall_ms().saturating_sub(self.saved_ms))
    }
}

impl Store {
    /// Finds the image's newest profile. If that is `known`, its index is not downloaded again.
    pub async fn newest_profile(
        &self,
        image: Id,
        known: Option<&Profile>,
    ) -> Result<Option<Profile>> {
        Ok(self.profile_or_base(image, known).await?.0)
    }

    /// As [`Self::newest_profile`]. It also returns the image that this one was derived from, unless
    /// it has a profile of its own.
    #[doc(hidden)]
    pub async fn profile_or_base(
        &self,
        image: Id,
        known: Option<&Profile>,
    ) -> Result<(Option<Profile>, Option<Id>)> {
        let codec = &self.open().await?.codec;
        let request = ListRequest { limit: 4, ..ListRequest::all(&format!("{FOLDER}{image}/")) };
        let listed = Paginator::new(request).next(&self.client).await?.unwrap_or_default().objects;
        let base = listed.iter().find_map(|object| parse_base_key(&object.key));
        let newest = listed.into_iter().find_map(|object| Some((parse_key(&object.key)?, object)));
        let Some(((_, generation, index_bytes), Listed { key, modified_ms, .. })) = newest else {
            return Ok((None, base.map(|(_, base)| base)));
        };
        if let Some(known) = known.filter(|known| known.key == key) {
            return Ok((Some(known.clone()), None));
        }
        let index =
            match self.get(&key, Some(0..index_bytes.clamp(1, MAX_INDEX_BYTES).into())).await {
                Err(Error::Missing(_)) => None,
                bytes => codec.open::<Index>(&bytes?, &key).ok(),
            };
        let entries = index.map(|(index, _)| index.0).unwrap_or_default();
        Ok((Some(Profile { key, generation, entries, index_bytes, saved_ms: modified_ms }), None))
    }

    /// Records that `image` was derived from `base`.
    #[doc(hidden)]
    pub async fn put_profile_base(&self, image: Id, base: Id) -> Result<()> {
        self.open().await?;
        self.client.put(&format!("{FOLDER}{image}/{BASE}{base}"), Default::default()).await
    }

    /// Each frame comes with its [`Entry::unread`].
    pub async fn put_profile(
        &self,
        image: Id,
        generation: u32,
        frames: Vec<(Frame, u8)>,
    ) -> Result<Profile> {
        let entry = |(frame, unread): &(Frame, u8)| Entry {
            id: frame.id,
            pages: frame.pages,
            len: frame.bytes.len() as u32,
            unread: *unread,
        };
        let index = Index(frames.iter().map(entry).collect());
        let index_bytes = self.codec().seal(&index, "").len() as u32;
        let key = format!(
            "{FOLDER}{image}/{:08x}-{index_bytes:08x}-{:016x}",
            !generation,
            self.host().random()
        );
        let mut bytes = self.codec().seal(&index, &key);
        bytes.reserve_exact(index.0.iter().map(|entry| entry.len as usize).sum());
        frames.into_iter().for_each(|(frame, _)| bytes.extend(frame.bytes));
        self.client.put(&key, bytes.into()).await?;
        Ok(Profile {
            key,
            generation,
            entries: index.0,
            index_bytes,
            saved_ms: self.host().wall_ms(),
        })
    }

    #[doc(hidden)]
    pub async fn remove_profile(&self, profile: &Profile) -> Result<()> {
        self.client.remove(&profile.key).await.map(drop)
    }
}

/// Lists the profiles to delete. Only the newest is kept of each image in use, and of each disk.
pub async fn stale_profiles(store: &Store) -> Result<Vec<Listed>> {
    let (mut profiles, mut images) = (store.client.list_objects(FOLDER).await?, HashSet::new());
    for space in [Space::Disk, Space::Snapshot].into_iter().filter(|_| !profiles.is_empty()) {
        let names = store.summaries(space, "").await?;
        images.extend(names.iter().flat_map(|it| [it.head.contents.image, it.head.contents.uuid]));
    }
    let keys = || profiles.iter().map(|object| object.key.as_str());
    let mut bases: HashMap<Id, Id> = keys().rev().filter_map(parse_base_key).collect();
    keys().filter_map(parse_key).for_each(|(image, ..)| _ = bases.remove(&image));
    // An image without a profile keeps that of its base in use.
    let mut links = HashSet::new();
    for mut image in images.clone() {
        while let Some(base) = bases.remove(&image) {
            links.insert((image, base));
            images.insert(base);
            image = base;
        }
    }
    profiles.retain(|object| match parse_key(&object.key) {
        Some((image, ..)) => !images.remove(&image),
        None => parse_base_key(&object.key).is_some_and(|link| !links.contains(&link)),
    });
    Ok(profiles)
}
