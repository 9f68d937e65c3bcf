//! The machine's memory: how much is spare, the tmpfs for buffers, and what other mounts have taken.

mod directory;
mod headroom;
mod registry;

pub use directory::MemoryDirectory;
pub use headroom::{Headroom, default_target};
pub use registry::{ProcessRegistry, Registration};
