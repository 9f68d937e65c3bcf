//! Sorting the store's failures by what the caller does next.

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

    pub(super) fn is_refusal(&self) -> bool {
        self.kind != ErrorKind::Transient && self.status != 0
    }

    /// Whether the store holds something other than what a request named.
    pub fn is_mismatch(&self) -> bool {
        matches!(self.kind, ErrorKind::Changed | ErrorKind::NotFound)
    }

    /// Whether the same request could succeed later with nothing changed by the caller.
    pub fn may_pass(&self) -> bool {
        matches!(self.kind, ErrorKind::Transient | ErrorKind::Credentials | ErrorKind::Moved)
    }
}
