//! The clients for S3, GCS and Azure. None asks for instance metadata unless that was allowed.
//!
//! Each is built twice. The first only lends its credential provider, so that the replies of a
//! credential service are never taken for the store's.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use mica_api::{Error, ErrorKind, Result};
use mica_store::host::Host;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{Certificate, ClientConfigKey, ClientOptions, RetryConfig};

use crate::credentials;
use crate::files::{decode_text, read_small_file};
use crate::http::Http;
use crate::identity::{self, Identity};
use crate::options::{CREDENTIALS, Cloud, Options, VARIABLE_PREFIXES};

/// The variables that mica reads itself, besides those that `object_store` knows.
const OWN_SETTINGS: [&str; 5] = [
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "AWS_SHARED_CREDENTIALS_FILE",
    "SSL_CERT_FILE",
];

/// Whether a variable of this name configures the client of some cloud.
pub fn is_setting(name: &str) -> bool {
    let key = name.to_ascii_lowercase();
    OWN_SETTINGS.contains(&name)
        || match key.split_once('_') {
            Some(("aws", _)) => key.parse::<AmazonS3ConfigKey>().is_ok(),
            Some(("google", _)) => key.parse::<GoogleConfigKey>().is_ok(),
            Some(("azure", _)) => key.parse::<AzureConfigKey>().is_ok(),
            _ => false,
        }
}

/// Deadlines and retries are left to the store crate, which knows how long a transfer should take.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn client_options(cloud: Cloud, options: &Options) -> Result<ClientOptions> {
    let mut client = ClientOptions::new().with_timeout_disabled().with_allow_http(true);
    for (name, value) in &options.variables {
        let key = name.strip_prefix(VARIABLE_PREFIXES[cloud as usize]);
        if let Some(key) = key.and_then(|key| key.to_ascii_lowercase().parse().ok()) {
            client = client.with_config(key, value);
        } else if name == "SSL_CERT_FILE" || name == "AWS_CA_BUNDLE" && cloud == Cloud::S3 {
            client = certificates(name, value)?
                .into_iter()
                .fold(client, ClientOptions::with_root_certificate);
        }
    }
    Ok(client)
}

