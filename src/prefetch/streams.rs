//! Noticing sequential reads, several runs at once and slightly out of order.

use std::collections::VecDeque;
use std::ops::Range;

const MOST_STREAMS: usize = 128;

#[derive(Default)]
pub(super) struct Streams(VecDeque<Stream>);

pub(super) struct Stream {
    pub end: u64,
    /// Bytes read so far.
    pub length: u64,
    pub requested_to: u64,
}

impl Streams {
    /// Adds a read to the run that it continues, or starts a new one. A run longer than `slack` may be
    /// continued that far from its end, because threads take the kernel's requests out of order.
    pub fn note(&mut self, bytes: &Range<u64>, slack: u64) -> &mut Stream {
        let found = self.0.iter().position(|stream| {
            let slack = if stream.length > slack { slack } else { 0 };
            (stream.end.saturating_sub(2 * slack)..=stream.end + slack).contains(&bytes.start)
        });
        let mut stream =
            found.and_then(|at| self.0.remove(at)).unwrap_or(Stream { end: 0, length: 0, requested_to: 0 });
        stream.end = stream.end.max(bytes.end);
        stream.length += bytes.end - bytes.start;
        self.0.truncate(MOST_STREAMS - 1);
        self.0.push_front(stream);
        &mut self.0[0]
    }
}
