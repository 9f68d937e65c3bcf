//! The planner: opens and reads of one model in, ranges to fetch out. It does no I/O and reads no clock.
//!
//! Reads become touches of tensors here. `forecast` turns touches into guesses, and `slices` narrows those to a
//! rank's rows.

mod forecast;
mod slices;
#[cfg(test)]
mod tests;
mod units;

use std::collections::HashMap;
use std::ops::Range;

use forecast::{Forecast, UnitIndex};
use slices::{Share, Slices};
pub use units::Tensors;
use units::Unit;

use super::PrefetchMode;
use super::streams::Streams;
use crate::data::Priority;
use crate::prefetch::profiles::ProfiledTensors;

/// No access profile is stored for a partial load of more tensors than this.
const MAX_REMEMBERED: usize = 50_000;
const MIB: u64 = 1 << 20;
const MAX_PAGE_SIZE: u64 = 64 << 10;
/// Reads that are kept until their file's header has been parsed.
const MAX_EARLY_READS: usize = 256;

#[derive(Debug, PartialEq)]
pub struct Fetch {
    pub shard: usize,
    pub bytes: Range<u64>,
    pub priority: Priority,
}

#[derive(Default)]
struct PlannedShard {
    shape: Shape,
    size: u64,
    units: Vec<Unit>,
    /// A hash of its tensors' names.
    names: u64,
    streams: Streams,
    early_reads: Vec<(Range<u64>, bool)>,
    /// Bytes in units, and how many of them are touched. For a plain file, its size and the bytes read.
    weight: u64,
    touched: u64,
    opened: bool,
    whole: bool,
}

