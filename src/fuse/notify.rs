//! Messages to the kernel that answer no request.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use crate::sys;

const INVALIDATE_INODE: i32 = 2;
const RESEND: i32 = 7;
const HEADER_LENGTH: usize = 16;
/// Neighbouring pages are dropped together, up to this many bytes.
const MAX_RUN: u64 = 16 << 20;

/// Has the kernel send again the requests that a dead process had taken and not answered.
pub(super) fn resend(device: &OwnedFd) -> nix::Result<()> {
    notify(device, RESEND, &[])
}

/// Makes the kernel drop the pages that it has read of a node, in the background.
///
/// That waits, unkillably, for the node's reads to be answered. If this process is killed meanwhile, its descriptors must
/// close all the same, because that is what starts the successor that answers them. So the thread has a descriptor table
/// of its own, and must use no descriptor but the device. That rules out logging, and waking a task.
pub(super) struct Invalidator(mpsc::Sender<Order>);

/// A node and some of its bytes.
type Pages = (u64, Range<u64>);

enum Order {
    DropAll { node: u64 },
    DropBehind { pages: Pages, kept_bytes: u64 },
}

/// Pages that have been served and are to be dropped, oldest first.
#[derive(Default)]
struct Trail {
    runs: VecDeque<Pages>,
    bytes: u64,
}

impl Invalidator {
    pub fn start(device: &OwnedFd) -> io::Result<Self> {
        let (device, (sender, orders)) = (device.try_clone()?, mpsc::channel());
        let (report, has_started) = mpsc::channel();
        std::thread::Builder::new().name("invalidate".into()).spawn(move || {
            let _ = report.send(sys::isolate_descriptors(device.as_fd()));
            let mut trail = Trail::default();
            for order in orders {
                let due = match order {
                    // A length of 0 stands for the rest of the file.
                    Order::DropAll { node } => vec![(node, 0..0)],
                    Order::DropBehind { pages, kept_bytes } => trail.extend(pages, kept_bytes),
                };
                for (node, bytes) in due {
                    let arguments = [node, bytes.start, bytes.end - bytes.start].map(u64::to_ne_bytes).concat();
                    let _ = notify(&device, INVALIDATE_INODE, &arguments);
                }
            }
        })?;
        if let Ok(Err(error)) = has_started.recv() {
            tracing::warn!(
                "a killed serving process may be slow to restart; allow unshare(CLONE_FILES) in seccomp: {error}"
            );
        }
        Ok(Self(sender))
    }

    pub fn drop_pages(&self, node: u64) {
        let _ = self.0.send(Order::DropAll { node });
    }

    /// Drops these pages once `kept_bytes` of later ones have been named here.
    pub fn drop_behind(&self, node: u64, bytes: Range<u64>, kept_bytes: u64) {
        let _ = self.0.send(Order::DropBehind { pages: (node, bytes), kept_bytes });
    }
}

impl Trail {
    /// Returns the pages that are now more than `kept_bytes` behind.
    fn extend(&mut self, (node, bytes): Pages, kept_bytes: u64) -> Vec<Pages> {
        self.bytes += bytes.end - bytes.start;
        let continues =
            |last: &&mut Pages| last.0 == node && last.1.end == bytes.start && bytes.end - last.1.start <= MAX_RUN;
        match self.runs.back_mut().filter(continues) {
            Some(last) => last.1.end = bytes.end,
            None => self.runs.push_back((node, bytes)),
        }
        let mut due = Vec::new();
        while let Some((node, bytes)) =
            self.runs.pop_front_if(|(_, bytes)| self.bytes - (bytes.end - bytes.start) >= kept_bytes)
        {
            self.bytes -= bytes.end - bytes.start;
            due.push((node, bytes));
        }
        due
    }
}

fn notify(device: &OwnedFd, code: i32, body: &[u8]) -> nix::Result<()> {
    let header = [&((HEADER_LENGTH + body.len()) as u32).to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8]].concat();
    nix::sys::uio::writev(device, &[IoSlice::new(&header), IoSlice::new(body)]).map(drop)
}

#[test]
fn pages_are_dropped_in_the_order_served_and_only_once_they_are_far_enough_behind() {
    let (mut trail, mut dropped) = (Trail::default(), Vec::new());
    for (node, start) in [(1, 0), (1, 10), (2, 20), (1, 50), (1, 20), (1, 30)] {
        dropped.extend(trail.extend((node, start..start + 10), 30));
    }
    assert_eq!(dropped, [(1, 0..20), (2, 20..30)]);
}
