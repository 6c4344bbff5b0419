//! Choosing the commits of the source that a run copies, and what their copies say.

use std::collections::{BTreeMap, BTreeSet};

use mica_format::group::is_member;
use mica_format::node::Root;
use mica_format::record::{Contents, Point};
use mica_format::{Name, Space};

use super::destination::summaries;
use crate::{Error, Head, Result, Store, Subject, Summary};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Without any, every disk and snapshot is copied.
    pub names: Vec<Selector>,
    /// Copies every restore point that is newer than the destination's, and not only the last.
    pub history: bool,
    /// Deletes the copies of names that the source has deleted, and lets copies expire.
    pub delete: bool,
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

/// Chooses the commit of every name of the run. If the source collects one of them before it is
/// copied, all are chosen again.
pub async fn choose(source: &Store, options: &Options) -> Result<Vec<Chosen>> {
    let mut chosen = BTreeMap::<Subject, Chosen>::new();
    for Summary { subject, head, .. } in summaries(source, options.subjects().as_deref()).await? {
        if chosen.contains_key(&subject) {
            continue;
        }
        if subject.space == Space::Snapshot || !is_member(&head.contents) {
            chosen.insert(subject.clone(), Chosen { subject, head, group: None });
            continue;
        }
        // One member brings all others with it, at one instant.
        let members = match Box::pin(source.newest_instant(&subject.name)).await {
            Err(Error::NotFound(_)) => continue,
            members => members?,
        };
        let group = members.first().map(|(name, _)| name.clone());
        for (name, head) in members {
            let subject = Subject::disk(&name);
            chosen.insert(subject.clone(), Chosen { subject, head, group: group.clone() });
        }
    }
    Ok(chosen.into_values().collect())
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

/// Returns what the copy of a commit holds, given its `root` in the destination.
pub fn describe(source: &Contents, root: Root, options: &Options) -> Contents {
    let mut contents = Contents { root, ..source.clone() };
    // The copy is a whole disk, and the destination has no rename to finish.
    contents.settings.remove(mica_format::rename::SETTING);
    // The destination's GC would act on it, which would pass a deletion on.
    if !options.delete {
        contents.settings.remove("expires");
    }
    contents
}
