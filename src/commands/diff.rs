//! `snapshot diff`. It prints each page as it arrives, since there may be millions of ranges.

use std::fmt::Write;
use std::num::NonZeroU32;

use mica_api::Result;
use mica_api::types::{DiffPage, DiffQuery, DiffRange};
use mica_node::units::format_size;
use reqwest::Method;

use crate::context::Context;
use crate::output::{busy, print};

const PAGE_RANGES: u32 = 50_000;

pub async fn run(context: &Context, base: String, target: String) -> Result<()> {
    let client = context.daemon().await?;
    let limit = NonZeroU32::new(PAGE_RANGES);
    let mut query = DiffQuery { base: Some(base), target, limit, ..DiffQuery::default() };
    let mut listing = Listing { is_json: context.output.json, ranges: 0, bytes: 0 };
    loop {
        let request = client.request(Method::GET, "diff").query(&query);
        let page: DiffPage = busy("Comparing", client.call(request)).await?;
        print(listing.rows(&page.ranges).as_bytes())?;
        let Some(offset) = page.next_offset else { return print(listing.end().as_bytes()) };
        (query.offset, query.version) = (offset, Some(page.version));
    }
}

/// A table or a JSON array that is printed in parts.
struct Listing {
    is_json: bool,
    ranges: u64,
    bytes: u64,
}

impl Listing {
    fn rows(&mut self, ranges: &[DiffRange]) -> String {
        let mut text = String::new();
        for range in ranges {
            if self.is_json {
                text += if self.ranges == 0 { "[\n  " } else { ",\n  " };
                text += &serde_json::to_string(range).unwrap_or_default();
            } else {
                if self.ranges == 0 {
                    text += "OFFSET          LENGTH          CONTENTS\n";
                }
                let contents = if range.zero { "zeros" } else { "data" };
                let _ = writeln!(text, "{:<16}{:<16}{contents}", range.offset, range.length);
            }
            self.ranges += 1;
            self.bytes += range.length;
        }
        text
    }

    fn end(&self) -> String {
        match (self.is_json, self.ranges) {
            (true, 0) => "[]\n".into(),
            (true, _) => "\n]\n".into(),
            (false, 0) => "Nothing has changed.\n".into(),
            (false, count) => {
                let plural = if count == 1 { "" } else { "s" };
                format!("\nChanged: {} in {count} range{plural}.\n", format_size(self.bytes))
            }
        }
    }
}
