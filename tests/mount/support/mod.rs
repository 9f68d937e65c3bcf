//! Running the program under test.

pub mod bucket;
pub mod http;
mod kernel;
mod server;

use std::fs::{self, File};
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use http::Fault;
pub use kernel::{Need, lacks};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
pub use server::S3;
use weightfs::daemon::mounts;
use weightfs::status::Status;

pub const MIB: usize = 1 << 20;
pub const PROGRAM: &str = env!("CARGO_BIN_EXE_weightfs");

pub fn random(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(30), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn errno<T>(outcome: io::Result<T>) -> Option<nix::errno::Errno> {
    outcome.err().and_then(|error| error.raw_os_error()).map(nix::errno::Errno::from_raw)
}

pub fn map(path: impl AsRef<Path>) -> memmap2::Mmap {
    weightfs::sys::map_file(File::open(path).unwrap()).unwrap()
}

/// Every read of it reaches the program, and none is made ahead.
pub fn direct(path: impl AsRef<Path>) -> File {
    File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(path).unwrap()
}

pub fn read_at(file: &File, offset: usize, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset as u64).map(|()| bytes)
}

/// Dropping a file ignores what close says.
pub fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file.into_raw_fd())?)
}

pub fn save(path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
    let file = File::create(path)?;
    file.write_all_at(bytes, 0).and(close(file))
}

pub fn names(directory: impl AsRef<Path>) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A home directory, a cache and a mount point, with a server.
pub struct Site {
    pub s3: S3,
    pub home: tempfile::TempDir,
    pub root: PathBuf,
    pub program: PathBuf,
    pub environment: Vec<(&'static str, String)>,
}

impl Site {
    pub fn new() -> Self {
        Self::with(S3::start())
    }

    pub fn with(s3: S3) -> Self {
        let home = tempfile::tempdir().unwrap();
        let root = home.path().canonicalize().unwrap().join("mount point");
        fs::create_dir(&root).unwrap();
        let environment =
            vec![("AWS_ACCESS_KEY_ID", "test".into()), ("AWS_SECRET_ACCESS_KEY", "never-log-this".into())];
        Self { s3, home, root, program: PROGRAM.into(), environment }
    }

    /// With default flags besides `--writable` and these.
    pub fn writable(flags: &[&str]) -> Self {
        let site = Self::new();
        site.mount(&[&["--writable"], flags].concat());
        site
    }

    /// Another machine that has the same bucket mounted for writing.
    pub fn second_node(&self) -> Self {
        let other = Self::with(self.s3.clone());
        other.mount(&["--writable"]);
        other
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("cd \"$0\"; {script}")]).arg(&self.root);
        command
    }

    /// Until every draft has ended, which happens some time after its close.
    pub fn wait_until_saved(&self) {
        eventually("all saves ended", || self.status().saves_in_progress == 0);
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/weightfs")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.home.path());
        command.env("AWS_EC2_METADATA_DISABLED", "true").env("AWS_ENDPOINT_URL", &self.s3.url);
        command
            .envs(self.environment.iter().cloned())
            .args(arguments.iter().map(|a| a.replace("{}", self.root.to_str().unwrap())));
        if arguments[0] == "mount" && kernel::plays_an_old_kernel() {
            command.args(["--no-resend", "--no-passthrough"].iter().filter(|flag| !arguments.contains(flag)));
        }
        command
    }

    /// `{}` in an argument stands for the mount point.
    pub fn run(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn succeed(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments);
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&output.stdout)
    }

    #[track_caller]
    pub fn refuse(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments:?}: {output:?}");
        text(&output.stderr)
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.succeed(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn mount(&self, flags: &[&str]) {
        self.succeed(
            &[&["mount", "s3://models", "{}", "--log-directory", self.home.path().to_str().unwrap()], flags].concat(),
        );
    }

    /// Another test's child process can hold our files for a moment, between its fork and its exec.
    pub fn unmount(&self) {
        eventually("unmounted", || self.run(&["unmount", "{}"]).status.success());
    }

    pub fn is_mounted(&self) -> bool {
        mounts::at(&self.root).is_some()
    }

    pub fn status(&self) -> Status {
        weightfs::daemon::control::status(&mounts::at(&self.root).unwrap()).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("weightfs.log")).unwrap_or_default()
    }

    pub fn wait_until_closed(&self) {
        eventually("all files closed", || self.status().open_files == 0);
    }

    /// Until all has been fetched that the opens and reads so far call for.
    pub fn wait_until_idle(&self) {
        eventually("idle", || self.status().is_idle);
    }

    /// Until nothing is being fetched, and the disk has all that it can take.
    pub fn wait_until_drained(&self) {
        eventually("everything drained", || {
            let status = self.status();
            status.is_idle && !status.memory.is_draining
        });
    }

    pub fn cache_files(&self, extension: &str) -> Vec<PathBuf> {
        let children = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
        children(self.cache().join("weightfs-v1/objects"))
            .flat_map(children)
            .filter(|path| path.extension().unwrap() == extension)
            .collect()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(mount) = mounts::at(&self.root) {
            let server = weightfs::daemon::control::status(&mount).map(|status| format!("/proc/{}/exe", status.pid));
            let _ = weightfs::daemon::kernel::unmount(&self.root, weightfs::daemon::kernel::Unmount::Dead);
            // Its drain would make the cache's folders again after they have been removed.
            let start = Instant::now();
            while server.as_ref().is_ok_and(|server| Path::new(server).exists()) && start.elapsed().as_secs() < 3 {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        if std::thread::panicking() {
            eprintln!("{}", self.log().lines().rev().take(30).collect::<Vec<_>>().join("\n"));
        } else {
            assert!(!self.log().contains("never-log-this") && !self.log().contains("panicked"), "{}", self.log());
        }
    }
}
