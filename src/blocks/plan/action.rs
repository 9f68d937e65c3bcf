//! What the plan asks for, and what can come of it.

use std::ops::Range;

use super::{FileId, Flight};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Heap,
    /// The mount's page cache.
    Kernel,
    Memory,
    Disk,
}

#[derive(Clone, Debug)]
pub struct Move {
    pub file: FileId,
    pub blocks: Range<u64>,
    pub from: Place,
    pub to: Place,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Moved {
    Done,
    /// The kernel no longer has these blocks, which include the first of the move's.
    Evicted(Vec<Range<u64>>),
    /// The source no longer has them.
    Gone,
    /// Another process is writing them.
    Claimed,
    Refused,
    /// They were pushed, but the memory tier has to keep its copy.
    Copied,
}

#[derive(Debug)]
pub enum Action<P> {
    Fetch(Flight),
    /// Comes with the blocks' content if they are in the heap.
    Move(Move, Vec<P>),
    /// Find out which pushed blocks the kernel still has.
    Survey(FileId),
    /// Free these blocks of the memory tier.
    Thin(FileId, Vec<Range<u64>>),
    /// Remove the file from the memory tier, unless something has it open or mapped.
    Discard(FileId),
    /// Seal and flush the file on the disk, and hand over to it from the copies in memory.
    End {
        file: FileId,
        is_open: bool,
        was_pushed: bool,
        is_closing: bool,
    },
    LetMountGo(FileId),
    /// Nobody uses the file and it has nothing to drain, so let the cache evict it. `is_final` if the plan has
    /// forgotten it.
    Close {
        file: FileId,
        is_final: bool,
    },
}

impl<P> Action<P> {
    pub fn file(&self) -> FileId {
        match self {
            Self::Fetch(Flight { file, .. }) | Self::Move(Move { file, .. }, _) => *file,
            Self::Survey(file) | Self::Thin(file, _) | Self::Discard(file) | Self::LetMountGo(file) => *file,
            Self::End { file, .. } | Self::Close { file, .. } => *file,
        }
    }
}
