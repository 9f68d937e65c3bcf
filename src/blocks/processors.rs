//! How much of the machine's processors is in use, and how much of that by this process.

use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

/// The drain takes about one, and a load needs another for its bursts.
const SPARE: f64 = 2.0;

/// Seconds so far, over all processors.
pub(super) struct ProcessorTimes {
    pub at: Instant,
    idle: f64,
    own: f64,
}

/// Numbers of processors.
#[derive(Clone, Copy)]
pub(super) struct Processors {
    idle: f64,
    own: f64,
}

impl ProcessorTimes {
    pub fn measure() -> Self {
        let uptime = std::fs::read_to_string("/proc/uptime").unwrap_or_default();
        let own = getrusage(UsageWho::RUSAGE_SELF).map(|usage| usage.user_time() + usage.system_time());
        Self {
            at: Instant::now(),
            idle: uptime.split_whitespace().nth(1).and_then(|idle| idle.parse().ok()).unwrap_or(0.0),
            own: own.map_or(0.0, |time| time.num_microseconds() as f64 / 1e6),
        }
    }

    pub fn since(&self, earlier: &Self) -> Processors {
        let seconds = (self.at - earlier.at).as_secs_f64();
        Processors { idle: (self.idle - earlier.idle) / seconds, own: (self.own - earlier.own) / seconds }
    }
}

impl Processors {
    pub fn are_busy(self) -> bool {
        self.idle < SPARE
    }

    /// Whether this process would get further with more. It has all that its cgroup `allows`, or works hard on a
    /// machine that has none left.
    pub fn are_short(self, allows: usize) -> bool {
        self.own >= 0.85 * allows as f64 || self.own >= 0.5 && self.idle < 0.1 * allows as f64
    }
}
