//! The store's bytes by disk or by label.

use mica_api::ErrorKind;
use mica_api::types::{UsageShare, UsageShares};
use mica_store::Store;
use mica_store::gc::{Share, User};

use crate::failure::{Failure, Result};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    kind: String,
    name: Option<String>,
    deleted: bool,
}

/// `by` is `disk` or `label:KEY`.
pub async fn measure(store: &Store, by: &str) -> Result<UsageShares> {
    let label = match by.trim().split_once(':') {
        None if by.trim().eq_ignore_ascii_case("disk") => None,
        Some((kind, key)) if kind.eq_ignore_ascii_case("label") && !key.is_empty() => Some(key),
        _ => {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                format!("{} takes disk, or label:KEY with the key of a label.", to.option("by"))
            }));
        }
    };
    let group_of = |User { subject, contents, is_deleted }: &User| match label {
        Some(key) => {
            Group { kind: "label".into(), name: contents.labels.get(key).cloned(), deleted: false }
        }
        None => Group {
            kind: subject.space.to_string(),
            name: Some(subject.name.to_string()),
            deleted: *is_deleted,
        },
    };
    let found = Box::pin(store.shares(&group_of)).await?;
    let describe = |(Group { kind, name, deleted }, Share { exclusive_bytes, shared_bytes })| {
        UsageShare { kind, name, deleted, exclusive_bytes, shared_bytes }
    };
    let mut shares: Vec<_> = found.groups.into_iter().map(describe).collect();
    shares.sort_by_key(|share| std::cmp::Reverse(share.exclusive_bytes));
    Ok(UsageShares { shares, used_bytes: found.used_bytes, other_bytes: found.other_bytes })
}
