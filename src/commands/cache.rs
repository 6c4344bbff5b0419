//! `cache`, `disk warm` and `snapshot warm`.

use mica_api::client::Client;
use mica_api::types::{CacheInfo, Pin, Unpin, Warm, Warming};
use mica_api::{ErrorKind, Result};
use mica_node::units::format_size;
use reqwest::Method;

use crate::args::{CacheCommand, WarmArgs};
use crate::context::Context;
use crate::output::{progress, titled};

pub async fn run(context: &Context, command: CacheCommand) -> Result<()> {
    let client = context.daemon().await?;
    let info: CacheInfo = match command {
        CacheCommand::Status => client.get("cache").await?,
        CacheCommand::Classes { load, clear } => {
            return super::classes::run(context, &client, load, clear).await;
        }
        CacheCommand::Prune => client.post("cache/prune", &()).await?,
        CacheCommand::Unpin { name } => client.post("cache/unpin", &Unpin { name }).await?,
    };
    context.output.print(&info, |info| match info.freed_bytes {
        Some(freed) => format!("Freed {}.", format_size(freed)),
        None => describe(info),
    })
}

fn describe(info: &CacheInfo) -> String {
    let row = |pin: &Pin| {
        [
            pin.name.clone(),
            pin.kind.clone(),
            format_size(pin.bytes),
            format_size(pin.cached_bytes),
            if pin.stale == Some(true) { "changed since; run `warm --pin` again" } else { "" }
                .into(),
        ]
    };
    let pins = titled(
        ["PINNED", "KIND", "SIZE", "CACHED", ""],
        info.pins.iter().map(row).collect(),
        "Nothing is pinned.",
    );
    let (used, limit) = (format_size(info.used_bytes), format_size(info.limit_bytes));
    format!("The cache in {} holds {used} of {limit}.\n\n{pins}", info.path.display())
}

/// `space` is `disk` or `snapshot`.
pub async fn warm(context: &Context, client: &Client, space: &str, args: WarmArgs) -> Result<()> {
    let WarmArgs { name, profile, pin } = args;
    let request = client.request(Method::POST, &format!("{space}s/{name}/warm"));
    let mut reply = client.stream(request.json(&Warm { profile, pin })).await?;
    let (bar, mut unread) = (progress("Warming", 0), Vec::new());
    while let Ok(Some(bytes)) = reply.chunk().await {
        unread.extend(bytes);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            match serde_json::from_slice(unread.drain(..=end).as_slice()) {
                Ok(Warming::Progress(so_far)) => {
                    bar.set_length(so_far.total_bytes);
                    bar.set_position(so_far.cached_bytes);
                }
                Ok(Warming::Done(done)) => {
                    bar.finish_and_clear();
                    let (cached, total) =
                        (format_size(done.cached_bytes), format_size(done.total_bytes));
                    let pinned = if pin { ", pinned" } else { "" };
                    return context.output.print(&done, |_| {
                        format!("The cache has {cached} of {total} of {space} \"{name}\"{pinned}.")
                    });
                }
                Ok(Warming::Error(error)) => return Err(error),
                Err(_) => {}
            }
        }
    }
    Err(ErrorKind::Failed
        .error("the daemon went away. Run the command again, which goes on from there."))
}