impl PlannedShard {
    fn is_covered(&self) -> bool {
        self.shape == Shape::Cached || self.touched >= self.weight / 10 * 9
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Shape {
    #[default]
    Pending,
    Plain,
    Tensors,
    /// Needs no plan, and may be read without our seeing it.
    Cached,
}

pub enum ReadCoverage {
    Nothing,
    Part(ProfiledTensors),
    Everything,
}

pub struct Planner {
    mode: PrefetchMode,
    /// The kernel's readahead window. Reads spill this far past what a loader asked for.
    readahead_span: u64,
    /// The network's rate, in bytes a second.
    rate: u64,
    shards: Vec<PlannedShard>,
    forecast: Forecast,
    slices: Slices,
    /// The loader takes whole shards, one after another.
    sweeping: bool,
    /// Until a read has to wait for the network, the cache evidently holds what this loader wants.
    has_missed: bool,
    plan: Vec<Fetch>,
}

impl Planner {
    pub fn new(mode: PrefetchMode, shards: usize, readahead: u64) -> Self {
        // Torch advises sequential access, which doubles the window.
        let readahead_span = 2 * readahead;
        let shards = (0..shards).map(|_| PlannedShard::default()).collect();
        let (forecast, slices) = Default::default();
        Self {
            mode,
            readahead_span,
            rate: 0,
            shards,
            forecast,
            slices,
            sweeping: false,
            has_missed: false,
            plan: Vec::new(),
        }
    }

    pub fn set_rate(&mut self, bytes_per_second: f64) {
        self.rate = bytes_per_second as u64;
    }

    /// Gives a shard's size, and its tensors if it has a header.
    pub fn describe(&mut self, index: usize, size: u64, tensors: Option<Tensors>) {
        let shard = &mut self.shards[index];
        if shard.shape != Shape::Pending {
            return;
        }
        shard.names = tensors.as_ref().map_or(0, Tensors::names);
        (shard.size, shard.units) = (size, tensors.map(Tensors::into_units).unwrap_or_default());
        (shard.shape, shard.weight) = match shard.units.iter().map(Unit::size).sum() {
            0 => (Shape::Plain, size),
            weight => (Shape::Tensors, weight),
        };
        self.forecast.learn(index, &shard.units);
        for (bytes, missed) in std::mem::take(&mut shard.early_reads) {
            self.read(index, bytes, missed);
        }
    }

    pub fn describe_as_cached(&mut self, index: usize, size: u64) {
        let shard = &mut self.shards[index];
        if shard.shape == Shape::Pending {
            (shard.shape, shard.size) = (Shape::Cached, size);
        }
    }

    pub fn open(&mut self, index: usize) {
        self.shards[index].opened = true;
        // Request the shard again, because its prefetched blocks may have been evicted.
        if self.shards[index].whole {
            self.plan.push(Fetch { shard: index, bytes: 0..u64::MAX, priority: Priority::Guess });
        }
        if self.mode == PrefetchMode::Model {
            self.expect_whole_model(index);
        } else if self.sweeping {
            self.sweep_from(index);
        }
    }

    /// Plans to fetch the whole model, starting with shard `first`. It has no effect unless the mode is auto or model.
    pub fn expect_whole_model(&mut self, first: usize) {
        if matches!(self.mode, PrefetchMode::Auto | PrefetchMode::Model) {
            self.has_missed = true;
            (first..self.shards.len()).chain(0..first).for_each(|index| self.request_shard(index));
        }
    }

    /// Releases plans without waiting for a miss. During a replay, a hit does not show that the cache held the data
    /// already.
    pub fn expect_misses(&mut self) {
        self.has_missed = true;
    }

    /// Whether a shard was wholly cached before this load.
    pub fn was_cached(&self, index: usize) -> bool {
        self.shards[index].shape == Shape::Cached
    }

    /// Notes a read from the kernel. `missed` says that it has to wait for the network.
    pub fn read(&mut self, index: usize, bytes: Range<u64>, missed: bool) {
        if self.mode == PrefetchMode::Off || bytes.is_empty() {
            return;
        }
        self.has_missed |= missed;
        let shard = &mut self.shards[index];
        match shard.shape {
            Shape::Pending if shard.early_reads.len() < MAX_EARLY_READS => shard.early_reads.push((bytes, missed)),
            Shape::Pending => {}
            // A shard that was cached can have been evicted or damaged since.
            Shape::Plain | Shape::Cached => self.read_plain(index, &bytes),
            Shape::Tensors => self.read_tensors(index, &bytes, missed),
        }
    }

    /// Whether all of a shard is on its way.
    pub fn is_whole(&self, index: usize) -> bool {
        self.shards[index].whole && self.has_missed
    }

    /// Keeps the shards' descriptions, and nothing that the loader did.
    pub fn forget_loader(&mut self) {
        let mut fresh = Self::new(self.mode, 0, self.readahead_span / 2);
        for (index, old) in std::mem::take(&mut self.shards).into_iter().enumerate() {
            let units: Vec<Unit> = old.units.into_iter().map(Unit::untouched).collect();
            fresh.forecast.learn(index, &units);
            fresh.shards.push(PlannedShard {
                shape: old.shape,
                size: old.size,
                weight: old.weight,
                names: old.names,
                units,
                ..PlannedShard::default()
            });
        }
        *self = fresh;
    }

    pub fn is_touched(&self, index: usize) -> bool {
        self.shards[index].shape == Shape::Tensors && self.shards[index].touched > 0
    }

    pub fn take_plan(&mut self) -> Vec<Fetch> {
        if self.has_missed {
            return std::mem::take(&mut self.plan);
        }
        // Plans are held until the first miss. Drop the oldest, because the reader will have passed them by then.
        if self.plan.len() > 4096 {
            self.plan.drain(..2048);
        }
        Vec::new()
    }

    /// A hash of the model's tensor names, however they are spread over shards. It needs every header.
    pub fn shape(&self) -> Option<u64> {
        let is_described = |shape| matches!(shape, Shape::Tensors | Shape::Plain);
        self.shards.iter().try_fold(0u64, |sum, shard| is_described(shard.shape).then(|| sum.wrapping_add(shard.names)))
    }

    /// What the loader has read. `None` if a shard's header is pending, a shard was already cached so that its reads
    /// may have gone unseen, or there are too many tensors to store.
    pub fn taken(&self) -> Option<ReadCoverage> {
        let shape = self.shape()?;
        if self.shards.iter().all(|shard| shard.opened && (shard.whole || shard.is_covered())) {
            return Some(ReadCoverage::Everything);
        }
        // The reads of a whole shard are hidden by passthrough.
        let whole = self.shards.iter().filter(|shard| shard.opened && shard.whole);
        let unseen = whole.flat_map(|shard| &shard.units).filter(|unit| !unit.touched);
        let units = self.forecast.touches.iter().map(|&place| self.unit(place)).chain(unseen);
        let remember = units.map(|unit| match self.slices.share_of(unit) {
            Share::Slices(slices) => (unit.name, slices),
            Share::Whole | Share::Unknown => (unit.name, Vec::new()),
        });
        let tensors: Vec<_> = remember.collect();
        match tensors.len() {
            0 => Some(ReadCoverage::Nothing),
            1..=MAX_REMEMBERED => Some(ReadCoverage::Part(ProfiledTensors { shape, tensors })),
            _ => None,
        }
    }

    /// The shards and byte ranges that hold a profile's tensors in this checkpoint.
    pub fn ranges_of(&self, part: &ProfiledTensors) -> Vec<(usize, Range<u64>)> {
        let shards = self.shards.iter().enumerate();
        let units: HashMap<u64, _> =
            shards.flat_map(|(index, shard)| shard.units.iter().map(move |unit| (unit.name, (index, unit)))).collect();
        let mut ranges = Vec::new();
        for (name, slices) in &part.tensors {
            let Some(&(shard, unit)) = units.get(name) else { continue };
            let share = if slices.is_empty() { Share::Whole } else { Share::Slices(slices.clone()) };
            ranges.extend(unit.ranges_for(&share).into_iter().map(|bytes| (shard, bytes)));
        }
        ranges
    }

    fn unit(&self, place: UnitIndex) -> &Unit {
        &self.shards[place.shard].units[place.unit]
    }

    fn read_plain(&mut self, index: usize, bytes: &Range<u64>) {
        let shard = &mut self.shards[index];
        shard.touched += bytes.end - bytes.start;
        let stream = shard.streams.note(bytes, self.readahead_span);
        // One fault reads a whole window around itself, so only more than that shows a direction.
        if stream.length > self.readahead_span + self.readahead_span / 4 {
            let ahead = (stream.length * 8).clamp(4 * MIB, self.rate.max(64 * MIB));
            let wanted = stream.requested_to.max(stream.end)..shard.size.min(stream.end + ahead);
            if wanted.end > wanted.start + ahead / 8 || wanted.end == shard.size && !wanted.is_empty() {
                stream.requested_to = wanted.end;
                self.plan.push(Fetch { shard: index, bytes: wanted, priority: Priority::Soon });
            }
            self.consider_sweep(index);
        }
    }

    fn read_tensors(&mut self, index: usize, bytes: &Range<u64>, missed: bool) {
        let shard = &mut self.shards[index];
        let run = shard.streams.note(bytes, self.readahead_span).length;
        // The read of the header is no jump, even though it runs into the first tensor.
        let is_jump = run <= self.readahead_span && bytes.end > run;
        // The kernel reads up to two windows ahead of a sequential reader, so the reader may be this far behind.
        let lag = self.readahead_span * 5 / 2;
        // A run begins half a window before the page of its first fault, and that page may start in another tensor.
        let first_fault = bytes.end.saturating_sub(run) + self.readahead_span / 2 + MAX_PAGE_SIZE;
        let reached = bytes.start.saturating_sub(lag).max(first_fault)..bytes.end.saturating_sub(lag);
        let first = shard.units.partition_point(|unit| unit.bytes.end <= bytes.start.saturating_sub(lag));
        let overlapping = shard.units[first..].iter_mut().take_while(|unit| unit.bytes.start < bytes.end);
        let (mut touches, mut read_units) = (Vec::new(), Vec::new());
        for (number, unit) in (first..).zip(overlapping) {
            let overlap =
                |range: &Range<u64>| range.end.min(unit.bytes.end).saturating_sub(range.start.max(unit.bytes.start));
            let (read_now, is_reached) = (overlap(bytes), overlap(&reached) > 0);
            unit.bytes_read += read_now;
            read_units.extend((read_now > 0).then_some(number));
            // A fault reads around itself, so it shows in the tensor before as a read of its last part.
            let is_aimed_at = bytes.start <= unit.bytes.start || bytes.end + self.readahead_span / 2 < unit.bytes.end;
            // A small header is read in one go, so a second read beside it is for the first tensor.
            let follows_header = unit.bytes.start < self.readahead_span / 8 && bytes.start > 0;
            if !unit.touched && (read_now > 0 && (is_jump && is_aimed_at || follows_header) || is_reached) {
                touches.push((number, is_jump));
            } else if unit.touched
                && read_now > 0
                && missed
                && run > self.readahead_span
                && bytes.end < unit.reach.end
                && self.slices.share_of(unit) == Share::Whole
            {
                // The reader has overtaken the queue, or memory was needed for something else.
                let ahead = bytes.end..unit.reach.end.min(bytes.end + (run * 4).min(32 * MIB));
                self.plan.push(Fetch { shard: index, bytes: ahead, priority: Priority::Urgent });
            }
        }
        for (unit, by_jump) in touches {
            // The first tensor's first page came with the header, so a loader's touch of it was invisible.
            if unit == 1 && by_jump && self.shards[index].units[0].bytes_read > 0 {
                forecast::touch(self, UnitIndex { shard: index, unit: 0 }, by_jump);
            }
            forecast::touch(self, UnitIndex { shard: index, unit }, by_jump);
            self.consider_sweep(index);
        }
        if !self.shards[index].whole {
            for unit in read_units {
                slices::note_slice(self, UnitIndex { shard: index, unit }, bytes, run);
            }
        }
    }

    fn consider_sweep(&mut self, index: usize) {
        if self.shards[index].is_covered() {
            self.take_whole(index);
        }
    }

    /// Concludes that the loader wants all of a shard.
    fn take_whole(&mut self, index: usize) {
        if self.shards[index].whole {
            return;
        }
        self.request_shard(index);
        let was_taken = |shard: &PlannedShard| shard.opened && (shard.whole || shard.is_covered());
        // A pipeline stage also covers whole shards, but it passes over others first.
        if self.mode == PrefetchMode::Auto && self.shards[..index].iter().all(was_taken) {
            self.sweeping = true;
            self.sweep_from(index);
        }
    }

    /// Keeps the network busy for two seconds past shard `index`, and further the more shards have been taken.
    fn sweep_from(&mut self, index: usize) {
        self.request_shard(index);
        let taken: u64 = self.shards[..index].iter().map(|shard| shard.size).sum();
        let mut budget = taken.max(2 * self.rate);
        for next in index + 1..self.shards.len() {
            self.request_shard(next);
            let Some(left) = budget.checked_sub(self.shards[next].size.max(MIB)) else { break };
            budget = left;
        }
    }

    fn request_shard(&mut self, index: usize) {
        if !std::mem::replace(&mut self.shards[index].whole, true) {
            self.plan.push(Fetch { shard: index, bytes: 0..u64::MAX, priority: Priority::Guess });
        }
    }
}
