//! Every rule about what the loader of one model wants, and for how long.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::PrefetchMode;
use super::hints::LoaderHints;
use super::planner::{Fetch, Planner, Tensors};
use super::profiles::recorder::ProfileRecorder;
use super::profiles::replay::{ProfileReplay, ReplayBasis};
use super::profiles::{ProfileUpdate, ProfiledTensors};
use super::program::Program;
use super::streams::Streams;
use crate::data::Priority;
use crate::format::Format;

/// `from_pretrained` builds its empty model between the index and the first shard, which takes at least this long. A
/// reader of headers may look for the same files, but goes on at once.
const MIN_BUILD_TIME: Duration = Duration::from_millis(20);
/// The kernel reports a close in the background, so it can arrive this long after the next open.
const LATE_CLOSE: Duration = Duration::from_millis(10);
/// A model that has been idle for this long has been loaded. It also bridges a script's gap between two commands.
const SETTLED: Duration = Duration::from_secs(1);
/// A load that has yet to open some shards lasts through a pause of this length.
const PAUSE: Duration = Duration::from_secs(10);
/// The readahead of one run of reads is limited to one part in this many of the buffers' capacity, which is what the
/// lower priorities leave free.
const LEAD_SHARE: u64 = 16;

#[derive(Debug, PartialEq)]
pub(super) enum LoadAction {
    Fetch(Fetch),
    /// A fetch predicted by a replay. The next [`LoadAction::CancelReplay`] cancels it.
    Replay(Fetch),
    CancelReplay,
    /// The loader has gone. Cancel everything.
    Abandon,
}

/// What has been measured lately.
#[derive(Clone, Copy)]
pub(super) struct Conditions {
    /// The network's rate, in bytes a second.
    pub rate: f64,
    /// The bytes that the buffers can hold.
    pub buffer_capacity: u64,
}

#[derive(Default)]
struct LoadShard {
    size: Option<u64>,
    cached: u64,
    /// The process behind each open handle.
    openers: Vec<u32>,
    last_opened: Option<Instant>,
    streams: Streams,
}

pub(super) struct Load {
    mode: PrefetchMode,
    readahead: u64,
    planner: Planner,
    shards: Vec<LoadShard>,
    /// Bytes that are known to be needed from the network.
    missing: u64,
    /// How far ahead of a run of reads to fetch before all guesses.
    most_ahead: u64,
    /// The processes on whose behalf it fetches. 0 is any that we cannot see.
    loaders: BTreeSet<u32>,
    /// The last process that turned to the index after it had looked for the weights in one file, and when.
    index_fallback: Option<(u32, Instant)>,
    replay: Option<ProfileReplay>,
    recorder: ProfileRecorder,
    profile_update: Option<ProfileUpdate>,
    /// When to look whether a process still holds the shard before this one.
    pending_close_check: Option<(Instant, usize, u32)>,
    /// Plans for shards that have not been looked up yet.
    deferred: Vec<Fetch>,
    steps: Vec<LoadAction>,
    last_request: Instant,
    last_seen_alive: Instant,
    pub last_active: Instant,
}

impl Load {
    pub fn new(mode: PrefetchMode, shards: usize, readahead: u64, now: Instant) -> Self {
        Self {
            mode,
            readahead,
            planner: Planner::new(mode, shards, readahead),
            shards: (0..shards).map(|_| LoadShard::default()).collect(),
            missing: 0,
            most_ahead: 0,
            loaders: BTreeSet::new(),
            index_fallback: None,
            replay: None,
            recorder: ProfileRecorder::default(),
            profile_update: None,
            pending_close_check: None,
            deferred: Vec::new(),
            steps: Vec::new(),
            last_request: now,
            last_seen_alive: now,
            last_active: now,
        }
    }

    /// Gives a shard's size, and how much of it is on this machine.
    pub fn set_size(&mut self, index: usize, size: u64, cached: u64) {
        let shard = &mut self.shards[index];
        self.missing -= shard.size.map_or(0, |size| size - shard.cached);
        (shard.size, shard.cached) = (Some(size), cached.min(size));
        self.missing += size - shard.cached;
    }

    /// Gives a shard's tensors, if it has a header.
    pub fn describe(&mut self, index: usize, size: u64, tensors: Option<Tensors>) {
        self.planner.describe(index, size, tensors);
    }

    pub fn describe_as_cached(&mut self, index: usize, size: u64) {
        self.planner.describe_as_cached(index, size);
    }

    /// Says that the model's index was read at `read_at`, and that all shards have been looked up since.
    pub fn index_read(&mut self, pid: u32, read_at: Instant) {
        self.add_loader(pid, read_at);
        if self.mode == PrefetchMode::Model {
            self.planner.expect_whole_model(0);
        }
    }

    /// Says that a process has opened the index after it had looked for the weights in one file.
    pub fn unsharded_file_missed(&mut self, pid: u32, now: Instant) {
        self.index_fallback = Some((pid, now));
    }

