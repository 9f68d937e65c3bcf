//! Changing the bucket: uploads, copies and deletions.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, MetadataDirective, TaggingDirective};
use bytes::Bytes;
use futures::stream;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::manner::{Manner, quoted_etag};
use super::properties::creating;
use super::{S3, bare_etag, request};
use crate::origin::uplink::Progress;
use crate::origin::{
    ErrorKind, MAX_PARTS, Part, PartSource, Properties, Result, Span, Store, StoreError, Target, Version, Writer,
    Written,
};

const MIB: u64 = 1 << 20;
const MAX_PART_SIZE: u64 = 5 << 30;
pub const MAX_OBJECT_SIZE: u64 = MAX_PARTS * MAX_PART_SIZE;
const DEFAULT_PART_SIZE: u64 = 16 * MIB;
/// Nobody waits for an abort, and a lifecycle rule can make up for one that fails.
const ABORT_LIMIT: Duration = Duration::from_secs(3);
const KEY_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Writes<'a> {
    pub s3: &'a S3,
    pub store: &'a Store,
}

#[async_trait]
impl Writer for Writes<'_> {
    fn part_size(&self, size: u64) -> u64 {
        let wanted = self.s3.config.part_size.unwrap_or(DEFAULT_PART_SIZE);
        wanted.max(size.div_ceil(MAX_PARTS).next_multiple_of(MIB)).clamp(5 * MIB, MAX_PART_SIZE)
    }

    async fn written_at(&self, path: &str) -> Result<Option<Written>> {
        self.read_token(path).await
    }

    async fn properties(&self, path: &str) -> Result<Properties> {
        self.read_properties(path).await
    }

    async fn put(&self, target: Target<'_>, content: Option<Span>) -> Result<Version> {
        let content = content.as_ref();
        let size = content.map_or(0, Span::length);
        let attempt = |manner: Manner, progress| async move {
            let checksum = manner.checksum(content, &progress).await?;
            let request = creating!(self.s3, put_object, target, manner)
                .set_if_match(manner.if_match(target.expect))
                .set_if_none_match(manner.if_none_match(target.expect))
                .set_checksum_crc32(checksum.crc32)
                .set_content_md5(checksum.md5)
                .content_length(size as i64)
                .body(body(content, progress));
            Ok(request.customize().disable_payload_signing().send().await?)
        };
        let wanted = Manner { has_conditions: target.expect.is_some(), has_crc: true, has_tags: has_tags(target) };
        let put = |manner| self.store.retry_while_moving(size, move |progress| attempt(manner, progress));
        let output = self.s3.quirks.negotiate(wanted, put).await?;
        self.version(target, size, bare_etag(output.e_tag())).await
    }

    /// The store copies the tags itself.
    async fn copy(&self, from: &Version, target: Target<'_>) -> Result<Version> {
        let attempt = |manner: Manner| async move {
            let request = creating!(self.s3, copy_object, target, Manner::default())
                .set_tagging_directive((!manner.has_tags).then_some(TaggingDirective::Replace))
                .copy_source(self.copy_source(from))
                .set_copy_source_if_match(quoted_etag(from))
                .metadata_directive(MetadataDirective::Replace)
                .set_if_match(manner.if_match(target.expect))
                .set_if_none_match(manner.if_none_match(target.expect));
            Ok(bare_etag(request.send().await?.copy_object_result().and_then(|result| result.e_tag())))
        };
        self.assemble(target, from.size, true, attempt).await
    }

    /// Each part's checksum is checked, but none is declared for the whole: some stores then report one in a form
    /// that other clients take for corruption.
    async fn begin(&self, target: Target<'_>) -> Result<String> {
        let attempt =
            |manner| async move { Ok(creating!(self.s3, create_multipart_upload, target, manner).send().await?) };
        let wanted = Manner { has_tags: has_tags(target), ..Manner::default() };
        let begin = |manner| self.store.retry_change(move || attempt(manner));
        Ok(self.s3.quirks.negotiate(wanted, begin).await?.upload_id.unwrap_or_default())
    }

    async fn send_part(&self, path: &str, upload: &str, index: u64, source: PartSource<'_>) -> Result<Part> {
        let number = index as i32 + 1;
        let etag = match source {
            PartSource::File(span) => self.upload_part(path, upload, number, &span).await?,
            PartSource::Object(from, bytes) => self.copy_part(path, upload, number, from, &bytes).await?,
        };
        Ok(Part { index, etag })
    }

    async fn complete(&self, target: Target<'_>, upload: &str, parts: &[Part], size: u64) -> Result<Version> {
        let receipt = |part: &Part| {
            CompletedPart::builder().part_number(part.index as i32 + 1).set_e_tag(part.etag.clone()).build()
        };
        let receipts =
            &CompletedMultipartUpload::builder().set_parts(Some(parts.iter().map(receipt).collect())).build();
        let attempt = |manner: Manner| async move {
            let request = request!(self.s3, complete_multipart_upload)
                .key(self.s3.key(target.path))
                .upload_id(upload)
                .set_if_match(manner.if_match(target.expect))
                .set_if_none_match(manner.if_none_match(target.expect))
                .multipart_upload(receipts.clone());
            Ok(bare_etag(request.send().await?.e_tag()))
        };
        self.assemble(target, size, false, attempt).await
    }

    async fn abort(&self, path: &str, upload: &str) {
        let abort = || async {
            Ok(request!(self.s3, abort_multipart_upload).key(self.s3.key(path)).upload_id(upload).send().await?)
        };
        match self.store.retry(ABORT_LIMIT, ABORT_LIMIT, abort).await {
            Err(error) if error.kind != ErrorKind::NotFound => {
                tracing::warn!(path, upload, "parts were left behind: {error}")
            }
            _ => {}
        }
    }

    /// Many stores ignore a condition on a delete, so each attempt also looks first.
    async fn delete(&self, version: &Version) -> Result<()> {
        let no_conditions = &self.s3.quirks.no_delete_conditions;
        let attempt = || async {
            if !self.s3.head(&version.path).await?.same_content(version) {
                return Err(StoreError::new(ErrorKind::Changed, format!("{} was changed meanwhile", version.path)));
            }
            let condition = quoted_etag(version).filter(|_| !no_conditions.load(Relaxed));
            let error = match self.delete_object(&version.path, condition.clone()).await {
                // Another request is at work on the key.
                Err(error) if error.status == 409 => return Err(StoreError::new(ErrorKind::Transient, error.message)),
                Err(error) if condition.is_some() && matches!(error.kind, ErrorKind::Rejected | ErrorKind::Changed) => {
                    error
                }
                outcome => return outcome,
            };
            if !self.s3.head(&version.path).await?.same_content(version) {
                return Err(error);
            }
            // The object is the one that was named, so it is the condition that the store cannot take.
            self.delete_object(&version.path, None).await?;
            no_conditions.store(true, Relaxed);
            Ok(())
        };
        unless_missing(self.store.retry_change(attempt).await)
    }

    async fn delete_marker(&self, path: &str) -> Result<()> {
        unless_missing(self.store.retry_change(|| self.delete_object(path, None)).await)
    }
}

