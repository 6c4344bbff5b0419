//! Pins: roots in use by readers that hold no claim.

use std::time::Duration;

use mica_format::record::{Coverage, Holder, Record};
use mica_format::{Id, WriterId};
use minicbor::{Decode, Encode};

use super::origin::{Origin, check_origin};
use crate::gc_lists::WEEK;
use crate::{Error, Head, Result, Store, Subject};

pub(crate) const FOLDER: &str = "pins/";
const RELEASED: &str = "released";

/// A pin expires a week after its last renewal.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Pin {
    #[n(0)]
    id: WriterId,
    #[n(1)]
    generation: u64,
    #[n(2)]
    pub renewed_ms: u64,
    #[n(3)]
    node: Id,
    /// It may not be in the store yet. Until then, a claim of the same node keeps its commit.
    #[cbor(n(4), default)]
    is_deferred: bool,
    /// It was deferred, and its commit's record was gone by the time it was stored.
    #[cbor(n(5), default)]
    is_late: bool,
}

/// Parses a key under `pins/` into the pin's id and its generation, which is `None` for a release.
pub(crate) fn parse_key(key: &str) -> Option<(WriterId, Option<u64>)> {
    let (id, name) = key.strip_prefix(FOLDER)?.split_once('/')?;
    let id = WriterId(u64::from_str_radix(id, 16).ok()?);
    let generation =
        if name == RELEASED { None } else { Some(u64::from_str_radix(name, 16).ok()?) };
    (self::key(id, generation) == key).then_some((id, generation))
}

fn key(id: WriterId, generation: Option<u64>) -> String {
    generation.map_or_else(
        || format!("{FOLDER}{id}/{RELEASED}"),
        |generation| format!("{FOLDER}{id}/{generation:016x}"),
    )
}

impl Pin {
    pub const RENEW_EVERY: Duration = Duration::from_secs(24 * 3600);

    /// Keeps the collector from deleting the objects of `head`, which is a commit of `subject`.
    pub async fn create(
        store: &Store,
        holder: &Holder,
        subject: &Subject,
        head: &Head,
    ) -> Result<Self> {
        let pin = Self::create_unchecked(store, holder, head).await?;
        match check_origin(store, &Origin { subject: subject.clone(), id: head.id }).await {
            Ok(()) => Ok(pin),
            Err(error) => pin.release(store).await.and(Err(error)),
        }
    }

    /// As [`Self::create`], for a commit that another pin keeps until this has returned. A collector
    /// deletes a pin only after it has seen its release, and so sees the new one from then on.
    #[doc(hidden)]
    pub async fn create_unchecked(store: &Store, holder: &Holder, head: &Head) -> Result<Self> {
        let renewed_ms = store.host().wall_ms();
        let pin = Self { renewed_ms, is_deferred: false, ..Self::deferred(store, holder) };
        pin.put(store, head).await.map(|()| pin)
    }

    /// Returns a pin that its first renewal creates. That must precede the next record of the claim
    /// which keeps the commit until then.
    #[doc(hidden)]
    pub fn deferred(store: &Store, holder: &Holder) -> Self {
        let id = WriterId(store.host().random());
        Self {
            id,
            generation: 0,
            renewed_ms: 0,
            node: holder.node,
            is_deferred: true,
            is_late: false,
        }
    }

    #[doc(hidden)]
    pub fn is_deferred(&self) -> bool {
        self.is_deferred
    }

    /// Whether a collector may have deleted some of the commit's objects before it saw the pin.
    #[doc(hidden)]
    pub fn is_late(&self) -> bool {
        self.is_late
    }

    /// If the pin was copied from another node, this makes it a new pin that is overdue for
    /// renewal.
    pub fn adopt(&mut self, node: Id, random: u64) {
        if self.node != node {
            *self = Self {
                id: WriterId(random),
                generation: 0,
                renewed_ms: 0,
                node,
                is_deferred: false,
                is_late: self.is_late,
            };
        }
    }

    /// Returns the renewed pin. It fails if this one has expired and the commit was collected.
    pub async fn renew(&self, store: &Store, subject: &Subject, head: &Head) -> Result<Self> {
        let (generation, renewed_ms) = (self.generation + 1, store.host().wall_ms());
        let renewed = Self { generation, renewed_ms, is_deferred: false, ..*self };
        renewed.put(store, head).await?;
        // In the first half of its life, no collector considers a pin expired, even with a skewed
        // clock.
        let is_fresh =
            store.host().wall_ms().saturating_sub(self.renewed_ms) < WEEK.as_millis() as u64 / 2;
        if is_fresh {
            return Ok(renewed);
        }
        match check_origin(store, &Origin { subject: subject.clone(), id: head.id }).await {
            // The commit may only have been prepared, or a later one may have all of its objects.
            Err(Error::Collected(_)) if self.is_deferred => Ok(Self { is_late: true, ..renewed }),
            checked => checked.map(|()| renewed),
        }
    }

    /// The bytes depend on nothing that changes, so a renewal can be sent again after a crash.
    async fn put(&self, store: &Store, head: &Head) -> Result<()> {
        let codec = &store.open().await?.codec;
        let (holder, contents) =
            (Holder { node: self.node, host: String::new() }, Some(head.contents.clone()));
        let record = Record {
            holder,
            claimed_ms: 0,
            time_ms: head.time_ms,
            follows: Some(head.id),
            contents,
            coverage: Coverage::default(),
            same_since: None,
        };
        let key = key(self.id, Some(self.generation));
        store.client.put(&key, codec.seal(&record, &key).into()).await
    }

    pub async fn release(&self, store: &Store) -> Result<()> {
        if self.is_deferred {
            return Ok(());
        }
        store.client.put(&key(self.id, None), Default::default()).await
    }
}
