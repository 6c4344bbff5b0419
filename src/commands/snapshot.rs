//! `snapshot`.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures::{StreamExt, stream};
use mica_api::image::{self, Piece};
use mica_api::types::{CreateSnapshot, ImportOptions, Info, PersistSnapshot};
use mica_api::{Error, ErrorKind, Result};
use mica_image::{Image, Options};
use mica_node::units::format_size;
use reqwest::{Body, Method};
use serde_json::json;

use super::upload::uploading;
use super::{diff, disk, export, names};
use crate::args::{ImportArgs, SnapshotCommand};
use crate::context::Context;
use crate::output::{progress, short_time, spinner, titled, warn};

pub async fn run(context: &Context, command: SnapshotCommand) -> Result<()> {
    match command {
        SnapshotCommand::Ls(args) => {
            let snapshots = names::list(&context.daemon().await?, "snapshot", args).await?;
            for Info { name, note, .. } in &snapshots {
                note.iter().for_each(|it| warn(format!("snapshot \"{name}\" is not saved: {it}")));
            }
            context.output.print(&snapshots, |snapshots| list(snapshots))
        }
        SnapshotCommand::Create { disk, name, last_commit, ephemeral, no_wait, publish } => {
            let request = CreateSnapshot {
                disk: disk.to_string(),
                last_commit,
                ephemeral,
                no_wait,
                labels: publish.labels.into_iter().collect(),
                replace: publish.replace,
            };
            let client = context.daemon().await?;
            let path = format!("snapshots/{name}");
            let info: Info = uploading(&client, &disk, client.put(&path, &request)).await?;
            let remark = match (info.saved, info.ephemeral) {
                (true, _) => "",
                (_, true) => " It is only on this node.",
                (_, false) => " It is being uploaded.",
            };
            context.output.print(&info, |_| {
                format!("Created snapshot \"{name}\" of disk \"{disk}\".{remark}")
            })
        }
        SnapshotCommand::Persist { name, replace } => {
            let (client, spinner) = (context.daemon().await?, spinner("Uploading"));
            let saved = client
                .post::<Info>(&format!("snapshots/{name}/persist"), &PersistSnapshot { replace })
                .await;
            spinner.finish_and_clear();
            context.output.print(&saved?, |_| format!("Snapshot \"{name}\" is saved in the store."))
        }
        SnapshotCommand::Delete(args) => {
            names::delete(context, &context.daemon().await?, "snapshot", args).await
        }
        SnapshotCommand::Undelete { name } => {
            let path = format!("snapshots/{name}/undelete");
            let info: Info = context.daemon().await?.post(&path, &()).await?;
            context.output.print(&info, |_| format!("Snapshot \"{name}\" is back."))
        }
        SnapshotCommand::Set { name, pairs } => {
            let (path, pairs) = (format!("snapshots/{name}/settings"), BTreeMap::from_iter(pairs));
            let info: Info = context.daemon().await?.post(&path, &pairs).await?;
            context.output.print(&info, |info| list(std::slice::from_ref(info)))
        }
        SnapshotCommand::Import(args) => import(context, args).await,
        SnapshotCommand::Warm(args) => {
            super::cache::warm(context, &context.daemon().await?, "snapshot", args).await
        }
        SnapshotCommand::Export(args) => export::run(context, args).await,
        SnapshotCommand::Diff { base, target } => diff::run(context, base, target).await,
    }
}

fn list(snapshots: &[Info]) -> String {
    let row = |it: &Info| {
        let parent = it.parent.clone().unwrap_or("import".into());
        let state = match (it.saved, it.ephemeral, &it.note) {
            (true, ..) => "saved",
            (_, true, _) => "ephemeral",
            (.., None) => "uploading",
            (.., Some(_)) => "upload-failed",
        };
        let mut state = vec![state.to_owned()];
        state.extend(it.is_protected().then(|| "protected".into()));
        state
            .extend(it.settings.get("expires").map(|time| format!("expires {}", short_time(time))));
        [
            it.name.clone(),
            format_size(it.size),
            format_size(it.used_bytes),
            short_time(&it.created),
            parent,
            state.join(", "),
            disk::pairs(&it.labels),
        ]
    };
    titled(
        ["NAME", "SIZE", "USED", "CREATED", "FROM", "STATE", "LABELS"],
        snapshots.iter().map(row).collect(),
        "There are no snapshots.",
    )
}

