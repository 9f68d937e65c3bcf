//! `weightfs unmount`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;

use crate::daemon::kernel::{self, Unmount};
use crate::daemon::{control, mounts};

/// Unmount a directory
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weightfs unmount /mnt/llama")]
pub struct Arguments {
    directory: PathBuf,
    /// Remove the mount now, and let programs go on with the files that they have open
    #[arg(short, long)]
    lazy: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let path = mounts::resolve(&arguments.directory);
    let mounted =
        mounts::at(&path).with_context(|| format!("{path:?} is not a weightfs mount; `weightfs status` lists them"))?;
    let manner = match (control::is_alive(&mounted), arguments.lazy) {
        (false, _) => Unmount::Dead,
        (_, true) => Unmount::Lazy,
        _ => Unmount::Plain,
    };
    let supervisor = control::supervisor_pid(&mounted).filter(|_| manner == Unmount::Plain);
    kernel::unmount(&path, manner)?;
    // Whatever comes next may want the cache, or the last saves, to itself. A bind mount can keep it running.
    let start = Instant::now();
    while supervisor.is_some()
        && control::supervisor_pid(&mounted) == supervisor
        && start.elapsed() < Duration::from_secs(5)
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
