//! The memory tier: a tmpfs of huge pages that is mounted nowhere. All who use one cache directory share it through
//! descriptors, and the kernel frees it when the last of them has gone.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

use nix::libc::{O_DIRECTORY, O_PATH};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen};
use serde::{Deserialize, Serialize};
use weightfs_cache::Cache;

use super::roster::{Entry, Roster};

pub struct MemoryTier {
    pub cache: Cache,
    root: File,
    _entry: Entry,
}

/// A process that has a tier open.
#[derive(Serialize, Deserialize)]
struct Holder {
    /// The cache directory's device, inode and time of birth. Its path differs from one container to the next.
    directory: (u64, u64, Option<SystemTime>),
    descriptor: String,
    device: u64,
}

impl MemoryTier {
    /// Joins the tier of a cache directory, or makes it. The error says why there is none.
    pub fn join(cache_directory: &Path) -> Result<Self, String> {
        if Self::is_needless_for(cache_directory) {
            return Err("the cache is in memory already".to_owned());
        }
        Self::try_to_join(cache_directory).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => "it needs root".to_owned(),
            _ => format!("cannot make a tmpfs and note it in /run/weightfs: {error}"),
        })
    }

    pub fn is_needless_for(cache_directory: &Path) -> bool {
        statfs(cache_directory).is_ok_and(|disk| disk.filesystem_type() == TMPFS_MAGIC)
    }

    /// By all who share it.
    pub fn used_bytes(&self) -> u64 {
        let used = |tier: nix::sys::statvfs::Statvfs| (tier.blocks() - tier.blocks_free()) * tier.fragment_size();
        nix::sys::statvfs::fstatvfs(&self.root).map_or(0, used)
    }

    fn try_to_join(cache_directory: &Path) -> io::Result<Self> {
        let metadata = cache_directory.metadata()?;
        let directory = (metadata.dev(), metadata.ino(), metadata.created().ok());
        let roster = Roster::open("tiers")?;
        let mut holders = roster.members::<Holder>()?.into_iter().filter(|holder| holder.directory == directory);
        let root = match holders.find_map(|holder| holder.open()) {
            Some(root) => root,
            None => make_tmpfs()?,
        };
        let descriptor = format!("/proc/{}/fd/{}", std::process::id(), root.as_raw_fd());
        let entry = roster.add(&Holder { directory, descriptor, device: root.metadata()?.dev() })?;
        let cache = Cache::open_in_memory(Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())));
        Ok(Self { cache: cache.map_err(io::Error::other)?, root, _entry: entry })
    }
}

impl Holder {
    /// In another PID namespace the path leads somewhere else, or nowhere.
    fn open(&self) -> Option<File> {
        let root = File::options().read(true).custom_flags(O_PATH | O_DIRECTORY).open(&self.descriptor).ok()?;
        (root.metadata().ok()?.dev() == self.device).then_some(root)
    }
}

fn make_tmpfs() -> io::Result<File> {
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // What is borrowed follows the room that is measured, and not a fixed size.
    fsconfig_set_string(&context, "size", "100%")?;
    fsconfig_set_string(&context, "mode", "700")?;
    // A kernel without huge pages refuses this one, and small pages still keep the disk out of a load.
    let _ = fsconfig_set_string(&context, "huge", "within_size");
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_NODEV)?.into())
}