fn image_error(error: mica_image::Error) -> Error {
    match error.kind {
        mica_image::ErrorKind::Usage => ErrorKind::Usage.error(error),
        mica_image::ErrorKind::NotFound => ErrorKind::NotFound.error(error),
        mica_image::ErrorKind::Failed => ErrorKind::Failed.error(error),
    }
}

async fn open_image(ImportArgs { source, size, platform, raw, .. }: ImportArgs) -> Result<Image> {
    let (spinner, (sender, opened)) = (spinner("Reading"), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let report = |text| spinner.set_message(text);
        let options =
            Options { size_bytes: size, raw, platform: platform.as_deref(), report: &report };
        let image = Image::open(&source, &options).map_err(image_error);
        spinner.finish_and_clear();
        sender.send(image).ok();
    });
    opened.await.map_err(|_| ErrorKind::Failed.error("the image could not be read."))?
}

async fn import(context: &Context, args: ImportArgs) -> Result<()> {
    let (name, base, client) = (args.name.clone(), args.base.clone(), context.daemon().await?);
    // The names are checked first, because reading the image may take long.
    let replace = args.publish.replace;
    if !replace && client.get::<Info>(&format!("snapshots/{name}")).await.is_ok() {
        return Err(ErrorKind::Conflict.error(format!(
            "snapshot \"{name}\" already exists. Choose another name, or delete it first."
        )));
    }
    if let Some(base) = &base {
        client.get::<Info>(&format!("snapshots/{base}")).await?;
    }
    let labels: BTreeMap<_, _> = args.publish.labels.iter().cloned().collect();
    let mut source = open_image(args).await?;
    let options = ImportOptions {
        base: base.map(|base| base.to_string()),
        rearranged: source.is_built,
        labels: (!labels.is_empty()).then(|| json!(labels).to_string()),
        replace,
    };

    let bar = progress("Importing", source.size_bytes().unwrap_or(0));
    let (sender, mut pieces) = tokio::sync::mpsc::channel(4);
    let reading = bar.clone();
    // An error travels to the daemon, which frees the name and answers with it.
    std::thread::spawn(move || {
        loop {
            let piece = source.next_piece().and_then(|piece| match piece {
                Some((offset, bytes)) => {
                    reading.set_position(offset);
                    Ok(Piece::Data { offset, bytes })
                }
                None => Ok(Piece::End { size: source.size_bytes()? }),
            });
            source.take_warnings().iter().for_each(|text| reading.suspend(|| warn(text)));
            let piece = piece.map_err(image_error);
            let is_last = !matches!(piece, Ok(Piece::Data { .. }));
            if sender.blocking_send(image::encode(piece)).is_err() || is_last {
                return;
            }
        }
    });
    let body = stream::poll_fn(move |task| pieces.poll_recv(task))
        .flat_map(stream::iter)
        .map(Ok::<_, Infallible>);
    let imported = client
        .call(
            client
                .request(Method::PUT, &format!("snapshots/{name}/image"))
                .query(&options)
                .body(Body::wrap_stream(body)),
        )
        .await;
    bar.finish_and_clear();
    context.output.print(&imported?, |info: &Info| {
        let (size, used, stored) =
            (format_size(info.size), format_size(info.used_bytes), format_size(info.stored_bytes));
        let shared =
            if options.base.is_some() { ", with what it shares with its base" } else { "" };
        format!(
            "Imported snapshot \"{name}\" of {size}: {used} of data, stored in {stored}{shared}."
        )
    })
}
