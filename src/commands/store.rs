//! `store`.

use mica_api::Result;
use mica_api::types::{Bill, Prices, StoreUsage, UsageBy, UsageShare, UsageShares};
use mica_node::units::format_size;
use reqwest::Method;

use crate::args::StoreCommand;
use crate::context::Context;
use crate::output::{busy, note, titled};

pub async fn run(context: &Context, command: StoreCommand) -> Result<()> {
    match command {
        StoreCommand::Init => init(context).await,
        StoreCommand::Copy(args) => super::copy::run(context, args).await,
        StoreCommand::Usage { by: Some(by), .. } => shares(context, UsageBy { by }).await,
        StoreCommand::Usage {
            by: None,
            storage_per_gb_month,
            per_1000_puts,
            per_1000_gets,
            download_per_gb,
        } => {
            let prices =
                Prices { storage_per_gb_month, per_1000_puts, per_1000_gets, download_per_gb };
            usage(context, prices).await
        }
    }
}

async fn init(context: &Context) -> Result<()> {
    let config = &context.config;
    let info = mica_node::init_store(&context.root, config.store.as_deref(), config.access.clone())
        .await?;
    let is_roots = || -> Result<bool> {
        let known = context.root.node_file()?.and_then(|file| file.store);
        Ok(known.is_some_and(|known| known.id == info.id))
    };
    if !is_roots()?
        && !context.root.has_disks()
        && let Some((client, _)) = context.running().await?
    {
        context.use_store(&client, &info.store).await?;
    }
    if !is_roots()? {
        note("This state directory stays with its present store while it has disks attached.");
    }
    context.output.print(&info, |info| match info.created {
        true => format!("Created the store {}.", info.store),
        false => format!("The store {} exists already.", info.store),
    })
}

async fn usage(context: &Context, prices: Prices) -> Result<()> {
    let (client, prices) = (context.daemon().await?, prices.or(context.config.prices.clone()));
    let request = client.request(Method::GET, "store/usage").query(&prices);
    context.output.print(&busy("Counting", client.call(request)).await?, describe_usage)
}

fn describe_usage(usage: &StoreUsage) -> String {
    let row =
        |name: &str, objects: u64, bytes| [name.into(), objects.to_string(), format_size(bytes)];
    let folders = usage
        .folders
        .iter()
        .filter(|(_, amount)| amount.objects > 0)
        .map(|(name, amount)| row(name, amount.objects, amount.bytes));
    let rows = folders.chain([row("in all", usage.objects, usage.bytes)]).collect();
    let table = titled(["FOLDER", "OBJECTS", "SIZE"], rows, "");
    let Bill { total, storage, requests, downloads, .. } = usage.monthly_bill;
    format!(
        "{table}\n\nA month costs about {total:.2}: {storage:.2} for storage, and if this node goes on as it has since \
         its daemon started, {requests:.2} for its requests and {downloads:.2} for its downloads."
    )
}

async fn shares(context: &Context, query: UsageBy) -> Result<()> {
    let client = context.daemon().await?;
    let request = client.request(Method::GET, "store/usage/shares").query(&query);
    context.output.print(&busy("Counting", client.call(request)).await?, describe_shares)
}

fn describe_shares(usage: &UsageShares) -> String {
    let row = |share: &UsageShare| {
        [
            share.name.clone().unwrap_or("(none)".into()),
            format!("{}{}", if share.deleted { "deleted " } else { "" }, share.kind),
            format_size(share.exclusive_bytes),
            format_size(share.shared_bytes),
        ]
    };
    let rows = usage.shares.iter().map(row).collect();
    let table =
        titled(["NAME", "KIND", "EXCLUSIVE", "SHARED"], rows, "There are no disks or snapshots.");
    let [used, other] = [usage.used_bytes, usage.other_bytes].map(format_size);
    format!(
        "{table}\n\nThey need {used} in all, with their histories. Another {other} belongs to none of them."
    )
}
