//! One request's worth of blocks, from the store to their place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weightfs_cache::{BLOCK_SIZE, Claim, Object};

use super::pool::Room;
use super::queue::POLL;
use super::{Blob, Fetcher};
use crate::origin::{ErrorKind, Result, StoreError};
use crate::prefetch::Priority;

/// Another process that has claimed blocks and delivers none for this long is stopped, or its store is slower.
const CLAIM_PATIENCE: Duration = Duration::from_secs(3);

/// A flight that finds no room in memory for this long gives its blocks back, since a reader may be waiting for one.
const ROOM_PATIENCE: Duration = Duration::from_millis(200);
/// A piece keeps the whole of its receive buffer alive, so smaller ones are copied out of it.
const SMALL_PIECE: usize = 128 << 10;

pub(super) enum Destination {
    Disk(Arc<Object>),
    Memory(Room),
}

pub(super) struct Flight {
    pub fetcher: Arc<Fetcher>,
    pub blob: Arc<Blob>,
    pub blocks: Range<u64>,
    /// Its part of the window, in blocks.
    pub share: u64,
    pub priority: Priority,
    pub destination: Destination,
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.fetcher.land(&self.blob, &self.blocks, self.share);
    }
}

impl Flight {
    pub async fn run(mut self) {
        let mut rest = self.blocks.clone();
        while let Some((run, _claim)) = self.claim(&rest).await {
            match self.download(run.clone()).await {
                Ok(reached) if reached == run.end => rest.start = reached,
                Ok(reached) => return self.give_back(reached..rest.end),
                Err(error) => return self.note_failure(error),
            }
        }
        if self.blob.is_complete() {
            self.fetcher.note_complete(&self.blob);
        }
    }

    fn note_failure(&self, error: StoreError) {
        let earlier = self.blob.state.lock().failure.replace((Instant::now(), error.clone()));
        if earlier.is_none_or(|(_, earlier)| earlier.kind != error.kind) {
            tracing::warn!(path = self.blob.version.path, "cannot read from the store: {error}");
        }
    }

    fn give_back(self, blocks: Range<u64>) {
        let (fetcher, blob, priority) = (self.fetcher.clone(), self.blob.clone(), self.priority);
        // The queue passes over blocks that are still in flight.
        drop(self);
        fetcher.want_first(&blob, blob.bytes_of(&blocks), priority);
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

    /// Returns the block that it reached, which is short of the end if memory ran out.
    async fn download(&mut self, blocks: Range<u64>) -> Result<u64> {
        let (fetcher, bytes) = (self.fetcher.clone(), self.blob.bytes_of(&blocks));
        let mut reader = fetcher.store.read(self.blob.version.clone(), bytes.clone());
        let (mut pieces, mut start, mut reached) = (Vec::new(), bytes.start, bytes.start);
        let mut progressed = Instant::now();
        loop {
            let stalled = || Err(StoreError::new(ErrorKind::Transient, "the store does not answer"));
            let mut piece =
                match tokio::time::timeout(Duration::from_secs(5), reader.next()).await.unwrap_or_else(|_| stalled()) {
                    Ok(Some(piece)) => piece,
                    Ok(None) => return Ok(blocks.end),
                    Err(error) if self.should_persist(&error, progressed.elapsed()) => continue,
                    Err(error) => return Err(error),
                };
            progressed = Instant::now();
            self.blob.meter.lock().fetch_add(piece.len() as u64, Ordering::Relaxed);
            if piece.len() < SMALL_PIECE {
                piece = Bytes::copy_from_slice(&piece);
            }
            while !piece.is_empty() {
                // Aligned writes of 2 MiB make the large pages that keep warm loads fast.
                let in_pairs = self.priority != Priority::Demand && matches!(self.destination, Destination::Disk(_));
                let end = (reached + 1).next_multiple_of(BLOCK_SIZE << u8::from(in_pairs)).min(bytes.end);
                let part = piece.split_to(piece.len().min((end - reached) as usize));
                reached += part.len() as u64;
                pieces.push(part);
                if reached == end {
                    fetcher.note_proven(&self.blob.name);
                    self.keep(start..end, std::mem::take(&mut pieces)).await;
                    start = end;
                    if end < bytes.end && !self.renew_room().await {
                        return Ok(end / BLOCK_SIZE);
                    }
                }
            }
        }
    }

    async fn renew_room(&mut self) -> bool {
        let (Destination::Memory(room), start) = (&mut self.destination, Instant::now()) else { return true };
        while room.is_used_up() {
            match self.fetcher.pool.try_renew(BLOCK_SIZE) {
                Some(more) => *room = more,
                None if start.elapsed() > ROOM_PATIENCE => return false,
                None => tokio::time::sleep(POLL).await,
            }
        }
        true
    }

    fn should_persist(&self, error: &StoreError, failing_for: Duration) -> bool {
        // A right that was there a moment ago has more likely expired than been withdrawn.
        let may_pass = match error.kind {
            ErrorKind::Denied | ErrorKind::Credentials if self.fetcher.proven.contains_key(&self.blob.name) => true,
            ErrorKind::Denied => return failing_for < Duration::from_millis(700),
            _ => error.may_pass(),
        };
        may_pass && (failing_for < self.fetcher.config.read_timeout || self.blob.waiters.any())
    }

    /// A write that may have to wait, for another or for the disk, gets a thread of its own and keeps no socket waiting.
    async fn write(&self, object: &Arc<Object>, first_block: u64, pieces: Vec<Bytes>) -> bool {
        let (fetcher, blob, object) = (self.fetcher.clone(), self.blob.clone(), object.clone());
        let write = move || {
            let slices: Vec<&[u8]> = pieces.iter().map(|piece| &piece[..]).collect();
            fetcher.turn_to_write(&blob).is_some_and(|turn| fetcher.write(&blob, turn, &object, first_block, &slices))
        };

        match self.blob.writing.is_locked() || self.fetcher.disk.pace.has_waited_lately() {
            true => tokio::task::spawn_blocking(write).await.unwrap_or(false),
            false => write(),
        }
    }

    async fn keep(&mut self, bytes: Range<u64>, pieces: Vec<Bytes>) {
        if let Destination::Disk(object) = &self.destination {
            if self.write(object, bytes.start / BLOCK_SIZE, pieces.clone()).await {
                self.blob.changed.notify_waiters();
                if let Some(sink) = self.blob.sink().filter(|_| self.blob.push_everything.load(Ordering::Relaxed)) {
                    sink.offer(bytes.start, pieces, None);
                }
                return;
            }
            self.blob.bypassed.store(true, Ordering::Relaxed);
            self.destination = Destination::Memory(self.fetcher.pool.empty_room());
        }
        let Destination::Memory(room) = &mut self.destination else { return };

        let mut whole = Bytes::from(pieces.concat());
        for block in super::blocks_of(&bytes) {
            let content = whole.split_to(whole.len().min(BLOCK_SIZE as usize));
            room.fill(&self.blob.name, block, content.clone());
            self.blob.state.lock().delivered.insert(block);
            self.blob.push_from_memory(block, content);
        }
        self.blob.changed.notify_waiters();
    }
}
