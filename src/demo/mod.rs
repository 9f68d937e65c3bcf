//! What `weightfs demo` needs: an S3 server as slow as the real one, a checkpoint, and a loader.

pub mod checkpoint;
pub mod loader;
pub mod server;
