//! Deleting many names at once: those with certain labels, or those that have expired.

use std::collections::HashSet;

use futures::{StreamExt, stream};
use mica_api::ErrorKind;
use mica_api::types::{AuditCaller, DeleteByLabel, Deletions, Skipped};
use mica_engine::settings::Settings;
use mica_engine::{Engine, Error, expiry};
use mica_format::Space;
use mica_format::record::Contents;
use mica_store::{Error as StoreError, NameRange, Summary};

use super::{rights, summary};
use crate::audit::{Act, callers};
use crate::failure::{Failure, Result};
use crate::storage::Storage;

const DELETIONS_IN_FLIGHT: usize = 16;

struct Deletion<'a> {
    storage: &'a Storage,
    /// It is checked in the list, and again once the name is claimed.
    matches: &'a (dyn Fn(&Contents) -> bool + Sync),
    /// Each name gets a line of its own in the audit log.
    caller: AuditCaller,
    purge: bool,
    dry_run: bool,
}

pub async fn by_label(
    storage: &Storage,
    space: Space,
    request: DeleteByLabel,
    caller: AuditCaller,
) -> Result<Deletions> {
    let DeleteByLabel { labels, names, purge, dry_run } = request;
    if labels.is_empty() {
        let cause = format!("without a label, every {space} would be deleted. Give at least one.");
        return Err(Failure::new(ErrorKind::Usage, cause));
    }
    if purge {
        rights::check_may_delete(&storage.store().await, "purge").await?;
    }
    let matches =
        |it: &Contents| labels.iter().all(|(key, value)| it.labels.get(key) == Some(value));
    let deletion = Deletion { storage, matches: &matches, caller, purge, dry_run };
    deletion.run(space, names.map(HashSet::from_iter)).await
}

pub async fn expired(storage: &Storage, space: Space, dry_run: bool) -> Result<Deletions> {
    let now_ms = storage.store().await.host().wall_ms();
    let matches = |contents: &Contents| expiry::has_expired(contents, now_ms);
    let caller = callers::daemon("expiry");
    Deletion { storage, matches: &matches, caller, purge: false, dry_run }.run(space, None).await
}

impl Deletion<'_> {
    async fn run(&self, space: Space, only: Option<HashSet<String>>) -> Result<Deletions> {
        let engine = self.storage.engine().await;
        let mut chosen = summary::list(&engine, space, NameRange::all(""), self.matches).await?;
        // The lock of a name comes before the engine's.
        drop(engine);
        chosen
            .retain(|it| only.as_ref().is_none_or(|only| only.contains(it.subject.name.as_str())));
        let mut deletions = Deletions::default();
        let deletes: Vec<_> = chosen.iter().map(|it| self.delete(it)).collect();
        let mut outcomes = stream::iter(deletes).buffered(DELETIONS_IN_FLIGHT);
        for Summary { subject, .. } in &chosen {
            let name = subject.name.to_string();
            match outcomes.next().await {
                Some(Ok(())) => deletions.deleted.push(name),
                Some(Err(Error::Store(error))) if error.is_transient() => {
                    let done = deletions.deleted.len();
                    let rest = format!(
                        "At least {done} were deleted before that. Try again for the rest."
                    );
                    return Err(Failure::from(error).followed_by(rest));
                }
                Some(Err(Error::Store(StoreError::NotFound(_)))) | None => {}
                Some(Err(error)) => {
                    deletions.skipped.push(Skipped { name, reason: error.to_string() })
                }
            }
        }
        Ok(deletions)
    }

    async fn delete(&self, summary: &Summary) -> mica_engine::Result<()> {
        check_deletable(&*self.storage.engine().await, summary)?;
        if self.dry_run {
            return Ok(());
        }
        let engine = self.storage.lock(std::slice::from_ref(&summary.subject)).await;
        let verb = if self.purge { "purge" } else { "delete" };
        let noun = if summary.subject.space == Space::Disk { "Disk" } else { "Snapshot" };
        let act = Act::new(self.caller.clone(), format!("{verb}{noun}"), &summary.subject.name);
        let delete = Box::pin(engine.delete_if(&summary.subject, self.purge, self.matches));
        self.storage.audit().record(act, delete).await
    }
}

/// Tells from the list why a deletion would be refused, which saves its claim.
fn check_deletable(
    engine: &Engine,
    Summary { subject, head, held }: &Summary,
) -> mica_engine::Result<()> {
    if subject.space == Space::Disk && engine.disk(&subject.name)?.is_some() {
        return Err(Error::Attached(subject.name.clone()));
    }
    if let Some((holder, since_ms)) = held.clone() {
        return Err(StoreError::Held { subject: subject.clone(), holder, since_ms }.into());
    }
    match Settings::of(&head.contents.settings).protect {
        true => Err(Error::Protected(subject.name.clone())),
        false => Ok(()),
    }
}
