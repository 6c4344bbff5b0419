//! The files in a tar file, read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use super::source::{Files, normalize};
use crate::stream::Stream;
use crate::{Error, Result};

/// A tar file with more members is not treated as an image archive.
const MAX_MEMBERS: usize = 100_000;

pub struct Archive<'a> {
    file: &'a File,
    members: HashMap<String, Member>,
}

enum Member {
    File {
        offset: u64,
        len: u64,
    },
    /// `docker save` stores a layer once, and links to it.
    Link(String),
}

impl<'a> Archive<'a> {
    /// Lists the members up to the first damage, which reading a member or the whole file reports.
    pub fn index(mut file: &'a File) -> io::Result<Self> {
        file.rewind()?;
        let mut archive = Self { file, members: HashMap::new() };
        let mut tar = tar::Archive::new(file);
        for entry in tar.entries_with_seek()?.map_while(Result::ok).take(MAX_MEMBERS) {
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let member = match entry.link_name_bytes().as_deref().map(String::from_utf8_lossy) {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    Member::Link(format!("{path}/../{target}"))
                }
                Some(target) => Member::Link(target.into()),
                None => Member::File { offset: entry.raw_file_position(), len: entry.size() },
            };
            archive.members.insert(normalize(&path), member);
        }
        Ok(archive)
    }

    /// If all members lie in one folder, makes that folder the top, and returns true.
    pub fn descend(&mut self) -> bool {
        let paths = self.members.keys().filter(|path| !path.is_empty());
        let mut tops = paths.filter_map(|path| path.split('/').next());
        let Some(top) = tops.next().filter(|top| tops.all(|other| other == *top)) else {
            return false;
        };
        let prefix = format!("{top}/");
        let inside = |path: &str| path.strip_prefix(&prefix).map(String::from);
        let members = std::mem::take(&mut self.members).into_iter().filter_map(|(path, member)| {
            let member = match member {
                Member::Link(target) => Member::Link(inside(&normalize(&target))?),
                file => file,
            };
            Some((inside(&path)?, member))
        });
        self.members = members.collect();
        true
    }

    /// Whether the archive holds only an image's blobs, as one does that was cut before its
    /// manifest.
    pub fn has_only_blobs(&self) -> bool {
        let is_blob = |path: &&String| {
            let name = path.strip_prefix("blobs/sha256/").unwrap_or(path).as_bytes();
            name.get(..64).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
        };
        let names = ["", "blobs", "blobs/sha256", "index.json", "manifest.json", "repositories"];
        let (blobs, others): (Vec<_>, Vec<_>) = self.members.keys().partition(is_blob);
        let is_layer = |path: &&String| path.starts_with("blobs/") || path.ends_with(".tar");
        blobs.iter().any(is_layer) && others.iter().all(|path| names.contains(&path.as_str()))
    }
}

impl Files for Archive<'_> {
    fn has(&self, path: &str) -> bool {
        self.members.contains_key(path)
    }

    /// One member can be read at a time.
    fn open(&self, path: &str) -> Result<Stream<'_>> {
        let member = match self.members.get(&normalize(path)) {
            Some(Member::Link(target)) => self.members.get(&normalize(target)),
            member => member,
        };
        let Some(&Member::File { offset, len }) = member else {
            return Err(Error::damaged("the archive", format!("it lacks {path:?}")));
        };
        let mut file = self.file;
        let size = file
            .seek(SeekFrom::End(0))
            .and_then(|size| file.seek(SeekFrom::Start(offset)).map(|_| size));
        match size.map_err(|cause| Error::damaged("the archive", cause))? {
            size if size.saturating_sub(offset) >= len => Ok(Box::new(file.take(len))),
            _ => Err(Error::damaged("the archive", format!("it ends within {path:?}"))),
        }
    }
}
