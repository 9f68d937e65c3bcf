//! How much memory the machine and our cgroup allow.

use std::fs;
use std::path::{Path, PathBuf};

const MIB: u64 = 1 << 20;

/// The default bound on the serving process's own memory.
pub fn default_target() -> u64 {
    cgroup_limit().map_or(256 * MIB, |limit| (limit / 3).clamp(32 * MIB, 256 * MIB))
}

/// How much page cache can be filled without pushing out what was filled just before.
pub fn page_cache_room() -> u64 {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let available = line.and_then(|line| line.trim_end_matches("kB").trim().parse::<u64>().ok()).unwrap_or(0) << 10;
    (available / 10 * 7).min(cgroup_limit().map_or(u64::MAX, |limit| limit / 3))
}

/// The lowest limit of our cgroup and its ancestors, in either version of cgroups.
fn cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let files = memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(("/sys/fs/cgroup", group, "memory.max")),
        [_, "memory", group] => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    let paths = files.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| PathBuf::from(format!("{root}{}/{file}", group.display())))
    });
    paths.filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
}
