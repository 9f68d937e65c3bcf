//! What is known of one version: where its blocks are, and who is using it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use weightfs_cache::BLOCK_SIZE;

use super::table::{Block, Table};
use crate::origin::StoreError;
use crate::origin::fleet::Placement;

/// A lasting interest in a file. Each is counted from `join` to `leave`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Has the blob in hand.
    User,
    /// Has it open, in whatever way.
    Opener,
    /// Has it open through the mount's page cache, which can therefore be filled ahead.
    PageReader,
    /// Has it open with `O_DIRECT`, and so sees nothing that is pushed.
    DirectReader,
    /// Waits for all of it to be in one file in memory.
    Gatherer,
    /// Waits for all of it to be durable.
    Keeper,
}

/// Which arriving blocks go straight to the mount's page cache, where reads of them are not seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pushing {
    /// Its reads still say something about the loader.
    #[default]
    Nothing,
    /// The kernel may drop a page that waits long for its reader, so the others wait in the memory tier.
    NearReaders,
    /// Nothing is fetched far ahead of the reader.
    Everything,
}

pub struct Failure {
    pub error: StoreError,
    pub at: Instant,
    /// How long guesses leave the file alone. It doubles while failures go on.
    pub pause: Duration,
}

/// What is left to do once the disk has every block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Unsealed,
    Running,
    /// Durable, but a loader still has a copy in memory.
    Lent {
        ask_again: Instant,
    },
    Done,
}

/// `P` is a held block's content.
pub struct File<P> {
    pub size: u64,
    pub table: Table,
    pub held: BTreeMap<u64, (Instant, P)>,
    /// Blocks that a move is working on.
    pub busy: RangeSet<u64>,
    /// Stored blocks that the memory tier has as well.
    pub twins: RangeSet<u64>,
    /// Bytes that FUSE reads have taken since the file was opened.
    pub served: RangeSet<u64>,
    roles: [u32; Role::Keeper as usize + 1],
    pub pushing: Pushing,
    /// Blocks that a reader has come close to since the file was opened.
    pub near: RangeSet<u64>,
    /// Another process has it open, and sees only the tiers that are shared.
    pub is_shared: bool,
    /// Some of it has gone to the mount's page cache, and may still be there.
    pub was_pushed: bool,
    /// The mount is being kept alive for the sake of those pages.
    pub holds_mount: bool,
    /// Its file in the memory tier has been handed to the kernel, and can only go whole.
    pub is_sealed_in_memory: bool,
    pub was_whole_at_open: bool,
    /// Its holes are being fetched again. That is tried once, and goes past the page cache.
    pub is_mending: bool,
    pub was_mended: bool,
    pub needs_survey: bool,
    pub is_surveying: bool,
    pub is_discarding: bool,
    pub flights: u32,
    /// Which member of the fleet has each chunk, as of its last flight.
    pub placement: Option<Arc<Placement>>,
    pub memory_writes: u32,
    pub disk_writes: u32,
    pub failure: Option<Failure>,
    pub ending: Ending,
    /// The disk was full or failed, and is left alone until then.
    pub disk_rests_until: Option<Instant>,
    /// Another process is writing the blocks that are next to drain.
    pub drain_waits_until: Option<Instant>,
    /// The memory tier refused a write, or the file there is mapped.
    pub memory_rests_until: Option<Instant>,
    pub last_wait: Option<Instant>,
    pub last_left: Instant,
}

impl<P> File<P> {
    pub fn new(size: u64, now: Instant) -> Self {
        Self {
            size,
            table: Table::new(size.div_ceil(BLOCK_SIZE)),
            held: BTreeMap::new(),
            busy: RangeSet::new(),
            twins: RangeSet::new(),
            served: RangeSet::new(),
            roles: Default::default(),
            pushing: Pushing::Nothing,
            near: RangeSet::new(),
            is_shared: false,
            was_pushed: false,
            holds_mount: false,
            is_sealed_in_memory: false,
            was_whole_at_open: false,
            is_mending: false,
            was_mended: false,
            needs_survey: false,
            is_surveying: false,
            is_discarding: false,
            flights: 0,
            placement: None,
            memory_writes: 0,
            disk_writes: 0,
            failure: None,
            ending: Ending::Unsealed,
            disk_rests_until: None,
            drain_waits_until: None,
            memory_rests_until: None,
            last_wait: None,
            last_left: now,
        }
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles[role as usize] > 0
    }

