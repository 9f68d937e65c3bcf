//! Bounding how far the fetching of a model that is larger than memory runs ahead of its readers. Without a bound,
//! new blocks would push out those that have yet to be read.

use std::ops::Range;

use rangemap::RangeSet;

use super::planner::Fetch;
use super::streams::{Reach, Streams};
use crate::blocks::Priority;

/// Offsets here count through all shards in turn, so that a run of reads goes on from one into the next.
pub(super) struct Lead {
    /// The most that one run of reads may have fetched ahead of it.
    most: u64,
    slack: u64,
    shards: Vec<Range<u64>>,
    wanted: RangeSet<u64>,
    /// Near enough to a reader.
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
        let (wanted, allowed, streams) = Default::default();
        Self { most, slack, shards: shards.collect(), wanted, allowed, streams }
    }

    /// Returns the parts of `fetch` that may go now, and keeps the rest.
    pub fn admit(&mut self, fetch: Fetch) -> Vec<Fetch> {
        let Some(bytes) = self.offsets(fetch.shard, &fetch.bytes).filter(|_| fetch.priority != Priority::Urgent) else {
            return vec![fetch];
        };
        self.wanted.insert(bytes.clone());
        within(&self.allowed, &bytes).flat_map(|run| self.fetches(run, fetch.priority)).collect()
    }

    /// Returns what a read sets free. Everything from `arrived_from` in its shard up to the read has arrived.
    pub fn read(&mut self, shard: usize, bytes: &Range<u64>, missed: bool, arrived_from: u64) -> Vec<Fetch> {
        let Some(bytes) = self.offsets(shard, bytes) else { return Vec::new() };
        let arrived_from = if arrived_from == 0 { 0 } else { self.shards[shard].start + arrived_from };
        let stream = self.streams.note(&bytes, self.slack, arrived_from);
        let Some(Reach { end: reach, is_due }) = stream.reach(self.slack, self.most) else { return Vec::new() };
        let mut freed = Vec::new();
        if missed {
            // The kernel may have dropped what was fetched for this reader.
            let near = bytes.start..bytes.start + (reach - bytes.start) / 2;
            for run in within(&self.allowed, &near) {
                freed.extend(self.wanted_in(run, Priority::Urgent));
            }
        }
        if is_due {
            for run in self.allowed.gaps(&(bytes.start..reach)) {
                freed.extend(self.wanted_in(run, Priority::Soon));
            }
            self.allowed.insert(bytes.start..reach);
        }
        freed
    }

    /// What is wanted, and too far from any reader.
    pub fn parked(&self) -> Vec<Fetch> {
        self.allowed.gaps(&(0..u64::MAX)).flat_map(|run| self.wanted_in(run, Priority::Guess)).collect()
    }

    fn wanted_in(&self, bytes: Range<u64>, priority: Priority) -> impl Iterator<Item = Fetch> {
        within(&self.wanted, &bytes).flat_map(move |run| self.fetches(run, priority))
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
