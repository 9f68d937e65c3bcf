//! Writing buffers to the cache disk, sealing the complete files, and closing the objects that nobody needs any more.
//!
//! Threads of its own do the work, so a slow or frozen disk holds up no download and no reader.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;
use parking_lot::{Condvar, Mutex};
use weightfs_cache::{BLOCK_SIZE, BLOCKS_PER_PAGE, CacheFile, Claim, Error};

use super::download::CLAIM_TIMEOUT;
use super::object::{Object, Role};
use super::{DataPath, ObjectId, PageEvent, SMALL_FILE, digests, verifier};
use crate::logging::OnceAMinute;

/// The most blocks in one write.
const MAX_WRITE: usize = 8;
/// The threads leave most of a busy processor to the loader and the downloads.
const NICENESS: i32 = 10;
/// How long an object waits after the disk has been full or has failed.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// How long it waits for another process that is writing or sealing it.
const RETRY_AFTER_CLAIM: Duration = Duration::from_millis(250);
/// How long memory keeps a large object that nobody uses and the disk has no room for.
const RETENTION: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Writeback {
    state: Mutex<WritebackState>,
    has_work: Condvar,
    warnings: Mutex<OnceAMinute>,
}

#[derive(Default)]
struct WritebackState {
    objects: HashMap<ObjectId, WriteState>,
    /// Downloads fill the network, and memory can hold all of the open objects.
    is_deferred: bool,
}

#[derive(Default)]
struct WriteState {
    /// The blocks that threads are writing.
    writing: Vec<Range<u64>>,
    is_sealing: bool,
    has_allocated_ahead: bool,
    /// Another process has had a claim on the next job since this moment, and the job is tried again at the second.
    claimed: Option<(Instant, Instant)>,
    refused_until: Option<Instant>,
    unused_since: Option<Instant>,
}

enum WritebackJob {
    Write { blocks: Range<u64>, allocates_ahead: bool },
    Seal,
}

/// Why a job was not done.
enum JobFailure {
    ClaimedByAnother,
    Refused,
}

impl WriteState {
    fn is_refused(&self, now: Instant) -> bool {
        self.refused_until.is_some_and(|until| now < until)
    }

    /// Whether the disk has something left to do for the object, and is able to.
    fn is_pending(&self, object: &Object, now: Instant) -> bool {
        let is_wanted = object.has_role(Role::User) || !object.is_deleted.load(Ordering::Relaxed);
        let has_work = is_wanted && (!object.unwritten().is_clear() || needs_seal(object));
        self.is_sealing || !self.writing.is_empty() || has_work && !self.is_refused(now)
    }

    fn next_job(&mut self, object: &Object, now: Instant) -> Option<WritebackJob> {
        if self.is_sealing || self.claimed.is_some_and(|(_, retry_at)| now < retry_at) || !self.is_pending(object, now)
        {
            return None;
        }
        let mut dirty = object.unwritten();
        self.writing.iter().for_each(|blocks| dirty.remove_range(blocks.start as usize..blocks.end as usize));
        if let Some(blocks) = first_run(&dirty).filter(|_| !self.is_refused(now)) {
            self.writing.push(blocks.clone());
            let allocates_ahead =
                object.has_role(Role::Warmer) && !std::mem::replace(&mut self.has_allocated_ahead, true);
            return Some(WritebackJob::Write { blocks, allocates_ahead });
        }
        self.is_sealing = self.writing.is_empty() && needs_seal(object);
        self.is_sealing.then_some(WritebackJob::Seal)
    }

    fn may_close(&mut self, object: &Object, now: Instant) -> bool {
        if object.is_in_use() {
            self.unused_since = None;
            return false;
        }
        let is_retained = now < *self.unused_since.get_or_insert(now) + RETENTION
            && object.label.size > SMALL_FILE
            && !object.is_deleted.load(Ordering::Relaxed)
            && !object.unwritten().is_clear();
        // Only the last process that has a pinned buffer open can tell when its loader lets go, so that one stays.
        let is_last_with_pin =
            object.buffer().is_some_and(|buffer| buffer.is_pinned() && !buffer.is_open_in_another_process());
        !is_retained && !self.is_pending(object, now) && !is_last_with_pin
    }
}

impl Writeback {
    pub fn start(data: &Arc<DataPath>, threads: usize) -> std::io::Result<()> {
        for _ in 0..threads {
            let data = data.clone();
            std::thread::Builder::new().name("writeback".into()).spawn(move || data.writeback.work(&data))?;
        }
        Ok(())
    }

    /// Makes a thread look for work. One that finds some wakes the next.
    pub fn wake(&self) {
        self.has_work.notify_one();
    }

