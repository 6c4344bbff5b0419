//! Finding one restore point in a few requests, however long the history is.

use mica_format::record::{Record, RecordId, RecordKind};

use crate::{Error, Head, Result, Store, Subject, When, gc_lists};

impl Store {
    /// Finds the commit that `when` names. A time never leads to an earlier disk that had the name.
    pub async fn restore_point(&self, subject: &Subject, when: When) -> Result<Head> {
        self.open().await?;
        let found = match self.search(subject, when).await {
            Err(error) if error.is_collected() || error.is_damage() => None,
            found => found?,
        };
        let id = match found {
            Some(id) => id,
            None => self.scan(subject, when).await?,
        };
        let head = self.head_at(subject, id).await?;
        match when {
            When::Time(ms) if mica_format::group::is_member(&head.contents) => {
                Box::pin(self.point_in_group(subject, head, ms)).await
            }
            _ => Ok(head),
        }
    }

    /// Reads every commit, and so copes with those that are void, dropped or damaged.
    async fn scan(&self, subject: &Subject, when: When) -> Result<RecordId> {
        let found = match when {
            When::Point(point) => {
                self.all_history(subject).await?.into_iter().find(|it| it.id.point() == point)
            }
            When::Time(ms) => self.history(subject).await?.into_iter().find(|it| it.time_ms <= ms),
        };
        found.map(|head| head.id).ok_or_else(|| Error::NoPoint(subject.clone()))
    }

    /// The fast path. It returns `None` unless it finds a commit that is certainly a restore point.
    async fn search(&self, subject: &Subject, when: When) -> Result<Option<RecordId>> {
        // The newest commit is on the first page, so a snapshot of a mounted disk lists no history.
        if let When::Point(point) = when
            && let Some(state) = self.listing(subject).await?.live_state()
            && state.point() == point
        {
            return Ok(Some(state));
        }
        let records = self.all_records(subject).await?;
        let (received_ms, listing) = (records.received_ms(), records.listing);
        let commits: Vec<_> = listing.0.into_iter().filter(|id| id.kind.is_commit()).collect();
        let read = |index: usize| {
            let id = commits[index];
            async move { self.record(subject, &id).await.map(|(record, _)| record) }
        };
        let index = match when {
            When::Point(point) => commits.iter().position(|id| id.point() == point),
            When::Time(ms) => {
                // A commit reaches the store soon after its time, so the listing gives a close guess.
                let guess = commits.iter().position(|id| received_ms[&id.point()] <= ms);
                let mut search = ExponentialSearch::new(commits.len(), guess.unwrap_or(usize::MAX));
                while let Some(index) = search.next_probe() {
                    search.narrow(index, read(index).await?.time_ms <= ms);
                }
                Some(search.low).filter(|&index| index < commits.len())
            }
        };
        let Some(index) = index else { return Ok(None) };
        // A later tombstone may have purged the commit.
        if commits[..index].iter().any(|id| id.kind == RecordKind::Tombstone) {
            return Ok(None);
        }
        let (id, uuid) = (commits[index], |record: Record| record.contents.map(|it| it.uuid));
        let Some(own) = uuid(read(index).await?) else { return Ok(None) };
        // A commit that any writer has built on counts: whoever came later has seen it too.
        let counts = index == 0
            || read(index - 1).await?.follows.is_some_and(|base| base.point() >= id.point());
        let is_same_disk = matches!(when, When::Point(_)) || uuid(read(0).await?) == Some(own);
        Ok((counts && is_same_disk && !gc_lists::dropped(self).await?.has(subject, &id))
            .then_some(id))
    }
}

/// An exponential search, from a guess outwards, for the first index at which a condition holds.
struct ExponentialSearch {
    /// The answer lies in `low..=high`.
    low: usize,
    high: usize,
    probe: usize,
    step: usize,
}

impl ExponentialSearch {
    fn new(len: usize, guess: usize) -> Self {
        Self { low: 0, high: len, probe: guess.min(len.saturating_sub(1)), step: 1 }
    }

    fn next_probe(&self) -> Option<usize> {
        let left = self.low..self.high;
        let probe =
            if left.contains(&self.probe) { self.probe } else { self.low.midpoint(self.high) };
        (!left.is_empty()).then_some(probe)
    }

    fn narrow(&mut self, index: usize, holds: bool) {
        if holds {
            (self.high, self.probe) = (index, index.saturating_sub(self.step));
        } else {
            (self.low, self.probe) = (index + 1, index.saturating_add(self.step));
        }
        self.step = self.step.saturating_mul(2);
    }
}

#[cfg(test)]
mod tests {
    use super::ExponentialSearch;

    /// Returns the answer, and how many probes it took.
    fn search(len: usize, guess: usize, first: usize) -> (usize, usize) {
        let (mut search, mut probes) = (ExponentialSearch::new(len, guess), 0);
        while let Some(index) = search.next_probe() {
            search.narrow(index, index >= first);
            probes += 1;
        }
        (search.low, probes)
    }

    #[test]
    fn search_is_right_from_any_guess_and_short_from_a_close_one() {
        for len in 0..20 {
            for (guess, first) in (0..25).flat_map(|guess| (0..=len).map(move |it| (guess, it))) {
                assert_eq!(search(len, guess, first).0, first);
            }
        }
        assert_eq!(search(100_000, 500, 500), (500, 2));
        assert!(search(100_000, 0, 77_777).1 < 40);
    }
}
