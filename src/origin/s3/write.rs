//! Changing the bucket: uploads, copies and deletions.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart, ServerSideEncryption, StorageClass};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};
use md5::{Digest, Md5};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{S3, bare_etag, request};
use crate::origin::{ErrorKind, Expect, Result, Store, StoreError, Upload, Version, Writer};

const MIB: u64 = 1 << 20;
const MAX_PARTS: u64 = 10_000;
const MAX_PART_SIZE: u64 = 5 << 30;
pub const MAX_OBJECT_SIZE: u64 = MAX_PARTS * MAX_PART_SIZE;
const DEFAULT_PART_SIZE: u64 = 16 * MIB;
const PARALLEL_PARTS: usize = 24;
/// Parts are streamed from the disk in pieces of this size, so memory does not depend on the size of a part.
const PIECE: u64 = 256 << 10;
/// How long one request is retried. A writer makes a few calls, and should learn of an outage within a minute.
const LIMIT: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(10);
const KEY_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Adds the settings for new objects to a request.
macro_rules! creating {
    ($store:expr, $operation:ident, $path:expr) => {
        request!($store, $operation)
            .key($store.key($path))
            .set_server_side_encryption($store.config.sse.as_deref().map(ServerSideEncryption::from))
            .set_ssekms_key_id($store.config.sse_kms_key_id.clone())
            .set_storage_class($store.config.storage_class.as_deref().map(StorageClass::from))
    };
}

/// How one attempt at a write goes about it.
struct Manner {
    crc: bool,
    if_match: Option<String>,
    if_none_match: Option<String>,
    /// Stored with the object. It tells our own write from another's when an answer was lost.
    token: String,
}

const TOKEN_FIELD: &str = "weightfs-write";

enum Content<'a> {
    File(&'a Arc<File>),
    Copy(&'a Version),
}

pub(super) struct Writes<'a> {
    pub s3: &'a S3,
    pub store: &'a Store,
}

#[async_trait]
impl Writer for Writes<'_> {
    async fn upload(&self, upload: Upload<'_>) -> Result<Version> {
        let Upload { path, file, size, expect, token, started } = upload;
        self.write(path, &Content::File(file), size, (expect, token), started).await
    }

    async fn copy(&self, from: &Version, to: &str, expect: &Expect) -> Result<Version> {
        // A copy that is repeated after a crash recognises its own result.
        let token = hex::encode(Md5::digest(format!("{}\0{}", from.path, from.tag())));
        self.write(to, &Content::Copy(from), from.size, (expect, &token), &|_| ()).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let delete = || async { Ok(request!(self.s3, delete_object).key(self.s3.key(path)).send().await.map(drop)?) };
        self.store
            .retry(self.first_request_limit(), PATIENCE, delete)
            .await
            .or_else(|e| if e.kind == ErrorKind::NotFound { Ok(()) } else { Err(e) })
    }

    async fn abort_upload(&self, path: &str, id: &str) {
        let abort = || async {
            Ok(request!(self.s3, abort_multipart_upload).key(self.s3.key(path)).upload_id(id).send().await?)
        };
        match self.store.retry(LIMIT / 4, PATIENCE / 4, abort).await {
            Err(error) if error.kind != ErrorKind::NotFound => {
                tracing::warn!(path, id, "parts were left behind: {error}")
            }
            _ => {}
        }
    }
}

