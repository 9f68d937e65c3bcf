//! Bounding how far the fetching of a model that is larger than memory runs ahead of its readers. Without a bound,
//! new blocks would push out those that have yet to be read.

use std::ops::Range;

use rangemap::RangeSet;

use super::planner::Fetch;
use super::streams::Streams;
use crate::blocks::Priority;

const MIB: u64 = 1 << 20;
/// What follows a lone read. A loader that only touches each tensor's first page must not pull in much.
const FIRST_STRIDE: u64 = 4 * MIB;
/// The lead over what a run has read. A reader that is faster than the link reaches its speed in a few round trips.
const GROWTH: u64 = 16;

/// Offsets here count through all shards in turn, so that a run of reads goes on from one into the next.
pub(super) struct Lead {
    /// The most that one run of reads may have fetched ahead of it.
    most: u64,
    slack: u64,
    shards: Vec<Range<u64>>,
    /// Wanted, and too far from any reader.
    parked: RangeSet<u64>,
    allowed: RangeSet<u64>,
    streams: Streams,
}

impl Lead {
    pub fn new(sizes: impl Iterator<Item = u64>, most: u64, slack: u64) -> Self {
        let mut end = 0;
        let shards = sizes.map(|size| {
            end += size;
            end - size..end
        });
        let (parked, allowed, streams) = Default::default();
        Self { most: most.max(FIRST_STRIDE), slack, shards: shards.collect(), parked, allowed, streams }
    }

    /// Returns the parts of `fetch` that may go now, and keeps the rest.
    pub fn admit(&mut self, fetch: Fetch) -> Vec<Fetch> {
        let Some(bytes) = self.offsets(fetch.shard, &fetch.bytes).filter(|_| fetch.priority != Priority::Urgent) else {
            return vec![fetch];
        };
        self.parked.extend(self.allowed.gaps(&bytes));
        within(&self.allowed, &bytes).flat_map(|run| self.fetches(run, fetch.priority)).collect()
    }

    /// Returns what a read sets free. Everything from `arrived_from` in its shard up to the read has arrived.
    pub fn read(&mut self, shard: usize, bytes: &Range<u64>, arrived_from: u64) -> Vec<Fetch> {
        let Some(bytes) = self.offsets(shard, bytes) else { return Vec::new() };
        let arrived_from = if arrived_from == 0 { 0 } else { self.shards[shard].start + arrived_from };
        let stream = self.streams.note(&bytes, self.slack, arrived_from);
        let is_lone = stream.length <= 2 * self.slack;
        let reach = stream.end + if is_lone { FIRST_STRIDE } else { (stream.length * GROWTH).min(self.most) };
        // Whole strides keep requests long.
        if !is_lone && reach < stream.requested_to + FIRST_STRIDE {
            return Vec::new();
        }
        stream.requested_to = reach;
        let freed =
            within(&self.parked, &(bytes.start..reach)).flat_map(|run| self.fetches(run, Priority::Soon)).collect();
        self.parked.remove(bytes.start..reach);
        self.allowed.insert(bytes.start..reach);
        freed
    }

    pub fn parked(&self) -> impl Iterator<Item = Fetch> {
        self.parked.iter().flat_map(|run| self.fetches(run.clone(), Priority::Guess))
    }

    /// `None` for a shard whose size was not known in time.
    fn offsets(&self, shard: usize, bytes: &Range<u64>) -> Option<Range<u64>> {
        let Range { start, end } = self.shards[shard];
        (start + bytes.end <= end).then(|| start + bytes.start..start + bytes.end)
    }

    fn fetches(&self, run: Range<u64>, priority: Priority) -> impl Iterator<Item = Fetch> {
        let first = self.shards.partition_point(|shard| shard.end <= run.start);
        let overlapping = (first..).zip(&self.shards[first..]).take_while(move |(_, extent)| extent.start < run.end);
        overlapping.map(move |(shard, extent)| {
            let bytes = run.start.max(extent.start) - extent.start..run.end.min(extent.end) - extent.start;
            Fetch { shard, bytes, priority }
        })
    }
}

fn within<'s>(set: &'s RangeSet<u64>, bytes: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'s> {
    let Range { start, end } = *bytes;
    set.overlapping(start..end).map(move |run| run.start.max(start)..run.end.min(end))
}
