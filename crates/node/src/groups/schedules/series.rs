//! The snapshots that one schedule has taken: their names, and which of them are to go. There is no I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use mica_engine::settings::Settings;
use mica_format::record::Point;
use mica_format::{Name, crc32c};
use mica_store::{Head, Summary};

/// Marks a scheduled snapshot. Its value is the uuid of the disk, so that a new disk of the same name
/// never deletes the snapshots of an old one.
pub const LABEL: &str = "scheduled-for";
/// With these, `GROUP.auto-TIME.DISK` and `DISK.auto-TIME` fit into a name.
const MAX_GROUP_BYTES: usize = 17;
const MAX_MEMBER_BYTES: usize = 24;
const MAX_DISK_BYTES: usize = 42;

/// A disk's uuid, as the label has it.
pub type Uuid = String;

/// What has a schedule.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Disk(Name),
    Group(Name),
}

impl Target {
    pub fn name(&self) -> &Name {
        let (Self::Disk(name) | Self::Group(name)) = self;
        name
    }

    pub fn prefix(&self) -> String {
        match self {
            Self::Disk(name) => format!("{}.auto-", shorten(name, MAX_DISK_BYTES)),
            Self::Group(name) => format!("{}.auto-", shorten(name, MAX_GROUP_BYTES)),
        }
    }

    pub fn snapshot_name(&self, disk: &Name, time: Timestamp) -> Name {
        let name = format!("{}{}", self.prefix(), stamp(time));
        let name = match self {
            Self::Disk(_) => name,
            Self::Group(_) => format!("{name}.{}", shorten(disk, MAX_MEMBER_BYTES)),
        };
        name.parse().expect("its parts are valid, and short enough")
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Disk(name) => write!(f, "disk \"{name}\""),
            Self::Group(name) => write!(f, "group \"{name}\""),
        }
    }
}

fn stamp(time: Timestamp) -> String {
    time.strftime("%Y%m%dT%H%M%SZ").to_string()
}

fn shorten(name: &Name, max_bytes: usize) -> String {
    match name.as_str() {
        whole if whole.len() <= max_bytes => whole.into(),
        long => format!("{}-{:08x}", &long[..max_bytes - 9], crc32c(long.as_bytes())),
    }
}

/// The snapshots by the time in their names, and then by the uuid of their disks.
pub struct Series(BTreeMap<String, BTreeMap<Uuid, Summary>>);

impl Series {
    /// `listed` has the target's prefix, and `disks` are the uuids of its members. Snapshots from after
    /// `now` are left out. They come from a wrong clock, and would push out all that are taken until then.
    pub fn new(
        target: &Target,
        listed: Vec<Summary>,
        disks: &BTreeSet<Uuid>,
        now: Timestamp,
    ) -> Self {
        let (mut sets, prefix, now) =
            (BTreeMap::<_, BTreeMap<_, _>>::new(), target.prefix(), stamp(now));
        for snapshot in listed {
            let disk =
                snapshot.head.contents.labels.get(LABEL).filter(|it| disks.contains(*it)).cloned();
            let rest = snapshot.subject.name.as_str().strip_prefix(&prefix).unwrap_or_default();
            // A disk may have the name of its group, and only a group's snapshots have a further part.
            let time = match (target, rest.split_once('.')) {
                (Target::Disk(_), None) => rest.to_owned(),
                (Target::Group(_), Some((time, _))) => time.to_owned(),
                _ => continue,
            };
            if let Some(disk) = disk.filter(|_| time <= now) {
                sets.entry(time).or_default().insert(disk, snapshot);
            }
        }
        Self(sets)
    }

    /// The sets that have all of so many disks, newest first.
    fn whole(&self, disks: usize) -> impl Iterator<Item = (&String, &BTreeMap<Uuid, Summary>)> {
        self.0.iter().rev().filter(move |(_, set)| set.len() == disks)
    }

    /// Returns the newest snapshots that were taken of all of so many disks.
    pub fn newest(&self, disks: usize) -> BTreeMap<Uuid, Head> {
        let set = self.whole(disks).next().into_iter().flat_map(|(_, set)| set);
        set.map(|(disk, snapshot)| (disk.clone(), snapshot.head.clone())).collect()
    }

    /// Returns what is older than the newest `keep` sets. A set that lacks a disk does not count, and one
    /// with a protected snapshot stays whole.
    pub fn surplus(&self, disks: usize, keep: usize) -> Vec<&Summary> {
        let Some((oldest, _)) = self.whole(disks).nth(keep - 1) else { return Vec::new() };
        let is_protected = |it: &Summary| Settings::of(&it.head.contents.settings).protect;
        let older = self.0.range::<String, _>(..oldest).map(|(_, set)| set.values());
        older.filter(|set| !set.clone().any(is_protected)).flatten().collect()
    }
}

/// Whether the disk's `commit` has the same data as its `snapshot`. Compaction changes only the root.
pub fn has_same_data(commit: &Head, snapshot: &Head) -> bool {
    let parent =
        snapshot.contents.parent.as_ref().and_then(|it| Point::parse(it.split_once('@')?.1));
    commit.contents.root == snapshot.contents.root
        || parent
            .is_some_and(|point| (commit.same_since.point()..=commit.id.point()).contains(&point))
}

#[cfg(test)]
mod tests {
    use mica_format::WriterId;
    use mica_format::record::{Contents, RecordId, RecordKind};
    use mica_store::Subject;

    use super::*;

    fn snapshot(name: &str, disk: u8) -> Summary {
        let id = RecordId { epoch: 1, sequence: 1, writer: WriterId(1), kind: RecordKind::Release };
        let labels = [(LABEL.to_owned(), disk.to_string())].into();
        let head = Head {
            id,
            time_ms: 0,
            contents: Contents { labels, ..Contents::default() },
            same_since: id,
        };
        Summary { subject: Subject::snapshot(&name.parse().unwrap()), head, held: None }
    }

    #[test]
    fn only_whole_sets_of_the_past_count_and_other_disks_keep_theirs() {
        let own = [("10.a", 1), ("11.a", 1), ("11.b", 2), ("12.a", 1), ("12.b", 2), ("13.a", 1)];
        let others = [("0.a", 9), ("1", 1), ("9.a", 1), ("9.b", 2)];
        let listed = own
            .into_iter()
            .chain(others)
            .map(|(name, disk)| snapshot(&format!("g.auto-{name}"), disk));
        let (group, disks) = (Target::Group("g".parse().unwrap()), ["1".into(), "2".into()].into());
        let series = Series::new(&group, listed.collect(), &disks, Timestamp::UNIX_EPOCH);
        let surplus = |keep| {
            series.surplus(2, keep).iter().map(|it| it.subject.name.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(surplus(1), ["g.auto-10.a", "g.auto-11.a", "g.auto-11.b"]);
        assert_eq!(surplus(2), ["g.auto-10.a"]);
        assert!(surplus(3).is_empty() && series.newest(2).len() == 2);
    }

    #[test]
    fn longest_names_fit_and_stay_apart() {
        let [a, b]: [Name; 2] =
            ['a', 'b'].map(|last| format!("{}{last}", "x".repeat(63)).parse().unwrap());
        let time = Timestamp::from_second(1_896_098_400).unwrap();
        let (disk, group) = (Target::Disk(a.clone()), Target::Group(a.clone()));
        assert!(disk.snapshot_name(&a, time).as_str().ends_with(".auto-20300131T140000Z"));
        assert_ne!(group.snapshot_name(&a, time), group.snapshot_name(&b, time));
        assert_ne!(disk.prefix(), Target::Disk(b).prefix());
    }
}
