//! Decides which blocks to request next. It does no I/O and takes the time as an argument.

#[cfg(test)]
mod fleet_simulation;
mod spread;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;
use spread::Spread;
use weightfs_cache::{BLOCK_SIZE, BLOCKS_PER_PAGE};

use super::{ObjectId, blocks_of};
use crate::origin::fleet::{CHUNK_SIZE, Placement};
use crate::origin::{ErrorKind, StoreError};

/// The most blocks in one request.
const MAX_REQUEST: u64 = 32;
/// Beyond this many blocks, the work that a request costs is small beside the work for its bytes.
const LONG_REQUEST: u64 = 16;
/// A request takes its memory when it starts. The buffer must have room for this many at once to fill a network.
const REQUESTS_PER_BUFFER: u64 = 64;
/// After a request has failed for good, the prefetch of its object pauses. The pause doubles while failures go on.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);

/// A prefetch handle, or one waiting read.
pub type Owner = u64;

/// A read that is waiting outranks all of these.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Priority {
    /// A reader is about to wait for it.
    Urgent,
    /// Just ahead of a run of reads.
    Near,
    /// Part of a tensor that has been touched.
    Soon,
    Guess,
}

const PRIORITIES: [Priority; 4] = [Priority::Urgent, Priority::Near, Priority::Soon, Priority::Guess];

/// What the scheduler asks about an object. The answers involve no I/O.
pub trait Presence: Clone {
    fn size(&self) -> u64;

    /// Whether the block is in memory or on the disk.
    fn has(&self, block: u64) -> bool;

    /// Whether the block was evicted before it reached the disk. Its reader has most likely had it.
    fn was_dropped(&self, block: u64) -> bool;

    /// Whether a reader takes its blocks as they arrive.
    fn is_being_read(&self) -> bool;

    /// Whether memory has already been set aside for all of it.
    fn is_pinned(&self) -> bool;
}

/// What has been measured of the network.
#[derive(Clone, Copy)]
pub struct Network {
    /// Bytes to keep requested.
    pub window: u64,
    /// The members of the fleet that are worth asking.
    pub fleet_members: u64,
    /// The blocks that the store reads at a time, at least 1. A shorter request costs it as much.
    pub unit: u64,
}

/// What the buffer can take, in blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BufferSpace {
    pub capacity: u64,
    /// The capacity minus the unread blocks that exist only in the buffer.
    pub free: u64,
}

impl BufferSpace {
    /// Each priority leaves part of the buffer to those above it, for readers that turn to another part of the model.
    fn for_priority(self, priority: Priority) -> u64 {
        match priority {
            Priority::Urgent => u64::MAX,
            Priority::Near => self.free,
            Priority::Soon => self.free.saturating_sub(self.capacity / 16),
            Priority::Guess => self.free.saturating_sub(self.capacity / 8),
        }
    }
}

/// Blocks that are to be fetched with one request.
#[derive(Clone, Debug)]
pub struct RangeRequest {
    pub object: ObjectId,
    pub blocks: Range<u64>,
    /// A reader waits for it, or is about to.
    pub is_urgent: bool,
    /// Its part of the window, in blocks. A long request counts only for what it can have on the wire.
    window_share: u64,
    /// Its chunk's owner in the fleet, if that is known.
    member: Option<usize>,
}

impl RangeRequest {
    fn new(object: ObjectId, blocks: Range<u64>, is_urgent: bool) -> Self {
        Self { object, window_share: blocks.end - blocks.start, blocks, is_urgent, member: None }
    }
}

/// The last request of an object that failed for good.
pub struct Failure {
    pub error: StoreError,
    pub at: Instant,
    pause: Duration,
}

struct ScheduledObject<P> {
    object: P,
    in_flight: FixedBitSet,
    failure: Option<Failure>,
    /// Which member of the fleet has each chunk, as of the last request.
    placement: Option<Arc<Placement>>,
    last_wait: Option<Instant>,
}

impl<P: Presence> ScheduledObject<P> {
    fn needs(&self, block: u64, priority: Priority) -> bool {
        let is_for_a_reader = matches!(priority, Priority::Urgent | Priority::Near);
        let is_skipped = !is_for_a_reader && self.object.was_dropped(block) && !self.object.is_pinned();
        !self.in_flight.contains(block as usize) && !self.object.has(block) && !is_skipped
    }

