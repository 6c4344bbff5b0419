//! Tables for people, JSON for programs, questions and progress bars.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{IsTerminal, Write};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use mica_api::{Error, ErrorKind, Result};
use serde::Serialize;

/// Starts the line of an error, on standard error and so also in the daemon's log.
pub const ERROR_PREFIX: &str = "error: ";

pub struct Output {
    pub json: bool,
    pub yes: bool,
}

impl Output {
    /// Prints `value` as JSON, or what `text` makes of it.
    pub fn print<T: Serialize>(&self, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json {
            serde_json::to_string_pretty(value).unwrap_or_default()
        } else {
            text(value)
        };
        print(format!("{text}\n").as_bytes())
    }

    /// Asks before doing `action`.
    pub fn confirm(&self, action: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            return Err(ErrorKind::Usage.error(format!("this would {action}. Add -y to go ahead.")));
        }
        let _ = write!(std::io::stderr(), "This will {action}. Go ahead? [y/N] ");
        let mut answer = String::new();
        match std::io::stdin().read_line(&mut answer) {
            Ok(_) if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") => Ok(()),
            _ => Err(ErrorKind::Failed.error("nothing was done.")),
        }
    }
}

/// It is not an error if the reader has gone, as `head` does.
pub fn print(bytes: &[u8]) -> Result<()> {
    match std::io::stdout().write_all(bytes) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(ErrorKind::Failed.error(format!("cannot print: {error}.")))
        }
        _ => Ok(()),
    }
}

pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Says which of its source's settings a fork lacks.
pub fn note_not_inherited(settings: &BTreeMap<String, String>, was_asked_to: bool) {
    let pairs: Vec<_> = settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let remedy =
        if was_asked_to { "" } else { " With --inherit, a fork keeps its source's settings." };
    if !pairs.is_empty() {
        note(&format!("The fork has not inherited {}.{remedy}", pairs.join(" ")));
    }
}

/// Writes the line in one call, since several daemons may share one log.
pub fn error(error: &Error) {
    let _ = std::io::stderr().write_all(format!("{ERROR_PREFIX}{error}\n").as_bytes());
}

pub fn warn(text: impl Display) {
    note(&format!("warning: {text}"));
}

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    ragged_table(rows.into_iter().map(Vec::from))
}

/// Makes a table whose number of columns is known only at run time.
pub fn ragged_table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Makes a table under a row of titles, or `empty` if there are no rows.
pub fn titled<const N: usize>(titles: [&str; N], rows: Vec<[String; N]>, empty: &str) -> String {
    if rows.is_empty() {
        empty.into()
    } else {
        table([titles.map(String::from)].into_iter().chain(rows))
    }
}

pub fn count_disks(count: usize) -> String {
    format!("{count} disk{}", if count == 1 { "" } else { "s" })
}

/// Shortens an RFC 3339 time in UTC to whole seconds.
pub fn short_time(time: &str) -> String {
    format!("{} UTC", time.get(..19).unwrap_or(time).replace('T', " "))
}

/// Draws on standard error, and only on a terminal.
pub fn progress(action: &'static str, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec}",
    );
    let bar = ProgressBar::new(total_bytes)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_message(action).with_finish(indicatif::ProgressFinish::AndClear)
}

/// Draws as [`progress`] does, until it is dropped.
pub fn spinner(action: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner()
        .with_message(action)
        .with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    spinner
}

/// Shows a spinner while `work` runs.
pub async fn busy<T>(action: &'static str, work: impl Future<Output = T>) -> T {
    let _spinner = spinner(action);
    work.await
}
