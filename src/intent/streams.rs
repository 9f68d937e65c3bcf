//! Noticing sequential reads, several runs at once and slightly out of order.

use std::collections::VecDeque;
use std::ops::Range;

const MOST_STREAMS: usize = 128;
/// Pushing a block hides the reads of the rest of it, so a run's next read can come this much later.
const FIRST_STRIDE: u64 = 4 << 20;
/// The lead over what a run has read. A reader that is faster than the link reaches its speed in a few round trips.
const GROWTH: u64 = 16;

#[derive(Default)]
pub(super) struct Streams(VecDeque<Stream>);

pub(super) struct Stream {
    pub end: u64,
    /// Bytes read so far.
    pub length: u64,
    pub requested_to: u64,
}

/// Up to where a run's next bytes should be on their way.
pub(super) struct Reach {
    pub end: u64,
    /// It has moved by a whole stride since it was last due. Whole strides keep requests long.
    pub is_due: bool,
}

impl Stream {
    /// `None` for a run of at most twice `slack`. A loader that only touches each tensor must not pull in more.
    pub fn reach(&mut self, slack: u64, most: u64) -> Option<Reach> {
        if self.length <= 2 * slack {
            self.requested_to = self.end + FIRST_STRIDE;
            return None;
        }
        let end = self.end + (self.length * GROWTH).min(most.max(FIRST_STRIDE));
        let is_due = end >= self.requested_to + FIRST_STRIDE.max((end - self.end) / 8);
        if is_due {
            self.requested_to = end;
        }
        Some(Reach { end, is_due })
    }
}

impl Streams {
    /// Adds a read to the run that it continues, or starts a new one. A run longer than `slack` may be
    /// continued that far from its end, because threads take the kernel's requests out of order.
    ///
    /// Pushes hide reads, so a run also continues across what was requested for it, as far as that has arrived.
    /// Everything from `arrived_from` up to the read has.
    pub fn note(&mut self, bytes: &Range<u64>, slack: u64, arrived_from: u64) -> &mut Stream {
        let follows = |stream: &Stream| {
            let slack = if stream.length > slack { slack } else { 0 };
            (stream.end.saturating_sub(2 * slack)..=stream.end + slack).contains(&bytes.start)
        };
        let follows_unseen = |stream: &Stream| {
            stream.requested_to > 0
                && arrived_from <= stream.end
                && (stream.end..=stream.requested_to + slack).contains(&bytes.start)
        };
        let found = self.0.iter().position(follows).or_else(|| self.0.iter().position(follows_unseen));
        let mut stream = match found.and_then(|at| self.0.remove(at)) {
            Some(stream) if follows(&stream) => stream,
            Some(stream) => Stream { length: stream.length + (bytes.start - stream.end), ..stream },
            None => Stream { end: 0, length: 0, requested_to: 0 },
        };
        stream.end = stream.end.max(bytes.end);
        stream.length += bytes.end - bytes.start;
        self.0.truncate(MOST_STREAMS - 1);
        self.0.push_front(stream);
        &mut self.0[0]
    }
}
