//! Turning an orchestrator's names and ids into the names of disks and snapshots.

use mica_api::Name;
use tonic::Status;

use crate::Result;

/// With a hyphen and a digest, this many characters make a name of the greatest length.
const KEPT_CHARS: usize = 31;

/// Fails if a required field is empty.
pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str> {
    match value {
        "" => Err(Status::invalid_argument(format!("{field} is missing."))),
        _ => Ok(value),
    }
}

/// Parses the id of something that has to exist. An id that is no name cannot be one of mica's.
pub fn existing(field: &str, id: &str) -> Result<Name> {
    required(field, id)?.parse().map_err(|_| {
        Status::not_found(format!("{field} {id:?} is not the name of anything in mica."))
    })
}

/// Returns 32 hex digits that stand for the parts, in this order.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..32].into()
}

/// Returns the name in mica for a name that an orchestrator has chosen. A valid one stays as it is.
///
/// This must never change: a call that is repeated after an upgrade has to find what it has made.
pub fn mapped(name: &str) -> Name {
    name.parse().unwrap_or_else(|_| {
        let readable = name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).chars();
        let readable = readable.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let readable: String = readable.take(KEPT_CHARS).collect();
        let joined = format!("{readable}-{}", digest([name]));
        joined.trim_start_matches('-').parse().expect("it has only what a name may have")
    })
}

/// Returns what the names of a group snapshot's members start with.
pub fn group_prefix(group: &Name) -> String {
    format!("{:.KEPT_CHARS$}.{:.16}", group.as_str(), digest([group.as_str()]))
}

pub fn group_member(group: &Name, volume: &Name) -> String {
    format!("{}{:.16}", group_prefix(group), digest([volume.as_str()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_name_stays_and_any_other_gets_one_of_its_own() {
        assert_eq!(mapped("pvc-1.a_B").as_str(), "pvc-1.a_B");
        let long = "a".repeat(127);
        let odd = ["db[0]", "db[1]", "db(0)", "../db", "日本", "-", &(long.clone() + "b"), &long];
        let all: std::collections::BTreeSet<_> = odd.map(mapped).into();
        assert_eq!(all.len(), odd.len());
        assert_eq!(mapped("db[0]").as_str(), "db-0--bc0faf25c1b7f924dadaa42549d9e65f");
    }
}