impl Writes<'_> {
    /// `attempt` returns the new object's ETag.
    async fn assemble<F>(
        &self,
        target: Target<'_>,
        size: u64,
        has_tags: bool,
        attempt: impl Fn(Manner) -> F,
    ) -> Result<Version>
    where
        F: Future<Output = Result<String>>,
    {
        let landed = || async {
            let written = self.read_token(target.path).await?;
            let is_new = |found: &Written| !target.expect.is_some_and(|old| old.is_met_by(Some(&found.version)));
            let ours = written.filter(|found| found.token.as_deref() == Some(target.token) && is_new(found));
            Ok(ours.map(|found| found.version.etag))
        };
        let wanted = Manner { has_conditions: target.expect.is_some(), has_crc: false, has_tags };
        let attempt = &attempt;
        let request = |manner| self.store.await_assembly(move || attempt(manner), landed);
        let etag = self.s3.quirks.negotiate(wanted, request).await?;
        self.version(target, size, etag).await
    }

    async fn version(&self, target: Target<'_>, size: u64, etag: String) -> Result<Version> {
        if !etag.is_empty() {
            let modified = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64);
            return Ok(Version { path: target.path.to_owned(), size, etag, modified });
        }
        // Our bytes are cached under the answer, so it must not be the version of whoever wrote next.
        let is_ours = |found: &Written| found.token.as_deref().is_none_or(|token| token == target.token);
        match self.read_token(target.path).await?.filter(is_ours) {
            Some(found) if found.version.size == size => Ok(found.version),
            _ => Err(StoreError::new(ErrorKind::Changed, format!("{} was replaced at once", target.path))),
        }
    }

    async fn upload_part(&self, path: &str, upload: &str, number: i32, span: &Span) -> Result<Option<String>> {
        let attempt = |manner: Manner, progress| async move {
            let checksum = manner.checksum(Some(span), &progress).await?;
            let request = request!(self.s3, upload_part)
                .key(self.s3.key(path))
                .upload_id(upload)
                .part_number(number)
                .set_checksum_crc32(checksum.crc32)
                .set_content_md5(checksum.md5)
                .content_length(span.length() as i64)
                .body(body(Some(span), progress));
            Ok(request.customize().disable_payload_signing().send().await?)
        };
        let send = |manner| self.store.retry_while_moving(span.length(), move |progress| attempt(manner, progress));
        Ok(self.s3.quirks.negotiate(Manner { has_crc: true, ..Manner::default() }, send).await?.e_tag)
    }

    async fn copy_part(
        &self,
        path: &str,
        upload: &str,
        number: i32,
        from: &Version,
        bytes: &Range<u64>,
    ) -> Result<Option<String>> {
        let attempt = || async {
            let request = request!(self.s3, upload_part_copy)
                .key(self.s3.key(path))
                .upload_id(upload)
                .part_number(number)
                .copy_source(self.copy_source(from))
                .set_copy_source_if_match(quoted_etag(from))
                .copy_source_range(format!("bytes={}-{}", bytes.start, bytes.end - 1));
            Ok(request.send().await?.copy_part_result.and_then(|result| result.e_tag))
        };
        let is_store_there = || async { self.read_token(&from.path).await.map(|_| None) };
        self.store.await_assembly(attempt, is_store_there).await
    }

    async fn delete_object(&self, path: &str, if_match: Option<String>) -> Result<()> {
        request!(self.s3, delete_object).key(self.s3.key(path)).set_if_match(if_match).send().await?;
        Ok(())
    }

    fn copy_source(&self, from: &Version) -> String {
        format!("{}/{}", self.s3.config.source.bucket, utf8_percent_encode(&self.s3.key(&from.path), KEY_CHARACTERS))
    }
}

fn has_tags(target: Target<'_>) -> bool {
    !target.properties.tags.is_empty()
}

fn unless_missing(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn body(span: Option<&Span>, progress: Progress) -> ByteStream {
    let frames = span.map(Span::pieces).into_iter().flatten().map(move |piece| {
        progress.mark();
        piece.map(|piece| hyper::body::Frame::data(Bytes::from(piece)))
    });
    ByteStream::from_body_1_x(http_body_util::StreamBody::new(stream::iter(frames)))
}
