//! Spreading a node's requests over a large fleet. Nodes that all went in one order would wait for the same few
//! members, while the others had nothing to send.

use std::collections::HashMap;
use std::ops::Range;

use weightfs_cache::BLOCK_SIZE;

use super::table::Block;
use super::{File, FileId, Files};
use crate::origin::fleet::CHUNK_SIZE;

/// Members deal in whole chunks of this many blocks.
const CHUNK: u64 = CHUNK_SIZE / BLOCK_SIZE;
/// One window in file order reaches this many members.
const MEMBERS_IN_A_WINDOW: u64 = 64;
/// With more, a node picks among the next chunks, this many for each member. With half as many, some members own too
/// much of the span; with twice as many, the first shard comes later and the last no sooner.
const CHUNKS_PER_MEMBER: u64 = 8;
/// With this many, about a tenth of the flights go in order.
const MOST_DRAWS: usize = 5;

/// Wanted blocks of one file.
pub struct Stretch {
    pub file: FileId,
    pub blocks: Range<u64>,
    pub missing_states: &'static [Block],
}

/// How many of this node's flights each member has.
#[derive(Default)]
pub struct Spread(HashMap<usize, u64>);

impl Spread {
    /// Among how many of the next blocks to pick, or `None` to go in order.
    pub fn span(members: u64) -> Option<u64> {
        (members > MEMBERS_IN_A_WINDOW).then_some(members * CHUNKS_PER_MEMBER * CHUNK)
    }

    pub fn begin(&mut self, member: usize) {
        *self.0.entry(member).or_default() += 1;
    }

    pub fn end(&mut self, member: usize) {
        *self.0.entry(member).or_default() -= 1;
    }

    /// A missing block at random, of a member that has no more than `usual` of our flights. Otherwise the window would
    /// fill with flights to the busiest members, since those last longest.
    ///
    /// It finds none the more often, the fuller the span is. The first missing block is then due, and the span moves on.
    pub fn pick<P>(&self, files: &Files<P>, stretches: &[Stretch], usual: u64) -> Option<(FileId, u64)> {
        (0..MOST_DRAWS).find_map(|_| {
            let (stretch, block) = draw(stretches)?;
            let file = &files[&stretch.file];
            let is_missing = stretch.missing_states.contains(&file.table.get(block));
            let flights = owner(file, block).and_then(|member| self.0.get(&member).copied()).unwrap_or(0);
            (is_missing && flights <= usual).then_some((stretch.file, block))
        })
    }
}

fn draw(stretches: &[Stretch]) -> Option<(&Stretch, u64)> {
    let length = |stretch: &Stretch| stretch.blocks.end - stretch.blocks.start;
    let mut skipped = fastrand::u64(..stretches.iter().map(length).sum::<u64>().max(1));
    for stretch in stretches {
        match skipped.checked_sub(length(stretch)) {
            Some(rest) => skipped = rest,
            None => return Some((stretch, stretch.blocks.start + skipped)),
        }
    }
    None
}

pub fn owner<P>(file: &File<P>, block: u64) -> Option<usize> {
    file.placement.as_ref()?.member_for(block / CHUNK, |_| true)
}

/// The missing blocks around a missing `block`, within its chunk. The member sends them all in any case.
pub fn missing_of_chunk<P>(file: &File<P>, block: u64) -> Range<u64> {
    let first = block - block % CHUNK;
    let is_missing = |&block: &u64| matches!(file.table.get(block), Block::Absent | Block::Lost);
    let before = (first..block).rev().take_while(is_missing).count() as u64;
    let from_there = (block..file.table.all().end.min(first + CHUNK)).take_while(is_missing).count() as u64;
    block - before..block + from_there
}
