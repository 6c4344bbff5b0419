//! Finding the restore points of a group's members that are at one instant.
//!
//! GC thins out each member's history by itself. So the newest commits before some time may be from
//! different instants, and the search then goes further back.

use futures::future::try_join_all;
use mica_format::Name;
use mica_format::group::{Cut, Membership};

use crate::{Error, Head, Result, Store, Subject, gc_lists};

/// A member's restore points, newest first.
struct History {
    disk: Name,
    points: Vec<Point>,
}

struct Point {
    head: Head,
    /// Whether the disk is known to have had this data until the next point.
    lasts_until_next: bool,
}

impl History {
    fn at(&self, ms: u64) -> Option<&Point> {
        self.points.iter().find(|point| point.head.time_ms <= ms)
    }

    /// Whether [`Self::at`] has the disk as it was at that time. `cut` is from that time.
    fn is_known_at(&self, ms: u64, cut: Option<&Cut>) -> bool {
        let named = cut.and_then(|cut| cut.member(&self.disk));
        self.at(ms).is_some_and(|Point { head, lasts_until_next }| {
            *lasts_until_next
                || head.time_ms == ms
                || named.is_some_and(|it| it.same_since == head.same_since)
        })
    }
}

impl Store {
    /// `found` is the disk's newest commit from `ms` or earlier, and belongs to a group.
    pub(super) async fn point_in_group(
        &self,
        disk: &Subject,
        found: Head,
        ms: u64,
    ) -> Result<Head> {
        let Some(then) = Membership::of(&found.contents) else { return Ok(found) };
        // This finishes a cut that the loss of a node has interrupted.
        match self.members(&disk.name).await {
            Ok(_) | Err(Error::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
        let reads: Vec<_> = then.members.iter().map(|name| self.history_of_member(name)).collect();
        let mut histories = try_join_all(reads).await?;
        // A member of which nothing is left from its time in the group has no say.
        let was_member = |it: &Point| then.is_confirmed_by(&it.head.contents, &disk.name);
        histories.retain(|history| history.points.iter().any(was_member));
        let own = histories.iter().find(|it| it.disk == disk.name);
        let Some(own) = own.filter(|_| histories.len() > 1) else { return Ok(found) };

        let points = histories.iter().flat_map(|it| &it.points);
        let mut times: Vec<_> = points.map(|it| it.head.time_ms).filter(|&it| it < ms).collect();
        times.push(ms);
        times.sort_unstable();
        times.dedup();
        for time in times.into_iter().rev() {
            let are_known = |cut| histories.iter().all(|it| it.is_known_at(time, cut));
            if are_known(None) || are_known(self.cut_at(&histories, time).await?.as_ref()) {
                let point = own
                    .at(time)
                    .filter(|it| it.head.contents.uuid == found.contents.uuid && was_member(it));
                return point.map(|it| it.head.clone()).ok_or_else(|| Error::NoPoint(disk.clone()));
            }
        }
        Err(Error::NoPoint(disk.clone()))
    }

    async fn history_of_member(&self, disk: &Name) -> Result<History> {
        let subject = Subject::disk(disk);
        let records = self.all_records(&subject).await?;
        let (mut commits, _) = self.commits(&subject, &records.listing, &records.stamps).await?;
        let dropped = gc_lists::dropped(self).await?;
        commits.retain(|commit| !commit.void && !dropped.has(&subject, &commit.id));
        let (mut points, mut next) = (Vec::new(), None);
        for commit in commits {
            let same_since = commit.record.same_since.unwrap_or(commit.id);
            let lasts_until_next = next.replace((commit.record.follows, same_since)).is_none_or(
                |(follows, next_same_since)| {
                    follows == Some(commit.id) || next_same_since == same_since
                },
            );
            points.extend(
                Head::of(commit.id, commit.record).map(|head| Point { head, lasts_until_next }),
            );
        }
        Ok(History { disk: disk.clone(), points })
    }

    async fn cut_at(&self, histories: &[History], ms: u64) -> Result<Option<Cut>> {
        for history in histories {
            if let Some(point) = history.at(ms).filter(|it| it.head.time_ms == ms)
                && let Some(cut) =
                    self.stored_record(&Subject::disk(&history.disk), &point.head.id).await?.cut
            {
                return Ok(Some(cut));
            }
        }
        Ok(None)
    }
}