    /// Says what a program is expected to read: a part, or else everything. All shards have been looked up.
    pub fn replay(
        &mut self,
        pid: u32,
        program: &Program,
        basis: ReplayBasis,
        part: Option<&ProfiledTensors>,
        now: Instant,
    ) {
        let is_planned_already = (0..self.shards.len()).any(|index| self.planner.is_whole(index));
        if self.replay.is_some() || is_planned_already || part.is_none() && self.mode != PrefetchMode::Auto {
            return;
        }
        self.add_loader(pid, now);
        if basis != ReplayBasis::Engine {
            self.recorder.expect(program);
        }
        self.planner.expect_misses();
        self.replay = Some(match part {
            Some(part) => ProfileReplay::of_part(basis, self.planner.ranges_of(part), self.shards.len(), now),
            None => ProfileReplay::of_everything(basis, self.shards.iter().map(|shard| shard.size.unwrap_or(0)), now),
        });
    }

    /// Cancels the replay and releases the fetches that it held back. From then on only reads drive the prefetch.
    pub fn cancel_replay(&mut self) {
        if let Some(replay) = self.replay.take() {
            self.deferred.extend(replay.into_withheld());
            self.steps.push(LoadAction::CancelReplay);
        }
    }

    /// Says which program has opened a shard. Returns whether that is the first of this load.
    pub fn note_program(&mut self, program: Option<&Program>, loader_hints: LoaderHints) -> bool {
        let is_first = !self.recorder.has_begun();
        self.recorder.note_open(program, loader_hints.since_config);
        is_first
    }

    pub fn open(&mut self, index: usize, pid: u32, now: Instant) {
        self.add_loader(pid, now);
        let shard = &mut self.shards[index];
        shard.last_opened = Some(now);
        shard.openers.push(pid);
        self.planner.open(index);
    }

    /// Says what the opener of a shard had done before.
    pub fn classified(
        &mut self,
        index: usize,
        pid: u32,
        format: Option<Format>,
        loader_hints: LoaderHints,
        now: Instant,
    ) {
        let opened = self.shards[index].last_opened.unwrap_or(now);
        let index_fallback = self.index_fallback.take_if(|(process, _)| *process == pid);
        let is_from_pretrained = index_fallback.is_some_and(|(_, at)| opened >= at + MIN_BUILD_TIME);
        // A program that only browses headers reads no config. An engine or a pipeline reads all the weights.
        if self.planner.is_whole(index) || loader_hints.since_config.is_none() && !loader_hints.is_engine {
            return;
        }
        let reads_all = loader_hints.is_engine || loader_hints.is_part_of_a_pipeline || is_from_pretrained;
        if reads_all || format == Some(Format::TorchZip) {
            self.planner.expect_whole_model(index);
        } else if self.holds_the_one_before(index, pid) {
            self.pending_close_check = Some((now + LATE_CLOSE, index, pid));
        }
    }

    pub fn close(&mut self, index: usize, pid: u32) {
        let shard = &mut self.shards[index];
        if let Some(position) = shard.openers.iter().position(|&opener| opener == pid) {
            shard.openers.swap_remove(position);
        }
    }

    /// `missed` says that the read has to wait for the network.
    pub fn read(&mut self, index: usize, bytes: Range<u64>, missed: bool, now: Instant) {
        (self.last_request, self.last_active) = (now, now);
        self.recorder.note_read();
        if let Some(replay) = &mut self.replay {
            replay.note_read(index, &bytes);
            if replay.is_wrong() {
                self.cancel_replay();
            }
        }
        if self.planner.is_whole(index) {
            let slack = 2 * self.readahead;
            let reach = self.shards[index].streams.note(&bytes, slack).reach(slack, self.most_ahead);
            // A miss may mean that what was fetched for this reader has been evicted.
            if let Some(reach) = reach.filter(|reach| reach.is_due || missed) {
                self.deferred.push(Fetch { shard: index, bytes: bytes.start..reach.end, priority: Priority::Near });
            }
        }
        self.planner.read(index, bytes, missed);
    }

    /// Call it a few times a second.
    pub fn tick(&mut self, is_alive: impl Fn(u32) -> bool, now: Instant) {
        if self.loaders.is_empty() {
            return;
        }
        // A mapping keeps its handle open, unless it is by passthrough.
        if self.is_open() || self.loaders.iter().any(|&pid| pid != 0 && is_alive(pid)) {
            self.last_seen_alive = now;
        }
        let has_gone = now > self.last_seen_alive + if self.loaders.contains(&0) { PAUSE } else { SETTLED };
        let is_overdue =
            !self.recorder.has_begun() && self.replay.as_ref().is_some_and(|replay| replay.is_overdue(now));
        if has_gone || is_overdue || self.recorder.has_begun() && now > self.last_request + SETTLED {
            self.prepare_profile_update();
        }
        if has_gone || is_overdue && !self.is_open() {
            (self.replay, self.recorder) = (None, ProfileRecorder::default());
            self.planner.forget_loader();
            self.loaders.clear();
            self.deferred.clear();
            self.steps.push(LoadAction::Abandon);
        }
    }

