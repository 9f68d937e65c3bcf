//! The planner's view of a file: its large tensors, and runs of small ones, with what their names say.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use twox_hash::XxHash3_64;

use super::slices::Share;

/// Anything smaller is read by accident whenever a neighbour is, so reading it says nothing.
const MIN_UNIT_SIZE: u64 = 1 << 20;
const RUN: u64 = 4 << 20;

/// A numbered block of a network, such as `model.layers.7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Layer {
    /// Tells an encoder's layers from a decoder's.
    pub family: u32,
    pub number: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Unit {
    pub bytes: Range<u64>,
    /// The range to fetch for this unit: its own bytes and the small tensors that follow it.
    pub reach: Range<u64>,
    pub layer: Option<Layer>,
    pub expert: Option<u32>,
    /// A hash of its first tensor's name, which is the same in every release.
    pub name: u64,
    /// The same for tensors of one size whose names differ only in their numbers.
    pub kind: u64,
    pub bytes_read: u64,
    /// Bytes that were read outside the slices predicted for this unit.
    pub bytes_unforeseen: u64,
    /// What it adds to the totals of touched bytes.
    pub counted: u64,
    pub touched: bool,
    pub requested: bool,
    pub is_first_page_requested: bool,
}

impl Unit {
    pub fn untouched(self) -> Self {
        let Self { bytes, reach, layer, expert, name, kind, .. } = self;
        Self { bytes, reach, layer, expert, name, kind, ..Self::default() }
    }

    /// Where a share of it lies in the file.
    pub fn ranges_for(&self, share: &Share) -> Vec<Range<u64>> {
        let Range { start, end } = self.bytes;
        match share {
            Share::Whole => vec![self.reach.clone()],
            Share::Unknown => Vec::new(),
            Share::Slices(slices) => {
                let placed = slices
                    .iter()
                    .map(|slice| start.saturating_add(slice.start)..end.min(start.saturating_add(slice.end)));
                placed.chain(std::iter::once(end..self.reach.end)).filter(|bytes| !bytes.is_empty()).collect()
            }
        }
    }

    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

/// Collects a file's tensors in any order. It keeps only hashes of their names.
#[derive(Default)]
pub struct Tensors(Vec<(Range<u64>, Traits)>);

#[derive(Clone, Copy)]
struct Traits {
    layer: Option<Layer>,
    expert: Option<u32>,
    name: u64,
    kind: u32,
}

impl Tensors {
    pub fn add(&mut self, name: &str, bytes: Range<u64>) {
        let mut parts = name.split('.');
        let mut family = DefaultHasher::new();
        let number = parts.by_ref().inspect(|part| part.trim_matches(|c: char| c.is_ascii_digit()).hash(&mut family));
        let number = number.filter_map(|part| part.parse().ok()).next();
        let layer = number.map(|number| Layer { family: family.finish() as u32, number });
        let expert = parts.skip_while(|part| !part.contains("expert")).find_map(|part| part.parse().ok());
        let mut kind = DefaultHasher::new();
        name.split(|c: char| c.is_ascii_digit()).for_each(|letters| kind.write(letters.as_bytes()));
        let name = XxHash3_64::oneshot(name.as_bytes());
        self.0.push((bytes, Traits { layer, expert, name, kind: kind.finish() as u32 }));
    }

    /// A hash of all the names, in any order.
    pub(super) fn names(&self) -> u64 {
        self.0.iter().fold(0, |sum, (_, traits)| sum.wrapping_add(traits.name))
    }

    /// Units do not overlap, whatever the header said, and are in file order.
    pub(super) fn into_units(mut self) -> Vec<Unit> {
        self.0.sort_unstable_by_key(|(bytes, ..)| (bytes.start, bytes.end));
        let (mut units, mut covered, mut run) = (Vec::<Unit>::new(), 0, None::<(u64, Traits)>);
        let mut push = |bytes: Range<u64>, Traits { layer, expert, name, kind }| {
            let kind = (u64::from(kind) << 32) ^ (bytes.end - bytes.start);
            units.push(Unit { reach: bytes.clone(), bytes, layer, expert, name, kind, ..Unit::default() });
        };
        for (bytes, traits) in self.0 {
            let bytes = bytes.start.max(covered)..bytes.end;
            if bytes.is_empty() {
                continue;
            }
            let is_large = bytes.end - bytes.start >= MIN_UNIT_SIZE;
            if let Some((start, of_run)) = run {
                let is_alike = (of_run.layer, of_run.expert) == (traits.layer, traits.expert);
                if covered - start >= MIN_UNIT_SIZE && (is_large || !is_alike || covered - start >= RUN) {
                    push(start..covered, of_run);
                    run = None;
                } else if !is_alike {
                    let layer = of_run.layer.filter(|_| of_run.layer == traits.layer);
                    run = Some((start, Traits { layer, expert: None, ..of_run }));
                }
            }
            covered = bytes.end;
            if is_large {
                push(bytes, traits);
                run = None;
            } else {
                run.get_or_insert((bytes.start, traits));
            }
        }
        if let Some((start, traits)) = run.filter(|run| covered - run.0 >= MIN_UNIT_SIZE) {
            push(start..covered, traits);
        }
        for index in 0..units.len() {
            let next = units.get(index + 1).map_or(covered, |next| next.bytes.start);
            let end = units[index].bytes.end;
            units[index].reach.end = if next - end < MIN_UNIT_SIZE { next } else { end };
        }
        units
    }
}
