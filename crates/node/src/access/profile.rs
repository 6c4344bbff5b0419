//! AWS's shared `credentials` and `config` files, which `object_store` does not read.

use std::path::PathBuf;

use ini::{Ini, ParseOption};

use super::Options;
use crate::config::decode_text;
use crate::{ErrorKind, Result};

pub const CREDENTIALS: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const SETTINGS: [(&str, &str); 2] =
    [("AWS_REGION", "region"), ("AWS_ENDPOINT_URL", "endpoint_url")];

/// Fills in what `options` lack from their profile, or from the default one.
pub fn complete(options: &Options) -> Result<Options> {
    let named = options.get("AWS_PROFILE");
    let has_key = options.get(CREDENTIALS[0]).or(options.get(CREDENTIALS[1])).is_some();
    if has_key && named.is_none() {
        return Ok(options.clone());
    }
    let profile = named.unwrap_or("default");
    let files = [
        read(options, "AWS_SHARED_CREDENTIALS_FILE", "credentials")?,
        read(options, "AWS_CONFIG_FILE", "config")?,
    ];
    let titles = [profile.to_owned(), format!("profile {profile}")];
    let sections: Vec<_> = files
        .iter()
        .flat_map(|file| titles.iter().filter_map(|title| file.section(Some(title))))
        .collect();
    if sections.is_empty() && named.is_some() {
        return Err(ErrorKind::Failed.error(format!("the AWS profile {profile:?} is in neither ~/.aws/credentials nor ~/.aws/config. Check AWS_PROFILE.")));
    }
    let mut options = options.clone();
    let credentials =
        CREDENTIALS.iter().filter(|_| !has_key).map(|variable| (*variable, *variable));
    for (variable, key) in credentials.chain(SETTINGS) {
        let value = sections
            .iter()
            .flat_map(|section| section.iter())
            .find(|(name, _)| name.eq_ignore_ascii_case(key));
        options.set_default(variable, value.map(|(_, value)| value));
    }
    Ok(options)
}

fn read(options: &Options, variable: &str, name: &str) -> Result<Ini> {
    let default = || Some(std::env::home_dir()?.join(".aws").join(name));
    let Some(path) = options.get(variable).map(PathBuf::from).or_else(default) else {
        return Ok(Ini::new());
    };
    let Ok(bytes) = std::fs::read(&path) else { return Ok(Ini::new()) };
    let literal = ParseOption { enabled_escape: false, ..ParseOption::default() };
    let parsed = decode_text(&bytes).and_then(|text| {
        Ini::load_from_str_opt(&text, literal)
            .map_err(|error| format!("line {} is not valid. Write it as key = value.", error.line))
    });
    parsed.map_err(|cause| ErrorKind::Failed.error(format!("{}: {cause}", path.display())))
}
