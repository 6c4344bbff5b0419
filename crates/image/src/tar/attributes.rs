//! Extended attributes and ACLs, from the pax records that GNU tar, bsdtar and Go write.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::percent_decode;

use super::reader::Entry;
use crate::Result;
use crate::acl::{self, Acl, Tag};
use crate::tree::{Id, Refusal, Tree, Xattrs};

const ACL_RECORDS: [(&str, &[u8]); 2] =
    [("SCHILY.acl.access", acl::ACCESS), ("SCHILY.acl.default", acl::DEFAULT)];
const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;

pub fn xattrs(entry: &Entry) -> Result<Xattrs, Refusal> {
    if entry.record("SCHILY.acl.ace").is_some() {
        return Err("it has an NFSv4 ACL, which ext4 cannot hold");
    }
    let below = |prefix: &'static [u8]| {
        let records = entry.records.iter();
        records.filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value)))
    };
    let mut xattrs = Xattrs::new();
    if let Some(label) = entry.record("RHT.security.selinux") {
        // libselinux stores a label with the zero byte that ends it.
        xattrs.insert("security.selinux".into(), [label, b"\0"].concat());
    }
    for (name, value) in below(b"SCHILY.xattr.") {
        // GNU tar and bsdtar escape `=` and `%` in a name.
        xattrs.insert(percent_decode(name).collect(), value.clone());
    }
    for (name, value) in below(b"LIBARCHIVE.xattr.") {
        let unpadded = value.split(|&byte| byte == b'=').next().unwrap_or_default();
        let value = BASE64_STANDARD_NO_PAD.decode(unpadded);
        let value = value.map_err(|_| "one of its attributes is not base64")?;
        xattrs.insert(percent_decode(name).collect(), value);
    }
    Ok(xattrs)
}

/// An ACL that the archive has only as text. It may name users of an `/etc/passwd` that comes later,
/// so it is applied at the archive's end.
pub struct TextAcl {
    pub path: Vec<u8>,
    id: Id,
    attribute: &'static [u8],
    text: String,
}

impl TextAcl {
    /// Returns the text ACLs of `entry`, which has become the inode `id`.
    pub fn all_of(entry: &Entry, id: Id, tree: &Tree) -> impl Iterator<Item = Self> {
        ACL_RECORDS.into_iter().filter_map(move |(key, attribute)| {
            let text = String::from_utf8_lossy(entry.record(key)?).into();
            let is_known = tree.inode(id).xattrs.contains_key(attribute);
            (!is_known).then(|| Self { path: entry.path(), id, attribute, text })
        })
    }

    pub fn apply(&self, accounts: &Accounts, tree: &mut Tree) -> Result<(), Refusal> {
        let inode = tree.inode_mut(self.id);
        let acl = Acl::parse(&self.text, inode.meta.mode, |tag, name| accounts.id(tag, name))?;
        if self.attribute == acl::ACCESS {
            inode.meta.mode = inode.meta.mode & !0o777 | acl.mode();
        }
        if self.attribute == acl::DEFAULT || acl.is_extended() {
            inode.xattrs.insert(self.attribute.into(), acl.encode());
        }
        Ok(())
    }
}

/// The ids of the image's own users and groups. This machine's would mean nothing in the image.
pub struct Accounts {
    users: HashMap<String, u32>,
    groups: HashMap<String, u32>,
}

impl Accounts {
    pub fn of(tree: &Tree) -> Result<Self> {
        let read = |name: &[u8]| -> Result<_> {
            let id = tree.find(Tree::TOP, b"etc").and_then(|etc| tree.find(etc, name));
            let content = id.and_then(|id| tree.content(id));
            let bytes = content.map(|it| it.head(MAX_ACCOUNTS_BYTES)).transpose()?;
            let account = |line: &str| {
                let mut fields = line.split(':');
                Some((fields.next()?.into(), fields.nth(1)?.trim().parse().ok()?))
            };
            let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
            // The first line with a name counts.
            Ok(["root::0"].into_iter().chain(text.lines().rev()).filter_map(account).collect())
        };
        Ok(Self { users: read(b"passwd")?, groups: read(b"group")? })
    }

    fn id(&self, tag: Tag, name: &str) -> Option<u32> {
        if tag == Tag::User { &self.users } else { &self.groups }.get(name).copied()
    }
}
