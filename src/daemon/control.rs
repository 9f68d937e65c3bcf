//! The control socket: one line in, one JSON value out. It is named after the mount's device number, in the abstract
//! namespace, so there is no file to find or to leave behind. Each side checks who the other is.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mounts::Mounted;
use crate::config::MountConfig;
use crate::status::Status;

const CLIENT_PATIENCE: Duration = Duration::from_millis(500);
/// Room for the longest key, with every byte escaped.
const LONGEST_COMMAND: u64 = 8 << 10;

fn address(device_number: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("weightfs/{device_number}"))
}

pub(super) fn listen(device_number: &str) -> io::Result<UnixListener> {
    let start = Instant::now();
    loop {
        match UnixListener::bind_addr(&address(device_number)?) {
            // The kernel reuses a number at once, and its last holder may still be on its way out.
            Err(_) if start.elapsed() < Duration::from_secs(5) => std::thread::sleep(Duration::from_millis(10)),
            outcome => return outcome,
        }
    }
}

/// Returns the command, if the client is the mount's owner or root.
pub(super) fn accept(listener: &UnixListener) -> Option<(String, UnixStream)> {
    let (client, _) = listener.accept().ok()?;
    if ![0, nix::unistd::geteuid().as_raw()].contains(&getsockopt(&client, PeerCredentials).ok()?.uid()) {
        answer(&client, Err::<(), _>("only the mount's owner and root may ask".to_owned()));
        return None;
    }
    client.set_read_timeout(Some(CLIENT_PATIENCE)).ok()?;
    let mut command = String::new();
    BufReader::new((&client).take(LONGEST_COMMAND)).read_line(&mut command).ok()?;
    Some((command.trim().to_owned(), client))
}

pub(super) fn answer(mut client: &UnixStream, outcome: Result<impl Serialize, String>) {
    let _ = client.set_write_timeout(Some(CLIENT_PATIENCE));
    let _ = client.write_all(format!("{}\n", serde_json::json!(outcome)).as_bytes());
}

pub fn status(mounted: &Mounted) -> anyhow::Result<Status> {
    // The answer is lost if the serving process dies with the question in its hands.
    let ask = || ask(mounted, "status", Duration::from_secs(10));
    ask().or_else(|_| ask())
}

pub fn config(mounted: &Mounted) -> anyhow::Result<MountConfig> {
    ask(mounted, "config", Duration::from_secs(10))
}

/// Returns the new serving process's id.
pub fn restart(mounted: &Mounted) -> anyhow::Result<u32> {
    ask(mounted, "restart", Duration::from_secs(90))
}

/// Ends a volume's serving process and its supervisor, with no request lost on any kernel.
pub fn retire(mounted: &Mounted) -> anyhow::Result<()> {
    ask(mounted, "retire", Duration::from_secs(10))
}

/// Returns for how long the kernel may go on believing what it was told before.
pub fn refresh(mounted: &Mounted, inside: &str) -> anyhow::Result<Duration> {
    let command = format!("refresh {}", serde_json::json!(inside));
    ask(mounted, &command, Duration::from_secs(10)).with_context(|| format!("cannot refresh {:?}", mounted.path))
}

/// The path in a command that [`refresh`] has sent.
pub(super) fn path_to_refresh(command: &str) -> Option<String> {
    serde_json::from_str(command.strip_prefix("refresh ")?).ok()
}

pub fn supervisor_pid(mounted: &Mounted) -> Option<i32> {
    Some(getsockopt(&connect(mounted).ok()?, PeerCredentials).ok()?.pid())
}

/// Whether something still serves the mount. It may have lost its supervisor, or have one in another namespace.
pub fn is_alive(mounted: &Mounted) -> bool {
    let (sender, receiver) = std::sync::mpsc::channel();
    let path = mounted.path.clone();
    // A killed process can hold the connection open without answering, and then this call never returns.
    std::thread::spawn(move || sender.send(nix::sys::statvfs::statvfs(&path).is_ok()));
    receiver.recv_timeout(Duration::from_secs(2)).unwrap_or_else(|_| connect(mounted).is_ok())
}

fn connect(mounted: &Mounted) -> anyhow::Result<UnixStream> {
    let gone =
        || format!("{:?} has no supervisor here; if the mount is dead, mount it again to clear it", mounted.path);
    let stream = UnixStream::connect_addr(&address(&mounted.device_number)?).with_context(gone)?;
    ensure!([0, mounted.owner].contains(&getsockopt(&stream, PeerCredentials)?.uid()), gone());
    Ok(stream)
}

fn ask<T: DeserializeOwned>(mounted: &Mounted, command: &str, limit: Duration) -> anyhow::Result<T> {
    let mut stream = connect(mounted)?;
    stream.set_read_timeout(Some(limit))?;
    // A refusal can arrive, and the socket close, before the command is written.
    let _ = stream.write_all(format!("{command}\n").as_bytes());
    let mut line = String::new();
    let _ = BufReader::new(stream).read_line(&mut line);
    let outcome: Result<T, String> =
        serde_json::from_str(&line).map_err(|_| anyhow!("{:?} did not answer", mounted.path))?;
    outcome.map_err(|reason| anyhow!(reason))
}