fn certificates(variable: &str, path: &str) -> Result<Vec<Certificate>> {
    let refuse = |why: String| {
        ErrorKind::Failed.error(format!(
            "the CA file {path} {why}. Name a file of PEM certificates in {variable}."
        ))
    };
    let pem = read_small_file(path.as_ref())
        .map_err(|cause| refuse(format!("cannot be read: {cause}")))?;
    let found = Certificate::from_pem_bundle(
        decode_text(&pem)
            .map_err(|cause| refuse(format!("cannot be used: {}", cause.trim_end_matches('.'))))?
            .as_bytes(),
    );
    found
        .ok()
        .filter(|found| !found.is_empty())
        .ok_or_else(|| refuse("holds no certificate".into()))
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

/// The library's own message is dropped, because it may quote a secret.
fn unusable(cloud: &'static str) -> impl FnOnce(object_store::Error) -> Error {
    move |_| {
        ErrorKind::Failed.error(format!("the settings or credentials for {cloud} are incomplete or malformed. Check its environment variables and the config."))
    }
}

fn http_client(cloud: &'static str, client: &ClientOptions, host: &Arc<dyn Host>) -> Result<Http> {
    Http::new(client, host).map_err(|error| {
        // If the same settings work without the machine's certificates, those are at fault.
        match Http::new(&client.clone().with_no_system_certificates(true), host) {
            Ok(_) => ErrorKind::Failed.error(
                "this machine has no CA certificates to check the store's with. Install ca-certificates.",
            ),
            Err(_) => unusable(cloud)(error),
        }
    })
}

/// The client would panic on a value that cannot be part of a URL or a header.
fn check_values(options: &Options, endpoints: &[&str], tokens: &[&str]) -> Result<()> {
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
    if let Some(endpoint) =
        endpoints.iter().find(|name| options.get(name).is_some_and(|text| !is_url(text)))
    {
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

pub fn s3(bucket: &str, options: &Options, host: &Arc<dyn Host>) -> Result<AmazonS3> {
    let (identity, mut options) = identity::resolve(options)?;
    let metadata_endpoint = options.get("AWS_EC2_METADATA_SERVICE_ENDPOINT").map(String::from);
    options.set_default(
        "AWS_METADATA_ENDPOINT",
        metadata_endpoint.as_deref().map(|url| url.trim_end_matches('/')),
    );
    check_values(
        &options,
        &["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS", "AWS_METADATA_ENDPOINT"],
        &["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"],
    )?;
    let found = match identity {
        Identity::Keys => CREDENTIALS[..2].iter().all(|name| options.get(name).is_some()),
        Identity::Instance => false,
        _ => true,
    };
    require_credentials(
        found,
        &options,
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    )?;
    let mut client = client_options(Cloud::S3, &options)?;
    // A machine may have no certificates, and reading them takes a while.
    if matches!(identity, Identity::Keys)
        && options.get("AWS_ENDPOINT_URL").is_some_and(|url| url.starts_with("http:"))
        && client.get_config_value(&ClientConfigKey::ProxyUrl).is_none()
    {
        client = client.with_no_system_certificates(true);
    }
    let http = http_client("S3", &client, host)?;
    let builder = AmazonS3Builder::new().with_retry(no_retries()).with_disable_bulk_delete(true);
    let builder = keys::<AmazonS3ConfigKey>(&options, "AWS_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value))
        .with_bucket_name(bucket);
    let credentials = match identity {
        Identity::Profile(profile) => {
            credentials::of_profile(&profile, &options, http.for_credentials())
        }
        Identity::Container => credentials::of_container(&options, http.for_credentials())?,
        Identity::Keys | Identity::WebToken | Identity::Instance => {
            let client = builder.clone().with_http_connector(http.for_credentials()).build();
            client.map_err(unusable("S3"))?.credentials().clone()
        }
    };
    builder.with_credentials(credentials).with_http_connector(http).build().map_err(unusable("S3"))
}

/// The file that `gcloud auth application-default login` has written, if there is one.
pub fn gcloud_login() -> Option<PathBuf> {
    let path = std::env::home_dir()?.join(".config/gcloud/application_default_credentials.json");
    path.exists().then_some(path)
}

pub fn names_google_credentials(options: &Options) -> bool {
    use GoogleConfigKey::{ApplicationCredentials, ServiceAccount, ServiceAccountKey};
    keys(options, "GOOGLE_")
        .any(|(key, _)| matches!(key, ServiceAccount | ServiceAccountKey | ApplicationCredentials))
}

pub fn gcs(bucket: &str, options: &Options, host: &Arc<dyn Host>) -> Result<GoogleCloudStorage> {
    check_values(options, &["GOOGLE_BASE_URL"], &["GOOGLE_BEARER_TOKEN"])?;
    let found = names_google_credentials(options) || gcloud_login().is_some();
    require_credentials(found, options, "Set GOOGLE_APPLICATION_CREDENTIALS")?;
    let http = http_client("GCS", &client_options(Cloud::Gcs, options)?, host)?;
    let builder = GoogleCloudStorageBuilder::new().with_retry(no_retries());
    let builder = keys::<GoogleConfigKey>(options, "GOOGLE_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value))
        .with_bucket_name(bucket);
    let client = builder.clone().with_http_connector(http.for_credentials()).build();
    let credentials = client.map_err(unusable("GCS"))?.credentials().clone();
    builder.with_credentials(credentials).with_http_connector(http).build().map_err(unusable("GCS"))
}

pub fn azure(container: &str, options: &Options, host: &Arc<dyn Host>) -> Result<MicrosoftAzure> {
    use AzureConfigKey::{
        AccessKey, AuthorityId, ClientId, ClientSecret, FederatedTokenFile, SasKey, Token,
    };
    check_values(
        options,
        &["AZURE_STORAGE_ENDPOINT", "AZURE_AUTHORITY_HOST"],
        &["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_TOKEN"],
    )?;
    let builder = MicrosoftAzureBuilder::new().with_retry(no_retries());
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
    let http = http_client("Azure", &client_options(Cloud::Azure, options)?, host)?;
    let builder = builder.with_container_name(container);
    let client = builder.clone().with_http_connector(http.for_credentials()).build();
    let credentials = client.map_err(unusable("Azure"))?.credentials().clone();
    builder
        .with_credentials(credentials)
        .with_http_connector(http)
        .build()
        .map_err(unusable("Azure"))
}
