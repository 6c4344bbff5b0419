//! The replies to the latest detaches that have left nothing on this node to describe.

use std::collections::VecDeque;

use mica_api::types::Committed;
use mica_format::Name;
use mica_store::Error;
use parking_lot::Mutex;

const REMEMBERED: usize = 1024;

/// A repeated detach has to succeed, even if the disk is deleted or on another node by now.
#[derive(Default)]
pub struct RecentDetaches(Mutex<VecDeque<Committed>>);

impl RecentDetaches {
    pub fn add(&self, reply: &Committed) {
        let mut replies = self.0.lock();
        replies.retain(|it| it.name != reply.name);
        if reply.deleted || reply.handed_to.is_some() || reply.stays_on.is_some() {
            replies.truncate(REMEMBERED);
            replies.push_front(reply.clone());
        }
    }

    /// Returns the reply that explains why looking the disk up in the store gives `error`.
    pub fn find(&self, name: &Name, error: &Error) -> Option<Committed> {
        let reply = self.0.lock().iter().find(|it| it.name == name.as_str()).cloned()?;
        let is_explained = match error {
            Error::NotFound(_) => true,
            Error::Held { holder, .. } => {
                reply.handed_to.as_ref().or(reply.stays_on.as_ref())
                    == Some(&holder.node.to_string())
            }
            _ => false,
        };
        is_explained.then_some(reply)
    }
}
