//! Reading one range of one version, whatever the store does on the way.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::EncodingType;
use bytes::{Buf, Bytes};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::retry::Backoff;
use super::{ErrorKind, Result, Store, StoreError, Version, bare_etag, list, request};

/// A request that brings this much within its patience is healthy.
const STRIDE: u64 = 1 << 20;

/// Yields the bytes of a range in order. It resumes from the byte reached, and races a second request against a
/// slow one.
pub struct RangeReader {
    store: Arc<Store>,
    version: Arc<Version>,
    rest: Range<u64>,
    /// At most two, the older first.
    attempts: Vec<Attempt>,
    stride_start: (Instant, u64),
    /// When the caller was last given bytes. The time that it takes over them is no fault of the store.
    handed_over: Option<Instant>,
    hedges_in_a_row: u32,
    backoff: Backoff,
    not_before: Instant,
}

/// One request's body. Each piece comes with its offset in the object.
type Attempt = BoxStream<'static, Result<(u64, Bytes)>>;

impl RangeReader {
    /// The next bytes, or `None` at the end. After an error that may pass, call again to go on.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.stride_start.0 += self.handed_over.take().map_or(Duration::ZERO, |at| at.elapsed());
        loop {
            if self.rest.is_empty() {
                // Reading to the body's end returns the connection to the pool.
                if let Some(mut last) = self.attempts.pop() {
                    let _ = tokio::time::timeout(Duration::from_millis(20), last.next()).await;
                }
                return Ok(None);
            }
            if self.attempts.is_empty() {
                tokio::time::sleep_until(self.not_before).await;
                self.start_attempt();
            }
            let patience =
                (self.store.link.patience() * (1 << self.hedges_in_a_row.min(5))).min(Duration::from_secs(15));
            let deadline = self.stride_start.0 + patience;
            let Ok((index, piece)) = tokio::time::timeout_at(deadline, first_piece(&mut self.attempts)).await else {
                self.hedge();
                continue;
            };
            match piece.unwrap_or_else(|| Err(StoreError::new(ErrorKind::Transient, "the body ended early"))) {
                Ok((offset, bytes)) => {
                    if let Some(bytes) = self.accept(index, offset, bytes) {
                        self.handed_over = Some(Instant::now());
                        return Ok(Some(bytes));
                    }
                }
                Err(mut error) => {
                    drop(self.attempts.remove(index));
                    self.store.link.retries.fetch_add(1, Ordering::Relaxed);
                    if self.store.note_failure(&error) {
                        error.kind = ErrorKind::Moved;
                    }
                    if self.attempts.is_empty() {
                        self.not_before = Instant::now() + self.backoff.next_pause();
                        return Err(error);
                    }
                }
            }
        }
    }

    fn accept(&mut self, index: usize, offset: u64, mut bytes: Bytes) -> Option<Bytes> {
        self.store.link.note_bytes(bytes.len() as u64);
        bytes.advance(((self.rest.start - offset) as usize).min(bytes.len()));
        bytes.truncate((self.rest.end - self.rest.start) as usize);
        if bytes.is_empty() {
            // A store that ignores ranges is healthy while it sends what comes before ours.
            if self.attempts.len() == 1 {
                self.stride_start.0 = Instant::now();
            }
            return None;
        }
        self.rest.start += bytes.len() as u64;
        let (since, from) = self.stride_start;
        if self.rest.start - from >= STRIDE || self.rest.is_empty() {
            if self.rest.start - from >= STRIDE / 2 {
                self.store.link.note_pace(self.rest.start - from, since.elapsed());
            }
            self.attempts = vec![self.attempts.swap_remove(index)];
            self.stride_start = (Instant::now(), self.rest.start);
            (self.hedges_in_a_row, self.backoff) = (0, Backoff::default());
        }
        Some(bytes)
    }

    fn hedge(&mut self) {
        if self.attempts.len() > 1 {
            drop(self.attempts.remove(0));
            self.store.note_failure(&StoreError::new(ErrorKind::Transient, "a read stalled"));
        }
        self.store.link.hedges.fetch_add(1, Ordering::Relaxed);
        self.hedges_in_a_row += 1;
        self.start_attempt();
    }

    fn start_attempt(&mut self) {
        let (store, version, range) = (self.store.clone(), self.version.clone(), self.rest.clone());
        let response = stream::once(async move { store.get(&version, &range).await });
        let pieces = response.map_ok(|start| {
            stream::try_unfold(start, |(offset, mut body): (u64, ByteStream)| async move {
                let bytes = body.try_next().await.map_err(|error| StoreError::broken(&error))?;
                Ok(bytes.map(|bytes| ((offset, bytes.clone()), (offset + bytes.len() as u64, body))))
            })
        });
        self.attempts.push(pieces.try_flatten().boxed());
        self.stride_start = (Instant::now(), self.rest.start);
    }
}

async fn first_piece(attempts: &mut [Attempt]) -> (usize, Option<Result<(u64, Bytes)>>) {
    std::future::poll_fn(|context| {
        for (index, attempt) in attempts.iter_mut().enumerate().rev() {
            if let Poll::Ready(piece) = attempt.poll_next_unpin(context) {
                return Poll::Ready((index, piece));
            }
        }
        Poll::Pending
    })
    .await
}

impl Store {
    pub fn read(self: &Arc<Self>, version: Arc<Version>, range: Range<u64>) -> RangeReader {
        let now = Instant::now();
        RangeReader {
            store: self.clone(),
            version,
            stride_start: (now, range.start),
            rest: range,
            attempts: Vec::new(),
            handed_over: None,
            hedges_in_a_row: 0,
            backoff: Backoff::default(),
            not_before: now - Duration::from_millis(2),
        }
    }

    /// Reads one byte, which shows that the version can still be had and that these credentials may read it.
    pub async fn probe(&self, version: &Version, limit: Duration) -> Result<()> {
        let read = || async { self.get(version, &(0..1)).await.map(drop) };
        self.retry(limit, Duration::from_secs(3), read).await
    }

    /// Returns a body and the offset at which it starts, which is not after the range's.
    async fn get(&self, version: &Version, range: &Range<u64>) -> Result<(u64, ByteStream)> {
        let error = match self.get_exactly(version, range, None).await {
            Err(error) if matches!(error.kind, ErrorKind::Changed | ErrorKind::NotFound) => error,
            outcome => return outcome.inspect(|_| self.superseded.invalidate(&version.identity())),
        };
        self.superseded.insert(version.identity(), ());
        let changed =
            StoreError::new(ErrorKind::Changed, format!("{} was replaced or deleted ({error})", version.path));
        let older = async { self.get_exactly(version, range, Some(self.find_version_id(version).await?)).await };
        older.await.map_err(|error| if error.may_pass() { error } else { changed })
    }

    async fn get_exactly(
        &self,
        version: &Version,
        range: &Range<u64>,
        id: Option<String>,
    ) -> Result<(u64, ByteStream)> {
        let start = Instant::now();
        self.link.requests.fetch_add(1, Ordering::Relaxed);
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
        self.link.note_latency(start.elapsed());
        self.note_success();
        if let Some(id) = output.version_id().filter(|id| *id != "null").map(str::to_owned).or(id) {
            self.version_ids.insert(version.identity(), id);
        }
        Ok((offset, output.body))
    }

    async fn find_version_id(&self, version: &Version) -> Result<String> {
        if let Some(id) = self.version_ids.get(&version.identity()) {
            return Ok(id);
        }
        let key = self.key(&version.path);
        let output = request!(self, list_object_versions).prefix(&key).encoding_type(EncodingType::Url).send().await?;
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
