//! The planner's view of a file: its large tensors, and runs of small ones, with what their names say.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

/// Anything smaller is read by accident whenever a neighbour is, so reading it says nothing.
const SMALLEST: u64 = 1 << 20;
const RUN: u64 = 4 << 20;

/// A numbered block of a network, such as `model.layers.7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Layer {
    /// Tells an encoder's layers from a decoder's.
    pub family: u32,
    pub number: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Unit {
    pub bytes: Range<u64>,
    /// What to fetch for it: also the small tensors that follow.
    pub reach: Range<u64>,
    pub layer: Option<Layer>,
    pub expert: Option<u32>,
    pub bytes_read: u64,
    pub touched: bool,
    pub requested: bool,
    pub head_requested: bool,
}

impl Unit {
    pub fn untouched(self) -> Self {
        Self { bytes_read: 0, touched: false, requested: false, head_requested: false, ..self }
    }

    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

/// Collects a file's tensors in any order. It keeps no names.
#[derive(Default)]
pub struct Tensors(Vec<(Range<u64>, Option<Layer>, Option<u32>)>);

impl Tensors {
    pub fn add(&mut self, name: &str, bytes: Range<u64>) {
        let mut parts = name.split('.');
        let mut family = DefaultHasher::new();
        let number = parts.by_ref().inspect(|part| part.trim_matches(|c: char| c.is_ascii_digit()).hash(&mut family));
        let number = number.filter_map(|part| part.parse().ok()).next();
        let layer = number.map(|number| Layer { family: family.finish() as u32, number });
        let expert = parts.skip_while(|part| !part.contains("expert")).find_map(|part| part.parse().ok());
        self.0.push((bytes, layer, expert));
    }

    /// Units do not overlap, whatever the header said, and are in file order.
    pub(super) fn into_units(mut self) -> Vec<Unit> {
        self.0.sort_unstable_by_key(|(bytes, ..)| (bytes.start, bytes.end));
        let (mut units, mut covered, mut run) = (Vec::<Unit>::new(), 0, None::<(u64, Option<Layer>, Option<u32>)>);
        let mut push = |bytes: Range<u64>, layer, expert| {
            let reach = bytes.clone();
            let (touched, requested, head_requested) = (false, false, false);
            units.push(Unit { bytes, reach, layer, expert, bytes_read: 0, touched, requested, head_requested });
        };
        for (bytes, layer, expert) in self.0 {
            let bytes = bytes.start.max(covered)..bytes.end;
            if bytes.is_empty() {
                continue;
            }
            let is_large = bytes.end - bytes.start >= SMALLEST;
            if let Some((start, run_layer, run_expert)) = run {
                let is_alike = (run_layer, run_expert) == (layer, expert);
                if covered - start >= SMALLEST && (is_large || !is_alike || covered - start >= RUN) {
                    push(start..covered, run_layer, run_expert);
                    run = None;
                } else if !is_alike {
                    run = Some((start, run_layer.filter(|_| run_layer == layer), None));
                }
            }
            covered = bytes.end;
            if is_large {
                push(bytes, layer, expert);
                run = None;
            } else {
                run.get_or_insert((bytes.start, layer, expert));
            }
        }
        if let Some((start, layer, expert)) = run.filter(|run| covered - run.0 >= SMALLEST) {
            push(start..covered, layer, expert);
        }
        for index in 0..units.len() {
            let next = units.get(index + 1).map_or(covered, |next| next.bytes.start);
            let end = units[index].bytes.end;
            units[index].reach.end = if next - end < SMALLEST { next } else { end };
        }
        units
    }
}
