//! Comparing two versions of a disk, and exporting a snapshot or its changes.

use mica_api::ErrorKind;
use mica_api::types::{DiffPage, DiffQuery, DiffRange, ExportOptions, ImageFormat, has_qcow2_name};
use mica_engine::{BackingFile, Engine, Export, Source};
use mica_format::Name;
use mica_store::map::ChangedRange;

use super::request::parse_when;
use crate::failure::{Failure, Result};

const DEFAULT_RANGES: u32 = 10_000;
const MAX_RANGES: u32 = 100_000;

pub async fn diff(engine: &Engine, query: DiffQuery) -> Result<DiffPage> {
    let limit = query.limit.map_or(DEFAULT_RANGES, Into::into);
    if limit > MAX_RANGES {
        let cause = format!("a page has at most {MAX_RANGES} ranges. Give a lower limit.");
        return Err(Failure::new(ErrorKind::Usage, cause));
    }
    let base = query.base.as_deref().map(parse_version).transpose()?;
    let changes = engine.changes(base.as_ref(), &parse_version(&query.target)?).await?;
    let version = changes.version();
    if query.version.is_some_and(|expected| expected != version) {
        return Err(Failure::new(
            ErrorKind::Conflict,
            "one of the two has other contents than it had for the previous page. Start again.",
        ));
    }
    let (ranges, next_offset) = changes.page(query.offset, limit as usize).await?;
    let describe = |ChangedRange { bytes, is_zero }| DiffRange {
        offset: bytes.start,
        length: bytes.end - bytes.start,
        zero: is_zero,
    };
    let ranges = ranges.into_iter().map(describe).collect();
    Ok(DiffPage { size: changes.size_bytes(), ranges, next_offset, version })
}

/// Parses `SNAP`, `DISK@POINT` or `DISK@TIME`.
fn parse_version(text: &str) -> Result<Source> {
    Ok(match text.split_once('@') {
        Some((disk, when)) => Source::Disk(disk.parse()?, Some(parse_when(when)?)),
        None => Source::Snapshot(text.parse()?),
    })
}

pub async fn export(engine: &Engine, name: &Name, options: ExportOptions) -> Result<Export> {
    let base = match (&options.base, options.format) {
        (None, _) if options.backing_file.is_some() => {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                format!("{} needs {}.", to.option("backing-file"), to.option("base"))
            }));
        }
        (Some(_), Some(ImageFormat::Raw)) => {
            return Err(Failure::worded(ErrorKind::Usage, |to| {
                let [base, format] = ["base", "format"].map(|it| to.option(it));
                format!("a raw image cannot hold only changes. Leave out {base} or {format}.")
            }));
        }
        (None, None | Some(ImageFormat::Raw)) => return Ok(engine.export(name).await?),
        (base, _) => base.as_deref().map(str::parse).transpose()?.map(Source::Snapshot),
    };
    let backing = options.backing_name().map(|file| {
        let is_qcow2 = has_qcow2_name(&file);
        BackingFile::new(file, is_qcow2)
    });
    let backing = backing.transpose()?;
    let changes = engine.changes(base.as_ref(), &Source::Snapshot(name.clone())).await?;
    Ok(Box::pin(Export::qcow2(changes, backing)).await?)
}