    /// The first run of at most `most` blocks that need a request.
    fn first_needed(&self, mut blocks: Range<u64>, priority: Priority, most: u64) -> Option<Range<u64>> {
        let start = blocks.find(|&block| self.needs(block, priority))?;
        let more = blocks.take(most as usize - 1).take_while(|&block| self.needs(block, priority)).count();
        Some(start..start + 1 + more as u64)
    }

    fn has_in_flight(&self, blocks: &Range<u64>) -> bool {
        self.in_flight.contains_any_in_range(blocks.start as usize..blocks.end as usize)
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.failure.as_ref().is_some_and(|failure| now < failure.at + failure.pause)
    }

    fn is_gone(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.error.kind == ErrorKind::Changed)
    }
}

/// A range of blocks to prefetch. It stays queued until they have arrived, so a failed request loses nothing.
struct PrefetchRange {
    owner: Owner,
    object: ObjectId,
    blocks: Range<u64>,
    /// The blocks before this one have been requested, or did not need to be.
    next: u64,
}

struct WaitingRead {
    object: ObjectId,
    blocks: Range<u64>,
    since: Instant,
}

pub struct Scheduler<P> {
    max_requests: usize,
    /// Bytes a second, for prefetching.
    rate_limit: Option<f64>,
    objects: HashMap<ObjectId, ScheduledObject<P>>,
    reads: BTreeMap<Owner, WaitingRead>,
    queues: [VecDeque<PrefetchRange>; PRIORITIES.len()],
    requests: usize,
    blocks_in_flight: u64,
    window_used: u64,
    room: BufferSpace,
    spread: Spread,
    /// Under a rate limit, when the next prefetch may start.
    next_start: Option<Instant>,
    /// More is wanted than the window allows.
    pub is_window_full: bool,
    /// More is wanted than the buffer can take.
    pub is_out_of_room: bool,
}

impl<P: Presence> Scheduler<P> {
    pub fn new(max_requests: usize, rate_limit: Option<f64>) -> Self {
        Self {
            max_requests,
            rate_limit,
            objects: HashMap::new(),
            reads: BTreeMap::new(),
            queues: Default::default(),
            requests: 0,
            blocks_in_flight: 0,
            window_used: 0,
            room: BufferSpace::default(),
            spread: Spread::default(),
            next_start: None,
            is_window_full: false,
            is_out_of_room: false,
        }
    }

    pub fn add(&mut self, id: ObjectId, object: P) {
        let in_flight = FixedBitSet::with_capacity(blocks_of(&(0..object.size())).end as usize);
        self.objects.insert(id, ScheduledObject { object, in_flight, failure: None, placement: None, last_wait: None });
    }

    /// The object must have no owners and no requests left.
    pub fn remove(&mut self, id: ObjectId) {
        self.objects.remove(&id);
    }

    pub fn object(&self, id: ObjectId) -> &P {
        &self.objects[&id].object
    }

    /// Takes a new measurement, which does not count the requests in flight.
    pub fn set_room(&mut self, room: BufferSpace) {
        self.room = BufferSpace { free: room.free.saturating_sub(self.blocks_in_flight), ..room };
    }

    pub fn set_placement(&mut self, id: ObjectId, placement: Option<Arc<Placement>>) {
        self.entry(id).placement = placement;
    }

    pub fn prefetch(&mut self, owner: Owner, object: ObjectId, blocks: Range<u64>, priority: Priority) {
        let queue = &mut self.queues[priority as usize];
        match queue.back_mut().filter(|last| (last.owner, last.object) == (owner, object)) {
            Some(last) if (last.blocks.start..=last.blocks.end).contains(&blocks.start) => {
                (last.blocks.end, last.next) = (last.blocks.end.max(blocks.end), last.next.min(blocks.start));
            }
            _ => queue.push_back(PrefetchRange { owner, object, next: blocks.start, blocks }),
        }
    }