    /// Says whether to leave the machine to the downloads. Objects that are being warmed are written all the same.
    pub fn set_deferred(&self, is_deferred: bool) {
        self.state.lock().is_deferred = is_deferred;
        self.wake();
    }

    pub fn is_refused(&self, id: ObjectId) -> bool {
        self.state.lock().objects.get(&id).is_some_and(|progress| progress.is_refused(Instant::now()))
    }

    /// Tries the disk again at once, whatever it said last time.
    pub fn retry(&self, id: ObjectId) {
        self.state.lock().objects.entry(id).or_default().refused_until = None;
        self.wake();
    }

    /// Whether the disk is still taking or sealing any of these objects.
    pub fn is_pending(&self, objects: &[Arc<Object>]) -> bool {
        let (state, now, fresh) = (self.state.lock(), Instant::now(), WriteState::default());
        objects.iter().any(|object| state.objects.get(&object.id).unwrap_or(&fresh).is_pending(object, now))
    }

    /// Closes an object that has no user and nothing left to write, so that the cache may evict it.
    pub fn close_if_finished(&self, data: &DataPath, object: &Arc<Object>) {
        let mut state = self.state.lock();
        let may_close =
            data.is_registered(object) && state.objects.entry(object.id).or_default().may_close(object, Instant::now());
        if may_close && data.unregister(object) {
            state.objects.remove(&object.id);
            drop(state);
            object.close_buffer();
            // Bytes from the fleet are checked when the file is sealed, so those of an incomplete file must not stay.
            let is_unchecked = object.disk.if_open().is_some_and(|file| file.expected_digest().is_some())
                && object.disk.sealed().is_none();
            object.disk.if_open().map(|file| object.disk.close(&file));
            if is_unchecked || object.is_deleted.load(Ordering::Relaxed) {
                data.cache.remove(&object.label.name, object.label.size);
            }
        }
    }

    fn work(&self, data: &Arc<DataPath>) -> ! {
        // On Linux this sets the calling thread's priority alone, and the threads that it starts inherit it.
        let _ = rustix::process::nice(NICENESS);
        loop {
            let (object, job) = self.next_job(data);
            self.wake();
            let Some(job) = job else {
                self.close_if_finished(data, &object);
                continue;
            };
            let outcome = match &job {
                WritebackJob::Write { blocks, allocates_ahead } => {
                    self.write(&object, blocks.clone(), *allocates_ahead)
                }
                WritebackJob::Seal => seal(data, &object),
            };
            self.finish(&object, &job, outcome);
            object.changed.notify_waiters();
        }
    }

    /// Waits for a job, or for an object that can be closed.
    fn next_job(&self, data: &DataPath) -> (Arc<Object>, Option<WritebackJob>) {
        let mut state = self.state.lock();
        loop {
            let (mut objects, now, is_deferred) = (data.objects(), Instant::now(), state.is_deferred);
            objects.sort_by_key(|object| !object.has_role(Role::Warmer));
            for object in objects {
                let progress = state.objects.entry(object.id).or_default();
                if progress.may_close(&object, now) {
                    return (object, None);
                }
                let has_turn = !is_deferred || object.has_role(Role::Warmer);
                if let Some(job) = has_turn.then(|| progress.next_job(&object, now)).flatten() {
                    return (object, Some(job));
                }
            }
            self.has_work.wait(&mut state);
        }
    }

    fn finish(&self, object: &Object, job: &WritebackJob, outcome: Result<(), JobFailure>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let progress = state.objects.entry(object.id).or_default();
        match job {
            WritebackJob::Write { blocks, .. } => progress.writing.retain(|other| other != blocks),
            WritebackJob::Seal => progress.is_sealing = false,
        }
        match outcome {
            Ok(()) => {
                progress.claimed.take_if(|(since, _)| now < *since + CLAIM_TIMEOUT);
                object.release_finished_claims();
            }
            Err(JobFailure::ClaimedByAnother) => {
                progress.claimed = Some((progress.claimed.map_or(now, |(since, _)| since), now + RETRY_AFTER_CLAIM));
            }
            Err(JobFailure::Refused) => {
                progress.refused_until = Some(now + RETRY_AFTER_REFUSAL);
                object.claims.lock().clear();
            }
        }
    }

