//! What the node does with disks and snapshots: the engine's operations, one at a time per name.

use std::time::Duration;

use mica_engine::settings::Edit;
use mica_engine::{Block, Disk, Engine, Source};
use mica_format::record::Point;
use mica_format::{Name, Space};
use mica_store::{Head, Subject, Summary, When};

use crate::api::types::{Committed, CreateDisk, Filter, Info, RestorePoint, time};
use crate::caller::Caller;
use crate::mount::table;
use crate::node::Node;
use crate::{ErrorKind, Result};

/// How long an edit of an attached disk waits to be committed. It holds here either way.
const EDIT_COMMIT_WAIT: Duration = Duration::from_secs(3);

impl Node {
    pub async fn list(&self, space: Space, filter: &Filter) -> Result<Vec<Info>> {
        let (prefix, label) = (filter.prefix.as_str(), filter.label()?);
        let engine = self.engine().await;
        let mut summaries = engine.store().summaries(space, prefix).await?;
        let here = engine
            .disks()
            .into_iter()
            .filter(|it| space == Space::Disk && it.name().as_str().starts_with(prefix));
        let ephemeral =
            here.filter(|disk| disk.is_ephemeral()).map(|disk| summary_of(&engine, &disk));
        let on_devices = engine
            .device_disks()
            .into_keys()
            .filter(|it| space == Space::Disk && it.as_str().starts_with(prefix));
        for local in ephemeral.chain(on_devices.filter_map(|name| device_summary(&engine, &name))) {
            summaries.retain(|summary| summary.subject != local.subject);
            summaries.push(local);
        }
        summaries.sort_by(|a, b| a.subject.cmp(&b.subject));
        let has_label = |info: &Info| {
            label.is_none_or(|(key, value)| info.labels.get(key).is_some_and(|it| it == value))
        };
        let found = summaries.into_iter().map(|summary| self.info(&engine, summary));
        Ok(found.filter(has_label).collect())
    }

    pub async fn show(&self, subject: &Subject) -> Result<Info> {
        let engine = self.engine().await;
        let summary = match engine.disk(&subject.name) {
            Ok(Some(disk)) if subject.space == Space::Disk && disk.is_ephemeral() => {
                summary_of(&engine, &disk)
            }
            _ if subject.space == Space::Disk
                && let Some(summary) = device_summary(&engine, &subject.name) =>
            {
                summary
            }
            _ => engine.store().summary(subject).await?,
        };
        Ok(self.info(&engine, summary))
    }

    /// Asks no store. `None` unless the disk is attached here.
    pub(crate) async fn show_attached(&self, name: &Name) -> Option<Info> {
        let engine = self.engine().await;
        Some(self.info(&engine, summary_of(&engine, &*engine.disk(name).ok()??)))
    }

    /// A disk that is attached here is described as it is here, which the store may lack yet.
    pub(crate) fn info(&self, engine: &Engine, summary: Summary) -> Info {
        let name = &summary.subject.name;
        let here = if summary.subject.space == Space::Disk { engine.disk(name) } else { Ok(None) };
        let status = match &here {
            Ok(disk) => disk.as_ref().map(|disk| disk.status()),
            Err(_) => engine.statuses().into_iter().find(|it| it.name == *name),
        };
        let disk = here.ok().flatten();
        let local = disk
            .as_ref()
            .filter(|disk| !disk.is_read_only() && disk.check_running().is_ok())
            .map(|disk| disk.description());
        let device = engine
            .device_disks()
            .remove(&summary.subject.name)
            .filter(|_| summary.subject.space == Space::Disk);
        let attachment = status.map(|status| self.disk_status(engine, status, &table::read()));
        Info { device: device.map(|(_, path)| path), ..Info::new(summary, local, attachment) }
    }

    pub async fn create_disk(&self, name: &Name, request: &CreateDisk) -> Result<Info> {
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        let head = self.create_in_turn(&engine, name, request, 0).await?;
        Ok(self.unheld(&engine, Subject::disk(name), head?))
    }

    /// The inner error is the engine's.
    pub(crate) async fn create_in_turn(
        &self,
        engine: &Engine,
        name: &Name,
        request: &CreateDisk,
        prefetch: usize,
    ) -> Result<mica_engine::Result<Head>> {
        Ok(match request {
            CreateDisk {
                device: Some(path),
                size: None,
                from_snapshot: None,
                from_disk: None,
                ..
            } if path.is_absolute() => {
                engine.create_device_disk(name, path, &request.traits()).await
            }
            _ => {
                let source = self.settled(engine, request.source()?).await?;
                engine.create_disk_to_attach(name, &source, &request.traits(), prefetch).await
            }
        })
    }

    /// A disk that is mounted here stands for a commit in which its filesystem is clean.
    pub(crate) async fn settled(&self, engine: &Engine, source: Source) -> Result<Source> {
        let Source::Disk(name, None) = source else { return Ok(source) };
        let head = self.commit_frozen(engine.disk(&name)?).await?;
        Ok(Source::Disk(name, head.map(|head| When::Point(head.id.point()))))
    }

