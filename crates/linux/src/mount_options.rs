//! The options of a mount, and who may give which.

use rustix::mount::MountAttrFlags as Attributes;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

const MAX_OPTIONS: usize = 64;
/// The kernel takes no longer key or value.
const MAX_OPTION_BYTES: usize = 255;
/// These are common in `/etc/fstab`, and mean nothing to the kernel.
const IGNORED: [&str; 4] = ["defaults", "auto", "nofail", "_netdev"];
/// These would put a part of the filesystem where no snapshot or failover reaches it.
const OTHER_DEVICES: [&str; 6] =
    ["source", "device", "journal_dev", "journal_path", "logdev", "rtdev"];
/// These leave out the journal, which holds flushed writes after a crash.
const WITHOUT_JOURNAL: [&str; 3] = ["noload", "norecovery", "nologreplay"];
/// The keys that grant nothing, and affect only their own filesystem. A new kernel may bring any
/// option, so all that are not listed need root.
const UNPRIVILEGED: &str = "ro rw exec noexec nosuid nodev nosymfollow symfollow atime noatime \
    relatime norelatime strictatime nostrictatime diratime nodiratime lazytime nolazytime sync \
    async dirsync barrier discard nodiscard commit data errors acl noacl user_xattr quota noquota \
    usrquota grpquota prjquota uquota gquota pquota noload norecovery nologreplay delalloc \
    nodelalloc dioread_lock dioread_nolock journal_checksum noinit_itable stripe allocsize inode32 \
    inode64 largeio nolargeio logbufs logbsize nouuid wsync compress compress-force autodefrag \
    noautodefrag datacow nodatacow datasum nodatasum flushoncommit noflushoncommit space_cache ssd \
    nossd subvol subvolid";

/// Each option is `key` or `key=value`. Of two that contradict each other, the later one counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountOptions(Vec<String>);

impl MountOptions {
    /// Each of the `lists` is what `mount -o` takes. This refuses what nobody may ask for.
    pub fn parse(lists: &[String]) -> Result<Self> {
        let mut options = Vec::new();
        for list in lists {
            let mut is_quoted = false;
            let is_separator = |c| {
                is_quoted ^= c == '"';
                c == ',' && !is_quoted
            };
            for option in list.split(is_separator).map(str::trim).filter(|it| !it.is_empty()) {
                if options.len() == MAX_OPTIONS || option.len() > MAX_OPTION_BYTES {
                    return Err(ErrorKind::Usage.error(format!(
                        "a mount takes up to {MAX_OPTIONS} options, of {MAX_OPTION_BYTES} bytes each."
                    )));
                }
                options.extend(normalize(option)?);
            }
        }
        let options = Self(options);
        options.0.iter().try_for_each(|it| options.check_safe(it)).map(|()| options)
    }

    fn check_safe(&self, option: &str) -> Result<()> {
        let cause = match split(option) {
            ("barrier", None | Some("1")) => return Ok(()),
            ("barrier" | "nobarrier", _) => {
                "keeps flushes from reaching the disk, so a crash would lose synced data. Leave it out"
            }
            (key, _) if OTHER_DEVICES.contains(&key) => {
                "names another device, which no snapshot or failover would include. Leave it out"
            }
            (key, _) if WITHOUT_JOURNAL.contains(&key) && !self.is_read_only() => {
                "ignores the synced data in the journal, so writing would corrupt the filesystem. Add ro"
            }
            _ => return Ok(()),
        };
        Err(refuse(option, cause))
    }

    /// Fails if an option is for root only.
    pub fn check_unprivileged(&self) -> Result<()> {
        self.0.iter().find(|it| !is_unprivileged(it)).map_or(Ok(()), |option| {
            Err(ErrorKind::Forbidden.error(format!(
                "only root may give the mount option {option:?}, and only when mounting a disk by hand. Leave it out."
            )))
        })
    }

    /// Removes the options that are for root only, and returns them.
    pub fn remove_privileged(&mut self) -> Vec<String> {
        self.0.extract_if(.., |it| !is_unprivileged(it)).collect()
    }

    /// Returns a sentence about each option that is allowed but risky.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|option| {
            let risk = match split(option) {
                ("data", Some("writeback")) => {
                    "after a crash, files that were not synced may hold old data of other files"
                }
                ("suid" | "dev", None) => {
                    "whoever can write to this disk on any node can become root on this one"
                }
                _ => return None,
            };
            Some(format!("With the mount option {option}, {risk}."))
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.clone()
    }

    pub fn is_read_only(&self) -> bool {
        self.attributes().contains(Attributes::MOUNT_ATTR_RDONLY)
    }

    /// Returns the flags that belong to the mount, and not to its filesystem.
    pub(crate) fn attributes(&self) -> Attributes {
        // Anyone who can attach the disk could plant a setuid program or a device node on it.
        let default = Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NODEV;
        let changes = self.0.iter().filter_map(|option| attribute(option));
        changes.fold(default, |all, (cleared, set)| (all - cleared) | set)
    }

    /// Returns the options that the filesystem has to parse.
    pub(crate) fn for_filesystem(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str).filter(|option| attribute(option).is_none())
    }
}

