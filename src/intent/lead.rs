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
/// The lead over what a run has read. A reader that is faster than the link reaches its speed in four round trips.
const GROWTH: u64 = 8;

pub(super) struct Lead {
    /// The most that one run of reads may have fetched ahead of it.
    most: u64,
    slack: u64,
    shards: Vec<Shard>,
}

#[derive(Default)]
struct Shard {
    /// Wanted, and too far from any reader.
    parked: RangeSet<u64>,
    allowed: RangeSet<u64>,
    streams: Streams,
}

impl Lead {
    pub fn new(shards: usize, most: u64, slack: u64) -> Self {
        Self { most: most.max(FIRST_STRIDE), slack, shards: (0..shards).map(|_| Shard::default()).collect() }
    }

    /// Returns the parts of `fetch` that may go now, and keeps the rest.
    pub fn admit(&mut self, fetch: Fetch) -> Vec<Fetch> {
        if fetch.priority == Priority::Urgent {
            return vec![fetch];
        }
        let shard = &mut self.shards[fetch.shard];
        shard.parked.extend(shard.allowed.gaps(&fetch.bytes));
        within(&shard.allowed, &fetch.bytes).into_iter().map(|bytes| Fetch { bytes, ..fetch }).collect()
    }

    /// Returns what a read sets free. Everything from `arrived_from` up to the read has arrived.
    pub fn read(&mut self, index: usize, size: u64, bytes: &Range<u64>, arrived_from: u64) -> Vec<Fetch> {
        let stream = self.shards[index].streams.note(bytes, self.slack, arrived_from);
        let is_lone = stream.length <= 2 * self.slack;
        let reach = stream.end + if is_lone { FIRST_STRIDE } else { (stream.length * GROWTH).min(self.most) };
        // Whole strides keep requests long.
        if reach < stream.requested_to + FIRST_STRIDE && stream.requested_to > 0 && !is_lone {
            return Vec::new();
        }
        stream.requested_to = reach;
        let mut freed = self.allow(index, bytes.start..reach.min(size));
        if reach > size && !is_lone && index + 1 < self.shards.len() {
            freed.extend(self.allow(index + 1, 0..(reach - size) / 4));
        }
        freed
    }

    pub fn parked(&self) -> impl Iterator<Item = Fetch> {
        self.shards.iter().enumerate().flat_map(|(shard, state)| {
            state.parked.iter().map(move |bytes| Fetch { shard, bytes: bytes.clone(), priority: Priority::Guess })
        })
    }

    fn allow(&mut self, index: usize, bytes: Range<u64>) -> Vec<Fetch> {
        if bytes.is_empty() {
            return Vec::new();
        }
        let shard = &mut self.shards[index];
        let freed = within(&shard.parked, &bytes);
        shard.parked.remove(bytes.clone());
        shard.allowed.insert(bytes);
        freed.into_iter().map(|bytes| Fetch { shard: index, bytes, priority: Priority::Soon }).collect()
    }
}

fn within(set: &RangeSet<u64>, bytes: &Range<u64>) -> Vec<Range<u64>> {
    set.overlapping(bytes).map(|run| run.start.max(bytes.start)..run.end.min(bytes.end)).collect()
}
