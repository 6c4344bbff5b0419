//! Consistency groups: finding them, changing them, and taking snapshots of several disks at once.

pub mod schedules;
mod snapshots;

use std::collections::BTreeMap;
use std::sync::Arc;

use mica_api::ErrorKind;
use mica_api::types::GroupInfo;
use mica_engine::Engine;
use mica_engine::settings::Edit;
use mica_format::group::{MAX_MEMBERS, Membership};
use mica_format::record::Holder;
use mica_format::{Name, Space};
use mica_store::{Subject, Summary};
pub use snapshots::{JointSnapshots, Pause, parse_names};

use crate::failure::{Failure, Result};
use crate::locks::LockMap;
use crate::peers::calls::GroupEdit;
use crate::storage::Storage;

pub struct Groups {
    storage: Arc<Storage>,
    /// A group is changed by one request at a time.
    changing: LockMap<Name>,
}

/// A group and its members, in the order of their names.
#[derive(Default)]
pub struct Found {
    pub members: Vec<Name>,
    holder: Option<Holder>,
}

impl Found {
    pub fn describe(&self, group: &Name) -> GroupInfo {
        GroupInfo {
            name: group.to_string(),
            disks: self.members.iter().map(Name::to_string).collect(),
            owner: self.holder.as_ref().map(|it| it.node.to_string()),
            owner_host: self.holder.as_ref().map(|it| it.host.clone()),
        }
    }
}

impl Groups {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, changing: LockMap::default() }
    }

    pub async fn list(&self) -> Result<Vec<GroupInfo>> {
        let all = in_store(&*self.storage.engine().await).await?;
        Ok(all.iter().map(|(group, found)| found.describe(group)).collect())
    }

    /// It makes no request if all members are attached here.
    pub async fn find(&self, group: &Name) -> Result<Found> {
        self.find_if_present(group).await?.ok_or_else(|| {
            Failure::worded(ErrorKind::NotFound, |to| {
                let list = to.operation("group ls", "GET /v1/groups");
                format!("group \"{group}\" does not exist. See {list}.")
            })
        })
    }

    async fn find_if_present(&self, group: &Name) -> Result<Option<Found>> {
        let engine = self.storage.engine().await;
        let mut here = engine.groups().attached();
        here.retain(|(it, disk)| {
            it.group == *group && disk.check_running().is_ok() && !disk.is_incoming()
        });
        let members: Vec<_> = here.iter().map(|(_, disk)| disk.name().clone()).collect();
        if !here.is_empty() && here.iter().all(|(it, _)| it.members == members) {
            return Ok(Some(Found { members, holder: Some(engine.holder().clone()) }));
        }
        Ok(in_store(&engine).await?.remove(group))
    }

    /// Returns the members before and after the edit.
    pub async fn plan(&self, group: &Name, edit: &GroupEdit) -> Result<[Vec<Name>; 2]> {
        if let GroupEdit::Create(disks) = edit {
            let new = parse_members(disks)?;
            return match self.find_if_present(group).await? {
                Some(_) => Err(Failure::new(
                    ErrorKind::Conflict,
                    format!(
                        "group \"{group}\" already exists. Choose another name, or add disks to it."
                    ),
                )),
                None => Ok([Vec::new(), new]),
            };
        }
        let old = self.find(group).await?.members;
        let mut new = old.clone();
        match edit {
            GroupEdit::Add(disk) => new.push(disk.parse()?),
            GroupEdit::Remove(disk) => {
                let disk: Name = disk.parse()?;
                new.retain(|it| *it != disk);
                if new.len() == old.len() {
                    let members: Vec<_> = old.iter().map(Name::as_str).collect();
                    let message = format!(
                        "disk \"{disk}\" is not in group \"{group}\", which has {}.",
                        members.join(", ")
                    );
                    return Err(Failure::new(ErrorKind::NotFound, message));
                }
            }
            GroupEdit::Delete => new.clear(),
            GroupEdit::Create(_) | GroupEdit::Set(_) => {}
        }
        new.sort();
        new.dedup();
        Ok([old, new])
    }

    /// No other node may hold any of the disks.
    pub async fn edit(&self, group: &Name, edit: GroupEdit) -> Result<GroupInfo> {
        let _changing = self.changing.lock(group.clone()).await;
        let [old, new] = self.plan(group, &edit).await?;
        let subjects: Vec<_> = old.iter().chain(&new).map(Subject::disk).collect();
        let engine = self.storage.lock(&subjects).await;
        let settings =
            if let GroupEdit::Set(pairs) = edit { Edit::Set(pairs) } else { Edit::default() };
        engine.groups().change(group, &old, &new, &settings).await.map_err(|error| {
            let failure = Failure::from(error);
            match failure.kind {
                ErrorKind::Held => failure.followed_by("The disks of a group must be on one node."),
                _ => failure,
            }
        })?;
        let is_here = new.iter().any(|name| matches!(engine.disk(name), Ok(Some(_))));
        Ok(Found { members: new, holder: is_here.then(|| engine.holder().clone()) }.describe(group))
    }
}

fn parse_members(disks: &[String]) -> Result<Vec<Name>> {
    if !(1..=MAX_MEMBERS).contains(&disks.len()) {
        return Err(Failure::new(ErrorKind::Usage, format!("give 1 to {MAX_MEMBERS} disks.")));
    }
    let mut names = disks.iter().map(|it| it.parse()).collect::<Result<Vec<Name>, _>>()?;
    names.sort();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => {
            let message = format!("disk \"{}\" is given twice. Give each once.", pair[0]);
            Err(Failure::new(ErrorKind::Usage, message))
        }
        None => Ok(names),
    }
}

/// A disk counts as a member if it names the group, so that any leftover of an interrupted change can
/// be removed.
async fn in_store(engine: &Engine) -> Result<BTreeMap<Name, Found>> {
    let mut groups = BTreeMap::<Name, Found>::new();
    for Summary { subject, head, held } in engine.store().summaries(Space::Disk, "").await? {
        let Some(Membership { group, .. }) = Membership::of(&head.contents) else { continue };
        let found = groups.entry(group).or_default();
        found.members.push(subject.name);
        found.holder = found.holder.take().or(held.map(|(holder, _)| holder));
    }
    Ok(groups)
}
