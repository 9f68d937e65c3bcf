//! One request's worth of blocks, from the store to their place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weightfs_cache::{BLOCK_SIZE, Claim, Object};

use super::pool::Room;
use super::{Blob, Fetcher};
use crate::prefetch::Priority;
use crate::store::{ErrorKind, Result, StoreError};

/// Another process that has claimed blocks and delivers none for this long is stopped, or its store is slower.
const CLAIM_PATIENCE: Duration = Duration::from_secs(3);

pub(super) enum Destination {
    Disk(Arc<Object>),
    Memory(Room),
}

pub(super) struct Flight {
    pub fetcher: Arc<Fetcher>,
    pub blob: Arc<Blob>,
    pub blocks: Range<u64>,
    pub priority: Priority,
    pub destination: Destination,
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.fetcher.land(&self.blob, &self.blocks);
    }
}

impl Flight {
    pub async fn run(mut self) {
        let mut rest = self.blocks.clone();
        while let Some((run, _claim)) = self.claim(&rest).await {
            if let Err(error) = self.download(run.clone()).await {
                let earlier = self.blob.state.lock().failure.replace((Instant::now(), error.clone()));
                if earlier.is_none_or(|(_, earlier)| earlier.kind != error.kind) {
                    tracing::warn!(path = self.blob.version.path, "cannot read from the store: {error}");
                }
                return;
            }
            rest.start = run.end;
        }
        if self.blob.is_complete() {
            self.fetcher.note_complete(&self.blob);
        }
    }

    /// The first run of missing blocks, once no other process is fetching it.
    async fn claim(&self, blocks: &Range<u64>) -> Option<(Range<u64>, Option<Claim>)> {
        let Destination::Disk(object) = &self.destination else {
            return (!blocks.is_empty()).then(|| (blocks.clone(), None));
        };
        let missing = || {
            let _ = object.refresh(blocks.clone());
            let start = blocks.clone().find(|&block| !object.has(block))?;
            Some(start..(start..blocks.end).find(|&block| object.has(block)).unwrap_or(blocks.end))
        };
        let (mut run, mut progressed) = (missing()?, Instant::now());
        loop {
            let claim = object.claim(run.clone());
            // The other process may have finished between our look and our claim.
            let now_missing = missing()?;
            if now_missing != run {
                (run, progressed) = (now_missing, Instant::now());
                self.blob.changed.notify_waiters();
            } else if matches!(claim, Ok(None)) && progressed.elapsed() < CLAIM_PATIENCE {
                tokio::time::sleep(Duration::from_millis(5)).await;
            } else {
                return Some((run, claim.ok().flatten()));
            }
        }
    }

    async fn download(&mut self, blocks: Range<u64>) -> Result<()> {
        let (fetcher, bytes) = (self.fetcher.clone(), self.blob.bytes_of(&blocks));
        let mut reader = fetcher.store.read(self.blob.version.clone(), bytes.clone());
        let (mut pieces, mut start, mut reached) = (Vec::new(), bytes.start, bytes.start);
        let mut progressed = Instant::now();
        loop {
            let stalled = || Err(StoreError::new(ErrorKind::Transient, "the store does not answer"));
            let mut piece =
                match tokio::time::timeout(Duration::from_secs(5), reader.next()).await.unwrap_or_else(|_| stalled()) {
                    Ok(Some(piece)) => piece,
                    Ok(None) => return Ok(()),
                    Err(error) if self.should_persist(&error, progressed.elapsed()) => continue,
                    Err(error) => return Err(error),
                };
            progressed = Instant::now();
            self.blob.meter.lock().fetch_add(piece.len() as u64, Ordering::Relaxed);
            while !piece.is_empty() {
                // Aligned writes of 2 MiB make the large pages that keep warm loads fast.
                let in_pairs = self.priority != Priority::Demand && matches!(self.destination, Destination::Disk(_));
                let end = (reached + 1).next_multiple_of(BLOCK_SIZE << u8::from(in_pairs)).min(bytes.end);
                let part = piece.split_to(piece.len().min((end - reached) as usize));
                reached += part.len() as u64;
                pieces.push(part);
                if reached == end {
                    fetcher.note_proven(&self.blob.name);
                    self.keep(start..end, std::mem::take(&mut pieces));
                    start = end;
                }
            }
        }
    }

    fn should_persist(&self, error: &StoreError, failing_for: Duration) -> bool {
        // A right that was there a moment ago has more likely expired than been withdrawn.
        let may_pass = match error.kind {
            ErrorKind::Denied | ErrorKind::Credentials if self.fetcher.proven.contains_key(&self.blob.name) => true,
            ErrorKind::Denied => return failing_for < Duration::from_millis(700),
            _ => error.may_pass(),
        };
        may_pass && (failing_for < self.fetcher.config.read_timeout || self.blob.has_waiters())
    }

    fn keep(&mut self, bytes: Range<u64>, pieces: Vec<Bytes>) {
        let slices: Vec<&[u8]> = pieces.iter().map(|piece| &piece[..]).collect();
        if let Destination::Disk(object) = &self.destination {
            if self.fetcher.write(&self.blob, object, bytes.start / BLOCK_SIZE, &slices) {
                self.blob.changed.notify_waiters();
                if let Some(sink) = self.blob.sink().filter(|_| self.blob.push_everything.load(Ordering::Relaxed)) {
                    sink.offer(bytes.start, pieces, None);
                }
                return;
            }
            let rest = self.blob.bytes_of(&self.blocks).end - bytes.start;
            self.destination = Destination::Memory(self.fetcher.pool.reserve_for_reader(rest));
        }
        let Destination::Memory(room) = &mut self.destination else { return };
        // Copied, because a piece keeps the whole of its receive buffer alive.
        let mut whole = Bytes::from(slices.concat());
        for block in super::blocks_of(&bytes) {
            let content = whole.split_to(whole.len().min(BLOCK_SIZE as usize));
            room.fill(&self.blob.name, block, content.clone());
            self.blob.state.lock().delivered.insert(block);
            self.blob.push_from_memory(block, content);
        }
        self.blob.changed.notify_waiters();
    }
}