    pub async fn create_snapshot(
        &self,
        disk: &Name,
        name: &Name,
        last_commit: bool,
    ) -> Result<Info> {
        let (_turn, engine) = (self.turn(Subject::snapshot(name)).await, self.engine().await);
        let frozen =
            if last_commit { None } else { self.commit_frozen(engine.disk(disk)?).await? };
        let head = match frozen {
            Some(head) => {
                engine.create_snapshot_at(disk, name, When::Point(head.id.point())).await?
            }
            None => engine.create_snapshot(disk, name, last_commit).await?,
        };
        Ok(self.unheld(&engine, Subject::snapshot(name), head))
    }

    pub async fn delete(&self, subject: &Subject) -> Result<()> {
        let _turn = self.turn(subject.clone()).await;
        Ok(self.engine().await.delete(subject).await?)
    }

    pub async fn edit(&self, name: &Name, edit: Edit) -> Result<Info> {
        let (subject, engine) = (Subject::disk(name), self.engine().await);
        // An attached disk needs no turn, so that a limit can be lifted while a detach waits.
        let mut turn = None;
        let disk = loop {
            match engine.disk(name)? {
                Some(disk) => break disk,
                None if turn.is_none() => turn = Some(self.turn(subject.clone()).await),
                None => {
                    engine.edit_disk(name, edit).await?;
                    drop(engine);
                    return self.show(&subject).await;
                }
            }
        };
        drop(turn);
        let is_resize = matches!(edit, Edit::Resize(_));
        disk.edit(edit).await?;
        let note = if is_resize { self.announce_size(&disk).await } else { None };
        // A device's settings need no commit. A mode that waits has its log cleaned first.
        if disk.is_on_device() && !disk.mode().waits() {
            return Ok(self.info(&engine, summary_of(&engine, &disk)));
        }
        let syncing = disk.clone();
        let synced = tokio::time::timeout(
            EDIT_COMMIT_WAIT,
            tokio::spawn(async move { syncing.sync().await }),
        )
        .await;
        if !matches!(synced, Ok(Ok(Ok(_)))) {
            disk.check_running()?;
        }
        Ok(Info { note, ..self.info(&engine, summary_of(&engine, &disk)) })
    }

    pub async fn history(&self, name: &Name, all: bool) -> Result<Vec<RestorePoint>> {
        self.engine().await.check_lasting(name)?;
        let (store, subject) = (self.engine().await.store().clone(), Subject::disk(name));
        let history =
            if all { store.all_history(&subject).await? } else { store.history(&subject).await? };
        Ok(history.iter().map(RestorePoint::new).collect())
    }

    /// `to` is a snapshot, a point or a time.
    pub async fn roll_back(&self, name: &Name, to: &str) -> Result<Info> {
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        let source = match (parse_when(to), to.parse::<Name>()) {
            (Ok(when), Ok(snapshot))
                if engine
                    .store()
                    .listing(&Subject::snapshot(&snapshot))
                    .await?
                    .live_state()
                    .is_some() =>
            {
                if engine.store().restore_point(&Subject::disk(name), when).await.is_ok() {
                    return Err(ErrorKind::Usage.error(format!(
                        "{to} is both a snapshot and a point. Write snapshot:{to} or @{to}."
                    )));
                }
                Source::Snapshot(snapshot)
            }
            (Ok(when), _) => Source::Disk(name.clone(), Some(when)),
            (_, Ok(snapshot)) => Source::Snapshot(snapshot),
            _ => match to.strip_prefix("snapshot:") {
                Some(snapshot) => Source::Snapshot(snapshot.parse()?),
                None => Source::Disk(name.clone(), Some(parse_when(to.trim_start_matches('@'))?)),
            },
        };
        let (source, note) = match source {
            Source::Disk(_, Some(when)) => {
                engine.check_lasting(name)?;
                let head = engine.store().restore_point(&Subject::disk(name), when).await?;
                let (point, time) = (head.id.point(), time(head.time_ms));
                let note = format!("It has the data of point {point}, which is as of {time}.");
                (Source::Disk(name.clone(), Some(When::Point(point))), Some(note))
            }
            source => (source, None),
        };
        let head = engine.roll_back(name, &source).await?;
        Ok(Info { note, ..self.unheld(&engine, Subject::disk(name), head) })
    }

    pub async fn undelete(&self, name: &Name) -> Result<Info> {
        let (_turn, engine) = (self.turn(Subject::disk(name)).await, self.engine().await);
        Ok(self.unheld(&engine, Subject::disk(name), engine.undelete(name).await?))
    }

    pub async fn rescue(&self, name: &Name, new: &Name) -> Result<Info> {
        if name == new {
            return Err(ErrorKind::Usage
                .error("the rescued disk needs a name of its own. Choose another with --as."));
        }
        // In one order, so that two rescues cannot wait for each other.
        let _turns = (
            self.turn(Subject::disk(name.min(new))).await,
            self.turn(Subject::disk(name.max(new))).await,
        );
        let engine = self.engine().await;
        self.check_unmounted(name)?;
        let head = engine.rescue(name, new).await?;
        if engine.disk(name)?.is_none() {
            self.cut_off(name).await;
        }
        Ok(self.unheld(&engine, Subject::disk(new), head))
    }

