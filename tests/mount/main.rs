//! The program, through real kernel mounts, against an S3 server that misbehaves on request.

mod cache_damage;
mod changes;
mod commands;
mod faults;
mod memory;
mod model;
mod names;
mod prefetch;
mod reading;
mod released;
mod restarts;
mod stores;
mod support;
mod writing;