impl std::fmt::Display for MountOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

/// Returns the key, and the value without its quotes.
pub(crate) fn split(option: &str) -> (&str, Option<&str>) {
    option.split_once('=').map_or((option, None), |(key, it)| (key, Some(it.trim_matches('"'))))
}

/// Returns `None` for an option that has no effect.
fn normalize(option: &str) -> Result<Option<String>> {
    let (key, value) = option.split_once('=').map_or((option, None), |(key, it)| (key, Some(it)));
    let key = key.trim().to_ascii_lowercase();
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let is_malformed = key.is_empty()
        || !key.chars().all(is_word)
        || option.contains(char::is_control)
        || option.matches('"').count() % 2 == 1;
    match value {
        _ if is_malformed => Err(refuse(option, "is malformed. Write it like noatime,commit=30")),
        Some(value) => Ok(Some(format!("{key}={}", value.trim()))),
        None => Ok(Some(key).filter(|key| !IGNORED.contains(&key.as_str()))),
    }
}

fn refuse(option: &str, cause: &str) -> Error {
    ErrorKind::Usage.error(format!("the mount option {option:?} {cause}."))
}

fn is_unprivileged(option: &str) -> bool {
    let (key, value) = split(option);
    // An older kernel joins the options with commas, and then splits them again.
    let is_plain = value.is_none_or(|it| !it.contains([',', '"']));
    // With `errors=panic`, a damaged disk would halt the machine.
    let spares_node = key != "errors" || matches!(value, Some("remount-ro" | "continue"));
    is_plain && spares_node && UNPRIVILEGED.split(' ').any(|known| known == key)
}

/// Returns the flags that a generic option clears, and those that it then sets.
fn attribute(option: &str) -> Option<(Attributes, Attributes)> {
    let switches = [
        ("ro", "rw", Attributes::MOUNT_ATTR_RDONLY),
        ("nosuid", "suid", Attributes::MOUNT_ATTR_NOSUID),
        ("nodev", "dev", Attributes::MOUNT_ATTR_NODEV),
        ("noexec", "exec", Attributes::MOUNT_ATTR_NOEXEC),
        ("nosymfollow", "symfollow", Attributes::MOUNT_ATTR_NOSYMFOLLOW),
        ("nodiratime", "diratime", Attributes::MOUNT_ATTR_NODIRATIME),
    ];
    let atime = |mode| Some((Attributes::MOUNT_ATTR__ATIME, mode));
    match option {
        "noatime" => atime(Attributes::MOUNT_ATTR_NOATIME),
        "strictatime" | "norelatime" => atime(Attributes::MOUNT_ATTR_STRICTATIME),
        "relatime" | "atime" | "nostrictatime" => atime(Attributes::MOUNT_ATTR_RELATIME),
        _ => {
            let (on, _, flag) = switches.into_iter().find(|it| [it.0, it.1].contains(&option))?;
            Some((flag, if option == on { flag } else { Attributes::empty() }))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(list: &str) -> Result<MountOptions> {
        MountOptions::parse(&[list.into()])
    }

    #[test]
    fn list_is_split_outside_quotes_and_the_later_flag_counts() {
        let options = parse(r#" RO, defaults,,strictatime,noatime,rw,context="a:c1,c2""#).unwrap();
        let default = MountOptions::default().attributes();
        assert_eq!(options.attributes(), default | Attributes::MOUNT_ATTR_NOATIME);
        assert!(options.for_filesystem().map(split).eq([("context", Some("a:c1,c2"))]));
        for bad in ["=1", "a b", "a=\"b", "a=b\nc", &"a,".repeat(65), &"a".repeat(256)] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn nobody_may_weaken_a_flush_and_only_root_may_gain_rights() {
        for bad in ["nobarrier", "Barrier = 0x0", "barrier=\"0\"", "logdev=x", "ro,noload,rw"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
        for roots in ["suid", "dev", "errors=panic", "usrjquota=f", "commit=\"1,suid\"", "new"] {
            assert!(parse(roots).unwrap().check_unprivileged().is_err(), "{roots}");
        }
        parse("noload,ro,barrier=1,compress=zstd:3").unwrap().check_unprivileged().unwrap();
    }
}
