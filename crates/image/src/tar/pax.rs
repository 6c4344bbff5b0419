//! The records of pax extended headers.

use std::collections::BTreeMap;
use std::io;

use crate::error::invalid;

/// The keys and values of pax headers.
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

pub fn decimal(text: &[u8]) -> io::Result<u64> {
    String::from_utf8_lossy(text).parse().map_err(|_| invalid("a record has no number"))
}

/// Each record is `LENGTH KEY=VALUE` and a newline.
pub fn parse_records(mut bytes: &[u8]) -> Option<Records> {
    let (mut records, mut sparse_map) = (Records::new(), Vec::new());
    while bytes.first().is_some_and(|&byte| byte != 0) {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let len = decimal(&bytes[..space]).ok()? as usize;
        let record = bytes.split_off(..len)?.get(space + 1..)?.strip_suffix(b"\n")?;
        let (key, value) = record.split_at(record.iter().position(|&byte| byte == b'=')?);
        match key {
            // Sparse format 0.0 repeats these keys. Joined, they are the map of format 0.1.
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => sparse_map.push(&value[1..]),
            _ => _ = records.insert(key.into(), value[1..].into()),
        }
    }
    if !sparse_map.is_empty() {
        records.insert("GNU.sparse.map".into(), sparse_map.join(&b','));
    }
    Some(records)
}
