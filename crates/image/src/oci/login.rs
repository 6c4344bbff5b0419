//! The logins that `podman login` and `docker login` have saved, as containers-auth.json(5) says.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

use crate::{Error, ErrorKind, Result};

#[derive(Deserialize)]
struct AuthFile {
    auths: Option<BTreeMap<String, Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    /// `USER:PASSWORD` in base64. It is missing if a credential helper has the login.
    auth: Option<String>,
}

/// Returns the login from the first file that has one for the repository.
pub fn saved(registry: &str, repository: &str) -> Result<RegistryAuth> {
    for path in files() {
        let bytes = match std::fs::read(&path) {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | PermissionDenied) => {
                continue;
            }
            bytes => bytes.map_err(Error::reading(&path))?,
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        if text.trim_ascii().is_empty() {
            continue;
        }
        // The parser's own message could quote a password.
        let file: AuthFile = serde_json::from_slice(text)
            .map_err(|cause| broken(&path, &format!("line {} does not parse", cause.line())))?;
        if let Some(auth) = file.find(registry, repository) {
            let pair = BASE64_STANDARD.decode(auth.trim()).ok();
            let pair = pair.and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
            let (user, password) = (pair.split_once(':'))
                .ok_or_else(|| broken(&path, "the login is not USER:PASSWORD in base64"))?;
            return Ok(RegistryAuth::Basic(user.into(), password.into()));
        }
    }
    Ok(RegistryAuth::Anonymous)
}

fn broken(path: &Path, cause: &str) -> Error {
    ErrorKind::Failed.error(format!(
        "cannot read the logins in {}: {cause}. Correct the file, or remove it and log in again.",
        path.display()
    ))
}

fn files() -> impl Iterator<Item = PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let below = |name, path| variable(name).map(|folder| folder.join(path));
    let uid = rustix::process::getuid().as_raw();
    let primary = below("XDG_RUNTIME_DIR", "containers/auth.json")
        .unwrap_or(format!("/run/containers/{uid}/auth.json").into());
    let files = [
        variable("REGISTRY_AUTH_FILE"),
        Some(primary),
        below("XDG_CONFIG_HOME", "containers/auth.json")
            .or(below("HOME", ".config/containers/auth.json")),
        below("DOCKER_CONFIG", "config.json").or(below("HOME", ".docker/config.json")),
    ];
    files.into_iter().flatten()
}

impl AuthFile {
    /// The entry for the longest namespace that holds the repository wins, and the registry's is last.
    fn find(&self, registry: &str, repository: &str) -> Option<&str> {
        let (auths, name) = (self.auths.as_ref()?, format!("{registry}/{repository}"));
        let scopes = std::iter::successors(Some(name.as_str()), |it| Some(it.rsplit_once('/')?.0));
        let respelled = auths.iter().filter(|(key, _)| host_of(key) == host_of(registry));
        let entries = scopes.filter_map(|scope| auths.get(scope)).chain(respelled.map(|it| it.1));
        entries.filter_map(|entry| entry.auth.as_deref()).find(|auth| !auth.is_empty())
    }
}

/// Docker writes URLs such as `https://index.docker.io/v1/`, whose path is not a namespace.
fn host_of(key: &str) -> &str {
    let url = key.strip_prefix("https://").or(key.strip_prefix("http://"));
    match url.and_then(|url| url.split('/').next()).unwrap_or(key) {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_specific_entry_wins_and_none_serves_another_namespace() {
        let file = r#"{"auths": {
            "a.test": {"auth": "host"}, "a.test/team": {"auth": "team"}, "a.test/team/app": {"auth": "app"},
            "b.test/one": {"auth": "one"}, "https://index.docker.io/v1/": {"auth": "hub"}, "c.test": {}
        }}"#;
        let file: AuthFile = serde_json::from_str(file).unwrap();
        assert_eq!(file.find("a.test", "team/app"), Some("app"));
        assert_eq!(file.find("a.test", "team/apple"), Some("team"));
        assert_eq!(file.find("a.test", "teams/app"), Some("host"));
        assert_eq!(file.find("docker.io", "library/debian"), Some("hub"));
        assert_eq!((file.find("b.test", "two/app"), file.find("c.test", "app")), (None, None));
    }
}
