//! `audit`.

use mica_api::types::{AuditCaller, AuditEntry, AuditOutcome, AuditQuery};
use mica_api::{Name, Result};
use reqwest::Method;

use crate::context::Context;
use crate::output::{short_time, titled};

pub async fn show(context: &Context, name: Option<Name>, limit: Option<u16>) -> Result<()> {
    let (client, name) = (context.daemon().await?, name.map(|name| name.to_string()));
    let request = client.request(Method::GET, "audit").query(&AuditQuery { name, limit });
    let entries: Vec<AuditEntry> = client.call(request).await?;
    context.output.print(&entries, |entries| {
        let titles = ["TIME", "CALLER", "ACTION", "TARGET", "OUTCOME", "REQUEST"];
        titled(titles, entries.iter().map(row).collect(), "The audit log has no such request.")
    })
}

fn row(entry: &AuditEntry) -> [String; 6] {
    let outcome = match entry.outcome {
        AuditOutcome::Begun => "begun",
        AuditOutcome::Done => "done",
        AuditOutcome::Failed => "failed",
        AuditOutcome::Interrupted => "interrupted",
    };
    let cells = [
        short_time(&entry.time),
        describe(&entry.caller),
        entry.action.clone(),
        entry.target.clone().unwrap_or_default(),
        outcome.into(),
        entry.request.as_ref().map(ToString::to_string).unwrap_or_default(),
    ];
    cells.map(|cell| cell.chars().map(printable).collect())
}

/// Callers have chosen much of the text, and must not be able to move the cursor with it.
fn printable(c: char) -> String {
    if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() }
}

fn describe(caller: &AuditCaller) -> String {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let Some(uid) = caller.uid else {
        return format!("{} ({}{})", caller.via, text(&caller.host), text(&caller.reason));
    };
    let program = caller.program.as_deref().and_then(|path| path.rsplit('/').next());
    let details = [
        program.map(String::from),
        caller.pid.map(|pid| format!("pid {pid}")),
        caller.parent.as_ref().map(|parent| format!("from {parent}")),
        caller.login_uid.filter(|&login| login != uid).map(|login| format!("login {login}")),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    format!("{} ({})", caller.user.clone().unwrap_or(uid.to_string()), details.join(", "))
}
