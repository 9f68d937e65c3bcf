//! `weightfs inspect`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::stream::{self, StreamExt};
use serde::Serialize;

use super::output::{self, percent};
use super::target::{Target, run_async};
use crate::blocks::Blocks;
use crate::format::{self, Format, Unparsed};
use crate::intent::{header, warm};
use crate::options::{CacheOptions, StoreOptions};
use crate::origin::Version;
use crate::text::{printable, size};

/// Describe a model from its headers, and say what is wrong with it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weightfs inspect s3://models/llama
  weightfs inspect /mnt/models/llama/model.safetensors --tensors

The exit status is 1 if the checkpoint has a problem.")]
pub struct Arguments {
    /// A model's folder, index or file: an s3:// URL or a path on a mount
    target: String,
    /// List every tensor; this is the default for a single file
    #[arg(long)]
    tensors: bool,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: StoreOptions,
    #[command(flatten)]
    cache: CacheOptions,
}

#[derive(Serialize)]
struct Report {
    target: String,
    shards: Vec<Shard>,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Shard {
    path: String,
    format: Option<Format>,
    bytes: u64,
    cached_bytes: u64,
    tensors: Vec<Tensor>,
}

#[derive(Serialize)]
struct Tensor {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    offset: u64,
    bytes: u64,
}

#[derive(Serialize)]
struct Problem {
    path: String,
    problem: String,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut target = Target::resolve(&arguments.target, &arguments.store, &arguments.cache)?;
    // A look at headers must not evict anybody's model, so it adds nothing to the cache.
    target.config.cache.limit = Some(0);
    let report =
        run_async(async move { examine(&target).await.with_context(|| format!("cannot inspect {}", target.url())) })?;
    if arguments.json {
        output::json(&report)?
    } else {
        show(&report, arguments.tensors || report.shards.len() == 1)
    }
    ensure!(report.problems.is_empty(), "the checkpoint is broken");
    Ok(())
}

async fn examine(target: &Target) -> anyhow::Result<Report> {
    let blocks = target.connect().await?;
    let files = warm::files_of(&blocks, &target.path).await?;
    let (mut expected, mut problems) = (BTreeSet::new(), Vec::new());
    for file in &files {
        expected.extend(format::shard_set(&file.path).map(|set| set.paths()).unwrap_or_default());
        if format::is_index(&file.path) {
            match header::read_index(&blocks.blob(file)).await? {
                Ok(shards) => expected.extend(shards),
                Err(reason) => problems.push(Problem { path: file.path.clone(), problem: reason.to_string() }),
            }
        }
    }
    let present: BTreeSet<&String> = files.iter().map(|file| &file.path).collect();
    // An index for a format that was never uploaded is harmless beside one that was.
    let extension = |path: &str| path.rsplit_once('.').map(|(_, extension)| extension.to_owned());
    let formats: BTreeSet<_> =
        present.iter().filter(|path| format::is_weights(path)).map(|path| extension(path)).collect();
    let missing = expected
        .iter()
        .filter(|path| !present.contains(path) && (formats.is_empty() || formats.contains(&extension(path))));
    problems.extend(
        missing.map(|path| Problem { path: path.clone(), problem: "this shard is missing; upload it".to_owned() }),
    );

    let is_candidate = |file: &&Arc<Version>| {
        let is_nameless = !crate::text::split_path(&file.path).1.contains('.') && file.size > 1 << 20;
        format::is_weights(&file.path)
            || expected.contains(&file.path)
            || is_nameless
            || file.path == target.path && !format::is_index(&file.path)
    };
    let reads: Vec<_> = files.iter().filter(is_candidate).map(|file| read_shard(&blocks, file)).collect();
    let mut shards = Vec::new();
    for (shard, problem) in stream::iter(reads).buffered(32).collect::<Vec<_>>().await {
        problems.extend(problem.map(|problem| Problem { path: shard.path.clone(), problem }));
        shards.push(shard);
    }
    ensure!(!shards.is_empty() || !problems.is_empty(), "it holds no weight files");
    Ok(Report { target: target.url(), shards, problems })
}

async fn read_shard(blocks: &Arc<Blocks>, file: &Arc<Version>) -> (Shard, Option<String>) {
    let (blob, mut tensors) = (blocks.blob(file), Vec::new());
    let cached_bytes = blob.cached_bytes();
    let mut collect = |format::Tensor { name, dtype, shape, bytes }: format::Tensor<'_>| {
        let (name, dtype, shape) = (name.to_owned(), dtype.to_owned(), shape.to_vec());
        tensors.push(Tensor { name, dtype, shape, offset: bytes.start, bytes: bytes.end - bytes.start });
    };
    let must_parse = file.size == 0 || file.path.ends_with(".safetensors") || file.path.ends_with(".gguf");
    let (format, problem) = match header::read_layout(&blob, &mut collect).await {
        Ok(Ok(layout)) => (Some(layout.format), None),
        Ok(Err(Unparsed::Unknown)) if !must_parse => (None, None),
        Ok(Err(reason)) => (None, Some(reason.to_string())),
        Err(error) => (None, Some(format!("unreadable: {error}"))),
    };
    tensors.retain(|_| format.is_some());
    tensors.sort_by_key(|tensor| tensor.offset);
    (Shard { path: file.path.clone(), format, bytes: file.size, cached_bytes, tensors }, problem)
}

fn show(report: &Report, with_tensors: bool) {
    let rows = report.shards.iter().map(|shard| {
        let format = shard.format.map_or("other".to_owned(), |format| format!("{format:?}").to_lowercase());
        [
            format,
            shard.tensors.len().to_string(),
            size(shard.bytes),
            percent(shard.cached_bytes, shard.bytes),
            shard.path.clone(),
        ]
    });
    output::table(["FORMAT", "TENSORS", "SIZE", "CACHED", "SHARD"], rows);
    let tensors = || report.shards.iter().flat_map(|shard| &shard.tensors);
    let mut dtypes = BTreeMap::<&str, (u64, u64)>::new();
    for tensor in tensors().filter(|tensor| !tensor.dtype.is_empty()) {
        let (count, bytes) = dtypes.entry(&tensor.dtype).or_default();
        (*count, *bytes) = (*count + 1, bytes.saturating_add(tensor.bytes));
    }
    if with_tensors && tensors().next().is_some() {
        say!("");
        output::table(
            ["DTYPE", "SHAPE", "SIZE", "TENSOR"],
            tensors().map(|t| [t.dtype.clone(), format!("{:?}", t.shape), size(t.bytes), t.name.clone()]),
        );
    }
    dtypes.iter().for_each(|(dtype, (count, bytes))| say!("{}: {count} tensors, {}", printable(dtype), size(*bytes)));
    report.problems.iter().for_each(|Problem { path, problem }| say!("PROBLEM {}: {problem}", printable(path)));
}
