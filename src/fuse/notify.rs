//! Messages to the kernel that answer no request.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;

use crate::sys;

const INVALIDATE_INODE: i32 = 2;
const RESEND: i32 = 7;
const HEADER_LENGTH: usize = 16;

/// Has the kernel send again the requests that a dead process had taken and not answered.
pub(super) fn resend(device: &OwnedFd) -> nix::Result<()> {
    notify(device, RESEND, &[])
}

/// Makes the kernel drop the pages that it has read of a node, in the background.
///
/// That waits, unkillably, for the node's reads to be answered. If this process is killed meanwhile, its descriptors must
/// close all the same, because that is what starts the successor that answers them. So the thread has a descriptor table
/// of its own, and must use no descriptor but the device. That rules out logging, and waking a task.
pub(super) struct Invalidator(mpsc::Sender<u64>);

impl Invalidator {
    pub fn start(device: &OwnedFd) -> io::Result<Self> {
        let (device, (sender, nodes)) = (device.try_clone()?, mpsc::channel::<u64>());
        let (report, has_started) = mpsc::channel();
        std::thread::Builder::new().name("invalidate".into()).spawn(move || {
            let _ = report.send(sys::isolate_descriptors(device.as_fd()));
            for node in nodes {
                // An offset and a length of 0 stand for the whole file.
                let _ = notify(&device, INVALIDATE_INODE, &[node, 0, 0].map(u64::to_ne_bytes).concat());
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
        let _ = self.0.send(node);
    }
}

fn notify(device: &OwnedFd, code: i32, body: &[u8]) -> nix::Result<()> {
    let header = [&((HEADER_LENGTH + body.len()) as u32).to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8]].concat();
    nix::sys::uio::writev(device, &[IoSlice::new(&header), IoSlice::new(body)]).map(drop)
}
