//! What a copy has done, in the API's terms.

use std::collections::BTreeMap;

use mica_api::ErrorKind;
use mica_api::types::{CopiedName, CopyReport, CopyState};
use mica_store::Subject;
use mica_store::copy::{CopyError, Outcome, Refusal};

use crate::failure::{Audience, Failure};

pub struct Report {
    pub store: String,
    pub created: bool,
    pub bytes: u64,
    pub outcomes: BTreeMap<Subject, Outcome>,
}

impl Report {
    pub fn is_ok(&self) -> bool {
        !self.outcomes.values().any(|it| matches!(it, Outcome::Refused(_) | Outcome::Failed(_)))
    }

    pub fn worded(self, to: Audience) -> CopyReport {
        let describe = |(subject, outcome): (&Subject, &Outcome)| {
            let (state, point, bytes) = match outcome {
                Outcome::Unchanged => return None,
                Outcome::Copied { point, bytes } => {
                    (CopyState::Copied, Some(point.to_string()), *bytes)
                }
                Outcome::Deleted => (CopyState::Deleted, None, 0),
                Outcome::Refused(_) => (CopyState::Refused, None, 0),
                Outcome::Failed(_) => (CopyState::Failed, None, 0),
            };
            let cause = explain(subject, outcome).map(|failure| failure.message(to).to_owned());
            let (kind, name) = (subject.space.to_string(), subject.name.to_string());
            Some(CopiedName { kind, name, state, point, bytes, cause })
        };
        let names: Vec<_> = self.outcomes.iter().filter_map(describe).collect();
        let (ok, unchanged) = (self.is_ok(), (self.outcomes.len() - names.len()) as u64);
        CopyReport {
            ok,
            store: self.store,
            created: self.created,
            bytes: self.bytes,
            unchanged,
            names,
        }
    }
}

/// Returns why the name was not brought up to date, and what to do about it.
pub fn explain(subject: &Subject, outcome: &Outcome) -> Option<Failure> {
    let refusal = match outcome {
        Outcome::Refused(refusal) => refusal,
        Outcome::Failed(error) => return Some(error.clone().into()),
        _ => return None,
    };
    Some(Failure::worded(ErrorKind::Conflict, |to| {
        let remove = format!("rename or delete the {} in the destination", subject.space);
        let remedy = match refusal {
            Refusal::Protected => {
                "Lift the protection in the destination, and delete it there.".into()
            }
            Refusal::Group => "See the reason that is given for that disk.".into(),
            Refusal::Recreated => {
                format!("To copy the new one, {remove}, or use {}.", to.switch("delete"))
            }
            _ => format!("To copy it, first {remove}."),
        };
        format!("{refusal} {remedy}")
    }))
}

pub fn explain_error(error: CopyError) -> Failure {
    match error {
        CopyError::Store(error) => error.into(),
        CopyError::SameStore(_) => Failure::new(ErrorKind::Usage, error),
        CopyError::NoSuchName(_) => Failure::worded(ErrorKind::NotFound, |to| {
            format!("{error} See {}.", to.operation("disk ls", "GET /v1/disks"))
        }),
    }
}
