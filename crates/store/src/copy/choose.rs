//! Choosing the commits of the source that a run copies, and what their copies say.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use mica_format::group::{SNAPSHOT_EVERY, SNAPSHOT_KEEP, is_member};
use mica_format::node::Root;
use mica_format::record::{Contents, Point};
use mica_format::{Name, Space};

use crate::gc::Retention;
use crate::{Error, Head, Result, Store, Subject, Summary};

const NAMES_IN_FLIGHT: usize = 32;
const RETAIN: &str = "retain";

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Without any, every disk and snapshot is copied.
    pub names: Vec<Selector>,
    /// Copies every restore point that is newer than the destination's, and not only the last.
    pub history: bool,
    /// Deletes the copies of names that the source has deleted, and lets copies expire.
    pub delete: bool,
    /// Reads a disk's setting `retain`. Unless it may `delete`, a copy never makes that keep less.
    pub retention_of: Option<fn(&Contents) -> Option<Retention>>,
}

/// Without a space, it stands for both the disk and the snapshot of that name.
#[derive(Clone, Debug)]
pub struct Selector {
    pub space: Option<Space>,
    pub name: Name,
}

impl Selector {
    pub(super) fn subjects(&self) -> impl Iterator<Item = Subject> {
        let spaces = [Space::Disk, Space::Snapshot].into_iter();
        spaces
            .filter(|space| self.space.is_none_or(|only| only == *space))
            .map(|space| Subject { space, name: self.name.clone() })
    }
}

impl Options {
    /// Returns `None` for all names.
    pub(super) fn subjects(&self) -> Option<Vec<Subject>> {
        let subjects: BTreeSet<_> = self.names.iter().flat_map(Selector::subjects).collect();
        (!subjects.is_empty()).then(|| subjects.into_iter().collect())
    }
}

/// A name, and the commit that its copy is to end at.
pub struct Chosen {
    pub subject: Subject,
    pub head: Head,
    /// In a consistency group, this is the name of the first member.
    pub group: Option<Name>,
}

#[derive(Default)]
pub struct Choice {
    pub chosen: Vec<Chosen>,
    /// The source has these names, but cannot say what they hold.
    pub unreadable: Vec<(Subject, Error)>,
}

impl Choice {
    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.chosen.iter().map(|it| &it.subject).chain(self.unreadable.iter().map(|it| &it.0))
    }
}

/// An ordinary listing passes over damage, and a copy would then seem to be up to date.
async fn read_names(source: &Store, options: &Options) -> Result<Vec<(Subject, Result<Summary>)>> {
    let Some(subjects) = options.subjects() else {
        let [disks, snapshots] =
            [Space::Disk, Space::Snapshot].map(|it| source.summaries_or_errors(it));
        let (disks, snapshots) = futures::future::try_join(disks, snapshots).await?;
        return Ok(disks.into_iter().chain(snapshots).collect());
    };
    let read = |subject: Subject| async move { (subject.clone(), source.summary(&subject).await) };
    let reads: Vec<_> = subjects.into_iter().map(read).collect();
    Ok(stream::iter(reads).buffered(NAMES_IN_FLIGHT).collect().await)
}

/// Chooses the commit of every name of the run. If the source collects one of them before it is
/// copied, all are chosen again.
pub async fn choose(source: &Store, options: &Options) -> Result<Choice> {
    let (mut chosen, mut unreadable) = (BTreeMap::<Subject, Chosen>::new(), Vec::new());
    for (subject, summary) in read_names(source, options).await? {
        let head = match summary {
            Ok(summary) => summary.head,
            Err(error) => {
                unreadable.push((subject, error));
                continue;
            }
        };
        if chosen.contains_key(&subject) {
            continue;
        }
        if subject.space == Space::Snapshot || !is_member(&head.contents) {
            chosen.insert(subject.clone(), Chosen { subject, head, group: None });
            continue;
        }
        // One member brings all others with it, at one instant.
        let members = match Box::pin(source.newest_instant(&subject.name)).await {
            Ok(members) => members,
            Err(error) => {
                unreadable.push((subject, error));
                continue;
            }
        };
        let group = members.first().map(|(name, _)| name.clone());
        for (name, head) in members {
            let subject = Subject::disk(&name);
            chosen.insert(subject.clone(), Chosen { subject, head, group: group.clone() });
        }
    }
    unreadable.retain(|(_, error)| !matches!(error, Error::NotFound(_)));
    match unreadable.iter().find(|(_, error)| error.is_transient()) {
        Some((_, error)) => Err(error.clone()),
        None => Ok(Choice { chosen: chosen.into_values().collect(), unreadable }),
    }
}

/// Returns the restore points before the chosen commit and after `copied`, oldest first.
pub async fn earlier_points(
    source: &Store,
    Chosen { subject, head, group }: &Chosen,
    copied: Option<Point>,
) -> Result<Vec<Head>> {
    // A member's own restore points need not fit those of the others.
    if subject.space == Space::Snapshot || group.is_some() || copied >= Some(head.id.point()) {
        return Ok(Vec::new());
    }
    let mut points = match source.all_history(subject).await {
        Err(Error::NotFound(_)) => Vec::new(),
        points => points?,
    };
    points.retain(|it| {
        let point = it.id.point();
        it.contents.uuid == head.contents.uuid && Some(point) > copied && point < head.id.point()
    });
    points.reverse();
    Ok(points)
}

/// Returns what the copy of a commit holds, given its `root` in the destination and what it `replaces`.
pub fn describe(
    source: &Contents,
    root: Root,
    replaces: Option<&Head>,
    options: &Options,
) -> Contents {
    // The copy is a whole disk, and the destination has no rename to finish.
    let mut contents = mica_format::rename::without_mark(Contents { root, ..source.clone() });
    if options.delete {
        return contents;
    }
    // The destination would act on each of these settings, which would pass a deletion on.
    contents.settings.remove("expires");
    if contents.settings.contains_key(SNAPSHOT_EVERY) {
        contents.settings.insert(SNAPSHOT_KEEP.into(), "all".into());
    }
    let retention =
        |it| options.retention_of.and_then(|read| read(it)).unwrap_or(Retention::DEFAULT);
    if let Some(old) = replaces.map(|it| &it.contents)
        && !retention(source).keeps_as_much_as(retention(old))
    {
        contents.settings.remove(RETAIN);
        contents
            .settings
            .extend(old.settings.get(RETAIN).map(|it| (RETAIN.to_owned(), it.clone())));
    }
    contents
}
