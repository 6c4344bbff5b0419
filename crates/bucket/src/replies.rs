//! What the status, the headers and the error code of an HTTP reply mean to mica.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use mica_store::bucket::BucketError;
use serde::Deserialize;

/// S3 and Azure refuse a signature whose time is this far off.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(15 * 60);
/// A longer pause would keep cold reads waiting after the store has recovered.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Error codes after which the same request may succeed, whatever the status is.
const TRANSIENT_CODES: [&str; 16] = [
    "BadDigest",
    "ClientDisconnect",
    "IDPCommunicationError",
    "IncompleteBody",
    "KMS.DependencyTimeoutException",
    "KMS.KMSInternalException",
    "KMS.KeyUnavailableException",
    "KMS.ThrottlingException",
    "OperationAborted",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequests",
    "XAmzContentSHA256Mismatch",
];

/// A reply that is not a success.
pub struct ErrorReply<'a> {
    status: StatusCode,
    headers: &'a HeaderMap,
    code: Option<String>,
    now: SystemTime,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: Option<String>,
    /// STS wraps its error in another element.
    error: Option<Box<ErrorBody>>,
}

impl<'a> ErrorReply<'a> {
    pub fn new(status: StatusCode, headers: &'a HeaderMap, body: &[u8], now: SystemTime) -> Self {
        let in_body = quick_xml::de::from_reader::<_, ErrorBody>(body).ok();
        // The reply to a HEAD request has no body.
        let in_header =
            || header(headers, "x-ms-error-code").or(header(headers, "x-minio-error-code"));
        let code = in_body
            .and_then(|body| body.code.or_else(|| body.error?.code))
            .or_else(|| in_header().map(String::from));
        Self { status, headers, code: code.filter(|code| is_word(code)), now }
    }

    /// Returns the status and the code, such as "HTTP 400 IncompleteBody".
    pub fn detail(&self) -> String {
        let code = self.code.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
        format!("HTTP {}{code}", self.status.as_u16())
    }