    /// Says that a reader cannot go on without these blocks. It may be repeated.
    pub fn wait(&mut self, owner: Owner, object: ObjectId, blocks: Range<u64>, now: Instant) {
        self.entry(object).last_wait = Some(now);
        self.reads.entry(owner).or_insert(WaitingRead { object, blocks, since: now });
    }

    pub fn cancel(&mut self, owner: Owner) {
        if self.reads.remove(&owner).is_none() {
            self.queues.iter_mut().for_each(|queue| queue.retain(|range| range.owner != owner));
        }
    }

    /// The request to start now, if there is one. Call it after every event, until it gives none.
    pub fn next(&mut self, network: Network, now: Instant) -> Option<RangeRequest> {
        let mut request = self.next_for_reader(now).or_else(|| self.next_prefetch(network, now))?;
        let entry = self.objects.get_mut(&request.object)?;
        if network.fleet_members > 0 && entry.object.size() > CHUNK_SIZE {
            request.blocks = spread::needed_of_chunk(entry, request.blocks.start);
            request.window_share = request.blocks.end - request.blocks.start;
            request.member = spread::owner(entry, request.blocks.start);
        }
        entry.in_flight.insert_range(request.blocks.start as usize..request.blocks.end as usize);
        let length = request.blocks.end - request.blocks.start;
        if !entry.object.is_pinned() {
            self.room.free = self.room.free.saturating_sub(length);
        }
        if let Some(member) = request.member {
            self.spread.begin(member);
        }
        self.requests += 1;
        self.blocks_in_flight += length;
        self.window_used += request.window_share;
        if let Some(limit) = self.rate_limit {
            let start = self.next_start.map_or(now, |next| next.max(now));
            self.next_start = Some(start + Duration::from_secs_f64((length * BLOCK_SIZE) as f64 / limit));
        }
        Some(request)
    }

    /// Ends a request. `undelivered` are the blocks that it did not bring.
    pub fn complete(&mut self, request: &RangeRequest, undelivered: Range<u64>) {
        self.requests -= 1;
        self.blocks_in_flight -= request.blocks.end - request.blocks.start;
        self.window_used -= request.window_share;
        if let Some(member) = request.member {
            self.spread.end(member);
        }
        let entry = self.entry(request.object);
        entry.in_flight.remove_range(request.blocks.start as usize..request.blocks.end as usize);
        if undelivered.is_empty() {
            entry.failure = None;
            return;
        }
        let ranges = self.queues.iter_mut().flatten().filter(|range| range.object == request.object);
        for range in ranges.filter(|range| range.blocks.start < undelivered.end) {
            range.next = range.next.min(undelivered.start.max(range.blocks.start));
        }
    }

    /// Fails those who wait for the object, and pauses its prefetch.
    pub fn fail(&mut self, id: ObjectId, error: StoreError, now: Instant) {
        let entry = self.entry(id);
        let pause = match &entry.failure {
            // Requests that were in flight together fail together.
            Some(last) if now < last.at + last.pause => last.pause,
            Some(last) => (last.pause * 2).min(MAX_PAUSE),
            None => FIRST_PAUSE,
        };
        entry.failure = Some(Failure { error, at: now, pause });
    }

    pub fn failure(&self, id: ObjectId) -> Option<&Failure> {
        self.objects[&id].failure.as_ref()
    }

    /// When a reader last had to wait for the object.
    pub fn last_wait(&self, id: ObjectId) -> Option<Instant> {
        self.objects[&id].last_wait
    }

    pub fn is_waited_for(&self, id: ObjectId) -> bool {
        self.reads.values().any(|read| read.object == id)
    }

    pub fn is_wanted(&self, id: ObjectId) -> bool {
        self.is_waited_for(id) || self.queues.iter().flatten().any(|range| range.object == id)
    }

    pub fn has_ranges_of(&self, owner: Owner) -> bool {
        self.queues.iter().flatten().any(|range| range.owner == owner)
    }

    pub fn has_requests_for(&self, id: ObjectId) -> bool {
        !self.objects[&id].in_flight.is_clear()
    }

    pub fn requests(&self) -> usize {
        self.requests
    }

    pub fn is_out_of_connections(&self) -> bool {
        self.requests >= self.max_requests
    }

    pub fn is_idle(&self) -> bool {
        self.requests == 0 && self.reads.is_empty() && self.queues.iter().all(VecDeque::is_empty)
    }

