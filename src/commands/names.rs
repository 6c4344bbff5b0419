//! `ls` and `delete`, for disks and snapshots alike. `space` is `disk` or `snapshot`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use mica_api::client::Client;
use mica_api::types::{DeleteByLabel, Deleted, Deletions, Filter, Info, Skipped};
use mica_api::{ErrorKind, Name, Result};
use mica_node::units::format_size;
use reqwest::Method;

use crate::args::{DeleteArgs, ListArgs};
use crate::context::Context;
use crate::output::{busy, warn};

const PAGE_NAMES: u32 = 5000;
/// A message shows this many names, and counts the others.
const SHOWN_NAMES: usize = 50;
const FOR_GOOD: &str = ", and give up the history, so that nothing can bring it back";

pub async fn list(client: &Client, space: &str, args: ListArgs) -> Result<Vec<Info>> {
    let (ListArgs { prefix, labels, local }, mut all) = (args, Vec::new());
    let label = labels.first().map(|(key, value)| format!("{key}={value}"));
    let mut filter =
        Filter { prefix, label, local, after: None, limit: NonZeroU32::new(PAGE_NAMES) };
    loop {
        let request = client.request(Method::GET, &format!("{space}s")).query(&filter);
        let page: Vec<Info> = match client.call(request).await {
            // A daemon of release 1 has no pages.
            Err(error) if error.kind == ErrorKind::Usage && filter.limit.take().is_some() => {
                continue;
            }
            page => page?,
        };
        let is_last = filter.limit.is_none() || page.len() < PAGE_NAMES as usize;
        filter.after = page.last().map(|last| last.name.clone());
        let has_labels =
            |it: &Info| labels.iter().all(|(key, value)| it.labels.get(key) == Some(value));
        all.extend(page.into_iter().filter(has_labels));
        if is_last {
            return Ok(all);
        }
    }
}

pub async fn delete(
    context: &Context,
    client: &Client,
    space: &str,
    args: DeleteArgs,
) -> Result<()> {
    if let Some(name) = &args.name {
        return delete_one(context, client, space, name, args.purge).await;
    }
    let mut labels = BTreeMap::new();
    for (key, value) in args.labels {
        if labels.insert(key.clone(), value.clone()).is_some_and(|other| other != value) {
            return Err(ErrorKind::Usage.error(format!(
                "no {space} has two values for the label {key:?}. Run the command once for each."
            )));
        }
    }
    let request = DeleteByLabel { labels, names: None, purge: args.purge, dry_run: false };
    delete_by_label(context, client, space, request).await
}

async fn delete_one(
    context: &Context,
    client: &Client,
    space: &str,
    name: &Name,
    purge: bool,
) -> Result<()> {
    let path = format!("{space}s/{name}");
    if !context.output.yes {
        context.output.confirm(&match client.get::<Info>(&path).await {
            Err(error) if purge && error.kind == ErrorKind::NotFound => {
                format!("give up any history that the deleted {space} \"{name}\" has left")
            }
            Err(error) => return Err(error),
            Ok(Info { device: Some(device), .. }) => {
                format!("delete disk \"{name}\", and leave {device} as it is")
            }
            Ok(info) => {
                let (size, history) =
                    (format_size(info.used_bytes), if purge { FOR_GOOD } else { "" });
                format!("delete {space} \"{name}\" with its {size} of data{history}")
            }
        })?;
    }
    let deleted: Deleted = match purge {
        true => client.post(&format!("{path}/purge"), &()).await?,
        false => client.delete(&path).await?,
    };
    context.output.print(&deleted, |_| format!("{} {space} \"{name}\".", verb(purge)))
}

async fn delete_by_label(
    context: &Context,
    client: &Client,
    space: &str,
    mut request: DeleteByLabel,
) -> Result<()> {
    let path = format!("delete-{space}s");
    if !context.output.yes {
        let dry_run = DeleteByLabel { dry_run: true, ..request.clone() };
        let Deletions { deleted, skipped } = client.post(&path, &dry_run).await?;
        if !deleted.is_empty() {
            let history = if request.purge { FOR_GOOD } else { "" };
            context.output.confirm(&format!("delete {}{history}", enumerate(space, &deleted)))?;
        }
        // Only what was named may go, so a name that was skipped stays so.
        request.names = Some(deleted);
        let done = busy("Deleting", client.post::<Deletions>(&path, &request)).await?;
        let skipped = [skipped, done.skipped].concat();
        return report(context, space, request.purge, &Deletions { skipped, ..done });
    }
    report(context, space, request.purge, &busy("Deleting", client.post(&path, &request)).await?)
}

fn report(context: &Context, space: &str, purge: bool, done: &Deletions) -> Result<()> {
    warn_of_skipped(&done.skipped);
    context.output.print(done, |done| match done.deleted.is_empty() {
        true => format!("No {space} was deleted."),
        false => format!("{} {}.", verb(purge), enumerate(space, &done.deleted)),
    })
}

pub fn warn_of_skipped(skipped: &[Skipped]) {
    skipped.iter().for_each(|it| warn(format!("skipped \"{}\": {}", it.name, it.reason)));
}

fn verb(purge: bool) -> &'static str {
    if purge { "Purged" } else { "Deleted" }
}

/// Returns text such as `2 disks (a, b)`.
pub fn enumerate(noun: &str, names: &[String]) -> String {
    let (shown, others) = names.split_at(names.len().min(SHOWN_NAMES));
    let more =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let plural = if names.len() == 1 { "" } else { "s" };
    format!("{} {noun}{plural} ({}{more})", names.len(), shown.join(", "))
}