    fn is_transient(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 409 | 429 | 499..)
            || self.code.as_deref().is_some_and(|code| TRANSIENT_CODES.contains(&code))
    }

    fn date(&self) -> Option<SystemTime> {
        httpdate::parse_http_date(header(self.headers, "date")?).ok()
    }

    /// The error for a signature that was refused because this machine's clock is wrong.
    fn skewed_clock(&self) -> Option<BucketError> {
        let skew =
            |date: SystemTime| date.duration_since(self.now).unwrap_or_else(|it| it.duration());
        let is_skewed = self.code.as_deref() == Some("RequestTimeTooSkewed")
            || self.status == StatusCode::FORBIDDEN
                && self.date().is_some_and(|date| skew(date) >= MAX_CLOCK_SKEW);
        is_skewed.then(|| {
            BucketError::Denied(format!(
                "refused the request, because this machine's clock differs too much from the server's ({}). Set the clock, for example with NTP.",
                self.detail()
            ))
        })
    }

    /// How long the server asks to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        let text = header(self.headers, "retry-after").filter(|_| self.is_transient())?;
        let until_date = || {
            httpdate::parse_http_date(text)
                .ok()?
                .duration_since(self.date().unwrap_or(self.now))
                .ok()
        };
        Some(text.parse().ok().map(Duration::from_secs).or_else(until_date)?.min(MAX_RETRY_AFTER))
    }

    pub fn of_store(&self) -> BucketError {
        let (detail, code) = (self.detail(), self.code.as_deref().unwrap_or_default());
        let region = header(self.headers, "x-amz-bucket-region").filter(|region| is_word(region));
        match (self.status.as_u16(), code) {
            (_, "NoSuchBucket" | "ContainerNotFound") => BucketError::NoBucket,
            (_, "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated") => {
                BucketError::Rejected(format!(
                    "has the object in an archive storage class ({detail}). Copy it back to a class that can be read at once, and remove the lifecycle rule."
                ))
            }
            _ if self.is_transient() => BucketError::unavailable(&detail),
            _ if code.starts_with("KMS.") => BucketError::Denied(format!(
                "cannot use its KMS key ({detail}). Check that the key exists and is enabled, and that the credentials have kms:GenerateDataKey and kms:Decrypt for it."
            )),
            _ if let Some(error) = self.skewed_clock() => error,
            (_, "ExpiredToken" | "TokenRefreshRequired") => BucketError::Denied(format!(
                "refused the credentials, because their session token has expired ({detail}). Renew it, or use a role."
            )),
            (404, _) => BucketError::NotFound,
            (401 | 403, _) => BucketError::denied(&detail),
            (301, _) | (_, "AuthorizationHeaderMalformed") => BucketError::Rejected(format!(
                "is in another region ({detail}). Set AWS_REGION to {}.",
                region.unwrap_or("the bucket's")
            )),
            _ => BucketError::rejected(&detail),
        }
    }

    /// A credential service's 404 says nothing about any object. The metadata service answers so until a role is attached.
    pub fn of_credential_service(&self, host: &str) -> BucketError {
        let message = format!(
            "cannot be used, because the credential service at {host} gave no credentials ({}). Check the role, and that this identity may assume it.",
            self.detail()
        );
        if self.is_transient() || self.status == StatusCode::NOT_FOUND {
            BucketError::Unavailable(message)
        } else {
            self.skewed_clock().unwrap_or(BucketError::Denied(message))
        }
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Nothing else of a reply is shown, since it may echo a secret.
fn is_word(text: &str) -> bool {
    (1..64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
}

/// Whether the object has to be restored before it can be read. GCS's archive class and Glacier
/// Instant Retrieval can be read at once.
pub fn is_archived(headers: &HeaderMap) -> bool {
    let is_offline = |name| {
        let class = header(headers, name).unwrap_or_default().to_ascii_uppercase();
        class == "GLACIER" || class.contains("ARCHIVE")
    };
    ["x-amz-storage-class", "x-amz-archive-status", "x-ms-access-tier"].into_iter().any(is_offline)
}

/// Whether the body of an S3 listing says that it is the last page. `object_store` goes by the
/// token alone, so it would take a truncated page without one for the whole listing.
pub fn is_last_page(body: &[u8]) -> Result<bool, BucketError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listing {
        is_truncated: Option<bool>,
        #[serde(default)]
        next_continuation_token: String,
    }
    let listing: Listing = quick_xml::de::from_reader(body).map_err(|_| not_an_object_store())?;
    if listing.is_truncated == Some(true) && listing.next_continuation_token.is_empty() {
        return Err(BucketError::Rejected(
            "cuts a listing short, and gives no token to continue it. Use a store that supports ListObjectsV2.".into(),
        ));
    }
    Ok(listing.is_truncated == Some(false))
}

pub fn not_an_object_store() -> BucketError {
    BucketError::rejected("the answer is not an object store's")
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: &str = "Tue, 01 Jan 2030 12:00:00 GMT";

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    fn failure<'a>(status: u16, code: &str, headers: &'a HeaderMap) -> ErrorReply<'a> {
        let body = format!("<?xml version='1.0'?><Error><Code>{code}</Code><Key>k</Key></Error>");
        let now = httpdate::parse_http_date(NOW).unwrap();
        ErrorReply::new(StatusCode::from_u16(status).unwrap(), headers, body.as_bytes(), now)
    }

    #[test]
    fn code_is_found_at_the_top_of_the_body_or_nested() {
        let none = HeaderMap::new();
        assert_eq!(failure(400, "SlowDown", &none).detail(), "HTTP 400 SlowDown");
        let sts = b"<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>";
        let nested = ErrorReply::new(StatusCode::BAD_REQUEST, &none, sts, SystemTime::UNIX_EPOCH);
        assert_eq!(nested.detail(), "HTTP 400 Throttling");
    }

    #[test]
    fn only_the_stores_own_404_is_a_missing_object() {
        let none = HeaderMap::new();
        assert_eq!(failure(404, "NoSuchKey", &none).of_store(), BucketError::NotFound);
        assert!(matches!(
            failure(404, "KMS.NotFoundException", &none).of_store(),
            BucketError::Denied(_)
        ));
        assert!(matches!(
            failure(404, "", &none).of_credential_service("sts"),
            BucketError::Unavailable(_)
        ));
        let azure = headers(&[("x-ms-error-code", "ContainerNotFound")]);
        let head = ErrorReply::new(StatusCode::NOT_FOUND, &azure, b"", SystemTime::UNIX_EPOCH);
        assert_eq!(head.of_store(), BucketError::NoBucket);
    }

    #[test]
    fn refusal_blames_the_clock_only_if_it_is_far_off() {
        let blames_clock = |date| {
            failure(403, "", &headers(&[("date", date)])).of_store().to_string().contains("clock")
        };
        assert!(!blames_clock("Tue, 01 Jan 2030 12:14:00 GMT"));
        assert!(blames_clock("Tue, 01 Jan 2030 12:16:00 GMT"));
        assert!(blames_clock("Tue, 01 Jan 2030 11:44:00 GMT"));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_capped() {
        for (text, seconds) in [
            ("7", Some(7)),
            ("Tue, 01 Jan 2030 12:00:30 GMT", Some(30)),
            ("18446744073709551615", Some(60)),
            ("Tue, 01 Jan 2030 11:00:00 GMT", None),
            ("soon", None),
        ] {
            let found = failure(503, "", &headers(&[("retry-after", text)])).retry_after();
            assert_eq!(found, seconds.map(Duration::from_secs), "{text}");
        }
    }

    #[test]
    fn classes_that_can_be_read_at_once_are_not_archived() {
        for (name, class, expected) in [
            ("x-amz-storage-class", "GLACIER", true),
            ("x-amz-storage-class", "DEEP_ARCHIVE", true),
            ("x-amz-archive-status", "ARCHIVE_ACCESS", true),
            ("x-ms-access-tier", "Archive", true),
            ("x-amz-storage-class", "GLACIER_IR", false),
            ("x-goog-storage-class", "ARCHIVE", false),
            ("x-ms-access-tier", "Cold", false),
        ] {
            assert_eq!(is_archived(&headers(&[(name, class)])), expected, "{class}");
        }
    }
}
