//! Judging whether the cache disk keeps up with the link, from how long writes wait for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use parking_lot::Mutex;

/// Writes go to the page cache and take about a millisecond, until the kernel makes them wait for the disk.
const SLOW_WRITE: Duration = Duration::from_millis(8);
/// This much waiting makes the disk slow.
const TOLERATED_WAIT: Duration = Duration::from_millis(150);
/// Each second of waiting takes this many seconds to be forgiven.
const FORGIVENESS: u32 = 10;
/// With little left to fetch, a disk of this many bytes a second is worth waiting for: what passes it by has to be
/// fetched again by the next load.
const GOOD_DISK: f64 = 350e6;
const LITTLE_LEFT: u64 = 3 << 29;

#[derive(Default)]
pub(super) struct DiskPace {
    /// When the recent waiting will have been forgiven.
    in_debt_until: Mutex<Option<Instant>>,
    left_to_fetch: AtomicU64,
}

impl DiskPace {
    pub fn is_slow(&self) -> bool {
        self.debt() > TOLERATED_WAIT * FORGIVENESS
    }

    pub fn has_waited_lately(&self) -> bool {
        !self.debt().is_zero()
    }

    pub fn set_left_to_fetch(&self, bytes: u64) {
        self.left_to_fetch.store(bytes, Ordering::Relaxed);
    }

    /// Runs a write of `bytes`, and notes how long the disk held it up.
    pub fn time<T>(&self, bytes: u64, write: impl FnOnce() -> T) -> T {
        let (start, sleeps_before, awake_before) = (Instant::now(), sleeps(), time_awake());
        let outcome = write();
        let asleep = || start.elapsed().saturating_sub(time_awake().saturating_sub(awake_before));
        // Time that a virtual machine loses to its host looks like sleep, except that the thread never yields.
        let has_slept = start.elapsed() > SLOW_WRITE && sleeps() > sleeps_before;
        let wait = has_slept.then(asleep).filter(|&asleep| asleep > SLOW_WRITE && is_disk_behind());
        wait.inspect(|wait| tracing::debug!("a write waited {wait:.0?} for the cache disk"));
        self.note_write(bytes, wait.unwrap_or_default());
        outcome
    }

    fn note_write(&self, bytes: u64, wait: Duration) {
        let is_nearly_done = self.left_to_fetch.load(Ordering::Relaxed) <= LITTLE_LEFT;
        let allowance = Duration::from_secs_f64(if is_nearly_done { bytes as f64 / GOOD_DISK } else { 0.0 });
        let (mut until, now) = (self.in_debt_until.lock(), Instant::now());
        let debt = until.map_or(Duration::ZERO, |until| until.saturating_duration_since(now)) + wait * FORGIVENESS;
        *until = Some(now + debt.saturating_sub(allowance * FORGIVENESS).min(2 * TOLERATED_WAIT * FORGIVENESS));
    }

    fn debt(&self) -> Duration {
        self.in_debt_until.lock().map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }
}

fn sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches())
}

/// How long this thread has run or waited for a processor. On a busy machine that alone can make a write long.
fn time_awake() -> Duration {
    let counters = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counters.split(' ').take(2).filter_map(|nanoseconds| nanoseconds.parse::<u64>().ok()).sum())
}

/// Whether the kernel is writing pages out. If it is not, a write slept on a lock and not for the disk.
fn is_disk_behind() -> bool {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    !counters.lines().any(|line| line == "nr_writeback 0")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_slow_at(bytes_per_second: f64, left_to_fetch: u64) -> bool {
        let (pace, bytes) = (DiskPace::default(), 2 << 20);
        pace.set_left_to_fetch(left_to_fetch);
        (0..200).for_each(|_| pace.note_write(bytes, Duration::from_secs_f64(bytes as f64 / bytes_per_second)));
        pace.is_slow()
    }

    #[test]
    fn only_a_good_disk_is_waited_for_and_only_near_the_end() {
        assert!(!is_slow_at(400e6, 1 << 30));
        assert!(is_slow_at(400e6, 20 << 30));
        assert!(is_slow_at(125e6, 1 << 30));
    }

    #[test]
    fn one_short_wait_does_not_make_a_disk_slow() {
        let pace = DiskPace::default();
        pace.set_left_to_fetch(20 << 30);
        pace.note_write(2 << 20, Duration::from_millis(100));
        assert!(!pace.is_slow());
    }
}