impl Writes<'_> {
    /// A writer that ignores failures goes on to its next file, so in a known outage each one is tried only briefly.
    fn first_request_limit(&self) -> Duration {
        LIMIT.saturating_sub(self.store.outage()).max(LIMIT / 4)
    }

    async fn write(
        &self,
        path: &str,
        content: &Content<'_>,
        size: u64,
        (expect, token): (&Expect, &str),
        started: &(dyn Fn(&str) + Sync),
    ) -> Result<Version> {
        let (mut crc, mut conditional) =
            (!self.s3.quirks.no_crc.load(Relaxed), !self.s3.quirks.no_write_conditions.load(Relaxed));
        let etag = loop {
            let (if_match, if_none_match) = match expect {
                Expect::Nothing if conditional => (None, Some("*".to_owned())),
                Expect::Version(old) if conditional && !old.etag.is_empty() => {
                    (Some(format!("\"{}\"", old.etag)), None)
                }
                _ => (None, None),
            };
            let manner = Manner { crc, if_match, if_none_match, token: token.to_owned() };
            let outcome = match content {
                Content::File(file) if size <= self.part_size(size) => self.put(path, file, size, &manner).await,
                Content::Copy(from) if size <= 16 * DEFAULT_PART_SIZE => self.copy_whole(from, path, &manner).await,
                _ => self.write_in_parts(path, content, size, &manner, started).await,
            };
            match outcome {
                Ok(etag) => break etag,
                Err(error) if error.kind == ErrorKind::Rejected => {
                    let blames = |word| error.message.to_lowercase().contains(word);
                    // Without its condition a write can lose another's, so only a plain refusal of it counts.
                    let may_be_the_condition = error.status == 501 || blames("-match") || blames("conditional");
                    match (conditional && may_be_the_condition && !(crc && blames("checksum")), crc) {
                        (true, _) => conditional = false,
                        (_, true) => crc = false,
                        _ => return Err(error),
                    }
                }
                Err(error) if matches!(error.kind, ErrorKind::Changed | ErrorKind::NotFound) => {
                    let changed =
                        StoreError::new(ErrorKind::Changed, format!("{path} was changed meanwhile ({error})"));
                    break self.etag_if_ours(path, token).await?.ok_or(changed)?;
                }
                Err(error) => return Err(error),
            }
        };
        self.s3.quirks.no_crc.store(!crc, Relaxed);
        if !self.s3.quirks.no_write_conditions.swap(!conditional, Relaxed) && !conditional {
            tracing::warn!("the store refuses conditional writes, so the last of two concurrent writers wins");
        }
        if etag.is_empty() {
            return self.store.head(path, LIMIT).await;
        }
        let modified = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64);
        Ok(Version { path: path.to_owned(), size, etag, modified })
    }

    async fn etag_if_ours(&self, path: &str, token: &str) -> Result<Option<String>> {
        let head = || async { Ok(request!(self.s3, head_object).key(self.s3.key(path)).send().await?) };
        match self.store.retry(LIMIT, PATIENCE, head).await {
            Ok(found) => {
                let is_ours = found.metadata().and_then(|fields| fields.get(TOKEN_FIELD)).is_some_and(|t| t == token);
                Ok(is_ours.then(|| bare_etag(found.e_tag())))
            }
            Err(error) if error.may_pass() => Err(error),
            Err(_) => Ok(None),
        }
    }

    fn part_size(&self, size: u64) -> u64 {
        let wanted = self.s3.config.part_size.unwrap_or(DEFAULT_PART_SIZE);
        wanted.max(size.div_ceil(MAX_PARTS).next_multiple_of(MIB)).clamp(5 * MIB, MAX_PART_SIZE)
    }

    async fn put(&self, path: &str, file: &Arc<File>, size: u64, manner: &Manner) -> Result<String> {
        let (crc, md5) = checksum(file, 0..size, manner.crc).await?;
        let put = || async {
            let request = creating!(self.s3, put_object, path)
                .metadata(TOKEN_FIELD, &manner.token)
                .set_if_match(manner.if_match.clone())
                .set_if_none_match(manner.if_none_match.clone())
                .set_checksum_crc32(crc.clone())
                .set_content_md5(md5.clone())
                .content_length(size as i64)
                .body(body(file, 0..size));
            Ok(request.customize().disable_payload_signing().send().await?)
        };
        Ok(bare_etag(self.store.retry(self.first_request_limit(), patience_for(size), put).await?.e_tag()))
    }

    async fn copy_whole(&self, from: &Version, to: &str, manner: &Manner) -> Result<String> {
        let copy = || async {
            let request = creating!(self.s3, copy_object, to)
                .copy_source(self.copy_source(from))
                .set_copy_source_if_match((!from.etag.is_empty()).then(|| format!("\"{}\"", from.etag)))
                .metadata_directive(aws_sdk_s3::types::MetadataDirective::Replace)
                .metadata(TOKEN_FIELD, &manner.token)
                .set_if_match(manner.if_match.clone())
                .set_if_none_match(manner.if_none_match.clone());
            Ok(request.send().await?)
        };
        let output = self.store.retry(self.first_request_limit(), patience_for(from.size / 16), copy).await?;
        Ok(bare_etag(output.copy_object_result().and_then(|result| result.e_tag())))
    }

    async fn write_in_parts(
        &self,
        path: &str,
        content: &Content<'_>,
        size: u64,
        manner: &Manner,
        started: &(dyn Fn(&str) + Sync),
    ) -> Result<String> {
        // Each part's checksum is checked, but none is declared for the whole: some stores then report one in a
        // form that other clients take for corruption.
        let create = || async {
            let request = creating!(self.s3, create_multipart_upload, path).metadata(TOKEN_FIELD, &manner.token);
            Ok(request.send().await?)
        };
        let id = self.store.retry(self.first_request_limit(), PATIENCE, create).await?.upload_id.unwrap_or_default();
        started(&id);
        let part_size = self.part_size(size);
        let outcome = async {
            let parts = stream::iter(0..size.div_ceil(part_size)).map(|index| {
                let range = index * part_size..size.min((index + 1) * part_size);
                self.write_part(path, &id, (index as i32 + 1, range), content, manner)
            });
            let mut parts: Vec<CompletedPart> = parts.buffer_unordered(PARALLEL_PARTS).try_collect().await?;
            parts.sort_by_key(CompletedPart::part_number);
            let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
            let complete = || async {
                let request = request!(self.s3, complete_multipart_upload).key(self.s3.key(path)).upload_id(&id);
                let request =
                    request.set_if_match(manner.if_match.clone()).set_if_none_match(manner.if_none_match.clone());
                Ok(request.multipart_upload(parts.clone()).send().await?)
            };
            Ok(bare_etag(self.store.retry(LIMIT, patience_for(size / 256), complete).await?.e_tag()))
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            self.abort_upload(path, &id).await;
        }
        outcome
    }

    async fn write_part(
        &self,
        path: &str,
        id: &str,
        (number, range): (i32, Range<u64>),
        content: &Content<'_>,
        manner: &Manner,
    ) -> Result<CompletedPart> {
        let (part, length) = (CompletedPart::builder().part_number(number), range.end - range.start);
        match content {
            Content::File(file) => {
                let (crc, md5) = checksum(file, range.clone(), manner.crc).await?;
                let send = || async {
                    let request =
                        request!(self.s3, upload_part).key(self.s3.key(path)).upload_id(id).part_number(number);
                    let request = request.set_checksum_crc32(crc.clone()).set_content_md5(md5.clone());
                    let request = request.content_length(length as i64).body(body(file, range.clone()));
                    Ok(request.customize().disable_payload_signing().send().await?)
                };
                let etag = self.store.retry(LIMIT + patience_for(length), patience_for(length), send).await?.e_tag;
                Ok(part.set_e_tag(etag).build())
            }
            Content::Copy(from) => {
                let copy = || async {
                    let request =
                        request!(self.s3, upload_part_copy).key(self.s3.key(path)).upload_id(id).part_number(number);
                    let request = request
                        .copy_source(self.copy_source(from))
                        .set_copy_source_if_match((!from.etag.is_empty()).then(|| format!("\"{}\"", from.etag)))
                        .copy_source_range(format!("bytes={}-{}", range.start, range.end - 1));
                    Ok(request.send().await?)
                };
                let output = self.store.retry(LIMIT + patience_for(length), patience_for(length), copy).await?;
                Ok(part.set_e_tag(output.copy_part_result.and_then(|result| result.e_tag)).build())
            }
        }
    }

    fn copy_source(&self, from: &Version) -> String {
        format!("{}/{}", self.s3.config.source.bucket, utf8_percent_encode(&self.s3.key(&from.path), KEY_CHARACTERS))
    }
}

