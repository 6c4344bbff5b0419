//! Listing in pages. A token holds the last name of the page before, so it never goes stale.

use std::num::NonZeroU32;

use mica_api::types::{Filter, Info};
use tonic::Status;

use crate::Result;
use crate::daemon::{Daemon, Space};

const TOKEN_PREFIX: &str = "after:";

/// Returns the `wanted` entries of one page, and the token of the next if there is one.
pub async fn page(
    daemon: &Daemon,
    space: Space,
    (max_entries, token): (i32, &str),
    wanted: impl Fn(&Info) -> bool,
) -> Result<(Vec<Info>, String)> {
    let max_entries = u32::try_from(max_entries)
        .map_err(|_| Status::invalid_argument("max_entries cannot be negative."))?;
    let after = match token.strip_prefix(TOKEN_PREFIX) {
        None if !token.is_empty() => {
            return Err(Status::aborted("the starting token is not valid. Start the list again."));
        }
        after => after.map(String::from),
    };
    // One more entry shows whether another page follows.
    let limit = NonZeroU32::new(max_entries).map(|it| it.saturating_add(1));
    let most = limit.map_or(usize::MAX, |_| max_entries as usize);
    let (mut filter, mut entries) = (Filter { after, limit, ..Filter::default() }, Vec::new());
    loop {
        let listed = daemon.list(space, &filter).await?;
        let is_last = listed.len() <= most;
        filter.after = listed.last().map(|it| it.name.clone());
        // What only this node has is of no use to a cluster.
        entries.extend(listed.into_iter().filter(|it| it.saved && wanted(it)));
        if entries.len() > most {
            entries.truncate(most);
            let token = format!("{TOKEN_PREFIX}{}", entries[most - 1].name);
            return Ok((entries, token));
        }
        if is_last {
            return Ok((entries, String::new()));
        }
    }
}
