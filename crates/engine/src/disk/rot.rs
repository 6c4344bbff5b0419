//! Pages that have rotted in the log of a disk on a device.
//!
//! A device cannot mark a page as lost. So the log stays until the page is written again, or the
//! device's older page would be served.

use std::mem::take;
use std::ops::Range;

use super::Disk;
use super::checkpoint::Turn;
use crate::device::Device;
use crate::{Error, Result};

/// Ranges of the disk that the log cannot read. The device keeps what it has there.
pub(super) type Unreadable = Vec<Range<u64>>;

impl Disk {
    /// For a round of cleaning that has put all but `found` on the device.
    pub(super) async fn check_readable(&self, mut found: Unreadable) -> Result<()> {
        found.sort_by_key(|it| it.start);
        found.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        });
        let error = found.first().map(|first| Error::Unreadable {
            name: self.name.clone(),
            first: first.clone(),
            others: found.len() - 1,
        });
        if error.is_some() && self.health.lock().unreadable != found {
            tracing::error!("disk \"{}\": its log cannot read the bytes {found:?}", self.name);
        }
        self.health.lock().unreadable = found;
        self.note_rot(error.is_some()).await?;
        error.map_or(Ok(()), Err)
    }

    fn has_rot(&self) -> bool {
        self.state.lock().device.as_ref().is_some_and(|it| it.has_rot)
    }

    async fn note_rot(&self, has_rot: bool) -> Result<()> {
        if self.has_rot() == has_rot {
            return Ok(());
        }
        self.update_identity(move |it| it.has_rot = has_rot).await
    }

    /// Whether a write of `bytes` replaces rot. No room comes back until one does, so it may not
    /// wait for any. It says so once for each byte and round of cleaning.
    pub(super) fn mends(&self, bytes: &Range<u64>) -> bool {
        let unreadable = &mut self.health.lock().unreadable;
        let mends = unreadable.iter().any(|it| it.start < bytes.end && bytes.start < it.end);
        if mends {
            let around = |it: Range<u64>| {
                [it.start..it.end.min(bytes.start), it.start.max(bytes.end)..it.end]
            };
            *unreadable =
                take(unreadable).into_iter().flat_map(around).filter(|it| !it.is_empty()).collect();
        }
        mends
    }

    /// Whoever was told of rot, or of writes that the device lost, discards to give up only those.
    /// If the device fails, that is an error once, and the next discard drops everything.
    pub(super) async fn save_around_rot(&self, device: &Device, turn: &Turn<'_>) -> Result<()> {
        let was_told = self.has_rot() || device.write_cache.has_unreported_loss();
        if !was_told || self.check_running().is_err() {
            return Ok(());
        }
        match self.save(turn).await {
            Ok(()) | Err(Error::Unreadable { .. }) => Ok(()),
            Err(error) => {
                self.state.lock().device.iter_mut().for_each(|it| it.has_rot = false);
                device.write_cache.accept_loss();
                Err(error)
            }
        }
    }
}
