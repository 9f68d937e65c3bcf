//! The mount's own page cache as a place for blocks: putting them there, so that faults on them never reach us, and
//! reading them back for the drain.
//!
//! fuser cannot receive the answer to `NOTIFY_RETRIEVE`, so pages are read back through the mount, under a secret name
//! that leads to the node.

use std::any::Any;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc::{O_APPEND, O_NONBLOCK, O_SYNC};
use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{OpenTreeFlags, open_tree};
use weightfs_cache::BLOCK_SIZE;

use super::side_threads::SideThreads;
use crate::blocks::{Buffer, PageCache};
use crate::origin::Version;
use crate::sys;

const NOTIFY_INVALIDATE_INODE: i32 = 2;
const NOTIFY_STORE: i32 = 4;
/// Blocks whose pages are looked up in one call.
const LOOKED_UP_AT_ONCE: u64 = 256;
/// An open does not say which name it came by, so ours is known by flags that mean nothing to a reader.
const OWN_FLAGS: i32 = O_APPEND | O_NONBLOCK | O_SYNC;

pub(super) struct MountPages {
    pushers: SideThreads,
    readers: SideThreads,
    mount_point: PathBuf,
    device_number: String,
    secret: String,
    /// A mount of ours that is attached nowhere. The pages last as long as it does.
    private_mount: Mutex<Weak<OwnedFd>>,
    /// The nodes that are being read back, each with the version that it should have.
    being_read: Mutex<Vec<(u64, Arc<Version>)>>,
}

struct NodePages {
    mount: Arc<MountPages>,
    node: u64,
    version: Arc<Version>,
}

impl MountPages {
    pub fn start(device: &OwnedFd, mount_point: &Path, device_number: &str) -> io::Result<Arc<Self>> {
        let threads = std::thread::available_parallelism().map_or(2, |cores| (cores.get() / 2).clamp(2, 32));
        Ok(Arc::new(Self {
            pushers: SideThreads::start("push", threads, device.try_clone()?)?,
            readers: SideThreads::start("read-back", threads.min(8), File::open("/dev/null")?.into())?,
            mount_point: mount_point.to_owned(),
            device_number: device_number.to_owned(),
            secret: format!(".weightfs-{:032x}-", fastrand::u128(..)),
            private_mount: Mutex::default(),
            being_read: Mutex::default(),
        }))
    }

    pub fn of_node(self: &Arc<Self>, node: u64, version: Arc<Version>) -> Arc<dyn PageCache> {
        Arc::new(NodePages { mount: self.clone(), node, version })
    }

    /// The node that a secret name stands for.
    pub fn node_behind(&self, name: &str) -> Option<(u64, Arc<Version>)> {
        let node: u64 = name.strip_prefix(&self.secret)?.parse().ok()?;
        self.being_read.lock().iter().find(|(other, _)| *other == node).cloned()
    }

    pub fn is_own_open(&self, node: u64, flags: i32) -> bool {
        flags & OWN_FLAGS == OWN_FLAGS && self.being_read.lock().iter().any(|(other, _)| *other == node)
    }

    /// It needs root, and the mount to be where it was made.
    fn clone_mount(&self) -> Option<OwnedFd> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let clone = open_tree(CWD, &self.mount_point, flags).ok()?;
        let root = statx(&clone, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
        (format!("{}:{}", root.stx_dev_major, root.stx_dev_minor) == self.device_number).then_some(clone)
    }
}

impl NodePages {
    fn with_file<T: Send + 'static>(&self, work: impl FnOnce(&File) -> io::Result<T> + Send + 'static) -> Option<T> {
        let private_mount = self.mount.private_mount.lock().upgrade();
        let root = match &private_mount {
            // This is the process's descriptor table, whichever thread asks.
            Some(mount) => PathBuf::from(format!("/proc/self/fd/{}", mount.as_raw_fd())),
            None => self.mount.mount_point.clone(),
        };
        let path = root.join(format!("{}{}", self.mount.secret, self.node));
        self.mount.being_read.lock().push((self.node, self.version.clone()));
        let outcome =
            self.mount.readers.run(move |_| work(&File::options().read(true).custom_flags(OWN_FLAGS).open(path)?));
        let mut being_read = self.mount.being_read.lock();
        if let Some(position) = being_read.iter().position(|(node, _)| *node == self.node) {
            being_read.swap_remove(position);
        }
        outcome?.inspect_err(|error| tracing::debug!(path = self.version.path, "cannot read pages back: {error}")).ok()
    }
}

impl PageCache for NodePages {
    fn store(&self, offset: u64, mut pieces: Vec<Bytes>) -> bool {
        // The size is 32 bits wide, and padding follows it.
        let size = length_of(&pieces) << if cfg!(target_endian = "big") { 32 } else { 0 };
        pieces.insert(0, arguments([self.node, offset, size]));
        self.mount.pushers.run(move |device| notify(device, NOTIFY_STORE, &pieces).is_ok()) == Some(true)
    }

    fn evicted(&self, runs: Vec<Range<u64>>) -> Vec<Range<u64>> {
        let (asked, size) = (runs.clone(), self.version.size);
        let look = move |file: &File| {
            let mut evicted = RangeSet::new();
            for run in asked {
                for start in run.clone().step_by(LOOKED_UP_AT_ONCE as usize) {
                    let bytes = start * BLOCK_SIZE..size.min(run.end.min(start + LOOKED_UP_AT_ONCE) * BLOCK_SIZE);
                    let pages = sys::resident_pages(file, bytes.start, (bytes.end - bytes.start) as usize)?;
                    let blocks = (start..).zip(pages.chunks(BLOCK_SIZE as usize / sys::page_size()));
                    evicted
                        .extend(blocks.filter(|(_, pages)| pages.contains(&false)).map(|(block, _)| block..block + 1));
                }
            }
            Ok(evicted.into_iter().collect())
        };
        self.with_file(look).unwrap_or(runs)
    }

    fn read_back(&self, offset: u64, mut buffer: Buffer, is_taken: bool) -> Option<Buffer> {
        let read = move |file: &File| {
            let length = buffer.as_ref().len();
            if sys::resident_pages(file, offset, length)?.contains(&false) {
                return Ok(None);
            }
            posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
            file.read_exact_at(buffer.as_mut(), offset)?;
            if is_taken {
                posix_fadvise(file, offset as i64, length as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            }
            Ok(Some(buffer))
        };
        self.with_file(read)?
    }

    fn drop_all(&self) {
        let message = [arguments([self.node, 0, 0])];
        self.mount.pushers.run(move |device| notify(device, NOTIFY_INVALIDATE_INODE, &message));
    }

    fn hold_mount(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        let mut private_mount = self.mount.private_mount.lock();
        let held = private_mount.upgrade().or_else(|| self.mount.clone_mount().map(Arc::new))?;
        *private_mount = Arc::downgrade(&held);
        Some(held)
    }
}

fn arguments(words: [u64; 3]) -> Bytes {
    words.map(u64::to_ne_bytes).concat().into()
}

fn length_of(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

pub(super) fn notify(device: &OwnedFd, code: i32, pieces: &[Bytes]) -> nix::Result<usize> {
    let header = [&(16 + length_of(pieces) as u32).to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8]].concat();
    let slices = [&header[..]].into_iter().chain(pieces.iter().map(|piece| &piece[..])).map(IoSlice::new);
    nix::sys::uio::writev(device, &slices.collect::<Vec<_>>())
}
