//! A set of block numbers that threads and processes read and change without a lock.

use std::ops::{Deref, Range};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fixedbitset::FixedBitSet;

const WORD_BITS: u64 = usize::BITS as u64;

/// One bit for each block of an object. The words are on the heap, or in a mapping that processes share.
pub struct Bitmap<Words = Box<[AtomicUsize]>> {
    words: Words,
    blocks: u64,
}

pub(crate) fn words_for(blocks: u64) -> usize {
    blocks.div_ceil(WORD_BITS) as usize
}

impl Bitmap {
    /// An empty set.
    pub fn new(blocks: u64) -> Self {
        Self::over((0..words_for(blocks)).map(|_| AtomicUsize::new(0)).collect(), blocks)
    }
}

impl<Words: Deref<Target = [AtomicUsize]>> Bitmap<Words> {
    pub(crate) fn over(words: Words, blocks: u64) -> Self {
        Self { words, blocks }
    }

    pub fn contains(&self, block: u64) -> bool {
        block < self.blocks && self.words[(block / WORD_BITS) as usize].load(SeqCst) >> (block % WORD_BITS) & 1 == 1
    }

    pub fn contains_all(&self, mut blocks: Range<u64>) -> bool {
        blocks.all(|block| self.contains(block))
    }

    /// Returns whether the block was in the set before.
    pub fn set(&self, block: u64, is_member: bool) -> bool {
        let (word, bit) = (&self.words[(block / WORD_BITS) as usize], 1 << (block % WORD_BITS));
        let before = if is_member { word.fetch_or(bit, SeqCst) } else { word.fetch_and(!bit, SeqCst) };
        before & bit != 0
    }

    pub fn clear(&self) {
        self.words.iter().for_each(|word| word.store(0, SeqCst));
    }

    pub fn is_full(&self) -> bool {
        self.words.iter().map(|word| u64::from(word.load(SeqCst).count_ones())).sum::<u64>() == self.blocks
    }

    /// A copy for set arithmetic. Changes that happen during the call may or may not be in it.
    pub fn snapshot(&self) -> FixedBitSet {
        FixedBitSet::with_capacity_and_blocks(self.blocks as usize, self.words.iter().map(|word| word.load(SeqCst)))
    }
}
