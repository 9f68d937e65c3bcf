//! The state of each block of one version.

use std::ops::Range;

use rangemap::RangeSet;

/// A block that is in several places has the state of the most lasting one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Block {
    Absent,
    /// Fetched once and gone again. Its reader has probably had it, so guesses leave it be.
    Lost,
    Flying,
    /// In this process's heap.
    Held,
    /// In the mount's page cache, from which the kernel may drop it unannounced.
    Pushed,
    /// In the memory tier.
    Borrowed,
    /// On the cache disk.
    Stored,
}

const STATES: usize = Block::Stored as usize + 1;

pub struct Table {
    states: Vec<Block>,
    /// The same again by state, for searches.
    runs: [RangeSet<u64>; STATES],
    counts: [u64; STATES],
}

impl Table {
    pub fn new(blocks: u64) -> Self {
        let mut table =
            Self { states: vec![Block::Absent; blocks as usize], runs: Default::default(), counts: [0; STATES] };
        table.counts[Block::Absent as usize] = blocks;
        if blocks > 0 {
            table.runs[Block::Absent as usize].insert(0..blocks);
        }
        table
    }

    pub fn all(&self) -> Range<u64> {
        0..self.states.len() as u64
    }

    pub fn get(&self, block: u64) -> Block {
        self.states[block as usize]
    }

    pub fn count(&self, state: Block) -> u64 {
        self.counts[state as usize]
    }

    pub fn set(&mut self, blocks: Range<u64>, state: Block) {
        let mut start = blocks.start;
        while start < blocks.end {
            let old = self.get(start);
            let end = (start..blocks.end).find(|&block| self.get(block) != old).unwrap_or(blocks.end);
            self.states[start as usize..end as usize].fill(state);
            self.runs[old as usize].remove(start..end);
            self.runs[state as usize].insert(start..end);
            self.counts[old as usize] -= end - start;
            self.counts[state as usize] += end - start;
            start = end;
        }
    }

    /// Gives `new` to those of `blocks` that have `old`.
    pub fn replace(&mut self, blocks: &Range<u64>, old: Block, new: Block) {
        for run in self.runs(old, blocks).collect::<Vec<_>>() {
            self.set(run, new);
        }
    }

    /// The runs of blocks in `state`, cut to `within`.
    pub fn runs(&self, state: Block, within: &Range<u64>) -> impl DoubleEndedIterator<Item = Range<u64>> + use<'_> {
        let Range { start, end } = *within;
        let overlapping = self.runs[state as usize].overlapping(start..end.max(start + 1));
        overlapping.map(move |run| run.start.max(start)..run.end.min(end)).filter(|run| !run.is_empty())
    }

    /// The first run that is in one of `states`.
    pub fn first(&self, states: &[Block], within: &Range<u64>) -> Option<Range<u64>> {
        states.iter().filter_map(|&state| self.runs(state, within).next()).min_by_key(|run| run.start)
    }
}

#[test]
fn a_table_agrees_with_a_plain_list() {
    use Block::*;
    const ALL: [Block; STATES] = [Absent, Lost, Flying, Held, Pushed, Borrowed, Stored];
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut table, mut list) = (Table::new(40), [Absent; 40]);
        for _ in 0..50 {
            let start = rng.u64(..=40);
            let (range, state) = (start..rng.u64(start..=40), ALL[rng.usize(..STATES)]);
            let expected: Vec<u64> = range.clone().filter(|&block| list[block as usize] == state).collect();
            assert_eq!(table.runs(state, &range).flatten().collect::<Vec<_>>(), expected, "seed {seed}");
            assert_eq!(table.count(state), list.iter().filter(|&&other| other == state).count() as u64);
            list[range.start as usize..range.end as usize].fill(state);
            table.set(range, state);
        }
    }
}
