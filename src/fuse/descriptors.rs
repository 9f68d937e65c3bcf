//! Whether a process can still write to a file, as after `dup`. The kernel does not say which close is the last.
//!
//! It reads `fdinfo` and never follows `fd`, which would send a request to this very mount.

use std::fs;

/// Up to this many descriptors are all looked at.
const FEW: u64 = 64;
/// Shells and loggers copy a descriptor onto one of the first few, and `dup` gives the lowest free number.
const NEIGHBOURS: u32 = 12;

/// The number of a thread's open descriptors, or 0 before Linux 6.2.
pub fn count(thread: u32) -> u64 {
    fs::metadata(format!("/proc/{thread}/fd")).map_or(0, |folder| folder.len())
}

/// For a thread that is closing a descriptor of the file. A copy of it would raise the count above `explained`, or
/// else has taken another's place, so only the likely places are looked at while the count is no higher.
pub fn has_another(thread: u32, inodes: [u64; 2], explained: impl FnOnce() -> u64) -> bool {
    let count = count(thread);
    if count <= FEW || count > explained() {
        return has_any(thread, inodes);
    }
    let closing = being_closed(thread).unwrap_or(0);
    let mut likely =
        (0..NEIGHBOURS).chain(closing.saturating_sub(2).max(NEIGHBOURS)..closing.saturating_add(NEIGHBOURS));
    likely.any(|descriptor| writes_to(&format!("/proc/{thread}/fdinfo/{descriptor}"), inodes))
}

/// Whether it has passed the file on to a child, as `subprocess.Popen(stdout=file)` does.
pub fn has_child_with_any(thread: u32, inodes: [u64; 2]) -> bool {
    let children = fs::read_to_string(format!("/proc/{thread}/task/{thread}/children")).unwrap_or_default();
    children.split_whitespace().filter_map(|child| child.parse().ok()).any(|child| has_any(child, inodes))
}

fn has_any(thread: u32, inodes: [u64; 2]) -> bool {
    let mut descriptors = fs::read_dir(format!("/proc/{thread}/fdinfo")).into_iter().flatten().flatten();
    descriptors.any(|entry| writes_to(&entry.path().to_string_lossy(), inodes))
}

/// The first argument of the system call that the thread is in.
fn being_closed(thread: u32) -> Option<u32> {
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    u32::from_str_radix(call.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()
}

fn writes_to(info_file: &str, inodes: [u64; 2]) -> bool {
    let info = fs::read_to_string(info_file).unwrap_or_default();
    let field =
        |name, radix| u64::from_str_radix(info.lines().find_map(|line| line.strip_prefix(name))?.trim(), radix).ok();
    let is_writable = field("flags:", 8).is_some_and(|flags| flags & nix::libc::O_ACCMODE as u64 != 0);
    is_writable && field("ino:", 10).is_some_and(|inode| inodes.contains(&inode))
}