    pub fn is_in_use(&self) -> bool {
        self.roles.iter().any(|&count| count > 0)
    }

    pub fn join(&mut self, role: Role) {
        self.roles[role as usize] += 1;
    }

    pub fn leave(&mut self, role: Role, now: Instant) {
        self.roles[role as usize] -= 1;
        self.last_left = now;
        if !self.has(Role::Opener) {
            self.served.clear();
            self.near.clear();
        }
        if !self.has(Role::User) {
            self.pushing = Pushing::Nothing;
        }
    }

    /// Whether no action on it is under way, flights aside.
    pub fn is_at_rest(&self) -> bool {
        self.busy.is_empty() && !self.is_surveying && !self.is_discarding && self.ending != Ending::Running
    }

    pub fn can_be_pushed(&self) -> bool {
        self.has(Role::PageReader) && !self.has(Role::DirectReader) && self.size > BLOCK_SIZE
    }

    pub fn disk_takes(&self, now: Instant) -> bool {
        has_passed(self.disk_rests_until, now)
    }

    pub fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.size)
    }

    pub fn bytes_in(&self, states: &[Block]) -> u64 {
        let whole_blocks: u64 = states.iter().map(|&state| self.table.count(state)).sum();
        let last = self.table.all().last().filter(|&last| states.contains(&self.table.get(last)));
        whole_blocks * BLOCK_SIZE - last.map_or(0, |last| (last + 1) * BLOCK_SIZE - self.size)
    }

    /// Bytes that are on this machine, in whatever tier.
    pub fn local_bytes(&self) -> u64 {
        self.bytes_in(&[Block::Held, Block::Pushed, Block::Borrowed, Block::Stored])
    }

    pub fn undrained_bytes(&self) -> u64 {
        self.bytes_in(&[Block::Held, Block::Pushed, Block::Borrowed])
    }

    pub fn is_stored(&self) -> bool {
        self.table.count(Block::Stored) == self.table.all().end
    }

    pub fn is_in_memory_tier(&self) -> bool {
        self.table.count(Block::Borrowed) > 0 || !self.twins.is_empty()
    }

    pub fn was_served(&self, block: u64) -> bool {
        self.served.gaps(&self.bytes_of(&(block..block + 1))).next().is_none()
    }

    /// The parts of `runs` that no move is working on.
    pub fn idle(&self, runs: impl Iterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
        runs.flat_map(|run| self.busy.gaps(&run).collect::<Vec<_>>())
    }

    /// The parts of `runs` that its manner of pushing covers.
    pub fn due_for_push(&self, runs: impl Iterator<Item = Range<u64>>) -> impl Iterator<Item = Range<u64>> {
        runs.flat_map(|run| match self.pushing {
            Pushing::Nothing => Vec::new(),
            Pushing::NearReaders => {
                self.near.overlapping(&run).map(|near| near.start.max(run.start)..near.end.min(run.end)).collect()
            }
            Pushing::Everything => vec![run],
        })
    }

    pub fn idle_in(&self, state: Block) -> impl Iterator<Item = Range<u64>> {
        self.idle(self.table.runs(state, &self.table.all()))
    }

    /// Changes the state of blocks, and lets go of those that are no longer held.
    pub fn set(&mut self, blocks: Range<u64>, state: Block) {
        for block in self.table.runs(Block::Held, &blocks).flatten() {
            self.held.remove(&block);
        }
        self.table.set(blocks, state);
    }

    /// Takes in what the two shared tiers say of a block.
    pub fn observe(&mut self, block: u64, is_stored: bool, is_in_memory: bool) {
        let (old, one) = (self.table.get(block), block..block + 1);
        let new = match old {
            _ if is_stored => Block::Stored,
            _ if is_in_memory => Block::Borrowed,
            Block::Stored | Block::Borrowed => Block::Absent,
            _ => old,
        };
        match (is_stored && is_in_memory, self.twins.contains(&block)) {
            (true, false) => self.twins.insert(one.clone()),
            (false, true) => self.twins.remove(one.clone()),
            _ => {}
        }
        if new != old {
            self.set(one, new);
        }
        self.is_sealed_in_memory &= self.is_in_memory_tier();
        if old == Block::Stored && !is_stored && self.ending != Ending::Running {
            self.ending = Ending::Unsealed;
        }
    }
}

pub fn has_passed(moment: Option<Instant>, now: Instant) -> bool {
    moment.is_none_or(|moment| now >= moment)
}
