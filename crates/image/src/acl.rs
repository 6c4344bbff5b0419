//! POSIX ACLs in the text form that GNU tar and bsdtar store, as the attributes that Linux uses.

use std::collections::BTreeMap;

use crate::tree::Refusal;

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";
const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
const MALFORMED: Refusal = "its ACL does not parse";

/// Linux wants the entries in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tag {
    Owner = 0x01,
    User = 0x02,
    OwningGroup = 0x04,
    Group = 0x08,
    Mask = 0x10,
    Other = 0x20,
}

/// The permissions for each tag and id.
pub struct Acl(BTreeMap<(Tag, u32), u16>);

impl Acl {
    /// An entry is `TAG:NAME:PERMISSIONS`, to which bsdtar adds `:ID`. `look_up` gives the id of a
    /// user or a group that has only a name. What the text leaves out comes from `mode`.
    pub fn parse(
        text: &str,
        mode: u16,
        look_up: impl Fn(Tag, &str) -> Option<u32>,
    ) -> Result<Self, Refusal> {
        let base = [(Tag::Owner, 6), (Tag::OwningGroup, 3), (Tag::Other, 0)];
        let mut entries = BTreeMap::from(base.map(|(tag, bit)| ((tag, NO_ID), mode >> bit & 7)));
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
        for entry in lines.flat_map(|line| line.split(',')).filter(|it| !it.trim().is_empty()) {
            let fields: Vec<_> = entry.trim().trim_start_matches("default:").split(':').collect();
            let [tag, name, permissions, ref id @ ..] = fields[..] else { return Err(MALFORMED) };
            let tag = match (tag, name) {
                ("user", "") => Tag::Owner,
                ("user", _) => Tag::User,
                ("group", "") => Tag::OwningGroup,
                ("group", _) => Tag::Group,
                ("mask", "") => Tag::Mask,
                ("other", "") => Tag::Other,
                _ => return Err(MALFORMED),
            };
            let id = match (name, id.first().unwrap_or(&name).parse()) {
                ("", _) => NO_ID,
                (_, Ok(id)) => id,
                _ => look_up(tag, name).ok_or(
                    "its ACL names a user or a group that the image's /etc lacks, and tar stores the number only with --xattrs",
                )?,
            };
            let bits = permissions.chars().try_fold(0, |bits, letter| match letter {
                'r' => Ok(bits | 4),
                'w' => Ok(bits | 2),
                'x' => Ok(bits | 1),
                '-' => Ok(bits),
                _ => Err(MALFORMED),
            })?;
            entries.insert((tag, id), bits);
        }
        if entries.len() > base.len() {
            let limited =
                entries.iter().filter(|((tag, _), _)| (Tag::User..Tag::Mask).contains(tag));
            let union = limited.fold(0, |union, (_, bits)| union | bits);
            entries.entry((Tag::Mask, NO_ID)).or_insert(union);
        }
        Ok(Self(entries))
    }

    /// Whether it says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.0.contains_key(&(Tag::Mask, NO_ID))
    }

    /// The permission bits of a file that has this ACL. The group's bits show the mask.
    pub fn mode(&self) -> u16 {
        let group = if self.is_extended() { Tag::Mask } else { Tag::OwningGroup };
        [Tag::Owner, group, Tag::Other]
            .iter()
            .fold(0, |mode, &tag| mode << 3 | self.0[&(tag, NO_ID)])
    }

    /// The value of the attribute, as `getxattr` gives it.
    pub fn encode(&self) -> Vec<u8> {
        let mut value = VERSION.to_le_bytes().to_vec();
        for (&(tag, id), bits) in &self.0 {
            value.extend([tag as u16, *bits].map(u16::to_le_bytes).as_flattened());
            value.extend(id.to_le_bytes());
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_dialects_give_the_same_acl() {
        let parse = |text| Acl::parse(text, 0o640, |_, name| (name == "adm").then_some(4));
        let gnu = parse(
            "user::rw-\nuser:77:rwx\t#effective:rw-\ngroup::r--\ngroup:adm:r--\nmask::rw-\nother::---\n",
        );
        let bsd = parse("group:staff:r--:4,user:77:rwx,mask::rw-").unwrap();
        assert_eq!((gnu.unwrap().encode(), bsd.mode()), (bsd.encode(), 0o660));
        assert_eq!(parse("user:77:--x").unwrap().mode(), 0o650);
        assert!(!parse("user::rwx,group::---,other::---").unwrap().is_extended());
        assert!(["user:nobody:r--", "user:1:rwz", "user"].iter().all(|text| parse(text).is_err()));
    }
}
