//! The exact command or request that carries out the remedy of an engine's or a store's error.

use mica_engine::{Error as EngineError, MoveError, PeerError, Refusal};
use mica_format::{Name, Space};
use mica_store::Error as StoreError;

use super::audience::Audience;

/// Returns a sentence that can follow the error's own text.
pub fn for_engine(error: &EngineError, to: Audience) -> Option<String> {
    use EngineError::*;
    Some(match error {
        Store(error) => return for_store(error, to),
        AttachedEphemeral(name) | Ephemeral(name) => {
            format!("Use {}.", to.on_disk("persist", name))
        }
        NameTaken(name) => format!("Use {}.", rescue(name, to)),
        Fenced { name, .. } | Failed { name, .. } => {
            format!("To rescue, use {}. To discard, use {}.", rescue(name, to), discard(name, to))
        }
        Leaving(name) => format!("Use {}.", to.on_disk("detach", name)),
        NotFenced(_) => format!("See {}.", to.status()),
        OnDevice(_) => {
            format!("Use {}.", to.operation("snapshot import", "PUT /v1/snapshots/{name}/image"))
        }
        Device { name, unsaved_bytes: 1.., .. } | Unreadable { name, .. } => {
            format!("To discard, use {}.", discard(name, to))
        }
        Diverged { name, unsaved_bytes: Some(bytes), .. } => {
            let or_log = (*bytes > 0).then(|| format!(" or {}", to.switch("keep-log")));
            let (attach, device) = (to.on_disk("attach", name), to.switch("keep-device"));
            format!("Use {attach} with {device}{}.", or_log.unwrap_or_default())
        }
        Lost(_) => format!("See {}.", to.operation("disk history", "GET /v1/disks/{name}/history")),
        NoRoom { .. } => {
            let size = to.pick("--cache-size", "the daemon's `cache-size`");
            format!("Raise {size}, or use {}.", to.switch("profile"))
        }
        NoProfile(_) => format!("For all of it, leave out {}.", to.option("profile")),
        _ => return None,
    })
}

pub fn for_protected(space: Space, name: &Name, to: Audience) -> String {
    to.pick(
        format!("Use `mica {space} set {name} protect=false`."),
        format!("Use `POST /v1/{space}s/{name}/settings` with `\"protect\": \"false\"`."),
    )
}

fn for_store(error: &StoreError, to: Audience) -> Option<String> {
    use StoreError::*;
    let key = to.pick("--key-file or MICA_KEY_FILE", "`\"options\".\"key\"` in `PUT /v1/store`");
    Some(match error {
        NoStore(_) => {
            to.pick("Use `mica store init`.", "Use `PUT /v1/store` with `\"create\": true`.").into()
        }
        NotFound(subject) => {
            let space = subject.space;
            format!("See {}.", to.operation(&format!("{space} ls"), &format!("GET /v1/{space}s")))
        }
        Held { subject, .. } if subject.space == Space::Disk => {
            let [failover, force] = ["failover", "force"].map(|it| to.switch(it));
            format!(
                "To take it over, attach it with {force}, or with {failover} to lose no flushed write."
            )
        }
        Moved { subject, .. } | NoPoint(subject) | Collected(subject) => {
            let name = &subject.name;
            let route = format!("GET /v1/disks/{name}/history");
            format!("See {}.", to.operation(&format!("disk history {name}"), &route))
        }
        NoKey(_) | WrongKey(_) | UnprovenKeys(_) => format!("Use {key}."),
        NotEncrypted(_) => format!("The key comes from {key}."),
        NoSuchKey(_) => format!("See {}.", to.operation("key ls", "GET /v1/keys")),
        Collecting(_) => {
            to.pick("Use `mica gc --force`.", "Use `POST /v1/gc` with `\"force\": true`.").into()
        }
        Unreadable { .. } => format!("Use {}.", to.operation("verify", "POST /v1/verify")),
        _ => return None,
    })
}

/// Returns what to do about a takeover that was refused.
pub fn for_refusal(cause: &Refusal, to: Audience) -> String {
    let [force, accept] = ["force", "accept-loss"].map(|it| to.switch(it));
    let repair = match cause {
        Refusal::Unprotected => return format!("To go back to its last commit, use {force}."),
        Refusal::Ephemeral => return format!("If that node is gone, use {force}."),
        Refusal::Incoming => return "Detach it here first.".into(),
        Refusal::MemberIsAhead(name) => {
            return format!(
                "To take the whole group back to its last commit, first use {}.",
                discard(name, to)
            );
        }
        Refusal::Mirror { error: PeerError::NoPeers, .. } => {
            format!("Restart this node with {}", to.pick("--peer-listen", "`peer-listen`"))
        }
        Refusal::Mirror { error: PeerError::Refused(_), .. } => "Let its owner save it".into(),
        Refusal::Mirror { .. } => {
            "Make its mirror reachable, attach it on the mirror itself".into()
        }
    };
    format!("{repair}, or use {force} with {accept} to go back to its last commit.")
}

/// Returns what to do about a move that has failed.
pub fn for_move(error: &MoveError, to: Audience) -> String {
    let (listen, force) = (to.pick("--peer-listen", "`peer-listen`"), to.switch("force"));
    match error {
        MoveError::Owner { error: PeerError::NoPeers, .. } | MoveError::NoPeers(_) => {
            format!("Restart this node with {listen}.")
        }
        MoveError::Owner { error: PeerError::NotRegistered, .. } => {
            format!("Restart that node with {listen}.")
        }
        MoveError::Owner { error: PeerError::Refused(_), .. } => {
            format!("See {} on that node.", to.status())
        }
        MoveError::Owner { .. } => {
            format!("If that node is gone, use {} instead.", to.switch("failover"))
        }
        MoveError::Ambiguous { .. } => "Detach or persist the others.".into(),
        MoveError::Stuck { name, .. } => {
            format!(
                "Repair that and try again. If the move is still on, {} ends it.",
                to.on_disk("cancel-move", name)
            )
        }
        MoveError::Unconfirmed { name, .. } => format!(
            "If that node is gone or lacks the disk, use {} with {force} to go on here. If it has the disk, use {}.",
            to.on_disk("cancel-move", name),
            discard(name, to)
        ),
        MoveError::LastCopy { name, .. } => format!(
            "If that node is gone, attach the disk here with {force}. To delete this copy, use {}.",
            discard(name, to)
        ),
        MoveError::Abandoned(name) => format!(
            "Begin the move again, or give it up with {}. To delete the disk, use {}.",
            to.on_disk("cancel-move", name),
            discard(name, to)
        ),
        MoveError::NoMove(_) | MoveError::TooLate(_) | MoveError::Failed(_) => {
            format!("See {}.", to.status())
        }
    }
}

fn rescue(name: &Name, to: Audience) -> String {
    to.pick(
        format!("`mica disk rescue {name} --as NEW`"),
        format!("`POST /v1/disks/{name}/rescue` with `\"as\": \"NEW\"`"),
    )
}

fn discard(name: &Name, to: Audience) -> String {
    to.pick(
        format!("`mica disk detach {name} --discard`"),
        format!("`POST /v1/disks/{name}/detach` with `\"discard\": true`"),
    )
}
