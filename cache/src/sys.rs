//! File leases, which have no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;

const F_SETSIG: libc::c_int = 10;

/// Whether anything else has the file open or mapped. The kernel closes a passthrough handle at `close`, while the
/// mapping lives on, and only a lease can tell.
pub(crate) fn is_open_elsewhere(file: &File) -> bool {
    let fd = file.as_raw_fd();
    // SAFETY: these calls take plain numbers. An open during the lease would raise SIGIO, which ends a process, so
    // the signal is first changed to one that is ignored by default.
    unsafe {
        if libc::fcntl(fd, F_SETSIG, libc::SIGURG) != 0 {
            return false;
        }
        let refusal = Errno::result(libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK)).err();
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK);
        refusal == Some(Errno::EAGAIN) && has_local_leases(file)
    }
}

/// Network filesystems refuse leases for reasons of their own.
fn has_local_leases(file: &File) -> bool {
    use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, FsType, TMPFS_MAGIC, fstatfs};
    const XFS: FsType = FsType(0x5846_5342);
    fstatfs(file)
        .is_ok_and(|disk| [EXT4_SUPER_MAGIC, XFS, BTRFS_SUPER_MAGIC, TMPFS_MAGIC].contains(&disk.filesystem_type()))
}
