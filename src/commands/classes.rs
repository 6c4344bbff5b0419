//! `cache classes`.

use std::io::Read;
use std::path::{Path, PathBuf};

use mica_api::client::Client;
use mica_api::types::{ListedClass, MAX_RULES_BYTES, Rules};
use mica_api::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::output::{titled, warn};

/// Reads one byte more than is allowed, so that the daemon refuses a longer file.
fn read_rules(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_RULES_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(Error::file("read", path))?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] if bytes.len() <= MAX_RULES_BYTES => {
            utf16(rest, u16::from_le_bytes)
        }
        [0xfe, 0xff, rest @ ..] if bytes.len() <= MAX_RULES_BYTES => {
            utf16(rest, u16::from_be_bytes)
        }
        _ => String::from_utf8_lossy(&bytes).into(),
    };
    // The daemon would take an empty text for `--clear`.
    Some(text).filter(|text| !text.is_empty()).ok_or_else(|| {
        let path = path.display();
        ErrorKind::Usage.error(format!("{path} is empty. To remove all classes, use --clear."))
    })
}

pub async fn run(
    context: &Context,
    client: &Client,
    load: Option<PathBuf>,
    clear: bool,
) -> Result<()> {
    let classes: Vec<ListedClass> =
        match load.as_deref().map(read_rules).transpose()?.or(clear.then(String::new)) {
            Some(text) => client.put("cache/classes", &Rules { text }).await?,
            None => client.get("cache/classes").await?,
        };
    classes.iter().flat_map(|it| &it.warnings).for_each(warn);
    let row = |ListedClass { class: it, .. }: &ListedClass| {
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
