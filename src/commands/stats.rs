//! `disk stats` and `cache classes`.

use std::io::Read;
use std::path::{Path, PathBuf};

use mica_node::api::stats::{COUNTERS, Class, Figures, MAX_RULES_BYTES, Rules, Stats};
use mica_node::units::format_size;
use mica_node::{Error, Name, Result};

use crate::client::Client;
use crate::context::Context;
use crate::output::{ragged_table, titled};

pub async fn stats(
    context: &Context,
    client: &Client,
    name: Option<Name>,
    reset: bool,
    csv: bool,
) -> Result<()> {
    let path = name.map_or("stats".into(), |name| format!("disks/{name}/stats"));
    let stats: Stats = if reset {
        client.post(&format!("{path}/reset"), &()).await?
    } else {
        client.get(&path).await?
    };
    context.output.print(&stats, if csv { as_csv } else { as_table })
}

/// The total and then each class, with its name and its named figures.
fn series(stats: &Stats) -> Vec<(String, Vec<(&'static str, u64)>)> {
    let values = |it: &Figures| {
        let room = [
            ("occupancy_bytes", it.occupancy_bytes),
            ("clean_bytes", it.clean_bytes),
            ("dirty_bytes", it.dirty_bytes),
        ];
        room.into_iter()
            .chain(COUNTERS.map(|name| (name, it.counts.get(name).copied().unwrap_or(0))))
            .collect()
    };
    let classes = stats.classes.iter().map(|class| (class.id.to_string(), values(&class.figures)));
    [("all".into(), values(&stats.total))].into_iter().chain(classes).collect()
}

fn as_csv(stats: &Stats) -> String {
    let (series, disk) = (series(stats), stats.name.clone().unwrap_or_default());
    let titles: String = series[0].1.iter().map(|(name, _)| format!(",{name}")).collect();
    let row = |(class, values): &(String, Vec<(&str, u64)>)| {
        let values: String = values.iter().map(|(_, value)| format!(",{value}")).collect();
        format!("\n{disk},{class},{}{values}", stats.free_bytes)
    };
    format!("disk,class,free_bytes{titles}{}", series.iter().map(row).collect::<String>())
}

fn as_table(stats: &Stats) -> String {
    let mut series = series(stats);
    series.truncate(if stats.classes.len() > 1 { usize::MAX } else { 1 });
    let mut rows = vec![
        ["CLASS".to_string()]
            .into_iter()
            .chain(series.iter().map(|(class, _)| class.clone()))
            .collect::<Vec<_>>(),
    ];
    for (index, (name, _)) in series[0].1.iter().enumerate() {
        let (title, format): (_, fn(u64) -> String) = match name.strip_suffix("_bytes") {
            Some(title) => (title, format_size),
            None => (*name, |count| count.to_string()),
        };
        rows.push(
            [title.replace('_', " ")]
                .into_iter()
                .chain(series.iter().map(|(_, values)| format(values[index].1)))
                .collect(),
        );
    }
    let subject = stats
        .name
        .as_ref()
        .zip(stats.mode.as_ref())
        .map_or(String::new(), |(name, mode)| format!("Disk \"{name}\" is in {mode}. "));
    format!(
        "{subject}The cache has {} free.\n\n{}",
        format_size(stats.free_bytes),
        ragged_table(rows)
    )
}

/// One byte more than is allowed, so that the daemon refuses a longer file.
fn read_rules(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_RULES_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(Error::file("read", path))?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] if bytes.len() <= MAX_RULES_BYTES => {
            utf16(rest, u16::from_le_bytes)
        }
        [0xfe, 0xff, rest @ ..] if bytes.len() <= MAX_RULES_BYTES => {
            utf16(rest, u16::from_be_bytes)
        }
        _ => String::from_utf8_lossy(&bytes).into(),
    })
}

pub async fn classes(
    context: &Context,
    client: &Client,
    load: Option<PathBuf>,
    clear: bool,
) -> Result<()> {
    let classes: Vec<Class> =
        match load.as_deref().map(read_rules).transpose()?.or(clear.then(String::new)) {
            Some(text) => client.put("cache/classes", &Rules { text }).await?,
            None => client.get("cache/classes").await?,
        };
    let row = |it: &Class| {
        [
            it.id.to_string(),
            it.priority.map_or("pinned".into(), |it| it.to_string()),
            format!("{}%", it.max_share_percent),
            it.rule.clone(),
        ]
    };
    context.output.print(&classes, |classes| {
        titled(["ID", "PRIORITY", "SHARE", "RULE"], classes.iter().map(row).collect(), "")
    })
}
