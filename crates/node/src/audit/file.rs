//! The audit log's files. Commands write to them too, so each line is written under a file lock.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use mica_api::types::{AuditEntry, AuditOutcome};
use mica_api::{Error, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
const FILES: usize = 4;

#[derive(Clone)]
pub struct AuditFile(pub PathBuf);

impl AuditFile {
    /// The file of age 0 is the one that grows.
    fn of_age(&self, age: usize) -> PathBuf {
        if age == 0 { self.0.clone() } else { self.0.with_added_extension(age.to_string()) }
    }

    pub fn append(&self, entry: &AuditEntry) {
        let line = encode(entry);
        let written = self.write_line(&line, MAX_FILE_BYTES).and_then(|file| {
            if entry.outcome == AuditOutcome::Begun { file.sync_data() } else { Ok(()) }
        });
        if let Err(cause) = written {
            tracing::error!("{} It lacks this line: {line}", Error::file("write", &self.0)(cause));
        }
    }

    fn write_line(&self, line: &str, max_bytes: u64) -> io::Result<File> {
        let open =
            |path| File::options().read(true).append(true).create(true).mode(0o600).open(path);
        let lock = open(self.0.with_extension("lock"))?;
        lock.lock()?;
        if fs::metadata(&self.0).is_ok_and(|it| it.len() + line.len() as u64 + 2 > max_bytes) {
            for age in (0..FILES - 1).rev().filter(|&age| self.of_age(age).exists()) {
                fs::rename(self.of_age(age), self.of_age(age + 1))?;
            }
        }
        let (mut file, mut last) = (open(self.0.clone())?, [b'\n']);
        match file.metadata()?.len().checked_sub(1) {
            Some(end) => file.read_exact_at(&mut last, end)?,
            None => self.0.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())?,
        }
        // A power cut or a full SSD may have cut the last line short.
        let start = if last == [b'\n'] { "" } else { "\n" };
        file.write_all(format!("{start}{line}\n").as_bytes())?;
        // A process that was forked meanwhile has the descriptor too, so closing it is not enough.
        lock.unlock().map(|()| file)
    }

    /// Returns the last line of each of the newest requests, from old to new.
    pub fn newest(
        &self,
        limit: usize,
        is_wanted: impl Fn(&AuditEntry) -> bool,
    ) -> Result<Vec<AuditEntry>> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        for path in (0..FILES).map(|age| self.of_age(age)) {
            let bytes = match fs::read(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                bytes => bytes.map_err(Error::file("read", &path))?,
            };
            let lines = bytes.rsplit(|&byte| byte == b'\n');
            let entries = lines.filter_map(|line| serde_json::from_slice::<AuditEntry>(line).ok());
            let entries = entries.filter(|it| is_wanted(it) && seen.insert(it.id.clone()));
            let missing = limit - found.len();
            found.extend(entries.take(missing));
            if found.len() == limit {
                break;
            }
        }
        found.reverse();
        Ok(found)
    }
}

/// Returns JSON in printable ASCII, so that no reader takes any of a user's text for a line break.
fn encode(entry: &AuditEntry) -> String {
    let json = serde_json::to_string(entry).unwrap_or_default();
    json.encode_utf16().fold(String::new(), |mut line, unit| {
        match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => line.push(byte.into()),
            _ => line += &format!("\\u{unit:04x}"),
        }
        line
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_is_bounded_keeps_the_newest_and_survives_a_torn_line() {
        let dir = tempfile::tempdir().unwrap();
        let file = AuditFile(dir.path().join("audit.log"));
        for id in 0..100 {
            let json = serde_json::json!({
                "time": "", "id": id.to_string(), "outcome": "done", "action": "a\u{2028}\u{1f600}",
                "caller": {"via": "api"},
            });
            let line = encode(&serde_json::from_value(json).unwrap());
            let mut written = file.write_line(&line, 1000).unwrap();
            if id == 98 {
                written.write_all(b"{\"torn").unwrap();
            }
        }
        let sizes =
            fs::read_dir(dir.path()).unwrap().map(|it| it.unwrap().metadata().unwrap().len());
        assert!((3000..=4000).contains(&sizes.sum::<u64>()));
        let newest = file.newest(20, |it| it.action == "a\u{2028}\u{1f600}").unwrap();
        assert!(newest.into_iter().map(|it| it.id).eq((80..100).map(|id| id.to_string())));
    }
}
