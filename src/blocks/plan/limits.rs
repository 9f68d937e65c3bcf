//! What the machine allows, and what has been measured of it.

use weightfs_cache::BLOCK_SIZE;

use super::STEP;

/// What one connection can hold: the SDK's buffer and a pair of blocks.
const MEMORY_PER_FLIGHT: u64 = 5 << 19;

#[derive(Clone, Copy)]
pub struct Limits {
    pub most_flights: usize,
    /// Bytes a second, for guesses.
    pub rate_limit: Option<f64>,
    pub heap_blocks: u64,
    /// Copies into one kind of memory that run at once.
    pub movers: usize,
    /// Writes of the drain that run at once.
    pub drains: usize,
    pub has_memory_tier: bool,
}

impl Limits {
    /// Gives nearly half of `memory_target` to connections, and a third to held blocks and the buffers of moves.
    pub fn new(memory_target: u64, cores: usize, rate_limit: Option<f64>, has_memory_tier: bool) -> Self {
        Self {
            most_flights: (memory_target / 16 * 7 / MEMORY_PER_FLIGHT).clamp(4, 1024) as usize,
            rate_limit,
            heap_blocks: memory_target / 16 * 3 / BLOCK_SIZE,
            movers: (cores / 2).clamp(2, 32),
            drains: ((memory_target / 16 / (STEP * BLOCK_SIZE)) as usize).clamp(1, 16),
            has_memory_tier,
        }
    }
}

/// What has been measured lately.
#[derive(Clone, Copy, Default)]
pub struct Conditions {
    /// Bytes to keep requested.
    pub window: u64,
    /// Fewer than two are idle.
    pub are_processors_busy: bool,
    pub has_passthrough: bool,
    /// Those that are worth asking.
    pub fleet_members: u64,
}
