//! The requests that only a node with the right to delete objects may carry out.
//!
//! A purge or a shorter `retain` needs only a PUT, but has the collector destroy history. The
//! bucket cannot tell such a record from another, so the node refuses to write it.

use mica_api::ErrorKind;
use mica_engine::Engine;
use mica_engine::settings::{Edit, Settings};
use mica_format::record::Contents;
use mica_format::{Name, Space};
use mica_store::gc::Retention;
use mica_store::{Store, Subject};

use super::summary;
use crate::failure::{Failure, Result};

/// `action` continues "it may not".
pub async fn check_may_delete(store: &Store, action: &str) -> Result<()> {
    if store.may_delete().await? {
        return Ok(());
    }
    let url = store.url();
    Err(Failure::new(
        ErrorKind::Forbidden,
        format!(
            "this node's credentials may not delete objects in {url}, so it may not {action}. Nothing was changed. Do that on the node that collects garbage."
        ),
    ))
}

pub async fn check_purge(engine: &Engine, Subject { space, name }: &Subject) -> Result<()> {
    let has_no_history = match space {
        Space::Disk => engine.is_on_device(name),
        Space::Snapshot => engine.snapshots().get(name).is_some_and(|it| !it.replaces),
    };
    if has_no_history { Ok(()) } else { check_may_delete(engine.store(), "purge").await }
}

pub async fn check_edit(engine: &Engine, name: &Name, edit: &Edit) -> Result<()> {
    let is_retain = |(key, _): &(String, String)| key.trim().eq_ignore_ascii_case("retain");
    let sets_retain = matches!(edit, Edit::Set(pairs) if pairs.iter().any(is_retain));
    if !sets_retain || engine.check_has_history(name).is_err() {
        return Ok(());
    }
    let subject = Subject::disk(name);
    let mut contents = match summary::writer(engine, &subject) {
        Some(disk) => disk.description(),
        None => engine.store().summary(&subject).await?.head.contents,
    };
    let retention = |it: &Contents| Settings::of(&it.settings).retain.unwrap_or(Retention::DEFAULT);
    let old = retention(&contents);
    edit.apply(&mut contents)?;
    if retention(&contents).keeps_as_much_as(old) {
        return Ok(());
    }
    check_may_delete(engine.store(), "shorten `retain`").await
}
