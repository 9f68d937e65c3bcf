//! What a loader means: opens, misses, reads and time go in, and demands come out.
//!
//! `load`, `planner`, `lead`, `hints` and `waiting` are the rules. They do no I/O and take time as an argument.
//! `loads`, `model` and `reader` feed them and carry out what they say.

pub mod header;
mod hints;
mod lead;
mod load;
mod loads;
mod model;
mod planner;
mod reader;
#[cfg(test)]
mod simulation;
mod streams;
#[cfg(test)]
mod tests;
mod waiting;
pub mod warm;

pub use loads::Loads;
pub use planner::Mode;
pub use reader::Reader;
