//! `weightfs warm`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use globset::{Glob, GlobSet};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::output::{self, percent};
use super::target::{Target, run_async};
use crate::blocks::{Blob, Blocks};
use crate::intent::warm;
use crate::options::{CacheOptions, StoreOptions};
use crate::text::{printable, rate, size};

/// Cache models, and return when they are on the disk and would outlast a power cut
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weightfs warm s3://models/llama --pin
  weightfs warm /mnt/models/llama --include '*Q4_K_M.gguf'")]
pub struct Arguments {
    /// A model's folder, index or file: an s3:// URL or a path on a mount
    #[arg(required = true, value_name = "TARGET")]
    targets: Vec<String>,
    /// Take exactly the files that match, rather than the one weight format that a loader would pick
    #[arg(long, value_name = "GLOB")]
    include: Vec<Glob>,
    /// Leave out the files that match
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<Glob>,
    /// Exempt the files from eviction
    #[arg(long)]
    pin: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOptions,
    #[command(flatten)]
    cache: CacheOptions,
}

#[derive(Serialize)]
struct Warmed {
    target: String,
    files: Vec<String>,
    bytes: u64,
    fetched_bytes: u64,
    seconds: f64,
    pinned: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let targets = arguments.targets.iter().map(|text| Target::resolve(text, &arguments.store, &arguments.cache));
    let targets: Vec<Target> = targets.collect::<anyhow::Result<_>>()?;
    let (include, exclude, pin) = (GlobSet::new(&arguments.include)?, GlobSet::new(&arguments.exclude)?, arguments.pin);
    let results = run_async(async move {
        // Every blob stays open to the end, so that a later model cannot evict an earlier one.
        let (mut chosen, mut results) = (Vec::<(&Target, _, Vec<Arc<Blob>>)>::new(), Vec::new());
        for target in &targets {
            let choose = async {
                let blocks = target.connect().await?;
                let blobs = choose(&blocks, &target.path, &include, &exclude).await?;
                let sharing = chosen.iter().filter(|other| other.0.config.cache == target.config.cache);
                warm::ensure_room(
                    &blocks,
                    &sharing.flat_map(|other| &other.2).chain(&blobs).cloned().collect::<Vec<_>>(),
                )?;
                anyhow::Ok((target, blocks, blobs))
            };
            let choice = choose.await.with_context(|| format!("cannot warm {}", target.url()))?;
            chosen.push(choice);
        }
        for (target, blocks, blobs) in &chosen {
            target.config.cache.share_limit(&blocks.cache);
            results.push(
                fill(target.url(), blocks, blobs, pin)
                    .await
                    .with_context(|| format!("cannot warm {}", target.url()))?,
            );
        }
        Ok(results)
    })?;
    if arguments.json {
        return output::json(&results);
    }
    for Warmed { target, files, bytes, fetched_bytes, seconds, .. } in results {
        let (target, count) = (printable(&target), files.len());
        say!("{target}: {count} files, {} cached, {} fetched in {seconds:.1} s", size(bytes), size(fetched_bytes));
    }
    Ok(())
}

async fn choose(
    blocks: &Arc<Blocks>,
    path: &str,
    include: &GlobSet,
    exclude: &GlobSet,
) -> anyhow::Result<Vec<Arc<Blob>>> {
    let mut files = warm::files_of(blocks, path).await?;
    files.retain(|version| {
        let name = warm::relative(path, version);
        !exclude.is_match(name) && (include.is_empty() || include.is_match(name))
    });
    let files = if include.is_empty() { warm::without_duplicates(path, files) } else { files };
    ensure!(!files.is_empty(), "no file is left by --include and --exclude");
    Ok(files.iter().map(|version| blocks.blob(version)).collect())
}

async fn fill(target: String, blocks: &Blocks, blobs: &[Arc<Blob>], pin: bool) -> anyhow::Result<Warmed> {
    let (start, bytes) = (Instant::now(), blobs.iter().map(|blob| blob.size()).sum());
    let fetched = || blocks.store.link.bytes.load(Ordering::Relaxed);
    let style = ProgressStyle::with_template(
        "{wide_bar} {binary_bytes}/{binary_total_bytes} {decimal_bytes_per_sec}, {eta} left",
    )?;
    let bar =
        ProgressBar::new(bytes).with_style(style).with_position(blobs.iter().map(|blob| blob.stored_bytes()).sum());
    bar.reset_eta();
    let mut last_line = start;
    let progress = |cached| {
        bar.set_position(cached);
        if !std::io::stderr().is_terminal() && last_line.elapsed() > Duration::from_secs(2) {
            last_line = Instant::now();
            let speed = rate(fetched() as f64 / start.elapsed().as_secs_f64());
            output::complain(&format!(
                "{} of {} at {speed}, {} s left",
                percent(cached, bytes),
                size(bytes),
                bar.eta().as_secs()
            ));
        }
    };
    let filled = warm::fill(blobs, progress).await;
    bar.finish_and_clear();
    filled?;
    blobs.iter().filter(|_| pin).try_for_each(|blob| blob.set_pinned(true))?;
    let files = blobs.iter().map(|blob| blob.version.path.clone()).collect();
    Ok(Warmed { target, files, bytes, fetched_bytes: fetched(), seconds: start.elapsed().as_secs_f64(), pinned: pin })
}
