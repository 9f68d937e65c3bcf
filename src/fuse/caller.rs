//! The process behind a request, as far as `/proc` shows it.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

/// Set in the id of a request that the kernel has sent a second time.
const RESENT: u64 = 1 << 63;
const SIGKILL_BIT: u64 = 1 << 8;

#[derive(Clone)]
pub struct Caller {
    /// The same when the request is resent.
    pub request: u64,
    pub is_resent: bool,
    /// 0 for a thread outside our PID namespace.
    pub thread: u32,
    /// Fires when the kernel says that the thread has a signal.
    pub interrupt: Arc<Notify>,
}

impl Caller {
    pub fn new(request: &fuser::Request) -> Self {
        let id = request.request_id().0;
        Self {
            request: Self::request_id(id),
            is_resent: id & RESENT != 0,
            thread: request.pid(),
            interrupt: Arc::default(),
        }
    }

    pub fn request_id(unique: u64) -> u64 {
        unique & !RESENT
    }

    pub fn process(&self) -> u32 {
        self.status_fields(&["Tgid:"]).first().and_then(|id| id.parse().ok()).unwrap_or(0)
    }

    /// For work that is safe to drop halfway.
    pub async fn unless_killed<T>(&self, work: impl Future<Output = super::Result<T>>) -> super::Result<T> {
        tokio::select! {
            outcome = work => outcome,
            () = self.killed() => Err(fuser::Errno::EINTR),
        }
    }

    /// Returns once the thread is being killed. A mere signal must not end a wait: the fault would become SIGBUS.
    async fn killed(&self) {
        loop {
            // The kernel sends no interrupt for readahead or direct reads.
            tokio::time::sleep(Duration::from_millis(100)).await;
            if self.has_sigkill_in(&["SigPnd:", "ShdPnd:"]) {
                return;
            }
        }
    }

    /// Whether this close is part of a death by signal.
    pub async fn is_dying(&self) -> bool {
        if self.thread == 0 {
            // A killed process still has its signal pending, so the kernel interrupts its close at once.
            return tokio::time::timeout(Duration::from_millis(50), self.interrupt.notified()).await.is_ok();
        }
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.thread)).unwrap_or_default();
        let exit_code =
            stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(49)?.trim().parse::<u32>().ok());
        // The threads of a process that exits normally are ended by a SIGKILL of their own, which does not count.
        exit_code.is_some_and(|code| code & 0x7f != 0) || self.has_sigkill_in(&["ShdPnd:"])
    }

    /// Whether the process can still write to the file through another descriptor, as after `dup`.
    pub fn still_writes(&self, inodes: [u64; 2]) -> bool {
        can_write(self.thread, inodes)
    }

    /// Whether it has passed the file on to a child, as `subprocess.Popen(stdout=file)` does.
    pub fn has_child_that_writes(&self, inodes: [u64; 2]) -> bool {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.thread)).unwrap_or_default();
        children.split_whitespace().filter_map(|child| child.parse().ok()).any(|child| can_write(child, inodes))
    }

    fn has_sigkill_in(&self, masks: &[&str]) -> bool {
        self.status_fields(masks)
            .iter()
            .any(|mask| u64::from_str_radix(mask, 16).is_ok_and(|mask| mask & SIGKILL_BIT != 0))
    }

    fn status_fields(&self, names: &[&str]) -> Vec<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.thread)).unwrap_or_default();
        let values = status.lines().filter_map(|line| names.iter().find_map(|name| line.strip_prefix(name)));
        values.map(|value| value.trim().to_owned()).collect()
    }
}

/// Reads `fdinfo` and never follows `fd`, which would send a request to this very mount.
fn can_write(thread: u32, inodes: [u64; 2]) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{thread}/fdinfo")).into_iter().flatten().flatten();
    descriptors.filter_map(|entry| fs::read_to_string(entry.path()).ok()).any(|info| {
        let field = |name, radix| {
            u64::from_str_radix(info.lines().find_map(|line| line.strip_prefix(name))?.trim(), radix).ok()
        };
        field("ino:", 10).is_some_and(|inode| inodes.contains(&inode))
            && field("flags:", 8).is_some_and(|flags| flags & 3 != 0)
    })
}
