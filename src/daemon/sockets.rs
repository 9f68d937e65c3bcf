//! The names of a mount's control socket. They are in the abstract namespace, so there is no file to leave behind.
//!
//! Anyone can take any name there, and the kernel gives a device number to a new mount while the last one's supervisor
//! still drains. So each supervisor listens on `weightfs/DEVICE/START-RANDOM`, and a client takes the newest of those
//! that belong to the mount's owner or to root. Earlier releases know only `weightfs/DEVICE`.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, getsockopt, sockopt::PeerCredentials};
use nix::time::{ClockId, clock_gettime};

use super::mounts::Mounted;

/// How long a socket whose queue is full is tried.
const PATIENCE: Duration = Duration::from_secs(2);

fn plain_name(device_number: &str) -> String {
    format!("weightfs/{device_number}")
}

pub(super) fn listen(device_number: &str) -> io::Result<Vec<UnixListener>> {
    let bind = |name: &str| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
    let (plain, start) = (plain_name(device_number), Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?));
    let own = bind(&format!("{plain}/{:020}-{:016x}", start.as_nanos(), fastrand::u64(..)))?;
    Ok([own].into_iter().chain(bind(&plain).ok()).collect())
}

/// Also gives the name at which the supervisor was found.
pub(super) fn connect(mounted: &Mounted) -> Option<(UnixStream, String)> {
    let start = Instant::now();
    loop {
        let mut is_any_busy = false;
        for name in names(&mounted.device_number) {
            match connect_to(&name, mounted.owner) {
                Ok(stream) => return Some((stream, name)),
                Err(error) => is_any_busy |= error.raw_os_error() == Some(Errno::EAGAIN as i32),
            }
        }
        if !is_any_busy || start.elapsed() > PATIENCE {
            return None;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// It does not wait, since a stranger's socket may never accept.
pub(super) fn connect_to(name: &str, owner: u32) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    if ![0, owner].contains(&getsockopt(&stream, PeerCredentials)?.uid()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// The newest first.
fn names(device_number: &str) -> impl Iterator<Item = String> + use<> {
    let (plain, table) = (plain_name(device_number), std::fs::read("/proc/self/net/unix").unwrap_or_default());
    let (start, table) = (format!("{plain}/"), String::from_utf8_lossy(&table));
    let all = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    let mut names: BTreeSet<String> = all.filter(|name| name.starts_with(&start)).map(str::to_owned).collect();
    names.insert(plain);
    names.into_iter().rev()
}
