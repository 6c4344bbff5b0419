//! The clients for S3, GCS and Azure. None asks for instance metadata unless that was allowed.

use std::str::FromStr;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientOptions, RetryConfig};

use super::{Options, profile};
use crate::{Error, ErrorKind, Result};

/// Deadlines and retries are the store crate's, which knows how long a transfer should take.
fn client() -> (ClientOptions, RetryConfig) {
    let options = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
    (options, RetryConfig { max_retries: 0, ..RetryConfig::default() })
}

/// The variables with `prefix` that the client knows, as its keys.
fn keys<'a, K: FromStr>(
    options: &'a Options,
    prefix: &'a str,
) -> impl Iterator<Item = (K, &'a String)> {
    let ours = options.variables.iter().filter(move |(name, _)| name.starts_with(prefix));
    ours.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)))
}

fn require_credentials(found: bool, options: &Options, remedy: &str) -> Result<()> {
    if found || options.instance_metadata {
        return Ok(());
    }
    Err(ErrorKind::Failed.error(format!(
        "there are no credentials for the store. {remedy}, or put `instance-metadata = true` in the config to use the machine's role."
    )))
}

/// The client's own message may quote a value.
fn unusable(cloud: &'static str) -> impl FnOnce(object_store::Error) -> Error {
    move |error| {
        if format!("{error:?}").contains("CA certificates") {
            return ErrorKind::Failed.error("this machine has no CA certificates to check the store's with. Install ca-certificates.");
        }
        ErrorKind::Failed.error(format!("the settings or credentials for {cloud} are incomplete or malformed. Check its environment variables and the config."))
    }
}

/// The client would panic on a value that cannot be part of a URL or a header.
fn check_values(options: &Options, endpoint: &str, tokens: &[&str]) -> Result<()> {
    let is_plain = |url: url::Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
    };
    let is_token = |text: &str| text.chars().all(|c| c.is_ascii_graphic());
    let is_url = |text: &str| {
        text.contains("://")
            && is_token(text)
            && !text.contains(['"', '<', '>', '\\', '^', '`', '{', '|', '}'])
            && url::Url::parse(text).is_ok_and(is_plain)
    };
    if options.get(endpoint).is_some_and(|text| !is_url(text)) {
        return Err(ErrorKind::Usage.error(format!("the endpoint in {endpoint} is not a plain URL. Write it like https://s3.example.com or http://127.0.0.1:9000.")));
    }
    let is_label =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_valid = |name: &str, value: &str| {
        if name.ends_with("_REGION") || name.ends_with("_NAME") {
            is_label(value)
        } else {
            is_token(value)
        }
    };
    match tokens.iter().find(|name| options.get(name).is_some_and(|value| !is_valid(name, value))) {
        Some(name) => Err(ErrorKind::Usage.error(format!(
            "{name} holds a character that cannot be part of it. Copy its value again."
        ))),
        None => Ok(()),
    }
}

pub fn s3(bucket: &str, options: &Options) -> Result<AmazonS3> {
    let options = profile::complete(options)?;
    check_values(
        &options,
        "AWS_ENDPOINT_URL",
        &["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"],
    )?;
    let has_both = |names: [&str; 2]| names.iter().all(|name| options.get(name).is_some());
    let found = has_both(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
        || has_both(["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"]);
    require_credentials(
        found,
        &options,
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    )?;
    let (client, retry) = client();
    // A machine may have no certificates, and reading them takes a while.
    let is_plain = options.get("AWS_ENDPOINT_URL").is_some_and(|url| url.starts_with("http:"))
        && options.get("AWS_ACCESS_KEY_ID").is_some();
    let builder = AmazonS3Builder::new()
        .with_client_options(client.with_no_system_certificates(is_plain))
        .with_retry(retry)
        .with_disable_bulk_delete(true);
    let builder = keys::<AmazonS3ConfigKey>(&options, "AWS_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    builder.with_bucket_name(bucket).build().map_err(unusable("S3"))
}

pub fn gcs(bucket: &str, options: &Options) -> Result<GoogleCloudStorage> {
    use GoogleConfigKey::{ApplicationCredentials, ServiceAccount, ServiceAccountKey};
    let (client, retry) = client();
    let builder = GoogleCloudStorageBuilder::new().with_client_options(client).with_retry(retry);
    let builder = keys::<GoogleConfigKey>(options, "GOOGLE_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let has_login = std::env::home_dir().is_some_and(|home| {
        home.join(".config/gcloud/application_default_credentials.json").exists()
    });
    let found = [ServiceAccount, ServiceAccountKey, ApplicationCredentials]
        .iter()
        .any(|key| builder.get_config_value(key).is_some());
    require_credentials(found || has_login, options, "Set GOOGLE_APPLICATION_CREDENTIALS")?;
    builder.with_bucket_name(bucket).build().map_err(unusable("GCS"))
}

pub fn azure(container: &str, options: &Options) -> Result<MicrosoftAzure> {
    use AzureConfigKey::{
        AccessKey, AuthorityId, ClientId, ClientSecret, FederatedTokenFile, SasKey, Token,
    };
    check_values(
        options,
        "AZURE_STORAGE_ENDPOINT",
        &["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_TOKEN"],
    )?;
    let (client, retry) = client();
    let builder = MicrosoftAzureBuilder::new().with_client_options(client).with_retry(retry);
    let builder = keys::<AzureConfigKey>(options, "AZURE_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    let ways: [&[AzureConfigKey]; 5] = [
        &[AccessKey],
        &[SasKey],
        &[Token],
        &[ClientId, AuthorityId, ClientSecret],
        &[ClientId, AuthorityId, FederatedTokenFile],
    ];
    let found =
        ways.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some()));
    require_credentials(
        found,
        options,
        "Set AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    )?;
    builder.with_container_name(container).build().map_err(unusable("Azure"))
}
