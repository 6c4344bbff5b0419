//! Errors inside the node, which are worded for their reader only when they leave it.
//!
//! A person at the command line needs to be told a command or a flag, and a caller of the API a
//! route or a field. A [`Failure`] holds both wordings, and the server picks one for its caller.

mod audience;
pub mod hints;

use std::fmt::{self, Display};

pub use audience::Audience;
use mica_api::{Error, ErrorKind};
use mica_format::Space;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: ErrorKind,
    for_command_line: String,
    for_api: String,
}

impl Failure {
    /// Makes a failure whose message names no command, flag, route or field.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self::worded(kind, |_| message.to_string())
    }

    /// Makes a failure whose message depends on who reads it.
    pub fn worded(kind: ErrorKind, message: impl Fn(Audience) -> String) -> Self {
        Self {
            kind,
            for_command_line: message(Audience::CommandLine),
            for_api: message(Audience::Api),
        }
    }

    /// Converts the error of an operation on a name in `space`.
    pub fn about(space: Space, error: mica_engine::Error) -> Self {
        let Error { kind, message } = error.clone().into();
        Self::worded(kind, |to| match (&error, hints::for_engine(&error, to)) {
            (mica_engine::Error::Protected(name), _) => {
                format!("{space} {message} {}", hints::for_protected(space, name, to))
            }
            (_, Some(hint)) => format!("{message} {hint}"),
            (_, None) => message.clone(),
        })
    }

    /// Adds a sentence to the message.
    pub fn followed_by(&self, sentence: impl Display) -> Self {
        Self::worded(self.kind, |to| format!("{} {sentence}", self.message(to)))
    }

    pub fn message(&self, to: Audience) -> &str {
        to.pick(&self.for_command_line, &self.for_api)
    }

    pub fn to_error(&self, to: Audience) -> Error {
        self.kind.error(self.message(to))
    }
}

/// The daemon's log is read by a person, so it gets the command line's wording.
impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message(Audience::CommandLine))
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error.message)
    }
}

impl From<mica_engine::Error> for Failure {
    fn from(error: mica_engine::Error) -> Self {
        Self::about(Space::Disk, error)
    }
}

impl From<mica_engine::TakeoverError> for Failure {
    fn from(error: mica_engine::TakeoverError) -> Self {
        match error {
            mica_engine::TakeoverError::Failed(error) => error.into(),
            mica_engine::TakeoverError::Refused { ref cause, .. } => {
                Self::worded(ErrorKind::Held, |to| {
                    format!("{error} {}", hints::for_refusal(cause, to))
                })
            }
        }
    }
}

impl From<mica_engine::MoveError> for Failure {
    fn from(error: mica_engine::MoveError) -> Self {
        let kind = match error {
            mica_engine::MoveError::Failed(error) => return error.into(),
            mica_engine::MoveError::Owner { .. } => ErrorKind::Held,
            mica_engine::MoveError::NoPeers(_) => ErrorKind::NotFound,
            _ => ErrorKind::Conflict,
        };
        Self::worded(kind, |to| format!("{error} {}", hints::for_move(&error, to)))
    }
}

impl From<mica_engine::GroupError> for Failure {
    fn from(error: mica_engine::GroupError) -> Self {
        match error {
            mica_engine::GroupError::Failed(error) => error.into(),
            mica_engine::GroupError::TooMany => Self::new(ErrorKind::Usage, error),
            _ => Self::new(ErrorKind::Conflict, error),
        }
    }
}

impl From<mica_store::Error> for Failure {
    fn from(error: mica_store::Error) -> Self {
        mica_engine::Error::Store(error).into()
    }
}

impl From<mica_linux::Error> for Failure {
    fn from(error: mica_linux::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<mica_format::InvalidName> for Failure {
    fn from(error: mica_format::InvalidName) -> Self {
        Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use mica_engine::Error as EngineError;
    use mica_format::Name;
    use mica_format::record::Holder;
    use mica_store::{Error as StoreError, Subject};

    use super::*;

    #[test]
    fn each_audience_is_told_the_remedy_in_its_own_terms() {
        let name: Name = "d".parse().unwrap();
        let subject = Subject::disk(&name);
        let holder = Holder { node: Default::default(), host: "h".into() };
        let diverged =
            EngineError::Diverged { name: name.clone(), cause: "x".into(), unsaved_bytes: Some(1) };
        let fenced = EngineError::Fenced { name: name.clone(), unsaved_bytes: 1 };
        let held = StoreError::Held { subject: subject.clone(), holder, since_ms: 0 };
        for (error, command, request) in [
            (held.into(), "--force", "\"force\": true"),
            (StoreError::NotFound(subject).into(), "`mica disk ls`", "`GET /v1/disks`"),
            (StoreError::NoKey("s3://b".into()).into(), "--key-file", "PUT /v1/store"),
            (fenced, "`mica disk detach d --discard`", "\"discard\": true"),
            (diverged, "--keep-device or --keep-log", "\"keep_log\": true"),
            (EngineError::Ephemeral(name), "`mica disk persist d`", "POST /v1/disks/d/persist"),
        ] {
            let (neutral, failure) = (error.to_string(), Failure::from(error));
            let [cli, api] = [Audience::CommandLine, Audience::Api].map(|to| failure.message(to));
            assert!(cli.contains(command) && api.contains(request), "{failure:?}");
            for text in [&*neutral, api] {
                assert!(!text.contains("--") && !text.contains("`mica"), "{text}");
            }
            assert!(!neutral.contains("/v1") && !cli.contains("/v1"), "{failure:?}");
        }
    }
}
