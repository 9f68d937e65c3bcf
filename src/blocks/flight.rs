//! One request's worth of blocks, from the store to the heap.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{FutureExt, TryStreamExt};
use weightfs_cache::BLOCK_SIZE;

use super::copies::{Content, Copies};
use super::plan::{Block, Flight};
use super::{Blocks, not_the_content};
use crate::origin::fleet::{Haste, Piece};
use crate::origin::{ErrorKind, Result, StoreError, Version};

/// Another process that has claimed blocks and delivers none for this long is stopped, or its store is slower.
const CLAIM_PATIENCE: Duration = Duration::from_secs(3);
/// File locks cannot be awaited with a deadline.
const CLAIM_POLL: Duration = Duration::from_millis(5);
/// Making the object can mean evicting others, and no reader waits longer than this for that.
const CREATION_PATIENCE: Duration = Duration::from_millis(100);
/// A flight that finds no room for this long gives its connection up.
const ROOM_PATIENCE: Duration = Duration::from_secs(5);
/// How often a flight that gets no answer asks itself whether it is still wanted.
const SILENCE: Duration = Duration::from_secs(5);

type Claim = Option<Arc<dyn Any + Send + Sync>>;

struct Flying {
    blocks: Arc<Blocks>,
    copies: Arc<Copies>,
    version: Arc<Version>,
    flight: Flight,
    /// The blocks that it has yet to deliver.
    rest: Range<u64>,
}

pub(super) async fn fly(blocks: Arc<Blocks>, copies: Arc<Copies>, flight: Flight) {
    let mut versions = copies.versions().into_iter();
    let version = versions.next().expect("whoever wants a file has named its version");
    let mut flying = Flying { rest: flight.blocks.clone(), blocks, copies, version, flight };
    let mut error = flying.run().await.err();
    for other in versions {
        if error.as_ref().is_some_and(|error| matches!(error.kind, ErrorKind::Denied | ErrorKind::Changed)) {
            flying.copies.try_last(&flying.version);
            flying.version = other;
            error = flying.run().await.err();
        }
    }
    let Flying { blocks, copies, version, flight, rest } = flying;
    let placement = blocks.store.fleet.as_ref().and_then(|fleet| fleet.placement(&version));
    let is_news = blocks.update(|plan, now| {
        plan.set_placement(copies.id, placement);
        let earlier = plan.file(copies.id).failure.as_ref().map(|failure| failure.error.kind);
        plan.end_flight(&flight, &rest, error.clone(), now);
        error.as_ref().is_some_and(|error| earlier != Some(error.kind))
    });
    if let Some(error) = error.filter(|_| is_news) {
        tracing::warn!(path = version.path, "cannot read from the store: {error}");
    }
    copies.changed.notify_waiters();
}

impl Flying {
    async fn run(&mut self) -> Result<()> {
        if self.copies.disk.peek().is_none() {
            let copies = self.copies.clone();
            let creation = tokio::task::spawn_blocking(move || copies.disk.get_or_create().is_ok());
            let _ = tokio::time::timeout(CREATION_PATIENCE, creation).await;
        }
        while let Some((run, claim)) = self.claim().await {
            self.rest.start = run.start;
            self.download(run.end, claim).await?;
            if self.rest.start < run.end {
                break;
            }
        }
        Ok(())
    }

    /// The first run of missing blocks, once no other process is fetching it.
    async fn claim(&self) -> Option<(Range<u64>, Claim)> {
        let missing = || self.blocks.state.lock().plan.file(self.copies.id).table.first(&[Block::Flying], &self.rest);
        let (mut run, mut progressed) = (missing()?, Instant::now());
        loop {
            let claim = self.copies.claim(&run);
            // The other process may have finished before our claim.
            self.blocks.refresh(&self.copies, self.rest.clone());
            let now_missing = missing();
            if now_missing.as_ref() != Some(&run) {
                self.copies.changed.notify_waiters();
                (run, progressed) = (now_missing?, Instant::now());
            } else if claim.is_err() && progressed.elapsed() < CLAIM_PATIENCE {
                tokio::time::sleep(CLAIM_POLL).await;
            } else {
                return Some((run, claim.ok().flatten().map(|claim| Arc::new(claim) as _)));
            }
        }
    }

