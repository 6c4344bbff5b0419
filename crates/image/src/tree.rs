//! A filesystem's files, in memory except for their contents. Names are bytes, as in Linux.

use std::collections::BTreeMap;

use mkext4::{Meta, SpecialKind};

use crate::content::Content;

const MAX_INODES: usize = 10_000_000;
const MAX_DEPTH: usize = 512;
const MAX_NAME_BYTES: usize = 255;
/// Linux has the same limit.
const MAX_LINKS_FOLLOWED: u32 = 40;
/// The timestamp of files that have none. It is fixed, so that equal trees give equal bytes.
pub const EPOCH: i64 = 1_577_836_800;

/// Why an entry cannot go into the tree.
pub type Refusal = &'static str;

/// The number of an inode.
pub type Id = usize;

/// Names and values of extended attributes, with ACLs as `getxattr` gives them.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Tree {
    inodes: Vec<Inode>,
    /// The layer that is being added.
    layer: u32,
}

pub struct Inode {
    pub meta: Meta,
    pub xattrs: Xattrs,
    pub kind: Kind,
}

pub enum Kind {
    Folder(BTreeMap<Vec<u8>, Entry>),
    File(Content),
    Link(Vec<u8>),
    Special(SpecialKind),
}

#[derive(Clone, Copy)]
pub struct Entry {
    id: Id,
    /// The last layer that contained this entry, or anything below it.
    layer: u32,
}

impl Inode {
    pub fn folder(mode: u16) -> Self {
        let kind = Kind::Folder(BTreeMap::new());
        Self { meta: Meta::new(mode, 0, 0, (EPOCH, 0)), xattrs: Xattrs::new(), kind }
    }
}

impl Default for Tree {
    fn default() -> Self {
        Self { inodes: vec![Inode::folder(0o755)], layer: 0 }
    }
}

impl Tree {
    pub const TOP: Id = 0;

    pub fn inode(&self, id: Id) -> &Inode {
        &self.inodes[id]
    }

    pub fn inode_mut(&mut self, id: Id) -> &mut Inode {
        &mut self.inodes[id]
    }

    /// Returns `None` for anything but a regular file.
    pub fn content(&self, id: Id) -> Option<&Content> {
        if let Kind::File(content) = &self.inodes[id].kind { Some(content) } else { None }
    }

    /// Returns a folder's entries, sorted by name. Any other inode has none.
    pub fn entries(&self, id: Id) -> impl DoubleEndedIterator<Item = (&[u8], Id)> {
        let entries = if let Kind::Folder(it) = &self.inodes[id].kind { Some(it) } else { None };
        entries.into_iter().flatten().map(|(name, entry)| (&name[..], entry.id))
    }

    pub fn find(&self, folder: Id, name: &[u8]) -> Option<Id> {
        let Kind::Folder(entries) = &self.inodes[folder].kind else { return None };
        entries.get(name).map(|entry| entry.id)
    }

    pub fn remove(&mut self, folder: Id, name: &[u8]) -> Option<Id> {
        let Kind::Folder(entries) = &mut self.inodes[folder].kind else { return None };
        entries.remove(name).map(|entry| entry.id)
    }

    pub fn is_folder(&self, id: Id) -> bool {
        matches!(self.inodes[id].kind, Kind::Folder(_))
    }

    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Replaces whatever has the name, except that a folder over a folder changes only its
    /// attributes.
    pub fn add(&mut self, folder: Id, name: &[u8], inode: Inode) -> Result<Id, Refusal> {
        let id = match (self.find(folder, name), &inode.kind) {
            (Some(old), Kind::Folder(_)) if self.is_folder(old) => {
                self.set_attributes(old, inode);
                old
            }
            _ if self.inodes.len() >= MAX_INODES => return Err("there are over 10 million files"),
            _ => {
                self.inodes.push(inode);
                self.inodes.len() - 1
            }
        };
        self.link(folder, name, id).map(|()| id)
    }

    pub fn set_attributes(&mut self, id: Id, Inode { meta, xattrs, .. }: Inode) {
        (self.inodes[id].meta, self.inodes[id].xattrs) = (meta, xattrs);
    }

    pub fn link(&mut self, folder: Id, name: &[u8], id: Id) -> Result<(), Refusal> {
        if name.len() > MAX_NAME_BYTES || name.contains(&0) {
            return Err("a name is longer than 255 bytes, or holds a zero byte");
        }
        let layer = self.layer;
        let Kind::Folder(entries) = &mut self.inodes[folder].kind else {
            return Err("it lies below something that is not a folder");
        };
        entries.insert(name.into(), Entry { id, layer });
        Ok(())
    }

    /// Returns the folder at `path`, which is created if it is missing. Links and `..` lead where
    /// they would if the tree were the root.
    pub fn make_folder(&mut self, path: &[u8]) -> Result<Id, Refusal> {
        self.walk(path, true)?.ok_or("it lies below something that is not a folder")
    }

    pub fn find_folder(&mut self, path: &[u8]) -> Result<Option<Id>, Refusal> {
        self.walk(path, false)
    }

    fn walk(&mut self, path: &[u8], creates: bool) -> Result<Option<Id>, Refusal> {
        let is_slash = |byte: &u8| *byte == b'/';
        let mut names: Vec<_> = path.rsplit(is_slash).map(Vec::from).collect();
        let (mut above, mut here, mut links) = (Vec::new(), Self::TOP, 0);
        while let Some(name) = names.pop() {
            let id = match (&name[..], self.find(here, &name)) {
                (b"" | b".", _) => continue,
                (b"..", _) => {
                    here = above.pop().unwrap_or(Self::TOP);
                    continue;
                }
                (_, Some(id)) => id,
                (_, None) if creates => self.add(here, &name, Inode::folder(0o755))?,
                (_, None) => return Ok(None),
            };
            match &self.inodes[id].kind {
                Kind::Folder(_) if above.len() >= MAX_DEPTH => {
                    return Err("it lies over 512 folders deep");
                }
                Kind::Folder(_) => {
                    if creates {
                        self.link(here, &name, id)?;
                    }
                    above.push(std::mem::replace(&mut here, id));
                }
                Kind::Link(_) if links >= MAX_LINKS_FOLLOWED => {
                    return Err("its links form a loop");
                }
                Kind::Link(target) => {
                    links += 1;
                    names.extend(target.rsplit(is_slash).map(Vec::from));
                    if target.starts_with(b"/") {
                        (above, here) = (Vec::new(), Self::TOP);
                    }
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    /// Removes what earlier layers put in `folder` under `name`, or under any name.
    pub fn white_out(&mut self, folder: Id, name: Option<&[u8]>) {
        let layer = self.layer;
        let Kind::Folder(entries) = &mut self.inodes[folder].kind else { return };
        let kept: Vec<_> = match name {
            Some(name) if entries.get(name).is_some_and(|entry| entry.layer == layer) => {
                vec![entries[name].id]
            }
            Some(name) => {
                entries.remove(name);
                Vec::new()
            }
            None => {
                entries.retain(|_, entry| entry.layer == layer);
                entries.values().map(|entry| entry.id).collect()
            }
        };
        kept.into_iter().for_each(|id| self.white_out(id, None));
    }
}
