//! `disk stats`.

use mica_api::client::Client;
use mica_api::types::{COUNTERS, Figures, Stats};
use mica_api::{Name, Result};
use mica_node::units::format_size;

use crate::context::Context;
use crate::output::ragged_table;

pub async fn run(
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

/// Returns the figures of the total, and then those of each class, under their names.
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