    /// Lands blocks up to `end`, or fewer if there is no room for them.
    async fn download(&mut self, end: u64, claim: Claim) -> Result<()> {
        let bytes = self.copies.bytes_of(&(self.rest.start..end));
        let (store, copies) = (&self.blocks.store, self.copies.clone());
        let gate = move |digest| copies.clone().admit_fleet(digest).boxed();
        let haste = Haste::new(self.flight.is_urgent, self.blocks.settings.read_timeout);
        let mut reader = store.read_through_fleet(self.version.clone(), bytes.clone(), haste, gate);
        let (mut filling, mut arrived, mut reached) = (None, Vec::new(), bytes.start);
        let (mut progressed, mut from_fleet) = (Instant::now(), 0);
        loop {
            let silent = || Err(StoreError::new(ErrorKind::Transient, "the store does not answer"));
            let Piece { bytes: mut piece, is_from_fleet } =
                match tokio::time::timeout(SILENCE, reader.try_next()).await.unwrap_or_else(|_| silent()) {
                    Ok(Some(piece)) => piece,
                    Ok(None) => return Ok(()),
                    Err(error) if error.may_pass() && !self.is_wanted() => return Ok(()),
                    Err(error) if self.should_persist(&error, progressed) => continue,
                    Err(error) => return Err(error),
                };
            // A piece keeps the whole of its receive buffer alive. Copying it out lets the connection use that again.
            while !piece.is_empty() {
                let block_end = (reached + 1).next_multiple_of(BLOCK_SIZE).min(bytes.end);
                let part = piece.split_to(piece.len().min((block_end - reached) as usize));
                let mut block = match filling.take() {
                    Some(block) => block,
                    None => self.blocks.block_buffers.take(block_end - reached).map_err(no_memory)?,
                };
                block.as_mut()[(reached % BLOCK_SIZE) as usize..][..part.len()].copy_from_slice(&part);
                reached += part.len() as u64;
                from_fleet += if is_from_fleet { part.len() as u64 } else { 0 };
                if reached < block_end {
                    filling = Some(block);
                    break;
                }
                // A file of one block may never be sealed, which is when others are checked.
                if self.copies.size <= BLOCK_SIZE && !weightfs_cache::fits_name(&self.copies.name, block.as_ref()) {
                    return Err(not_the_content());
                }
                arrived.push(Content { bytes: Bytes::from_owner(block), _claim: claim.clone() });
                // Blocks that land in aligned pairs become huge pages.
                let is_due = self.flight.is_for_reader || reached % (2 * BLOCK_SIZE) == 0 || reached == bytes.end;
                if is_due && !self.land(std::mem::take(&mut arrived), std::mem::take(&mut from_fleet)).await {
                    return Ok(());
                }
            }
            progressed = Instant::now();
        }
    }

    /// `from_fleet` counts bytes. Returns false if it has given up waiting for room.
    async fn land(&mut self, arrived: Vec<Content>, from_fleet: u64) -> bool {
        let (id, deadline) = (self.copies.id, tokio::time::Instant::now() + ROOM_PATIENCE);
        let blocks = self.rest.start..self.rest.start + arrived.len() as u64;
        let bytes = self.copies.bytes_of(&blocks);
        self.copies.meter.lock().add(bytes.end - bytes.start, from_fleet);
        self.blocks.proofs.add(&self.copies.name);
        loop {
            let moved = self.blocks.moved.notified();
            let has_landed = self.blocks.update(|plan, now| {
                if !plan.may_land(&mut self.flight, &self.rest) {
                    return false;
                }
                for (block, content) in blocks.clone().zip(&arrived) {
                    plan.land(id, block, content.clone(), now);
                }
                true
            });
            if has_landed {
                self.rest.start = blocks.end;
                self.copies.changed.notify_waiters();
                return true;
            }
            if tokio::time::timeout_at(deadline, moved).await.is_err() || tokio::time::Instant::now() > deadline {
                return false;
            }
        }
    }

    fn is_wanted(&self) -> bool {
        self.blocks.state.lock().plan.is_wanted(self.copies.id)
    }

    fn should_persist(&self, error: &StoreError, failing_since: Instant) -> bool {
        // A right that was there a moment ago has more likely expired than been withdrawn.
        let may_pass = match error.kind {
            ErrorKind::Denied | ErrorKind::Credentials if self.blocks.proofs.has(&self.copies.name) => self.is_wanted(),
            ErrorKind::Denied => return failing_since.elapsed() < Duration::from_millis(700),
            _ => error.may_pass(),
        };
        // Each reader has a timeout of its own.
        let is_waited_for = || self.blocks.state.lock().plan.is_waited_for(self.copies.id, &self.copies.all_blocks());
        let deadline = self.blocks.store.deadline(failing_since, self.blocks.settings.read_timeout);
        may_pass && (Instant::now() < deadline || is_waited_for())
    }
}

fn no_memory(error: std::io::Error) -> StoreError {
    StoreError::new(ErrorKind::Transient, format!("no memory for a block: {error}"))
}
