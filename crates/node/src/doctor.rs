//! Checks of a node's surroundings, each with its remedy. They need no daemon.

use crate::Result;
use crate::access::Options;
use crate::api::upkeep::Check;
use crate::root::Root;
use crate::stores::{Choice, system_host};
use crate::units::format_size;

const MIN_FREE_BYTES: u64 = 256 << 20;

pub async fn doctor(root: &Root, url: Option<&str>, options: Options) -> Result<Vec<Check>> {
    let choice = Choice::new(root, url, options)?;
    root.prepare()?;
    let opened = async {
        let (store, _) = choice.open(&system_host()?, root.has_disks()).await?;
        store.open().await?;
        Ok::<_, crate::Error>(store)
    };
    let mut checks = vec![Check::new("free space", free_space(root))];
    match opened.await {
        Err(error) => checks.push(Check::new("store", Err(error.message))),
        Ok(store) => {
            checks.push(Check::new("store", Ok(format!("{} opens.", store.url()))));
            let probed = store
                .probe()
                .await
                .map(|()| "completed PUTs and DELETEs show at once in LIST and GET.".into());
            checks.push(Check::new("consistency", probed.map_err(|error| error.to_string())));
        }
    }
    Ok(checks)
}

fn free_space(root: &Root) -> Result<String, String> {
    let stats = rustix::fs::statvfs(root.path())
        .map_err(|error| format!("the root cannot be examined: {error}."))?;
    let free_bytes = stats.f_bavail * stats.f_frsize;
    let found = format!("the root's filesystem has {} free.", format_size(free_bytes));
    if free_bytes >= MIN_FREE_BYTES {
        Ok(found)
    } else {
        Err(format!("{found} Make room there, or writes will wait."))
    }
}
