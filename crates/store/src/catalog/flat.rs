//! One listing of the records of many names.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};
use mica_format::record::RecordId;
use mica_format::{Name, Space};

use super::listed::{ListedRecords, Stamp};
use crate::bucket::{ListRequest, Listed};
use crate::client::{Paginator, out_of_order};
use crate::{Error, Result, Store, Subject};

const NAMES_IN_FLIGHT: usize = 8;
/// Fewer keys may ascend by chance.
const MIN_ORDERED_KEYS: usize = 16;

pub struct Entry {
    pub name: Name,
    pub id: RecordId,
    pub stamp: Stamp,
}

/// A flat listing of a space. It fails as out of order unless each page follows the one before.
///
/// Stores disagree on whether `a/` comes before or after `a-b/`, so either order of names will do.
pub struct FlatListing<'a> {
    store: &'a Store,
    space: Space,
    pages: Paginator,
    /// The previous page's last name in the order of keys, and its greatest name.
    previous: Option<(Name, Name)>,
    pages_with_keys: usize,
    keys: usize,
    can_skip: bool,
}

impl<'a> FlatListing<'a> {
    /// The store may leave out the names below `first`.
    pub fn new(store: &'a Store, space: Space, first: &str) -> Self {
        let mut pages = Paginator::new(ListRequest::all(space.folder()));
        if !first.is_empty() {
            pages = pages.starting_after(format!("{}{first}", space.folder()));
        }
        Self { store, space, pages, previous: None, pages_with_keys: 0, keys: 0, can_skip: true }
    }

    pub fn is_done(&self) -> bool {
        self.pages.is_done()
    }

    /// Whether the listing may be cut short. One page that the store has sorted by itself ascends
    /// even if the listing as a whole does not.
    pub fn is_order_shown(&self) -> bool {
        self.pages_with_keys > 1 && self.keys >= MIN_ORDERED_KEYS
    }

    /// Returns the records of the next page, in the order of their keys.
    pub async fn next(&mut self) -> Result<Vec<Entry>> {
        let page = self.pages.next(&self.store.client).await?.unwrap_or_default();
        self.accept(&page.objects)
    }

    /// As [`Self::next`], without the remaining records of `name` if the store can leave them out.
    pub async fn next_after(&mut self, name: &Name) -> Result<Vec<Entry>> {
        if self.can_skip && self.is_order_shown() {
            // A record's file name starts with a hexadecimal digit.
            let end = format!("{}{name}/z", self.space.folder());
            let mut pages =
                Paginator::new(ListRequest::all(self.space.folder())).starting_after(end.clone());
            let page = pages.next(&self.store.client).await?.unwrap_or_default();
            self.can_skip = page.objects.first().map_or(pages.is_done(), |first| first.key > end);
            if self.can_skip {
                self.pages = pages;
                return self.accept(&page.objects);
            }
        }
        self.next().await
    }

    fn accept(&mut self, objects: &[Listed]) -> Result<Vec<Entry>> {
        let parse = |object: &Listed| {
            let (name, file) = object.key.strip_prefix(self.space.folder())?.split_once('/')?;
            let id = RecordId::from_file_name(file)?;
            Some(Entry { name: name.parse().ok()?, id, stamp: object.into() })
        };
        let entries: Vec<_> = objects.iter().filter_map(parse).collect();
        let names = || entries.iter().map(|entry| &entry.name);
        let Some((last, greatest)) = names().next_back().zip(names().max()) else {
            return Ok(entries);
        };
        if let Some((last, greatest)) = self.previous.replace((last.clone(), greatest.clone()))
            && format!("{}/", entries[0].name) < format!("{last}/")
            && names().any(|name| *name < greatest)
        {
            return Err(self.store.client.error(out_of_order()));
        }
        self.pages_with_keys += 1;
        self.keys += entries.len();
        Ok(entries)
    }
}

pub fn is_out_of_order(error: &Error) -> bool {
    matches!(error, Error::Bucket { cause, .. } if *cause == out_of_order())
}

impl Store {
    /// Lists every record of every disk and snapshot, in the order of the names.
    pub(crate) async fn records_of_all(&self) -> Result<Vec<(Subject, ListedRecords)>> {
        self.open().await?;
        let mut all = Vec::new();
        for space in [Space::Disk, Space::Snapshot] {
            all.extend(match self.records_flat(space).await {
                // Such a store can still list a name whose records fit one page.
                Err(error) if is_out_of_order(&error) => self.records_by_name(space).await?,
                records => records?,
            });
        }
        Ok(all)
    }

    async fn records_flat(&self, space: Space) -> Result<Vec<(Subject, ListedRecords)>> {
        let mut names = BTreeMap::<Name, ListedRecords>::new();
        let mut flat = FlatListing::new(self, space, "");
        while !flat.is_done() {
            for Entry { name, id, stamp } in flat.next().await? {
                names.entry(name).or_default().push(id, stamp);
            }
        }
        Ok(names.into_iter().map(|(name, records)| (Subject { space, name }, records)).collect())
    }

    async fn records_by_name(&self, space: Space) -> Result<Vec<(Subject, ListedRecords)>> {
        let list = async |subject: Subject| {
            self.all_records(&subject).await.map(|records| (subject, records))
        };
        let lists: Vec<_> = self.subjects(space).await?.into_iter().map(list).collect();
        stream::iter(lists).buffered(NAMES_IN_FLIGHT).try_collect().await
    }
}
