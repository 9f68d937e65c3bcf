//! Conditions, checksums and tags on a write, and doing without those that a store refuses.

use std::sync::atomic::Ordering::Relaxed;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use super::Quirks;
use crate::origin::uplink::Progress;
use crate::origin::{ErrorKind, Expect, Result, Span, StoreError, Version};

/// What a request carries that the store might not accept.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Manner {
    pub has_conditions: bool,
    /// A CRC32 in place of an MD5.
    pub has_crc: bool,
    pub has_tags: bool,
}

/// In base64. They go in headers, because not every store reads trailers.
pub(super) struct Checksum {
    pub crc32: Option<String>,
    pub md5: Option<String>,
}

impl Manner {
    pub fn if_match(self, expect: Option<&Expect>) -> Option<String> {
        quoted_etag(expect?.version()?).filter(|_| self.has_conditions)
    }

    pub fn if_none_match(self, expect: Option<&Expect>) -> Option<String> {
        (self.has_conditions && expect == Some(&Expect::Nothing)).then(|| "*".to_owned())
    }

    pub async fn checksum(self, span: Option<&Span>, progress: &Progress) -> Result<Checksum> {
        let (pieces, progress) = (span.map(Span::pieces), progress.clone());
        let compute = move || -> std::io::Result<Checksum> {
            let mut crc32 = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc);
            let mut md5 = Md5::new();
            for piece in pieces.into_iter().flatten() {
                progress.mark();
                if self.has_crc { crc32.update(&piece?) } else { md5.update(piece?) }
            }
            Ok(Checksum {
                crc32: self.has_crc.then(|| BASE64_STANDARD.encode((crc32.finalize() as u32).to_be_bytes())),
                md5: (!self.has_crc).then(|| BASE64_STANDARD.encode(md5.finalize())),
            })
        };
        let outcome = tokio::task::spawn_blocking(compute).await.unwrap_or_else(|error| Err(error.into()));
        outcome.map_err(|error| StoreError::new(ErrorKind::Transient, format!("cannot read the staged file: {error}")))
    }

    /// The next manner to try after a refusal.
    fn lessened(self, error: &StoreError) -> Option<Self> {
        let blames = |word| error.message.to_lowercase().contains(word);
        let is_about_tags = error.kind == ErrorKind::Denied || error.kind == ErrorKind::Rejected && blames("tagg");
        if self.has_tags && is_about_tags {
            return Some(Self { has_tags: false, ..self });
        }
        if error.kind != ErrorKind::Rejected {
            return None;
        }
        // Without its condition a write can lose another's, so only a plain refusal of it counts.
        let may_be_the_condition = error.status == 501 || blames("-match") || blames("conditional");
        if self.has_conditions && may_be_the_condition && !(self.has_crc && blames("checksum")) {
            return Some(Self { has_conditions: false, ..self });
        }
        self.has_crc.then_some(Self { has_crc: false, ..self })
    }
}

impl Quirks {
    /// Makes a request in the `wanted` manner, or the nearest one that the store accepts.
    pub(super) async fn negotiate<T, F>(&self, wanted: Manner, request: impl Fn(Manner) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let first = Manner {
            has_conditions: wanted.has_conditions && !self.no_write_conditions.load(Relaxed),
            has_crc: wanted.has_crc && !self.no_crc.load(Relaxed),
            ..wanted
        };
        let mut manner = first;
        let output = loop {
            match request(manner).await {
                Ok(output) => break output,
                Err(error) => manner = manner.lessened(&error).ok_or(error)?,
            }
        };
        if first.has_crc && !manner.has_crc {
            self.no_crc.store(true, Relaxed);
        }
        if first.has_conditions && !manner.has_conditions && !self.no_write_conditions.swap(true, Relaxed) {
            tracing::warn!("the store refuses conditional writes, so the last of two concurrent writers wins");
        }
        if first.has_tags && !manner.has_tags {
            tracing::warn!("an object was saved without its tags; allow s3:PutObjectTagging to keep them");
        }
        Ok(output)
    }
}

pub(super) fn quoted_etag(version: &Version) -> Option<String> {
    (!version.etag.is_empty()).then(|| format!("\"{}\"", version.etag))
}
