//! A set of a disk's pages, as runs.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug, Default)]
pub struct PageSet {
    /// The end of each run, by its start. No two runs overlap or touch.
    runs: BTreeMap<u64, u64>,
    count: u64,
}

impl PageSet {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|(&start, &end)| start..end)
    }

    /// Returns how many of `pages` are not in the set.
    pub fn count_absent(&self, pages: Range<u64>) -> u64 {
        let overlapping =
            self.runs.range(..pages.end).rev().take_while(|(_, end)| **end > pages.start);
        let present = overlapping.map(|(&start, &end)| end.min(pages.end) - start.max(pages.start));
        pages.end - pages.start - present.sum::<u64>()
    }

    pub fn insert(&mut self, mut pages: Range<u64>) {
        if pages.is_empty() {
            return;
        }
        while let Some((&start, &end)) = self.runs.range(..=pages.end).next_back()
            && end >= pages.start
        {
            self.take(start..end);
            pages = start.min(pages.start)..end.max(pages.end);
        }
        self.put(pages);
    }

    pub fn remove(&mut self, pages: Range<u64>) {
        while let Some((&start, &end)) = self.runs.range(..pages.end).next_back()
            && end > pages.start
            && !pages.is_empty()
        {
            self.take(start..end);
            self.put(start..pages.start);
            self.put(pages.end..end);
        }
    }

    fn take(&mut self, run: Range<u64>) {
        self.runs.remove(&run.start);
        self.count -= run.end - run.start;
    }

    fn put(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.runs.insert(run.start, run.end);
            self.count += run.end - run.start;
        }
    }
}

#[test]
fn set_agrees_with_a_bitmap_after_any_two_changes() {
    let ranges = || (0..7u64).flat_map(|start| (start..=7).map(move |end| start..end));
    let bits = |range: &Range<u64>| (1u64 << range.end) - (1 << range.start);
    for (added, removed) in ranges().flat_map(|a| ranges().map(move |b| (a.clone(), b))) {
        let mut set = PageSet::default();
        [1..2, 4..6, added.clone()].into_iter().for_each(|run| set.insert(run));
        set.remove(removed.clone());
        let expected = (0b11_0010 | bits(&added)) & !bits(&removed);
        assert_eq!(set.runs().map(|run| bits(&run)).sum::<u64>(), expected);
        assert_eq!(set.count(), u64::from(expected.count_ones()));
        for asked in ranges() {
            let absent = (bits(&asked) & !expected).count_ones();
            assert_eq!(set.count_absent(asked), u64::from(absent));
        }
    }
}