    /// When a rate limit next allows a prefetch that is queued.
    pub fn next_start(&self) -> Option<Instant> {
        self.next_start.filter(|_| !self.is_idle())
    }

    fn entry(&mut self, id: ObjectId) -> &mut ScheduledObject<P> {
        self.objects.get_mut(&id).expect("an object is added before it is used")
    }

    fn next_for_reader(&self, now: Instant) -> Option<RangeRequest> {
        if self.requests >= self.max_requests + self.max_requests / 4 {
            return None;
        }
        self.reads.values().find_map(|read| {
            let entry = &self.objects[&read.object];
            // The reader is about to hear of that failure.
            if entry.is_paused(now) && entry.failure.as_ref().is_some_and(|failure| failure.at >= read.since) {
                return None;
            }
            let blocks = entry.first_needed(read.blocks.clone(), Priority::Urgent, BLOCKS_PER_PAGE)?;
            Some(RangeRequest::new(read.object, blocks, true))
        })
    }

    fn next_prefetch(&mut self, network: Network, now: Instant) -> Option<RangeRequest> {
        (self.is_window_full, self.is_out_of_room) = (false, false);
        if self.next_start.is_some_and(|next| now < next) {
            return None;
        }
        let window = network.window / BLOCK_SIZE;
        for priority in PRIORITIES {
            let is_urgent = priority == Priority::Urgent;
            let mut index = 0;
            while let Some(range) = self.queues[priority as usize].get_mut(index) {
                let (id, entry) = (range.object, &self.objects[&range.object]);
                let run = entry.first_needed(range.next..range.blocks.end, priority, MAX_REQUEST);
                range.next = run.as_ref().map_or(range.blocks.end, |run| run.start);
                if entry.is_gone() || run.is_none() && !entry.has_in_flight(&range.blocks) {
                    self.queues[priority as usize].remove(index);
                    continue;
                }
                index += 1;
                let Some(run) = run.filter(|_| !entry.is_paused(now)) else { continue };
                if self.is_out_of_connections() || self.window_used >= window + u64::from(is_urgent) * window / 4 {
                    self.is_window_full = true;
                    return None;
                }
                let room = if entry.object.is_pinned() { u64::MAX } else { self.room.for_priority(priority) };
                if room < BLOCKS_PER_PAGE {
                    self.is_out_of_room = true;
                    continue;
                }
                let spread =
                    if is_urgent { None } else { spread::pick_across_fleet(self, network.fleet_members, room, now) };
                return Some(spread.unwrap_or_else(|| self.cut_request(id, run, network, room, is_urgent)));
            }
        }
        None
    }

    /// Chooses a request's length. Requests share the network, so long ones would delay a reader's next block. They are
    /// used only for objects that nobody reads yet, and shrink as the backlog ends so that no connection finishes alone.
    fn cut_request(&self, id: ObjectId, run: Range<u64>, network: Network, room: u64, is_urgent: bool) -> RangeRequest {
        let (window, unit) = (network.window / BLOCK_SIZE, network.unit);
        // This is small enough to spread the window over many connections.
        let usual = window.div_ceil(32).min(8).max(window / self.max_requests as u64).clamp(1, MAX_REQUEST);
        let size = if self.object(id).is_being_read() { usual } else { (usual * 4).min(LONG_REQUEST).max(usual) };
        let fits = (self.room.capacity / REQUESTS_PER_BUFFER).max(BLOCKS_PER_PAGE).min(room);
        let size = size.min(self.backlog() / 24).max(1).next_multiple_of(unit).min(fits);
        // Ending on an even block gives the next request whole huge pages.
        let end = if size > 1 { (run.start + size) & !1 } else { run.start + 1 };
        let request = RangeRequest::new(id, run.start..end.min(run.end), is_urgent);
        RangeRequest { window_share: usual.next_multiple_of(unit).min(request.window_share), ..request }
    }

    fn backlog(&self) -> u64 {
        let ranges = self.queues.iter().flat_map(|queue| queue.iter().take(64));
        ranges.map(|range| range.blocks.end - range.next).sum::<u64>() + self.blocks_in_flight
    }
}
