//! Sorting the store's failures by what the caller does next.

use std::error::Error;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// Worth another attempt.
    Transient,
    NotFound,
    NoBucket,
    /// The credentials are good but lack the right.
    Denied,
    /// The credentials are missing, wrong or expired. Fresh ones may help.
    Credentials,
    /// The object is no longer the version that was asked for.
    Changed,
    Archived,
    /// The bucket lives in another region.
    Moved,
    /// The store does not accept the request as it is.
    Rejected,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub kind: ErrorKind,
    pub message: String,
    /// The HTTP status, or 0 if there was no answer.
    pub(super) status: u16,
    pub(super) region: Option<String>,
}

pub type Result<T> = std::result::Result<T, StoreError>;

impl StoreError {
    pub fn new(kind: ErrorKind, message: impl AsRef<str>) -> Self {
        Self { kind, message: printable(message.as_ref()).chars().take(400).collect(), status: 0, region: None }
    }

    pub(super) fn broken(error: &(dyn Error + 'static)) -> Self {
        if causes(error).any(|cause| cause.is::<CredentialsError>()) {
            return Self::new(ErrorKind::Credentials, format!("no usable credentials: {}", innermost(error)));
        }
        Self::new(ErrorKind::Transient, innermost(error))
    }

    /// Whether the same request could succeed later with nothing changed by the caller.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind, ErrorKind::Transient | ErrorKind::Credentials | ErrorKind::Moved)
    }
}

impl<E: ProvideErrorMetadata + Error + 'static> From<SdkError<E, HttpResponse>> for StoreError {
    fn from(error: SdkError<E, HttpResponse>) -> Self {
        let SdkError::ServiceError(failure) = &error else { return Self::broken(&error) };
        let (status, code) = (failure.raw().status().as_u16(), error.code().unwrap_or_default());
        let kind = match (status, code) {
            (_, "NoSuchBucket") => ErrorKind::NoBucket,
            (_, "InvalidObjectState") => ErrorKind::Archived,
            (_, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired" | "RequestTimeTooSkewed")
            | (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidTokenId")
            | (401, _) => ErrorKind::Credentials,
            (301 | 307, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
                ErrorKind::Moved
            }
            (_, "RequestTimeout" | "SlowDown" | "BadDigest" | "IncompleteBody" | "OperationAborted") => {
                ErrorKind::Transient
            }
            (403, _) => ErrorKind::Denied,
            // A page with no S3 code is from a proxy in front of the store. The answer to HEAD has no page at all.
            (404, "") if failure.raw().body().bytes().is_some_and(|page| !page.is_empty()) => ErrorKind::Transient,
            (404, _) => ErrorKind::NotFound,
            (409 | 412 | 416, _) => ErrorKind::Changed,
            (501, _) => ErrorKind::Rejected,
            (200..=299 | 408 | 429 | 500.., _) => ErrorKind::Transient,
            _ => ErrorKind::Rejected,
        };
        let message = format!("the store answered {status} {code} {}", error.message().unwrap_or_default());
        // Stores without the header name the region last, in quotes, in their message.
        let quoted = || error.message()?.rsplit('\'').nth(1).filter(|_| kind == ErrorKind::Moved);
        let region = failure.raw().headers().get("x-amz-bucket-region").or_else(quoted).map(str::to_owned);
        Self { status, region, ..Self::new(kind, message.trim_end()) }
    }
}

fn causes<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The SDK's outer errors only name its own layers.
pub(super) fn innermost(error: &(dyn Error + 'static)) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