    pub(crate) fn unheld(&self, engine: &Engine, subject: Subject, head: Head) -> Info {
        self.info(engine, Summary { subject, head, held: None })
    }

    pub async fn sync(&self, name: &Name) -> Result<Committed> {
        let engine = self.engine().await;
        Ok(match engine.disk(name)? {
            Some(disk) => {
                disk.check_running()?;
                self.flush_device(name).await?;
                let synced = Committed::new(name, disk.sync().await?.id);
                Committed { warning: disk.damage(), on_device: disk.is_on_device(), ..synced }
            }
            None => Committed {
                on_device: engine.is_on_device(name),
                ..Committed::new(name, engine.newest_commit(name).await?.id)
            },
        })
    }
}

/// Of a disk that is attached here.
fn summary_of(engine: &Engine, disk: &Disk) -> Summary {
    let held = Some((engine.holder().clone(), disk.claimed_ms()));
    Summary { subject: Subject::disk(disk.name()), head: disk.head(), held }
}

fn device_summary(engine: &Engine, name: &Name) -> Option<Summary> {
    let (head, _) = engine.device_disks().remove(name)?;
    let held = (!matches!(engine.disk(name), Ok(None))).then(|| (engine.holder().clone(), 0));
    Some(Summary { subject: Subject::disk(name), head, held })
}

impl Filter {
    fn label(&self) -> Result<Option<(&str, &str)>> {
        let malformed = || ErrorKind::Usage.error("write a label as KEY=VALUE.");
        self.label.as_ref().map(|label| label.split_once('=').ok_or_else(malformed)).transpose()
    }
}

impl CreateDisk {
    pub(crate) fn traits(&self) -> Edit {
        let labels = self.labels.iter().map(|(key, value)| (format!("label.{key}"), value.clone()));
        let mode = self.mode.clone().map(|mode| ("mode".into(), mode));
        Edit::Set(self.settings.clone().into_iter().chain(labels).chain(mode).collect())
    }

    /// The daemon opens a device with its own rights.
    pub(crate) fn check_caller(&self, caller: &Caller) -> Result<()> {
        self.device
            .as_ref()
            .map_or(Ok(()), |_| caller.check_administrator("create a disk on a device"))
    }

    pub(crate) fn source(&self) -> Result<Source> {
        match (self.size, &self.from_snapshot, &self.from_disk) {
            _ if self.device.is_some() => Err(ErrorKind::Usage.error("--device takes an absolute path, and goes with no other source, nor with --ephemeral.")),
            (Some(size_bytes), None, None) => Ok(Source::Zeros { size_bytes }),
            (None, Some(snapshot), None) => Ok(Source::Snapshot(snapshot.parse()?)),
            (None, None, Some(disk)) => match disk.split_once('@') {
                Some((disk, when)) => Ok(Source::Disk(disk.parse()?, Some(parse_when(when)?))),
                None => Ok(Source::Disk(disk.parse()?, None)),
            },
            _ => Err(ErrorKind::Usage
                .error("a new disk needs exactly one of --size, --from-snapshot, --from-disk and --device.")),
        }
    }
}

/// An id from `disk history`, an RFC 3339 time, or a time as `disk show` prints it.
pub(crate) fn parse_when(text: &str) -> Result<When> {
    let time = || {
        let text = text.trim().to_ascii_uppercase();
        let (time, rest_of_second_ms) = match text.strip_suffix("UTC") {
            // `disk show` leaves out the fraction, and its time has to lead to the commit it shows.
            Some(time) => {
                (format!("{}Z", time.trim_end()), if time.contains('.') { 0 } else { 999 })
            }
            None => (text, 0),
        };
        let ms = time.parse::<jiff::Timestamp>().ok()?.as_millisecond();
        Some(When::Time(ms.max(0) as u64 + rest_of_second_ms))
    };
    Point::parse(text.trim()).map(When::Point).or_else(time).ok_or_else(|| {
        ErrorKind::Usage.error(format!("{text:?} is not a point. Give one from `mica disk history`, or a time with its zone, like 2030-01-31T14:00:00Z or \"2030-01-31 14:00:00 UTC\"."))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_taken_as_it_is_printed_and_never_without_a_zone() {
        let ms = 1_896_098_400_000;
        for (text, expected) in [
            ("2030-01-31T14:00:00Z", ms),
            ("2030-01-31 15:00:00+01:00", ms),
            (" 2030-01-31 14:00:00 utc", ms + 999),
            ("2030-01-31 14:00:00.250 UTC", ms + 250),
        ] {
            assert_eq!(parse_when(text).unwrap(), When::Time(expected), "{text}");
        }
        assert!(parse_when("2030-01-31 14:00:00").is_err());
    }
}