    fn write(&self, object: &Object, blocks: Range<u64>, allocates_ahead: bool) -> Result<(), JobFailure> {
        // The file is opened before the buffer is read. Bytes that fail their digest leave the buffer first, and so they
        // cannot reach the file that replaces theirs.
        let file = object.disk.open_or_create().map_err(|error| self.refusal(&error))?;
        let claim = self.claim(object, &file, blocks.clone());
        object.disk.refresh(blocks.clone());
        // Writing blocks again would break a seal that another process has made.
        let Some(buffer) = object.buffer().filter(|_| !blocks.clone().any(|block| file.has(block))) else {
            return Ok(());
        };
        let _claim = claim?;
        if allocates_ahead {
            // Allocating locks a file against writes, and is slow once those keep the disk busy.
            let _ = file.reserve_all_if_free();
        }
        let write = || {
            file.reserve(blocks.clone())?;
            // A buffer is marked before it gets bytes from the fleet, so the marks are read after the bytes are there.
            let bytes = buffer.read(object.bytes_of(&blocks)).filter(|_| !buffer.is_unverifiable());
            buffer.expected_digest().map(|digest| file.expect(&digest)).transpose()?;
            bytes.map_or(Ok(()), |bytes| file.write(blocks.start, &bytes))
        };
        match write() {
            Ok(()) => object.disk.update(blocks),
            // The next attempt creates a new file.
            Err(Error::Damaged) => _ = object.disk.close(&file),
            // A disk that cannot be written may still be read, so the file stays open.
            Err(error) => return Err(self.refusal(&error)),
        }
        Ok(())
    }

    /// Keeps other processes from doing the same job. One that has held the object up for too long is stopped, or is
    /// waiting for us, and its claims are ignored from then on. Both would write the same bytes.
    fn claim(&self, object: &Object, file: &CacheFile, blocks: Range<u64>) -> Result<Option<Claim>, JobFailure> {
        let claimed = self.state.lock().objects.get(&object.id).and_then(|progress| progress.claimed);
        match file.claim(blocks) {
            Ok(None) if claimed.is_none_or(|(since, _)| since.elapsed() < CLAIM_TIMEOUT) => {
                Err(JobFailure::ClaimedByAnother)
            }
            outcome => Ok(outcome.ok().flatten()),
        }
    }

    fn refusal(&self, error: &Error) -> JobFailure {
        if self.warnings.lock().is_due(Instant::now()) {
            tracing::warn!("some blocks will pass through memory and stay uncached: {error}");
        }
        JobFailure::Refused
    }
}

/// Checks and flushes a complete file. The check reads it into the page cache. The buffer stays whole meanwhile, so that
/// opens can get passthrough, unless memory has no room for both. It then gives way part by part.
fn seal(data: &Arc<DataPath>, object: &Arc<Object>) -> Result<(), JobFailure> {
    let file = object.disk.open_or_create().map_err(|_| JobFailure::Refused)?;
    let _claim = data.writeback.claim(object, &file, 0..1)?;
    let verifier = object.verifier();
    if verifier.next_block() > 0 && digests::hash_present_blocks(data, object) == verifier::HashProgress::Failed {
        return Ok(());
    }
    data.announce(object, PageEvent::OnDisk);
    let spare = data.memory_capacity().saturating_sub(data.budget.used());
    let buffer = object.buffer().filter(|_| spare < object.label.size);
    let evict = |blocks: Range<u64>| {
        let pages = blocks.start / BLOCKS_PER_PAGE..blocks.end.div_ceil(BLOCKS_PER_PAGE);
        buffer.as_ref().map(|buffer| buffer.evict(pages));
    };
    if !data.settings.reads_back {
        file.trust_own_writes();
    }
    let outcome = file.make_durable(verifier.verified_checksums().as_deref(), evict);
    object.disk.update(object.disk.all_blocks());
    match outcome {
        Ok(()) => {
            verifier.pass();
            object.disk.sealed();
            // A read-only disk takes no seal.
            object.disk.is_durable().then_some(()).ok_or(JobFailure::Refused)
        }
        Err(error @ (Error::Mismatch | Error::Unexpected)) => {
            digests::discard_file(data, object, &file, &error);
            Ok(())
        }
        // The blocks that failed their checksums are written again, if the buffer still has them.
        Err(Error::Absent) => Ok(()),
        Err(Error::Damaged) => {
            object.disk.close(&file);
            Ok(())
        }
        Err(error) => {
            tracing::warn!(object = object.label.name, "cannot make the cached copy durable: {error}");
            // A failed sync has removed the file.
            object.disk.close(&file);
            Err(JobFailure::Refused)
        }
    }
}

/// A file under one block is never read by passthrough, so its checksums alone make it safe.
fn needs_seal(object: &Object) -> bool {
    let is_worth_a_seal = object.label.size >= BLOCK_SIZE || object.has_role(Role::Warmer);
    is_worth_a_seal && !object.disk.is_durable() && object.disk.blocks.is_full()
}

/// The first run in the set, cut to the length of one write.
pub(super) fn first_run(blocks: &FixedBitSet) -> Option<Range<u64>> {
    let start = blocks.minimum()?;
    let length = (start..start + MAX_WRITE).take_while(|&block| blocks.contains(block)).count();
    Some(start as u64..(start + length) as u64)
}
