//! Carrying out one range request: from the socket into the buffer.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::{FutureExt, TryStreamExt};
use tokio::task::spawn_blocking;
use weightfs_cache::{BLOCK_SIZE, Buffer, BufferWriter, Claim};

use super::object::{Object, Role};
use super::scheduler::RangeRequest;
use super::{DataPath, Membership, digests};
use crate::origin::fleet::{Deadline, FleetReader, Piece};
use crate::origin::{ErrorKind, Result, StoreError, Version, fleet};

/// Another process that has claimed blocks and delivers none for this long is stopped, or its store is slower.
pub(super) const CLAIM_TIMEOUT: Duration = Duration::from_secs(3);
/// File locks cannot be awaited with a deadline.
const CLAIM_POLL: Duration = Duration::from_millis(5);
/// Creating the disk's copy can mean evicting others, and no reader waits longer than this for that.
const CREATION_TIMEOUT: Duration = Duration::from_millis(100);
/// How often a request that gets no answer looks whether it is still wanted.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// A refusal of an object that has never been read is final after this long.
const DENIAL_TIMEOUT: Duration = Duration::from_millis(700);
/// The blocks that are allocated at a time for a response that brings a whole object.
const STREAM_STEP: u64 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

struct Download {
    data: Arc<DataPath>,
    object: Arc<Object>,
    version: Arc<Version>,
    is_urgent: bool,
    /// The blocks that it has yet to deliver.
    remaining: Range<u64>,
}

/// What a look at the blocks of a request has found.
enum Attempt {
    AllPresent,
    /// Another process is fetching the first missing blocks, which start here.
    ClaimedByAnother(u64),
    Claimed {
        buffer: Arc<Buffer>,
        blocks: Range<u64>,
        claim: Option<Claim>,
    },
}

pub(super) async fn run(user: Membership, request: RangeRequest) {
    let (data, object) = (user.data.clone(), user.object.clone());
    object.forget_served(request.blocks.clone());
    let mut versions = object.versions().into_iter();
    let version = versions.next().expect("whoever wants an object has named its version");
    let mut download =
        Download { data, object, version, is_urgent: request.is_urgent, remaining: request.blocks.clone() };
    let mut error = download.run().await.err();
    for other in versions {
        if error.as_ref().is_some_and(|error| matches!(error.kind, ErrorKind::Denied | ErrorKind::Changed)) {
            download.object.try_last(&download.version);
            download.version = other;
            error = download.run().await.err();
        }
    }
    let Download { data, object, version, remaining, .. } = download;
    let placement = data.store.fleet.as_ref().and_then(|fleet| fleet.placement(&version));
    let earlier = data.schedule(|scheduler, now| {
        let earlier = scheduler.failure(object.id).map(|failure| failure.error.kind);
        scheduler.set_placement(object.id, placement);
        scheduler.complete(&request, remaining);
        error.iter().for_each(|error| scheduler.fail(object.id, error.clone(), now));
        earlier
    });
    if let Some(error) = error.as_ref().filter(|error| earlier != Some(error.kind)) {
        tracing::warn!(path = version.path, "cannot read from the store: {error}");
    }
    object.wake(if error.is_some() { object.disk.all_blocks() } else { request.blocks });
    object.changed.notify_waiters();
    data.writeback.wake();
}