/// Allows for a connection that carries only 256 KiB a second.
fn patience_for(bytes: u64) -> Duration {
    PATIENCE + Duration::from_secs(bytes >> 18)
}

fn pieces(file: &Arc<File>, range: Range<u64>) -> impl Iterator<Item = std::io::Result<Vec<u8>>> + use<> {
    let file = file.clone();
    range.clone().step_by(PIECE as usize).map(move |at| {
        let mut piece = vec![0; PIECE.min(range.end - at) as usize];
        file.read_exact_at(&mut piece, at).map(|()| piece)
    })
}

fn body(file: &Arc<File>, range: Range<u64>) -> ByteStream {
    let frames = pieces(file, range).map(|piece| piece.map(|piece| hyper::body::Frame::data(Bytes::from(piece))));
    ByteStream::from_body_1_x(http_body_util::StreamBody::new(stream::iter(frames)))
}

/// Returns a CRC32 or an MD5, in base64. They go in headers, because not every store reads trailers.
async fn checksum(file: &Arc<File>, range: Range<u64>, crc: bool) -> Result<(Option<String>, Option<String>)> {
    let pieces = pieces(file, range);
    let compute = move || -> std::io::Result<_> {
        let (mut crc32, mut md5) = (crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc), Md5::new());
        for piece in pieces {
            if crc { crc32.update(&piece?) } else { md5.update(piece?) }
        }
        let crc32 = crc.then(|| BASE64_STANDARD.encode((crc32.finalize() as u32).to_be_bytes()));
        Ok((crc32, (!crc).then(|| BASE64_STANDARD.encode(md5.finalize()))))
    };
    let outcome = tokio::task::spawn_blocking(compute).await.unwrap_or_else(|error| Err(error.into()));
    outcome.map_err(|error| StoreError::new(ErrorKind::Transient, format!("cannot read the staged file: {error}")))
}
