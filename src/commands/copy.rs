//! `store copy`, and testing the destination of its timer.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mica_api::client::Client;
use mica_api::types::{Activity, CopiedName, CopyReport, CopyState, CopyStore};
use mica_api::{Error, ErrorKind, Result};
use mica_bucket::{Location, Options, read_key_file};
use mica_node::config::Config;
use mica_node::service::copy_timer::CopyTimer;
use mica_node::units::format_size;

use crate::args::{CopyArgs, CopyTimerArgs};
use crate::context::Context;
use crate::output::{note, spinner};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(3600);

pub async fn run(context: &Context, args: CopyArgs) -> Result<()> {
    let CopyArgs { url, names, history, delete, to_key_file, to_config, to_plain } = args;
    let to = url.parse::<Location>()?.to_string();
    let (config, key_file) = (absolute(to_config)?, absolute(to_key_file)?);
    let options = access(&context.config.access, config.as_deref(), key_file.as_deref())?;
    let request = CopyStore { to, options, to_plain, names, history, delete };
    let client = context.daemon().await?;
    let report: CopyReport = tokio::select! {
        report = client.post("store/copy", &request) => report?,
        never = show_progress(&client) => match never {},
    };
    context.output.print(&report, describe)?;
    for CopiedName { kind, name, cause, .. } in &report.names {
        cause.iter().for_each(|cause| note(&format!("{kind} \"{name}\": {cause}")));
    }
    let count = |state| report.names.iter().filter(|it| it.state == state).count();
    let (failed, refused) = (count(CopyState::Failed), count(CopyState::Refused));
    let kind = if failed > 0 { ErrorKind::Failed } else { ErrorKind::Conflict };
    match report.ok {
        true => Ok(()),
        false => Err(kind.error(format!(
            "{} of the names could not be brought up to date, for the reasons above. All others are.",
            failed + refused
        ))),
    }
}

/// An empty variable counts as unset.
fn absolute(path: Option<OsString>) -> Result<Option<PathBuf>> {
    let path = path.filter(|text| !text.is_empty()).map(PathBuf::from);
    path.map(|path| std::path::absolute(&path).map_err(Error::file("find", &path))).transpose()
}

/// Returns how the destination is reached. The environment belongs to the source, so it does not
/// apply to a config of the destination's own.
fn access(source: &Options, config: Option<&Path>, key_file: Option<&Path>) -> Result<Options> {
    let (mut options, configured_key) = match config.map(Config::load).transpose()? {
        Some(config) => (config.access.under_variables([]), config.key_file),
        None => (source.clone(), None),
    };
    options.key = key_file.or(configured_key.as_deref()).map(read_key_file).transpose()?;
    Ok(options)
}

async fn show_progress(client: &Client) -> std::convert::Infallible {
    let (spinner, mut first) = (spinner("Copying"), None);
    loop {
        if !spinner.is_hidden()
            && let Ok(Activity { copies, .. }) = client.get("activity").await
        {
            let bytes = copies.bytes.saturating_sub(*first.get_or_insert(copies.bytes));
            spinner.set_message(format!("Copying: {} so far", format_size(bytes)));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn describe(report: &CopyReport) -> String {
    let line = |CopiedName { kind, name, state, point, bytes, .. }: &CopiedName| match state {
        CopyState::Copied => Some(format!(
            "Copied {kind} \"{name}\" at point {}, with {} of changes.",
            point.as_deref().unwrap_or("-"),
            format_size(*bytes)
        )),
        CopyState::Deleted => Some(format!("Deleted the copy of {kind} \"{name}\".")),
        CopyState::Refused | CopyState::Failed => None,
    };
    let created = report.created.then(|| format!("Created the store {}.", report.store));
    let verdict = if report.ok { "is" } else { "is not" };
    let unchanged = match report.unchanged {
        0 => String::new(),
        1 => " 1 name had not changed.".into(),
        count => format!(" {count} names had not changed."),
    };
    let end = format!("The copy in {} {verdict} up to date.{unchanged}", report.store);
    let lines = created.into_iter().chain(report.names.iter().filter_map(line)).chain([end]);
    lines.collect::<Vec<_>>().join("\n")
}

/// What `service setup` does with the timer.
pub enum TimerChange {
    Keep,
    Remove,
    Set(CopyTimer),
}

/// Tests the timer's destination as a service with this `config` will see it.
pub async fn tested_timer(config: &Config, args: CopyTimerArgs) -> Result<TimerChange> {
    let url = match args.copy_to.as_deref().map(str::trim) {
        None => return Ok(TimerChange::Keep),
        Some(word) if word.eq_ignore_ascii_case("none") => return Ok(TimerChange::Remove),
        Some(url) => url.parse::<Location>()?.to_string(),
    };
    let timer = CopyTimer {
        url: url.clone(),
        interval: args.copy_every.unwrap_or(DEFAULT_INTERVAL),
        config: absolute(args.copy_config)?,
        key_file: absolute(args.copy_key_file)?,
        plain: args.copy_plain,
        history: args.copy_history,
        delete: args.copy_delete,
    };
    if timer.config.is_none() && config.store.as_ref() == Some(&url) {
        return Err(ErrorKind::Usage
            .error(format!("{url} is the node's own store. Give --copy-to another.")));
    }
    let options = access(&config.access, timer.config.as_deref(), timer.key_file.as_deref())?;
    timer.check_files()?;
    let request = CopyStore { to: url, options, to_plain: timer.plain, ..CopyStore::default() };
    mica_node::check_destination(request, config.access.key).await?;
    Ok(TimerChange::Set(timer))
}
