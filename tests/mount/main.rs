//! The program, through real kernel mounts, against an S3 server that misbehaves on request.

mod cache_damage;
mod changes;
mod clouds;
mod commands;
mod crowd;
mod faults;
mod folders;
mod foresight;
mod logs;
mod memory;
mod model;
mod names;
mod prefetch;
mod reading;
mod released;
mod renames;
mod restarts;
mod rollouts;
mod staging;
mod status;
mod stores;
mod support;
mod uploads;
mod warming;
mod writing;
