//! Walking through the names of a space in order, in as few requests as the store allows.
//!
//! A flat listing covers hundreds of names in a request, and skips the rest of a long history. If
//! its pages hold mostly old records all the same, or come out of order, the remaining names are
//! listed one by one.

use std::collections::{BTreeMap, VecDeque};
use std::mem::{replace, take};

use mica_format::{Name, Space};

use super::flat::{Entry, FlatListing, is_out_of_order};
use super::listed::ListedRecords;
use crate::{Result, Store};

/// Pages come one after another, and names are listed in parallel. So a page is worth this many.
const NAMES_FOR_A_PAGE: usize = 16;
/// Counting the remaining names costs requests too, so it waits for this many poor pages.
const TOLERATED_PAGES: usize = 4;
const BATCH_NAMES: usize = 256;

/// Each name comes with its records down to its newest commit, unless it needs its own listing.
pub type Batch = BTreeMap<Name, Option<ListedRecords>>;

pub struct Scan<'a> {
    store: &'a Store,
    space: Space,
    prefix: &'a str,
    /// The names up to this one have been returned, or are not wanted.
    after: String,
    /// This is `None` once it has ended, or has been given up.
    flat: Option<FlatListing<'a>>,
    /// What the flat listing has shown of the names that have not been returned.
    found: Batch,
    /// The name that has filled the last page, and whose newest commit has been seen.
    long_history: Option<Name>,
    /// How many pages had fewer than [`NAMES_FOR_A_PAGE`] names.
    poor_pages: usize,
    /// The wanted names in order, once the store has been asked for them.
    names: Option<VecDeque<Name>>,
}

impl<'a> Scan<'a> {
    pub fn new(store: &'a Store, space: Space, prefix: &'a str, after: &str) -> Self {
        // Both come from a caller, and only the start of a name is fit for a request.
        let first = [prefix, after].into_iter().filter(|it| it.parse::<Name>().is_ok()).max();
        let flat = Some(FlatListing::new(store, space, first.unwrap_or_default()));
        let (found, long_history, poor_pages, names) = Default::default();
        Self {
            store,
            space,
            prefix,
            after: after.into(),
            flat,
            found,
            long_history,
            poor_pages,
            names,
        }
    }

    /// Returns the next names, of which there may be none yet, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        let batch = match self.flat.take() {
            Some(flat) => self.next_flat(flat).await?,
            None => {
                let Some(names) = self.names.as_mut().filter(|it| !it.is_empty()) else {
                    return Ok(None);
                };
                let names = names.drain(..BATCH_NAMES.min(names.len()));
                names.map(|name| (name, None)).collect()
            }
        };
        if let Some((last, _)) = batch.last_key_value() {
            self.after = last.to_string();
        }
        Ok(Some(batch))
    }

    fn wants(&self, name: &Name) -> bool {
        name.as_str() > self.after.as_str() && name.as_str().starts_with(self.prefix)
    }

    async fn next_flat(&mut self, mut flat: FlatListing<'a>) -> Result<Batch> {
        let page = match self.long_history.take() {
            Some(name) => {
                self.keep_extensions_of(&name).await?;
                flat.next_after(&name).await
            }
            None => flat.next().await,
        };
        let entries = match page {
            Err(error) if is_out_of_order(&error) => {
                return self.count_remaining().await.map(|_| Batch::new());
            }
            entries => entries?,
        };
        let ends =
            entries.first().zip(entries.last()).map(|(a, b)| (a.name.clone(), b.name.clone()));
        let is_poor = entries.chunk_by(|a, b| a.name == b.name).count() < NAMES_FOR_A_PAGE;
        entries.into_iter().for_each(|entry| self.add(entry));
        if flat.is_done() {
            self.names = None;
            return Ok(take(&mut self.found));
        }

        let mut batch = Batch::new();
        if let Some((first, last)) = ends.filter(|_| flat.is_order_shown()) {
            let lowest = self.lowest_to_come(&first, &last);
            let later = self.found.split_off(&lowest);
            batch = replace(&mut self.found, later);
            if lowest.as_str() > self.prefix && !lowest.as_str().starts_with(self.prefix) {
                self.names = None;
                return Ok(batch);
            }
            let is_known = !self.wants(&last) || self.found.get(&last).is_some_and(has_state);
            self.long_history = (first == last && is_known).then_some(last);
        }
        self.poor_pages += usize::from(is_poor);
        if let Some((last, _)) = batch.last_key_value() {
            self.after = last.to_string();
        }
        if self.poor_pages < TOLERATED_PAGES
            || self.count_remaining().await? > self.poor_pages * NAMES_FOR_A_PAGE
        {
            self.flat = Some(flat);
        }
        Ok(batch)
    }

    /// A store may list `vm-1/` after `vm/`, and yet skip it when it is told to start after the keys
    /// of `vm`. So such names get listings of their own, unless the flat listing shows them.
    async fn keep_extensions_of(&mut self, skipped: &Name) -> Result<()> {
        self.count_remaining().await?;
        for name in self.names.iter().flatten() {
            if name
                .as_str()
                .strip_prefix(skipped.as_str())
                .is_some_and(|it| it.starts_with(['-', '.']))
            {
                self.found.entry(name.clone()).or_default();
            }
        }
        Ok(())
    }

    fn add(&mut self, Entry { name, id, stamp }: Entry) {
        if self.wants(&name) {
            let records = self.found.entry(name).or_default();
            if !has_state(records) {
                records.get_or_insert_default().push(id, stamp);
            }
        }
    }

    /// Returns the lowest name that later pages may hold, after one from `first` to `last`.
    ///
    /// `-` and `.` sort before `/`, so the keys of `vm` come after those of `vm-1`. If a whole page
    /// lies in between, `vm` gets a listing of its own, instead of holding back all the others.
    fn lowest_to_come(&mut self, first: &Name, last: &Name) -> Name {
        for (end, _) in last.as_str().match_indices(['-', '.']) {
            let stem = last.as_str()[..end].parse::<Name>().ok();
            let Some(stem) = stem.filter(|stem| self.wants(stem)) else { continue };
            if first == last || !first.as_str().starts_with(&last.as_str()[..=end]) {
                return stem;
            }
            self.found.insert(stem, None);
        }
        last.clone()
    }

    /// Leaves the names that have not been returned in `names`, and counts them.
    async fn count_remaining(&mut self) -> Result<usize> {
        let mut names = match self.names.take() {
            Some(names) => names,
            None => self.store.subjects(self.space).await?.into_iter().map(|it| it.name).collect(),
        };
        names.retain(|name| self.wants(name));
        Ok(self.names.insert(names).len())
    }
}

fn has_state(records: &Option<ListedRecords>) -> bool {
    records.as_ref().and_then(|it| it.listing.0.last()).is_some_and(|id| id.kind.is_commit())
}
