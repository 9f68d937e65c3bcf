//! One ranged read of one version, which may no longer be the newest.

use std::ops::Range;
use std::sync::atomic::Ordering;

use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::types::EncodingType;
use futures::stream::{self, StreamExt};

use super::{S3, bare_etag, list, request};
use crate::origin::{Body, ErrorKind, Result, StoreError, Version};

impl S3 {
    pub(super) async fn get_current_or_older(&self, version: &Version, range: &Range<u64>) -> Result<Body> {
        let error = match self.get_exactly(version, range, None).await {
            Err(error) if error.is_mismatch() => error,
            outcome => return outcome,
        };
        let changed =
            StoreError::new(ErrorKind::Changed, format!("{} was replaced or deleted ({error})", version.path));
        let older = async { self.get_exactly(version, range, Some(self.find_version_id(version).await?)).await };
        older.await.map_err(|error| if error.may_pass() { error } else { changed })
    }

    async fn get_exactly(&self, version: &Version, range: &Range<u64>, id: Option<String>) -> Result<Body> {
        let condition = !self.quirks.no_read_conditions.load(Ordering::Relaxed) && !version.etag.is_empty();
        let request = request!(self, get_object)
            .key(self.key(&version.path))
            .range(format!("bytes={}-{}", range.start, range.end - 1))
            .set_version_id(id.clone());
        let conditional = request.clone().set_if_match(condition.then(|| format!("\"{}\"", version.etag)));
        let output = match conditional.send().await.map_err(StoreError::from) {
            // A weak or oddly quoted ETag never matches itself. The answer is checked in any case.
            Err(error) if condition && error.status == 412 => {
                let output = request.send().await?;
                check_response(version, range, &output)?;
                self.quirks.no_read_conditions.store(true, Ordering::Relaxed);
                output
            }
            outcome => outcome?,
        };
        let offset = check_response(version, range, &output)?;
        let is_superseded = id.is_some();
        if let Some(id) = output.version_id().filter(|id| *id != "null").map(str::to_owned).or(id) {
            self.version_ids.insert(version.identity(), id);
        }
        let pieces = stream::try_unfold(output.body, async |mut body| {
            let piece = body.try_next().await.map_err(|error| StoreError::broken(&error))?;
            Ok(piece.map(|piece| (piece, body)))
        });
        Ok(Body { offset, pieces: pieces.boxed(), is_superseded })
    }

    async fn find_version_id(&self, version: &Version) -> Result<String> {
        if let Some(id) = self.version_ids.get(&version.identity()) {
            return Ok(id);
        }
        let key = self.key(&version.path);
        let listing = request!(self, list_object_versions).prefix(&key).encoding_type(EncodingType::Url).send().await;
        let output = listing.map_err(StoreError::from).map_err(|error| match error.status {
            // A store that knows nothing of versions may answer with a plain listing, however often it is asked.
            200 => StoreError::new(ErrorKind::NotFound, "the store does not list versions"),
            _ => error,
        })?;
        let is_key = |found: &str| found == key || list::decode_key(found).is_some_and(|found| found == key);
        let mut versions = output.versions().iter().filter(|old| old.key().is_some_and(is_key));
        let found =
            versions.find(|old| bare_etag(old.e_tag()) == version.etag && old.size() == Some(version.size as i64));
        let id = found.and_then(|old| old.version_id()).map(str::to_owned);
        id.ok_or_else(|| StoreError::new(ErrorKind::NotFound, "the bucket keeps no such version"))
    }
}

/// Makes sure that a response is of the right version, since stores may ignore both `If-Match` and `Range`.
fn check_response(version: &Version, range: &Range<u64>, output: &GetObjectOutput) -> Result<u64> {
    let (offset, size) = match output.content_range() {
        None => (0, output.content_length().map(|length| length as u64)),
        Some(text) => {
            let first = text.strip_prefix("bytes ").and_then(|text| text.split_once('-')?.0.parse().ok());
            let first = first.filter(|&first| first <= range.start);
            let wrong = || StoreError::new(ErrorKind::Transient, format!("the store sent the wrong range, {text}"));
            (first.ok_or_else(wrong)?, text.rsplit_once('/').and_then(|(_, size)| size.parse().ok()))
        }
    };
    let etag = bare_etag(output.e_tag());
    let is_same = match etag.is_empty() || version.etag.is_empty() {
        false => etag == version.etag,
        true => output.last_modified().is_none_or(|at| at.secs() == version.modified),
    };
    if !is_same || size.is_some_and(|size| size != version.size) {
        return Err(StoreError::new(ErrorKind::Changed, "the store sent another version"));
    }
    if output.content_range().is_none() && size.is_none() && range.start > 0 {
        return Err(StoreError::new(ErrorKind::Transient, "the store did not say which range it sent"));
    }
    Ok(offset)
}
