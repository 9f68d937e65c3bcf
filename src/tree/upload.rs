//! Making one object in the store, from a staged file or from another object.

use std::fs::File;
use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};
use md5::{Digest, Md5};

use super::Tree;
use super::early::{EarlyPart, EarlyParts};
use super::multipart::{Heritage, Multipart};
use crate::origin::{ErrorKind, Expect, Part, PartSource, Result, Span, StoreError, Target, Version, Written};

/// A larger object is copied in parts, which the store works on side by side.
const LARGEST_WHOLE_COPY: u64 = 256 << 20;
/// A body this small does not wait its turn behind the parts of large files.
const SMALL_BODY: u64 = 1 << 20;
/// Each further attempt follows an answer that was lost, or an upload that the store has forgotten.
const ATTEMPTS: usize = 3;

/// The bytes of an object to be.
pub(super) struct Content<'a> {
    /// With none, all of them come from `base`.
    pub file: Option<&'a Arc<File>>,
    pub size: u64,
    pub base: Option<&'a Version>,
    /// The bytes below this are the same in `base`.
    pub unchanged_to: u64,
    pub heritage: &'a Arc<Heritage>,
    /// The same whenever the same bytes are sent again.
    pub token: &'a str,
    /// What the tokens of the same file's earlier bytes begin with.
    pub lineage: Option<&'a str>,
}

impl Tree {
    pub(super) async fn copy(&self, from: &Version, to: &str, expect: &Expect) -> Result<Version> {
        let token = copy_lineage(&from.path) + &hex::encode(Md5::digest(from.tag()));
        let content = Content {
            file: None,
            size: from.size,
            base: Some(from),
            unchanged_to: from.size,
            heritage: &Arc::default(),
            token: &token,
            lineage: None,
        };
        self.make_object(&content, EarlyParts::default(), to, expect).await
    }

    /// Fails with `Changed` if someone else's object is in the way, or the object to be copied has gone.
    pub(super) async fn make_object(
        &self,
        content: &Content<'_>,
        mut early: EarlyParts,
        path: &str,
        expect: &Expect,
    ) -> Result<Version> {
        let mut expect = expect.clone();
        let mut attempts = 0;
        loop {
            attempts += 1;
            let had_early_parts = early.upload().is_some();
            let copied_parts = self.data.store.writer()?.copies_parts();
            let error = match self.send(content, std::mem::take(&mut early), path, &expect).await {
                Err(error) if error.is_mismatch() => error,
                Err(error) if error.kind == ErrorKind::Rejected && had_early_parts => continue,
                // The store has refused one way of copying, and may take the other.
                Err(_) if copied_parts != self.data.store.writer()?.copies_parts() && attempts < ATTEMPTS => continue,
                outcome => return outcome,
            };
            let written = match self.data.store.writer()?.written_at(path).await {
                Err(error) if error.may_pass() => return Err(error),
                outcome => outcome.unwrap_or(None),
            };
            let is_earlier_edition = |token: &str| content.lineage.is_some_and(|lineage| token.starts_with(lineage));
            let is_as_expected = expect.is_met_by(written.as_ref().map(|written| &written.version));
            match written {
                _ if is_as_expected && content.file.is_some() && attempts < ATTEMPTS => {}
                Some(Written { version, token: Some(token) })
                    if token == content.token && version.size == content.size =>
                {
                    return Ok(version);
                }
                Some(Written { version, token: Some(token) }) if is_earlier_edition(&token) && attempts < ATTEMPTS => {
                    expect = Expect::Version(version);
                }
                _ => {
                    return Err(StoreError::new(ErrorKind::Changed, format!("{path} was changed meanwhile ({error})")));
                }
            }
        }
    }

    async fn send(&self, content: &Content<'_>, mut early: EarlyParts, path: &str, expect: &Expect) -> Result<Version> {
        let Content { size, base, token, .. } = *content;
        let writer = self.data.store.writer()?;
        let properties = content.heritage.get(&self.data.store, base).await?;
        let target = Target { path, expect: Some(expect), token, properties };
        let part_size = self.data.store.config().part_size_for(size);
        let fits = |upload: &Arc<Multipart>| {
            upload.path == path && upload.token == token && upload.part_size >= part_size && upload.part_size <= size
        };
        if !early.upload().is_some_and(fits) {
            early = EarlyParts::default();
        }
        match (content.file, base) {
            (None, Some(base)) if size <= LARGEST_WHOLE_COPY || !writer.copies_parts() => {
                return writer.copy(base, target).await;
            }
            (Some(file), _) if size <= part_size && early.upload().is_none() => {
                let _turn = if size > SMALL_BODY { self.uplink.turn().await } else { None };
                return writer.put(target, Some(Span { file: file.clone(), bytes: 0..size })).await;
            }
            _ => {}
        }
        let upload = match early.upload() {
            Some(upload) => upload.clone(),
            None => Multipart::new(&self.uplink, path, token, part_size, content.heritage, base),
        };
        upload.id().await?;
        let parts = stream::iter(0..size.div_ceil(upload.part_size));
        let parts = parts.map(|index| send_part(&upload, index, content, early.take(index)));
        let parts = parts.buffer_unordered(self.uplink.parts_at_once).try_collect().await?;
        upload.complete(target, parts, size).await
    }
}

/// What the tokens of all copies of the objects at `path` begin with.
pub(super) fn copy_lineage(path: &str) -> String {
    format!("{}-", hex::encode(Md5::digest(path)))
}

async fn send_part(upload: &Multipart, index: u64, content: &Content<'_>, early: Option<EarlyPart>) -> Result<Part> {
    if let Some(early) = early
        && let Some(part) = early.outcome().await
    {
        return Ok(part);
    }
    let bytes = upload.bytes_of(index, content.size);
    let from_file = |file: &Arc<File>| PartSource::File(Span { file: file.clone(), bytes: bytes.clone() });
    let from_base = |base| PartSource::Object(base, bytes.clone());
    match (content.file, content.base) {
        // Without an ETag, nothing would tie the copy to the base's version.
        (Some(file), Some(base)) if bytes.end <= content.unchanged_to && !base.etag.is_empty() => {
            match upload.send(index, from_base(base)).await {
                Err(error) if !error.may_pass() => upload.send(index, from_file(file)).await,
                outcome => outcome,
            }
        }
        (Some(file), _) => upload.send(index, from_file(file)).await,
        (None, Some(base)) => upload.send(index, from_base(base)).await,
        (None, None) => Err(StoreError::new(ErrorKind::Rejected, "the object has no source")),
    }
}
