//! What some tests need of the machine. `WEIGHTFS_OLD_KERNEL=1` runs them all as on a kernel before 6.9.

use std::io::Write;

#[derive(Clone, Copy)]
pub enum Need {
    Resend,
    Passthrough,
    SharedWrites,
}

pub fn plays_an_old_kernel() -> bool {
    std::env::var_os("WEIGHTFS_OLD_KERNEL").is_some()
}

/// Says what is left out, if so. It goes by the version, and not by the program, which could be wrong about it.
pub fn lacks(need: Need) -> bool {
    let release = nix::sys::utsname::uname().unwrap().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(|c: char| !c.is_ascii_digit()).map_while(|part| part.parse().ok()).collect();
    let is_before = |least: [u32; 2]| plays_an_old_kernel() || version[..] < least[..];
    let reason = match need {
        Need::Resend if is_before([6, 9]) => "kills with requests in flight need Linux 6.9",
        Need::Passthrough if is_before([6, 9]) => "passthrough needs Linux 6.9",
        Need::Passthrough if !nix::unistd::geteuid().is_root() => "passthrough needs root",
        Need::SharedWrites if is_before([6, 6]) => "writing through a mapping needs Linux 6.6",
        _ => return false,
    };
    // The test runner hides what the macros print.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("LEFT OUT {test}: {reason}\n").as_bytes()).unwrap();
    true
}
