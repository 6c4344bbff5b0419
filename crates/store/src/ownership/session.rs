//! Finding out from the store whether a mirror's copy of a log may still be needed.

use mica_format::Id;
use mica_format::record::Point;

use crate::{Result, Store, Subject};

impl Store {
    /// Whether no taker can ever ask for the session's log again. `last` is the latest commit that
    /// its owner has said it would name the session in, and the owner can announce no later one.
    #[doc(hidden)]
    pub async fn is_session_over(&self, disk: &Subject, session: Id, last: Point) -> Result<bool> {
        let Some(state) = self.listing(disk).await?.state() else { return Ok(true) };
        if state.point() < last {
            return Ok(false);
        }
        let stored = self.stored_record(disk, &state).await?;
        if stored.session.is_some_and(|it| it.id == session)
            || stored.hand_over.is_some_and(|it| it.log == session)
        {
            return Ok(false);
        }
        // This is the ownership check. A taker that has not seen the commit may use an earlier one.
        let again = self.listing(disk).await?;
        for claim in again.open_claims().collect::<Vec<_>>() {
            if self.record(disk, &claim).await?.0.follows != Some(state) {
                return Ok(false);
            }
        }
        Ok(again.state() == Some(state))
    }
}
