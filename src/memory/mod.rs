//! The machine's memory: how much there is, and borrowing some of it.

mod promises;
mod room;
mod roster;
mod tier;

pub use promises::Promise;
pub use room::{Room, default_target};
pub use tier::MemoryTier;