impl Download {
    /// Memory that is short, or a process that is stopped inside a buffer's lock, is waited out like a failing store.
    async fn run(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.deliver().await {
                Err(error)
                    if error.kind == ErrorKind::Transient && self.is_wanted() && self.should_retry(&error, start) =>
                {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn deliver(&mut self) -> Result<()> {
        if !self.data.has_shared_buffers() && self.object.disk.if_open().is_none() {
            let object = self.object.clone();
            let creation = spawn_blocking(move || object.disk.open_or_create().is_ok());
            let _ = tokio::time::timeout(CREATION_TIMEOUT, creation).await;
        }
        let mut progressed = Instant::now();
        while !self.remaining.is_empty() {
            if self.data.store.ignores_ranges() {
                return self.deliver_from_stream().await;
            }
            let (data, object, remaining) = (self.data.clone(), self.object.clone(), self.remaining.clone());
            let may_ignore_claim = progressed.elapsed() >= CLAIM_TIMEOUT;
            match blocking(move || claim_first_missing(&data, &object, remaining, may_ignore_claim)).await? {
                Attempt::AllPresent => self.skip_to(self.remaining.end),
                Attempt::ClaimedByAnother(first_missing) => {
                    if first_missing > self.remaining.start {
                        progressed = Instant::now();
                    }
                    self.skip_to(first_missing);
                    tokio::time::sleep(CLAIM_POLL).await;
                }
                Attempt::Claimed { buffer, blocks, claim } => {
                    self.skip_to(blocks.start);
                    self.fetch(&buffer, blocks.clone()).await?;
                    if self.remaining.start < blocks.end {
                        break;
                    }
                    let will_be_written = !buffer.is_unverifiable() && !self.data.writeback.is_refused(self.object.id);
                    if !buffer.is_shareable() && will_be_written {
                        self.object.claims.lock().extend(claim.map(|claim| (blocks, claim)));
                    }
                }
            }
        }
        Ok(())
    }

    /// Advances the object's one response as far as this request needs, and keeps the blocks on the way.
    async fn deliver_from_stream(&mut self) -> Result<()> {
        let (object, wanted) = (self.object.clone(), self.remaining.clone());
        let (mut stream, all) = (object.stream.lock().await, object.disk.all_blocks());
        while let Some(missing) = object.first_missing(wanted.clone()) {
            let (data, its_object) = (self.data.clone(), object.clone());
            let buffer = blocking(move || its_object.open_or_create_buffer(&data.buffers)).await?;
            let (mut reader, next) = stream.take().filter(|(_, next)| *next <= missing).unwrap_or_else(|| {
                let start = object.first_missing(all.clone()).unwrap_or(missing).min(missing);
                (split_at_blocks(self.open_reader(&buffer, &(start..all.end))), start)
            });
            let (data, its_buffer, blocks) = (self.data.clone(), buffer.clone(), next..all.end.min(next + STREAM_STEP));
            let end = blocks.end;
            let mut writer = blocking(move || data.allocate(&its_buffer, blocks)).await?;
            let outcome = self.receive(None, &mut reader, &buffer, &mut writer).await;
            self.remaining = object.first_missing(wanted.clone()).unwrap_or(wanted.end)..wanted.end;
            if !writer.is_finished() {
                let _ = spawn_blocking(move || drop(writer)).await;
                return outcome;
            }
            *stream = Some((reader, end)).filter(|_| end < all.end);
        }
        self.skip_to(wanted.end);
        Ok(())
    }

    /// Passes over blocks that another process has delivered.
    fn skip_to(&mut self, block: u64) {
        self.object.wake(self.remaining.start..block);
        self.remaining.start = block;
    }

    /// Returns early, with no error, if the download is given up.
    async fn fetch(&mut self, buffer: &Arc<Buffer>, blocks: Range<u64>) -> Result<()> {
        let mut reader = self.open_reader(buffer, &blocks);
        let (data, its_buffer) = (self.data.clone(), buffer.clone());
        let allocation = blocking(move || data.allocate(&its_buffer, blocks));
        // The memory is allocated while the request waits for its first byte.
        let (writer, first) = tokio::join!(allocation, self.next_piece(&mut reader));
        let mut writer = writer?;
        let outcome = match first {
            Ok(Some(first)) => self.receive(Some(first), &mut reader, buffer, &mut writer).await,
            outcome => outcome.map(drop),
        };
        if writer.is_finished() {
            // Reading to the end returns the connection to the pool.
            let _ = self.next_piece(&mut reader).await;
        }
        if !writer.is_finished() {
            // This frees the memory that was not filled, which can wait for another process.
            let _ = spawn_blocking(move || drop(writer)).await;
        }
        outcome
    }

    fn open_reader(&self, buffer: &Arc<Buffer>, blocks: &Range<u64>) -> FleetReader {
        let (object, buffer) = (self.object.clone(), buffer.clone());
        let may_use_fleet = move |digest: Option<_>| {
            let is_trusted = !object.has_failed_digest.load(Ordering::Relaxed);
            let is_welcome = match digest {
                _ if !is_trusted => false,
                Some(digest) => buffer.expect(&digest).is_ok(),
                // Bytes that nothing can check stay in memory, which is of no use to one who fills the disk.
                None if object.has_role(Role::Warmer) => false,
                None => {
                    buffer.mark_unverifiable();
                    true
                }
            };
            std::future::ready(is_welcome).boxed()
        };
        let deadline = Deadline::new(self.is_urgent, self.data.settings.read_timeout);
        fleet::read_through_fleet(
            &self.data.store,
            self.version.clone(),
            self.object.bytes_of(blocks),
            deadline,
            may_use_fleet,
        )
    }

    async fn receive(
        &mut self,
        mut first: Option<Piece>,
        reader: &mut FleetReader,
        buffer: &Buffer,
        writer: &mut BufferWriter,
    ) -> Result<()> {
        let (mut from_fleet, mut small_file, mut is_proven) = (0, Vec::new(), false);
        while !writer.is_finished() {
            let next = match first.take() {
                None => self.next_piece(reader).await?,
                first => first,
            };
            let Some(Piece { bytes, is_from_fleet }) = next else { break };
            if !std::mem::replace(&mut is_proven, true) {
                self.data.proofs.add(&self.object.label.name);
            }
            // An object of one block may never be sealed, which is when larger ones are checked.
            if self.object.label.size <= BLOCK_SIZE {
                small_file.extend_from_slice(&bytes);
                let is_whole = small_file.len() as u64 == self.object.label.size;
                if is_whole && !weightfs_cache::fits_name(&self.object.label.name, &small_file) {
                    return Err(digests::wrong_content());
                }
            }
            from_fleet += if is_from_fleet { bytes.len() as u64 } else { 0 };
            let completed = writer.write(&bytes);
            // The connection can use its receive buffer again once the piece is dropped.
            drop(bytes);
            if !completed.is_empty() {
                let Range { start, end } = self.object.bytes_of(&completed);
                let of_these = from_fleet.min(end - start);
                self.object.meter.load().add(end - start, of_these);
                (from_fleet, self.remaining.start) = (from_fleet - of_these, completed.end);
                digests::hash_fetched(&self.data, &self.object, buffer, completed.clone());
                self.object.wake(completed);
            }
        }
        Ok(())
    }

    /// Gives `None` at the end of the range, or once the download is given up. A prefetch is given up when the object's
    /// last user has gone, and any download when the store is failing and nobody wants the object.
    async fn next_piece(&self, reader: &mut FleetReader) -> Result<Option<Piece>> {
        let start = Instant::now();
        loop {
            if !self.is_urgent && !self.object.has_role(Role::User) {
                return Ok(None);
            }
            let silent = |_| Err(StoreError::new(ErrorKind::Transient, "the store does not answer"));
            match tokio::time::timeout(SILENCE_TIMEOUT, reader.try_next()).await.unwrap_or_else(silent) {
                Err(error) if error.is_retryable() && !self.is_wanted() => return Ok(None),
                Err(error) if self.should_retry(&error, start) => {}
                outcome => return outcome,
            }
        }
    }

    fn is_wanted(&self) -> bool {
        self.data.scheduler.lock().is_wanted(self.object.id)
    }

    fn should_retry(&self, error: &StoreError, failing_since: Instant) -> bool {
        let was_allowed = self.data.proofs.has(&self.object.label.name);
        let is_retryable = match error.kind {
            // A right that was there a moment ago has more likely expired than been withdrawn.
            ErrorKind::Denied | ErrorKind::Credentials if was_allowed => self.is_wanted(),
            ErrorKind::Denied => return failing_since.elapsed() < DENIAL_TIMEOUT,
            _ => error.is_retryable(),
        };
        let deadline = self.data.store.deadline(failing_since, self.data.settings.read_timeout);
        // Each waiting reader has a timeout of its own.
        is_retryable && (Instant::now() < deadline || self.data.scheduler.lock().is_waited_for(self.object.id))
    }
}

/// Cuts pieces so that none spans two blocks. The reader starts at a block.
fn split_at_blocks(reader: FleetReader) -> FleetReader {
    let mut offset = 0;
    let split = move |Piece { mut bytes, is_from_fleet }: Piece| {
        let mut pieces = Vec::new();
        while !bytes.is_empty() {
            let part = bytes.split_to(bytes.len().min((BLOCK_SIZE - offset % BLOCK_SIZE) as usize));
            offset += part.len() as u64;
            pieces.push(Ok(Piece { bytes: part, is_from_fleet }));
        }
        futures::stream::iter(pieces)
    };
    Box::pin(reader.map_ok(split).try_flatten())
}

/// The claim is made where other processes will look for the blocks: in a shared buffer, or else on the disk.
fn claim_first_missing(
    data: &Arc<DataPath>,
    object: &Arc<Object>,
    blocks: Range<u64>,
    may_ignore_claim: bool,
) -> io::Result<Attempt> {
    digests::follow_discard(data, object);
    let buffer = object.open_or_create_buffer(&data.buffers)?;
    let first_missing = || {
        let start = object.first_missing(blocks.clone())?;
        Some(start..(start..blocks.end).find(|&block| object.has_block(block)).unwrap_or(blocks.end))
    };
    loop {
        let Some(run) = first_missing() else { return Ok(Attempt::AllPresent) };
        let claim = match buffer.is_shareable() {
            true => Some(buffer.claim(run.clone())),
            false => object.disk.if_open().map(|file| file.claim(run.clone())),
        };
        // The other process may have finished just before our claim.
        object.disk.refresh(blocks.clone());
        digests::learn_digest(object);
        if first_missing().as_ref() != Some(&run) {
            continue;
        }
        return Ok(match claim {
            Some(Ok(None)) if !may_ignore_claim => Attempt::ClaimedByAnother(run.start),
            claim => Attempt::Claimed { buffer, blocks: run, claim: claim.and_then(|claim| claim.ok()?) },
        });
    }
}

/// Runs work on the buffer that may wait, away from the threads that drive the sockets.
fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    spawn_blocking(work).map(|outcome| {
        let no_memory = |error| StoreError::new(ErrorKind::Transient, format!("no memory for a download: {error}"));
        outcome.map_err(io::Error::other).flatten().map_err(no_memory)
    })
}