    /// Prepares an update of the loader's access profile from what it has read so far.
    pub fn prepare_profile_update(&mut self) {
        if let Some(profile_update) =
            self.recorder.profile_update(&self.planner).filter(|_| self.mode != PrefetchMode::Model)
        {
            self.profile_update = Some(profile_update);
        }
    }

    pub fn take_profile_update(&mut self) -> Option<ProfileUpdate> {
        self.profile_update.take()
    }

    /// When to call [`Self::steps`] again if no event comes first.
    pub fn deadline(&self) -> Option<Instant> {
        self.pending_close_check.map(|(moment, ..)| moment)
    }

    /// What to do now. Call it after every event.
    pub fn steps(&mut self, conditions: Conditions, now: Instant) -> Vec<LoadAction> {
        self.planner.set_rate(conditions.rate);
        self.most_ahead = conditions.buffer_capacity / LEAD_SHARE;
        if let Some((_, index, pid)) = self.pending_close_check.take_if(|(moment, ..)| now >= *moment)
            && self.holds_the_one_before(index, pid)
        {
            // The loader will begin with the shard that it opened first.
            self.planner.expect_whole_model(index - 1);
        }
        let mut plan = std::mem::take(&mut self.deferred);
        match &mut self.replay {
            None => plan.extend(self.planner.take_plan()),
            Some(replay) => {
                plan.extend(self.planner.take_plan().into_iter().flat_map(|fetch| replay.admit(fetch)));
                self.steps.extend(replay.due(conditions.rate).into_iter().map(LoadAction::Replay));
            }
        }
        for mut fetch in plan {
            let Some(size) = self.shards[fetch.shard].size else {
                self.deferred.push(fetch);
                continue;
            };
            fetch.bytes.end = fetch.bytes.end.min(size);
            if !fetch.bytes.is_empty() {
                self.steps.push(LoadAction::Fetch(fetch));
            }
        }
        std::mem::take(&mut self.steps)
    }

    /// Whether all of a shard is expected to be read.
    pub fn is_whole(&self, index: usize) -> bool {
        self.planner.is_whole(index)
    }

    /// Whether passthrough would hide the reads that have yet to confirm an access profile, or to correct it.
    pub fn needs_to_see_reads(&self, index: usize) -> bool {
        let is_replaying_profile = self.replay.as_ref().is_some_and(|replay| !replay.is_of_engine());
        is_replaying_profile && !self.planner.is_whole(index) && !self.planner.was_cached(index)
    }

    pub fn shape(&self) -> Option<u64> {
        self.planner.shape()
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().filter_map(|shard| shard.size).sum()
    }

    pub fn missing_bytes(&self) -> u64 {
        self.missing
    }

    pub fn cached_bytes(&self, index: usize) -> u64 {
        self.shards[index].cached
    }

    pub fn loaders(&self) -> &BTreeSet<u32> {
        &self.loaders
    }

    /// Whether it has opened a shard lately, or read through the mount.
    pub fn is_asking(&self, now: Instant) -> bool {
        now < self.last_request + SETTLED
    }

    pub fn has_begun(&self) -> bool {
        self.shards.iter().any(|shard| shard.last_opened.is_some())
    }

    /// Whether a shard has been opened and closed again.
    pub fn is_done_with(&self, index: usize) -> bool {
        self.shards[index].last_opened.is_some() && self.shards[index].openers.is_empty()
    }

    pub fn is_settled(&self, now: Instant) -> bool {
        now > self.last_active + SETTLED
    }

    /// Whether it is time to report it. A loader may work on one shard for seconds before it opens the next.
    pub fn has_finished(&self, now: Instant) -> bool {
        self.is_settled(now) && (self.loaders.is_empty() || !self.may_open_more(now))
    }

    fn may_open_more(&self, now: Instant) -> bool {
        self.shards.iter().any(|shard| shard.last_opened.is_none()) && now <= self.last_active + PAUSE
    }

    /// Whether the next open starts afresh.
    pub fn is_over(&self, now: Instant) -> bool {
        let is_awaited = self.replay.is_some() && !self.recorder.has_begun();
        self.is_settled(now) && !self.is_open() && !is_awaited && !self.may_open_more(now)
    }

    fn is_open(&self) -> bool {
        self.shards.iter().any(|shard| !shard.openers.is_empty())
    }

    fn add_loader(&mut self, pid: u32, now: Instant) {
        self.loaders.insert(pid);
        (self.last_request, self.last_seen_alive, self.last_active) = (now, now, now);
    }

    /// transformers opens every shard before it touches a tensor. A pipeline stage closes each before the next.
    fn holds_the_one_before(&self, index: usize, pid: u32) -> bool {
        let is_held = |before: usize| self.shards[before].openers.contains(&pid) && !self.planner.is_touched(before);
        index.checked_sub(1).is_some_and(is_held)
    }
}
