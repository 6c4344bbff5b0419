//! Reading a listing page by page, and refusing one that is out of order or does not end.

use std::collections::HashSet;

use super::requests::Client;
use crate::Result;
use crate::bucket::{BucketError, ListRequest, Listed, Page};

/// A store that skips many deleted objects may send empty pages, but not this many in a row.
const MAX_PAGES_WITHOUT_PROGRESS: u32 = 10_000;

/// A listing that is under way.
///
/// A listing that fits one page may come in any order, because it is complete and can be sorted.
/// A longer one must ascend: readers stop at the newest commit, and GC relies on seeing every
/// record that is older than one that it has seen.
pub struct Paginator {
    request: ListRequest,
    /// See [`Self::starting_after`].
    start: Option<String>,
    is_done: bool,
    /// The last key so far, in the order in which the store sent them.
    last_key: Option<String>,
    is_ordered: bool,
    tokens: HashSet<String>,
    /// The last key or folder of each page so far.
    page_ends: HashSet<String>,
    pages_without_progress: u32,
}

impl Client {
    pub async fn list_objects(&self, prefix: &str) -> Result<Vec<Listed>> {
        Ok(self.list_all(prefix, false).await?.objects)
    }

    pub async fn list_folders(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.list_all(prefix, true).await?.folders)
    }

    async fn list_all(&self, prefix: &str, folders: bool) -> Result<Page> {
        let mut pages = Paginator::new(ListRequest { folders, ..ListRequest::all(prefix) });
        let mut all = Page::default();
        while let Some(page) = pages.next(self).await? {
            all.objects.extend(page.objects);
            all.folders.extend(page.folders);
        }
        Ok(all)
    }
}

impl Paginator {
    /// Each page has up to `request.limit` keys.
    pub fn new(request: ListRequest) -> Self {
        Self {
            request,
            start: None,
            is_done: false,
            last_key: None,
            is_ordered: true,
            tokens: HashSet::new(),
            page_ends: HashSet::new(),
            pages_without_progress: 0,
        }
    }

    /// Asks the store to leave out the keys up to `key`. It may send them all the same.
    pub fn starting_after(self, key: String) -> Self {
        Self { start: Some(key), ..self }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Whether the store itself has sent the keys in order so far.
    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.request.limit = limit;
    }

    /// Returns the next page, sorted, or `None` after the last.
    pub async fn next(&mut self, client: &Client) -> Result<Option<Page>> {
        if self.is_done {
            return Ok(None);
        }
        let list = || match self.start.as_ref().filter(|_| self.request.token.is_none()) {
            Some(start) => client.bucket().list_after(&self.request, start),
            None => client.bucket().list(&self.request),
        };
        let page = client.request(&self.request.prefix, client.down(), 0, list).await?;
        self.accept(page).map(Some).map_err(|cause| client.error(cause))
    }

    fn accept(&mut self, mut page: Page) -> Result<Page, BucketError> {
        let is_first = self.request.token.is_none();
        self.request.token = page.next.take().filter(|token| !token.is_empty());
        self.is_done = self.request.token.is_none();

        for object in &page.objects {
            let before = self.last_key.replace(object.key.clone());
            self.is_ordered &= before.is_none_or(|before| may_follow(&before, &object.key));
        }
        if !(self.is_ordered || is_first && self.is_done) {
            return Err(out_of_order());
        }
        page.objects.sort_by(|a, b| a.key.cmp(&b.key));
        page.folders.sort();

        let end = page.objects.last().map(|object| &object.key).or(page.folders.last());
        let has_progress = end.is_some_and(|end| self.page_ends.insert(end.clone()));
        self.pages_without_progress =
            if has_progress { 0 } else { self.pages_without_progress + 1 };
        // Ending the listing here would hide keys, and GC would delete what they refer to.
        if let Some(token) = &self.request.token
            && (!self.tokens.insert(token.clone())
                || self.pages_without_progress >= MAX_PAGES_WITHOUT_PROGRESS)
        {
            return Err(BucketError::Rejected(
                "sends a listing that never ends. Check that it, and any proxy in front of it, supports continuation tokens.".into(),
            ));
        }
        Ok(page)
    }
}

/// Stores that keep objects in directories disagree on where `/` sorts. So only the keys of one
/// folder are compared, which is all that mica relies on.
fn may_follow(before: &str, key: &str) -> bool {
    let folder = |key: &str| key.rfind('/').map_or(0, |slash| slash + 1);
    before[..folder(before)] != key[..folder(key)] || before <= key
}

pub fn out_of_order() -> BucketError {
    BucketError::Rejected(
        "lists keys out of order, as S3 Express does, so mica cannot find a disk's newest commit there. Use a bucket that lists keys in order, and copy an existing store to it.".into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the pages, each as its keys and its token, and says whether the listing ended.
    fn feed<'a>(pages: impl IntoIterator<Item = (&'a str, String)>) -> Result<bool, BucketError> {
        let mut listing = Paginator::new(ListRequest::all("a/"));
        for (keys, token) in pages {
            let object = |key: &str| Listed { key: key.into(), bytes: 0, modified_ms: 0 };
            let objects = keys.split_whitespace().map(object).collect();
            let page = listing.accept(Page { objects, folders: Vec::new(), next: Some(token) })?;
            assert!(page.objects.is_sorted_by_key(|object| &object.key));
        }
        Ok(listing.is_done())
    }

    #[test]
    fn only_a_listing_of_one_page_may_be_out_of_order() {
        let feed = |pages: &[(&str, &str)]| feed(pages.iter().map(|it| (it.0, it.1.into())));
        assert_eq!(feed(&[("a/2 a/1", "")]), Ok(true));
        assert_eq!(feed(&[("a/2 a/1", "t")]), Err(out_of_order()));
        assert_eq!(feed(&[("a/1 a/3", "t"), ("", "u"), ("a/2", "")]), Err(out_of_order()));
        assert_eq!(feed(&[("a/b/1 a/b-c/1", "t"), ("a/b-c/2", "")]), Ok(true));
    }

    #[test]
    fn listing_that_makes_no_progress_is_an_error() {
        assert!(feed(["t", "u", "t"].map(|token| ("", token.into()))).is_err());
        for keys in ["", "a/1"] {
            let pages = |count| (0..count).map(|token: u32| (keys, token.to_string()));
            assert_eq!(feed(pages(100)), Ok(false));
            assert!(feed(pages(MAX_PAGES_WITHOUT_PROGRESS + 1)).is_err());
        }
    }
}
