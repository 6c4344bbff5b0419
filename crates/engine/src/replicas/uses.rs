//! Keeping a replica from being deleted while something on this node needs it.

use crate::watch;

/// Counts the [`Kept`] of one replica. It is `None` once the deletion has begun.
pub struct Uses(watch::Sender<Option<usize>>);

/// The replica stays for as long as this lives, whatever the store says.
pub struct Kept(watch::Sender<Option<usize>>);

impl Uses {
    pub fn new() -> Self {
        Self(watch::Sender::new(Some(0)))
    }

    pub fn keep(&self) -> Option<Kept> {
        let is_kept = self.0.send_if_modified(|count| count.as_mut().map(|it| *it += 1).is_some());
        is_kept.then(|| Kept(self.0.clone()))
    }

    pub async fn until_unused(&self) {
        let _ = self.0.subscribe().wait_for(|count| count.is_none_or(|it| it == 0)).await;
    }

    /// Returns whether the replica is unused. If so, it can never be kept again.
    pub fn end(&self) -> bool {
        self.0.send_if_modified(|count| count.take_if(|it| *it == 0).is_some())
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count = count.map(|it| it - 1));
    }
}

#[test]
fn replica_is_either_kept_or_deleted() {
    let uses = Uses::new();
    let kept = uses.keep();
    assert!(kept.is_some() && !uses.end());
    drop(kept);
    assert!(uses.end() && uses.keep().is_none());
}
